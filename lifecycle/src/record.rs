use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use wakegate_auth::Sealed;

use crate::backend::Provision;
use crate::{Class, Depth, Gate, Limits, Port, PreviewRules, SandboxId, State};

/// All that is stored of a sandbox. A change replaces it whole, so a reader never sees half of one.
#[derive(Clone, Debug)]
pub struct Record {
    pub id: SandboxId,
    pub name: String,
    pub class: Class,
    pub backend: String,
    pub image: Option<String>,
    pub limits: Limits,
    pub idle_timeout: Duration,
    /// Only these have links.
    pub ports: Vec<Port>,
    pub gate: Gate,
    pub rules: Arc<PreviewRules>,
    pub state: State,
    /// Set while the state has a depth.
    pub rest: Option<Rest>,
    pub wakes: u32,
    /// It does not fall asleep by itself before this.
    pub awake_until: Option<Timestamp>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub provision: Arc<Provision>,
    pub(crate) env: Sealed,
}

/// One sleep, through all of its depths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rest {
    pub since: Timestamp,
    /// Its owner paused it, or it may have a process that a boot would not bring back.
    pub keeps_processes: bool,
}

impl Record {
    /// Whether it may go to this depth without being asked to.
    pub(crate) fn may_sink_to(&self, depth: Depth) -> bool {
        let may_stop = matches!(self.state, State::Sleeping(_)) && self.rest.is_some_and(|rest| !rest.keeps_processes);
        self.state.depth().is_some_and(|now| now < depth) && (depth != Depth::Stopped || may_stop)
    }
}

/// Unix milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn now() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self(i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX))
    }

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(span.as_millis()).unwrap_or(i64::MAX)))
    }

    pub(crate) fn minus(self, span: Duration) -> Self {
        Self(self.0 - Self(0).plus(span).0)
    }

    /// Zero for a time in the past.
    pub fn remaining(self) -> Duration {
        Duration::from_millis(u64::try_from(self.0 - Self::now().0).unwrap_or(0))
    }

    /// Zero for a time in the future.
    pub fn elapsed(self) -> Duration {
        Duration::from_millis(u64::try_from(Self::now().0 - self.0).unwrap_or(0))
    }
}
