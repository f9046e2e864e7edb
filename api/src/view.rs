//! A sandbox as the API shows it: Temps' object, and Wakegate's `state`, `depth`, `wakes` and `app`.

use serde::Serialize;
use wakegate_agent::protocol::{CommandState, Status};
use wakegate_lifecycle::{Depth, PreviewHost, Record, Sandbox, Site, State};

use crate::rules::RulesView;

#[derive(Serialize)]
pub(crate) struct Envelope {
    pub(crate) sandbox: SandboxView,
    routes: Vec<Route>,
}

#[derive(Serialize)]
struct Route {
    url: String,
    subdomain: String,
    port: u16,
}

#[derive(Serialize)]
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
    preview_url_template: String,
    #[serde(flatten)]
    rules: RulesView,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) app: Option<AppView>,
    #[serde(flatten)]
    constants: Constants,
}

/// What the clients require, and a single host has only one answer to.
#[derive(Serialize)]
struct Constants {
    region: &'static str,
    runtime: &'static str,
    node_id: Option<u32>,
    node_name: &'static str,
    allow_docker: bool,
}

#[derive(Serialize)]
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
        let route = |&port| {
            let host = PreviewHost { sandbox: record.id, port };
            Route { url: site.url(host), subdomain: host.to_string(), port: port.get() }
        };
        Self { sandbox: SandboxView::new(sandbox, record, site), routes: record.ports.iter().map(route).collect() }
    }
}

impl SandboxView {
    pub(crate) fn new(sandbox: &Sandbox, record: &Record, site: &Site) -> Self {
        #[expect(clippy::cast_possible_truncation, reason = "at most 16")]
        let vcpus = record.limits.cpus.map_or(0, |cpus| cpus.ceil() as u32);
        Self {
            id: record.id.to_string(),
            name: record.name.clone(),
            status: match record.state {
                State::Creating => "pending",
                State::Running => "running",
                State::Sleeping(_) | State::Parked(_) | State::Destroyed => "stopped",
                State::Failed => "failed",
                State::Destroying => "stopping",
            },
            state: record.state.name(),
            depth: record.state.depth().map(Depth::as_str),
            released_bytes: sandbox.released_bytes(),
            wakes: record.wakes,
            lifecycle: record.class.as_str(),
            backend: record.backend.clone(),
            image: record.image.clone(),
            cwd: record.provision.work_dir.clone(),
            memory: record.limits.memory_mb.unwrap_or(0),
            vcpus,
            timeout: sandbox.deadline().0 - record.created_at.0,
            requested_at: record.created_at.0,
            created_at: record.created_at.0,
            updated_at: record.updated_at.0,
            preview_url_template: site.url_template(record.id),
            rules: RulesView::new(record),
            app: None,
            constants: Constants {
                region: "local",
                runtime: "node24",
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
