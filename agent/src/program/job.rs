//! One job's process, and its input and output.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, oneshot};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout};
use wakegate_agent::protocol::{Channel, Exit, Input, JOB_VARIABLE, JobSpec, Launch, MAX_PIECE_BYTES, WindowSize};

use crate::log::{Log, Overflow};
use crate::output::{output_pipe, reopenable};
use crate::user::{Session, User, become_user};

const KEPT_BYTES: usize = 8 << 20;
/// Enough to redraw a terminal for someone who comes back to it.
const KEPT_TERMINAL_BYTES: usize = 128 << 10;
/// After its first process, a job waits this long for others to close its output. A daemon never does.
const LINGER: Duration = Duration::from_millis(100);
/// The largest that a pipe can be made without privilege.
const MAX_PIPE_BYTES: u64 = 1 << 20;

type Outlet = (Channel, Rc<pipe::Receiver>);

pub(crate) struct Job {
    pub(crate) log: Rc<Log>,
    /// Its first process, which leads its session. None if it could not be started.
    pub(crate) leader: Option<Pid>,
    /// When it ended, or else when it began.
    pub(crate) last_news: Cell<Instant>,
    terminal: RefCell<Option<File>>,
    input: Mutex<Option<pipe::Sender>>,
    fed: Cell<u64>,
}

/// The agent's ends of a job's standard streams.
#[derive(Default)]
struct Ends {
    input: Option<pipe::Sender>,
    outputs: Vec<Outlet>,
    terminal: Option<File>,
}

impl Job {
    /// `exit_of` gives a child's exit code. A job that cannot start ends at once, as it would in a shell.
    pub(crate) fn start(
        launch: &Launch,
        spec: &JobSpec,
        exit_of: impl FnOnce(Pid) -> oneshot::Receiver<i32>,
    ) -> Rc<Self> {
        let has_terminal = matches!(spec.input, Input::Terminal(_));
        let log = Rc::new(Log::new(if has_terminal { KEPT_TERMINAL_BYTES } else { KEPT_BYTES }, Overflow::WriterWaits));
        let (leader, ends) = match spawn(launch, spec) {
            Ok((leader, ends)) => (Some(leader), ends),
            Err(error) => {
                log.append(Channel::Stderr, format!("{error}\n").as_bytes());
                let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                log.finish(Exit { code, timed_out: false, after: Duration::ZERO });
                (None, Ends::default())
            }
        };
        let terminal = RefCell::new(ends.terminal);
        let job = Rc::new(Self {
            log,
            leader,
            last_news: Instant::now().into(),
            terminal,
            input: Mutex::new(ends.input),
            fed: Cell::new(0),
        });
        if let Some(leader) = leader {
            spawn_local(job.clone().attend(ends.outputs, exit_of(leader), spec.timeout));
        }
        job
    }

    pub(crate) fn is_running(&self) -> bool {
        self.log.progress().exit.is_none()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(leader) = self.leader.filter(|_| self.is_running()) {
            let _ = killpg(leader, signal);
        }
    }

    pub(crate) fn has_terminal(&self) -> bool {
        self.terminal.borrow().is_some()
    }

    pub(crate) fn resize(&self, size: WindowSize) -> io::Result<()> {
        self.terminal.borrow().as_ref().map_or(Ok(()), |terminal| resize(terminal, size))
    }

    /// Cancelling it keeps the count right, so the caller can go on from there.
    pub(crate) async fn feed(&self, offset: Option<u64>, bytes: &[u8], close: bool) -> io::Result<u64> {
        let mut input = self.input.lock().await;
        let repeated = self.fed.get().checked_sub(offset.unwrap_or(self.fed.get()));
        let repeated =
            repeated.ok_or_else(|| io::Error::other(format!("only {} bytes came before", self.fed.get())))?;
        let mut rest = usize::try_from(repeated).ok().and_then(|skip| bytes.get(skip..)).unwrap_or_default();
        while !rest.is_empty() {
            let written = input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(rest).await?;
            self.fed.update(|fed| fed + written as u64);
            rest = &rest[written..];
        }
        if close {
            *input = None;
        }
        Ok(self.fed.get())
    }

