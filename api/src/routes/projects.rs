//! Projects, and logins to image registries.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::backend::registry_of;
use wakegate_lifecycle::{Error, Owner, Project, ProjectId, Repository};
use wakegate_sources::SourceUrl;

use crate::Api;
use crate::caller::{Caller, PathParts};
use crate::error::{Answer, ApiError};
use crate::input::source::take_revision;
use crate::input::{Field, Fields, Kind, Query, optional, required};
use crate::route::{MANAGE, READ, Route, delete, get, patch, post, put};
use crate::view::rfc3339;

const PROJECT: &[Field] = &[
    optional("name", Kind::Text, "Unique in the account. A create needs it"),
    optional(
        "repo_url",
        Kind::Text,
        "Its git repository. Another one drops the credential, and an empty one removes it",
    ),
    optional("revision", Kind::Text, "Default: the repository's default branch"),
    optional("username", Kind::Text, "With password"),
    optional("password", Kind::Text, "Stored encrypted, and never returned"),
];
const LOGIN: &[Field] = &[
    required("username", Kind::Text, "At the registry"),
    required("password", Kind::Text, "Stored encrypted, and never returned"),
];
const FOR_PROJECT: &[Field] = &[optional("project_id", Kind::Whole, "Default: the whole account")];

pub(super) fn routes() -> Vec<Route> {
    let (one, registry) = ("/v1/projects/{project}", "/v1/registries/{host}");
    vec![
        post("/v1/projects", MANAGE, create, "Create a project").takes(PROJECT).gives::<ProjectView>(201),
        get("/v1/projects", READ, list, "List projects").gives::<Projects>(200),
        get(one, READ, show, "Show a project").gives::<ProjectView>(200),
        patch(one, MANAGE, update, "Change a project").takes(PROJECT).gives::<ProjectView>(200),
        delete(one, MANAGE, remove, "Delete a project that has no sandboxes, with its tokens").gives_nothing(204),
        get("/v1/registries", MANAGE, registries, "List the registries that there is a login for")
            .gives::<Registries>(200),
        put(registry, MANAGE, log_in, "Store a login to an image registry")
            .query(FOR_PROJECT)
            .takes(LOGIN)
            .gives::<Registry>(200),
        delete(registry, MANAGE, log_out, "Remove it").query(FOR_PROJECT).gives_nothing(204),
    ]
}

#[derive(Serialize, JsonSchema)]
struct ProjectView {
    id: i32,
    name: String,
    repo_url: Option<String>,
    revision: Option<String>,
    has_credential: bool,
    created_at: String,
}

#[derive(Serialize, JsonSchema)]
struct Projects {
    projects: Vec<ProjectView>,
}

#[derive(Serialize, JsonSchema)]
struct Registry {
    host: String,
    project_id: Option<i32>,
}

#[derive(Serialize, JsonSchema)]
struct Registries {
    registries: Vec<Registry>,
}

impl From<Project> for ProjectView {
    fn from(Project { id, name, repository, created_at, .. }: Project) -> Self {
        Self {
            id: id.0,
            name,
            repo_url: repository.as_ref().map(|repository| repository.url.to_string()),
            has_credential: repository.as_ref().is_some_and(|repository| repository.login.is_some()),
            revision: repository.and_then(|repository| repository.revision),
            created_at: rfc3339(created_at),
        }
    }
}

impl From<(Owner, String)> for Registry {
    fn from((owner, host): (Owner, String)) -> Self {
        Self { host, project_id: owner.project.map(|project| project.0) }
    }
}

async fn named(api: &Api, caller: &Caller, path: &PathParts) -> Answer<Project> {
    caller.project(api, ProjectId(path.get("project").parse().map_err(|_| Error::NotFound("project"))?)).await
}

