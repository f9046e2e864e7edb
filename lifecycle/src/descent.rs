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
use crate::{Depth, Error, Record, Sandbox, SandboxId};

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
            let all = sleepers.least_recently_used_first();
            // A page-out loses nothing, so all of those come before any stop.
            for (depth, delay) in [(Depth::PagedOut, self.page_out_after), (Depth::Stopped, self.stop_after)] {
                let mut is_short = (self.is_memory_short)();
                for sandbox in &all {
                    let step = (sandbox.record().id, depth);
                    if !is_due(&sandbox.record(), depth, delay, is_short) || failed.contains_key(&step) {
                        continue;
                    }
                    match sandbox.sink(depth).await {
                        Ok(()) => is_short = (self.is_memory_short)(),
                        Err(error) => {
                            failed.insert(step, Instant::now());
                            if !matches!(error, Error::Backend(BackendError::Refused { .. })) {
                                tracing::warn!(sandbox = ?step.0, depth = depth.as_str(), %error, "cannot deepen a sleep");
                            }
                        }
                    }
                }
            }
        }
    }
}

/// A shortage spares what is in swap already: its stop would end its processes, and free next to nothing.
fn is_due(record: &Record, depth: Depth, delay: Option<Duration>, is_memory_short: bool) -> bool {
    let is_overdue = record.rest.zip(delay).is_some_and(|(rest, delay)| rest.since.elapsed() >= delay);
    record.may_sink_to(depth) && (is_overdue || (is_memory_short && record.state.depth() == Some(Depth::Frozen)))
}
