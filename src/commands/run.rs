use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use wakegate_lifecycle::{Blueprint, Port};

use super::foreground::{self, Job, LinkOptions};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Run this Docker image, with its own entrypoint unless a command is given
    #[arg(long)]
    image: Option<String>,
    /// The app's port [default: the first that it opens]
    #[arg(long, value_name = "N")]
    port: Option<Port>,
    /// Sleep after this long without a request
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    idle: u64,
    #[command(flatten)]
    link: LinkOptions,
    /// The command and its arguments. Without --image it runs in the current folder, with no isolation
    #[arg(value_name = "CMD", trailing_var_arg = true, required_unless_present = "image")]
    command: Vec<String>,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { image, port, idle, link, command } = arguments;
    let job = Job {
        blueprint: Blueprint {
            image,
            command: Some(command).filter(|command| !command.is_empty()),
            is_operators: true,
            ..Blueprint::default()
        },
        port,
        idle_timeout: Duration::from_secs(idle),
        work_dir: Some(std::env::current_dir().context("cannot find the current folder")?),
    };
    foreground::run(link, job).await
}
