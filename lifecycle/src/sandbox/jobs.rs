//! Reading jobs, which wakes nothing.
//!
//! The agent has a job's process and its log. The store has that the job began and in which boot, so one that no agent
//! knows any more is reported as lost, and is never run again. A job's end and last output are copied to the store when
//! it ends, and before a freeze or a stop.

use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;
use tokio::time::timeout;
use wakegate_agent::protocol::{Exit, JobId, JobSpec, Progress};
use wakegate_agent::{AgentError, Chunk, Heard, JobOutput};

use super::{Run, Sandbox};
use crate::backend::Power;
use crate::store::JobRow;
use crate::{Error, Timestamp};

/// The part of a log that can be read while its sandbox sleeps, and after it has stopped.
const COPIED_BYTES: u64 = 256 << 10;
/// Output in tiny pieces takes more room than it has bytes.
const MAX_COPY_BYTES: usize = 2 << 20;
/// A sandbox must not be able to put off its own sleep.
const COPY_TIMEOUT: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Job {
    pub id: JobId,
    pub argv: Vec<String>,
    pub directory: String,
    pub started_at: Timestamp,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Running,
    Exited(Exit),
    /// Its boot ended first.
    Lost,
}

/// A job's output from its first kept byte, through sleeps and wakes.
pub struct JobLog {
    sandbox: Arc<Sandbox>,
    id: JobId,
    follow: bool,
    position: u64,
    reading: Option<Reading>,
}

enum Reading {
    Agent(JobOutput),
    /// With how the job stood before the copy was read.
    Copy(JobOutput, Outcome, super::Revision),
}

pub enum Logged {
    Output(Chunk),
    End(Outcome),
}

impl Sandbox {
    /// Newest first, without the supervised command.
    pub async fn jobs(&self) -> Result<Vec<Job>, Error> {
        let id = self.record().id;
        let mut rows = self.services.store.jobs(id, None).await?;
        rows.retain(|row| row.id != JobId::main());
        self.describe(rows).await
    }

    pub async fn job(&self, id: &JobId) -> Result<Job, Error> {
        let (record, run) = (self.record.load_full(), self.run());
        let mut rows = self.services.store.jobs(record.id, Some(id)).await?;
        // The supervised command has a row only once its output has been copied.
        if *id == JobId::main() && !record.provision.program.argv.is_empty() {
            rows.retain(|row| run.as_ref().is_none_or(|run| run.instance.boot_id() == row.boot));
            if rows.is_empty() {
                rows.push(self.main_row(run.as_deref()));
            }
        }
        let missing = if *id == JobId::main() { "log: the sandbox has no supervised command" } else { "command" };
        self.describe(rows).await?.pop().ok_or(Error::NotFound(missing))
    }

    pub fn job_log(self: &Arc<Self>, id: JobId, follow: bool) -> JobLog {
        JobLog { sandbox: self.clone(), id, follow, position: 0, reading: None }
    }

    /// Keeps the sandbox awake until the job is over, and wakes it for that.
    pub async fn wait_for_job(self: &Arc<Self>, job: Job) -> Result<Job, Error> {
        if job.outcome != Outcome::Running {
            return Ok(job);
        }
        let visit = self.visit().await?;
        let mut only_the_end = JobLog { position: u64::MAX, ..self.job_log(job.id.clone(), true) };
        match visit.during(async { Ok(only_the_end.next().await) }).await?? {
            Logged::End(outcome) => Ok(Job { outcome, ..job }),
            Logged::Output(_) => Err(AgentError::Confused.into()),
        }
    }