    async fn attend(self: Rc<Self>, outputs: Vec<Outlet>, mut exit: oneshot::Receiver<i32>, limit: Option<Duration>) {
        let began = Instant::now();
        let pump = |(channel, end): &Outlet| spawn_local(pump(end.clone(), *channel, self.log.clone()));
        let pumps: Vec<JoinHandle<()>> = outputs.iter().map(pump).collect();
        let (code, timed_out) = match timeout(limit.unwrap_or(Duration::MAX), &mut exit).await {
            Ok(code) => (code, false),
            Err(_) => {
                self.signal(Signal::SIGKILL);
                (exit.await, true)
            }
        };
        // The sandbox is stopping, which loses the job.
        let Ok(code) = code else { return };
        let after = began.elapsed();
        let all_closed = async {
            for pump in pumps {
                let _ = pump.await;
            }
        };
        if timeout(LINGER, all_closed).await.is_err() {
            // A pump may be waiting for a slow reader, with the job's last words still in the pipe.
            for (channel, end) in outputs {
                let mut rest = Vec::new();
                let _ = end
                    .as_fd()
                    .try_clone_to_owned()
                    .and_then(|end| File::from(end).take(MAX_PIPE_BYTES).read_to_end(&mut rest));
                self.log.append(channel, &rest);
            }
        }
        self.log.finish(Exit { code, timed_out, after });
        self.last_news.set(Instant::now());
        self.terminal.take();
        *self.input.lock().await = None;
    }
}

/// Goes on after the job's end, so that a daemon which it left is not killed by a closed pipe.
async fn pump(end: Rc<pipe::Receiver>, channel: Channel, log: Rc<Log>) {
    let mut buffer = vec![0; MAX_PIECE_BYTES];
    loop {
        log.has_room().await;
        match end.readable().await.and_then(|()| end.try_read(&mut buffer)) {
            Ok(length @ 1..) => log.append(channel, &buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        tokio::task::coop::consume_budget().await;
    }
}

fn spawn(launch: &Launch, spec: &JobSpec) -> io::Result<(Pid, Ends)> {
    let shell = || if Path::new("/bin/bash").exists() { "/bin/bash" } else { "sh" };
    let name = spec.argv.first().map_or_else(|| shell(), String::as_str);
    let directory = Path::new(&launch.work_dir).join(spec.directory.as_deref().unwrap_or_default());
    let directory = directory.components().as_path();
    let mut command = Command::new(name);
    command.args(spec.argv.iter().skip(1)).current_dir(directory).env("PWD", directory);

    let user = User::of(&launch.program)?.filter(|_| !spec.privileged);
    let (ends, session) = match spec.input {
        Input::Terminal(size) => (with_terminal(&mut command, size, user.as_ref())?, Session::OwnWithTerminal),
        input => (with_pipes(&mut command, input)?, Session::Own),
    };
    become_user(&mut command, user, session);
    let child = command.envs(&launch.env).envs(&spec.env).env(JOB_VARIABLE, "1").spawn().map_err(|error| {
        let is_there = error.kind() == io::ErrorKind::NotFound && name.contains('/') && directory.join(name).exists();
        let hint =
            if is_there { ". It is there, so its interpreter is missing, or its #! line ends in CRLF" } else { "" };
        io::Error::new(error.kind(), format!("cannot run {name:?} in {}: {error}{hint}", directory.display()))
    })?;
    Ok((Pid::from_raw(child.id().cast_signed()), ends))
}

fn with_pipes(command: &mut Command, input: Input) -> io::Result<Ends> {
    let ((stdout, from_stdout), (stderr, from_stderr)) = (output_pipe()?, output_pipe()?);
    command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
    let outputs = vec![(Channel::Stdout, Rc::new(from_stdout)), (Channel::Stderr, Rc::new(from_stderr))];
    let mut ends = Ends { outputs, ..Ends::default() };
    if input == Input::Pipe {
        let (writer, reader) = pipe::pipe()?;
        command.stdin(reopenable(reader.into_blocking_fd()?)?);
        ends.input = Some(writer);
    }
    Ok(ends)
}

fn with_terminal(command: &mut Command, size: WindowSize, user: Option<&User>) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = File::from(openpt(flags)?);
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    std::os::unix::fs::fchown(&theirs, user.map(|user| user.uid), None)?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs).env("TERM", "xterm-256color");
    rustix::io::ioctl_fionbio(&ours, true)?;
    let input = pipe::Sender::from_file_unchecked(ours.try_clone()?)?;
    let output = Rc::new(pipe::Receiver::from_file_unchecked(ours.try_clone()?)?);
    Ok(Ends { input: Some(input), outputs: vec![(Channel::Stdout, output)], terminal: Some(ours) })
}

fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}
