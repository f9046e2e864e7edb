//! The calls that show a sandbox, move it between its states, and delete it.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use wakegate_lifecycle::{Action, Depth, Error, Receipt, Record, Sandbox, SandboxId, State as Life};

use super::SANDBOX;
use crate::Api;
use crate::caller::{Caller, Named, PathParts, Remembered};
use crate::error::{Answer, ApiError};
use crate::input::{Field, Fields, Kind, Query, optional, values};
use crate::route::{READ, Route, WRITE, delete, get, post, put};
use crate::view::vercel::Session;
use crate::view::{AppView, Envelope};

/// How long `wait=true` holds an answer back.
const LONG_POLL: Duration = Duration::from_secs(50);
const DEPTH: &[Field] = &[optional("depth", Kind::Word(&["frozen", "paged_out", "stopped"]), "Default: frozen")];
const REVISION: &[Field] = &[optional("labelsRevision", Kind::Whole, "409 unless it is the current one")];
pub(super) const EXTENSION: &[Field] =
    &[optional("extra_secs", Kind::Whole, "1 to 86400"), optional("duration", Kind::Whole, "The same in milliseconds")];
pub(super) const POLICY: &[Field] = &[
    optional("mode", Kind::Text, "Only allow-all"),
    optional("allow", Kind::Any, "Refused"),
    optional("subnets", Kind::Any, "Refused"),
    optional("allowedDomains", Kind::Any, "Refused"),
    optional("allowedCIDRs", Kind::Any, "Refused"),
    optional("deniedCIDRs", Kind::Any, "Refused"),
    optional("injectionRules", Kind::Any, "Refused"),
    optional("rules", Kind::Any, "Refused"),
];

