use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use wakegate_auth::Sealed;
use wakegate_sources::{Origin, Source};

use crate::backend::Provision;
use crate::{Blueprint, Class, Depth, Gate, Limits, Owner, Port, Position, PreviewRules, SandboxId, SnapshotId, State};

/// For finding sandboxes by. They grant nothing.
pub type Labels = BTreeMap<String, String>;

/// All that is stored of a sandbox. A change replaces it whole, so a reader never sees half of one.
#[derive(Clone, Debug)]
pub struct Record {
    pub id: SandboxId,
    pub owner: Owner,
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
    pub labels: Labels,
    pub labels_revision: u32,
    pub state: State,
    /// Set while the state has a depth.
    pub rest: Option<Rest>,
    pub wakes: u32,
    /// It does not fall asleep by itself before this.
    pub awake_until: Option<Timestamp>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub provision: Arc<Provision>,
    pub recipe: Arc<Recipe>,
    pub(crate) undo: Option<Undo>,
    pub(crate) env: Sealed,
}

/// How a sandbox came to be.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    /// Vercel's `projectId`. A name is unique within it.
    pub namespace: Option<String>,
    pub repository: Option<String>,
    pub revision: Option<String>,
    pub setup: Option<Vec<String>>,
    pub from_snapshot: Option<SnapshotId>,
    pub forked_from: Option<SandboxId>,
    pub checkpoint: Option<Checkpoint>,
    /// Why its creation failed.
    pub failure: Option<String>,
    /// It was given no command, so another image brings its own.
    pub(crate) runs_entrypoint: bool,
    /// Its creator was answered at once, so it must not vanish if its creation fails.
    pub(crate) is_followed: bool,
    /// Of a request that came with an `Idempotency-Key`.
    pub(crate) request_digest: Option<String>,
}

/// The snapshot that is taken before the command first starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Checkpoint {
    Pending,
    Ready(SnapshotId),
    Failed,
}

/// Says that whatever runs in the sandbox is not what its record describes, and must be stopped.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Undo {
    /// Where its files must be taken from.
    pub(crate) files: Option<SnapshotId>,
}

impl Recipe {
    pub(crate) fn note_source(&mut self, source: Option<&Source>) {
        (self.repository, self.revision) = match source {
            Some(Source { origin: Origin::Git(git), .. }) => (Some(git.url.to_string()), git.revision.clone()),
            Some(_) => (None, None),
            None => return,
        };
    }
}

/// One sleep, through all of its depths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rest {
    pub since: Timestamp,
    /// Its owner paused it, or it may have a process that a boot would not bring back.
    pub keeps_processes: bool,
}

impl Record {
    pub fn position(&self) -> Position {
        (self.created_at, self.id)
    }

    /// What would make the same sandbox again.
    pub fn blueprint(&self) -> Blueprint {
        let program = &self.provision.program;
        let is_given = !self.recipe.runs_entrypoint && program.directory == self.provision.work_dir;
        Blueprint {
            image: self.image.clone(),
            command: Some(program.argv.clone()).filter(|argv| is_given && !argv.is_empty()),
            limits: self.limits,
            is_operators: false,
            work_dir_alias: program.alias.clone(),
        }
    }

    pub(crate) fn moved_to(self, state: State) -> Self {
        let woke = state == State::Running && self.state.depth().is_some();
        let rest = self.rest.unwrap_or(Rest { since: Timestamp::now(), keeps_processes: true });
        Self {
            state,
            rest: state.depth().map(|_| rest),
            awake_until: self.awake_until.filter(|_| state == State::Running),
            wakes: self.wakes.saturating_add(woke.into()),
            updated_at: Timestamp::now(),
            ..self
        }
    }

    /// At rest with no processes, and still parked if it was.
    pub(crate) fn stopped(self) -> Self {
        let resting = crate::state::resting(self.class, Depth::Stopped);
        let state = if let State::Parked(_) = self.state { State::Parked(Depth::Stopped) } else { resting };
        self.moved_to(state)
    }

    pub(crate) fn relabel(&mut self, labels: Labels) {
        (self.labels, self.labels_revision) = (labels, self.labels_revision.wrapping_add(1));
    }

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
