//! Takes frozen sandboxes deeper: after a delay, or at once while the host is short of memory.
//!
//! One task does it for all, one sandbox at a time, so that it frees no more than is needed and spares the disk.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::backend::{BackendError, Power};
use crate::{Depth, Error, Sandbox, SandboxId};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// For a step that failed, or that the host cannot take, such as a page-out with no swap.
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct Descent {
    /// Both count from when the sandbox fell asleep. None means only when memory is short.
    pub page_out_after: Option<Duration>,
    pub stop_after: Option<Duration>,
    pub is_memory_short: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The sandboxes that sleep with their processes. While there is none, nothing here uses any CPU.
#[derive(Default)]
pub(crate) struct Sleepers {
    all: Mutex<HashMap<SandboxId, Arc<Sandbox>>>,
    joined: Notify,
}

impl Sleepers {
    /// To be called whenever the sandbox's state has changed.
    pub(crate) fn note(&self, sandbox: &Arc<Sandbox>) {
        let record = sandbox.record();
        if record.state.power() == Power::Frozen {
            self.all.lock().insert(record.id, sandbox.clone());
            self.joined.notify_one();
        } else {
            self.all.lock().remove(&record.id);
        }
    }

    async fn wait_for_any(&self) {
        while self.all.lock().is_empty() {
            self.joined.notified().await;
        }
    }

    fn least_recently_used_first(&self) -> Vec<Arc<Sandbox>> {
        let mut all: Vec<_> = self.all.lock().values().cloned().collect();
        all.sort_by_cached_key(|sandbox| sandbox.last_used());
        all
    }
}

impl Descent {
    pub(crate) async fn run(self, sleepers: &Sleepers) {
        let mut failed = HashMap::new();
        loop {
            sleepers.wait_for_any().await;
            sleep(LOOK_EVERY).await;
            failed.retain(|_, at: &mut Instant| at.elapsed() < RETRY_AFTER);
            while let Some((sandbox, depth)) = self.next_step(sleepers, &failed) {
                let id = sandbox.record().id;
                if let Err(error) = sandbox.sink(depth).await {
                    failed.insert((id, depth), Instant::now());
                    if !matches!(error, Error::Backend(BackendError::Refused { .. })) {
                        tracing::warn!(sandbox = ?id, depth = depth.as_str(), %error, "cannot deepen a sleep");
                    }
                }
            }
        }
    }

    /// A page-out loses nothing, so all of those come before any stop.
    fn next_step(
        &self,
        sleepers: &Sleepers,
        failed: &HashMap<(SandboxId, Depth), Instant>,
    ) -> Option<(Arc<Sandbox>, Depth)> {
        let (all, is_short) = (sleepers.least_recently_used_first(), (self.is_memory_short)());
        [(Depth::PagedOut, self.page_out_after), (Depth::Stopped, self.stop_after)].into_iter().find_map(
            |(depth, delay)| {
                let is_due = |sandbox: &&Arc<Sandbox>| {
                    let record = sandbox.record();
                    let is_overdue = record.rest.zip(delay).is_some_and(|(rest, delay)| rest.since.elapsed() >= delay);
                    (is_short || is_overdue) && record.may_sink_to(depth) && !failed.contains_key(&(record.id, depth))
                };
                Some((all.iter().find(is_due)?.clone(), depth))
            },
        )
    }
}
