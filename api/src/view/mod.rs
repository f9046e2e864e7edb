//! What answers hold. Here is a sandbox as `/v1` shows it: Temps' object, and Wakegate's additions.

pub(crate) mod output;
pub(crate) mod vercel;

use schemars::JsonSchema;
use serde::Serialize;
use wakegate_agent::protocol::{CommandState, Status};
use wakegate_lifecycle::{Checkpoint, Depth, Labels, Phase, PreviewHost, Record, Sandbox, Site, State, Timestamp};

use self::vercel::Policy;
use crate::input::rules::RulesView;

pub(crate) const REGION: &str = "local";
const RUNTIME: &str = "node24";

#[derive(Serialize, JsonSchema)]
pub(crate) struct Envelope {
    pub(crate) sandbox: SandboxView,
    routes: Vec<Route>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Route {
    url: String,
    subdomain: String,
    port: u16,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct SandboxView {
    id: String,
    name: String,
    /// One of the few words that the SDKs can parse.
    status: &'static str,
    state: &'static str,
    depth: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    released_bytes: Option<u64>,
    wakes: u32,
    lifecycle: &'static str,
    backend: String,
    image: Option<String>,
    cwd: String,
    /// The limits, in whole numbers for the Python SDK. Zero means none.
    memory: u32,
    vcpus: u32,
    /// Clients add it to `createdAt` to get the idle deadline, so it grows with activity.
    timeout: i64,
    #[serde(rename = "requestedAt")]
    requested_at: i64,
    #[serde(rename = "createdAt")]
    created_at: i64,
    #[serde(rename = "updatedAt")]
    updated_at: i64,
    labels: Labels,
    #[serde(rename = "labelsRevision")]
    labels_revision: u32,
    #[serde(flatten)]
    story: Story,
    /// The long step that its creation or an update is at.
    #[serde(skip_serializing_if = "Option::is_none")]
    progress: Option<Progress>,
    preview_url_template: String,
    #[serde(flatten)]
    rules: RulesView,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) app: Option<AppView>,
    #[serde(flatten)]
    constants: Constants,
}

/// How it came to be. Each is left out where it does not apply.
#[derive(Serialize, JsonSchema)]
struct Story {
    #[serde(skip_serializing_if = "Option::is_none")]
    project_id: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_repo_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_revision: Option<String>,
    #[serde(rename = "sourceSnapshotId", skip_serializing_if = "Option::is_none")]
    source_snapshot_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    forked_from: Option<String>,
    /// `pending`, `ready` or `failed`.
    #[serde(rename = "initialCheckpointStatus", skip_serializing_if = "Option::is_none")]
    checkpoint_status: Option<&'static str>,
    #[serde(rename = "initialCheckpointId", skip_serializing_if = "Option::is_none")]
    checkpoint_id: Option<String>,
    /// Why its creation failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Progress {
    /// `pulling`, `fetching`, `copying`, `seeding`, `setup` or `starting`.
    step: &'static str,
    /// Bytes of a pull.
    done: u64,
    total: u64,
}

/// What the clients require, and a single host has only one answer to.
#[derive(Serialize, JsonSchema)]
struct Constants {
    region: &'static str,
    runtime: &'static str,
    node_id: Option<u32>,
    node_name: &'static str,
    allow_docker: bool,
    #[serde(rename = "networkPolicy")]
    network_policy: Policy,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct AppView {
    status: String,
    exit_code: Option<i32>,
    open_ports: Vec<u16>,
    /// Only while something is wrong: output can hold secrets, and this object is passed around.
    #[serde(skip_serializing_if = "Option::is_none")]
    log_tail: Option<String>,
}

impl Envelope {
    pub(crate) fn new(sandbox: &Sandbox, record: &Record, site: &Site) -> Self {
        Self { sandbox: SandboxView::new(sandbox, record, site), routes: routes(record, site) }
    }
}

pub(crate) fn routes(record: &Record, site: &Site) -> Vec<Route> {
    let route = |&port| {
        let host = PreviewHost { sandbox: record.id, port };
        Route { url: site.url(host), subdomain: host.to_string(), port: port.get() }
    };
    record.ports.iter().map(route).collect()
}

pub(crate) fn rfc3339(time: Timestamp) -> String {
    jiff::Timestamp::from_millisecond(time.0).unwrap_or_default().to_string()
}

fn status(state: State) -> &'static str {
    match state {
        State::Creating => "pending",
        State::Running => "running",
        State::Sleeping(_) | State::Parked(_) | State::Destroyed => "stopped",
        State::Failed => "failed",
        State::Destroying => "stopping",
    }
}

#[expect(clippy::cast_possible_truncation, reason = "at most 16")]
fn whole_cpus(record: &Record) -> u32 {
    record.limits.cpus.map_or(0, |cpus| cpus.ceil() as u32)
}

impl Story {
    fn new(record: &Record) -> Self {
        let recipe = &record.recipe;
        let checkpoint = recipe.checkpoint.map(|checkpoint| match checkpoint {
            Checkpoint::Pending => ("pending", None),
            Checkpoint::Ready(id) => ("ready", Some(id.to_string())),
            Checkpoint::Failed => ("failed", None),
        });
        let (checkpoint_status, checkpoint_id) = checkpoint.unzip();
        Self {
            project_id: record.owner.project.map(|project| project.0),
            source_repo_url: recipe.repository.clone(),
            source_revision: recipe.revision.clone(),
            source_snapshot_id: recipe.from_snapshot.map(String::from),
            forked_from: recipe.forked_from.map(String::from),
            checkpoint_status,
            checkpoint_id: checkpoint_id.flatten(),
            failure: recipe.failure.clone(),
        }
    }
}

impl From<Phase> for Progress {
    fn from(phase: Phase) -> Self {
        let (step, done, total) = match phase {
            Phase::Pulling { done, total } => ("pulling", done, total),
            Phase::Fetching => ("fetching", 0, 0),
            Phase::Copying => ("copying", 0, 0),
            Phase::Seeding => ("seeding", 0, 0),
            Phase::Setup => ("setup", 0, 0),
            Phase::Starting => ("starting", 0, 0),
        };
        Self { step, done, total }
    }
}

impl SandboxView {
    pub(crate) fn new(sandbox: &Sandbox, record: &Record, site: &Site) -> Self {
        Self {
            id: record.id.to_string(),
            name: record.name.clone(),
            status: status(record.state),
            state: record.state.name(),
            depth: record.state.depth().map(Depth::as_str),
            released_bytes: sandbox.released_bytes(),
            wakes: record.wakes,
            lifecycle: record.class.as_str(),
            backend: record.backend.clone(),
            image: record.image.clone(),
            cwd: record.provision.work_dir.clone(),
            memory: record.limits.memory_mb.unwrap_or(0),
            vcpus: whole_cpus(record),
            timeout: sandbox.deadline().0 - record.created_at.0,
            requested_at: record.created_at.0,
            created_at: record.created_at.0,
            updated_at: record.updated_at.0,
            labels: record.labels.clone(),
            labels_revision: record.labels_revision,
            story: Story::new(record),
            progress: sandbox.phase().map(Progress::from),
            preview_url_template: site.url_template(record.id),
            rules: RulesView::new(record),
            app: None,
            constants: Constants {
                region: REGION,
                runtime: RUNTIME,
                network_policy: Policy::AllowAll,
                node_id: None,
                node_name: "control-plane",
                allow_docker: false,
            },
        }
    }
}

impl AppView {
    pub(crate) fn new(status: &Status, record: &Record) -> Self {
        let open_ports = status.open_ports();
        let exit_code = match status.command {
            CommandState::Restarting { exit_code, .. } | CommandState::Exited { exit_code } => Some(exit_code),
            CommandState::Absent | CommandState::Running => None,
        };
        let troubled = exit_code.is_some()
            || (status.processes > 0 && record.ports.iter().any(|port| !open_ports.contains(&port.get())));
        Self {
            status: status.command.to_string(),
            exit_code,
            open_ports,
            log_tail: troubled.then(|| status.log_tail.clone()),
        }
    }
}
