//! Commands, in Vercel's shapes. `jobs` has the same jobs in Temps'.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use wakegate_agent::AgentError;
use wakegate_lifecycle::{Error, Job, Outcome, Sandbox};

use super::jobs::{self, FOLLOW, NamedJob, OPTIONS, SIGNAL};
use super::{SANDBOX, SESSION};
use crate::caller::{Inside, Named};
use crate::error::{Answer, ApiError};
use crate::input::{Field, Fields, Kind, Query, TEXTS, optional, required, values};
use crate::route::{EXEC, READ, Route, get, post};
use crate::view::output::{self, Item, NDJSON};

/// A command that is over must have a number, and no process exits with this one.
const LOST: i32 = -1;

const BINARY: &[Field] = &[optional("binary", Kind::Flag, "Sends output as base64, so that any bytes pass")];
const COMMAND: &[Field] = &[
    required("command", Kind::Text, "The program"),
    optional("args", TEXTS, "Its arguments"),
    optional("wait", Kind::Flag, "Answers with a stream: the started command, and then the finished one"),
    optional("logs", Kind::Flag, "Puts the output between the two"),
];
const INPUT: &[Field] = &[
    optional("data", Kind::Text, "Base64"),
    optional("offset", Kind::Whole, "How much came before, so that a repeat is skipped"),
    optional("close", Kind::Flag, "Ends the input"),
];

pub(super) fn routes() -> Vec<Route> {
    let wait = [optional("wait", Kind::Flag, "Holds the answer until it has ended")];
    let kill_at = |path| post(path, EXEC, kill, "Signal its process group").takes(SIGNAL).gives::<One>(200);
    let under = |base: &str| {
        let at = |tail: &str| format!("{base}/cmd{tail}");
        [
            post(at(""), EXEC, run, "Start a command")
                .takes(COMMAND)
                .takes(OPTIONS)
                .takes(BINARY)
                .gives::<One>(200)
                .gives_media(NDJSON),
            get(at(""), READ, list, "List commands, newest first").gives::<Many>(200),
            get(at("/{job}"), READ, show, "Show a command").query(&wait).gives::<One>(200),
            get(at("/{job}/logs"), READ, logs, "Replay and follow its output")
                .query(FOLLOW)
                .query(BINARY)
                .gives_media(NDJSON),
            post(at("/{job}/stdin"), EXEC, feed, "Write to its standard input").takes(INPUT).gives::<Fed>(200),
            kill_at(at("/{job}/kill")),
        ]
    };
    [SANDBOX, SESSION].into_iter().flat_map(under).chain([kill_at(format!("{SANDBOX}/{{job}}/kill"))]).collect()
}

#[derive(Serialize, JsonSchema)]
struct One {
    command: Command,
}

#[derive(Serialize, JsonSchema)]
struct Many {
    commands: Vec<Command>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Fed {
    command: Command,
    bytes_written: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Command {
    id: String,
    name: String,
    args: Vec<String>,
    cwd: String,
    sandbox_id: String,
    session_id: String,
    /// -1 for a command that was lost.
    exit_code: Option<i32>,
    started_at: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_ms: Option<u128>,
    timed_out: bool,
    lost: bool,
}

fn view(sandbox: &Sandbox, job: Job) -> Command {
    let (id, mut argv) = (sandbox.record().id.to_string(), job.argv.into_iter());
    let exit = if let Outcome::Exited(exit) = job.outcome { Some(exit) } else { None };
    let lost = job.outcome == Outcome::Lost;
    Command {
        id: job.id.to_string(),
        name: argv.next().unwrap_or_default(),
        args: argv.collect(),
        cwd: job.directory,
        sandbox_id: id.clone(),
        session_id: id,
        exit_code: exit.map(|exit| exit.code).or(lost.then_some(LOST)),
        started_at: job.started_at.0,
        duration_ms: exit.map(|exit| exit.after.as_millis()),
        timed_out: exit.is_some_and(|exit| exit.timed_out),
        lost,
    }
}

async fn run(Inside(sandbox): Inside, query: Query, mut fields: Fields) -> Answer<Response> {
    let program = fields.take("command", "a string")?.ok_or_else(|| ApiError::required("command"))?;
    let argv = [vec![program], fields.take("args", "a list of strings")?.unwrap_or_default()].concat();
    if !values::is_runnable(&argv) {
        return Err(ApiError::field("command", "must not be empty, and it and args must be without NUL"));
    }
    let spec = jobs::spec(argv, &mut fields)?;
    let mut flag = |name| Ok::<_, ApiError>(fields.take_flag(name)?.or(query.flag(name)?).unwrap_or(false));
    let (waits, has_logs, as_text) = (flag("wait")?, flag("logs")?, !flag("binary")?);

    let visit = sandbox.visit().await?;
    let (job, output) = visit.start_job(spec).await?;
    let started = One { command: view(&sandbox, job.clone()) };
    if !waits {
        return Ok(Json(started).into_response());
    }
    let items = output::items(sandbox.job_log(job.id.clone(), true).attached(output), Some(visit), as_text);
    let items = items.filter(move |item| std::future::ready(has_logs || matches!(item, Item::End(_))));
    Ok(output::ndjson(items, as_text, Some(json!(started)), move |outcome| match outcome {
        Outcome::Exited(_) => Ok(Some(json!(One { command: view(&sandbox, Job { outcome, ..job.clone() }) }))),
        _ => Err(jobs::lost()),
    }))
}

async fn list(Named(sandbox): Named) -> Answer<Json<Many>> {
    Ok(Json(Many { commands: sandbox.jobs().await?.into_iter().map(|job| view(&sandbox, job)).collect() }))
}

async fn show(NamedJob(sandbox, mut job): NamedJob, query: Query) -> Answer<Json<One>> {
    if query.flag("wait")? == Some(true) {
        job = sandbox.wait_for_job(job).await?;
    }
    Ok(Json(One { command: view(&sandbox, job) }))
}

async fn logs(NamedJob(sandbox, job): NamedJob, query: Query) -> Answer<Response> {
    let (follows, as_text) = (query.flag("follow")? != Some(false), query.flag("binary")? != Some(true));
    Ok(output::ndjson(output::items(sandbox.job_log(job.id, follows), None, as_text), as_text, None, |_| Ok(None)))
}

async fn feed(NamedJob(sandbox, job): NamedJob, _: Inside, mut fields: Fields) -> Answer<Json<Fed>> {
    let (bytes, offset) = (fields.take_base64("data")?.unwrap_or_default(), fields.take("offset", "a whole number")?);
    let close = fields.take_flag("close")?.unwrap_or(false);
    let visit = sandbox.visit().await?;
    let bytes_written = match visit.during(visit.agent().feed(job.id.clone(), offset, &bytes, close)).await {
        Err(Error::Agent(AgentError::NoSuchJob)) => Err(AgentError::InputClosed.into()),
        outcome => outcome,
    }?;
    Ok(Json(Fed { command: view(&sandbox, job), bytes_written }))
}

async fn kill(NamedJob(sandbox, job): NamedJob, _: Inside, fields: Fields) -> Answer<Json<One>> {
    jobs::signal(&sandbox, &job, fields).await?;
    Ok(Json(One { command: view(&sandbox, job) }))
}
