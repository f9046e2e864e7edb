//! Counts the requests that are inside a sandbox, and keeps new ones out while it is not awake.
//!
//! Whether the door is open, which run it leads to and how many are inside share one word. So a request can never
//! slip in between the check that a sandbox is idle and its freeze.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::time::Instant;

use super::Sandbox;

const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;
const RUN_SHIFT: u32 = 32;

/// Lets an instant fit in an atomic.
static CLOCK_START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// One boot of a sandbox. A connection that was dialled into one run is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunId(u32);

#[derive(Default)]
pub(super) struct Door {
    word: AtomicU64,
    /// Milliseconds since `CLOCK_START`, rounded up, or zero for never.
    last_active: AtomicU64,
    runs: AtomicU32,
}

/// Keeps a sandbox awake. Its idle clock starts when the last one is dropped.
pub struct Lease {
    sandbox: Arc<Sandbox>,
    run: RunId,
}

impl Sandbox {
    /// A lease, if the sandbox is awake.
    pub fn try_lease(self: &Arc<Self>) -> Option<Lease> {
        self.door.enter().map(|run| Lease { sandbox: self.clone(), run })
    }

    pub fn is_awake(&self) -> bool {
        self.door.word.load(Ordering::Acquire) & OPEN != 0
    }

    /// Restarts the idle clock.
    pub fn touch(&self) {
        self.door.touch();
    }
}

impl Lease {
    pub fn run(&self) -> RunId {
        self.run
    }
}

/// Works at a shut door too: a sleep that waits for the original waits for the copy.
impl Clone for Lease {
    fn clone(&self) -> Self {
        self.sandbox.door.word.fetch_add(1, Ordering::AcqRel);
        Self { sandbox: self.sandbox.clone(), run: self.run }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.sandbox.door.leave();
    }
}

impl Door {
    fn enter(&self) -> Option<RunId> {
        let word = self.update(|word| (word & OPEN != 0).then_some(word + 1))?;
        Some(RunId((word >> RUN_SHIFT) as u32))
    }

    fn leave(&self) {
        self.touch();
        self.word.fetch_sub(1, Ordering::AcqRel);
    }

    pub(super) fn touch(&self) {
        let now = u64::try_from(CLOCK_START.elapsed().as_millis()).unwrap_or(0) + 1;
        self.last_active.store(now, Ordering::Release);
    }

    pub(super) fn last_active(&self) -> Option<Instant> {
        let millis = self.last_active.load(Ordering::Acquire);
        (millis != 0).then(|| *CLOCK_START + Duration::from_millis(millis))
    }

    pub(super) fn new_run(&self) -> RunId {
        RunId(self.runs.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn open(&self, run: RunId) {
        self.update(|word| Some(u64::from(run.0) << RUN_SHIFT | OPEN | word & INSIDE));
    }

    /// Those who are inside stay. Returns whether it was open.
    pub(super) fn shut(&self) -> bool {
        self.word.fetch_and(!OPEN, Ordering::AcqRel) & OPEN != 0
    }

    pub(super) fn shut_if_empty(&self) -> bool {
        self.update(|word| (word & (OPEN | INSIDE) == OPEN).then_some(word & !OPEN)).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.word.load(Ordering::Acquire) & INSIDE == 0
    }

    fn update(&self, change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        self.word.try_update(Ordering::AcqRel, Ordering::Acquire, change).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_forced_shut_keeps_the_count_for_the_next_run() {
        let door = Door::default();
        assert_eq!(door.enter(), None);
        door.open(RunId(7));
        assert_eq!(door.enter(), Some(RunId(7)));
        assert!(!door.shut_if_empty());
        assert!(door.shut());
        assert_eq!(door.enter(), None);
        door.open(RunId(u32::MAX));
        assert!(!door.is_empty());
        door.leave();
        assert!(door.shut_if_empty());
    }

    #[test]
    fn nobody_is_ever_inside_a_door_that_was_shut_as_empty() {
        let (door, frozen, done) = (Door::default(), AtomicBool::new(false), AtomicBool::new(false));
        door.open(RunId(0));
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while !done.load(Ordering::SeqCst) {
                    if door.shut_if_empty() {
                        frozen.store(true, Ordering::SeqCst);
                        frozen.store(false, Ordering::SeqCst);
                        door.open(RunId(0));
                    }
                }
            });
            let visits = std::iter::repeat_with(|| door.enter()).flatten().take(200_000);
            let met_frozen = visits.filter(|_| (frozen.load(Ordering::SeqCst), door.leave()).0).count();
            done.store(true, Ordering::SeqCst);
            assert_eq!(met_frozen, 0);
        });
    }
}
