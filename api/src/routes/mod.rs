//! The calls under `/v1/sandboxes`.

mod previews;

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use wakegate_lifecycle::backend::BackendError;
use wakegate_lifecycle::{Action, Class, Depth, Error, Sandbox, SandboxId, Sandboxes};

use crate::create;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::view::{AppView, Envelope, SandboxView};

const DEFAULT_PAGE_SIZE: u32 = 20;
const MAX_PAGE_SIZE: u32 = 100;

type Answer<T> = Result<T, ApiError>;
type Parameters = Query<HashMap<String, String>>;

pub(crate) fn all() -> Router<Sandboxes> {
    Router::new()
        .route("/v1/sandboxes", get(list).post(create))
        .route("/v1/sandboxes/{id}", get(show))
        .route("/v1/sandboxes/{id}/sleep", post(sleep))
        .route("/v1/sandboxes/{id}/pause", action(Action::Pause))
        .route("/v1/sandboxes/{id}/park", action(Action::Park))
        .route("/v1/sandboxes/{id}/resume", action(Action::Resume))
        .route("/v1/sandboxes/{id}/restart", action(Action::Restart))
        .route("/v1/sandboxes/{id}/stop", action(Action::Stop))
        .route("/v1/sandboxes/{id}/destroy", post(destroy))
        .route("/v1/sandboxes/{id}/extend-timeout", post(extend))
        .merge(previews::routes())
}

/// The sandbox that the path names.
struct Named(Arc<Sandbox>);

impl FromRequestParts<Sandboxes> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, sandboxes: &Sandboxes) -> Answer<Self> {
        let path = Path::<HashMap<String, String>>::from_request_parts(parts, sandboxes).await.ok();
        let id = path.and_then(|path| SandboxId::parse(path.get("id")?));
        id.and_then(|id| sandboxes.get(id)).map(Self).ok_or_else(ApiError::no_sandbox)
    }
}

async fn create(State(sandboxes): State<Sandboxes>, fields: Fields) -> Answer<(StatusCode, Json<Envelope>)> {
    let sandbox = sandboxes.create(create::spec(fields)?).await.map_err(|error| match error {
        // The SDKs repeat a call that gets a 5xx, and this one would fail again.
        Error::UnknownBackend { .. } | Error::Backend(BackendError::Unavailable(_)) => {
            ApiError::field("backend", error)
        }
        error => error.into(),
    })?;
    Ok((StatusCode::CREATED, Json(Envelope::new(&sandbox, &sandbox.record(), sandboxes.site()))))
}

async fn show(State(sandboxes): State<Sandboxes>, Named(sandbox): Named) -> Json<Envelope> {
    let status = sandbox.app_status().await;
    let record = sandbox.record();
    let mut envelope = Envelope::new(&sandbox, &record, sandboxes.site());
    envelope.sandbox.app = status.map(|status| AppView::new(&status, &record));
    Json(envelope)
}

async fn list(State(sandboxes): State<Sandboxes>, query: Parameters) -> Answer<Json<Value>> {
    let counting =
        |name| Ok::<_, ApiError>(parameter(&query, name, "a whole number from 1")?.map(std::num::NonZeroU32::get));
    let page = u64::from(counting("page")?.unwrap_or(1));
    let size = counting("page_size")?.or(counting("limit")?).unwrap_or(DEFAULT_PAGE_SIZE).min(MAX_PAGE_SIZE);
    let class = query
        .get("lifecycle")
        .map(|name| Class::parse(name).ok_or_else(|| ApiError::field("lifecycle", "must be ephemeral or workspace")));
    if query.contains_key("project_id") {
        return Err(ApiError::field("project_id", "this server does not support it"));
    }
    let (found, count) = sandboxes.page(class.transpose()?, (page - 1) * u64::from(size), size).await?;
    let views: Vec<_> =
        found.iter().map(|sandbox| SandboxView::new(sandbox, &sandbox.record(), sandboxes.site())).collect();
    let (next, prev) = ((page * u64::from(size) < count).then_some(page + 1), (page > 1).then_some(page - 1));
    Ok(Json(json!({ "sandboxes": views, "pagination": { "count": count, "next": next, "prev": prev } })))
}

fn action(action: Action) -> MethodRouter<Sandboxes> {
    post(async move |State(sandboxes), Named(sandbox), mut fields: Fields| {
        fields.take_if("depth", "left out: only `sleep` takes one", |_: Value| None::<()>)?;
        act(&sandboxes, &sandbox, action).await
    })
}

async fn act(sandboxes: &Sandboxes, sandbox: &Arc<Sandbox>, action: Action) -> Answer<Json<Envelope>> {
    let record = sandbox.act(action).await?;
    Ok(Json(Envelope::new(sandbox, &record, sandboxes.site())))
}

async fn sleep(
    State(sandboxes): State<Sandboxes>,
    Named(sandbox): Named,
    mut fields: Fields,
) -> Answer<Json<Envelope>> {
    fields.allow_only(&["depth"])?;
    let depth = fields.take_word("depth", "frozen, paged_out or stopped", Depth::parse)?;
    act(&sandboxes, &sandbox, Action::Sleep(depth.unwrap_or(Depth::Frozen))).await
}

async fn destroy(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.act(Action::Destroy).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn extend(
    State(sandboxes): State<Sandboxes>,
    Named(sandbox): Named,
    mut fields: Fields,
) -> Answer<Json<Envelope>> {
    fields.allow_only(&["extra_secs", "duration"])?;
    let seconds = fields.take_in("extra_secs", 1..=86_400)?.map(Duration::from_secs);
    let extra = seconds.or(fields.take_in("duration", 1000..=86_400_000)?.map(Duration::from_millis));
    let record = sandbox.extend(extra.ok_or_else(|| ApiError::required("extra_secs"))?).await?;
    Ok(Json(Envelope::new(&sandbox, &record, sandboxes.site())))
}

fn parameter<T: FromStr>(query: &Parameters, name: &str, expected: &str) -> Answer<Option<T>> {
    let parse =
        |text: &String| text.trim().parse().map_err(|_| ApiError::field(name, format_args!("must be {expected}")));
    query.get(name).map(parse).transpose()
}
