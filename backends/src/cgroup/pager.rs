//! Moves a frozen sandbox's memory to swap, and makes the way back short.
//!
//! Left alone, a woken app would wait for the disk a page at a time. But an app touches much the same pages at every
//! wake. So those are noted, and read ahead the next time: a few right after the page-out, and the rest at the thaw.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use procfs::process::MemoryPageFlags;
use tokio::process::Command;
use tokio::task::spawn_blocking;

use super::Cgroup;
use super::pages::Pages;

/// What is in memory this long after a wake is what the wake needed.
const SAMPLE_AFTER: Duration = Duration::from_millis(500);
/// A wake that touched more was no ordinary one, and reading it all ahead would only delay the first response.
const MAX_HOT_BYTES: u64 = 64 << 20;
/// One part in this many of a sandbox's memory may be read back at once. It stays clean, so the kernel can drop it.
const KEPT_WARM: u64 = 16;

#[derive(Clone)]
pub(crate) struct Pager {
    cgroup: Cgroup,
    notes: Arc<Mutex<Notes>>,
}

#[derive(Default)]
struct Notes {
    hot: Arc<Pages>,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Resident,
    PagedOut,
    /// Thawed, and what it has touched is not noted yet.
    Returning,
}

impl Pager {
    /// `None` without the memory controller, or the right to use it. On v2 that takes Linux 5.19.
    pub(crate) fn new(cgroup: Cgroup) -> Option<Self> {
        let pager = Self { cgroup, notes: Arc::default() };
        pager.control().is_ok().then_some(pager)
    }

    /// Returns the bytes really freed. May be cancelled, which leaves the rest in memory.
    pub(crate) async fn page_out(&self) -> io::Result<u64> {
        let (before, pager) = (self.usage()?, self.clone());
        // The kernel charges a file to whoever read it first, so this would take a program's code from its neighbours.
        let shared = spawn_blocking(move || {
            pager.sample();
            let is_shared = |page: MemoryPageFlags| {
                page.contains(MemoryPageFlags::FILE) && !page.contains(MemoryPageFlags::MMAP_EXCLUSIVE)
            };
            Pages::resident(&pager.pids(), is_shared)
        });
        let shared = shared.await?;
        self.notes.lock().phase = Phase::PagedOut;
        self.reclaim(before).await?;

        let hot = self.notes.lock().hot.clone();
        spawn_blocking(move || {
            shared.prefetch(u64::MAX);
            hot.prefetch(before / KEPT_WARM);
        })
        .await?;
        Ok(before.saturating_sub(self.usage()?))
    }

    /// To be called at every thaw. Returns at once.
    pub(crate) fn prefetch(&self) {
        let mut notes = self.notes.lock();
        if notes.phase == Phase::PagedOut {
            notes.phase = Phase::Returning;
            let (hot, pager) = (notes.hot.clone(), self.clone());
            spawn_blocking(move || hot.prefetch(u64::MAX));
            tokio::spawn(async move {
                tokio::time::sleep(SAMPLE_AFTER).await;
                spawn_blocking(move || pager.sample());
            });
        }
    }

    fn sample(&self) {
        if self.notes.lock().phase != Phase::Returning {
            return;
        }
        let touched = Pages::resident(&self.pids(), |_| true);
        let mut notes = self.notes.lock();
        if notes.phase == Phase::Returning {
            notes.phase = Phase::Resident;
            if touched.bytes() <= MAX_HOT_BYTES {
                notes.hot = touched.into();
            }
        }
    }

    /// The write lasts as long as the disk takes, and only a signal ends it early. So a child process makes it.
    async fn reclaim(&self, bytes: u64) -> io::Result<()> {
        let mut write = Command::new("echo");
        write.arg(bytes.to_string()).stdout(self.control()?).stderr(Stdio::piped()).kill_on_drop(true);
        let cannot = |reason: &dyn Display| io::Error::other(format!("cannot page out through `echo`: {reason}"));
        let outcome = write.spawn().map_err(|error| cannot(&error))?.wait_with_output().await?;
        // It fails with EAGAIN unless every byte could be freed, which is the usual outcome and a success.
        if !outcome.status.success() && self.usage()? >= bytes {
            return Err(cannot(&String::from_utf8_lossy(outcome.stderr.trim_ascii())));
        }
        Ok(())
    }

    fn control(&self) -> io::Result<File> {
        File::options().write(true).open(self.cgroup.file("memory.force_empty", "memory.reclaim"))
    }

    fn usage(&self) -> io::Result<u64> {
        let bytes = fs::read_to_string(self.cgroup.file("memory.usage_in_bytes", "memory.current"))?;
        bytes.trim().parse().map_err(io::Error::other)
    }

    fn pids(&self) -> Vec<i32> {
        let listed = fs::read_to_string(self.cgroup.file("cgroup.procs", "cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;

    const MIB: u64 = 1 << 20;

    /// On whichever version has the host's memory controller. `.ci/full` also runs it in a guest that has only v2.
    #[tokio::test]
    #[ignore = "needs root and swap; tests/real/run runs it"]
    async fn memory_goes_to_swap_and_what_a_wake_touched_is_read_ahead() {
        let (v1, name) = (Path::new("/sys/fs/cgroup/memory"), format!("wakegate-pager-{}", std::process::id()));
        let folder = if v1.exists() { v1.join(name) } else { v1.with_file_name(name) };
        fs::create_dir(&folder).unwrap();
        let pager = Pager::new(if v1.exists() { Cgroup::V1(folder.clone()) } else { Cgroup::V2(folder.clone()) });
        let pager = pager.unwrap();
        // It holds 16 MiB, and goes through all of it for each line that it is sent.
        let script = r#"echo $$ >cgroup.procs; exec awk 'BEGIN { s = "abcdefghijklmnop"; for (i = 0; i < 20; i++) s = s s }
            { print index(s, "z") length(s); fflush() }'"#;
        let mut shell = Command::new("/bin/busybox");
        shell.args(["sh", "-c", script]).current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut app = shell.kill_on_drop(true).spawn().unwrap();
        let (mut input, mut output) = (app.stdin.take().unwrap(), BufReader::new(app.stdout.take().unwrap()).lines());
        let mut visit = async || {
            input.write_all(b"\n").await.unwrap();
            output.next_line().await.unwrap().unwrap()
        };

        let mut rounds = Vec::new();
        for _ in 0..2 {
            let answer = visit().await;
            rounds.push((answer, pager.page_out().await.unwrap(), pager.usage().unwrap()));
            pager.prefetch();
        }
        let read_ahead = async {
            while pager.usage().unwrap() < 16 * MIB {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let read_ahead = tokio::time::timeout(Duration::from_secs(30), read_ahead).await;
        app.kill().await.unwrap();
        fs::remove_dir(folder).unwrap();
        for (answer, freed, left) in rounds {
            assert!(answer == "016777216" && freed > 14 * MIB && left < 4 * MIB, "{answer} {freed} {left}");
        }
        assert!(read_ahead.is_ok(), "nothing was read ahead");
    }
}
