//! Every sandbox of this server: creating them, finding them, and keeping them true to their backends.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio::sync::{broadcast, mpsc};
use wakegate_auth::Verifier;

use crate::backend::{Backend, Hint, Power};
use crate::descent::Sleepers;
use crate::registry::Registry;
use crate::store::Version;
use crate::{Class, Descent, Error, Gate, Record, Sandbox, SandboxId, Site, Spec, State, Store, Timestamp};

/// Start-up waits this long for the backends. A sandbox that is not checked by then is checked on first use.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_CHECKS: usize = 16;

#[derive(Clone)]
pub struct Sandboxes(Arc<Services>);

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
        let recoveries = in_use.iter().map(|name| {
            this.watch(name);
            tokio::spawn(this.clone().recheck_all(name.clone()))
        });
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, futures_util::future::join_all(recoveries)).await;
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

    /// One page, newest first, and how many there are in all.
    pub async fn page(&self, class: Option<Class>, skip: u64, take: u32) -> Result<(Vec<Arc<Sandbox>>, u64), Error> {
        let ids = self.0.store.page(class, skip, take).await?;
        let counted =
            [Class::Ephemeral, Class::Workspace].into_iter().filter(|each| class.is_none_or(|only| only == *each));
        let total = counted.map(|class| self.0.registry.count(class)).sum();
        Ok((ids.into_iter().filter_map(|id| self.get(id)).collect(), total))
    }

    /// Returns once the command has started. A failure leaves nothing. Cancelling leaves nothing, or a whole sandbox.
    pub async fn create(&self, spec: Spec) -> Result<Arc<Sandbox>, Error> {
        let services = &self.0;
        let id = SandboxId::generate();
        let backend = spec.backend.unwrap_or_else(|| services.settings.default_backend.clone());
        let progress = |done, total| services.announce(Notice::Pulling { done, total });
        let provision = services.backend(&backend)?.prepare(id, &spec.blueprint, &progress).await?;
        let mut gate = Gate::default();
        if let Some(password) = spec.password {
            gate.set_password(services.verifier.hash(password).await?);
        }
        if let Some(access) = spec.access {
            gate.set_access(access)?;
        }
        self.watch(&backend);

        let now = Timestamp::now();
        let record = Record {
            id,
            name: spec.name.unwrap_or_else(|| id.to_string()),
            class: spec.class,
            backend,
            image: spec.blueprint.image,
            limits: spec.blueprint.limits,
            idle_timeout: spec.idle_timeout,
            ports: spec.ports.unwrap_or_else(|| provision.exposed_ports.clone()),
            gate,
            rules: Arc::new(spec.rules),
            state: State::Creating,
            rest: None,
            wakes: 0,
            awake_until: None,
            created_at: now,
            updated_at: now,
            provision: Arc::new(provision),
            env: spec.env.seal(services.verifier.keys(), id),
        };
        let sandbox = Sandbox::new(record, Version::FIRST, services.clone());
        sandbox.first_boot().await?;
        Ok(sandbox)
    }

    pub fn site(&self) -> &Site {
        &self.0.settings.site
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.notices.subscribe()
    }

    fn watch(&self, name: &str) {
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
            let unsettled = matches!(record.state, State::Creating | State::Destroying);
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
