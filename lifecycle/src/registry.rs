//! Every sandbox, by its id and by its account.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::RwLock;

use crate::{Account, Record, Sandbox, SandboxId, Timestamp};

/// A sandbox's place in lists. It never changes, so a list that goes on from one neither skips nor repeats.
pub type Position = (Timestamp, SandboxId);

#[derive(Default)]
pub(crate) struct Registry {
    by_id: DashMap<SandboxId, Arc<Sandbox>, foldhash::fast::RandomState>,
    by_age: RwLock<HashMap<Account, BTreeMap<Position, Arc<Sandbox>>>>,
}

/// A part of an account's sandboxes.
#[derive(Default)]
pub struct Selection<'a> {
    /// Without one, no record is looked at, which matters to an account with very many.
    pub filter: Option<&'a dyn Fn(&Record) -> bool>,
    pub oldest_first: bool,
    pub after: Option<Position>,
    pub skip: usize,
    pub take: usize,
}

pub struct Page {
    pub sandboxes: Vec<Arc<Sandbox>>,
    /// How many pass the filter, on any page.
    pub total: usize,
    pub has_more: bool,
}

impl Registry {
    pub(crate) fn get(&self, id: SandboxId) -> Option<Arc<Sandbox>> {
        self.by_id.get(&id).map(|entry| entry.clone())
    }

    pub(crate) fn all(&self) -> Vec<Arc<Sandbox>> {
        self.by_id.iter().map(|entry| entry.clone()).collect()
    }

    pub(crate) fn page(&self, account: &Account, wanted: &Selection<'_>) -> Page {
        let (by_age, none) = (self.by_age.read(), BTreeMap::new());
        let all = by_age.get(account).unwrap_or(&none);
        let passes = |sandbox: &Sandbox| wanted.filter.is_none_or(|filter| filter(&sandbox.record()));
        let in_order: Box<dyn Iterator<Item = (&Position, &Arc<Sandbox>)>> = match (wanted.oldest_first, wanted.after) {
            (true, after) => Box::new(all.iter().skip_while(move |(position, _)| Some(**position) <= after)),
            (false, Some(after)) => Box::new(all.range(..after).rev()),
            (false, None) => Box::new(all.iter().rev()),
        };
        let mut rest = in_order.map(|(_, sandbox)| sandbox).filter(|sandbox| passes(sandbox)).skip(wanted.skip);
        Page {
            sandboxes: rest.by_ref().take(wanted.take).cloned().collect(),
            has_more: rest.next().is_some(),
            total: if wanted.filter.is_some() {
                all.values().filter(|sandbox| passes(sandbox)).count()
            } else {
                all.len()
            },
        }
    }

    pub(crate) fn insert(&self, sandbox: Arc<Sandbox>) {
        let record = sandbox.record();
        let mut by_age = self.by_age.write();
        by_age.entry(record.owner.account.clone()).or_default().insert(record.position(), sandbox.clone());
        self.by_id.insert(record.id, sandbox);
    }

    pub(crate) fn remove(&self, record: &Record) {
        self.by_id.remove(&record.id);
        self.by_age.write().get_mut(&record.owner.account).map(|all| all.remove(&record.position()));
    }
}
