//! An owner's work inside a sandbox: a command or a file operation.

use std::sync::Arc;

use wakegate_agent::protocol::{JobId, JobSpec};
use wakegate_agent::{Agent, AgentError, JobOutput};
use wakegate_sources::Source;

use super::{Job, Lease, Run, Sandbox};
use crate::{Error, State, Unreachable};

/// Keeps a sandbox awake, and leads to its agent.
pub struct Visit {
    sandbox: Arc<Sandbox>,
    run: Arc<Run>,
    _lease: Lease,
}

impl Sandbox {
    /// Wakes a sleeping workspace, and waits for a creation or an update.
    pub async fn visit(self: &Arc<Self>) -> Result<Visit, Error> {
        loop {
            self.refuse_if_doomed()?;
            let lease = self.lease().await.map_err(|unreachable| match unreachable {
                Unreachable::Suspended(state) => Error::WrongState(state),
                _ => Error::CannotWake,
            })?;
            if let Some(run) = self.run().filter(|run| run.id == lease.run()) {
                return Ok(Visit { sandbox: self.clone(), run, _lease: lease });
            }
            tokio::task::yield_now().await;
        }
    }

    /// Adds a source to the files of a sandbox that runs on.
    pub async fn seed(self: &Arc<Self>, source: Source) -> Result<(), Error> {
        let mut noted = crate::Recipe::default();
        noted.note_source(Some(&source));
        let visit = self.visit().await?;
        let seed = self.fetch(Some(source)).await;
        self.set_phase(None);
        if let Some(seed) = seed? {
            self.unless_doomed(self.plant(visit.agent(), seed, false)).await?;
        }
        self.edit(None, move |record| {
            if record.recipe.repository.is_none() {
                let recipe = Arc::make_mut(&mut record.recipe);
                (recipe.repository, recipe.revision) = (noted.repository, noted.revision);
            }
            Ok(())
        })
        .await
        .map(drop)
    }
}

impl Visit {
    pub fn agent(&self) -> &Agent {
        self.run.instance.agent()
    }

    /// Waits for the agent. An owner can freeze a sandbox in spite of a lease, and then the work would hang: so a sleep
    /// is woken from, and a park or a deletion ends the wait.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T, AgentError>>) -> Result<T, Error> {
        let interrupted = async {
            loop {
                self.sandbox.until(|record| !matches!(record.state, State::Running | State::Creating)).await;
                if let Err(error) = self.sandbox.visit().await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => Ok(outcome?),
            error = interrupted => Err(error),
        }
    }

    /// The job runs on when its output is dropped. Leaving early cancels nothing.
    pub async fn start_job(&self, spec: JobSpec) -> Result<(Job, JobOutput), Error> {
        let (sandbox, run) = (self.sandbox.clone(), self.run.clone());
        let id = JobId::numbered(u64::from_be_bytes(wakegate_auth::random_bytes()));
        let start = self.sandbox.detached(async move { sandbox.start_job(&run, id, spec).await });
        self.during(async { Ok(start.await) }).await?
    }
}
