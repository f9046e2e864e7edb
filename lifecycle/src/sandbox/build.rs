//! A sandbox's first boot: its image, its files, its setup, and then its command.

use std::sync::Arc;

use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::task::JoinHandle;
use wakegate_agent::protocol::{FileRequest, JobId, JobSpec, Launch, MAX_CHUNK_BYTES, Unpack};
use wakegate_agent::{Agent, Heard};
use wakegate_sources::{Archive, Source, SourceError};

use super::{Run, Sandbox};
use crate::backend::{Base, Provision, Pull};
use crate::state::Event;
use crate::store::{Claims, Version};
use crate::{Action, Blueprint, Checkpoint, Error, Notice, Pinned, Record, Snapshot, State};

/// How much of a failed command's output its error carries.
const TAIL_BYTES: usize = 4 << 10;

/// What a first boot needs besides the record.
pub(crate) struct Order {
    pub(crate) blueprint: Blueprint,
    pub(crate) takes_exposed_ports: bool,
    pub(crate) snapshot: Option<Pinned>,
    pub(crate) source: Option<Source>,
    pub(crate) runs_setup: bool,
    pub(crate) verifies: bool,
}

/// A source that has been fetched.
pub(super) struct Seed {
    archive: Archive,
    destination: String,
}

/// The long step that a creation or an update is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// In bytes.
    Pulling {
        done: u64,
        total: u64,
    },
    Fetching,
    Copying,
    Seeding,
    Setup,
    Starting,
}

impl Sandbox {
    /// Registers and stores a new sandbox, and returns the task that boots it.
    pub(crate) fn build(
        self: &Arc<Self>,
        claims: Claims,
        order: Order,
    ) -> impl Future<Output = Result<JoinHandle<Result<(), Error>>, Error>> + use<> {
        // The lock is taken before anyone else can find the sandbox.
        let (sandbox, turn) = (self.clone(), self.turn.clone().try_lock_owned());
        self.services.registry.insert(self.clone());
        self.detached(async move {
            let mut version = turn.map_err(|_| Error::WrongState(State::Destroying))?;
            if let Err(error) = sandbox.services.store.insert(&sandbox.record.load_full(), &claims).await {
                sandbox.replace_record(sandbox.record_in(State::Destroyed));
                sandbox.unregister();
                return Err(error);
            }
            sandbox.note("created", json!({ "name": sandbox.record().name }));
            Ok(tokio::spawn(async move {
                let base = order.snapshot.as_ref().map(|pinned| pinned.snapshot.clone());
                let outcome = sandbox.first_boot(&mut version, order).await;
                sandbox.set_phase(None);
                if let Err(error) = &outcome
                    && let Err(error) = sandbox.give_up(&mut version, error).await
                {
                    tracing::error!(sandbox = ?sandbox.record().id, %error, "cannot remove a sandbox that failed to start");
                }
                if let Some(base) = base {
                    sandbox.snapshots().discard(&base).await;
                }
                outcome
            }))
        })
    }

    async fn first_boot(self: &Arc<Self>, version: &mut Version, order: Order) -> Result<(), Error> {
        let base = order.snapshot.as_ref().map(|pinned| &pinned.snapshot);
        let provision = async {
            match base {
                Some(snapshot) => self.provision(&order.blueprint, Base::Kept(&snapshot.saved()?.provision)).await,
                None => self.provision_from_image(&order.blueprint, false).await,
            }
        };
        let (provision, seed) =
            self.unless_doomed(async { tokio::try_join!(provision, self.fetch(order.source)) }).await?;
        let mut record = Record::clone(&self.record());
        if order.takes_exposed_ports {
            record.ports.clone_from(&provision.exposed_ports);
        }
        record.provision = Arc::new(provision);
        self.replace_record(record.clone());

        self.set_phase(Some(if base.is_some() { Phase::Copying } else { Phase::Starting }));
        self.backend()?.create(record.id, &record.provision, base.map(|snapshot| snapshot.id)).await?;
        let has_checkpoint = record.recipe.checkpoint.is_some();
        let held = seed.is_some() || order.runs_setup || has_checkpoint;
        let run = self.boot(&record, held).await?;
        self.furnish(&run, &record, seed, order.runs_setup).await?;
        if has_checkpoint {
            let wanted = Snapshot { label: Some("initial".to_owned()), ..Snapshot::of(&record) };
            let taken = async { self.save_files(self.snapshots().begin(wanted).await?).await };
            let checkpoint = taken.await.map_or(Checkpoint::Failed, |taken| Checkpoint::Ready(taken.snapshot.id));
            Arc::make_mut(&mut record.recipe).checkpoint = Some(checkpoint);
            self.replace_record(record);
        }
        if held {
            run.instance.agent().release().await.map_err(Error::CannotStart)?;
        }
        if order.verifies {
            self.set_phase(Some(Phase::Starting));
            self.unless_doomed(self.prove(&run, &self.record.load_full(), "command: it did not start")).await?;
        }
        self.set_phase(None);
        self.step(version, Event::Provisioned).await
    }

    /// For a creation that a crash has cut short, so that its logs can be saved.
    pub(super) async fn attach_to_remains(&self) {
        let id = self.record().id;
        if let Ok(backend) = self.backend()
            && let Ok(Some((instance, _))) = backend.find(id).await
        {
            let run = Run::new(self.door.new_run(), instance);
            run.wake_up();
            self.attach(Some(run));
        }
    }

