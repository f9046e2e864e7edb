//! What happens to a sandbox by itself. A stopped workspace has no timer, so it costs no CPU.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until};

use super::Sandbox;
use crate::state::Event;
use crate::{Action, Class, Depth, Error, Timestamp};

/// The pause before a failed sleep or destroy is tried again.
pub(super) const RETRY_AFTER: Duration = Duration::from_secs(30);
/// Jobs that use more than one part in this many of a CPU are at work, and not just waiting.
const BUSY_SHARE: u32 = 50;

/// Dropping it cancels the wait, but never a transition that has begun.
pub(super) struct Timer(AbortHandle);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Sandbox {
    /// Requests only note the time. The timer finds that out when it fires, and waits on.
    pub(super) fn start_idle_timer(self: &Arc<Self>) {
        let (sandbox, awake_since) = (self.clone(), Instant::now());
        let timer = self.timer(async move {
            loop {
                sleep_until(sandbox.idle_deadline(awake_since)).await;
                if let Err(error) = sandbox.detached(sandbox.clone().sleep_if_idle(awake_since)).await {
                    tracing::warn!(sandbox = ?sandbox.record().id, %error, "cannot put an idle sandbox to sleep");
                    sleep(RETRY_AFTER).await;
                }
            }
        });
        self.volatile.lock().idle_timer = Some(timer);
    }

    fn idle_deadline(&self, awake_since: Instant) -> Instant {
        let record = self.record();
        let by_traffic = self.door.last_active().unwrap_or(awake_since).max(awake_since) + record.idle_timeout;
        let extension = record.awake_until.map(Timestamp::remaining).filter(|left| !left.is_zero());
        extension.map_or(by_traffic, |left| by_traffic.max(Instant::now() + left))
    }

    /// The time before which it will not fall asleep by itself.
    pub fn deadline(&self) -> Timestamp {
        let record = self.record();
        let by_traffic = self.last_active().unwrap_or(record.created_at).plus(record.idle_timeout);
        by_traffic.max(record.awake_until.unwrap_or(by_traffic))
    }

    /// As far as this process knows.
    fn last_active(&self) -> Option<Timestamp> {
        self.door.last_active().map(|at| Timestamp::now().minus(at.elapsed()))
    }

    pub(crate) fn last_used(&self) -> Option<Timestamp> {
        self.last_active().or(self.record().rest.map(|rest| rest.since))
    }

    /// Goes deeper, unless it has been woken or paused meanwhile.
    pub(crate) async fn sink(self: &Arc<Self>, depth: Depth) -> Result<(), Error> {
        let rest = self.record().rest;
        let mut version = self.turn.lock().await;
        if self.record().rest != rest || !self.record().may_sink_to(depth) {
            return Ok(());
        }
        self.apply(&mut version, Event::Sink(depth)).await
    }

    async fn sleep_if_idle(self: Arc<Self>, awake_since: Instant) -> Result<(), Error> {
        let mut version = self.turn.lock().await;
        if Instant::now() < self.idle_deadline(awake_since) {
            return Ok(());
        }
        if self.jobs_are_busy().await || !self.door.shut_if_empty() {
            self.door.touch();
            return Ok(());
        }
        self.apply(&mut version, Event::Owner(Action::Sleep(Depth::Frozen))).await
    }

    /// Whether they have worked since the last look. A job that ends takes its time out of the sum.
    async fn jobs_are_busy(&self) -> bool {
        let Some((status, run)) = self.fresh_status().await.zip(self.run()) else { return false };
        let (used, before) =
            (status.job_cpu_time, std::mem::replace(&mut *run.job_cpu_time.lock(), status.job_cpu_time));
        used.checked_sub(before).unwrap_or(used) > self.record().idle_timeout / BUSY_SHARE
    }

    pub(super) fn start_expiry_timer(self: &Arc<Self>) {
        let record = self.record();
        if record.class != Class::Ephemeral {
            return;
        }
        let left = self.services.settings.ephemeral_max_runtime.saturating_sub(record.created_at.elapsed());
        let sandbox = self.clone();
        let timer = self.timer(async move {
            sleep(left).await;
            sandbox.destroy_eventually().await;
        });
        self.volatile.lock().expiry_timer = Some(timer);
    }

    fn timer(&self, wait: impl Future<Output = ()> + Send + 'static) -> Timer {
        Timer(self.services.runtime.spawn(wait).abort_handle())
    }
}
