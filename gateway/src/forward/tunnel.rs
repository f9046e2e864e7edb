//! WebSockets, after the app's 101. The bytes pass unchanged.
//!
//! A tunnel holds no lease: messages count as activity, but silence does not. So a quiet one stays open through a
//! freeze, and the visitor's next message thaws the sandbox.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT};
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use wakegate_lifecycle::{Lease, Sandbox};

use super::frames::Frames;
use super::headers;
use crate::gate::Pass;
use crate::limits::{CLOSE_TIMEOUT, Limits};
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::Handshake;

/// Most messages are small. The buffer grows for a stream that fills it.
const FIRST_BUFFER: usize = 2 << 10;
const MAX_BUFFER: usize = 64 << 10;

pub(super) fn new_key() -> String {
    BASE64_STANDARD.encode(wakegate_auth::random_bytes::<16>())
}

/// Returns the visitor's half of the handshake. The tunnel starts once that has been sent.
pub(super) fn open(
    visit: &Visit<'_>,
    pass: Pass,
    handshake: Handshake,
    visitor_side: OnUpgrade,
    mut response: Response<Incoming>,
    is_activity: bool,
) -> Response<Reply> {
    let app_side = hyper::upgrade::on(&mut response);
    response.headers_mut().remove(CONTENT_LENGTH);
    match handshake {
        Handshake::Upgrade => headers::offer_websocket(response.headers_mut()),
        Handshake::ExtendedConnect => {
            *response.status_mut() = StatusCode::OK;
            response.headers_mut().remove(SEC_WEBSOCKET_ACCEPT);
        }
    }

    let (connection, busy) = (visit.visitor.clone(), visit.visitor.busy().answered());
    let keeps_awake = is_activity.then(|| visit.sandbox.clone());
    tokio::task::spawn_local(async move {
        let _busy = busy;
        let Ok((visitor, app)) = tokio::try_join!(visitor_side, app_side) else { return };
        tokio::select! {
            biased;
            () = pass.ended() => {}
            () = relay(TokioIo::new(visitor), TokioIo::new(app), keeps_awake.as_ref(), &connection.gateway().limits) => {}
        }
    });
    response.map(|_| Reply::default())
}

/// `keeps_awake` is the sandbox, if messages in this tunnel count as its activity.
async fn relay(
    visitor: impl AsyncRead + AsyncWrite,
    app: impl AsyncRead + AsyncWrite,
    keeps_awake: Option<&Arc<Sandbox>>,
    limits: &Limits,
) {
    let ((from_visitor, to_visitor), (from_app, to_app)) = (tokio::io::split(visitor), tokio::io::split(app));
    let last_data = Cell::new(Instant::now());
    let inbound =
        copy(from_visitor, to_app, Frames::of_visitor(), limits.tunnel_idle, &last_data, async || match keeps_awake {
            Some(sandbox) => sandbox.lease().await.map(Some).map_err(|_| io::ErrorKind::NotConnected.into()),
            None => Ok(None),
        });
    let outbound = copy(from_app, to_visitor, Frames::of_app(), limits.stall, &last_data, async || {
        Ok(keeps_awake.and_then(Sandbox::try_lease))
    });
    let visitor_gone = async {
        // After a clean end, the app gets a moment for its close frame.
        if inbound.await.is_ok() {
            sleep(CLOSE_TIMEOUT).await;
        }
    };
    let idle = async {
        while last_data.get().elapsed() < limits.tunnel_idle {
            sleep_until(last_data.get() + limits.tunnel_idle).await;
        }
    };
    tokio::select! {
        biased;
        () = visitor_gone => {}
        _ = outbound => {}
        () = idle => {}
    }
}

/// Copies to the end, holding what `on_activity` gives while a message is written.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut frames: Frames,
    write_timeout: Duration,
    last_data: &Cell<Instant>,
    on_activity: impl AsyncFn() -> io::Result<Option<Lease>>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(FIRST_BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        last_data.set(Instant::now());
        let _lease = if frames.has_activity(&buffer) { on_activity().await? } else { None };
        let write = async {
            to.write_all(&buffer).await?;
            to.flush().await
        };
        timeout(write_timeout, write).await??;
        if buffer.len() == buffer.capacity() && buffer.len() < MAX_BUFFER {
            buffer = Vec::with_capacity(buffer.len() * 2);
        }
        buffer.clear();
    }
    to.shutdown().await
}
