//! Commands, in Temps' shapes. `commands` has the same jobs in Vercel's.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use nix::sys::signal::Signal;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use wakegate_agent::protocol::{Input, JobId, JobSpec};
use wakegate_agent::{AgentError, JobOutput, parse_signal};
use wakegate_lifecycle::{Error, Job, Outcome, Sandbox, Visit};

use super::SANDBOX;
use crate::Api;
use crate::caller::{Inside, Named, PathParts};
use crate::error::{Answer, ApiError, Code};
use crate::input::{Field, Fields, Kind, Query, optional, required, values};
use crate::route::{EXEC, READ, Route, get, post};
use crate::view::output::{self, EVENT_STREAM};
use crate::view::rfc3339;

pub(super) const OPTIONS: &[Field] = &[
    optional("cwd", Kind::Text, "Default: the work directory"),
    optional("env", Kind::TextMap, "Added to the sandbox's"),
    optional("sudo", Kind::Flag, "Runs as root, and not as the image's user"),
    optional("timeout", Kind::Whole, "It gets SIGKILL after this many milliseconds"),
    optional("timeout_secs", Kind::Whole, "The same in seconds"),
    optional("attachStdin", Kind::Flag, "Keeps its standard input open for /stdin"),
];
pub(super) const SIGNAL: &[Field] = &[
    optional("signal", Kind::Either(&Kind::Whole, &Kind::Text), "A number or a name. Default: SIGTERM"),
    optional("force", Kind::Flag, "SIGKILL"),
];
pub(super) const FOLLOW: &[Field] = &[optional("follow", Kind::Flag, "Whether to go on until the command ends")];
const COMMAND: &[Field] = &[
    required("cmd", values::COMMAND, "A list of arguments, or a string for sh -c"),
    optional("stdin", Kind::Text, "All of its standard input"),
];

pub(super) fn routes() -> Vec<Route> {
    let at = |tail: &str| format!("{SANDBOX}/{tail}");
    vec![
        post(at("exec"), EXEC, exec, "Run a command, and wait for it")
            .takes(COMMAND)
            .takes(OPTIONS)
            .gives::<Finished>(200),
        post(at("exec-detached"), EXEC, detach, "Start a command").takes(COMMAND).takes(OPTIONS).gives::<Started>(202),
        get(at("jobs"), READ, list, "List commands, newest first").gives::<Jobs>(200),
        get(at("jobs/{job}"), READ, show, "Show a command with its output. main and setup are ids too")
            .gives::<WithOutput>(200),
        get(at("jobs/{job}/logs"), READ, logs, "Replay and follow its output").query(FOLLOW).gives_media(EVENT_STREAM),
        post(at("jobs/{job}/kill"), EXEC, kill, "Signal its process group").takes(SIGNAL).gives_nothing(204),
        get(at("logs"), READ, main_log, "The supervised command's output").query(FOLLOW).gives_media("text/plain"),
    ]
}

/// The job that the path names.
pub(super) struct NamedJob(pub(super) Arc<Sandbox>, pub(super) Job);

impl FromRequestParts<Api> for NamedJob {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let Named(sandbox) = Named::from_request_parts(parts, api).await?;
        let id = JobId::parse(PathParts::from_request_parts(parts, api).await?.get("job"));
        let job = sandbox.job(&id.ok_or(Error::NotFound("command"))?).await?;
        Ok(Self(sandbox, job))
    }
}

#[derive(Serialize, JsonSchema)]
struct Finished {
    job_id: String,
    exit_code: i32,
    stdout: String,
    stderr: String,
    timed_out: bool,
    /// Whether there was more than 16 MiB of output.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Started {
    job_id: String,
}

#[derive(Serialize, JsonSchema)]
struct Jobs {
    items: Vec<JobView>,
}

#[derive(Serialize, JsonSchema)]
struct JobView {
    id: String,
    cmd: String,
    started_at: String,
    #[serde(flatten)]
    standing: Standing,
}

#[derive(Serialize, JsonSchema)]
struct Standing {
    /// `running`, `exited`, or `failed` for one that was lost.
    status: &'static str,
    exit_code: Option<i32>,
    /// `timed_out` or `lost`.
    reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
struct WithOutput {
    #[serde(flatten)]
    job: JobView,
    stdout: String,
    stderr: String,
    /// Whether earlier output is no longer kept.
    truncated: bool,
}

impl From<Outcome> for Standing {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Running => Self { status: "running", exit_code: None, reason: None },
            Outcome::Exited(exit) => {
                Self { status: "exited", exit_code: Some(exit.code), reason: exit.timed_out.then_some("timed_out") }
            }
            Outcome::Lost => Self { status: "failed", exit_code: None, reason: Some("lost") },
        }
    }
}

impl From<Job> for JobView {
    fn from(job: Job) -> Self {
        Self {
            id: job.id.to_string(),
            cmd: job.argv.join(" "),
            started_at: rfc3339(job.started_at),
            standing: job.outcome.into(),
        }
    }
}

