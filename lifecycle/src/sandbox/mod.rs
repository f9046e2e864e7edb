//! One sandbox in memory.
//!
//! - `door`: the atomic word that requests pass through. All that an awake request touches.
//! - `wake`: the slow way in, when the door is shut or no connection is at hand.
//! - `run`: one boot, and waiting for its ports.
//! - `transition`: every change of state, one at a time.
//! - `build`, `update`, `copies` and `deletion`: its first boot, a new version of it, its snapshots, and its end.
//! - `edit`: every other change to the record.
//! - `visit` and `jobs`: an owner's commands and file operations, and what is known of the commands.
//! - `habits`: what the gateway has found out about each port's app.
//! - `timers`: the idle timeout, a deeper sleep and the maximum runtime.

mod build;
mod copies;
mod deletion;
mod door;
mod edit;
mod habits;
mod jobs;
mod run;
mod timers;
mod transition;
mod update;
mod visit;
mod wake;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;
use wakegate_agent::protocol::Status;

pub(crate) use self::build::Order;
pub use self::build::Phase;
use self::door::Door;
pub use self::door::{Lease, RunId};
pub use self::edit::NewLink;
pub use self::habits::{Habits, HostHabit};
pub use self::jobs::{Job, JobLog, Logged, Outcome};
use self::run::Run;
pub use self::update::Update;
pub use self::visit::Visit;
pub use self::wake::{Connection, Unreachable};
use crate::sandboxes::Services;
use crate::store::Version;
use crate::{Depth, Error, Port, Record, State};

/// An owner's look at the app must not hang on an agent that has stopped answering.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Sandbox {
    record: ArcSwap<Record>,
    door: Door,
    /// Advances after every change to the record.
    revision: AtomicU64,
    revised: Notify,
    habits: ArcSwap<Vec<(Port, Habits)>>,
    /// The lifecycle lock. Only its holder writes the record, here and in the store.
    turn: Arc<tokio::sync::Mutex<Version>>,
    /// Held for the whole of an update or a rollback, also while the old version still serves.
    replacing: tokio::sync::Mutex<()>,
    held: AtomicUsize,
    /// How many wait for the lock with work that makes a page-out pointless.
    urgent: AtomicUsize,
    urged: Notify,
    volatile: Mutex<Volatile>,
    services: Arc<Services>,
}

/// What does not outlive the gateway process.
#[derive(Default)]
struct Volatile {
    run: Option<Arc<Run>>,
    wake: Option<wake::SharedWake>,
    /// Copied out before sleep, since a frozen agent answers nothing.
    last_status: Option<Arc<Status>>,
    /// What the last page-out freed.
    released_bytes: Option<u64>,
    phase: Option<Phase>,
    idle_timer: Option<timers::Timer>,
    expiry_timer: Option<timers::Timer>,
}

/// Tells cheaply whether the record has changed. Take it before reading the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision(u64);

impl Sandbox {
    pub(crate) fn new(record: Record, version: Version, services: Arc<Services>) -> Arc<Self> {
        let sandbox = Arc::new(Self {
            record: ArcSwap::from_pointee(record),
            door: Door::default(),
            revision: AtomicU64::new(0),
            revised: Notify::new(),
            habits: ArcSwap::default(),
            turn: Arc::new(tokio::sync::Mutex::new(version)),
            replacing: tokio::sync::Mutex::new(()),
            held: AtomicUsize::new(0),
            urgent: AtomicUsize::new(0),
            urged: Notify::new(),
            volatile: Mutex::default(),
            services,
        });
        sandbox.start_expiry_timer();
        sandbox.services.sleepers.note(&sandbox);
        sandbox
    }

    /// The current record, without a lock or a shared count. Don't hold it for long.
    pub fn record(&self) -> Guard<Arc<Record>> {
        self.record.load()
    }

    pub fn revision(&self) -> Revision {
        Revision(self.revision.load(Ordering::Acquire))
    }

    pub async fn changed_since(&self, seen: Revision) {
        let revised = self.revised.notified();
        if self.revision() == seen {
            revised.await;
        }
    }

    pub async fn until(&self, condition: impl Fn(&Record) -> bool) {
        loop {
            let seen = self.revision();
            if condition(&self.record()) {
                return;
            }
            self.changed_since(seen).await;
        }
    }

    /// Returns the record that it replaces. A deletion may have begun meanwhile, and that stands.
    fn replace_record(&self, record: Record) -> Arc<Record> {
        let record = Arc::new(record);
        let old = self.record.rcu(|old| match (old.state, record.state) {
            (State::Destroying, state) if state != State::Destroyed => old.clone(),
            _ => record.clone(),
        });
        self.announce_revision();
        old
    }

    fn announce_revision(&self) {
        self.revision.fetch_add(1, Ordering::Release);
        self.revised.notify_waiters();
    }

    fn note(&self, kind: &str, detail: serde_json::Value) {
        self.services.events.note(&self.record(), kind, detail);
    }

    /// How the command is doing, or was when the sandbox fell asleep. Wakes nothing, and is not activity.
    pub async fn app_status(&self) -> Option<Arc<Status>> {
        self.fresh_status().await.or_else(|| self.volatile.lock().last_status.clone())
    }

    async fn fresh_status(&self) -> Option<Arc<Status>> {
        let run = self.run().filter(|run| run.is_awake())?;
        let status = tokio::time::timeout(STATUS_TIMEOUT, run.instance.agent().status()).await.ok()?.ok()?;
        Some(self.volatile.lock().last_status.insert(Arc::new(status)).clone())
    }

    /// The memory that its page-out freed, if this process did it.
    pub fn released_bytes(&self) -> Option<u64> {
        self.volatile.lock().released_bytes.filter(|_| self.record().state.depth() == Some(Depth::PagedOut))
    }

    /// The lifecycle lock, for which a page-out is cut short. Only for tasks that are never cancelled.
    async fn urgent_turn(&self) -> tokio::sync::MutexGuard<'_, Version> {
        self.urgent.fetch_add(1, Ordering::SeqCst);
        self.urged.notify_waiters();
        let turn = self.turn.lock().await;
        self.urgent.fetch_sub(1, Ordering::SeqCst);
        turn
    }

    /// Completes once someone waits for an `urgent_turn`.
    async fn urged(&self) {
        let urged = self.urged.notified();
        if self.urgent.load(Ordering::SeqCst) == 0 {
            urged.await;
        }
    }

    /// Runs `work` on the control runtime, to its end, even if the caller leaves.
    fn detached<T: Send + 'static, W: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T, Error>> + use<T, W> {
        let task = self.services.runtime.spawn(work);
        async { task.await? }
    }

    fn run(&self) -> Option<Arc<Run>> {
        self.volatile.lock().run.clone()
    }
}