    /// Someone who was told of the sandbox finds it `failed`. Otherwise nothing stays.
    pub(super) async fn give_up(self: &Arc<Self>, version: &mut Version, error: &Error) -> Result<(), Error> {
        let mut record = Record::clone(&self.record());
        if !record.recipe.is_followed || record.state != State::Creating {
            return self.step(version, Event::Owner(Action::Destroy)).await;
        }
        let recipe = Arc::make_mut(&mut record.recipe);
        recipe.failure = Some(error.to_string());
        if recipe.checkpoint == Some(Checkpoint::Pending) {
            recipe.checkpoint = Some(Checkpoint::Failed);
        }
        self.replace_record(record);
        self.copy_jobs_out().await;
        self.step(version, Event::GivenUp).await
    }

    pub(super) async fn provision_from_image(&self, blueprint: &Blueprint, refresh: bool) -> Result<Provision, Error> {
        let owner = self.record().owner.clone();
        let login = self.services.accounts.registry_login(&owner, blueprint.image.as_deref()).await?;
        self.provision(blueprint, Base::Image(Pull { login, is_operator: blueprint.is_operators, refresh })).await
    }

    pub(super) async fn provision(&self, blueprint: &Blueprint, base: Base<'_>) -> Result<Provision, Error> {
        let progress = |done, total| {
            self.set_phase(Some(Phase::Pulling { done, total }));
            self.services.announce(Notice::Pulling { done, total });
        };
        let id = self.record().id;
        Ok(self.backend()?.prepare(id, blueprint, base, &progress).await?)
    }

    pub(super) async fn fetch(&self, source: Option<Source>) -> Result<Option<Seed>, Error> {
        let Some(Source { origin, destination }) = source else { return Ok(None) };
        self.set_phase(Some(Phase::Fetching));
        Ok(Some(Seed { archive: self.services.settings.fetcher.fetch(origin).await?, destination }))
    }

    /// With `held`, the command waits for a release.
    pub(super) async fn boot(&self, record: &Record, held: bool) -> Result<Arc<Run>, Error> {
        let (backend, launch) = (self.backend()?, Launch { held, ..self.launch_of(record)? });
        let instance = backend.boot(record.id, &record.provision, &launch).await?;
        if let Err(error) = Self::launch(&*instance, launch).await {
            backend.stop(record.id, std::time::Duration::ZERO).await?;
            return Err(error);
        }
        let run = Run::new(self.door.new_run(), instance);
        self.attach(Some(run.clone()));
        Ok(run)
    }

    /// Puts the source in place and runs the setup. The door stays shut, but the setup's log can be read.
    pub(super) async fn furnish(
        self: &Arc<Self>,
        run: &Arc<Run>,
        record: &Record,
        seed: Option<Seed>,
        runs_setup: bool,
    ) -> Result<(), Error> {
        run.wake_up();
        let furnish = async {
            if let Some(seed) = seed {
                self.set_phase(Some(Phase::Seeding));
                self.plant(run.instance.agent(), seed, true).await?;
            }
            match record.recipe.setup.clone().filter(|_| runs_setup) {
                Some(argv) => self.run_setup(run, argv).await,
                None => Ok(()),
            }
        };
        self.unless_doomed(furnish).await
    }

    /// With `replaces`, what the last source brought and this one lacks is removed.
    pub(super) async fn plant(
        &self,
        agent: &Agent,
        Seed { archive, destination }: Seed,
        replaces: bool,
    ) -> Result<(), Error> {
        let max_bytes = self.services.settings.fetcher.max_bytes;
        let how = Unpack { into: destination, max_bytes, strip_top: archive.strip_top, is_source: replaces };
        let unpack = async {
            let mut transfer = agent.files(&FileRequest::Unpack(how)).await?;
            let (mut file, mut buffer) = (tokio::fs::File::from(archive.file), vec![0; MAX_CHUNK_BYTES]);
            while let length @ 1.. = file.read(&mut buffer).await? {
                transfer.send(&buffer[..length]).await?;
            }
            transfer.finish().await
        };
        let unpacked = tokio::time::timeout(self.services.settings.setup_timeout, unpack).await;
        let unpacked = unpacked.unwrap_or(Err(wakegate_agent::AgentError::Silent));
        unpacked.map_err(|error| SourceError::Refused(format!("cannot unpack it: {error}")))?;
        self.note("source_seeded", serde_json::Value::Null);
        Ok(())
    }

    async fn run_setup(self: &Arc<Self>, run: &Arc<Run>, argv: Vec<String>) -> Result<(), Error> {
        let limit = self.services.settings.setup_timeout;
        let spec = JobSpec { argv, timeout: Some(limit), ..JobSpec::default() };
        let (_, mut output) = self.start_job(run, JobId::setup(), spec).await?;
        self.set_phase(Some(Phase::Setup));
        let mut tail = Vec::new();
        let exit = loop {
            match output.next().await? {
                Heard::Output(chunk) => {
                    tail.extend(chunk.bytes);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                }
                Heard::End(exit) => break exit,
            }
        };
        self.copy_jobs_out().await;
        let reason = match exit {
            Some(exit) if exit.code == 0 => return Ok(()),
            Some(exit) if !exit.timed_out => format!("setup: it exited with code {}", exit.code),
            _ => format!("setup: it did not finish in {} s", limit.as_secs()),
        };
        Err(Error::DidNotStart { reason, output: String::from_utf8_lossy_owned(tail) })
    }

    /// Cancels the work if the sandbox is deleted.
    pub(super) async fn unless_doomed<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            outcome = work => outcome,
            () = self.until(|record| record.state.is_doomed()) => Err(Error::WrongState(State::Destroying)),
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.volatile.lock().phase
    }

    pub(super) fn set_phase(&self, phase: Option<Phase>) {
        self.volatile.lock().phase = phase;
    }
}
