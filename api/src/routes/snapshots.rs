//! Snapshots, in Temps' shapes and in Vercel's, over one store.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::{Action, Pinned, ProjectId, Sandbox, Snapshot, SnapshotStatus};

use super::lists::{self, CURSORS, Cursored, MAX_PAGE_SIZE, Numbered, PAGES};
use super::sessions::end_session;
use super::{SANDBOX, SESSION};
use crate::Api;
use crate::caller::{Caller, Inside, Named, PathParts};
use crate::error::{Answer, ApiError};
use crate::input::{Field, Fields, Kind, Query, optional, required};
use crate::route::{READ, Route, WRITE, delete, get, post};
use crate::view::vercel::Session;
use crate::view::{Envelope, REGION, SandboxView, rfc3339};

const STATUSES: &[&str] = &["creating", "ready", "failed", "deleted"];
const OPTIONS: &[Field] = &[
    optional("label", Kind::Text, "One line"),
    optional("expiration", Kind::Whole, "It is deleted after this many milliseconds. 0 means never"),
];
const FILTERS: &[Field] = &[
    optional("project_id", Kind::Whole, "The project"),
    optional("sandbox_id", Kind::Text, "The sandbox that it was taken of"),
    optional("name", Kind::Text, "That sandbox's name"),
    optional("since", Kind::Whole, "Taken at this Unix millisecond or later"),
    optional("until", Kind::Whole, "Taken before it"),
    optional("status", Kind::Word(STATUSES), "Only these"),
];

pub(super) fn routes() -> Vec<Route> {
    let (at, all) = (|tail: &str| format!("{SANDBOX}/{tail}"), "/v1/sandbox-snapshots");
    let wait = [optional("wait", Kind::Flag, "Answers once it is ready, with 201")];
    let target = [required("snapshot_id", Kind::Text, "Any of the caller's, from the same backend")];
    let no_tree = async || ApiError::field("tree", "snapshots have no parents here; list them");
    let mut routes = vec![
        post(at("snapshots"), WRITE, begin, "Take a snapshot. The sandbox keeps its processes")
            .takes(OPTIONS)
            .query(&wait)
            .gives::<View>(202)
            .gives::<View>(201),
        post(at("rollback"), WRITE, roll_back, "Return the files to a snapshot").takes(&target).gives::<Envelope>(200),
        get(all, READ, list, "List snapshots, newest first").filters(FILTERS).query(PAGES).gives::<List>(200),
        get(format!("{all}/storage-summary"), READ, summary, "Show the use of the quota").gives::<Summary>(200),
        get(format!("{all}/{{snapshot}}"), READ, show, "Show a snapshot").gives::<View>(200),
        delete(format!("{all}/{{snapshot}}"), WRITE, remove, "Delete a snapshot").gives_nothing(204),
        post(at("snapshot"), WRITE, take_and_stop, "Take a snapshot, and stop the sandbox")
            .takes(OPTIONS)
            .gives::<WithSandbox>(200),
        post(format!("{SESSION}/snapshot"), WRITE, take_and_end, "Take a snapshot, and stop the session")
            .takes(OPTIONS)
            .gives::<WithSession>(200),
        get("/v1/sandboxes/snapshots", READ, list_v1, "List snapshots")
            .filters(FILTERS)
            .query(&CURSORS[..1])
            .gives::<VercelList<Numbered>>(200),
        get("/v2/sandboxes/snapshots", READ, list_v2, "List snapshots")
            .filters(FILTERS)
            .query(CURSORS)
            .gives::<VercelList<Cursored>>(200),
        get("/v2/sandboxes/snapshots/tree", READ, no_tree, "Refused"),
    ];
    for path in ["/v1/sandboxes/snapshots/{snapshot}", "/v2/sandboxes/snapshots/{snapshot}"] {
        routes.push(get(path, READ, show_vercel, "Show a snapshot").gives::<One>(200));
        routes.push(delete(path, WRITE, remove_vercel, "Delete a snapshot").gives::<One>(200));
    }
    routes
}

struct NamedSnapshot(Pinned);

