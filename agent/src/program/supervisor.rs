//! Runs the sandbox's command, starts it again when it fails, and freezes and stops everything under the agent.

use std::cell::{Cell, OnceCell};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Gid, Pid, Uid};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use wakegate_agent::protocol::{CommandState, Launch, Status};

use crate::output::Output;
use crate::processes::{self, Descendant};
use crate::user::User;

const FIRST_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(10);
/// A command that lasted this long was healthy, so its failure is counted as a first one.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the remains of a failed command get to exit, before they are killed.
const REMAINS_GRACE: Duration = Duration::from_secs(1);
/// What shells report for a command that cannot be run.
const CANNOT_RUN: i32 = 127;

pub(crate) struct Supervisor {
    launch: OnceCell<Launch>,
    state: Cell<CommandState>,
    children: watch::Sender<Children>,
    mode: watch::Sender<Mode>,
    stop_requested: Notify,
    requested_grace: Cell<Option<Duration>>,
    output: Rc<Output>,
    /// The command's standard input. It is never written or closed, because many watchers exit at its end.
    input: (PipeReader, PipeWriter),
}

#[derive(Default)]
struct Children {
    /// The command's first process, while it lives.
    main: Option<Pid>,
    main_exit_code: i32,
    any: bool,
}

enum Mode {
    Normal,
    Frozen(Vec<Descendant>),
    Stopping,
}

impl Supervisor {
    pub(crate) fn new() -> io::Result<Rc<Self>> {
        let mut exits = signal(SignalKind::child())?;
        let supervisor = Rc::new(Self {
            launch: OnceCell::new(),
            state: Cell::new(CommandState::Absent),
            children: watch::Sender::default(),
            mode: watch::Sender::new(Mode::Normal),
            stop_requested: Notify::new(),
            requested_grace: Cell::new(None),
            output: Output::new()?,
            input: io::pipe()?,
        });
        let reaper = supervisor.clone();
        tokio::task::spawn_local(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(supervisor)
    }

    pub(crate) fn output(&self) -> &Output {
        &self.output
    }

    pub(crate) fn status(&self) -> Status {
        let processes = processes::descendants();
        Status {
            command: self.state.get(),
            frozen: matches!(*self.mode.borrow(), Mode::Frozen(_)),
            processes: processes.len(),
            cpu_time: processes.iter().map(|process| process.cpu_time).sum(),
            guests: processes::guests(self.children.borrow().main),
            listeners: processes::listeners(&processes),
            log_tail: self.output.tail(),
        }
    }

    pub(crate) fn start(self: &Rc<Self>, launch: Launch) -> io::Result<()> {
        if matches!(*self.mode.borrow(), Mode::Stopping) {
            return Err(io::Error::other("the sandbox is stopping"));
        }
        if self.launch.get().is_some() {
            return Ok(());
        }
        if !launch.program.argv.is_empty() {
            self.spawn(&launch)?;
            tokio::task::spawn_local(self.clone().supervise());
        }
        self.launch.get_or_init(|| launch);
        Ok(())
    }

    async fn supervise(self: Rc<Self>) {
        let Some(launch) = self.launch.get() else { return };
        let mut failures = 0_u32;
        loop {
            let started = Instant::now();
            self.until(|children| children.main.is_none()).await;
            let exit_code = self.children.borrow().main_exit_code;
            if exit_code == 0 || !launch.restart_on_failure {
                self.state.set(CommandState::Exited { exit_code });
                // A clean exit may have left a daemon, which is then the app.
                if exit_code == 0 {
                    self.until(|children| !children.any).await;
                }
                return self.output.close();
            }
            failures = if started.elapsed() < HEALTHY_AFTER { failures.saturating_add(1) } else { 1 };
            self.state.set(CommandState::Restarting { exit_code, failures });
            self.until_normal().await;
            // What the command left behind could hold the port that its next run needs.
            self.end_all(REMAINS_GRACE).await;
            sleep(MAX_RESTART_DELAY.min(FIRST_RESTART_DELAY * 2_u32.pow(failures.min(16) - 1))).await;
            self.until_normal().await;
            if let Err(error) = self.spawn(launch) {
                self.output.append(format!("{error}\n").as_bytes());
                self.children.send_modify(|children| children.main_exit_code = CANNOT_RUN);
            }
        }
    }

    fn spawn(&self, launch: &Launch) -> io::Result<()> {
        let program = &launch.program;
        let Some((name, arguments)) = program.argv.split_first() else { return Ok(()) };
        let mut command = Command::new(name);
        command.args(arguments).current_dir(&program.directory).process_group(0);
        command.stdin(self.input.0.try_clone()?).stdout(self.output.sink()?).stderr(self.output.sink()?);
        if let Some(user) = &program.user {
            run_as(&mut command, User::look_up(user)?, program.claim.as_deref())?;
        }
        let child = command.envs(&launch.env).spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {name:?} in {}: {error}", program.directory))
        })?;
        self.children.send_modify(|children| {
            children.main = Some(Pid::from_raw(child.id().cast_signed()));
            children.any = true;
        });
        self.state.set(CommandState::Running);
        Ok(())
    }

    fn reap(&self) {
        self.children.send_modify(|children| {
            loop {
                let (pid, exit_code) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                    Ok(WaitStatus::Exited(pid, code)) => (pid, code),
                    Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, 128 + signal as i32),
                    // The child is reaped, but died of a real-time signal, which `nix` cannot name.
                    Err(Errno::EINVAL) => match children.main {
                        Some(main) if kill(main, None).is_err() => (main, 128),
                        _ => continue,
                    },
                    outcome => return children.any = outcome != Err(Errno::ECHILD),
                };
                if children.main == Some(pid) {
                    (children.main, children.main_exit_code) = (None, exit_code);
                }
            }
        });
    }

    /// Goes round until nothing runs, because a process can fork between being listed and being stopped.
    pub(crate) async fn freeze(&self) -> io::Result<()> {
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        let mut signalled = Vec::new();
        while !matches!(*self.mode.borrow(), Mode::Stopping) {
            let processes = processes::descendants();
            let settled = processes.iter().all(|process| !process.active && signalled.contains(&process.pid));
            processes::signal_all(&processes, Signal::SIGSTOP);
            signalled = processes.iter().map(|process| process.pid).collect();
            self.mode.send_replace(Mode::Frozen(processes));
            if settled {
                return Ok(());
            }
            if Instant::now() > deadline {
                self.thaw();
                break;
            }
            sleep(Duration::from_millis(1)).await;
        }
        Err(io::Error::other("the sandbox's processes cannot be frozen"))
    }

    /// Children go first, so that no parent sees one of them stopped.
    pub(crate) fn thaw(&self) {
        self.mode.send_modify(|mode| {
            if let Mode::Frozen(processes) = mode {
                processes::signal_all(processes.iter().rev(), Signal::SIGCONT);
                *mode = Mode::Normal;
            }
        });
    }

    pub(crate) fn request_stop(&self, grace: Duration) {
        self.requested_grace.set(Some(grace));
        self.stop_requested.notify_one();
    }

    pub(crate) async fn stop_requested(&self) {
        self.stop_requested.notified().await;
    }

    /// The first process hears the stop signal first, so that it can shut its workers down in its own order.
    pub(crate) async fn stop(&self) {
        self.thaw();
        self.mode.send_replace(Mode::Stopping);
        let Some(launch) = self.launch.get() else { return };
        let (began, grace) = (Instant::now(), self.requested_grace.get().unwrap_or(launch.stop_grace));
        let main = self.children.borrow().main;
        if let Some(main) = main {
            let _ = kill(main, launch.program.stop_signal.as_deref().and_then(parse_signal).unwrap_or(Signal::SIGTERM));
            let _ = timeout(grace, self.until(|children| children.main.is_none())).await;
        }
        self.end_all(grace.saturating_sub(began.elapsed())).await;
        self.output.close();
        // Lets followers send the last of the output.
        tokio::task::yield_now().await;
    }

    async fn end_all(&self, grace: Duration) {
        let (mut signal, mut patience) = (Signal::SIGTERM, grace);
        while self.children.borrow().any {
            processes::signal_all(&processes::descendants(), signal);
            let _ = timeout(patience, self.until(|children| !children.any)).await;
            (signal, patience) = (Signal::SIGKILL, Duration::from_millis(50));
        }
    }

    async fn until(&self, condition: impl FnMut(&Children) -> bool) {
        let _ = self.children.subscribe().wait_for(condition).await;
    }

    async fn until_normal(&self) {
        let _ = self.mode.subscribe().wait_for(|mode| matches!(mode, Mode::Normal)).await;
    }
}

