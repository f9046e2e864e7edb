//! Gathers HTTP/2 frames into few writes.
//!
//! The h2 crate flushes after every DATA frame, which costs a TLS record and a system call each. Here a flush only
//! promises to send, and the connection's task keeps the promise with `poll_send` before it goes to sleep. So nothing
//! is delayed, and all the responses that became ready together leave together.

use std::cell::RefCell;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::{Tls, poll_read_all};
use crate::limits::BODY_BUFFER;

/// A batch this full is sent before more is taken.
const FULL: usize = BODY_BUFFER / 2;
/// The most that a TLS record holds.
const RECORD: usize = 16 << 10;

#[derive(Clone)]
pub(super) struct Batched(Rc<RefCell<Batch>>);

struct Batch {
    stream: Tls,
    /// Less than a record. Whole records are encrypted straight from the caller's buffers, and wait in rustls.
    plain: Vec<u8>,
    /// The bytes taken since all were last sent.
    unsent: usize,
}

impl Batched {
    pub(super) fn new(mut stream: Tls) -> Self {
        stream.get_mut().1.set_buffer_limit(None);
        Self(Rc::new(RefCell::new(Batch { stream, plain: Vec::new(), unsent: 0 })))
    }

    pub(super) fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let batch = &mut *self.0.borrow_mut();
        if batch.unsent > 0 {
            // Taken, so that an idle connection holds no buffer.
            let plain = std::mem::take(&mut batch.plain);
            batch.stream.get_mut().1.writer().write_all(&plain)?;
            ready!(Pin::new(&mut batch.stream).poll_flush(cx))?;
            batch.unsent = 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl Batch {
    fn take(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.unsent += bytes.len();
        while let Some((fitting, rest)) = bytes.split_at_checked(RECORD - self.plain.len()) {
            // With no limit on its buffer, rustls takes all of it.
            let _ = self.stream.get_mut().1.writer().write_vectored(&[&self.plain, fitting].map(IoSlice::new))?;
            self.plain.clear();
            bytes = rest;
        }
        self.plain.reserve(RECORD - self.plain.len());
        self.plain.extend_from_slice(bytes);
        Ok(())
    }
}

impl AsyncRead for Batched {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        poll_read_all(&mut self.0.borrow_mut().stream, cx, buf)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.0.borrow().unsent >= FULL {
            ready!(self.poll_send(cx))?;
        }
        let batch = &mut *self.0.borrow_mut();
        Poll::Ready(bufs.iter().map(|buf| batch.take(buf).map(|()| buf.len())).sum())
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
