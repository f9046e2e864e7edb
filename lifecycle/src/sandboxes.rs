//! Every sandbox of this server: finding them, and keeping them true to their backends.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio::sync::{broadcast, mpsc};
use wakegate_auth::Verifier;
use wakegate_sources::Fetcher;

use crate::backend::{Backend, Hint, Power};
use crate::descent::Sleepers;
use crate::registry::Registry;
use crate::snapshots::Ledger;
use crate::{
    Account, Accounts, Descent, Error, Events, Owner, Page, Receipt, Record, Sandbox, SandboxId, Selection, Site,
    Snapshots, State, Store,
};

/// Start-up waits this long for the backends. A sandbox that is not checked by then is checked on first use.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_CHECKS: usize = 16;
const TIDY_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Sandboxes(pub(crate) Arc<Services>);

#[derive(Clone, Debug)]
pub struct Settings {
    /// The links that sandboxes are told of.
    pub site: Site,
    pub default_backend: String,
    /// The longest that a request is held for a wake and for its port.
    pub wake_timeout: Duration,
    pub stop_grace: Duration,
    pub ephemeral_max_runtime: Duration,
    pub restart_on_failure: bool,
    /// How many requests may be held for one sandbox, and for all together.
    pub max_held_each: usize,
    pub max_held: usize,
    pub fetcher: Fetcher,
    pub setup_timeout: Duration,
    /// In bytes, for each account.
    pub snapshot_quota: u64,
}

/// News for whoever shows progress.
#[derive(Clone, Debug)]
pub enum Notice {
    Changed { id: SandboxId, from: State, to: State, took: Duration },
    Pulling { done: u64, total: u64 },
}

/// What all sandboxes share. Each holds it and the registry holds each, so it lasts as long as the process.
pub(crate) struct Services {
    pub(crate) registry: Registry,
    pub(crate) store: Store,
    pub(crate) accounts: Accounts,
    pub(crate) events: Arc<Events>,
    pub(crate) ledger: Ledger,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) settings: Settings,
    pub(crate) held: AtomicUsize,
    pub(crate) sleepers: Sleepers,
    /// The control runtime. Transitions run here, so they cannot stall a gateway worker.
    pub(crate) runtime: Handle,
    backends: BTreeMap<&'static str, Driver>,
    notices: broadcast::Sender<Notice>,
}

struct Driver {
    backend: Arc<dyn Backend>,
    /// An engine is left alone until a sandbox needs it.
    watching: Once,
}

impl Sandboxes {
    /// Loads the stored sandboxes and reconciles them. The calling runtime becomes the control runtime.
    pub async fn open(
        store: Store,
        verifier: Arc<Verifier>,
        backends: Vec<(&'static str, Arc<dyn Backend>)>,
        settings: Settings,
    ) -> Result<Self, Error> {
        let drivers = backends.into_iter().map(|(name, backend)| (name, Driver { backend, watching: Once::new() }));
        let this = Self(Arc::new(Services {
            registry: Registry::default(),
            accounts: Accounts::new(store.pool.clone(), verifier.clone()),
            events: Events::start(store.pool.clone()),
            ledger: Ledger::default(),
            store,
            verifier,
            settings,
            held: AtomicUsize::new(0),
            sleepers: Sleepers::default(),
            runtime: Handle::current(),
            backends: drivers.collect(),
            notices: broadcast::Sender::new(256),
        }));

        let mut in_use = HashSet::new();
        let register = |record: Record, version| {
            in_use.insert(record.backend.clone());
            this.0.registry.insert(Sandbox::new(record, version, this.0.clone()));
        };
        this.0.store.load(register).await?;
        for sandbox in this.0.store.unfinished_deletions().await?.into_iter().filter_map(|id| this.get(id)) {
            sandbox.doom();
            tokio::spawn(sandbox.destroy_eventually());
        }
        let recoveries = in_use.iter().map(|name| {
            this.watch(name);
            tokio::spawn(this.clone().recheck_all(name.clone()))
        });
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, futures_util::future::join_all(recoveries)).await;
        tokio::spawn(this.clone().tidy());
        Ok(this)
    }

    /// From now on, sleeping sandboxes go deeper by themselves.
    pub fn start_descent(&self, descent: Descent) {
        let services = self.0.clone();
        self.0.runtime.spawn(async move { descent.run(&services.sleepers).await });
    }

