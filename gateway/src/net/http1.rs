//! HTTP/1.1, with what hyper leaves to its user: a deadline for a head, and giving back an idle connection's buffers.

use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::Context;
use std::time::Duration;

use bytes::Bytes;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, Sleep, sleep, timeout, timeout_at};

use super::Visitor;
use super::connection::{drive, service};
use super::watched::Watched;
use crate::limits::{BODY_BUFFER, CLOSE_TIMEOUT, HYPERS_OWN_MAX_HEADERS, Limits};

/// A connection that has been idle for between one and two of these is taken away from hyper until it speaks again.
const SHELVE_AFTER: Duration = Duration::from_millis(100);

pub(super) trait Transport: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Transport for S {}

/// Why a connection is taken from hyper.
#[derive(PartialEq, Eq)]
enum Interruption {
    HeadIsLate,
    Idle,
}

pub(super) async fn serve(stream: impl Transport, visitor: Rc<Visitor>) {
    let mut stream = Watched::new(stream);
    while let Some(idle) = Box::pin(serve_until_idle(stream, &visitor)).await {
        stream = idle;
        if stream.unread.is_empty() {
            match timeout_at(visitor.idle_deadline(), stream.stream.read_u8()).await {
                Ok(Ok(first)) => stream.unread = vec![first].into(),
                _ => return drop(timeout(CLOSE_TIMEOUT, stream.stream.shutdown()).await),
            }
        }
    }
}

/// Returns the stream if the connection is not over, with whatever hyper had read of a next request.
async fn serve_until_idle<S: Transport>(stream: Watched<S>, visitor: &Rc<Visitor>) -> Option<Watched<S>> {
    let (limits, signs) = (&visitor.gateway().limits, stream.signs.clone());
    let mut connection =
        builder(limits).serve_connection(TokioIo::new(stream), service(visitor.clone())).with_upgrades();

    // Bytes that arrive while the connection stays idle are part of a head. Only then is there a timer for it.
    let (mut last_period, mut head_timer) = (visitor.idle_period(), None::<Pin<Box<Sleep>>>);
    let (mut shelf_timer, mut period_at_last_look) = (pin!(sleep(SHELVE_AFTER)), None);
    let watch = |cx: &mut Context<'_>| {
        let (heard, period) = (signs.heard.load(Ordering::Relaxed), visitor.idle_period());
        signs.heard.store(false, Ordering::Relaxed);
        if std::mem::replace(&mut last_period, period) != period || period.is_none() {
            head_timer = None;
        } else if heard {
            head_timer.get_or_insert_with(|| Box::pin(sleep(limits.head)));
        }
        if let Some(timer) = &mut head_timer {
            let is_late = timer.as_mut().poll(cx).is_ready();
            return if is_late { ControlFlow::Break(Interruption::HeadIsLate) } else { ControlFlow::Continue(()) };
        }
        // After an early answer hyper may still be amid a body, and a new start would read its rest as a request.
        let is_between_requests = period.is_some() && !visitor.had_body.get() && !signs.sending.load(Ordering::Relaxed);
        while is_between_requests && shelf_timer.as_mut().poll(cx).is_ready() {
            if std::mem::replace(&mut period_at_last_look, period) == period {
                return ControlFlow::Break(Interruption::Idle);
            }
            shelf_timer.as_mut().reset(Instant::now() + SHELVE_AFTER);
        }
        ControlFlow::Continue(())
    };
    let interruption = drive(Pin::new(&mut connection), visitor, |open| open.graceful_shutdown(), watch).await?;
    let parts = connection.into_parts().filter(|_| interruption == Interruption::Idle)?;
    let mut stream = parts.io.into_inner();
    stream.unread = Bytes::copy_from_slice(&parts.read_buf);
    Some(stream)
}

fn builder(limits: &Limits) -> Builder {
    let mut builder = Builder::new();
    // hyper's own head timer also runs between requests, so it cannot be shorter than the keep-alive.
    builder
        .header_read_timeout(None)
        .max_header_size(limits.head_bytes as usize)
        .max_buf_size(BODY_BUFFER.max(limits.head_bytes as usize));
    if limits.headers != HYPERS_OWN_MAX_HEADERS {
        builder.max_headers(limits.headers);
    }
    builder
}
