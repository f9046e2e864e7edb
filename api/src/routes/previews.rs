//! The calls that decide who reaches a sandbox's previews.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, put};
use axum::{Json, Router};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use wakegate_auth::LinkId;
use wakegate_lifecycle::{Error, NewLink, Port, PreviewHost, Sandboxes, ShareLink};

use super::{Answer, Named, Parameters, parameter};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::rules::{self, RulesView};

const DEFAULT_LINK_SECONDS: u64 = 3600;
const MAX_LINK_SECONDS: u64 = 90 * 86_400;

pub(super) fn routes() -> Router<Sandboxes> {
    Router::new()
        .route("/v1/sandboxes/{id}/domain", get(domain))
        .route("/v1/sandboxes/{id}/preview-password", put(set_password).delete(clear_password))
        .route("/v1/sandboxes/{id}/preview-access", put(set_access))
        .route("/v1/sandboxes/{id}/preview-link", get(list_links).post(add_link))
        .route("/v1/sandboxes/{id}/preview-link/{link}", delete(revoke_link))
}

/// Asking for a port's link gives it one.
async fn domain(State(sandboxes): State<Sandboxes>, Named(sandbox): Named, query: Parameters) -> Answer<Json<Value>> {
    let port: Port = parameter(&query, "port", "from 1 to 65535")?.ok_or_else(|| ApiError::required("port"))?;
    sandbox.add_port(port).await?;
    Ok(Json(json!({ "url": sandboxes.site().url(PreviewHost { sandbox: sandbox.record().id, port }) })))
}

async fn set_password(Named(sandbox): Named, mut fields: Fields) -> Answer<Json<Value>> {
    fields.allow_only(&["password"])?;
    let record =
        sandbox.set_password(fields.take_password("password")?.ok_or_else(|| ApiError::required("password"))?).await?;
    Ok(Json(json!({ "preview_password_hint": record.gate.password_hint() })))
}

async fn clear_password(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.clear_password().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_access(Named(sandbox): Named, mut fields: Fields) -> Answer<Json<Value>> {
    fields.allow_only(&[&["access", "allowed_cidrs"][..], &rules::SHARED_FIELDS].concat())?;
    let (access, changes) =
        (rules::take_access(&mut fields, "access")?, rules::take_changes(&mut fields, "allowed_cidrs")?);
    let record = sandbox.set_access(access, changes).await?;
    let mut answer = json!(RulesView::new(&record));
    answer["id"] = record.id.to_string().into();
    Ok(Json(answer))
}

/// The URL has Temps' shape. Its secret is in the fragment, which reaches no server, log or link preview.
async fn add_link(
    State(sandboxes): State<Sandboxes>,
    Named(sandbox): Named,
    mut fields: Fields,
) -> Answer<Json<Value>> {
    fields.allow_only(&["port", "path", "ttl_seconds", "single_use"])?;
    let first_port = sandbox.record().ports.first().copied();
    let port =
        fields.take("port", "a number from 1 to 65535")?.or(first_port).ok_or_else(|| ApiError::required("port"))?;
    let is_local = |path: String| wakegate_auth::is_local_path(&path).then_some(path);
    let path =
        fields.take_if("path", "a path on the preview, such as /docs", is_local)?.unwrap_or_else(|| "/".to_owned());
    let seconds = fields
        .take_if("ttl_seconds", "a whole number of seconds from 1", |seconds: u64| (seconds > 0).then_some(seconds))?;
    let lifetime = Duration::from_secs(seconds.unwrap_or(DEFAULT_LINK_SECONDS).min(MAX_LINK_SECONDS));
    let single_use = fields.take("single_use", "true or false")?.unwrap_or(false);

    let (link, token) = sandbox.add_link(NewLink { port, lifetime, single_use }).await?;
    let origin = sandboxes.site().url(PreviewHost { sandbox: sandbox.record().id, port });
    let (next, token) = (String::from_iter(form_urlencoded::byte_serialize(path.as_bytes())), token.to_text());
    let mut answer = describe(&link);
    answer["url"] =
        format!("{origin}/__wakegate/login?grant=1&next={next}#session_grant={}", token.expose_secret()).into();
    answer["token"] = token.expose_secret().into();
    Ok(Json(answer))
}

async fn list_links(Named(sandbox): Named) -> Json<Value> {
    Json(json!({ "links": Vec::from_iter(sandbox.record().gate.links().rev().map(describe)) }))
}

async fn revoke_link(Named(sandbox): Named, Path((_, link)): Path<(String, String)>) -> Answer<StatusCode> {
    sandbox.revoke_link(LinkId::parse(&link).ok_or(Error::NoSuchLink)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Times are in Unix seconds here, as Temps has them.
fn describe(link: &ShareLink) -> Value {
    json!({
        "id": link.id.to_string(),
        "port": link.port,
        "created_at": link.created_at.0 / 1000,
        "expires_at": link.expires_at.0 / 1000,
        "single_use": link.single_use,
        "used_at": link.used_at.map(|at| at.0 / 1000),
    })
}