    pub fn get(&self, id: SandboxId) -> Option<Arc<Sandbox>> {
        self.0.registry.get(id)
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.0.registry.all()
    }

    pub fn page(&self, account: &Account, wanted: &Selection<'_>) -> Page {
        self.0.registry.page(account, wanted)
    }

    /// Those that are being deleted have given up their name.
    pub async fn named(&self, owner: &Owner, name: &str) -> Result<Vec<Arc<Sandbox>>, Error> {
        let named = self.0.store.named(&owner.account, name).await?.into_iter().filter_map(|id| self.get(id));
        Ok(named
            .filter(|sandbox| owner.covers(&sandbox.record().owner) && !sandbox.record().state.is_doomed())
            .collect())
    }

    pub async fn receipt(&self, owner: &Owner, id: SandboxId) -> Result<Option<Receipt>, Error> {
        Ok(self.0.store.receipt(id).await?.filter(|receipt| owner.covers(&receipt.owner)))
    }

    /// False only for a backend whose sandboxes have the run of the host.
    pub fn isolates(&self, backend: &str) -> bool {
        self.0.backend(backend).map_or(true, Backend::isolates)
    }

    pub fn accounts(&self) -> &Accounts {
        &self.0.accounts
    }

    pub fn events(&self) -> &Arc<Events> {
        &self.0.events
    }

    pub fn snapshots(&self) -> Snapshots {
        Snapshots(self.0.clone())
    }

    pub fn fetcher(&self) -> &Fetcher {
        &self.0.settings.fetcher
    }

    pub fn site(&self) -> &Site {
        &self.0.settings.site
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.notices.subscribe()
    }

    async fn tidy(self) {
        loop {
            let tidy = async {
                self.0.events.forget_old().await?;
                self.0.store.forget_old_deletions().await?;
                self.snapshots().sweep().await
            };
            if let Err(error) = tidy.await {
                tracing::warn!(%error, "cannot remove what has expired");
            }
            tokio::time::sleep(TIDY_EVERY).await;
        }
    }

    pub(crate) fn watch(&self, name: &str) {
        let Some((&name, driver)) = self.0.backends.get_key_value(name) else { return };
        driver.watching.call_once(|| {
            let (sender, mut hints) = mpsc::unbounded_channel();
            driver.backend.watch(sender);
            let this = self.clone();
            self.0.runtime.spawn(async move {
                while let Some(hint) = hints.recv().await {
                    match hint {
                        Hint::Sandbox(id) => drop(this.get(id).map(|sandbox| sandbox.recheck())),
                        Hint::Everything => drop(tokio::spawn(this.clone().recheck_all(name.to_owned()))),
                    }
                }
            });
        });
    }

    /// Skips the sandboxes that both the record and the backend call stopped, which may be very many.
    async fn recheck_all(self, name: String) {
        let live = async { Ok::<_, Error>(self.0.backend(&name)?.live().await?) };
        let live: HashSet<SandboxId> = match live.await {
            Ok(live) => live.into_iter().collect(),
            Err(error) => return tracing::warn!(backend = name, %error, "cannot check this backend's sandboxes"),
        };
        let mut doubtful = self.all();
        doubtful.retain(|sandbox| {
            let record = sandbox.record();
            let unsettled = matches!(record.state, State::Creating | State::Destroying) || record.undo.is_some();
            record.backend == name && (unsettled || record.state.power() != Power::Off || live.contains(&record.id))
        });
        let check = |sandbox: Arc<Sandbox>| async move { drop(sandbox.recheck().await) };
        futures_util::stream::iter(doubtful).for_each_concurrent(CONCURRENT_CHECKS, check).await;
    }
}

impl Services {
    pub(crate) fn backend(&self, name: &str) -> Result<&dyn Backend, Error> {
        self.backends.get(name).map(|driver| &*driver.backend).ok_or_else(|| Error::UnknownBackend {
            wanted: name.to_owned(),
            offered: self.backends.keys().copied().collect::<Vec<_>>().join(", "),
        })
    }

    pub(crate) fn announce(&self, notice: Notice) {
        // An error only means that nobody is listening.
        let _ = self.notices.send(notice);
    }
}