    pub(super) async fn start_job(
        self: &Arc<Self>,
        run: &Arc<Run>,
        id: JobId,
        spec: JobSpec,
    ) -> Result<(Job, JobOutput), Error> {
        let record = self.record.load_full();
        let directory = std::path::Path::new(&record.provision.work_dir).join(spec.directory.as_deref().unwrap_or("."));
        let directory = directory.components().as_path().to_string_lossy().into_owned();
        let job =
            Job { id, argv: spec.argv.clone(), directory, started_at: Timestamp::now(), outcome: Outcome::Running };
        let (output, _) = run.instance.agent().run(job.id.clone(), spec).await?;
        // A full disk must not stand in the way of the command that would relieve it.
        if let Err(error) = self.services.store.insert_job(record.id, &self.row_of(&job, Some(run))).await {
            tracing::warn!(sandbox = ?record.id, %error, "cannot store a command");
        }
        let (sandbox, run, id) = (self.clone(), run.clone(), job.id.clone());
        self.services.runtime.spawn(async move {
            run.instance.agent().output(id.clone(), u64::MAX, true).await?.next().await?;
            let jobs = run.instance.agent().jobs().await?;
            let (_, progress) = jobs.into_iter().find(|(known, _)| *known == id).ok_or(AgentError::NoSuchJob)?;
            sandbox.copy_out(&run, &id, progress).await
        });
        Ok((job, output))
    }

    /// For the last moment at which the agent answers.
    pub(super) async fn copy_jobs_out(&self) {
        let Some(run) = self.run().filter(|run| run.is_awake()) else { return };
        let (store, id) = (&self.services.store, self.record().id);
        let copy_all = async {
            let mut rows = store.jobs(id, None).await?;
            rows.retain(|row| row.boot == run.instance.boot_id());
            for (job, progress) in run.instance.agent().jobs().await? {
                let copied = rows.iter().find(|row| row.id == job).map(|row| row.progress);
                let is_new_main = copied.is_none() && job == JobId::main() && progress != NOTHING_YET;
                if is_new_main {
                    store.insert_job(id, &self.main_row(Some(&run))).await?;
                }
                if is_new_main || copied.is_some_and(|copied| copied != progress) {
                    self.copy_out(&run, &job, progress).await?;
                }
            }
            Ok::<_, Error>(())
        };
        if let Ok(Err(error)) = timeout(COPY_TIMEOUT, copy_all).await {
            tracing::debug!(sandbox = ?id, %error, "cannot copy the commands' logs");
        }
    }

    async fn copy_out(&self, run: &Run, id: &JobId, progress: Progress) -> Result<(), Error> {
        let from = progress.output_bytes.saturating_sub(COPIED_BYTES);
        let (mut output, mut frames) = (run.instance.agent().output(id.clone(), from, false).await?, Vec::new());
        while frames.len() < MAX_COPY_BYTES
            && let Heard::Output(chunk) = output.next().await?
        {
            frames.extend(chunk.to_frame().map_err(AgentError::Io)?);
        }
        let sandbox = self.record().id;
        let sealed = self.services.verifier.keys().seal(&sandbox.bytes(), &frames);
        Ok(self.services.store.update_job(sandbox, (id, run.instance.boot_id()), progress, &sealed).await?)
    }

    async fn describe(&self, rows: Vec<JobRow>) -> Result<Vec<Job>, Error> {
        let (record, run) = (self.record.load_full(), self.run());
        let is_open = rows.iter().any(|row| row.progress.exit.is_none());
        let live = match run.as_ref().filter(|_| is_open) {
            Some(run) => self.while_awake(run, run.instance.agent().jobs()).await,
            None => None,
        };
        let outcome = |row: &JobRow| match (row.progress.exit, &run, &live) {
            (Some(exit), ..) => Outcome::Exited(exit),
            (_, None, _) if record.state.power() == Power::Off => Outcome::Lost,
            (_, Some(run), _) if run.instance.boot_id() != row.boot => Outcome::Lost,
            (.., Some(live)) => match live.iter().find(|(id, _)| *id == row.id) {
                Some((_, progress)) => progress.exit.map_or(Outcome::Running, Outcome::Exited),
                None => Outcome::Lost,
            },
            (.., None) => Outcome::Running,
        };
        let describe = |row: &JobRow| {
            let plain = self.services.verifier.keys().open(&record.id.bytes(), &row.command)?;
            let (argv, directory) = crate::store::from_json(str::from_utf8(plain.expose_secret()).unwrap_or_default())?;
            Ok(Job { id: row.id.clone(), argv, directory, started_at: row.started_at, outcome: outcome(row) })
        };
        rows.iter().map(describe).collect()
    }

