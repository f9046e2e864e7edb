//! Gathers HTTP/2 frames into few writes.
//!
//! The h2 crate flushes after every DATA frame, which costs a TLS record and a system call each. Here a flush only
//! promises to send, and the connection's task keeps the promise with `poll_send` before it goes to sleep. So nothing
//! is delayed, and all the responses that became ready together leave together.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::limits::BODY_BUFFER;

/// A batch this full is sent before more is taken.
const FULL: usize = BODY_BUFFER / 2;
const FIRST_CAPACITY: usize = 16 << 10;

pub(super) struct Batched<S>(Rc<RefCell<Batch<S>>>);

struct Batch<S> {
    stream: S,
    bytes: Vec<u8>,
    sent: usize,
    needs_flush: bool,
}

impl<S: AsyncWrite + Unpin> Batched<S> {
    pub(super) fn new(stream: S) -> Self {
        Self(Rc::new(RefCell::new(Batch { stream, bytes: Vec::new(), sent: 0, needs_flush: false })))
    }

    pub(super) fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let batch = &mut *self.0.borrow_mut();
        if batch.needs_flush {
            ready!(batch.poll_drain(cx))?;
            // An idle connection holds no buffer.
            batch.bytes = Vec::new();
            ready!(Pin::new(&mut batch.stream).poll_flush(cx))?;
            batch.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> Batch<S> {
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.bytes.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.bytes[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.sent += written,
            }
        }
        self.bytes.clear();
        self.sent = 0;
        Poll::Ready(Ok(()))
    }
}

impl<S> Clone for Batched<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Batched<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        super::socket::poll_read_all(&mut self.0.borrow_mut().stream, cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let batch = &mut *self.0.borrow_mut();
        if batch.bytes.len() >= FULL {
            ready!(batch.poll_drain(cx))?;
        }
        if batch.bytes.capacity() == 0 {
            batch.bytes.reserve(FIRST_CAPACITY);
        }
        let before = batch.bytes.len();
        bufs.iter().for_each(|buf| batch.bytes.extend_from_slice(buf));
        batch.needs_flush = true;
        Poll::Ready(Ok(batch.bytes.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_slow_reader_gets_every_byte_and_the_batch_stays_bounded() {
        let (near, mut far) = tokio::io::duplex(1000);
        let sent: Vec<u8> = (0..=250).cycle().take(500_000).collect();
        let write = async {
            let mut batched = Batched::new(near);
            for frame in sent.chunks(777) {
                batched.write_all(frame).await.unwrap();
                batched.flush().await.unwrap();
                assert!(batched.0.borrow().bytes.len() < FULL + 777);
            }
            batched.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        tokio::join!(write, far.read_to_end(&mut received)).1.unwrap();
        assert!(received == sent);
    }
}
