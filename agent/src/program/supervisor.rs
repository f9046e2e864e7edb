//! Runs the sandbox's command, starts it again when it fails, and freezes and stops everything under the agent.

use std::cell::{Cell, OnceCell};
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use wakegate_agent::parse_signal;
use wakegate_agent::protocol::{CommandState, Exit, Launch, Status};

use crate::jobs::Jobs;
use crate::output::Output;
use crate::processes::{self, Descendant};
use crate::user::{Session, User, become_user};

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
    pub(crate) jobs: Jobs,
    booted: Instant,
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
            jobs: Jobs::default(),
            booted: Instant::now(),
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
        let (of_jobs, _) = processes::split_by_job(processes.clone(), &self.jobs.sessions());
        Status {
            command: self.state.get(),
            frozen: matches!(*self.mode.borrow(), Mode::Frozen(_)),
            processes: processes.len(),
            cpu_time: processes.iter().map(|process| process.cpu_time).sum(),
            guests: processes::guests(self.children.borrow().main).max(of_jobs.len()),
            job_cpu_time: of_jobs.iter().map(|process| process.cpu_time).sum(),
            listeners: processes::listeners(&processes),
            log_tail: self.output.tail(),
        }
    }

    /// What this boot was started with.
    pub(crate) fn launch(&self) -> io::Result<&Launch> {
        self.refuse_if_stopping()?;
        self.launch.get().ok_or_else(|| io::Error::other("the sandbox has not been started"))
    }

    fn refuse_if_stopping(&self) -> io::Result<()> {
        match *self.mode.borrow() {
            Mode::Stopping => Err(io::Error::other("the sandbox is stopping")),
            _ => Ok(()),
        }
    }

    pub(crate) fn start(self: &Rc<Self>, launch: Launch) -> io::Result<()> {
        self.refuse_if_stopping()?;
        if self.launch.get().is_some() {
            return Ok(());
        }
        if let Some(alias) = launch.program.alias.as_deref().map(Path::new) {
            let _ = alias.parent().map(std::fs::create_dir_all);
            let _ = std::os::unix::fs::symlink(&launch.work_dir, alias);
        }
        if !launch.held {
            self.release(&launch)?;
        }
        self.launch.get_or_init(|| launch);
        Ok(())
    }

    pub(crate) fn release(self: &Rc<Self>, launch: &Launch) -> io::Result<()> {
        if !launch.program.argv.is_empty() && self.state.get() == CommandState::Absent {
            self.spawn(launch)?;
            tokio::task::spawn_local(self.clone().supervise());
        }
        Ok(())
    }

    fn close_output(&self) {
        let code = self.children.borrow().main_exit_code;
        self.output.close(Exit { code, timed_out: false, after: self.booted.elapsed() });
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
                return self.close_output();
            }
            failures = if started.elapsed() < HEALTHY_AFTER { failures.saturating_add(1) } else { 1 };
            self.state.set(CommandState::Restarting { exit_code, failures });
            self.until_normal().await;
            self.end_remains().await;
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
        become_user(&mut command, User::of(program)?, Session::Agents);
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
                let (pid, status) = match wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => (Pid::from_raw(pid.as_raw_pid()), status),
                    outcome => return children.any = outcome.is_ok(),
                };
                let exit_code = status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0));
                self.jobs.reaped(pid, exit_code);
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
        self.jobs.abandon();
        self.reap();
        let Some(launch) = self.launch.get() else { return };
        let (began, grace) = (Instant::now(), self.requested_grace.get().unwrap_or(launch.stop_grace));
        let main = self.children.borrow().main;
        if let Some(main) = main {
            let _ = kill(main, launch.program.stop_signal.as_deref().and_then(parse_signal).unwrap_or(Signal::SIGTERM));
            let _ = timeout(grace, self.until(|children| children.main.is_none())).await;
        }
        self.end_all(grace.saturating_sub(began.elapsed())).await;
        self.close_output();
        // Lets followers send the last of the output.
        tokio::task::yield_now().await;
    }

    /// What a failed command left behind could hold the port that its next run needs. Jobs are no part of that.
    async fn end_remains(&self) {
        let remains = || processes::split_by_job(processes::descendants(), &self.jobs.sessions()).1;
        let deadline = Instant::now() + REMAINS_GRACE;
        processes::signal_all(&remains(), Signal::SIGTERM);
        while let left @ [_, ..] = remains().as_slice() {
            if Instant::now() > deadline {
                processes::signal_all(left, Signal::SIGKILL);
            }
            sleep(Duration::from_millis(10)).await;
        }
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