fn run_as(command: &mut Command, user: User, claim: Option<&str>) -> io::Result<()> {
    if let Some(folder) = claim
        && std::fs::symlink_metadata(folder)?.uid() == 0
    {
        std::os::unix::fs::lchown(folder, Some(user.uid), Some(user.gid))?;
    }
    // The engine set HOME for the agent's user, unless the image has one of its own.
    if std::env::var_os("HOME").is_none_or(|home| home == "/root" || home == "/") {
        command.env("HOME", &user.home);
    }
    let groups: Vec<Gid> = user.groups.into_iter().map(Gid::from_raw).collect();
    let become_user = move || {
        nix::unistd::setgroups(&groups)?;
        nix::unistd::setgid(Gid::from_raw(user.gid))?;
        Ok(nix::unistd::setuid(Uid::from_raw(user.uid))?)
    };
    // SAFETY: `Command` has no stable way to set supplementary groups. The closure runs between fork and exec, where
    // it must neither allocate nor lock: it makes three system calls on values that were built beforehand.
    #[expect(unsafe_code)]
    unsafe {
        command.pre_exec(become_user);
    }
    Ok(())
}

/// Takes the forms of a Dockerfile's `STOPSIGNAL`: `SIGQUIT`, `QUIT` or `3`.
fn parse_signal(text: &str) -> Option<Signal> {
    match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number).ok(),
        Err(_) => format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG")).parse().ok(),
    }
}
