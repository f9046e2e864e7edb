//! Turns an image's `USER` into ids, by Docker's rules. A static program cannot load the C library's name services,
//! so the files are read directly.

use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{Gid, Uid, setgid, setgroups, setsid, setuid};
use wakegate_agent::protocol::Program;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
    pub(crate) home: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Session {
    Agents,
    Own,
    /// Its standard input becomes its controlling terminal.
    OwnWithTerminal,
}

/// Has the child enter its session, and drop to the user if there is one.
pub(crate) fn become_user(command: &mut Command, user: Option<User>, session: Session) {
    // The engine set HOME for the agent's user, unless the image has one of its own.
    if let Some(user) = &user
        && std::env::var_os("HOME").is_none_or(|home| home == "/root" || home == "/")
    {
        command.env("HOME", &user.home);
    }
    let ids = user.map(|user| (user.uid, user.gid, Vec::from_iter(user.groups.into_iter().map(Gid::from_raw))));
    let enter = move || {
        if session != Session::Agents {
            setsid()?;
        }
        if session == Session::OwnWithTerminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some((uid, gid, groups)) = &ids {
            setgroups(groups)?;
            setgid(Gid::from_raw(*gid))?;
            setuid(Uid::from_raw(*uid))?;
        }
        Ok(())
    };
    // SAFETY: `Command` has no stable way to set supplementary groups or a terminal. The closure runs between fork and
    // exec, where it must neither allocate nor lock: it only makes system calls on values that were built beforehand.
    #[expect(unsafe_code)]
    unsafe {
        command.pre_exec(enter);
    }
}

impl User {
    /// The program's user, who is handed the folder that it claims. None means the agent's own.
    pub(crate) fn of(program: &Program) -> io::Result<Option<Self>> {
        let user = program.user.as_deref().map(Self::look_up).transpose()?;
        if let Some((user, folder)) = user.as_ref().zip(program.claim.as_ref()) {
            user.claim(Path::new(folder))?;
        }
        Ok(user)
    }

    /// Takes over what the folder's last owner has in it: root at first, or the user of an earlier image.
    fn claim(&self, top: &Path) -> io::Result<()> {
        let former = std::fs::symlink_metadata(top)?.uid();
        let mut pending = Vec::from_iter((former != self.uid).then(|| top.to_owned()));
        while let Some(path) = pending.pop() {
            let Ok(found) = std::fs::symlink_metadata(&path) else { continue };
            if found.is_dir() {
                pending.extend(std::fs::read_dir(&path)?.flatten().map(|entry| entry.path()));
            }
            if found.uid() == former {
                lchown(&path, Some(self.uid), Some(self.gid))?;
            }
        }
        Ok(())
    }

    fn look_up(wanted: &str) -> io::Result<Self> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        Self::resolve(wanted, &read("/etc/passwd"), &read("/etc/group"))
            .ok_or_else(|| io::Error::other(format!("the image has no user or group {wanted:?}")))
    }

    fn resolve(wanted: &str, passwd: &str, groups: &str) -> Option<Self> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };
        let account = rows(passwd).find(|row| row.len() >= 6 && (row[0] == user || row[2] == user));
        let (uid, gid, home) = match &account {
            Some(row) => (row[2].parse().ok()?, row[3].parse().ok()?, row[5].to_owned()),
            None => (user.parse().ok()?, 0, "/".to_owned()),
        };
        let mut groups = rows(groups).filter(|row| row.len() >= 4);
        if !group.is_empty() {
            let gid = groups.find(|row| row[0] == group).map_or(group, |row| row[2]).parse().ok()?;
            return Some(Self { uid, gid, groups: vec![gid], home });
        }
        let name = account.map(|row| row[0]);
        let memberships = groups.filter(|row| row[3].split(',').any(|member| Some(member) == name));
        let groups = [gid].into_iter().chain(memberships.filter_map(|row| row[2].parse().ok())).collect();
        Some(Self { uid, gid, groups, home })
    }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(wanted: &str) -> Option<(u32, u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\nnode:x:1000:1001::/home/node:/bin/sh\n";
        let groups = "root:x:0:\nnode:x:1001:\naudio:x:29:pulse,node\n";
        User::resolve(wanted, passwd, groups).map(|user| (user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn every_form_of_user_resolves_as_docker_does() {
        let node = Some((1000, 1001, vec![1001, 29], "/home/node".into()));
        assert_eq!(resolve("node"), node);
        assert_eq!(resolve("1000"), node);
        assert_eq!(resolve("node:audio"), Some((1000, 29, vec![29], "/home/node".into())));
        assert_eq!(resolve("77"), Some((77, 0, vec![0], "/".into())));
        assert_eq!(resolve("77:88"), Some((77, 88, vec![88], "/".into())));
        assert_eq!(resolve("nobody"), None);
        assert_eq!(resolve("node:nogroup"), None);
    }
}
