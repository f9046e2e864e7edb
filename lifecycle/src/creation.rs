//! From a spec to a registered sandbox. `sandbox::build` takes it from there.

use std::sync::Arc;

use crate::backend::Provision;
use crate::sandbox::Order;
use crate::store::{Claims, Version};
use crate::{Checkpoint, Env, Error, Recipe, Record, Sandbox, SandboxId, Sandboxes, Spec, State, Timestamp};

impl Sandboxes {
    /// Returns once the command has started, and then a failure leaves nothing. Unless `spec.waits`, it returns once the
    /// sandbox is stored, and a failure leaves it `failed`. Cancelling leaves nothing, or cancels nothing.
    pub async fn create(&self, spec: Spec) -> Result<Arc<Sandbox>, Error> {
        if let Some(earlier) = self.made_by_earlier_try(&spec).await? {
            return Ok(earlier);
        }
        self.create_from(spec, None).await
    }

    /// An independent copy of the files. Settings that `spec` leaves open are the original's, and so is the gate, but
    /// not its share links. The original keeps its state and its processes.
    pub async fn fork(&self, original: &Arc<Sandbox>, mut spec: Spec) -> Result<Arc<Sandbox>, Error> {
        if let Some(earlier) = self.made_by_earlier_try(&spec).await? {
            return Ok(earlier);
        }
        let (this, original) = (self.clone(), original.clone());
        let fork = async move {
            let copy = original.copy_files().await?;
            let snapshot = copy.snapshot.clone();
            spec.snapshot = Some(copy);
            let record = Arc::clone(&original.record());
            let made = this.create_from(spec, Some(&record)).await;
            // A build that has begun does this itself.
            if made.is_err() {
                this.snapshots().discard(&snapshot).await;
            }
            made
        };
        tokio::spawn(fork).await?
    }

    async fn create_from(&self, mut spec: Spec, original: Option<&Record>) -> Result<Arc<Sandbox>, Error> {
        let (services, id) = (&self.0, SandboxId::generate());
        let base = spec.snapshot.as_ref().map(|pinned| &pinned.snapshot);
        let backend = self.backend_for(&spec).to_owned();
        if let Some(snapshot) = base {
            snapshot.saved()?;
            snapshot.require_backend(&backend)?;
        }
        let work_dir = services.backend(&backend)?.check(id, &spec.blueprint).await?;
        if let Some(source) = &spec.source {
            services.settings.fetcher.check(&source.origin).await?;
        }
        let mut gate = original.map(|record| record.gate.for_fork()).unwrap_or_default();
        if let Some(password) = spec.password.take() {
            gate.set_password(services.verifier.hash(password).await?);
        }
        if let Some(access) = spec.access {
            gate.set_access(access)?;
        }
        self.watch(&backend);

        let keys = services.verifier.keys();
        let inherited_env = original.map(|record| Env::open(keys, record.id, &record.env)).transpose()?;
        let inherited = original.map(|record| &*record.recipe);
        let mut recipe = Recipe {
            namespace: spec.namespace.clone(),
            repository: inherited.and_then(|recipe| recipe.repository.clone()),
            revision: inherited.and_then(|recipe| recipe.revision.clone()),
            setup: spec.setup.clone().or_else(|| inherited?.setup.clone()),
            runs_entrypoint: spec.blueprint.command.is_none() && base.is_none(),
            from_snapshot: base.filter(|snapshot| !snapshot.is_internal).map(|snapshot| snapshot.id),
            forked_from: original.map(|record| record.id),
            request_digest: spec.retry.as_ref().map(|retry| keys.digest(&retry.request)),
            is_followed: !spec.waits,
            checkpoint: spec.checkpoint.then_some(Checkpoint::Pending),
            failure: None,
        };
        recipe.note_source(spec.source.as_ref());
        let (now, claims) = (Timestamp::now(), self.claims(&spec));
        let record = Record {
            id,
            owner: spec.owner.clone(),
            name: spec.name.clone().unwrap_or_else(|| id.to_string()),
            class: spec.class,
            backend,
            image: spec.blueprint.image.clone().or_else(|| base?.image.clone()),
            limits: spec.blueprint.limits,
            idle_timeout: spec.idle_timeout,
            ports: spec.ports.clone().unwrap_or_default(),
            gate,
            rules: Arc::new(spec.rules.clone()),
            labels: spec.labels.clone(),
            labels_revision: 0,
            state: State::Creating,
            rest: None,
            wakes: 0,
            awake_until: None,
            created_at: now,
            updated_at: now,
            provision: Arc::new(Provision { work_dir, ..Provision::default() }),
            recipe: Arc::new(recipe),
            undo: None,
            env: spec.env.take().or(inherited_env).unwrap_or_default().seal(keys, id),
        };
        let order = Order {
            blueprint: spec.blueprint.clone(),
            takes_exposed_ports: spec.ports.is_none(),
            snapshot: spec.snapshot.take(),
            source: spec.source.take(),
            verifies: spec.verifies,
            runs_setup: spec.setup.is_some(),
        };
        let sandbox = Sandbox::new(record, Version::FIRST, services.clone());
        match sandbox.build(claims, order).await {
            Ok(built) if spec.waits => built.await??,
            Ok(_) => {}
            // Another try of the same call may have been quicker.
            Err(error) => return self.made_by_earlier_try(&spec).await?.ok_or(error),
        }
        Ok(sandbox)
    }

    pub fn backend_for<'a>(&'a self, spec: &'a Spec) -> &'a str {
        let of_snapshot = spec.snapshot.as_ref().map(|pinned| &pinned.snapshot.backend);
        spec.backend.as_ref().or(of_snapshot).unwrap_or(&self.0.settings.default_backend)
    }

    fn claims(&self, spec: &Spec) -> Claims {
        let claim = |parts: [Option<&str>; 2]| {
            self.0.verifier.keys().digest(serde_json::json!([spec.owner.project, parts]).to_string().as_bytes())
        };
        let name = spec.name.as_deref().filter(|_| spec.has_unique_name);
        Claims {
            name: name.map(|name| claim([spec.namespace.as_deref(), Some(name)])),
            retry: spec.retry.as_ref().map(|retry| claim([None, Some(&retry.key)])),
        }
    }

    /// What the same `Idempotency-Key` has made already, as this call would have returned it.
    async fn made_by_earlier_try(&self, spec: &Spec) -> Result<Option<Arc<Sandbox>>, Error> {
        let Some((retry, claim)) = spec.retry.as_ref().zip(self.claims(spec).retry) else { return Ok(None) };
        let id = self.0.store.holder_of_retry(&spec.owner.account, &claim).await?;
        let Some(sandbox) = id.and_then(|id| self.get(id)) else { return Ok(None) };
        if sandbox.record().recipe.request_digest != Some(self.0.verifier.keys().digest(&retry.request)) {
            return Err(Error::Unusable("Idempotency-Key: it was used for a different request".to_owned()));
        }
        if spec.waits {
            sandbox.until(|record| record.state != State::Creating).await;
        }
        let is_gone = sandbox.record().state.is_doomed();
        Ok((!is_gone).then_some(sandbox))
    }
}
