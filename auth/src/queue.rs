//! The tries that wait for one password's slow check. They take turns, so one sandbox cannot fill the whole pool.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// Different texts, which is about a second of work. Any number of visitors may wait with the same one.
const MAX_WAITING: usize = 32;

/// Whether a text is the password. All who sent that text share it.
pub(crate) type Verdict = OnceCell<bool>;

#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) turn: tokio::sync::Mutex<()>,
    waiting: Mutex<Vec<([u8; 32], Weak<Verdict>)>>,
}

impl Queue {
    /// `None` if it is full. `digest` stands for the text.
    pub(crate) fn join(&self, digest: [u8; 32]) -> Option<Arc<Verdict>> {
        let mut waiting = self.waiting.lock();
        waiting.retain(|(_, verdict)| verdict.strong_count() > 0);
        let same = waiting.iter().filter(|(other, _)| *other == digest).find_map(|(_, verdict)| verdict.upgrade());
        same.or_else(|| {
            let verdict = (waiting.len() < MAX_WAITING).then(Arc::default)?;
            waiting.push((digest, Arc::downgrade(&verdict)));
            Some(verdict)
        })
    }
}
