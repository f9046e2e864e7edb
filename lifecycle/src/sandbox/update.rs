//! Changes that take a new boot: an update in place, and a rollback. Requests are held meanwhile.
//!
//! Before anything is touched, the store is given the record to fall back on, with an [`Undo`] that says how its files
//! are got back. A failure and a crash are then mended in the same way, and a rollback is only that mending.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use wakegate_agent::protocol::CommandState;
use wakegate_auth::Password;
use wakegate_sources::Source;

use super::build::Seed;
use super::run::Missed;
use super::{Phase, Run, Sandbox};
use crate::backend::{Base, Provision};
use crate::record::Undo;
use crate::state::Effect;
use crate::store::Version;
use crate::{Blueprint, Env, Error, Labels, Limits, Pinned, Port, Problem, Record, State};

/// A command with no port to wait for has started if it has not failed by then.
const PROBATION: Duration = Duration::from_secs(1);

/// What is None stays as it is.
#[derive(Default)]
pub struct Update {
    pub image: Option<String>,
    /// As in a blueprint.
    pub is_operators: bool,
    pub source: Option<Source>,
    pub env: Option<Env>,
    pub command: Option<Vec<String>>,
    pub setup: Option<Vec<String>>,
    pub limits: Limits,
    pub ports: Option<Vec<Port>>,
    pub idle_timeout: Option<Duration>,
    pub labels: Option<Labels>,
    /// The one that it has already ends no sign-in.
    pub password: Option<Password>,
}

/// What a new version needs besides its record.
struct Work {
    blueprint: Blueprint,
    /// Whether the backend must make the sandbox again, around its work directory.
    remakes: bool,
    has_new_image: bool,
    seed: Option<Seed>,
    runs_setup: bool,
}

impl Update {
    /// Whether it asks for a new version, which may not start.
    pub fn may_fail(&self) -> bool {
        let given = [self.image.is_some(), self.source.is_some(), self.env.is_some(), self.command.is_some()];
        given.contains(&true) || self.setup.is_some() || self.limits != Limits::default()
    }
}

