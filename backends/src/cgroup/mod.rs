//! A sandbox's cgroups, v1 or v2, written directly.

mod freezer;
mod pager;
mod pages;

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use procfs::ProcessCGroup;

pub(crate) use self::freezer::Freezer;
pub(crate) use self::pager::Pager;

const ROOT: &str = "/sys/fs/cgroup";

/// Its folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cgroup {
    V1(PathBuf),
    V2(PathBuf),
}

pub(crate) fn is_privileged() -> bool {
    let v1 = Path::new(ROOT).join("freezer");
    access(if v1.exists() { v1.as_path() } else { Path::new(ROOT) }, AccessFlags::W_OK).is_ok()
}

impl Cgroup {
    /// From the cgroups of a container's first process. `None` unless one is named after the container, which also
    /// proves that the engine's pid means the same process here.
    pub(crate) fn locate(cgroups: &[ProcessCGroup], controller: &str, container_id: &str) -> Option<Self> {
        let folder = |root: &Path, cgroup: &ProcessCGroup| {
            let is_the_containers =
                |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(container_id));
            let path = Path::new(&cgroup.pathname).ancestors().filter(is_the_containers).last()?;
            Some(root.join(path.strip_prefix("/").ok()?))
        };
        match cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == controller)) {
            Some(cgroup) => folder(&Path::new(ROOT).join(controller), cgroup).map(Self::V1),
            None => folder(Path::new(ROOT), cgroups.iter().find(|cgroup| cgroup.hierarchy == 0)?).map(Self::V2),
        }
    }

    fn pick<T>(&self, v1: T, v2: T) -> T {
        if matches!(self, Self::V1(_)) { v1 } else { v2 }
    }

    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        let (Self::V1(folder) | Self::V2(folder)) = self;
        folder.join(self.pick(v1, v2))
    }
}

#[cfg(test)]
mod tests {
    use procfs::{FromRead, ProcessCGroups};

    use super::*;

    fn locate(cgroup_file: &str) -> Option<Cgroup> {
        Cgroup::locate(&ProcessCGroups::from_read(cgroup_file.as_bytes()).unwrap().0, "freezer", "c0ffee")
    }

    #[test]
    fn only_the_containers_own_cgroup_is_ever_chosen() {
        let v1 = Cgroup::V1("/sys/fs/cgroup/freezer/docker/c0ffee".into());
        let v2 = Cgroup::V2("/sys/fs/cgroup/system.slice/docker-c0ffee.scope".into());
        assert_eq!(locate("7:memory:/c0ffee\n6:freezer:/docker/c0ffee\n0::/docker/c0ffee\n"), Some(v1));
        assert_eq!(locate("0::/system.slice/docker-c0ffee.scope/init.scope\n"), Some(v2));
        assert_eq!(locate("0::/system.slice/sshd.service\n"), None);
        assert_eq!(locate("6:freezer:/\n0::/docker/c0ffee\n"), None);
    }
}
