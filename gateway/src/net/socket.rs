//! A visitor's TCP socket, under TLS, with few system calls.
//!
//! rustls reads one record at a time, and each read of an upload costs an acknowledgement and a wake-up. So a visitor
//! who sends much is read from in large pieces. The buffer for that goes as soon as it has been used up.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::limits::BODY_BUFFER;

/// A read of this much plain text is part of an upload, and more of it has probably come.
const LARGE_READ: usize = 8 << 10;

/// Boxed, since it is over a kilobyte, and every future that it passed through would keep room for it.
pub(super) type Tls = Box<tokio_rustls::server::TlsStream<Socket>>;

pub(super) struct Socket {
    tcp: TcpStream,
    ahead: BytesMut,
    /// Whether the last read filled all that it was given.
    has_more: bool,
}

impl Socket {
    pub(super) fn new(tcp: TcpStream) -> Self {
        Self { tcp, ahead: BytesMut::new(), has_more: false }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.ahead.is_empty() {
            if !this.has_more {
                ready!(Pin::new(&mut this.tcp).poll_read(cx, buf))?;
                this.has_more = buf.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            let mut ahead = BytesMut::with_capacity(BODY_BUFFER);
            this.has_more = ready!(pin!(this.tcp.read_buf(&mut ahead)).poll(cx))? >= LARGE_READ;
            this.ahead = ahead;
        }
        let length = this.ahead.len().min(buf.remaining());
        buf.put_slice(&this.ahead[..length]);
        this.ahead.advance(length);
        if this.ahead.is_empty() {
            this.ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        wakegate_lifecycle::backend::poll_send(&mut self.tcp, cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

/// Reads as many records as have come, where TLS alone would hand an upload on one record at a time.
pub(super) fn poll_read_all(
    mut stream: impl AsyncRead + Unpin,
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    let mut before = buf.filled().len();
    ready!(Pin::new(&mut stream).poll_read(cx, buf))?;
    while buf.filled().len() - before >= LARGE_READ && buf.remaining() > 0 {
        before = buf.filled().len();
        // What has been read goes first. A stream that has failed fails again at the next read.
        let _ = Pin::new(&mut stream).poll_read(cx, buf);
    }
    Poll::Ready(Ok(()))
}
