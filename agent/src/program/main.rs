//! The agent: a sandbox's init. It is linked statically, so that it runs in any image.
//!
//! Usage: `wakegate-agent FOLDER [--tethered]`. It listens in FOLDER, and runs nothing until it is told to. With
//! `--tethered` it stops when its standard input closes, which is when the program that started it has gone.

mod files;
mod job;
mod jobs;
mod log;
mod output;
mod processes;
mod server;
mod supervisor;
mod user;

use std::io;
use std::path::Path;
use std::process::ExitCode;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::runtime::{Builder, LocalOptions};
use tokio::signal::unix::{SignalKind, signal};

use crate::supervisor::Supervisor;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (folder, tethered) = match arguments.as_slice() {
        [flag, work_dir, rest @ ..] if flag == files::FLAG => {
            let served = files::serve(Path::new(work_dir), rest == [files::CONFINED_FLAG]);
            return if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
        }
        [folder] => (folder, false),
        [folder, flag] if flag == "--tethered" => (folder, true),
        _ => {
            eprintln!("usage: wakegate-agent FOLDER [--tethered]");
            return ExitCode::from(2);
        }
    };
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
    match runtime.and_then(|runtime| runtime.block_on(run(Path::new(folder), tethered))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("wakegate-agent: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(folder: &Path, tethered: bool) -> io::Result<()> {
    // A session of its own keeps a terminal's Ctrl-C away. This fails only where the agent already leads one.
    let _ = nix::unistd::setsid();
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let supervisor = Supervisor::new()?;
    tokio::task::spawn_local(server::serve(server::listen(folder)?, supervisor.clone()));

    tokio::select! {
        _ = terminate.recv() => {}
        () = supervisor.stop_requested() => {}
        _ = input_closed(), if tethered => {}
    }
    supervisor.stop().await;
    Ok(())
}

async fn input_closed() -> io::Result<u8> {
    use std::os::fd::AsFd;
    pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?.read_u8().await
}
