//! A visitor: one connection, in one version of HTTP, that checks the certificate.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::upgrade::Upgraded;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::promptly;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    H1,
    H2,
}

pub(crate) struct Client {
    sender: Sender,
    /// What the request's URL starts with, such as `https://host:port`.
    pub(crate) origin: String,
    /// Sent with every request.
    pub(crate) cookie: Option<String>,
}

enum Sender {
    H1(http1::SendRequest<Body>),
    H2(http2::SendRequest<Body>),
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

pub(crate) type Terminal = WebSocketStream<TokioIo<Upgraded>>;

pub(crate) struct Socket(pub(crate) Terminal);

impl Protocol {
    pub(crate) const BOTH: [Self; 2] = [Self::H1, Self::H2];
}

impl Client {
    pub(crate) async fn tls_stream(origin: &str, ca: &Path, protocol: Protocol) -> TlsStream<TcpStream> {
        Self::tls_stream_with(rustls::crypto::aws_lc_rs::default_provider(), origin, ca, protocol).await
    }

    pub(crate) async fn tls_stream_with(
        provider: rustls::crypto::CryptoProvider,
        origin: &str,
        ca: &Path,
        protocol: Protocol,
    ) -> TlsStream<TcpStream> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
        let builder = rustls::ClientConfig::builder_with_provider(Arc::new(provider));
        let mut config =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![if protocol == Protocol::H2 { "h2" } else { "http/1.1" }.into()];
        let host = origin.parse::<hyper::Uri>().unwrap().host().unwrap().to_owned();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        connector.connect(host.try_into().unwrap(), dial(origin).await).await.unwrap()
    }

    pub(crate) async fn tls(origin: &str, ca: &Path, protocol: Protocol) -> Self {
        Self::over(Self::tls_stream(origin, ca, protocol).await, origin, protocol).await
    }

    pub(crate) async fn plain(origin: &str) -> Self {
        Self::over(dial(origin).await, origin, Protocol::H1).await
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        origin: &str,
        protocol: Protocol,
    ) -> Self {
        let sender = if protocol == Protocol::H1 {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Sender::H1(sender)
        } else {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            let (sender, connection) =
                builder.max_header_list_size(1 << 20).handshake(TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            Sender::H2(sender)
        };
        Self { sender, origin: origin.to_owned(), cookie: None }
    }

    /// Another stream on the same HTTP/2 connection.
    pub(crate) fn share(&self) -> Self {
        let Sender::H2(sender) = &self.sender else { panic!("HTTP/1.1 has one request at a time") };
        Self { sender: Sender::H2(sender.clone()), origin: self.origin.clone(), cookie: self.cookie.clone() }
    }

    pub(crate) async fn get(&mut self, path: &str) -> Answer {
        self.call("GET", path, &[], "").await
    }

    pub(crate) async fn call(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Answer {
        Answer::read(self.start(method, path, headers, body).await).await
    }

    /// Returns at the head of the response.
    pub(crate) async fn start(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Response<Incoming> {
        let mut request = match self.sender {
            Sender::H1(_) => Request::builder().uri(path).header("host", self.origin.split_once("://").unwrap().1),
            Sender::H2(_) => Request::builder().uri(format!("{}{path}", self.origin)),
        };
        for (name, value) in headers.iter().copied().chain(self.cookie.as_deref().map(|cookie| ("cookie", cookie))) {
            request = request.header(name, value.as_bytes());
        }
        if method == "CONNECT" {
            request = request.extension(hyper::ext::Protocol::from_static("websocket"));
        }
        let request = request.method(method).body(body.into()).unwrap();
        let response = async {
            match &mut self.sender {
                Sender::H1(sender) => sender.ready().await.map(|()| sender.send_request(request))?.await,
                Sender::H2(sender) => sender.send_request(request).await,
            }
        };
        promptly(response).await.unwrap()
    }

    pub(crate) async fn sign_in(&mut self, password: &str, next: &str) -> Answer {
        let encode = |text: &str| String::from_iter(text.bytes().map(|byte| format!("%{byte:02X}")));
        self.post_form("/__wakegate/login", &[], &format!("password={}&next={}", encode(password), encode(next))).await
    }

    /// Keeps the cookie if one comes.
    pub(crate) async fn post_form(&mut self, path: &str, extra: &[(&str, &str)], form: &str) -> Answer {
        let headers = [extra, &[("content-type", "application/x-www-form-urlencoded")]].concat();
        let answer = self.call("POST", path, &headers, form.to_owned()).await;
        if answer.headers.contains_key("set-cookie") {
            self.cookie = answer.header("set-cookie").split(';').next().map(str::to_owned);
        }
        answer
    }

    /// The status, as the error, if the handshake is refused.
    pub(crate) async fn websocket(&mut self, path: &str, extra: &[(&str, &str)]) -> Result<Socket, u16> {
        let mut headers = [extra, &[("sec-websocket-version", "13")]].concat();
        let (method, accepted) = match self.sender {
            Sender::H1(_) => {
                headers.extend([
                    ("connection", "keep-alive, Upgrade"),
                    ("upgrade", "websocket"),
                    ("sec-websocket-key", "MDEyMzQ1Njc4OWFiY2RlZg=="),
                ]);
                ("GET", 101)
            }
            Sender::H2(_) => ("CONNECT", 200),
        };
        let response = self.start(method, path, &headers, Body::empty()).await;
        if response.status() != accepted {
            return Err(Answer::read(response).await.status);
        }
        let upgraded = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        Ok(Socket(WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await))
    }
}

/// Every name is this machine.
async fn dial(origin: &str) -> TcpStream {
    let port = origin.parse::<hyper::Uri>().unwrap().port_u16().unwrap();
    let stream = TcpStream::connect(SocketAddr::from(([127, 0, 0, 1], port))).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

impl Answer {
    pub(crate) async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body: promptly(body.collect()).await.unwrap().to_bytes(),
        }
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The body of a 200.
    #[track_caller]
    pub(crate) fn ok(&self) -> &str {
        assert_eq!(self.status, 200, "{}", self.text());
        self.text()
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{self:?} is not JSON"))
    }

    /// Empty if there is none.
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, part_of_message: &str) {
        let message = self.json()["error"]["message"].as_str().unwrap_or_default().to_owned();
        assert!(self.status == status && message.contains(part_of_message), "{} {}", self.status, self.text());
    }
}

impl Socket {
    pub(crate) async fn send(&mut self, text: &str) {
        promptly(self.0.send(text.into())).await.unwrap();
    }

    /// `None` once the socket has ended.
    pub(crate) async fn receive(&mut self) -> Option<String> {
        Some(promptly(self.0.next()).await?.ok()?.into_text().unwrap().to_string())
    }

    pub(crate) async fn assert_echoes(&mut self, text: &str) {
        self.send(text).await;
        assert!(self.receive().await.as_deref() == Some(text));
    }
}

/// The next piece of a streamed body: `None` at its clean end, and an error if it breaks off.
pub(crate) async fn text_body(body: &mut Incoming) -> Result<Option<String>, hyper::Error> {
    let frame = promptly(body.frame()).await.transpose()?;
    Ok(frame.map(|frame| String::from_utf8(frame.into_data().unwrap().into()).unwrap()).filter(|text| !text.is_empty()))
}