pub(super) fn routes() -> Vec<Route> {
    let at = |tail: &str| format!("{SANDBOX}/{tail}");
    let action = |tail, action: Action, summary| {
        let act = async move |Named(sandbox), State(api), _: Fields| act(&api, &sandbox, action).await;
        post(at(tail), WRITE, act, summary)
    };
    let refusal = |field: &'static str, reason: &'static str| async move |_: Named| ApiError::field(field, reason);
    let wait = [optional("wait", Kind::Flag, "Holds the answer for up to 50 s while the sandbox is being created")];
    let with_envelope = [
        get(SANDBOX, READ, show, "Show a sandbox, without waking it").query(&wait),
        post(at("sleep"), WRITE, sleep, "Do what the idle timeout would").takes(DEPTH),
        action("pause", Action::Pause, "Freeze it, and keep its processes however long it sleeps"),
        action("park", Action::Park, "Freeze it until resume"),
        action("resume", Action::Resume, "Wake it, and restart the idle clock"),
        action("restart", Action::Restart, "Stop and boot it"),
        post(at("stop"), WRITE, stop, "Park a workspace at stopped, or destroy an ephemeral sandbox"),
        post(at("extend-timeout"), WRITE, extend, "Move the idle deadline out").takes(EXTENSION),
        post(at("network-policy"), WRITE, set_policy, "Confirm allow-all").takes(POLICY),
        put(at("labels"), WRITE, set_labels, "Replace the labels").takes(values::LABELS).takes(REVISION),
    ];
    let others = [
        post(at("destroy"), WRITE, destroy, "Remove it with its files, and wait for that").gives_nothing(204),
        delete(SANDBOX, WRITE, begin_deletion, "Remove it in the background").gives::<Deletion>(202),
        get("/v1/deletions/{id}", READ, deletion, "Follow a deletion, for seven days").gives::<Deletion>(200),
        put(
            at("egress-policy"),
            WRITE,
            refusal("egress_policy", "this server does not filter what sandboxes send"),
            "Refused",
        ),
        post(at("resize"), WRITE, refusal("disk_size_mb", "only a microVM's disk has a size"), "Refused"),
    ];
    with_envelope.into_iter().map(|route| route.gives::<Envelope>(200)).chain(others).collect()
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Deletion {
    /// The sandbox's.
    id: String,
    /// `pending` or `completed`.
    status: &'static str,
    requested_at: i64,
    completed_at: Option<i64>,
}

impl From<Receipt> for Deletion {
    fn from(receipt: Receipt) -> Self {
        Self {
            id: receipt.sandbox.to_string(),
            status: if receipt.finished_at.is_some() { "completed" } else { "pending" },
            requested_at: receipt.requested_at.0,
            completed_at: receipt.finished_at.map(|at| at.0),
        }
    }
}

fn gone(receipt: Receipt) -> Response {
    Json(json!({ "sandbox": Session::gone(receipt), "routes": [] })).into_response()
}

async fn show(found: Remembered, State(api): State<Api>, query: Query) -> Answer<Response> {
    let sandbox = match found {
        Remembered::Live(sandbox) => sandbox,
        Remembered::Gone(receipt) => return Ok(gone(receipt)),
    };
    if query.flag("wait")? == Some(true) {
        let _ = tokio::time::timeout(LONG_POLL, sandbox.until(|record| record.state != Life::Creating)).await;
    }
    let status = sandbox.app_status().await;
    let record = sandbox.record();
    let mut envelope = Envelope::new(&sandbox, &record, api.sandboxes.site());
    envelope.sandbox.app = status.map(|status| AppView::new(&status, &record));
    Ok(Json(envelope).into_response())
}

async fn act(api: &Api, sandbox: &Arc<Sandbox>, action: Action) -> Answer<Json<Envelope>> {
    let record = sandbox.act(action).await?;
    Ok(Json(Envelope::new(sandbox, &record, api.sandboxes.site())))
}

async fn stop(found: Remembered, State(api): State<Api>, _: Fields) -> Answer<Response> {
    match found {
        Remembered::Live(sandbox) => Ok(act(&api, &sandbox, Action::Stop).await?.into_response()),
        Remembered::Gone(receipt) => Ok(gone(receipt)),
    }
}

async fn sleep(Named(sandbox): Named, State(api): State<Api>, mut fields: Fields) -> Answer<Json<Envelope>> {
    let depth = fields.take_word("depth", "frozen, paged_out or stopped", Depth::parse)?;
    act(&api, &sandbox, Action::Sleep(depth.unwrap_or(Depth::Frozen))).await
}

async fn destroy(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.act(Action::Destroy).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Asking again gives the same receipt.
async fn begin_deletion(
    found: Answer<Named>,
    State(api): State<Api>,
    caller: Caller,
    path: PathParts,
) -> Answer<Response> {
    if let Ok(Named(sandbox)) = found {
        sandbox.delete().await?;
    }
    let receipt = deletion(State(api), caller, path).await?;
    Ok((StatusCode::ACCEPTED, [(LOCATION, format!("/v1/deletions/{}", receipt.id))], receipt).into_response())
}

async fn deletion(State(api): State<Api>, caller: Caller, path: PathParts) -> Answer<Json<Deletion>> {
    let id = SandboxId::parse(path.get("id")).ok_or_else(ApiError::no_sandbox)?;
    Ok(Json(api.sandboxes.receipt(&caller.owner, id).await?.ok_or(Error::NotFound("sandbox or deletion"))?.into()))
}

async fn extend(Named(sandbox): Named, State(api): State<Api>, fields: Fields) -> Answer<Json<Envelope>> {
    let record = extend_by(&sandbox, fields).await?;
    Ok(Json(Envelope::new(&sandbox, &record, api.sandboxes.site())))
}

pub(super) async fn extend_by(sandbox: &Arc<Sandbox>, mut fields: Fields) -> Answer<Arc<Record>> {
    let seconds = fields.take_in("extra_secs", 1..=86_400)?.map(Duration::from_secs);
    let extra = seconds.or(fields.take_in("duration", 1..=86_400_000)?.map(Duration::from_millis));
    Ok(sandbox.extend(extra.ok_or_else(|| ApiError::required("extra_secs"))?).await?)
}

async fn set_policy(Named(sandbox): Named, State(api): State<Api>, fields: Fields) -> Answer<Json<Envelope>> {
    confirm_open_network(fields)?;
    Ok(Json(Envelope::new(&sandbox, &sandbox.record(), api.sandboxes.site())))
}

pub(super) fn confirm_open_network(mut fields: Fields) -> Answer<()> {
    let reason = "this server can give only allow-all";
    match fields.take::<Value>("mode", "JSON")? {
        Some(mode) if mode == "allow-all" => fields.refuse_rest(reason),
        _ => Err(ApiError::field("networkPolicy", reason)),
    }
}

async fn set_labels(Named(sandbox): Named, State(api): State<Api>, mut fields: Fields) -> Answer<Json<Envelope>> {
    let labels = fields.take_labels()?.ok_or_else(|| ApiError::required("labels"))?;
    let record = sandbox.set_labels(labels, fields.take("labelsRevision", "a whole number")?).await?;
    Ok(Json(Envelope::new(&sandbox, &record, api.sandboxes.site())))
}
