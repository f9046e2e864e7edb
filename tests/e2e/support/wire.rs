//! Both ends of an exchange at the level of bytes, for clients and apps that no library would play.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::client::TlsStream;

use super::{Client, Preview, Protocol, Server, promptly};

pub(crate) struct Wire<S> {
    stream: BufReader<S>,
    /// What HOST stands for in the text that is sent.
    host: String,
}

/// An app that the test itself plays. The sandbox only relays to it.
pub(crate) struct Puppet(TcpListener);

/// RFC 9113, 6.
pub(crate) mod h2 {
    pub(crate) const DATA: u8 = 0;
    pub(crate) const HEADERS: u8 = 1;
    pub(crate) const RST_STREAM: u8 = 3;
    pub(crate) const SETTINGS: u8 = 4;
    pub(crate) const PING: u8 = 6;
    pub(crate) const GOAWAY: u8 = 7;
    pub(crate) const CONTINUATION: u8 = 9;
    pub(crate) const END_STREAM: u8 = 1;
    pub(crate) const END_HEADERS: u8 = 4;
    pub(crate) const CANCEL: [u8; 4] = [0, 0, 0, 8];

    pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    /// As plain HPACK literals, each shorter than 127 bytes.
    pub(crate) fn fields(fields: &[(&str, &str)]) -> Vec<u8> {
        let literal = |text: &str| [&[u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
        fields.iter().flat_map(|(name, value)| [vec![0], literal(name), literal(value)].concat()).collect()
    }
}

impl Server {
    pub(crate) async fn create_puppet(&self) -> (Preview<'_>, Puppet) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = json!({ "env": { "RELAY_TO": listener.local_addr().unwrap().to_string() } });
        (self.create(relay).await, Puppet(listener))
    }
}

impl Puppet {
    /// Skips the gateway's probes, which send nothing.
    pub(crate) async fn accept(&self) -> Wire<TcpStream> {
        loop {
            let stream = promptly(self.0.accept()).await.unwrap().0;
            if promptly(stream.peek(&mut [0])).await.unwrap() > 0 {
                stream.set_nodelay(true).unwrap();
                return Wire::new(stream);
            }
        }
    }

    /// Answers the first request on the next connection, and returns its head. `head` has the status and any headers.
    pub(crate) async fn answer(&self, head: &str, body: &str) -> String {
        let mut wire = self.accept().await;
        let request = wire.head().await;
        wire.send(&format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
            .await;
        request
    }
}

impl Preview<'_> {
    pub(crate) fn authority(&self) -> &str {
        &self.origin["https://".len()..]
    }

    /// Over HTTP/2, the preface has been sent.
    pub(crate) async fn wire(&self, protocol: Protocol) -> Wire<TlsStream<TcpStream>> {
        let stream = Client::tls_stream(&self.origin, &self.server.state_file("ca.pem"), protocol).await;
        let mut wire = Wire { host: self.authority().to_owned(), ..Wire::new(stream) };
        if protocol == Protocol::H2 {
            wire.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
            assert!(wire.offer(&h2::frame(h2::SETTINGS, 0, 0, &[])).await);
        }
        wire
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream: BufReader::new(stream), host: String::new() }
    }

    pub(crate) async fn send(&mut self, text: &str) {
        assert!(self.offer(text.replace("HOST", &self.host).as_bytes()).await, "the other end has closed");
    }

    /// Returns whether the other end was still there.
    pub(crate) async fn offer(&mut self, bytes: &[u8]) -> bool {
        promptly(async { self.stream.write_all(bytes).await.is_ok() && self.stream.flush().await.is_ok() }).await
    }

    pub(crate) async fn through(&mut self, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            assert!(promptly(self.stream.read_line(&mut text)).await.unwrap() > 0, "it closed after {text:?}");
        }
        text
    }

    pub(crate) async fn head(&mut self) -> String {
        self.through("\r\n\r\n").await
    }

    /// All that comes until the other end closes, cleanly or not.
    pub(crate) async fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = promptly(self.stream.read_to_end(&mut bytes)).await;
        String::from_utf8_lossy_owned(bytes)
    }

    /// The frame that starts an HTTP/2 request with no body.
    pub(crate) fn get_frame(&self, stream: u32, path: &str, extra: &[(&str, &str)]) -> Vec<u8> {
        let head = [(":method", "GET"), (":scheme", "https"), (":authority", &self.host), (":path", path)];
        h2::frame(h2::HEADERS, h2::END_HEADERS | h2::END_STREAM, stream, &h2::fields(&[&head, extra].concat()))
    }

    /// Skips to the next HTTP/2 frame of one of these kinds, and returns its kind and stream. `None` at the end.
    pub(crate) async fn frame_among(&mut self, kinds: &[u8]) -> Option<(u8, u32)> {
        loop {
            let length_and_kind = promptly(self.stream.read_u32()).await.ok()?;
            let (_flags, stream) = (self.stream.read_u8().await.ok()?, self.stream.read_u32().await.ok()?);
            self.stream.read_exact(&mut vec![0; length_and_kind as usize >> 8]).await.ok()?;
            let kind = length_and_kind.to_be_bytes()[3];
            if kinds.contains(&kind) {
                return Some((kind, stream));
            }
        }
    }
}
