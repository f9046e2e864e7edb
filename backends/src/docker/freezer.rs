//! A container's cgroup freezer, written directly. A thaw is then one system call, where the engine's takes a chain of
//! three programs.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use procfs::ProcessCGroup;
use tokio::time::{Instant, sleep};

const V1_ROOT: &str = "/sys/fs/cgroup/freezer";
const V2_ROOT: &str = "/sys/fs/cgroup";
const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);

/// The cgroup's folder.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Freezer {
    V1(PathBuf),
    V2(PathBuf),
}

pub(super) fn is_privileged() -> bool {
    let root = if Path::new(V1_ROOT).exists() { V1_ROOT } else { V2_ROOT };
    access(root, AccessFlags::W_OK).is_ok()
}

impl Freezer {
    /// From the cgroups of a container's first process. `None` unless one is named after the container, which also
    /// proves that the engine's pid means the same process here.
    pub(super) fn locate(cgroups: &[ProcessCGroup], container_id: &str) -> Option<Self> {
        let folder = |root: &str, cgroup: &ProcessCGroup| {
            let is_the_containers =
                |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(container_id));
            let path = Path::new(&cgroup.pathname).ancestors().filter(is_the_containers).last()?;
            Some(Path::new(root).join(path.strip_prefix("/").ok()?))
        };
        match cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "freezer")) {
            Some(cgroup) => folder(V1_ROOT, cgroup).map(Self::V1),
            None => folder(V2_ROOT, cgroups.iter().find(|cgroup| cgroup.hierarchy == 0)?).map(Self::V2),
        }
    }

    pub(super) fn is_writable(&self) -> bool {
        OpenOptions::new().write(true).open(self.control()).is_ok()
    }

    /// Whether a freeze was asked for, even one that is not complete.
    pub(super) fn is_engaged(&self) -> bool {
        fs::read_to_string(self.control()).is_ok_and(|state| !matches!(state.trim(), "THAWED" | "0"))
    }

    /// Writes again while it waits, because v1 can miss a process that was forking.
    pub(super) async fn freeze(&self) -> io::Result<()> {
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        loop {
            self.write("FROZEN", "1")?;
            if self.is_complete()? {
                return Ok(());
            }
            if Instant::now() > deadline {
                self.thaw()?;
                return Err(io::Error::new(io::ErrorKind::TimedOut, "a process in the container cannot be frozen"));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    pub(super) fn thaw(&self) -> io::Result<()> {
        self.write("THAWED", "0")
    }

    fn is_complete(&self) -> io::Result<bool> {
        Ok(match self {
            Self::V1(_) => fs::read_to_string(self.control())?.trim() == "FROZEN",
            Self::V2(folder) => {
                fs::read_to_string(folder.join("cgroup.events"))?.lines().any(|line| line == "frozen 1")
            }
        })
    }

    fn write(&self, v1: &str, v2: &str) -> io::Result<()> {
        fs::write(self.control(), if matches!(self, Self::V1(_)) { v1 } else { v2 })
    }

    fn control(&self) -> PathBuf {
        match self {
            Self::V1(folder) => folder.join("freezer.state"),
            Self::V2(folder) => folder.join("cgroup.freeze"),
        }
    }
}

#[cfg(test)]
mod tests {
    use procfs::{FromRead, ProcessCGroups};

    use super::*;

    fn locate(cgroup_file: &str) -> Option<Freezer> {
        Freezer::locate(&ProcessCGroups::from_read(cgroup_file.as_bytes()).unwrap().0, "c0ffee")
    }

    #[test]
    fn only_the_containers_own_cgroup_is_ever_chosen() {
        let v1 = Freezer::V1("/sys/fs/cgroup/freezer/docker/c0ffee".into());
        let v2 = Freezer::V2("/sys/fs/cgroup/system.slice/docker-c0ffee.scope".into());
        assert_eq!(locate("6:freezer:/docker/c0ffee\n0::/docker/c0ffee\n"), Some(v1));
        assert_eq!(locate("0::/system.slice/docker-c0ffee.scope/init.scope\n"), Some(v2));
        assert_eq!(locate("0::/system.slice/sshd.service\n"), None);
        assert_eq!(locate("6:freezer:/\n0::/docker/c0ffee\n"), None);
    }

    /// The suites that run Docker cover only the version that the host's engine uses.
    #[tokio::test]
    #[ignore = "needs root; tests/real/run runs it"]
    async fn a_v2_cgroup_freezes_and_thaws() {
        let mounts = procfs::mounts().unwrap();
        let root = mounts.iter().find(|mount| mount.fs_vfstype == "cgroup2").expect("a cgroup2 mount");
        let folder = Path::new(&root.fs_file).join(format!("wakegate-test-{}", std::process::id()));
        fs::create_dir(&folder).unwrap();
        let mut child = tokio::process::Command::new("sleep").arg("60").kill_on_drop(true).spawn().unwrap();
        fs::write(folder.join("cgroup.procs"), child.id().unwrap().to_string()).unwrap();
        let freezer = Freezer::V2(folder.clone());

        freezer.freeze().await.unwrap();
        let frozen = (freezer.is_engaged(), freezer.is_complete().unwrap());
        freezer.thaw().unwrap();
        let thawed = freezer.is_engaged();
        child.kill().await.unwrap();
        fs::remove_dir(folder).unwrap();
        assert_eq!((frozen, thawed), ((true, true), false));
    }
}