    /// The agent's answer, unless the sandbox is asleep or falls asleep first.
    async fn while_awake<T>(&self, run: &Run, ask: impl Future<Output = Result<T, AgentError>>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.until(|_| !run.is_awake()) => None,
            answer = ask => answer.ok(),
        }
    }

    fn main_row(&self, run: Option<&Run>) -> JobRow {
        let record = self.record();
        let (argv, directory) = (record.provision.program.argv.clone(), record.provision.program.directory.clone());
        self.row_of(
            &Job { id: JobId::main(), argv, directory, started_at: record.created_at, outcome: Outcome::Running },
            run,
        )
    }

    fn row_of(&self, job: &Job, run: Option<&Run>) -> JobRow {
        let command = serde_json::json!([job.argv, job.directory]).to_string();
        JobRow {
            id: job.id.clone(),
            boot: run.map(|run| run.instance.boot_id().to_owned()).unwrap_or_default(),
            started_at: job.started_at,
            command: self.services.verifier.keys().seal(&self.record().id.bytes(), command.as_bytes()),
            progress: NOTHING_YET,
        }
    }
}

const NOTHING_YET: Progress = Progress { output_bytes: 0, exit: None };

impl JobLog {
    /// Goes on from the output of a job that has just been started, so that not a byte is missed.
    pub fn attached(mut self, output: JobOutput) -> Self {
        self.reading = Some(Reading::Agent(output));
        self
    }

    /// After a cancelled call, it is of no more use.
    pub async fn next(&mut self) -> Result<Logged, Error> {
        let mut may_ask_agent = true;
        loop {
            let mut reading = match self.reading.take() {
                Some(reading) => reading,
                None => self.open(std::mem::replace(&mut may_ask_agent, true)).await?,
            };
            let (Reading::Agent(output) | Reading::Copy(output, ..)) = &mut reading;
            match (output.next().await, &reading) {
                (Ok(Heard::Output(chunk)), _) => {
                    self.reading = Some(reading);
                    if let Some(news) = chunk.after(self.position) {
                        self.position = news.end();
                        return Ok(Logged::Output(news));
                    }
                }
                (Ok(Heard::End(exit)), _) => return Ok(Logged::End(exit.map_or(Outcome::Running, Outcome::Exited))),
                (Err(_), Reading::Agent(_)) => may_ask_agent = false,
                (Err(_), &Reading::Copy(_, Outcome::Running, seen)) if self.follow => {
                    let patience = if self.sandbox.is_awake() { ASK_AGAIN_AFTER } else { Duration::MAX };
                    let _ = timeout(patience, self.sandbox.changed_since(seen)).await;
                }
                (Err(_), &Reading::Copy(_, outcome, _)) => return Ok(Logged::End(outcome)),
            }
        }
    }

    async fn open(&self, may_ask_agent: bool) -> Result<Reading, Error> {
        let (sandbox, seen) = (&self.sandbox, self.sandbox.revision());
        let outcome = sandbox.job(&self.id).await?.outcome;
        if let Some(run) = sandbox.run().filter(|_| may_ask_agent && outcome != Outcome::Lost)
            && let ask = run.instance.agent().output(self.id.clone(), self.position, self.follow)
            && let Some(output) = sandbox.while_awake(&run, ask).await
        {
            return Ok(Reading::Agent(output));
        }
        let id = sandbox.record().id;
        let copy = sandbox.services.store.job_output(id, &self.id).await?;
        let copy = copy.map(|copy| sandbox.services.verifier.keys().open(&id.bytes(), &copy)).transpose()?;
        let frames = copy.map(|copy| copy.expose_secret().to_vec()).unwrap_or_default();
        Ok(Reading::Copy(JobOutput::replay(frames), outcome, seen))
    }
}
