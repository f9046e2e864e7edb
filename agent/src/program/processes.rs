//! The sandbox's processes and their listening sockets, read from `/proc`.
//!
//! The agent is a subreaper, so whatever the command starts stays its descendant, even after a double fork.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{FDTarget, Process, Stat};
use wakegate_agent::listening_sockets;
use wakegate_agent::protocol::{ID_VARIABLE, JOB_VARIABLE, Listener};

/// Keeps a status inside the reply limit.
const MAX_LISTENERS: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Descendant {
    pub(crate) pid: Pid,
    /// Whether it may still run user code: neither stopped nor inside an uninterruptible call.
    pub(crate) active: bool,
    /// Its own, and that of the children that it has reaped.
    pub(crate) cpu_time: Duration,
    session: Pid,
    /// The agent's own child that it descends from.
    root: Pid,
}

/// The agent's living descendants, parents first.
pub(crate) fn descendants() -> Vec<Descendant> {
    let mut children = HashMap::<i32, Vec<Stat>>::new();
    for stat in procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    let mut found = Vec::new();
    let mut parents = vec![(Pid::this().as_raw(), None)];
    while let Some((parent, root)) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            let (pid, session) = (Pid::from_raw(child.pid), Pid::from_raw(child.session));
            let root = root.unwrap_or(pid);
            parents.push((child.pid, Some(root)));
            // A process whose first thread has exited shows as a zombie while its other threads run.
            if child.state != 'Z' || child.num_threads > 1 {
                let active = matches!(child.state, 'R' | 'S');
                let ticks = (child.utime + child.stime).saturating_add_signed(child.cutime + child.cstime);
                let cpu_time = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
                found.push(Descendant { pid, active, cpu_time, session, root });
            }
        }
    }
    found
}

/// Splits processes into those of jobs and the rest. A job's daemon is known by its session, or else by its variable.
pub(crate) fn split_by_job(all: Vec<Descendant>, job_sessions: &[Pid]) -> (Vec<Descendant>, Vec<Descendant>) {
    let is_marked = |pid: Pid| Process::new(pid.as_raw()).is_ok_and(|process| has_variable(&process, JOB_VARIABLE));
    let roots = all.iter().filter(|process| process.pid == process.root);
    let of_jobs = roots.filter(|root| job_sessions.contains(&root.session) || is_marked(root.pid));
    let of_jobs = Vec::from_iter(of_jobs.map(|root| root.pid));
    all.into_iter().partition(|process| of_jobs.contains(&process.root))
}

/// How many of a container's processes were not started by its command, whose first process is `main`.
///
/// One that the engine starts has its parent outside. If that ends and leaves a daemon, the agent adopts it, and knows
/// it by the variable that it lacks. A daemon whose variables cannot be read counts too, to be safe.
pub(crate) fn guests(main: Option<Pid>) -> usize {
    if Pid::this().as_raw() != 1 {
        return 0;
    }
    let is_guest = |process: &Process| {
        let is_marked = || has_variable(process, ID_VARIABLE);
        let is_adopted = |stat: &Stat| stat.ppid == 1 && stat.state != 'Z' && main != Some(Pid::from_raw(stat.pid));
        process.pid != 1 && process.stat().is_ok_and(|stat| stat.ppid == 0 || (is_adopted(&stat) && !is_marked()))
    };
    procfs::process::all_processes().into_iter().flatten().flatten().filter(is_guest).count()
}

fn has_variable(process: &Process, name: &str) -> bool {
    process.environ().is_ok_and(|all| all.contains_key(OsStr::new(name)))
}

/// Signals each process. One that has exited meanwhile needs no signal, so errors are dropped.
pub(crate) fn signal_all<'a>(processes: impl IntoIterator<Item = &'a Descendant>, signal: Signal) {
    for process in processes {
        let _ = kill(process.pid, signal);
    }
}

/// The listening sockets that belong to the sandbox.
pub(crate) fn listeners(processes: &[Descendant]) -> Vec<Listener> {
    let mut held = HashMap::new();
    for pid in processes.iter().map(|process| process.pid.as_raw()) {
        for descriptor in Process::new(pid).and_then(|process| process.fd()).into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = descriptor.target {
                held.entry(inode).or_insert((pid, descriptor.fd));
            }
        }
    }
    // As a container's init, the agent lacks the capability to look into other users' processes. It also has the
    // network to itself there, apart from the engine's resolver.
    let owns_network = Pid::this().as_raw() == 1;
    let engine_resolver = std::net::IpAddr::from([127, 0, 0, 11]);
    listening_sockets()
        .into_iter()
        .filter_map(|socket| {
            let unattributed = (owns_network && socket.local_address.ip() != engine_resolver).then_some((0, 0));
            let (pid, fd) = held.get(&socket.inode).copied().or(unattributed)?;
            Some(Listener { address: socket.local_address, pid, fd, inode: socket.inode })
        })
        .take(MAX_LISTENERS)
        .collect()
}
