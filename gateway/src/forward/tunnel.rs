//! WebSockets, after the app's 101. The bytes pass unparsed.
//!
//! A tunnel holds no lease: data counts as activity, but silence does not. So a quiet one stays open through a
//! freeze, and the visitor's next message thaws the sandbox.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, sleep_until};
use wakegate_lifecycle::{Lease, Sandbox};

use super::headers;
use crate::limits::{CLOSE_TIMEOUT, TUNNEL_IDLE_TIMEOUT};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::{Handshake, has_token};

/// Most messages are small. The buffer grows for a stream that fills it.
const FIRST_BUFFER: usize = 2 << 10;
const MAX_BUFFER: usize = 64 << 10;

pub(super) fn new_key() -> String {
    BASE64_STANDARD.encode(wakegate_auth::random_bytes::<16>())
}

/// Returns the visitor's half of the handshake. The tunnel starts once that has been sent.
pub(super) fn open(
    visit: Visit<'_>,
    handshake: Handshake,
    visitor_side: OnUpgrade,
    mut response: Response<Incoming>,
    is_activity: bool,
) -> Result<Response<Reply>, Refusal> {
    if !has_token(response.headers(), &UPGRADE, "websocket") {
        return Err(Refusal::BadResponse("It switched to a protocol other than WebSocket."));
    }
    let app_side = hyper::upgrade::on(&mut response);
    headers::prepare_response(&visit, &mut response)?;
    response.headers_mut().remove(CONTENT_LENGTH);
    match handshake {
        Handshake::Upgrade => headers::offer_websocket(response.headers_mut()),
        Handshake::ExtendedConnect => {
            *response.status_mut() = StatusCode::OK;
            response.headers_mut().remove(SEC_WEBSOCKET_ACCEPT);
        }
    }

    let (busy, sandbox) = (visit.visitor.busy(), visit.sandbox);
    let revoked = sandbox.clone().revoked(visit.admission);
    tokio::task::spawn_local(async move {
        let _busy = busy;
        let Ok((visitor, app)) = tokio::try_join!(visitor_side, app_side) else { return };
        tokio::select! {
            biased;
            () = revoked => {}
            () = relay(TokioIo::new(visitor), TokioIo::new(app), is_activity.then_some(&sandbox)) => {}
        }
    });
    Ok(response.map(|_| Reply::default()))
}

/// `keeps_awake` is the sandbox, if data in this tunnel counts as its activity.
async fn relay(
    visitor: impl AsyncRead + AsyncWrite,
    app: impl AsyncRead + AsyncWrite,
    keeps_awake: Option<&Arc<Sandbox>>,
) {
    let ((from_visitor, to_visitor), (from_app, to_app)) = (tokio::io::split(visitor), tokio::io::split(app));
    let last_data = Cell::new(Instant::now());
    let inbound = copy(from_visitor, to_app, &last_data, async || match keeps_awake {
        Some(sandbox) => sandbox.lease().await.map(Some).map_err(|_| io::ErrorKind::NotConnected.into()),
        None => Ok(None),
    });
    let outbound = copy(from_app, to_visitor, &last_data, async || Ok(keeps_awake.and_then(Sandbox::try_lease)));
    let visitor_gone = async {
        // After a clean end, the app gets a moment for its close frame.
        if inbound.await.is_ok() {
            sleep(CLOSE_TIMEOUT).await;
        }
    };
    let idle = async {
        while last_data.get().elapsed() < TUNNEL_IDLE_TIMEOUT {
            sleep_until(last_data.get() + TUNNEL_IDLE_TIMEOUT).await;
        }
    };
    tokio::select! {
        biased;
        () = visitor_gone => {}
        _ = outbound => {}
        () = idle => {}
    }
}

/// Copies to the end, holding what `on_data` gives while each piece is written.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    last_data: &Cell<Instant>,
    on_data: impl AsyncFn() -> io::Result<Option<Lease>>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(FIRST_BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        last_data.set(Instant::now());
        let _lease = on_data().await?;
        to.write_all(&buffer).await?;
        to.flush().await?;
        if buffer.len() == buffer.capacity() && buffer.len() < MAX_BUFFER {
            buffer = Vec::with_capacity(buffer.len() * 2);
        }
        buffer.clear();
    }
    to.shutdown().await
}
