//! `wakegate sandbox`. Wherever a sandbox is asked for, its name or its id will do.

mod copy;
mod deploy;
mod exec;
mod inspect;
mod shell;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use self::inspect::show;
use crate::client::{Client, id_among, items, segment};
use crate::print::{cell, spinner};

/// The exit code of `exec` and `shell` when the fault is not the command's, as in Docker.
const NOT_RUN: u8 = 125;

#[derive(Subcommand)]
pub enum Command {
    /// Create a sandbox: a workspace, unless --ephemeral is given
    Create(deploy::Create),
    /// Create the sandbox with this name, or update it in place and keep its link
    Up(deploy::Up),
    /// List sandboxes, newest first
    #[command(alias = "ls")]
    List(inspect::Filters),
    /// Show a sandbox and its links
    Show(One),
    /// Run a command, and exit with its code. For one that needs a terminal, use `shell`
    Exec(exec::Exec),
    /// Open a terminal
    Shell(shell::Shell),
    /// Copy a file or a folder in or out. The sandbox's side is written SANDBOX:PATH
    Cp {
        from: String,
        to: String,
        /// Folders are always copied whole
        #[arg(short, short_alias = 'R', hide = true)]
        recursive: bool,
    },
    /// List a folder
    Files {
        sandbox: String,
        #[arg(default_value = ".")]
        path: String,
    },
    /// Print the output of the supervised command, of the setup, or of a job
    Logs(exec::Logs),
    /// List the commands that were run
    Jobs(One),
    /// Signal a job
    Kill {
        sandbox: String,
        job: String,
        #[arg(short, long, default_value = "TERM")]
        signal: String,
    },
    /// Print a link that gets in without the password
    Share(Share),
    /// Set the previews' password, or who gets in
    Gate(Gate),
    /// Set labels with KEY=VALUE, and remove them with KEY-
    Label {
        sandbox: String,
        #[arg(required = true)]
        changes: Vec<String>,
    },
    /// Print a sandbox's history, or follow the whole account's
    Events { sandbox: Option<String> },
    /// Make an independent copy
    Fork {
        sandbox: String,
        #[arg(long)]
        name: Option<String>,
        /// Other ports than the original's. On the process backend, two sandboxes cannot share one
        #[arg(short, long = "port", value_name = "N", value_delimiter = ',')]
        ports: Option<Vec<u16>>,
        /// Another command than the original's, after --
        #[arg(last = true, value_name = "CMD")]
        command: Option<Vec<String>>,
    },
    /// Return its files to a snapshot, named by its id or its label
    Rollback { sandbox: String, snapshot: String },
    /// Put it to sleep now
    Sleep {
        sandbox: String,
        #[arg(long, value_parser = ["frozen", "paged_out", "stopped"])]
        depth: Option<String>,
    },
    /// Keep it awake for longer
    Extend { sandbox: String, seconds: u32 },
    /// Freeze it, and keep its processes however long it sleeps
    Pause(One),
    /// Freeze it until `resume`
    Park(One),
    /// Wake it
    Resume(One),
    /// Stop and boot it
    Restart(One),
    /// End its processes until `resume`. An ephemeral sandbox is deleted
    Stop(One),
    /// Delete sandboxes, with their files
    #[command(aliases = ["rm", "destroy"])]
    Delete {
        #[arg(required = true)]
        sandboxes: Vec<String>,
        /// Return as soon as the deletion has begun
        #[arg(long)]
        no_wait: bool,
    },
}

#[derive(Args)]
pub struct One {
    sandbox: String,
}

#[derive(Args)]
pub struct Share {
    sandbox: String,
    /// [default: the first]
    #[arg(long)]
    port: Option<u16>,
    /// Where the visitor lands
    #[arg(long)]
    path: Option<String>,
    /// [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u64>,
    #[arg(long)]
    single_use: bool,
    /// List the links instead
    #[arg(long, conflicts_with = "revoke")]
    list: bool,
    /// Revoke a link instead, by its id in --list
    #[arg(long, value_name = "ID")]
    revoke: Option<String>,
}

