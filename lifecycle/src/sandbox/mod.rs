//! One sandbox in memory.
//!
//! - `door`: the atomic word that requests pass through. All that an awake request touches.
//! - `wake`: the slow way in, when the door is shut or no connection is at hand.
//! - `run`: one boot, and waiting for its ports.
//! - `transition`: every change of state, one at a time.
//! - `timers`: the idle timeout and the maximum runtime.

mod door;
mod run;
mod timers;
mod transition;
mod wake;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;
use wakegate_agent::Agent;
use wakegate_agent::protocol::Status;
use wakegate_auth::Password;

use self::door::Door;
pub use self::door::{Lease, RunId};
use self::run::Run;
pub use self::wake::{Connection, Unreachable};
use crate::sandboxes::Services;
use crate::store::Version;
use crate::{Access, Error, Port, Record, State, Timestamp};

/// An owner's look at the app must not hang on an agent that has stopped answering.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Sandbox {
    record: ArcSwap<Record>,
    door: Door,
    /// Advances whenever those who were let in must leave.
    admissions: AtomicU64,
    revocation: Notify,
    /// The lifecycle lock. Only its holder writes the record, here and in the store.
    turn: Arc<tokio::sync::Mutex<Version>>,
    held: AtomicUsize,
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
    idle_timer: Option<timers::Timer>,
    expiry_timer: Option<timers::Timer>,
}

/// The moment at which a visitor met the gate. Take it before reading the record.
#[derive(Clone, Copy, Debug)]
pub struct Admission(u64);

impl Sandbox {
    pub(crate) fn new(record: Record, version: Version, services: Arc<Services>) -> Arc<Self> {
        let sandbox = Arc::new(Self {
            record: ArcSwap::from_pointee(record),
            door: Door::default(),
            admissions: AtomicU64::new(0),
            revocation: Notify::new(),
            turn: Arc::new(tokio::sync::Mutex::new(version)),
            held: AtomicUsize::new(0),
            volatile: Mutex::default(),
            services,
        });
        sandbox.start_expiry_timer();
        sandbox
    }

    /// The current record, without a lock or a shared count. Don't hold it for long.
    pub fn record(&self) -> Guard<Arc<Record>> {
        self.record.load()
    }

    pub fn admission(&self) -> Admission {
        Admission(self.admissions.load(Ordering::Acquire))
    }

    /// False once the gate has changed since, or the sandbox was parked or destroyed.
    pub fn still_admits(&self, admission: Admission) -> bool {
        self.admission().0 == admission.0
    }

    /// Completes when `still_admits` turns false.
    pub async fn revoked(self: Arc<Self>, admission: Admission) {
        loop {
            let changed = self.revocation.notified();
            if !self.still_admits(admission) {
                return;
            }
            changed.await;
        }
    }

    fn revoke_admissions(&self) {
        self.admissions.fetch_add(1, Ordering::Release);
        self.revocation.notify_waiters();
    }

    /// When it last had traffic, if it has had any since the gateway started.
    pub fn last_active(&self) -> Option<Timestamp> {
        let ago = self.door.last_active()?.elapsed();
        Some(Timestamp(Timestamp::now().0 - i64::try_from(ago.as_millis()).ok()?))
    }

    /// The agent of the current boot.
    pub fn agent(&self) -> Option<Agent> {
        Some(self.run()?.instance.agent().clone())
    }

    /// How the command is doing, or was when the sandbox fell asleep. Wakes nothing, and is not activity.
    pub async fn app_status(&self) -> Option<Arc<Status>> {
        if let Some(run) = self.run().filter(|run| run.is_awake())
            && let Ok(Ok(status)) = tokio::time::timeout(STATUS_TIMEOUT, run.instance.agent().status()).await
        {
            self.volatile.lock().last_status = Some(Arc::new(status));
        }
        self.volatile.lock().last_status.clone()
    }

    /// Gates the previews, and ends every sign-in and open stream.
    pub async fn set_password(self: &Arc<Self>, password: Password) -> Result<Arc<Record>, Error> {
        let hash = Arc::new(self.services.verifier.hash(password).await?);
        self.edit(|record| record.access = Access::Password(hash)).await
    }

    /// Leaves a gated sandbox gated, with no password that gets in.
    pub async fn clear_password(self: &Arc<Self>) -> Result<Arc<Record>, Error> {
        self.edit(|record| {
            if record.access.password().is_some() {
                record.access = Access::Links;
            }
        })
        .await
    }

    /// Gives a port a link.
    pub async fn add_port(self: &Arc<Self>, port: Port) -> Result<Arc<Record>, Error> {
        self.edit(move |record| {
            if !record.ports.contains(&port) {
                record.ports.push(port);
            }
        })
        .await
    }

    async fn edit(self: &Arc<Self>, change: impl FnOnce(&mut Record) + Send + 'static) -> Result<Arc<Record>, Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let mut version = sandbox.turn.lock().await;
            let before = sandbox.record.load_full();
            if matches!(before.state, State::Destroying | State::Destroyed) {
                return Err(Error::WrongState(before.state));
            }
            let mut record = Record { updated_at: Timestamp::now(), ..Record::clone(&before) };
            change(&mut record);
            sandbox.services.store.update(&record, &mut version).await?;
            let credential = |record: &Record| record.access.password().map(|hash| hash.fingerprint());
            let gate_changed = credential(&record) != credential(&before);
            sandbox.record.store(Arc::new(record));
            if gate_changed {
                sandbox.revoke_admissions();
            }
            Ok(sandbox.record.load_full())
        })
        .await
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
