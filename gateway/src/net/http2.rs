//! HTTP/2. The h2 crate bounds floods of frames; this adds the limits on cancelled requests and on shut windows.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use hyper::server::conn::http2::Builder;
use hyper_util::rt::TokioIo;
use tokio::time::{Sleep, sleep};

use super::batch::Batched;
use super::connection::{drive, service};
use super::socket::Tls;
use super::{Visitor, WaitingOn};
use crate::limits::{BODY_BUFFER, H2_STREAM_WINDOW};

pub(super) async fn serve(stream: Tls, visitor: Rc<Visitor>) {
    let (limits, stream) = (&visitor.gateway().limits, Batched::new(stream));
    let connection = Builder::new(Streams(visitor.clone()))
        .max_header_list_size(limits.head_bytes)
        .max_concurrent_streams(limits.h2_streams)
        // A browser that leaves a page cancels all of its requests at once, some of them not yet looked at.
        .max_pending_accept_reset_streams(limits.h2_streams as usize)
        .initial_stream_window_size(H2_STREAM_WINDOW)
        .initial_connection_window_size(H2_STREAM_WINDOW * limits.h2_streams)
        .max_send_buf_size(BODY_BUFFER / 4)
        .enable_connect_protocol()
        .serve_connection(TokioIo::new(stream.clone()), service(visitor.clone()));
    let is_sound = |cx: &mut Context<'_>| {
        let is_broken = matches!(stream.poll_send(cx), Poll::Ready(Err(_))) || visitor.cancels_too_much();
        if is_broken { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    drive(pin!(connection), &visitor, |connection| connection.graceful_shutdown(), is_sound).await;
}

/// Runs each stream on its connection's worker.
#[derive(Clone)]
struct Streams(Rc<Visitor>);

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(until_stalled(Box::pin(stream), self.0.clone()));
    }
}

/// While a visitor keeps a stream's window shut, its body is never polled, and so cannot time itself out. Dropping
/// the stream from out here resets it, and frees its lease and its connection to the app.
fn until_stalled(mut stream: Pin<Box<impl Future<Output = ()>>>, visitor: Rc<Visitor>) -> impl Future<Output = ()> {
    let mut timer = None::<Pin<Box<Sleep>>>;
    poll_fn(move |cx| {
        visitor.take_waiting_on();
        if stream.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if let Some(waiting_on) = visitor.take_waiting_on() {
            timer = (waiting_on == WaitingOn::Visitor).then(|| Box::pin(sleep(visitor.gateway().limits.stall)));
        }
        timer.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(cx))
    })
}