impl Sandbox {
    /// If the new version does not start, the old one is back when this returns. Leaving early cancels nothing.
    pub async fn update(self: &Arc<Self>, update: Update) -> Result<Arc<Record>, Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let _only_one = sandbox.replacing.lock().await;
            let outcome = sandbox.try_update(update).await;
            sandbox.set_phase(None);
            match &outcome {
                Ok(_) => sandbox.note("updated", Value::Null),
                Err(error) => sandbox.note("update_failed", json!({ "reason": error.to_string() })),
            }
            outcome
        })
        .await
    }

    /// Gives the sandbox the snapshot's files. All else stays, and so does whether it is awake.
    pub async fn roll_back(self: &Arc<Self>, pinned: Pinned) -> Result<Arc<Record>, Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let (_only_one, snapshot) = (sandbox.replacing.lock().await, &pinned.snapshot);
            let mut version = sandbox.urgent_turn().await;
            let old = sandbox.settled(&mut version).await?;
            snapshot.require_backend(&old.backend)?;
            let saved = &snapshot.saved()?.provision;
            // The files that it has now are about to go, so the ones that replace them must be there.
            sandbox.backend()?.check_snapshot(snapshot.id, saved).await?;
            let provision = Arc::new(sandbox.provision(&old.blueprint(), Base::Kept(saved)).await?);
            let restored = Record { provision, image: snapshot.image.clone(), ..Record::clone(&old) };
            sandbox.fall_back_on(&mut version, restored, Undo { files: Some(snapshot.id) }).await?;
            // If this fails, the undo stops it again.
            let _ = sandbox.halt().await;
            sandbox.come_back(&mut version, old.state).await?;
            sandbox.note("rolled_back", json!({ "snapshot": snapshot.id }));
            Ok(sandbox.record.load_full())
        })
        .await
    }

    async fn try_update(self: &Arc<Self>, mut update: Update) -> Result<Arc<Record>, Error> {
        // The slow parts come before the lock, while the old version still serves.
        self.until(|record| record.state != State::Creating).await;
        let seen = self.record.load_full();
        let blueprint = Blueprint {
            image: update.image.clone().or_else(|| seen.image.clone()),
            command: update.command.take().or_else(|| seen.blueprint().command),
            limits: update.limits.or(seen.limits),
            is_operators: update.is_operators,
            ..seen.blueprint()
        };
        let mut recipe = Arc::clone(&seen.recipe);
        Arc::make_mut(&mut recipe).note_source(update.source.as_ref());
        self.backend()?.check(seen.id, &blueprint).await?;
        let provision = async {
            match update.image {
                Some(_) => self.provision_from_image(&blueprint, true).await,
                None => self.provision(&blueprint, Base::Kept(&seen.provision)).await,
            }
        };
        let fetched = async { tokio::try_join!(provision, self.fetch(update.source.take())) };
        let (provision, seed) = self.unless_doomed(fetched).await?;
        let password = self.hash_if_new(update.password.take()).await?;

        let mut version = self.urgent_turn().await;
        let old = self.settled(&mut version).await?;
        let (mut new, keys) = (Record::clone(&old), self.services.verifier.keys());
        let old_env = Env::open(keys, old.id, &old.env)?;
        let new_env = update.env.filter(|env| *env != old_env);
        let new_setup = update.setup.filter(|setup| recipe.setup.as_ref() != Some(setup));
        let has_new_image = !self.backend()?.has_same_root(&old.provision, &provision);
        let runs_setup = new_setup.is_some() || (recipe.setup.is_some() && (seed.is_some() || has_new_image));
        let remakes = has_new_image || blueprint.limits != old.limits;
        let needs_boot =
            remakes || runs_setup || seed.is_some() || new_env.is_some() || provision.program != old.provision.program;

        let changed = Arc::make_mut(&mut recipe);
        changed.setup = new_setup.or(changed.setup.take());
        changed.runs_entrypoint = blueprint.command.is_none();
        (new.recipe, new.provision) = (recipe, Arc::new(provision));
        (new.image, new.limits) = (blueprint.image.clone(), blueprint.limits);
        new.env = new_env.map_or(new.env, |env| env.seal(keys, old.id));
        new.ports = update.ports.unwrap_or(new.ports);
        new.idle_timeout = update.idle_timeout.unwrap_or(new.idle_timeout);
        update.labels.into_iter().for_each(|labels| new.relabel(labels));
        password.into_iter().for_each(|hash| new.gate.set_password(hash));
        if !needs_boot {
            let saved = self.save(new, &mut version).await?;
            if self.is_awake() {
                self.start_idle_timer();
            }
            return Ok(saved);
        }
        self.replace(&mut version, new, Work { blueprint, remakes, has_new_image, seed, runs_setup }).await?;
        Ok(self.record.load_full())
    }

    async fn replace(self: &Arc<Self>, version: &mut Version, new: Record, work: Work) -> Result<(), Error> {
        let (old, began) = (self.record.load_full(), Instant::now());
        self.fall_back_on(version, Record::clone(&old), Undo { files: None }).await?;
        let mut backup = None;
        let attempt = async {
            self.halt().await?;
            if work.remakes || work.runs_setup || work.seed.is_some() {
                self.set_phase(Some(Phase::Copying));
                let snapshot = &backup.insert(self.save_files_internally().await?).snapshot;
                let fallback =
                    Record { provision: Arc::new(snapshot.saved()?.provision.clone()), ..Record::clone(&old) };
                self.fall_back_on(version, fallback, Undo { files: Some(snapshot.id) }).await?;
            }
            let new = self.start_version(new, work, backup.as_ref()).await?;
            let new = match old.state {
                State::Parked(_) => self.halt().await.map(|()| Record { undo: None, ..new }.stopped())?,
                _ => Record { undo: None, ..new }.moved_to(State::Running),
            };
            self.services.store.update(&new, version).await?;
            Ok::<_, Error>(new)
        };
        let outcome = attempt.await;
        if let Ok(new) = &outcome {
            self.forget_habits();
            self.touch();
            self.publish(new.clone(), began);
        } else if !self.record().state.is_doomed() {
            self.set_phase(Some(Phase::Copying));
            self.come_back(version, old.state).await?;
        }
        if let Some(backup) = backup {
            self.snapshots().discard(&backup.snapshot).await;
        }
        outcome.map(drop)
    }

    async fn start_version(
        self: &Arc<Self>,
        mut new: Record,
        work: Work,
        backup: Option<&Pinned>,
    ) -> Result<Record, Error> {
        if let Some(Pinned { snapshot, .. }) = backup.filter(|_| work.remakes) {
            if !work.has_new_image {
                new.provision =
                    Arc::new(self.provision(&work.blueprint, Base::Kept(&snapshot.saved()?.provision)).await?);
            }
            self.remake(&new.provision, snapshot.id).await?;
        }
        let run = self.boot(&new, true).await?;
        self.furnish(&run, &new, work.seed, work.runs_setup).await?;
        self.set_phase(Some(Phase::Starting));
        run.instance.agent().release().await.map_err(Error::CannotStart)?;
        self.unless_doomed(self.prove(&run, &new, "the new version did not start, so the old one stays"))
            .await
            .map(|()| new)
    }

    /// Waits for one of the ports to accept, as a visitor would.
    pub(super) async fn prove(&self, run: &Run, record: &Record, if_not: &str) -> Result<(), Error> {
        let (agent, patience) = (run.instance.agent(), self.services.settings.wake_timeout);
        let problem = match record.ports.first() {
            _ if record.provision.program.argv.is_empty() => return Ok(()),
            Some(&first) => {
                let dials = record.ports.iter().map(|&port| Box::pin(run.dial(port, &record.ports, patience)));
                match timeout(patience, futures_util::future::select_ok(dials)).await {
                    Ok(Ok(_)) => return Ok(()),
                    Ok(Err(Missed::App(problem))) => problem,
                    Ok(Err(Missed::Lost(error))) => return Err(error.into()),
                    Ok(Err(Missed::FellAsleep)) | Err(_) => Problem::TooSlow(first),
                }
            }
            None => {
                let deadline = Instant::now() + PROBATION;
                loop {
                    match agent.status().await?.command {
                        CommandState::Restarting { exit_code, .. } => break Problem::Exited(exit_code),
                        CommandState::Running if Instant::now() < deadline => sleep(PROBATION / 50).await,
                        _ => return Ok(()),
                    }
                }
            }
        };
        let output = agent.status().await.map(|status| status.log_tail).unwrap_or_default();
        Err(Error::DidNotStart { reason: format!("{if_not}. {problem}"), output })
    }

    /// Stores the record as a stopped sandbox's. In memory it keeps its state, so that requests wait and are not refused.
    async fn fall_back_on(&self, version: &mut Version, record: Record, undo: Undo) -> Result<(), Error> {
        let record = Record { undo: Some(undo), ..record };
        self.services.store.update(&record.clone().stopped(), version).await?;
        self.replace_record(record);
        Ok(())
    }

    async fn halt(&self) -> Result<(), Error> {
        self.shut_and_drain().await;
        self.run_effect(&self.record.load_full(), Effect::Stop).await
    }

    /// Returns to the record that was stored to fall back on.
    async fn come_back(self: &Arc<Self>, version: &mut Version, was: State) -> Result<(), Error> {
        let began = Instant::now();
        let back = async {
            self.undo(version).await?;
            let record = Record::clone(&self.record());
            if was != State::Running {
                return Ok(record.stopped());
            }
            self.boot(&record, false).await?;
            self.services.store.update(&record, version).await?;
            Ok(record)
        };
        let back: Result<Record, Error> = back.await;
        self.publish(back.as_ref().map_or_else(|_| Record::clone(&self.record()).stopped(), Record::clone), began);
        back.map(drop)
    }

    /// Leaves the sandbox stopped, with the files that its record stands for. Safe to repeat.
    pub(super) async fn undo(&self, version: &mut Version) -> Result<(), Error> {
        let record = Record::clone(&self.record());
        let Some(undo) = record.undo else { return Ok(()) };
        self.attach(None);
        self.backend()?.stop(record.id, Duration::ZERO).await?;
        if let Some(snapshot) = undo.files {
            self.remake(&record.provision, snapshot).await?;
        }
        let record = Record { undo: None, ..record };
        self.services.store.update(&record.clone().stopped(), version).await?;
        self.replace_record(record);
        Ok(())
    }

    async fn remake(&self, provision: &Provision, from: crate::SnapshotId) -> Result<(), Error> {
        let (backend, id) = (self.backend()?, self.record().id);
        backend.destroy(id).await?;
        Ok(backend.create(id, provision, Some(from)).await?)
    }
}
