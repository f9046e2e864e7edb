//! The slow way into a sandbox: wake it if need be, wait for the port, and dial.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::time::{Instant, sleep, timeout};

use super::run::Missed;
use super::{Lease, RunId, Sandbox};
use crate::backend::Stream;
use crate::state::Event;
use crate::{Class, Error, Port, Problem, State};

/// How long an engine may take to admit that a sandbox whose agent has gone is dead.
const LOSS_NOTICED_WITHIN: Duration = Duration::from_secs(5);

/// The wake under way. Its lease is taken under the lifecycle lock, so a sleep that is queued right behind it cannot
/// shut out the requests that waited.
pub(super) type SharedWake = Shared<BoxFuture<'static, Result<Lease, Unreachable>>>;

/// A new connection to an app.
pub struct Connection {
    pub stream: Stream,
    pub lease: Lease,
    /// Whether it had to wait for a wake or for the app to start.
    pub waited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// It is in a state that traffic does not wake it from.
    Suspended(State),
    /// Too many requests are waiting already.
    Crowded,
    /// The cause is in the log.
    WakeFailed,
    App(Problem),
}

/// One place among the requests that are being held.
struct Place<'a>(&'a AtomicUsize);

impl Sandbox {
    /// A lease, after a wake if one is needed. All callers share one wake, and cancelling this does not cancel it.
    pub async fn lease(self: &Arc<Self>) -> Result<Lease, Unreachable> {
        match self.try_lease() {
            Some(lease) => Ok(lease),
            None => self.shared_wake().await,
        }
    }

    /// Holds the caller until the port accepts, for at most the wake timeout. May be cancelled.
    pub async fn connect(self: &Arc<Self>, port: Port) -> Result<Connection, Unreachable> {
        let settings = &self.services.settings;
        let _places =
            (Place::take(&self.held, settings.max_held_each)?, Place::take(&self.services.held, settings.max_held)?);
        let attempt = timeout(settings.wake_timeout, self.connect_eventually(port));
        attempt.await.unwrap_or(Err(Unreachable::App(Problem::TooSlow(port))))
    }

    /// One try, for traffic that must neither wake the sandbox nor keep it awake.
    pub async fn connect_quietly(&self, port: Port) -> Option<(Stream, RunId)> {
        let run = self.run().filter(|_| self.is_awake())?;
        Some((run.dial_once(port).await?, run.id))
    }

    async fn connect_eventually(self: &Arc<Self>, port: Port) -> Result<Connection, Unreachable> {
        let mut waited = !self.is_awake();
        let mut lost_since = None;
        loop {
            let lease = self.lease().await?;
            let dialled = match self.run().filter(|run| run.id == lease.run()) {
                Some(run) => run.dial(port, &self.record.load_full().ports, self.services.settings.wake_timeout).await,
                None => Err(Missed::FellAsleep),
            };
            match dialled {
                Ok((stream, waited_for_app)) => {
                    return Ok(Connection { stream, lease, waited: waited || waited_for_app });
                }
                Err(Missed::App(problem)) => return Err(Unreachable::App(problem)),
                Err(Missed::FellAsleep) => {}
                Err(Missed::Lost(error)) => {
                    if lost_since.get_or_insert_with(Instant::now).elapsed() > LOSS_NOTICED_WITHIN {
                        tracing::warn!(sandbox = ?self.record().id, %error, "cannot reach into a sandbox");
                        return Err(Unreachable::WakeFailed);
                    }
                    drop(lease);
                    let _ = self.recheck().await;
                }
            }
            waited = true;
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn shared_wake(self: &Arc<Self>) -> SharedWake {
        let start = || {
            let task = self.services.runtime.spawn(self.clone().wake());
            task.map(|outcome| outcome.unwrap_or(Err(Unreachable::WakeFailed))).boxed().shared()
        };
        self.volatile.lock().wake.get_or_insert_with(start).clone()
    }

    async fn wake(self: Arc<Self>) -> Result<Lease, Unreachable> {
        let may_wake = self.record().class == Class::Workspace && !matches!(self.record().state, State::Parked(_));
        let mut version = if may_wake { self.urgent_turn().await } else { self.turn.lock().await };
        let outcome = self.apply(&mut version, Event::Traffic).await;
        self.volatile.lock().wake = None;
        match outcome {
            Ok(()) => self.try_lease().ok_or(Unreachable::WakeFailed),
            Err(Error::WrongState(state)) => Err(Unreachable::Suspended(state)),
            Err(error) => {
                tracing::warn!(sandbox = ?self.record().id, %error, "cannot wake a sandbox");
                Err(Unreachable::WakeFailed)
            }
        }
    }
}

impl<'a> Place<'a> {
    fn take(count: &'a AtomicUsize, limit: usize) -> Result<Self, Unreachable> {
        let (taken, place) = (count.fetch_add(1, Ordering::Relaxed), Self(count));
        if taken < limit { Ok(place) } else { Err(Unreachable::Crowded) }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
