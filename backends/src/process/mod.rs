//! Runs the operator's own commands on the host, with no isolation and nothing to install.
//!
//! A sandbox is an agent and its descendants. The agent freezes them by signal, which needs no privilege.

mod instance;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::timeout;
use wakegate_agent::AgentError;
use wakegate_agent::protocol::{ID_VARIABLE, Launch, Program, SOCKET_NAME};
use wakegate_lifecycle::backend::{
    Backend, BackendError, Base, Hint, Instance, Power, Progress, Provision, Result, Saved,
};
use wakegate_lifecycle::{Blueprint, SandboxId, SnapshotId};

use self::instance::ProcessInstance;
use crate::Folders;
use crate::shelf::{Shelf, damaged};

/// How long the agent may overrun a stop's grace before its processes are killed from outside.
const STOP_MARGIN: Duration = Duration::from_secs(5);
const WORK_DIR: &str = "workspace";

pub struct Process {
    folders: Folders,
    options: Options,
    hints: OnceLock<mpsc::UnboundedSender<Hint>>,
    /// The boots whose end is being waited for.
    watched: Arc<Mutex<HashSet<String>>>,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Run commands here, instead of in a folder of each sandbox's own. It is never removed.
    pub work_dir: Option<PathBuf>,
    /// End the sandboxes when this program ends, however that happens.
    pub tethered: bool,
}

impl Process {
    pub const NAME: &str = "process";

    pub fn new(folders: Folders, options: Options) -> Self {
        Self { folders, options, hints: OnceLock::new(), watched: Arc::default() }
    }

    fn socket(&self, id: SandboxId) -> PathBuf {
        self.folders.channel(id).join(SOCKET_NAME)
    }

    fn saved_files(&self, name: SnapshotId) -> PathBuf {
        self.folders.of_snapshot(name).join(Shelf::file_name(WORK_DIR))
    }

    fn instance(&self, id: SandboxId) -> Result<Arc<dyn Instance>> {
        let socket = std::fs::symlink_metadata(self.socket(id))?;
        let boot_id = format!("{}-{}.{}", socket.ino(), socket.mtime(), socket.mtime_nsec());
        let agent = self.folders.agent(id);
        if let Some(hints) = self.hints.get().cloned()
            && self.watched.lock().insert(boot_id.clone())
        {
            let (agent, watched, boot_id) = (agent.clone(), self.watched.clone(), boot_id.clone());
            tokio::spawn(async move {
                let _ = agent.exited().await;
                watched.lock().remove(&boot_id);
                let _ = hints.send(Hint::Sandbox(id));
            });
        }
        Ok(Arc::new(ProcessInstance::new(agent, boot_id)))
    }

    /// Ends what an agent that was killed or hangs has left. Those processes are no longer anyone's descendants, and a
    /// remembered pid could be a stranger's by now, so they are known by the variable that they inherited.
    async fn kill_strays(&self, id: SandboxId) -> Result<()> {
        let sweep = move || {
            let id = id.to_string();
            for process in procfs::process::all_processes().into_iter().flatten().flatten() {
                let environment = process.environ().unwrap_or_default();
                if environment.get(OsStr::new(ID_VARIABLE)).is_some_and(|value| *value == *id) {
                    let _ = kill(Pid::from_raw(process.pid), Signal::SIGKILL);
                }
            }
        };
        tokio::task::spawn_blocking(sweep).await.map_err(std::io::Error::from)?;
        Ok(std::fs::remove_file(self.socket(id))?)
    }
}

#[async_trait]
impl Backend for Process {
    fn isolates(&self) -> bool {
        false
    }

    async fn check(&self, id: SandboxId, blueprint: &Blueprint) -> Result<String> {
        let limits = blueprint.limits;
        for (field, asked) in [
            ("image", blueprint.image.is_some()),
            ("cpu_limit", limits.cpus.is_some()),
            ("memory_limit_mb", limits.memory_mb.is_some()),
            ("pids_limit", limits.pids.is_some()),
        ] {
            if asked {
                let reason = "the process backend runs commands on the host, with no image and no limits".to_owned();
                return Err(BackendError::Refused { field, reason });
            }
        }
        let work_dir = self.options.work_dir.clone().unwrap_or_else(|| self.folders.of(id).join(WORK_DIR));
        let work_dir = work_dir.into_os_string().into_string();
        work_dir.map_err(|path| BackendError::Failed(format!("the path {path:?} is not UTF-8")))
    }

