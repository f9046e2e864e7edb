//! The API from a shell. It speaks only HTTP, so it works the same against a server on another machine.

mod access;
mod client;
mod print;
mod sandbox;
mod snapshot;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::client::{Client, Connection};

#[derive(Subcommand)]
pub enum Command {
    /// Create, update, enter and share sandboxes
    Sandbox(Box<Remote<sandbox::Command>>),
    /// Keep copies of a sandbox's files
    Snapshot(Remote<snapshot::Command>),
    /// Group sandboxes, and give them a repository
    Project(Remote<access::ProjectCommand>),
    /// Create and revoke API tokens
    Token(Remote<access::TokenCommand>),
    /// Store logins for private images
    Registry(Remote<access::RegistryCommand>),
    /// Create accounts, with the admin token
    Account(Remote<access::AccountCommand>),
}

#[derive(Args)]
pub struct Remote<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Sandbox(remote) => return remote.command.run(&Client::new(remote.connection)?).await,
        Command::Snapshot(remote) => remote.command.run(&Client::new(remote.connection)?).await,
        Command::Project(remote) => remote.command.run(&Client::new(remote.connection)?).await,
        Command::Token(remote) => remote.command.run(&Client::new(remote.connection)?).await,
        Command::Registry(remote) => remote.command.run(&Client::new(remote.connection)?).await,
        Command::Account(remote) => remote.command.run(&Client::new(remote.connection)?).await,
    }
    .map(|()| ExitCode::SUCCESS)
}