impl FromRequestParts<Api> for NamedSnapshot {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let path = PathParts::from_request_parts(parts, api).await?;
        Caller::from_request_parts(parts, api).await?.snapshot(api, path.get("snapshot")).await.map(Self)
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Snapshot")]
struct View {
    id: String,
    /// `creating`, `ready` or `failed`.
    status: &'static str,
    backend: String,
    label: Option<String>,
    content_digest: String,
    size_bytes: u64,
    /// The image that its sandbox was made from.
    image_ref: Option<String>,
    project_id: Option<i32>,
    sandbox_id: String,
    sandbox_name: String,
    created_at: String,
    updated_at: String,
    expires_at: Option<String>,
    failure: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SnapshotList")]
struct List {
    snapshots: Vec<View>,
    total: usize,
    page: usize,
    page_size: usize,
}

#[derive(Serialize, JsonSchema)]
struct Summary {
    total_bytes: u64,
    snapshot_count: usize,
    quota_bytes: u64,
    available_disk_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct VercelSnapshot {
    id: String,
    source_sandbox_id: String,
    source_session_id: String,
    region: &'static str,
    status: &'static str,
    size_bytes: u64,
    created_at: i64,
    updated_at: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OneSnapshot")]
struct One {
    snapshot: VercelSnapshot,
}

#[derive(Serialize, JsonSchema)]
struct WithSandbox {
    snapshot: VercelSnapshot,
    sandbox: SandboxView,
}

#[derive(Serialize, JsonSchema)]
struct WithSession {
    snapshot: VercelSnapshot,
    session: Session,
}

#[derive(Serialize, JsonSchema)]
struct VercelList<P> {
    snapshots: Vec<VercelSnapshot>,
    pagination: P,
}

fn status(snapshot: &Snapshot) -> &'static str {
    match snapshot.status {
        SnapshotStatus::Creating => "creating",
        SnapshotStatus::Ready(_) => "ready",
        SnapshotStatus::Failed(_) => "failed",
    }
}

impl From<Snapshot> for View {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            id: snapshot.id.to_string(),
            status: status(&snapshot),
            content_digest: snapshot.saved().map(|saved| saved.digest.clone()).unwrap_or_default(),
            size_bytes: snapshot.size_bytes(),
            backend: snapshot.backend,
            label: snapshot.label,
            image_ref: snapshot.image,
            project_id: snapshot.owner.project.map(|project| project.0),
            sandbox_id: snapshot.sandbox.to_string(),
            sandbox_name: snapshot.sandbox_name,
            created_at: rfc3339(snapshot.created_at),
            updated_at: rfc3339(snapshot.updated_at),
            expires_at: snapshot.expires_at.map(rfc3339),
            failure: if let SnapshotStatus::Failed(reason) = snapshot.status { Some(reason) } else { None },
        }
    }
}

impl From<Snapshot> for VercelSnapshot {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            id: snapshot.id.to_string(),
            source_sandbox_id: snapshot.sandbox.to_string(),
            source_session_id: snapshot.sandbox.to_string(),
            region: REGION,
            status: if snapshot.saved().is_ok() { "created" } else { "failed" },
            size_bytes: snapshot.size_bytes(),
            created_at: snapshot.created_at.0,
            updated_at: snapshot.updated_at.0,
            expires_at: snapshot.expires_at.map(|at| at.0),
        }
    }
}

async fn take(sandbox: &Arc<Sandbox>, mut fields: Fields, waits: bool) -> Answer<Snapshot> {
    let label = fields.take_line("label")?;
    let millis = fields.take_in("expiration", 0..=3_153_600_000_000)?;
    let (begun, ready) =
        sandbox.snapshot(label, millis.filter(|millis| *millis > 0).map(Duration::from_millis)).await?;
    Ok(if waits { ready.await? } else { begun })
}

async fn begin(Named(sandbox): Named, query: Query, fields: Fields) -> Answer<impl IntoResponse> {
    let waits = query.flag("wait")? == Some(true);
    let view = View::from(take(&sandbox, fields, waits).await?);
    let status = if waits { StatusCode::CREATED } else { StatusCode::ACCEPTED };
    Ok((status, [(LOCATION, format!("/v1/sandbox-snapshots/{}", view.id))], Json(view)))
}

async fn take_and_stop(Named(sandbox): Named, State(api): State<Api>, fields: Fields) -> Answer<Json<WithSandbox>> {
    let snapshot = take(&sandbox, fields, true).await?.into();
    let record = sandbox.act(Action::Stop).await?;
    Ok(Json(WithSandbox { snapshot, sandbox: SandboxView::new(&sandbox, &record, api.sandboxes.site()) }))
}

async fn take_and_end(Named(sandbox): Named, fields: Fields) -> Answer<Json<WithSession>> {
    let snapshot = take(&sandbox, fields, true).await?.into();
    Ok(Json(WithSession { snapshot, session: Session::new(&sandbox, &*end_session(&sandbox).await?) }))
}

