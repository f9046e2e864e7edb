//! Serves one connection, with one timer for all of its requests.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Role, Visitor, http1, http2};
use crate::limits::CLOSE_TIMEOUT;
use crate::reply::Reply;
use crate::request;

/// The protocols are boxed, so that a connection holds memory only for the one that it speaks.
pub(super) async fn serve(stream: TcpStream, visitor: Rc<Visitor>) {
    if visitor.role != Role::Https {
        return Box::pin(http1::serve(stream, visitor)).await;
    }
    let handshake = timeout(visitor.gateway().limits.tls_handshake, visitor.worker.tls.accept(stream));
    let Ok(Ok(stream)) = Box::pin(handshake).await else { return };
    let served: Pin<Box<dyn Future<Output = ()>>> = match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => Box::pin(http2::serve(stream, visitor)),
        _ => Box::pin(http1::serve(stream, visitor)),
    };
    served.await;
}

pub(super) fn service(
    visitor: Rc<Visitor>,
) -> impl Service<Request<Incoming>, Response = Response<Reply>, Error = Infallible, Future: 'static> {
    service_fn(move |request| request::handle(visitor.busy(), visitor.clone(), request))
}

/// Polls the connection to its end, and closes it when it has been idle for too long. `after_poll` runs whenever the
/// connection has done all that it can, and returns whether it may go on.
pub(super) async fn drive<C: Future>(
    mut connection: Pin<&mut C>,
    visitor: &Visitor,
    close: impl FnOnce(Pin<&mut C>),
    mut after_poll: impl FnMut(&mut Context<'_>) -> bool,
) {
    let limits = &visitor.gateway().limits;
    let mut timer = pin!(sleep_until(visitor.idle_deadline().min(Instant::now() + limits.keep_alive)));
    let mut close = Some(close);
    poll_fn(|cx| {
        while timer.as_mut().poll(cx).is_ready() {
            let (now, deadline) = (Instant::now(), visitor.idle_deadline());
            if deadline > now {
                timer.as_mut().reset(deadline.min(now + limits.keep_alive));
            } else if let Some(close) = close.take().filter(|_| visitor.idle_period() != Some(0)) {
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
