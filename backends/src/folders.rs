//! What the drivers keep on the host's disk: the agent program, and a folder for each sandbox and snapshot.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use wakegate_agent::Agent;
use wakegate_lifecycle::{SandboxId, SnapshotId};

const AGENT_PROGRAM: &[u8] = include_bytes!(env!("WAKEGATE_AGENT_PROGRAM"));

#[derive(Clone, Debug)]
pub struct Folders {
    root: PathBuf,
}

impl Folders {
    /// Makes `root`, closed to other users, and puts this version's agent there.
    pub fn install(root: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(root)?;
        let folders = Self { root: root.canonicalize()? };
        if fs::read(folders.agent_program()).is_ok_and(|installed| installed == AGENT_PROGRAM) {
            return Ok(folders);
        }
        // Renamed into place, so that running sandboxes keep the agent that they have.
        let mut program = tempfile::NamedTempFile::new_in(root)?;
        program.write_all(AGENT_PROGRAM)?;
        program.as_file().set_permissions(Permissions::from_mode(0o755))?;
        program.persist(folders.agent_program())?;
        Ok(folders)
    }

    pub(crate) fn agent_program(&self) -> PathBuf {
        self.root.join("wakegate-agent")
    }

    pub(crate) fn of(&self, id: SandboxId) -> PathBuf {
        self.root.join(id.to_string())
    }

    pub(crate) fn of_snapshot(&self, name: SnapshotId) -> PathBuf {
        self.root.join(name.to_string())
    }

    /// Where the agent puts its socket.
    pub(crate) fn channel(&self, id: SandboxId) -> PathBuf {
        self.of(id).join("channel")
    }

    pub(crate) fn agent(&self, id: SandboxId) -> Agent {
        Agent::in_folder(&self.channel(id))
    }

    /// Open to all and sticky, because a container's root may be any user of the host. `root` keeps the rest out.
    pub(crate) fn make_channel(&self, id: SandboxId) -> io::Result<()> {
        fs::create_dir_all(self.channel(id))?;
        fs::set_permissions(self.channel(id), Permissions::from_mode(0o1777))
    }

    /// The sandboxes that have a folder.
    pub(crate) fn ids(&self) -> io::Result<Vec<SandboxId>> {
        let names = fs::read_dir(&self.root)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| SandboxId::parse(name.to_str()?)).collect())
    }

    /// Call it only once the sandbox's processes are gone.
    pub(crate) async fn remove(&self, id: SandboxId) -> io::Result<()> {
        Self::remove_tree(self.of(id)).await
    }

    pub(crate) async fn remove_snapshot(&self, name: SnapshotId) -> io::Result<()> {
        Self::remove_tree(self.of_snapshot(name)).await
    }

    async fn remove_tree(folder: PathBuf) -> io::Result<()> {
        let remove = move || match fs::remove_dir_all(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            // Some tools, Go's among them, make their folders read-only.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                unlock(&folder);
                fs::remove_dir_all(&folder)
            }
            outcome => outcome,
        };
        tokio::task::spawn_blocking(remove).await?
    }
}

fn unlock(top: &Path) {
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
    }
}