async fn roll_back(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    mut fields: Fields,
) -> Answer<Json<Envelope>> {
    let id: String = fields.take("snapshot_id", "a snapshot's id")?.ok_or_else(|| ApiError::required("snapshot_id"))?;
    let record = sandbox.roll_back(caller.snapshot(&api, &id).await?).await?;
    Ok(Json(Envelope::new(&sandbox, &record, api.sandboxes.site())))
}

async fn matching(api: &Api, caller: &Caller, query: &Query) -> Answer<Vec<Snapshot>> {
    let project = query.parse("project_id", "a project's number")?.map(ProjectId);
    let wanted =
        query.word("status", "creating, ready or failed", |word| STATUSES.iter().find(|known| **known == word))?;
    let times = lists::times(query)?;
    let mut all = api.sandboxes.snapshots().list(&caller.owner).await?;
    all.retain(|snapshot| {
        project.is_none_or(|project| snapshot.owner.project == Some(project))
            && wanted.is_none_or(|wanted| status(snapshot) == *wanted)
            && query.get("sandbox_id").is_none_or(|id| snapshot.sandbox.to_string() == id)
            && query.get("name").is_none_or(|name| snapshot.sandbox_name == name)
            && times.as_ref().is_none_or(|times| times.contains(&snapshot.created_at.0))
            // Vercel has no word for one that is being taken.
            && !(caller.is_vercel && matches!(snapshot.status, SnapshotStatus::Creating))
    });
    Ok(all)
}

async fn list(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<List>> {
    let (all, (page, page_size)) = (matching(&api, &caller, &query).await?, query.page(MAX_PAGE_SIZE)?);
    let total = all.len();
    let snapshots = all.into_iter().skip((page - 1) * page_size).take(page_size).map(View::from).collect();
    Ok(Json(List { snapshots, total, page, page_size }))
}

async fn list_v1(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<VercelList<Numbered>>> {
    let (all, size) = (matching(&api, &caller, &query).await?, query.page(MAX_PAGE_SIZE)?.1);
    let next = all.get(size - 1).filter(|_| all.len() > size).map(|last| last.created_at.0);
    let pagination = Numbered { count: all.len(), next, prev: None };
    Ok(Json(VercelList { snapshots: all.into_iter().take(size).map(Into::into).collect(), pagination }))
}

async fn list_v2(State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<VercelList<Cursored>>> {
    let keyed = |snapshot: Snapshot| (format!("{:020}.{}", snapshot.created_at.0, snapshot.id), snapshot.into());
    let all = matching(&api, &caller, &query).await?.into_iter().map(keyed).collect();
    let (snapshots, pagination) =
        lists::page_by_key(all, query.get("cursor"), lists::is_ascending(&query)?, query.page(MAX_PAGE_SIZE)?.1);
    Ok(Json(VercelList { snapshots, pagination }))
}

async fn summary(State(api): State<Api>, caller: Caller) -> Answer<Json<Summary>> {
    let snapshots = api.sandboxes.snapshots();
    // The quota is the account's, also for a project's token.
    let all = snapshots.of_account(&caller.owner.account).await?;
    let disk = nix::sys::statvfs::statvfs(&api.sandboxes.fetcher().scratch);
    Ok(Json(Summary {
        total_bytes: all.iter().map(Snapshot::size_bytes).sum(),
        snapshot_count: all.len(),
        quota_bytes: snapshots.quota_bytes(),
        available_disk_bytes: disk.map_or(0, |disk| disk.blocks_available() * disk.fragment_size()),
    }))
}

async fn show(NamedSnapshot(pinned): NamedSnapshot) -> Json<View> {
    Json(pinned.snapshot.into())
}

async fn show_vercel(NamedSnapshot(pinned): NamedSnapshot) -> Answer<Json<One>> {
    if matches!(pinned.snapshot.status, SnapshotStatus::Creating) {
        pinned.snapshot.saved()?;
    }
    Ok(Json(One { snapshot: pinned.snapshot.into() }))
}

async fn remove(NamedSnapshot(pinned): NamedSnapshot, State(api): State<Api>) -> Answer<StatusCode> {
    api.sandboxes.snapshots().delete(pinned).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn remove_vercel(NamedSnapshot(pinned): NamedSnapshot, State(api): State<Api>) -> Answer<Json<One>> {
    let snapshot = VercelSnapshot { status: "deleted", ..pinned.snapshot.clone().into() };
    api.sandboxes.snapshots().delete(pinned).await?;
    Ok(Json(One { snapshot }))
}
