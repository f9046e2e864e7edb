//! HTTP/1.1, with the two duties that hyper leaves to its user: a deadline for a head, and a close that loses nothing.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::Visitor;
use super::connection::{drive, service};
use crate::limits::{BODY_BUFFER, CLOSE_TIMEOUT, HYPERS_OWN_MAX_HEADERS};

pub(super) async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, visitor: Rc<Visitor>) {
    let limits = &visitor.gateway().limits;
    let mut builder = Builder::new();
    // hyper's own head timer also runs between requests, so it cannot be shorter than the keep-alive.
    builder
        .header_read_timeout(None)
        .max_header_size(limits.head_bytes as usize)
        .max_buf_size(BODY_BUFFER.max(limits.head_bytes as usize));
    if limits.headers != HYPERS_OWN_MAX_HEADERS {
        builder.max_headers(limits.headers);
    }
    let heard = Arc::new(AtomicBool::new(false));
    let stream = Watched { stream, heard: heard.clone(), lingering: None };
    let connection = builder.serve_connection(TokioIo::new(stream), service(visitor.clone())).with_upgrades();

    // Bytes that arrive while the connection stays idle are part of a head. Only then is there a timer.
    let (mut last_period, mut head_timer) = (visitor.idle_period(), None::<Pin<Box<Sleep>>>);
    let head_is_on_time = |cx: &mut Context<'_>| {
        let (heard, period) = (heard.swap(false, Ordering::Relaxed), visitor.idle_period());
        if std::mem::replace(&mut last_period, period) != period || period.is_none() {
            head_timer = None;
        } else if heard {
            head_timer.get_or_insert_with(|| Box::pin(sleep(limits.head)));
        }
        head_timer.as_mut().is_none_or(|timer| timer.as_mut().poll(cx).is_pending())
    };
    drive(pin!(connection), &visitor, |connection| connection.graceful_shutdown(), head_is_on_time).await;
}

struct Watched<S> {
    stream: S,
    heard: Arc<AtomicBool>,
    lingering: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        self.heard.store(true, Ordering::Relaxed);
        Poll::Ready(outcome)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Closing with an upload unread would send a reset, which can destroy the refusal that the visitor has yet to
    /// read. So what still comes is thrown away for a moment (RFC 9112, 9.6).
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.lingering.is_none() {
            ready!(Pin::new(&mut this.stream).poll_shutdown(cx))?;
        }
        let timer = this.lingering.get_or_insert_with(|| Box::pin(sleep(CLOSE_TIMEOUT)));
        let mut waste = [std::mem::MaybeUninit::uninit(); 16 << 10];
        while timer.as_mut().poll(cx).is_pending() {
            let mut waste = ReadBuf::uninit(&mut waste);
            if ready!(Pin::new(&mut this.stream).poll_read(cx, &mut waste)).is_err() || waste.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
