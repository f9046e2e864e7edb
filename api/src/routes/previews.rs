//! The calls that decide who reaches a sandbox's previews.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::Serialize;
use wakegate_auth::LinkId;
use wakegate_lifecycle::{Error, NewLink, Port, PreviewHost, Scope, ShareLink};

use super::SANDBOX;
use crate::Api;
use crate::caller::{Caller, Named, PathParts};
use crate::error::{Answer, ApiError};
use crate::input::rules::{self, RulesView};
use crate::input::{Field, Fields, Kind, Query, TEXTS, optional, required};
use crate::route::{READ, Route, WRITE, delete, get, post, put};

const DEFAULT_LINK_SECONDS: u64 = 3600;
const MAX_LINK_SECONDS: u64 = 90 * 86_400;

const ACCESS: &[Field] = &[
    optional("access", rules::ACCESS, "Who gets in"),
    optional("allowed_cidrs", TEXTS, "Addresses or networks. Empty allows all"),
];
const LINK: &[Field] = &[
    optional("port", Kind::Whole, "Default: the first"),
    optional("path", Kind::Text, "Where the visitor lands"),
    optional("ttl_seconds", Kind::Whole, "Default 3600, cut to 90 days"),
    optional("single_use", Kind::Flag, "It works once"),
];

pub(super) fn routes() -> Vec<Route> {
    let at = |tail: &str| format!("{SANDBOX}/{tail}");
    let port = [required("port", Kind::Whole, "With the write scope, one that has no link gets one")];
    let password = [required("password", Kind::Text, "8 to 256 characters")];
    vec![
        get(at("domain"), READ, domain, "Get a port's link").query(&port).gives::<Domain>(200),
        put(at("preview-password"), WRITE, set_password, "Gate the previews").takes(&password).gives::<Hint>(200),
        delete(at("preview-password"), WRITE, clear_password, "Leave them gated, with no password").gives_nothing(204),
        put(at("preview-access"), WRITE, set_access, "Set who gets in")
            .takes(ACCESS)
            .takes(rules::SHARED_FIELDS)
            .gives::<Rules>(200),
        post(at("preview-link"), WRITE, add_link, "Make a share link").takes(LINK).gives::<NewLinkView>(200),
        get(at("preview-link"), READ, list_links, "List share links, newest first").gives::<Links>(200),
        delete(at("preview-link/{link}"), WRITE, revoke_link, "Revoke a share link").gives_nothing(204),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Domain {
    url: String,
}

#[derive(Serialize, JsonSchema)]
struct Hint {
    preview_password_hint: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Rules {
    id: String,
    #[serde(flatten)]
    rules: RulesView,
}

/// Times are in Unix seconds here, as Temps has them.
#[derive(Serialize, JsonSchema)]
struct LinkView {
    id: String,
    port: u16,
    created_at: i64,
    expires_at: i64,
    single_use: bool,
    used_at: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
struct NewLinkView {
    url: String,
    token: String,
    #[serde(flatten)]
    link: LinkView,
}

#[derive(Serialize, JsonSchema)]
struct Links {
    links: Vec<LinkView>,
}

async fn domain(Named(sandbox): Named, State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<Domain>> {
    let port: Port = query.parse("port", "from 1 to 65535")?.ok_or_else(|| ApiError::required("port"))?;
    if !sandbox.record().ports.contains(&port) {
        caller.require(Scope::Write)?;
        sandbox.add_port(port).await?;
    }
    Ok(Json(Domain { url: api.sandboxes.site().url(PreviewHost { sandbox: sandbox.record().id, port }) }))
}

async fn set_password(Named(sandbox): Named, mut fields: Fields) -> Answer<Json<Hint>> {
    let record =
        sandbox.set_password(fields.take_password("password")?.ok_or_else(|| ApiError::required("password"))?).await?;
    Ok(Json(Hint { preview_password_hint: record.gate.password_hint().map(str::to_owned) }))
}

async fn clear_password(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.clear_password().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_access(Named(sandbox): Named, mut fields: Fields) -> Answer<Json<Rules>> {
    let (access, changes) =
        (rules::take_access(&mut fields, "access")?, rules::take_changes(&mut fields, "allowed_cidrs")?);
    let record = sandbox.set_access(access, changes).await?;
    Ok(Json(Rules { id: record.id.to_string(), rules: RulesView::new(&record) }))
}

/// The URL has Temps' shape. Its secret is in the fragment, which reaches no server, log or link preview.
async fn add_link(Named(sandbox): Named, State(api): State<Api>, mut fields: Fields) -> Answer<Json<NewLinkView>> {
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
    let origin = api.sandboxes.site().url(PreviewHost { sandbox: sandbox.record().id, port });
    let (next, token) = (String::from_iter(form_urlencoded::byte_serialize(path.as_bytes())), token.to_text());
    let url = format!("{origin}/__wakegate/login?grant=1&next={next}#session_grant={}", token.expose_secret());
    Ok(Json(NewLinkView { url, token: token.expose_secret().to_owned(), link: describe(&link) }))
}

async fn list_links(Named(sandbox): Named) -> Json<Links> {
    Json(Links { links: sandbox.record().gate.links().rev().map(describe).collect() })
}

async fn revoke_link(Named(sandbox): Named, path: PathParts) -> Answer<StatusCode> {
    sandbox.revoke_link(LinkId::parse(path.get("link")).ok_or(Error::NotFound("link"))?).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(link: &ShareLink) -> LinkView {
    LinkView {
        id: link.id.to_string(),
        port: link.port.get(),
        created_at: link.created_at.0 / 1000,
        expires_at: link.expires_at.0 / 1000,
        single_use: link.single_use,
        used_at: link.used_at.map(|at| at.0 / 1000),
    }
}
