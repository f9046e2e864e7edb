//! A sandbox's life as Vercel's newer SDKs drive it: a stop keeps its files, and a delete removes them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::{Action, Class, Depth, Record, Sandbox, State as Life};

use super::SESSION;
use super::sandboxes::{EXTENSION, POLICY, confirm_open_network, extend_by};
use crate::Api;
use crate::caller::{Caller, Named, Remembered};
use crate::error::{Answer, ApiError};
use crate::input::{Field, Fields, Kind, Query, optional};
use crate::route::{self, READ, Route, WRITE, get, post};
use crate::view::vercel::{Full, NamedSandbox, Session};

const NAMESPACE: &[Field] = &[optional("projectId", Kind::Text, "Where the name is looked up")];

pub(super) fn routes() -> Vec<Route> {
    let (at, named) = (|tail: &str| format!("{SESSION}/{tail}"), "/v2/sandboxes/{name}");
    let resume = [optional("resume", Kind::Flag, "Wakes it, with the write scope")];
    let orphans = [optional("deleteOrphanSnapshots", Kind::Flag, "Deletes its snapshots too")];
    let no_drives = async || ApiError::field("drives", "this server has none");
    vec![
        get(named, READ, show, "Show a sandbox by its name").query(NAMESPACE).query(&resume).gives::<Full>(200),
        route::delete(named, WRITE, delete, "Remove it with its files")
            .query(NAMESPACE)
            .query(&orphans)
            .gives::<Full>(200),
        get(SESSION, READ, session, "Show a sandbox by its id").gives::<WithRoutes>(200),
        post(at("stop"), WRITE, stop, "End its processes, and keep its files until it is resumed")
            .gives::<Stopped>(200),
        post(at("extend-timeout"), WRITE, extend, "Move the idle deadline out").takes(EXTENSION).gives::<Full>(200),
        post(at("network-policy"), WRITE, set_policy, "Confirm allow-all").takes(POLICY).gives::<Full>(200),
        get("/v1/drives", READ, no_drives, "Refused"),
        post("/v1/drives/{drive}", WRITE, no_drives, "Refused"),
        get("/v2/sandboxes/drives", READ, no_drives, "Refused"),
        post("/v2/sandboxes/drives/{drive}", WRITE, no_drives, "Refused"),
    ]
}

#[derive(Serialize, JsonSchema)]
struct WithRoutes {
    session: Session,
    routes: Vec<crate::view::Route>,
}

#[derive(Serialize, JsonSchema)]
struct Stopped {
    session: Session,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<NamedSandbox>,
}

fn full(api: &Api, sandbox: &Sandbox, record: &Record) -> Json<Full> {
    Json(Full::new(sandbox, record, api.sandboxes.site()))
}

async fn show(Named(sandbox): Named, State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<Full>> {
    let resumes = query.flag("resume")? == Some(true);
    let depth = sandbox.record().state.depth().filter(|_| resumes);
    if depth.is_some() {
        caller.require(wakegate_lifecycle::Scope::Write)?;
        sandbox.act(Action::Resume).await?;
    }
    let mut answer = full(&api, &sandbox, &sandbox.record());
    // It has the caller start its servers again, which a thaw has not ended.
    answer.resumed = Some(depth == Some(Depth::Stopped));
    Ok(answer)
}

async fn delete(Named(sandbox): Named, State(api): State<Api>, caller: Caller, query: Query) -> Answer<Json<Full>> {
    let with_snapshots = query.flag("deleteOrphanSnapshots")? == Some(true);
    let (record, snapshots) = (sandbox.act(Action::Destroy).await?, api.sandboxes.snapshots());
    if with_snapshots {
        for snapshot in snapshots.list(&caller.owner).await?.iter().filter(|snapshot| snapshot.sandbox == record.id) {
            snapshots.delete(snapshots.get(&caller.owner, snapshot.id).await?).await?;
        }
    }
    Ok(full(&api, &sandbox, &record))
}

async fn session(found: Remembered, State(api): State<Api>) -> Json<WithRoutes> {
    Json(match found {
        Remembered::Live(sandbox) => {
            let record = sandbox.record();
            WithRoutes {
                session: Session::new(&sandbox, &record),
                routes: crate::view::routes(&record, api.sandboxes.site()),
            }
        }
        Remembered::Gone(receipt) => WithRoutes { session: Session::gone(receipt), routes: Vec::new() },
    })
}

async fn stop(found: Remembered, _: Fields) -> Answer<Json<Stopped>> {
    Ok(Json(match found {
        Remembered::Live(sandbox) => {
            let record = end_session(&sandbox).await?;
            Stopped { session: Session::new(&sandbox, &record), sandbox: Some(NamedSandbox::new(&record)) }
        }
        Remembered::Gone(receipt) => Stopped { session: Session::gone(receipt), sandbox: None },
    }))
}

/// Parks it at `stopped`, whatever its class.
pub(super) async fn end_session(sandbox: &Arc<Sandbox>) -> Answer<Arc<Record>> {
    let record = Arc::clone(&sandbox.record());
    Ok(match (record.state, record.class) {
        (Life::Failed, _) => record,
        (_, Class::Workspace) => sandbox.act(Action::Stop).await?,
        (_, Class::Ephemeral) => sandbox.act(Action::Sleep(Depth::Stopped)).await?,
    })
}

async fn extend(Named(sandbox): Named, State(api): State<Api>, fields: Fields) -> Answer<Json<Full>> {
    Ok(full(&api, &sandbox, &*extend_by(&sandbox, fields).await?))
}

async fn set_policy(Named(sandbox): Named, State(api): State<Api>, fields: Fields) -> Answer<Json<Full>> {
    confirm_open_network(fields).map(|()| full(&api, &sandbox, &sandbox.record()))
}