    async fn prepare(
        &self,
        id: SandboxId,
        blueprint: &Blueprint,
        base: Base<'_>,
        _: Progress<'_>,
    ) -> Result<Provision> {
        let work_dir = self.check(id, blueprint).await?;
        let kept = if let Base::Kept(kept) = base { Some(&kept.program.argv) } else { None };
        let argv = blueprint.command.as_ref().or(kept).cloned().unwrap_or_default();
        let program = Program { argv, directory: work_dir.clone(), ..Program::default() };
        Ok(Provision { work_dir, program, ..Provision::default() })
    }

    fn has_same_root(&self, _: &Provision, _: &Provision) -> bool {
        true
    }

    async fn create(&self, _: SandboxId, provision: &Provision, from: Option<SnapshotId>) -> Result<()> {
        std::fs::create_dir_all(&provision.work_dir)?;
        let Some(snapshot) = from else { return Ok(()) };
        let (saved, work_dir) =
            (std::fs::File::open(self.saved_files(snapshot)).map_err(|_| damaged())?, provision.work_dir.clone());
        let unpack = move || tar::Archive::new(std::io::BufReader::new(saved)).unpack(work_dir);
        Ok(tokio::task::spawn_blocking(unpack).await.map_err(std::io::Error::from)??)
    }

    async fn snapshot(&self, _: SandboxId, provision: &Provision, name: SnapshotId, max_bytes: u64) -> Result<Saved> {
        let (mut shelf, provision) = (Shelf::create(self.folders.of_snapshot(name), max_bytes)?, provision.clone());
        let save = move || {
            shelf.put(WORK_DIR, |to| {
                Ok(wakegate_agent::archive::pack(provision.work_dir.as_ref(), Path::new("."), to)?)
            })?;
            shelf.finish(provision)
        };
        tokio::task::spawn_blocking(save).await.map_err(std::io::Error::from)?
    }

    async fn check_snapshot(&self, name: SnapshotId, _: &Provision) -> Result<()> {
        if self.saved_files(name).exists() { Ok(()) } else { Err(damaged()) }
    }

    async fn remove_snapshot(&self, name: SnapshotId) -> Result<()> {
        Ok(self.folders.remove_snapshot(name).await?)
    }

    /// If the work directory is gone, the agent says so when it is told to start the command.
    async fn boot(&self, id: SandboxId, provision: &Provision, _: &Launch) -> Result<Arc<dyn Instance>> {
        self.stop(id, Duration::ZERO).await?;
        self.folders.make_channel(id)?;

        let mut command = Command::new(self.folders.agent_program());
        // Every user of the host can read arguments, and the path holds the id.
        command.arg(".").current_dir(self.folders.channel(id));
        // The server's own settings are no business of the app's.
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"WAKEGATE_")));
        command.env(ID_VARIABLE, id.to_string()).env("PWD", &provision.work_dir);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if self.options.tethered {
            command.arg("--tethered").stdin(Stdio::piped());
        }
        let mut child = command.spawn().map_err(|error| {
            BackendError::Failed(format!("cannot run {}: {error}", self.folders.agent_program().display()))
        })?;
        let tether = child.stdin.take();

        let agent = self.folders.agent(id);
        tokio::select! {
            () = agent.listening() => {}
            status = child.wait() => return Err(BackendError::Failed(format!("the agent ended at once: {}", status?))),
        }
        tokio::spawn(async move {
            let _tether = tether;
            child.wait().await
        });
        self.instance(id)
    }

    async fn find(&self, id: SandboxId) -> Result<Option<(Arc<dyn Instance>, Power)>> {
        match self.folders.agent(id).status().await {
            Ok(status) => Ok(Some((self.instance(id)?, if status.frozen { Power::Frozen } else { Power::On }))),
            Err(AgentError::Gone) => self.stop(id, Duration::ZERO).await.map(|()| None),
            Err(error) => Err(error.into()),
        }
    }

    async fn live(&self) -> Result<Vec<SandboxId>> {
        Ok(self.folders.ids()?.into_iter().filter(|id| self.socket(*id).exists()).collect())
    }

    /// The socket file is removed last, so while it exists there may be processes.
    async fn stop(&self, id: SandboxId, grace: Duration) -> Result<()> {
        if self.socket(id).exists() {
            let _ = timeout(grace + STOP_MARGIN, self.folders.agent(id).stop(grace)).await;
            self.kill_strays(id).await?;
        }
        Ok(())
    }

    async fn destroy(&self, id: SandboxId) -> Result<()> {
        self.stop(id, Duration::ZERO).await?;
        Ok(self.folders.remove(id).await?)
    }

    fn watch(&self, hints: mpsc::UnboundedSender<Hint>) {
        self.hints.get_or_init(|| hints);
    }
}
