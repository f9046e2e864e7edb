//! Every sandbox, by its id.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;

use crate::{Class, Sandbox, SandboxId};

#[derive(Default)]
pub(crate) struct Registry {
    by_id: DashMap<SandboxId, Arc<Sandbox>, foldhash::fast::RandomState>,
    /// Kept here, since the store would go through all of its rows to count them.
    ephemerals: AtomicU64,
    workspaces: AtomicU64,
}

impl Registry {
    pub(crate) fn get(&self, id: SandboxId) -> Option<Arc<Sandbox>> {
        self.by_id.get(&id).map(|entry| entry.clone())
    }

    pub(crate) fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.iter().map(|entry| entry.clone()).collect()
    }

    pub(crate) fn count(&self, class: Class) -> u64 {
        self.counter(class).load(Ordering::Relaxed)
    }

    pub(crate) fn insert(&self, sandbox: Arc<Sandbox>) {
        let record = sandbox.record();
        self.counter(record.class).fetch_add(1, Ordering::Relaxed);
        self.by_id.insert(record.id, sandbox);
    }

    pub(crate) fn remove(&self, id: SandboxId) {
        if let Some((_, sandbox)) = self.by_id.remove(&id) {
            self.counter(sandbox.record().class).fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn counter(&self, class: Class) -> &AtomicU64 {
        match class {
            Class::Ephemeral => &self.ephemerals,
            Class::Workspace => &self.workspaces,
        }
    }
}
