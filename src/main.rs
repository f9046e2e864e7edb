//! The `wakegate` program: its command line, its settings, and the wiring of the other crates.

mod commands;
mod config;
mod data_dir;
mod log;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use crate::commands::{demo, doctor, run, serve};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The control runtime mostly waits. The gateway's workers have threads of their own.
const CONTROL_THREADS: usize = 2;

/// Password-gated HTTPS previews that sleep when idle and wake on a request.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch a gated workspace sleep and wake, with no set-up
    Demo(demo::Arguments),
    /// Put your own command, or a Docker image, behind a gated link
    Run(run::Arguments),
    /// Run the gateway and its API
    Serve(ConfigFile),
    /// Say what this host can do, and how to enable the rest
    Doctor(ConfigFile),
    #[command(flatten)]
    Remote(wakegate_cli::Command),
    /// The app inside the demo
    #[command(hide = true)]
    DemoApp,
}

#[derive(Args)]
struct ConfigFile {
    /// The settings. Without it, the defaults and any WAKEGATE_ variables apply
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(CONTROL_THREADS)
        .thread_name("control")
        .enable_all()
        .build();
    runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(execute(command))).unwrap_or_else(
        |error| {
            // Whoever was reading, such as `head`, has had enough.
            if error.downcast_ref().is_some_and(|error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe)
            {
                return ExitCode::from(141);
            }
            eprintln!("wakegate: {error:#}");
            ExitCode::FAILURE
        },
    )
}

async fn execute(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Demo(arguments) => demo::demo(arguments).await,
        Command::Run(arguments) => run::run(arguments).await,
        Command::Serve(file) => serve::serve(&config::load(file.config.as_deref())?).await,
        Command::Doctor(file) => doctor::doctor(&config::load(file.config.as_deref())?).await,
        Command::Remote(command) => wakegate_cli::run(command).await,
        Command::DemoApp => demo::app().await,
    }
}
