//! Serves one connection, with one timer for all of its requests.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use hyper::body::{Body, Incoming};
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::socket::{Socket, Tls};
use super::{Role, Visitor, http1, http2};
use crate::limits::{BODY_BUFFER, CLOSE_TIMEOUT};
use crate::reply::Reply;
use crate::request;

/// Each stage is boxed, so that a connection holds memory only for the one that it is in.
pub(super) async fn serve(stream: TcpStream, visitor: Rc<Visitor>) {
    if visitor.role != Role::Https {
        return Box::pin(http1::serve(stream, visitor)).await;
    }
    let Some(stream) = Box::pin(shake_hands(stream, &visitor)).await else { return };
    let served: Pin<Box<dyn Future<Output = ()>>> = match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => Box::pin(http2::serve(stream, visitor)),
        _ => Box::pin(http1::serve(stream, visitor)),
    };
    served.await;
}

async fn shake_hands(stream: TcpStream, visitor: &Visitor) -> Option<Tls> {
    let handshake = visitor.worker.tls.accept(Socket::new(stream));
    let mut stream = timeout(visitor.gateway().limits.tls_handshake, handshake).await.ok()?.ok()?;
    stream.get_mut().1.set_buffer_limit(Some(BODY_BUFFER));
    Some(Box::new(stream))
}

pub(super) fn service(
    visitor: Rc<Visitor>,
) -> impl Service<Request<Incoming>, Response = Response<Reply>, Error = !, Future: 'static> {
    service_fn(move |request: Request<Incoming>| {
        visitor.had_body.set(!request.body().is_end_stream());
        // Boxed at once, or hyper would copy its kilobytes several times, and keep room for them while idle.
        Box::pin(request::handle(visitor.busy(), visitor.clone(), request))
    })
}

/// Polls the connection to its end, and closes it when it has been idle for too long. `after_poll` runs whenever the
/// connection has done all that it can, and may break off with a value of its own.
pub(super) async fn drive<C: Future, B>(
    mut connection: Pin<&mut C>,
    visitor: &Visitor,
    close: impl FnOnce(Pin<&mut C>),
    mut after_poll: impl FnMut(&mut Context<'_>) -> ControlFlow<B>,
) -> Option<B> {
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
                return Poll::Ready(None);
            }
        }
        let finished = connection.as_mut().poll(cx).is_ready();
        match after_poll(cx) {
            _ if finished => Poll::Ready(None),
            ControlFlow::Continue(()) => Poll::Pending,
            ControlFlow::Break(value) => Poll::Ready(Some(value)),
        }
    })
    .await
}
