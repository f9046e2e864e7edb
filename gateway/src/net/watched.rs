//! The stream under an HTTP/1.1 connection. It tells what hyper does with it, and closes without losing a response.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::socket::poll_read_all;
use crate::limits::CLOSE_TIMEOUT;

pub(super) struct Watched<S> {
    pub(super) stream: S,
    /// Comes before anything more from the stream.
    pub(super) unread: Bytes,
    pub(super) signs: Arc<Signs>,
    lingering: Option<Pin<Box<Sleep>>>,
}

/// What the stream shows of hyper's state. All on one thread, but an upgrade wants the stream to be `Send`.
#[derive(Default)]
pub(super) struct Signs {
    pub(super) heard: AtomicBool,
    /// Something is written and not flushed, or the connection is closing.
    pub(super) sending: AtomicBool,
}

impl<S> Watched<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, unread: Bytes::new(), signs: Arc::default(), lingering: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(poll_read_all(&mut self.stream, cx, buf))?;
        } else {
            let length = self.unread.len().min(buf.remaining());
            buf.put_slice(&self.unread[..length]);
            self.unread.advance(length);
        }
        self.signs.heard.store(true, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.signs.sending.store(true, Ordering::Relaxed);
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.signs.sending.store(true, Ordering::Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes several times a request, mostly with nothing written.
        if self.signs.sending.load(Ordering::Relaxed) {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.signs.sending.store(false, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }

    /// Closing with an upload unread would send a reset, which can destroy the refusal that the visitor has yet to
    /// read. So what still comes is thrown away for a moment (RFC 9112, 9.6).
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.signs.sending.store(true, Ordering::Relaxed);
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
