//! A container's cgroup freezer, written directly. A thaw is then one system call, where the engine's takes a chain of
//! three programs.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Cgroup;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Freezer(pub(crate) Cgroup);

impl Freezer {
    pub(crate) fn is_writable(&self) -> bool {
        OpenOptions::new().write(true).open(self.control()).is_ok()
    }

    /// Whether a freeze was asked for, even one that is not complete.
    pub(crate) fn is_engaged(&self) -> bool {
        fs::read_to_string(self.control()).is_ok_and(|state| !matches!(state.trim(), "THAWED" | "0"))
    }

    /// Writes again while it waits, because v1 can miss a process that was forking.
    pub(crate) async fn freeze(&self) -> io::Result<()> {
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

    pub(crate) fn thaw(&self) -> io::Result<()> {
        self.write("THAWED", "0")
    }

    fn is_complete(&self) -> io::Result<bool> {
        let state = fs::read_to_string(self.0.file("freezer.state", "cgroup.events"))?;
        Ok(state.lines().any(|line| line == self.0.pick("FROZEN", "frozen 1")))
    }

    fn write(&self, v1: &str, v2: &str) -> io::Result<()> {
        fs::write(self.control(), self.0.pick(v1, v2))
    }

    fn control(&self) -> PathBuf {
        self.0.file("freezer.state", "cgroup.freeze")
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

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
        let freezer = Freezer(Cgroup::V2(folder.clone()));

        freezer.freeze().await.unwrap();
        let frozen = (freezer.is_engaged(), freezer.is_complete().unwrap());
        freezer.thaw().unwrap();
        let thawed = freezer.is_engaged();
        child.kill().await.unwrap();
        fs::remove_dir(folder).unwrap();
        assert_eq!((frozen, thawed), ((true, true), false));
    }
}