pub(super) fn lost() -> ApiError {
    ApiError::new(Code::Lost, "the command was lost when the sandbox stopped; it is not run again")
}

pub(super) fn spec(argv: Vec<String>, fields: &mut Fields) -> Answer<JobSpec> {
    let seconds = fields.take_in("timeout_secs", 1..=31_536_000)?.map(Duration::from_secs);
    let is_path = |path: String| (!path.contains('\0') && path.len() < 4096).then_some(path);
    Ok(JobSpec {
        argv,
        directory: fields.take_if("cwd", "a path", is_path)?,
        env: fields.take_env()?.unwrap_or_default(),
        privileged: fields.take_flag("sudo")?.unwrap_or(false),
        timeout: seconds.or(fields.take_in("timeout", 1..=31_536_000_000)?.map(Duration::from_millis)),
        input: if fields.take_flag("attachStdin")? == Some(true) { Input::Pipe } else { Input::Closed },
    })
}

async fn start(sandbox: &Arc<Sandbox>, mut fields: Fields) -> Answer<(Visit, Job, JobOutput)> {
    let argv = fields.take_command("cmd")?.ok_or_else(|| ApiError::required("cmd"))?;
    let (mut spec, stdin) = (spec(argv, &mut fields)?, fields.take::<String>("stdin", "a string")?);
    if stdin.is_some() {
        spec.input = Input::Pipe;
    }
    let visit = sandbox.visit().await?;
    let (job, output) = visit.start_job(spec).await?;
    if let Some(text) = stdin {
        // A command need not read it.
        let (agent, id) = (visit.agent().clone(), job.id.clone());
        tokio::spawn(async move { agent.feed(id, None, text.as_bytes(), true).await });
    }
    Ok((visit, job, output))
}

async fn exec(Inside(sandbox): Inside, fields: Fields) -> Answer<Json<Finished>> {
    let (visit, job, output) = start(&sandbox, fields).await?;
    let log = sandbox.job_log(job.id.clone(), true).attached(output);
    let (output::Gathered { stdout, stderr, truncated }, outcome) =
        output::gather(output::items(log, Some(visit), true)).await?;
    let Outcome::Exited(exit) = outcome else { return Err(lost()) };
    Ok(Json(Finished {
        job_id: job.id.to_string(),
        exit_code: exit.code,
        stdout,
        stderr,
        timed_out: exit.timed_out,
        truncated,
    }))
}

async fn detach(Inside(sandbox): Inside, fields: Fields) -> Answer<(StatusCode, Json<Started>)> {
    let (_, job, _) = start(&sandbox, fields).await?;
    Ok((StatusCode::ACCEPTED, Json(Started { job_id: job.id.to_string() })))
}

async fn list(Named(sandbox): Named) -> Answer<Json<Jobs>> {
    Ok(Json(Jobs { items: sandbox.jobs().await?.into_iter().map(JobView::from).collect() }))
}

async fn show(NamedJob(sandbox, job): NamedJob) -> Answer<Json<WithOutput>> {
    let items = output::items(sandbox.job_log(job.id.clone(), false), None, true);
    let (output::Gathered { stdout, stderr, truncated }, outcome) = output::gather(items).await?;
    Ok(Json(WithOutput { job: Job { outcome, ..job }.into(), stdout, stderr, truncated }))
}

async fn logs(NamedJob(sandbox, job): NamedJob, query: Query) -> Answer<Response> {
    let log = sandbox.job_log(job.id, query.flag("follow")?.unwrap_or(true));
    Ok(output::events(output::items(log, None, true), |outcome| json!(Standing::from(outcome))))
}

async fn main_log(Named(sandbox): Named, query: Query) -> Answer<Response> {
    let log = sandbox.job_log(sandbox.job(&JobId::main()).await?.id, query.flag("follow")?.unwrap_or(false));
    Ok(output::plain(output::items(log, None, false)))
}

async fn kill(NamedJob(sandbox, job): NamedJob, _: Inside, fields: Fields) -> Answer<StatusCode> {
    signal(&sandbox, &job, fields).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn signal(sandbox: &Arc<Sandbox>, job: &Job, mut fields: Fields) -> Answer<()> {
    let named = fields.take_if("signal", "a signal's name, or its number from 1 to 31", |given: Value| {
        given.as_str().map_or_else(|| parse_signal(&given.to_string()), |text| parse_signal(text.trim()))
    })?;
    let signal =
        if fields.take_flag("force")? == Some(true) { Signal::SIGKILL } else { named.unwrap_or(Signal::SIGTERM) };
    if job.id == JobId::main() {
        return Err(ApiError::field("job", "the supervised command is ended by restart or stop"));
    }
    if job.outcome != Outcome::Running {
        return Ok(());
    }
    let visit = sandbox.visit().await?;
    match visit.during(visit.agent().signal(job.id.clone(), signal as i32)).await {
        Err(Error::Agent(AgentError::NoSuchJob)) => Ok(()),
        outcome => Ok(outcome?),
    }
}
