//! Serves one connection, with one timer for all of its requests.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::batch::Batched;
use super::{Role, Visitor, Worker};
use crate::limits::{
    CLOSE_TIMEOUT, H2_CONNECTION_WINDOW, H2_STREAM_WINDOW, MAX_H2_STREAMS, MAX_HEAD_BYTES, TLS_HANDSHAKE_TIMEOUT,
};
use crate::reply::Reply;
use crate::request;

/// The protocols are boxed, so that a connection holds memory only for the one that it speaks.
pub(super) async fn serve(worker: Rc<Worker>, stream: TcpStream, peer: IpAddr, role: Role) {
    if role != Role::Https {
        return Box::pin(serve_http1(stream, Visitor::new(worker, peer, role))).await;
    }
    let Ok(Ok(stream)) = Box::pin(timeout(TLS_HANDSHAKE_TIMEOUT, worker.tls.accept(stream))).await else { return };
    let visitor = Visitor::new(worker, peer, role);
    let served: Pin<Box<dyn Future<Output = ()>>> = match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => Box::pin(serve_http2(stream, visitor)),
        _ => Box::pin(serve_http1(stream, visitor)),
    };
    served.await;
}

async fn serve_http1(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, visitor: Rc<Visitor>) {
    let connection = http1::Builder::new()
        .max_header_size(MAX_HEAD_BYTES as usize)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(stream), service(visitor.clone()))
        .with_upgrades();
    drive(pin!(connection), &visitor, |connection| connection.graceful_shutdown(), |_| true).await;
}

async fn serve_http2(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, visitor: Rc<Visitor>) {
    let stream = Batched::new(stream);
    let connection = http2::Builder::new(ThisThread)
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_concurrent_streams(MAX_H2_STREAMS)
        .initial_stream_window_size(H2_STREAM_WINDOW)
        .initial_connection_window_size(H2_CONNECTION_WINDOW)
        .enable_connect_protocol()
        .serve_connection(TokioIo::new(stream.clone()), service(visitor.clone()));
    let send_batch = |cx: &mut Context<'_>| !matches!(stream.poll_send(cx), Poll::Ready(Err(_)));
    drive(pin!(connection), &visitor, |connection| connection.graceful_shutdown(), send_batch).await;
}

fn service(
    visitor: Rc<Visitor>,
) -> impl Service<Request<Incoming>, Response = Response<Reply>, Error = Infallible, Future: 'static> {
    service_fn(move |request| request::handle(visitor.clone(), request))
}

/// Polls the connection to its end, and closes it when it has been idle for too long. `after_poll` runs whenever the
/// connection has done all that it can, and returns whether it is still sound.
async fn drive<C: Future>(
    mut connection: Pin<&mut C>,
    visitor: &Visitor,
    close: impl FnOnce(Pin<&mut C>),
    mut after_poll: impl FnMut(&mut Context<'_>) -> bool,
) {
    let mut timer = pin!(sleep_until(visitor.idle_deadline()));
    let mut close = Some(close);
    poll_fn(|cx| {
        while timer.as_mut().poll(cx).is_ready() {
            let (now, deadline) = (Instant::now(), visitor.idle_deadline());
            if deadline > now {
                timer.as_mut().reset(deadline);
            } else if let Some(close) = close.take() {
                close(connection.as_mut());
                timer.as_mut().reset(now + CLOSE_TIMEOUT);
            } else {
                return Poll::Ready(());
            }
        }
        let finished = connection.as_mut().poll(cx).is_ready();
        if after_poll(cx) && !finished { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
}

/// Runs HTTP/2 streams on their connection's worker.
#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(stream);
    }
}
