//! What nginx cannot be as an origin. Usage: `app PORT...`.
//!
//! It echoes a WebSocket's messages, and answers any other request with 1 KiB once it has read the whole body.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

const UPLOAD_BYTES: usize = 1 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    futures_util::future::try_join_all(std::env::args().skip(1).map(serve)).await.map(drop)
}

async fn serve(port: String) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.parse()?)).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)).with_upgrades());
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    if let Some(key) = request.headers().get(SEC_WEBSOCKET_KEY) {
        let response = Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
        tokio::spawn(echo(request));
        return Ok(response.body(Full::default())?);
    }
    let expected = if request.method() == Method::POST { UPLOAD_BYTES } else { 0 };
    let pieces = request.into_body().into_data_stream();
    let received = pieces.try_fold(0, async |sum, piece| Ok(sum + piece.len())).await?;
    ensure!(received == expected, "an upload lost bytes");
    Ok(Response::new(Bytes::from_static(&[b'.'; 1024]).into()))
}

async fn echo(request: Request<Incoming>) -> Result<()> {
    let stream = TokioIo::new(hyper::upgrade::on(request).await?);
    let config = WebSocketConfig::default().read_buffer_size(4096);
    let (replies, messages) = WebSocketStream::from_raw_socket(stream, Role::Server, Some(config)).await.split();
    Ok(messages.forward(replies).await?)
}
