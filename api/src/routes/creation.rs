//! The calls that make a sandbox, or a new version of one.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::backend::BackendError;
use wakegate_lifecycle::{Class, Error, Owner, ProjectId, Record, Retry, Sandbox, Spec, State as Life, Update};
use wakegate_sources::{Source, SourceError};

use super::SANDBOX;
use super::files::TARS;
use crate::Api;
use crate::caller::{Caller, Inside};
use crate::error::{Answer, ApiError};
use crate::input::source::{self, Context, Wanted};
use crate::input::{Field, Fields, Kind, Query, create, next_bytes, optional, rules, values};
use crate::route::{Route, WRITE, patch, post};
use crate::view::Envelope;
use crate::view::vercel::Full;

/// Where programs that were written for Vercel expect the work directory.
const VERCEL_WORK_DIR: &str = "/vercel/sandbox";
/// These are routes under `/v2/sandboxes`.
const RESERVED_NAMES: [&str; 3] = ["sessions", "snapshots", "drives"];
const WAIT: &[Field] = &[optional("wait", Kind::Flag, "As in the body")];
const ROLLBACK: &[Field] = &[optional("currentSnapshotId", Kind::Text, "Rolls the files back to this snapshot")];

pub(super) fn routes() -> Vec<Route> {
    let changes = |route: Route| route.takes(create::CHANGEABLE).takes(values::LABELS).takes(create::TOLERATED);
    let all = |route: Route| changes(route).takes(create::FIXED).takes(rules::SHARED_FIELDS).query(WAIT);
    let v1 = |route: Route| all(route).gives::<Envelope>(201).gives::<Envelope>(202);
    vec![
        v1(post("/v1/sandboxes", WRITE, create_v1, "Create a sandbox. An Idempotency-Key header makes a retry safe")),
        v1(post(format!("{SANDBOX}/fork"), WRITE, fork_v1, "Make an independent copy")),
        changes(patch(SANDBOX, WRITE, update_v1, "Update in place, keeping the link")).gives::<Envelope>(200),
        post(format!("{SANDBOX}/source"), WRITE, seed, "Add a source to the files")
            .takes(source::FIELDS)
            .gives::<Envelope>(200),
        post("/v1/uploads", WRITE, upload, "Send a tar, to be named as a source within 15 minutes")
            .takes_raw(TARS)
            .gives::<Upload>(201),
        all(post("/v3/sandboxes", WRITE, create_v3, "Create a sandbox with a unique name")).gives::<Full>(200),
        all(post("/v2/sandboxes/{name}/fork", WRITE, fork_v2, "Make an independent copy")).gives::<Full>(200),
        changes(patch("/v2/sandboxes/{name}", WRITE, update_v2, "Update in place")).takes(ROLLBACK).gives::<Full>(200),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Upload {
    upload_id: String,
}

/// The parts of a request for a new sandbox, besides its body.
struct Order {
    api: Api,
    caller: Caller,
    query: Query,
    headers: HeaderMap,
}

impl axum::extract::FromRequestParts<Api> for Order {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut axum::http::request::Parts, api: &Api) -> Answer<Self> {
        let caller = Caller::from_request_parts(parts, api).await?;
        Ok(Self { api: api.clone(), caller, query: Query::of(&parts.uri), headers: parts.headers.clone() })
    }
}

async fn create_v1(order: Order, fields: Fields) -> Answer<(StatusCode, Json<Envelope>)> {
    let spec = Spec::new(order.caller.owner.clone(), Class::Ephemeral);
    Ok(order.envelope(order.make(spec, fields, None).await?))
}

async fn fork_v1(Inside(original): Inside, order: Order, fields: Fields) -> Answer<(StatusCode, Json<Envelope>)> {
    let spec = like(&original.record());
    Ok(order.envelope(order.make(spec, fields, Some(&original)).await?))
}

async fn create_v3(order: Order, fields: Fields) -> Answer<Json<Full>> {
    let spec = Spec { has_unique_name: true, ..Spec::new(order.caller.owner.clone(), Class::Workspace) };
    Ok(order.full(order.make(spec, fields, None).await?))
}

async fn fork_v2(Inside(original): Inside, order: Order, fields: Fields) -> Answer<Json<Full>> {
    let namespace = order.query.get("projectId").filter(|text| values::is_line(text)).map(str::to_owned);
    let spec = Spec { has_unique_name: true, namespace, ..like(&original.record()) };
    Ok(order.full(order.make(spec, fields, Some(&original)).await?))
}

fn like(original: &Record) -> Spec {
    Spec { namespace: original.recipe.namespace.clone(), ..Spec::new(original.owner.clone(), original.class) }
}

impl Order {
    /// Also says whether it was waited for.
    async fn make(
        &self,
        mut spec: Spec,
        mut fields: Fields,
        original: Option<&Arc<Sandbox>>,
    ) -> Answer<(Arc<Sandbox>, bool)> {
        let (sandboxes, record) = (&self.api.sandboxes, original.map(|original| Arc::clone(&original.record())));
        spec.retry = self.retry(&fields, record.as_deref())?;
        spec.waits = self.query.flag("wait")?.unwrap_or(true);
        spec.blueprint.work_dir_alias = self.caller.is_vercel.then(|| VERCEL_WORK_DIR.to_owned());
        spec.blueprint.is_operators = self.caller.is_operator();
        create::fill(&mut spec, &mut fields, record.as_deref())?;
        if spec.has_unique_name && spec.name.as_deref().is_some_and(|name| RESERVED_NAMES.contains(&name)) {
            return Err(ApiError::field("name", "must not be sessions, snapshots or drives"));
        }
        let named_project = fields.take("project_id", "a project's number")?.map(ProjectId);
        let context = context(&self.api, &self.caller, named_project.or(spec.owner.project)).await?;
        spec.owner = Owner { project: context.project.as_ref().map(|project| project.id), ..spec.owner };
        if original.is_none() {
            self.choose_files(&mut spec, &mut fields, &context).await?;
        } else if spec.blueprint.image.is_some() {
            return Err(ApiError::field("image", "a fork has its original's; update the fork to change that"));
        }
        fields.refuse_rest("does not go with a fork")?;

        self.caller
            .may_run_on(&self.api, record.as_ref().map_or(sandboxes.backend_for(&spec), |record| &record.backend))?;
        let waits = spec.waits;
        let made = match original {
            Some(original) => sandboxes.fork(original, spec).await,
            None => sandboxes.create(spec).await,
        };
        made.map(|sandbox| (sandbox, waits)).map_err(|error| match error {
            // The SDKs repeat a call that gets a 5xx, and this one would fail again.
            Error::UnknownBackend { .. } | Error::Backend(BackendError::Unavailable(_)) => {
                ApiError::field("backend", error)
            }
            error => error.into(),
        })
    }

    async fn choose_files(&self, spec: &mut Spec, fields: &mut Fields, context: &Context<'_>) -> Answer<()> {
        let from_snapshot: Option<String> = fields.take("from_snapshot", "a snapshot's id")?;
        let with_image = || ApiError::field("from_snapshot", "does not go with image, since a snapshot has its own");
        if let Some(id) = from_snapshot {
            if spec.blueprint.image.is_some() {
                return Err(with_image());
            }
            spec.snapshot = Some(self.caller.snapshot(&self.api, &id).await?);
        }
        match context.take(fields).await? {
            Some(Wanted::Files(source)) => spec.source = Some(source),
            Some(Wanted::Snapshot(_)) if spec.blueprint.image.is_some() => return Err(with_image()),
            Some(Wanted::Snapshot(_)) if spec.snapshot.is_some() => {
                return Err(ApiError::field("source", "names a snapshot, and so does from_snapshot"));
            }
            Some(Wanted::Snapshot(pinned)) => spec.snapshot = Some(*pinned),
            None if spec.snapshot.is_none() => spec.source = context.of_project()?,
            Some(Wanted::Nothing) | None => {}
        }
        Ok(())
    }

    fn retry(&self, fields: &Fields, original: Option<&Record>) -> Answer<Option<Retry>> {
        let Some(key) = self.headers.get("idempotency-key") else { return Ok(None) };
        let key = key.to_str().ok().filter(|key| values::is_line(key));
        let key = key.ok_or_else(|| ApiError::field("Idempotency-Key", "must be 1 to 255 ASCII characters"))?;
        let request = serde_json::json!([original.map(|record| record.id), fields]).to_string().into_bytes();
        Ok(Some(Retry { key: key.to_owned(), request }))
    }

    fn envelope(&self, (sandbox, waited): (Arc<Sandbox>, bool)) -> (StatusCode, Json<Envelope>) {
        let record = sandbox.record();
        let status = if waited && record.state != Life::Creating { StatusCode::CREATED } else { StatusCode::ACCEPTED };
        (status, Json(Envelope::new(&sandbox, &record, self.api.sandboxes.site())))
    }

    fn full(&self, (sandbox, _): (Arc<Sandbox>, bool)) -> Json<Full> {
        Json(Full::new(&sandbox, &sandbox.record(), self.api.sandboxes.site()))
    }
}

async fn context<'a>(api: &'a Api, caller: &'a Caller, project: Option<ProjectId>) -> Answer<Context<'a>> {
    let project = match project {
        Some(id) => Some(caller.project(api, id).await?),
        None => None,
    };
    Ok(Context { api, caller, project })
}

async fn update_v1(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    fields: Fields,
) -> Answer<Json<Envelope>> {
    let record = update(&api, &caller, &sandbox, fields).await?;
    Ok(Json(Envelope::new(&sandbox, &record, api.sandboxes.site())))
}

async fn update_v2(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    fields: Fields,
) -> Answer<Json<Full>> {
    let record = update(&api, &caller, &sandbox, fields).await?;
    Ok(Json(Full::new(&sandbox, &record, api.sandboxes.site())))
}

async fn update(api: &Api, caller: &Caller, sandbox: &Arc<Sandbox>, mut fields: Fields) -> Answer<Arc<Record>> {
    let record = Arc::clone(&sandbox.record());
    if create::class(&mut fields)?.is_some_and(|class| class != record.class) {
        return Err(ApiError::field("persistent", "is fixed at creation; a fork can have another"));
    }
    let mut update = Update { is_operators: caller.is_operator(), ..create::changes(&mut fields)? };
    update.source =
        context(api, caller, record.owner.project).await?.take(&mut fields).await?.map(only_files).transpose()?;
    if let Some(id) = fields.take::<String>("currentSnapshotId", "a snapshot's id")? {
        if update.may_fail() {
            return Err(ApiError::field("currentSnapshotId", "goes only with tags, ports and timeout"));
        }
        sandbox.roll_back(caller.snapshot(api, &id).await?).await?;
    }
    Ok(sandbox.update(update).await?)
}

async fn seed(
    Inside(sandbox): Inside,
    State(api): State<Api>,
    caller: Caller,
    fields: Fields,
) -> Answer<Json<Envelope>> {
    let project = sandbox.record().owner.project;
    sandbox.seed(only_files(context(&api, &caller, project).await?.read(fields, "").await?)?).await?;
    Ok(Json(Envelope::new(&sandbox, &sandbox.record(), api.sandboxes.site())))
}

fn only_files(wanted: Wanted) -> Answer<Source> {
    match wanted {
        Wanted::Files(source) => Ok(source),
        _ => Err(ApiError::field("source", "must be git, tarball or upload here; a snapshot takes a rollback")),
    }
}

async fn upload(State(api): State<Api>, caller: Caller, body: Body) -> Answer<(StatusCode, Json<Upload>)> {
    let failed = |error| Error::from(SourceError::Io(error));
    let (mut receiving, mut body) = (api.sandboxes.fetcher().receive().map_err(failed)?, body.into_data_stream());
    while let Some(bytes) = next_bytes(&mut body).await? {
        receiving.write(&bytes).await.map_err(Error::from)?;
    }
    let file = Arc::new(receiving.finish().await.map_err(failed)?.file);
    let upload_id = api.uploads.add("upl", &caller.owner.account, (caller.owner.clone(), file));
    Ok((StatusCode::CREATED, Json(Upload { upload_id })))
}
