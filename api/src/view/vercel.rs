//! A sandbox as Vercel's newer SDKs know it: a name, and a session. The sandbox's id serves as the session's, through
//! every boot. They take no null for an optional key.

use schemars::JsonSchema;
use serde::Serialize;
use wakegate_lifecycle::{Class, Labels, Receipt, Record, Sandbox, Site};

use super::{REGION, Route, routes, status, whole_cpus};

#[derive(Serialize, JsonSchema)]
pub(crate) struct Full {
    pub(crate) sandbox: NamedSandbox,
    pub(crate) session: Session,
    routes: Vec<Route>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) resumed: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NamedSandbox {
    name: String,
    persistent: bool,
    status: &'static str,
    current_session_id: String,
    created_at: i64,
    updated_at: i64,
    region: &'static str,
    vcpus: u32,
    memory: u32,
    /// The idle timeout, in milliseconds.
    timeout: u128,
    cwd: String,
    tags: Labels,
    network_policy: Policy,
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Session {
    id: String,
    status: &'static str,
    source_sandbox_name: String,
    memory: u32,
    vcpus: u32,
    region: &'static str,
    runtime: &'static str,
    /// Added to `createdAt`, it gives the idle deadline.
    timeout: i64,
    cwd: String,
    requested_at: i64,
    created_at: i64,
    updated_at: i64,
    network_policy: Policy,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_snapshot_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    project_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "mode", rename_all = "kebab-case")]
pub(crate) enum Policy {
    AllowAll,
}

impl Full {
    pub(crate) fn new(sandbox: &Sandbox, record: &Record, site: &Site) -> Self {
        let session = Session::new(sandbox, record);
        Self { sandbox: NamedSandbox::new(record), session, routes: routes(record, site), resumed: None }
    }
}

impl NamedSandbox {
    pub(crate) fn new(record: &Record) -> Self {
        Self {
            name: record.name.clone(),
            persistent: record.class == Class::Workspace,
            status: status(record.state),
            current_session_id: record.id.to_string(),
            created_at: record.created_at.0,
            updated_at: record.updated_at.0,
            region: REGION,
            vcpus: whole_cpus(record),
            memory: record.limits.memory_mb.unwrap_or(0),
            timeout: record.idle_timeout.as_millis(),
            cwd: record.provision.work_dir.clone(),
            tags: record.labels.clone(),
            network_policy: Policy::AllowAll,
            image: record.image.clone(),
        }
    }
}

impl Session {
    pub(crate) fn new(sandbox: &Sandbox, record: &Record) -> Self {
        Self {
            id: record.id.to_string(),
            status: status(record.state),
            source_sandbox_name: record.name.clone(),
            memory: record.limits.memory_mb.unwrap_or(0),
            vcpus: whole_cpus(record),
            region: REGION,
            runtime: super::RUNTIME,
            timeout: sandbox.deadline().0 - record.created_at.0,
            cwd: record.provision.work_dir.clone(),
            requested_at: record.created_at.0,
            created_at: record.created_at.0,
            updated_at: record.updated_at.0,
            network_policy: Policy::AllowAll,
            source_snapshot_id: record.recipe.from_snapshot.map(String::from),
            project_id: record.recipe.namespace.clone(),
        }
    }

    /// It also serves as the older SDK's `sandbox`.
    pub(crate) fn gone(receipt: Receipt) -> Self {
        Self {
            id: receipt.sandbox.to_string(),
            status: "stopped",
            source_sandbox_name: receipt.name,
            memory: 0,
            vcpus: 0,
            region: REGION,
            runtime: super::RUNTIME,
            timeout: receipt.requested_at.0 - receipt.created_at.0,
            cwd: receipt.work_dir,
            requested_at: receipt.created_at.0,
            created_at: receipt.created_at.0,
            updated_at: receipt.requested_at.0,
            network_policy: Policy::AllowAll,
            source_snapshot_id: None,
            project_id: None,
        }
    }
}