#[derive(Args)]
pub struct Gate {
    sandbox: String,
    /// A new password, which ends the old one's sign-ins
    #[arg(long, required_unless_present = "access")]
    password: Option<String>,
    #[arg(long, value_parser = ["public", "password", "links"])]
    access: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        let call = async |method, sandbox: &str, tail: &str, body| {
            client.call(method, &format!("{}/{tail}", client.sandbox(sandbox).await?), body).await
        };
        let act = async |sandbox: String, action: &str, body| {
            let waiting = spinner("Waiting");
            let answer = call(Method::POST, &sandbox, action, body).await?;
            drop(waiting);
            client.say(&answer, inspect::state(&answer["sandbox"]))
        };
        match self {
            Self::Exec(exec) => return Ok(exit_code(exec.run(client).await)),
            Self::Shell(shell) => return Ok(exit_code(shell.run(client).await)),
            Self::Create(create) => show(client, &create.run(client).await?),
            Self::Up(up) => show(client, &up.run(client).await?),
            Self::List(filters) => filters.list(client).await,
            Self::Show(One { sandbox }) => show(client, &client.get(&client.sandbox(&sandbox).await?).await?),
            Self::Cp { from, to, recursive: _ } => copy::copy(client, &from, &to).await,
            Self::Files { sandbox, path } => inspect::files(client, &sandbox, &path).await,
            Self::Logs(logs) => logs.run(client).await,
            Self::Jobs(One { sandbox }) => {
                client.table(&call(Method::GET, &sandbox, "jobs", Value::Null).await?, "items", inspect::JOB)
            }
            Self::Kill { sandbox, job, signal } => {
                call(Method::POST, &sandbox, &format!("jobs/{}/kill", segment(&job)), json!({ "signal": signal }))
                    .await
                    .map(drop)
            }
            Self::Share(share) => share.run(client).await,
            Self::Gate(Gate { sandbox, password, access }) => {
                if password.is_some() {
                    call(Method::PUT, &sandbox, "preview-password", json!({ "password": password })).await?;
                }
                let rules = call(Method::PUT, &sandbox, "preview-access", json!({ "access": access })).await?;
                client.say(&rules, cell(&rules, "/preview_access"))
            }
            Self::Label { sandbox, changes } => relabel(client, &sandbox, &changes).await,
            Self::Events { sandbox } => inspect::events(client, sandbox).await,
            Self::Fork { sandbox, name, ports, command } => {
                let original = client.get(&client.sandbox(&sandbox).await?).await?;
                if original["sandbox"]["backend"] == "process"
                    && ports.is_none()
                    && !items(&original, "routes").is_empty()
                {
                    bail!(
                        "on the process backend the fork would take the original's port; give it --port and a command"
                    );
                }
                let copying = spinner("Copying the files");
                let body = json!({
                    "name": name, "unique_name": true, "lifecycle": "workspace", "ports": ports,
                    "command": command.as_deref().map(exec::argv),
                });
                let fork = call(Method::POST, &sandbox, "fork", body).await?;
                drop(copying);
                show(client, &fork)
            }
            Self::Rollback { sandbox, snapshot } => {
                let id = client.sandbox(&sandbox).await?.replace("/v1/sandboxes/", "");
                let own =
                    client.get(&format!("/v1/sandbox-snapshots?page_size=100&status=ready&sandbox_id={id}")).await?;
                let snapshot = id_among(items(&own, "snapshots"), "label", &snapshot)?.unwrap_or(snapshot);
                act(id, "rollback", json!({ "snapshot_id": snapshot })).await
            }
            Self::Sleep { sandbox, depth } => act(sandbox, "sleep", json!({ "depth": depth })).await,
            Self::Extend { sandbox, seconds } => act(sandbox, "extend-timeout", json!({ "extra_secs": seconds })).await,
            Self::Pause(One { sandbox }) => act(sandbox, "pause", Value::Null).await,
            Self::Park(One { sandbox }) => act(sandbox, "park", Value::Null).await,
            Self::Resume(One { sandbox }) => act(sandbox, "resume", Value::Null).await,
            Self::Restart(One { sandbox }) => act(sandbox, "restart", Value::Null).await,
            Self::Stop(One { sandbox }) => act(sandbox, "stop", Value::Null).await,
            Self::Delete { sandboxes, no_wait } => delete(client, &sandboxes, !no_wait).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn exit_code(outcome: Result<i64>) -> ExitCode {
    match outcome {
        Ok(code) => u8::try_from(code).unwrap_or(NOT_RUN).into(),
        Err(error) => {
            eprintln!("wakegate: {error:#}");
            NOT_RUN.into()
        }
    }
}

impl Share {
    async fn run(self, client: &Client) -> Result<()> {
        let sandbox = client.sandbox(&self.sandbox).await?;
        let links = format!("{sandbox}/preview-link");
        if let Some(id) = self.revoke {
            return client.call(Method::DELETE, &format!("{links}/{}", segment(&id)), Value::Null).await.map(drop);
        }
        if self.list {
            let mut all = client.get(&links).await?;
            // Temps has these times in seconds, and all others in milliseconds.
            for link in all["links"].as_array_mut().into_iter().flatten().filter(|_| !client.prints_json) {
                link["expires_at"] = link["expires_at"].as_i64().map(|seconds| seconds * 1000).into();
            }
            return client.table(
                &all,
                "links",
                &[("id", "/id"), ("port", "/port"), ("single use", "/single_use"), ("expires", "/expires_at")],
            );
        }
        let body =
            json!({ "port": self.port, "path": self.path, "ttl_seconds": self.ttl, "single_use": self.single_use });
        let link = client.call(Method::POST, &links, body).await?;
        client.say(&link, cell(&link, "/url"))
    }
}

async fn relabel(client: &Client, sandbox: &str, changes: &[String]) -> Result<()> {
    let path = client.sandbox(sandbox).await?;
    let current = client.get(&path).await?["sandbox"].take();
    let mut labels = current["labels"].as_object().cloned().unwrap_or_default();
    for change in changes {
        match (change.split_once('='), change.strip_suffix('-')) {
            (Some((key, value)), _) => drop(labels.insert(key.to_owned(), value.into())),
            (None, Some(key)) => drop(labels.remove(key)),
            (None, None) => bail!("{change:?} is neither KEY=VALUE nor KEY-"),
        }
    }
    let body = json!({ "labels": labels, "labelsRevision": current["labelsRevision"] });
    let answer = client.call(Method::PUT, &format!("{path}/labels"), body).await?;
    client.say(&answer, cell(&answer, "/sandbox/labels"))
}

async fn delete(client: &Client, sandboxes: &[String], waits: bool) -> Result<()> {
    for sandbox in sandboxes {
        let mut receipt = client.call(Method::DELETE, &client.sandbox(sandbox).await?, Value::Null).await?;
        let deleting = spinner("Deleting");
        while waits && receipt["status"] != "completed" {
            tokio::time::sleep(Duration::from_millis(50)).await;
            receipt = client.get(&format!("/v1/deletions/{}", cell(&receipt, "/id"))).await?;
        }
        drop(deleting);
        client.say(
            &receipt,
            format!("{} {sandbox}", if receipt["status"] == "completed" { "deleted" } else { "deleting" }),
        )?;
    }
    Ok(())
}
