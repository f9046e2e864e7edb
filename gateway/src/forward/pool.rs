//! One worker's idle connections to apps.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::Either;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::HOST;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, Sleep, sleep};
use wakegate_lifecycle::backend::Stream;
use wakegate_lifecycle::{PreviewHost, RunId};

use super::body::Upload;
use crate::limits::{
    BODY_BUFFER, H2_STREAM_WINDOW, HYPERS_OWN_MAX_HEADERS, LOOK_AROUND_EVERY, Limits, MAX_IDLE_UPSTREAMS,
    UPSTREAM_IDLE_TIMEOUT,
};

const SWEEP_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Pool {
    /// Oldest first.
    idle: RefCell<HashMap<Destination, Vec<(Upstream, Instant)>>>,
    sweeping: Cell<bool>,
}

/// The run is part of the key, so a connection never outlives the boot that it was dialled into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Destination {
    pub(super) host: PreviewHost,
    pub(super) run: RunId,
    pub(super) protocol: Protocol,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Protocol {
    Http1,
    H2c,
}

/// A connection to an app. Even over HTTP/2 it carries one request at a time, so that no visitor can stall another.
/// Dropping it closes the connection, once its exchange is over.
pub(super) struct Upstream {
    sender: Sender,
    destination: Destination,
    pub(super) alarm: Pin<Box<Sleep>>,
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    H2c(http2::SendRequest<Upload>),
}

pub(super) type Sent = Result<Response<Incoming>, TrySendError<Request<Upload>>>;

impl Upstream {
    pub(super) async fn start(stream: Stream, destination: Destination, limits: &Limits) -> hyper::Result<Self> {
        let (stream, head_bytes) = (TokioIo::new(stream), limits.head_bytes as usize);
        let sender = match destination.protocol {
            Protocol::Http1 => {
                let mut builder = http1::Builder::new();
                if limits.headers != HYPERS_OWN_MAX_HEADERS {
                    builder.max_headers(limits.headers);
                }
                // A proxy must mend these two old forms, not refuse them (RFC 9112, 5.1 and 5.2).
                builder
                    .allow_spaces_after_header_name_in_responses(true)
                    .allow_obsolete_multiline_headers_in_responses(true);
                let (sender, connection) = builder
                    .max_header_size(head_bytes)
                    .max_buf_size(BODY_BUFFER.max(head_bytes))
                    .handshake(stream)
                    .await?;
                tokio::task::spawn_local(connection.with_upgrades());
                Sender::Http1(sender)
            }
            Protocol::H2c => {
                let mut builder = http2::Builder::new(ThisThread);
                builder.max_header_list_size(limits.head_bytes).initial_stream_window_size(H2_STREAM_WINDOW);
                let (sender, connection) = builder.handshake(stream).await?;
                tokio::task::spawn_local(connection);
                Sender::H2c(sender)
            }
        };
        Ok(Self { sender, destination, alarm: Box::pin(sleep(LOOK_AROUND_EVERY)) })
    }

    #[expect(clippy::result_large_err, reason = "hyper hands an unsent request back in its error")]
    pub(super) fn send(&mut self, mut request: Request<Upload>) -> impl Future<Output = Sent> + use<> {
        match &mut self.sender {
            Sender::Http1(sender) => Either::Left(sender.try_send_request(request)),
            Sender::H2c(sender) => {
                // HTTP/2 has the host in the URI.
                if let Some(host) = request.headers_mut().remove(HOST)
                    && let Ok(uri) = Uri::builder()
                        .scheme("http")
                        .authority(host.as_bytes())
                        .path_and_query(request.uri().to_string())
                        .build()
                {
                    *request.uri_mut() = uri;
                }
                Either::Right(sender.try_send_request(request))
            }
        }
    }

    fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::H2c(sender) => sender.is_ready(),
        }
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::H2c(sender) => sender.is_closed(),
        }
    }
}

#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

impl Pool {
    /// The most recently used connection that is ready, if it has been idle for less than `max_idle`.
    pub(super) fn take(&self, destination: Destination, max_idle: Duration) -> Option<Upstream> {
        let mut idle = self.idle.borrow_mut();
        let connections = idle.get_mut(&destination)?;
        // One that is not ready is closed, or still sending an upload that the app answered early.
        let newest = connections.iter().rposition(|(upstream, _)| upstream.is_ready())?;
        (connections[newest].1.elapsed() < max_idle).then(|| connections.remove(newest).0)
    }

    pub(super) fn put(self: &Rc<Self>, upstream: Upstream) {
        if upstream.is_closed() {
            return;
        }
        let mut idle = self.idle.borrow_mut();
        let connections = idle.entry(upstream.destination).or_default();
        if connections.len() < MAX_IDLE_UPSTREAMS {
            connections.push((upstream, Instant::now()));
        }
        if !self.sweeping.replace(true) {
            tokio::task::spawn_local(self.clone().sweep());
        }
    }

    /// Ends when the pool is empty, so that an idle gateway uses no CPU.
    async fn sweep(self: Rc<Self>) {
        while !self.idle.borrow().is_empty() {
            sleep(SWEEP_EVERY).await;
            let now = Instant::now();
            self.idle.borrow_mut().retain(|_, connections| {
                connections.retain(|(upstream, since)| now - *since < UPSTREAM_IDLE_TIMEOUT && !upstream.is_closed());
                !connections.is_empty()
            });
        }
        self.sweeping.set(false);
    }
}
