//! One worker's idle connections to apps.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep};
use wakegate_lifecycle::backend::Stream;
use wakegate_lifecycle::{PreviewHost, RunId};

use super::body::Upload;
use crate::limits::{MAX_HEAD_BYTES, MAX_IDLE_UPSTREAMS, UPSTREAM_IDLE_TIMEOUT};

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
}

/// An HTTP/1.1 connection to an app. Dropping it closes the connection, once its exchange is over.
pub(super) struct Upstream {
    pub(super) sender: SendRequest<Upload>,
    destination: Destination,
}

impl Upstream {
    pub(super) async fn start(stream: Stream, destination: Destination) -> hyper::Result<Self> {
        let (sender, connection) =
            Builder::new().max_header_size(MAX_HEAD_BYTES as usize).handshake(TokioIo::new(stream)).await?;
        tokio::task::spawn_local(connection.with_upgrades());
        Ok(Self { sender, destination })
    }
}

impl Pool {
    /// The most recently used connection that is ready, if it has been idle for less than `max_idle`.
    pub(super) fn take(&self, destination: Destination, max_idle: Duration) -> Option<Upstream> {
        let mut idle = self.idle.borrow_mut();
        let connections = idle.get_mut(&destination)?;
        // One that is not ready is closed, or still sending an upload that the app answered early.
        let newest = connections.iter().rposition(|(upstream, _)| upstream.sender.is_ready())?;
        (connections[newest].1.elapsed() < max_idle).then(|| connections.remove(newest).0)
    }

    pub(super) fn put(self: &Rc<Self>, upstream: Upstream) {
        if upstream.sender.is_closed() {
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
                connections
                    .retain(|(upstream, since)| now - *since < UPSTREAM_IDLE_TIMEOUT && !upstream.sender.is_closed());
                !connections.is_empty()
            });
        }
        self.sweeping.set(false);
    }
}
