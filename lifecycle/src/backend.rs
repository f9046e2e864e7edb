//! The seam to the engines that run sandboxes. A driver does only what differs between them.
//!
//! The lifecycle makes one call at a time for each sandbox, and never cancels one unless its comment allows that.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use wakegate_agent::protocol::{Launch, Program};
use wakegate_agent::{Agent, AgentError};
use wakegate_auth::Login;

pub use crate::state::Power;
pub use crate::stream::{Stream, poll_send};
use crate::{Blueprint, Port, SandboxId, SnapshotId};

#[async_trait]
pub trait Backend: Send + Sync {
    /// Whether a sandbox is kept from the host. If not, running anything in one is the operator's privilege.
    fn isolates(&self) -> bool;

    /// Quickly refuses a blueprint that asks for more than the driver can enforce. Returns the work directory.
    async fn check(&self, id: SandboxId, blueprint: &Blueprint) -> Result<String>;

    /// Fetches the image of a blueprint that was checked. Makes nothing that belongs to a sandbox, and may be cancelled.
    async fn prepare(
        &self,
        id: SandboxId,
        blueprint: &Blueprint,
        base: Base<'_>,
        progress: Progress<'_>,
    ) -> Result<Provision>;

    /// Whether both start from the same image.
    fn has_same_root(&self, one: &Provision, other: &Provision) -> bool;

    /// Makes the sandbox's files, with the work directory of a snapshot if one is given. After a failure, `destroy`
    /// removes what was made. After a success, the snapshot is no longer needed.
    async fn create(&self, id: SandboxId, provision: &Provision, from: Option<SnapshotId>) -> Result<()>;

    /// Copies the files of a sandbox that is frozen or stopped, durably, and gives up past `max_bytes`. After a failure,
    /// `remove_snapshot` removes what was made.
    async fn snapshot(&self, id: SandboxId, provision: &Provision, name: SnapshotId, max_bytes: u64) -> Result<Saved>;

    /// Fails if someone has removed a part of it.
    async fn check_snapshot(&self, name: SnapshotId, provision: &Provision) -> Result<()>;

    /// Safe to repeat.
    async fn remove_snapshot(&self, name: SnapshotId) -> Result<()>;

    /// Starts the agent. Makes again what others have removed, but fails if that is the work directory: an empty one in
    /// its place would hide the loss. The caller sends the agent `launch` next, but a driver may do so sooner.
    async fn boot(&self, id: SandboxId, provision: &Provision, launch: &Launch) -> Result<Arc<dyn Instance>>;

    /// The sandbox's current boot, if it has one, whoever started or froze it.
    async fn find(&self, id: SandboxId) -> Result<Option<(Arc<dyn Instance>, Power)>>;

    /// The sandboxes that may have a current boot.
    async fn live(&self) -> Result<Vec<SandboxId>>;

    /// Ends every process, frozen or not, and keeps the files. Safe to repeat.
    async fn stop(&self, id: SandboxId, grace: Duration) -> Result<()>;

    /// Removes all of the sandbox, in whatever state it is. Safe to repeat.
    async fn destroy(&self, id: SandboxId) -> Result<()>;

    /// From now on, reports changes that others make. A needless hint does no harm. Called once, before any `boot`.
    fn watch(&self, hints: mpsc::UnboundedSender<Hint>);
}

/// One boot of one sandbox. Nothing that it does can reach another sandbox or a later boot.
#[async_trait]
pub trait Instance: Send + Sync {
    /// Tells this boot from the sandbox's others.
    fn boot_id(&self) -> &str;

    fn agent(&self) -> &Agent;

    /// Returns once no process runs.
    async fn freeze(&self) -> Result<()>;

    async fn thaw(&self) -> Result<()>;

    /// Refuses, with the reason, if `page_out` could not work now.
    fn check_page_out(&self) -> Result<()> {
        Err(BackendError::no_page_out("this sandbox's backend cannot move memory to swap"))
    }

    /// Releases the memory of a frozen sandbox, and returns how many bytes that freed. May be cancelled.
    async fn page_out(&self) -> Result<u64> {
        self.check_page_out().map(|()| 0)
    }

    /// One quick try at an address as the sandbox sees it. The stream belongs to the calling runtime, and the call
    /// may be cancelled.
    async fn dial(&self, address: SocketAddr) -> Result<Dialled>;
}

pub type Result<T> = std::result::Result<T, BackendError>;

/// Takes the bytes of an image fetched so far, and the bytes known to be needed.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Send + Sync);

/// What a driver settles before the first boot. It is stored, and handed back at every boot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Provision {
    pub work_dir: String,
    pub program: Program,
    pub exposed_ports: Vec<Port>,
    /// The driver's own notes. They stay as JSON text, which takes a tenth of the memory of a tree.
    pub details: Box<serde_json::value::RawValue>,
}

/// Where a sandbox's root comes from.
pub enum Base<'a> {
    /// The blueprint's image.
    Image(Pull),
    /// That of a sandbox or a snapshot, whose command also stays unless the blueprint has one.
    Kept(&'a Provision),
}

/// With what rights an image is asked for.
pub struct Pull {
    pub login: Option<Login>,
    /// The operator may use any image that the host has, and the host's own logins.
    pub is_operator: bool,
    /// Whether a tag is looked up again though the host has it.
    pub refresh: bool,
}

/// A snapshot, as its driver describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    pub provision: Provision,
    pub bytes: u64,
    pub digest: String,
}

/// The host of an image's registry, in lower case.
pub fn registry_of(image: &str) -> String {
    match image.to_ascii_lowercase().split_once('/') {
        Some((host, _)) if host != "index.docker.io" && (host.contains(['.', ':']) || host == "localhost") => {
            host.to_owned()
        }
        _ => "docker.io".to_owned(),
    }
}

/// A reason to look at the facts again.
#[derive(Clone, Copy, Debug)]
pub enum Hint {
    Sandbox(SandboxId),
    Everything,
}

pub enum Dialled {
    Open(Stream),
    NotListening,
    /// Something outside the sandbox holds the address.
    Foreign,
}

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("{field}: {reason}")]
    Refused { field: &'static str, reason: String },
    /// The engine is missing or unreachable. The text has the remedy.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    PullFailed(String),
    #[error("the sandbox's files are larger than the snapshot quota of {} MiB", .0 >> 20)]
    TooLarge(u64),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl BackendError {
    pub fn no_page_out(reason: impl std::fmt::Display) -> Self {
        Self::Refused { field: "depth", reason: format!("paged_out is not available, because {reason}") }
    }
}