async fn save(api: &Api, mut project: Project, mut fields: Fields) -> Answer<Json<ProjectView>> {
    project.name = fields.take_line("name")?.map_or(project.name, |name| name.trim().to_owned());
    match fields.take::<String>("repo_url", "a string")?.as_deref() {
        Some("") => project.repository = None,
        Some(url) => {
            let url = SourceUrl::parse(url).map_err(|reason| ApiError::field("repo_url", reason))?;
            // Else whoever may change the URL could have the credential sent to a host of their own.
            let same = project.repository.filter(|old| old.url.is_same_repository(&url));
            let (revision, login) = same.map(|old| (old.revision, old.login)).unwrap_or_default();
            project.repository = Some(Repository { url, revision, login });
        }
        None => {}
    }
    if let Some(repository) = &mut project.repository {
        repository.revision = take_revision(&mut fields, "revision")?.or(repository.revision.take());
        repository.login = fields.take_login("")?.or(repository.login.take());
    }
    fields.refuse_rest("needs a repo_url")?;
    if project.name.is_empty() {
        return Err(ApiError::required("name"));
    }
    api.sandboxes.accounts().save_project(&project).await?;
    Ok(Json(project.into()))
}

async fn create(State(api): State<Api>, caller: Caller, fields: Fields) -> Answer<(StatusCode, Json<ProjectView>)> {
    Ok((StatusCode::CREATED, save(&api, Project::new(caller.owner.account, String::new()), fields).await?))
}

async fn update(
    State(api): State<Api>,
    caller: Caller,
    path: PathParts,
    fields: Answer<Fields>,
) -> Answer<Json<ProjectView>> {
    save(&api, named(&api, &caller, &path).await?, fields?).await
}

async fn list(State(api): State<Api>, caller: Caller) -> Answer<Json<Projects>> {
    let all = api.sandboxes.accounts().projects(&caller.owner.account).await?.into_iter();
    Ok(Json(Projects {
        projects: all.filter(|project| caller.owner.covers(&project.as_owner())).map(Into::into).collect(),
    }))
}

async fn show(State(api): State<Api>, caller: Caller, path: PathParts) -> Answer<Json<ProjectView>> {
    Ok(Json(named(&api, &caller, &path).await?.into()))
}

async fn remove(State(api): State<Api>, caller: Caller, path: PathParts) -> Answer<StatusCode> {
    api.sandboxes.accounts().delete_project(&named(&api, &caller, &path).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn registry(api: &Api, caller: &Caller, path: &PathParts, query: &Query) -> Answer<(Owner, String)> {
    let owner = match query.parse("project_id", "a project's number")? {
        Some(id) => caller.project(api, ProjectId(id)).await?.as_owner(),
        None => caller.owner.clone(),
    };
    let typed = path.get("host").trim().to_ascii_lowercase();
    let host = registry_of(&format!("{typed}/image"));
    let is_plain =
        typed.len() <= 255 && typed.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte));
    if !is_plain || !typed.ends_with(&host) {
        return Err(ApiError::field("host", "must be a registry's host, such as ghcr.io or docker.io"));
    }
    Ok((owner, host))
}

async fn registries(State(api): State<Api>, caller: Caller) -> Answer<Json<Registries>> {
    let all = api.sandboxes.accounts().registries(&caller.owner.account).await?;
    Ok(Json(Registries { registries: all.into_iter().map(Registry::from).collect() }))
}

async fn log_in(
    State(api): State<Api>,
    caller: Caller,
    path: PathParts,
    query: Query,
    mut fields: Fields,
) -> Answer<Json<Registry>> {
    let (owner, host) = registry(&api, &caller, &path, &query).await?;
    let login = fields.take_login("")?.ok_or_else(|| ApiError::required("username"))?;
    api.sandboxes.accounts().set_registry_login(&owner, &host, &login).await?;
    Ok(Json((owner, host).into()))
}

async fn log_out(State(api): State<Api>, caller: Caller, path: PathParts, query: Query) -> Answer<StatusCode> {
    let (owner, host) = registry(&api, &caller, &path, &query).await?;
    api.sandboxes.accounts().remove_registry_login(&owner, &host).await?;
    Ok(StatusCode::NO_CONTENT)
}
