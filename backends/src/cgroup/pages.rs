//! Lists of pages in other processes, and asking the kernel to read them in.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use procfs::process::{MMPermissions, MemoryPageFlags, PageInfo, Process};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// How much of a sandbox's address space is looked through. It could map terabytes, or millions of pieces.
const MAX_SCANNED_PAGES: usize = 4 << 20;
const COST_OF_A_MAPPING: usize = 64;
const MAX_RUNS: usize = 16 << 10;
/// The kernel reads no more of a file ahead in one call than the disk's read-ahead, by default 128 KiB.
const MAX_RUN_BYTES: usize = 128 << 10;

/// Runs of addresses, by process.
#[derive(Default)]
pub(super) struct Pages(Vec<(i32, Vec<Range<usize>>)>);

impl Pages {
    /// The pages that the processes have in memory now, and that `wanted` picks. Blocks.
    pub(super) fn resident(pids: &[i32], wanted: impl Fn(MemoryPageFlags) -> bool) -> Self {
        let (mut pages_left, mut runs_left) = (MAX_SCANNED_PAGES, MAX_RUNS);
        let of_process = |&pid: &i32| {
            let mut runs = resident_in(pid, &wanted, &mut pages_left).ok()?;
            runs.truncate(runs_left);
            runs_left -= runs.len();
            Some((pid, runs))
        };
        Self(pids.iter().filter_map(of_process).collect())
    }

    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().flat_map(|(_, runs)| runs).map(|run| run.len() as u64).sum()
    }

    /// Starts the reads, of at most `budget` bytes, and does not wait for them. It is only advice, so a page or a
    /// process that has gone meanwhile does no harm.
    pub(super) fn prefetch(&self, mut budget: u64) {
        for (pid, runs) in &self.0 {
            let Some(Ok(process)) = Pid::from_raw(*pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) else {
                continue;
            };
            for run in runs {
                let Some(left) = budget.checked_sub(run.len() as u64) else { return };
                budget = left;
                will_need(&process, run);
            }
        }
    }
}

fn resident_in(
    pid: i32,
    wanted: impl Fn(MemoryPageFlags) -> bool,
    pages_left: &mut usize,
) -> procfs::ProcResult<Vec<Range<usize>>> {
    let (process, mut runs) = (Process::new(pid)?, Vec::<Range<usize>>::new());
    let (mut map, page_size) = (process.pagemap()?, usize::try_from(procfs::page_size()).unwrap_or(4096));
    let mappings = if *pages_left < COST_OF_A_MAPPING { Vec::new() } else { process.maps()?.0 };
    for mapping in mappings.iter().filter(|mapping| mapping.perms.contains(MMPermissions::READ)) {
        let [first, end] = <[u64; 2]>::from(mapping.address).map(|at| usize::try_from(at).unwrap_or(0) / page_size);
        let Some(left) = pages_left.checked_sub(end.saturating_sub(first) + COST_OF_A_MAPPING) else { continue };
        *pages_left = left;
        for page in first..end {
            match map.get_info(page) {
                Ok(PageInfo::MemoryPage(flags)) if flags.contains(MemoryPageFlags::PRESENT) && wanted(flags) => {}
                _ => continue,
            }
            let address = page * page_size;
            match runs.last_mut() {
                Some(run) if run.end == address && run.len() < MAX_RUN_BYTES => run.end += page_size,
                _ => runs.push(address..address + page_size),
            }
        }
    }
    Ok(runs)
}

fn will_need(process: &OwnedFd, run: &Range<usize>) {
    let range = libc::iovec { iov_base: std::ptr::without_provenance_mut(run.start), iov_len: run.len() };
    // SAFETY: no crate wraps this call. It reads the one `iovec`, which outlives it. The addresses in there are another
    // process's, and this advice changes no memory's contents.
    #[expect(unsafe_code)]
    unsafe {
        libc::syscall(libc::SYS_process_madvise, process.as_raw_fd(), &raw const range, 1_usize, libc::MADV_WILLNEED, 0)
    };
}
