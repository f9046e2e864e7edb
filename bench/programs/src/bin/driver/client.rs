//! One visitor's connections and requests. Every response is checked.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderMap};
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::aws_lc_rs::kx_group;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub struct Client {
    pub tls: Arc<ClientConfig>,
    pub port: u16,
    pub host: String,
    pub headers: HeaderMap,
}

pub type Sender = http1::SendRequest<Full<Bytes>>;

/// Offers one cipher, and the key exchanges that every proxy has, in the order of OpenSSL 3.0.
pub fn tls_config(authority: &Path) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority)?)?;
    let provider = CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1],
        ..aws_lc_rs::default_provider()
    };
    // The first random bytes take tens of milliseconds to seed, which would count against the first handshakes.
    provider.secure_random.fill(&mut [0]).map_err(rustls::Error::from)?;
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

impl Client {
    /// `target` is `HOST=COOKIES`.
    pub fn new(tls: ClientConfig, port: u16, target: &str, mut headers: HeaderMap) -> Result<Self> {
        let (host, cookies) = target.split_once('=').context("a target is HOST=COOKIES")?;
        headers.insert(HOST, format!("{host}:{port}").parse()?);
        headers.insert(COOKIE, cookies.parse()?);
        Ok(Self { tls: tls.into(), port, host: host.to_owned(), headers })
    }

    pub async fn connect(&self, from: Ipv4Addr, protocol: &str) -> Result<TlsStream<TcpStream>> {
        let socket = TcpSocket::new_v4()?;
        if !from.is_unspecified() {
            socket.bind((from, 0).into())?;
        }
        let stream = socket.connect((Ipv4Addr::LOCALHOST, self.port).into()).await?;
        stream.set_nodelay(true)?;
        let connector = TlsConnector::from(self.tls.clone());
        Ok(connector.with_alpn(vec![protocol.into()]).connect(self.host.clone().try_into()?, stream).await?)
    }

    pub async fn http1(stream: TlsStream<TcpStream>) -> Result<Sender> {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    pub async fn get(&self, sender: &mut Sender, path: &str) -> Result<()> {
        sender.ready().await?;
        check(sender.send_request(self.request(path)?).await?).await
    }

    /// Returns the connection, still open.
    pub async fn get_over_http2(&self, path: &str) -> Result<http2::SendRequest<Full<Bytes>>> {
        let stream = TokioIo::new(self.connect(Ipv4Addr::UNSPECIFIED, "h2").await?);
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        let mut request = self.request(&format!("https://{}:{}{path}", self.host, self.port))?;
        request.headers_mut().remove(HOST);
        check(sender.send_request(request).await?).await?;
        Ok(sender)
    }

    pub fn request(&self, target: &str) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::get(target).body(Full::default())?;
        *request.headers_mut() = self.headers.clone();
        Ok(request)
    }
}

async fn check(response: hyper::Response<hyper::body::Incoming>) -> Result<()> {
    let (status, length) = (response.status(), response.collect().await?.to_bytes().len());
    ensure!((status, length) == (StatusCode::OK, 1024), "the answer was {status} with {length} bytes");
    Ok(())
}
