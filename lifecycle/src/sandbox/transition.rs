//! Carries out the plans of `state`, under the lifecycle lock.
//!
//! On the way down the intent is stored before the effect, so a crash cannot undo a park or a destroy. On the way up
//! the effect comes first, so that no visitor waits for a disk; if the record is then lost, the fact restores it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use wakegate_agent::AgentError;
use wakegate_agent::protocol::{ID_VARIABLE, Launch, Status};

use super::Sandbox;
use super::run::Run;
use crate::backend::{Backend, BackendError, Instance, Power};
use crate::state::{self, Effect, Event, Plan};
use crate::store::Version;
use crate::{Action, Class, Depth, Env, Error, Notice, PreviewHost, Record, State, StoreError};

/// How long an owner's sleep, park or stop lets requests in flight finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const AGENT_START_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps the write of a wake from competing with the request that caused it.
const WAKE_SAVE_DELAY: Duration = Duration::from_millis(50);

impl Sandbox {
    /// Answers once the sandbox is there, with the record of that moment. Leaving early cancels nothing.
    pub async fn act(self: &Arc<Self>, action: Action) -> Result<Arc<Record>, Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let destroys =
                action == Action::Destroy || (action == Action::Stop && sandbox.record().class == Class::Ephemeral);
            if !destroys {
                sandbox.refuse_if_doomed()?;
            } else if let Err(error) = sandbox.fence().await {
                tracing::warn!(sandbox = ?sandbox.record().id, %error, "going ahead without the store");
            }
            let mut version = match action {
                Action::Sleep(Depth::Frozen | Depth::PagedOut) | Action::Pause | Action::Park => {
                    sandbox.turn.lock().await
                }
                _ => sandbox.urgent_turn().await,
            };
            // Once the fence is up, any check of the sandbox finishes the deletion.
            if !destroys || sandbox.record().state != State::Destroyed {
                sandbox.apply(&mut version, Event::Owner(action)).await?;
            }
            if action == Action::Restart {
                sandbox.forget_habits();
            }
            if matches!(action, Action::Resume | Action::Restart) {
                sandbox.touch();
            }
            Ok(sandbox.record.load_full())
        })
        .await
    }

    /// Brings the state and the backend's facts together. Starts at once, whether or not it is awaited.
    pub(crate) fn recheck(self: &Arc<Self>) -> impl Future<Output = Result<(), Error>> + use<> {
        let sandbox = self.clone();
        self.detached(async move {
            let outcome = sandbox.reconcile(&mut *sandbox.turn.lock().await).await;
            outcome
                .inspect_err(|error| tracing::warn!(sandbox = ?sandbox.record().id, %error, "cannot check a sandbox"))
        })
    }

    pub(super) async fn apply(self: &Arc<Self>, version: &mut Version, event: Event) -> Result<(), Error> {
        self.catch_up(version).await?;
        let before = self.record().state;
        match self.step(version, event).await {
            Ok(()) => Ok(()),
            Err(error @ (Error::WrongState(_) | Error::Backend(BackendError::Refused { .. }))) => Err(error),
            // The plan may have rested on a stale fact, such as a frozen container that has since been removed.
            Err(error) => {
                let _ = self.reconcile(version).await;
                match self.record().state {
                    State::Destroyed => Ok(()),
                    now if now != before && event != Event::Owner(Action::Restart) => self.step(version, event).await,
                    _ => {
                        self.reopen_if_running();
                        Err(error)
                    }
                }
            }
        }
    }

    /// The record of a sandbox whose files can be copied or replaced.
    pub(super) async fn settled(self: &Arc<Self>, version: &mut Version) -> Result<Arc<Record>, Error> {
        self.catch_up(version).await?;
        let record = self.record.load_full();
        if record.state.has_files() { Ok(record) } else { Err(Error::WrongState(record.state)) }
    }

    /// Does what start-up could not, if the backend was out of reach then.
    async fn catch_up(self: &Arc<Self>, version: &mut Version) -> Result<(), Error> {
        let record = self.record.load_full();
        let unattached = record.state.power() != Power::Off && self.run().is_none();
        if (unattached || record.undo.is_some()) && !record.state.is_doomed() {
            self.reconcile(version).await?;
        }
        Ok(())
    }

    pub(super) async fn reconcile(self: &Arc<Self>, version: &mut Version) -> Result<(), Error> {
        let state = self.record().state;
        let fact = match state {
            State::Destroyed => return Ok(()),
            State::Creating => {
                self.attach_to_remains().await;
                return self.give_up(version, &Error::ServerRestarted).await;
            }
            State::Destroying => Power::Off,
            _ => {
                self.undo(version).await?;
                self.observe(&self.record.load_full()).await?
            }
        };
        self.step(version, Event::Observed(fact)).await
    }

    /// Asks the backend, and attaches to the boot that it finds.
    async fn observe(&self, record: &Record) -> Result<Power, Error> {
        let Some((instance, power)) = self.backend()?.find(record.id).await? else {
            self.attach(None);
            return Ok(Power::Off);
        };
        let same_boot = self.run().filter(|run| run.instance.boot_id() == instance.boot_id());
        if same_boot.is_some() && power == record.state.power() {
            return Ok(power);
        }
        // Someone else may have started it, or a crash may have come before the command did.
        let meant_to_run = matches!(record.state, State::Running | State::Sleeping(_));
        if power == Power::On && same_boot.is_none() && meant_to_run {
            match Self::launch(&*instance, self.launch_of(record)?).await {
                Ok(()) | Err(Error::CannotStart(AgentError::Silent)) => {}
                Err(_) => {
                    self.run_effect(record, Effect::Stop).await?;
                    return Ok(Power::Off);
                }
            }
        }
        let id = same_boot.map_or_else(|| self.door.new_run(), |run| run.id);
        self.attach(Some(Run::new(id, instance)));
        Ok(power)
    }

    pub(super) async fn step(self: &Arc<Self>, version: &mut Version, event: Event) -> Result<(), Error> {
        let began = Instant::now();
        let before = self.record.load_full();
        let Plan { next, effects } =
            state::plan(before.class, before.state, event).ok_or(Error::WrongState(before.state))?;
        let pauses = event == Event::Owner(Action::Pause);
        if next == before.state && effects.is_empty() && !pauses {
            self.reopen_if_running();
            return Ok(());
        }
        let pages_out = effects.contains(&Effect::PageOut);
        if pages_out {
            self.run().ok_or(Error::WrongState(before.state))?.instance.check_page_out()?;
        }

        let was_open = self.door.shut();
        if was_open && next != State::Destroyed && matches!(event, Event::Owner(_)) {
            self.drain().await;
        }
        // A frozen agent answers nothing, so this is the last chance to ask.
        let status = if effects.contains(&Effect::Freeze) { self.fresh_status().await } else { None };
        // It is `paged_out` only once that is so: nothing could tell later that a page-out had been cut short.
        let mut after = self.record_in(if pages_out { next.at(Depth::Frozen) } else { next });
        if let Some(rest) = &mut after.rest {
            let boot_restores_all = status.is_some_and(|status| status.guests == 0);
            rest.keeps_processes = pauses || (rest.keeps_processes && !boot_restores_all);
        }
        let store = &self.services.store;
        let intent = match (next, event) {
            (State::Destroyed, _) => Some(self.record_in(State::Destroying)),
            // Else a crash between the stop and the boot would look like the loss of the sandbox.
            (_, Event::Owner(Action::Restart)) => Some(self.record_in(state::resting(before.class, Depth::Stopped))),
            (State::Running, _) => None,
            _ => Some(after.clone()),
        };
        if let Some(intent) = intent
            && let Err(error) = store.update(&intent, version).await
        {
            // A full disk must not stand in the way of what relieves it. A sleep is recovered from the fact.
            if !matches!((intent.state, &error), (State::Destroying | State::Sleeping(_), StoreError::Database(_))) {
                return Err(error.into());
            }
            tracing::warn!(sandbox = ?before.id, %error, "going ahead without the store");
        }
        if next == State::Destroyed {
            self.publish(self.record_in(State::Destroying), began);
        }

        for effect in effects {
            if let Err(error) = self.run_effect(&before, *effect).await {
                // The stored intent was not acknowledged, so it must not take effect at the next start either.
                let _ = store.update(&self.record.load_full(), version).await;
                return Err(error);
            }
        }

        match (next, event) {
            (State::Destroyed, _) => store.finish_deletion(before.id).await?,
            (State::Running, Event::Traffic) => self.save_soon(),
            (State::Running, _) => store.update(&after, version).await?,
            _ if pages_out && self.volatile.lock().released_bytes.is_some() => {
                after.state = next;
                // Without this, the next start finds it frozen and pages it out again.
                let _ = store.update(&after, version).await;
            }
            _ => {}
        }
        let reached = after.state;
        self.publish(after, began);
        self.note_step(event, reached);
        Ok(())
    }

    /// In Temps' words, where it has one.
    fn note_step(&self, event: Event, reached: State) {
        let kind = match (reached, event) {
            (State::Running, Event::Provisioned) => "ready",
            (State::Running, Event::Traffic) => "woken",
            (State::Running, Event::Owner(Action::Restart)) => "restarted",
            (State::Running, _) => "resumed",
            (State::Sleeping(_) | State::Parked(_), _) => "stopped",
            (other, _) => other.name(),
        };
        let detail = match reached {
            State::Failed => {
                json!({ "reason": self.record().recipe.failure.as_deref().unwrap_or("its processes were lost") })
            }
            _ => reached.depth().map(|depth| json!({ "state": reached.name(), "depth": depth.as_str() })).into(),
        };
        self.note(kind, detail);
    }

    pub(super) async fn run_effect(&self, record: &Record, effect: Effect) -> Result<(), Error> {
        let backend = self.backend()?;
        let current = || self.run().ok_or(Error::WrongState(record.state));
        match effect {
            Effect::Boot => drop(self.boot(record, false).await?),
            Effect::Freeze => {
                let run = current()?;
                self.copy_jobs_out().await;
                run.fall_asleep();
                run.instance.freeze().await?;
            }
            Effect::PageOut => {
                let run = current()?;
                let released = tokio::select! {
                    released = run.instance.page_out() => Some(released?),
                    () = self.urged() => None,
                };
                self.volatile.lock().released_bytes = released;
            }
            Effect::Thaw => current()?.instance.thaw().await?,
            Effect::Stop => {
                self.copy_jobs_out().await;
                let status = self.app_status().await;
                self.volatile.lock().last_status = status.map(|status| Arc::new(Status::clone(&status).stopped()));
                self.attach(None);
                backend.stop(record.id, self.services.settings.stop_grace).await?;
            }
            Effect::Destroy => {
                self.attach(None);
                backend.destroy(record.id).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn launch(instance: &dyn Instance, launch: Launch) -> Result<(), Error> {
        let agent = instance.agent();
        timeout(AGENT_START_TIMEOUT, agent.listening()).await.map_err(|_| Error::CannotStart(AgentError::Gone))?;
        agent.start(launch).await.map_err(Error::CannotStart)
    }

    /// The environment goes straight to the agent, so the engine never stores it.
    pub(super) fn launch_of(&self, record: &Record) -> Result<Launch, Error> {
        let settings = &self.services.settings;
        let mut own = BTreeMap::from([(ID_VARIABLE.to_owned(), record.id.to_string())]);
        for &port in &record.ports {
            own.insert(format!("WAKEGATE_URL_{port}"), settings.site.url(PreviewHost { sandbox: record.id, port }));
        }
        Ok(Launch {
            program: record.provision.program.clone(),
            env: Env::open(self.services.verifier.keys(), record.id, &record.env)?.with(own),
            restart_on_failure: settings.restart_on_failure,
            stop_grace: settings.stop_grace,
            work_dir: record.provision.work_dir.clone(),
            confined: !self.backend()?.isolates(),
            held: false,
        })
    }

    pub(super) fn record_in(&self, state: State) -> Record {
        Record::clone(&self.record()).moved_to(state)
    }

    /// Makes a new state the one that requests and the API see.
    pub(super) fn publish(self: &Arc<Self>, record: Record, began: Instant) {
        let (id, to) = (record.id, record.state);
        let from = self.replace_record(record).state;
        self.volatile.lock().idle_timer = None;
        match to {
            State::Running => self.reopen_if_running(),
            State::Destroyed => self.unregister(),
            _ => {}
        }
        self.services.sleepers.note(self);
        self.services.announce(Notice::Changed { id, from, to, took: began.elapsed() });
    }

    pub(super) fn reopen_if_running(self: &Arc<Self>) {
        if let Some(run) = self.run().filter(|_| self.record().state == State::Running && !self.is_awake()) {
            run.wake_up();
            self.door.open(run.id);
            self.start_idle_timer();
            self.announce_revision();
        }
    }

    /// Changes the boot behind the door, which stays shut until a state is published or confirmed.
    pub(super) fn attach(&self, run: Option<Arc<Run>>) {
        self.door.shut();
        if let Some(old) = std::mem::replace(&mut self.volatile.lock().run, run) {
            old.fall_asleep();
        }
    }

    pub(super) async fn shut_and_drain(&self) {
        if self.door.shut() {
            self.drain().await;
        }
    }

    /// Polls, so that the end of a request need not look for anyone to notify.
    async fn drain(&self) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while !self.door.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn save_soon(self: &Arc<Self>) {
        let sandbox = self.clone();
        self.services.runtime.spawn(async move {
            sleep(WAKE_SAVE_DELAY).await;
            let mut version = sandbox.turn.lock().await;
            let record = sandbox.record.load_full();
            // Any other state has been stored since.
            if record.state == State::Running
                && let Err(error) = sandbox.services.store.update(&record, &mut version).await
            {
                tracing::warn!(sandbox = ?record.id, %error, "cannot store a wake");
            }
        });
    }

    pub(super) fn backend(&self) -> Result<&dyn Backend, Error> {
        self.services.backend(&self.record().backend)
    }
}
