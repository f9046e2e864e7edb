//! `exec` and `logs`. Input and output pass byte for byte.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use indicatif::ProgressBar;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::client::{Client, Refusal, segment};
use crate::print::cell;

/// As base64, this fits a request.
const INPUT_CHUNK_BYTES: usize = 512 << 10;

#[derive(Args)]
pub struct Exec {
    sandbox: String,
    /// Print the job's id, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Do not pass standard input on. A terminal's never is
    #[arg(short = 'n', long)]
    no_stdin: bool,
    #[command(flatten)]
    env: Variables,
    /// [default: the work directory]
    #[arg(long)]
    cwd: Option<String>,
    /// Run as root
    #[arg(long)]
    sudo: bool,
    /// Kill it after this long
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// A program and its arguments, or one shell line in quotes
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

#[derive(Args)]
pub struct Logs {
    sandbox: String,
    /// A job's id, or setup [default: the supervised command]
    job: Option<String>,
    /// Go on until the command ends. This wakes nothing
    #[arg(short, long)]
    follow: bool,
}

#[derive(Args)]
pub(super) struct Variables {
    /// A variable. A bare NAME takes its value from here, which keeps a secret off the command line
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Variables from a .env file. A $ in it stays as it is
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
}

pub(super) enum Destination {
    OwnStreams,
    /// Standard error, above a spinner.
    Above(ProgressBar),
}

impl Variables {
    pub(super) fn read(&self) -> Result<Option<BTreeMap<String, String>>> {
        let mut all = BTreeMap::new();
        if let Some(file) = &self.env_file {
            let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
            // The library would take `$word` in a password for a variable. No value can hold NUL, so that stands in.
            let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('$', "\0");
            for (number, pair) in (1..).zip(dotenvy::from_read_iter(text.as_bytes())) {
                // Its error quotes the line, which may be a secret.
                let hint = "is not NAME=VALUE; quote a value with spaces";
                let (name, value) = pair.map_err(|_| anyhow!("{}: variable {number} {hint}", file.display()))?;
                all.insert(name, value.replace('\0', "$"));
            }
        }
        for text in &self.env {
            let own =
                || std::env::var(text).map(|value| (text.clone(), value)).with_context(|| format!("--env {text}"));
            all.extend([text
                .split_once('=')
                .map_or_else(own, |(name, value)| Ok((name.to_owned(), value.to_owned())))?]);
        }
        Ok((self.env_file.is_some() || !all.is_empty()).then_some(all))
    }
}

/// One word with a space in it is a shell line.
pub(super) fn argv(words: &[String]) -> Vec<&str> {
    match words {
        [line] if line.contains(char::is_whitespace) => vec!["sh", "-c", line],
        words => words.iter().map(String::as_str).collect(),
    }
}

impl Exec {
    /// Returns the command's exit code.
    pub(super) async fn run(self, client: &Client) -> Result<i64> {
        let (path, argv) = (client.sandbox(&self.sandbox).await?, argv(&self.command));
        let passes_input = !self.no_stdin && !self.detach && !io::stdin().is_terminal();
        let body = json!({
            "command": argv[0], "args": argv[1..], "cwd": self.cwd, "env": self.env.read()?, "sudo": self.sudo,
            "timeout_secs": self.timeout, "attachStdin": passes_input, "wait": !self.detach, "logs": true, "binary": true,
        });
        let mut records =
            client.stream(client.request(Method::POST, &format!("{path}/cmd")).json(&body)).await?.lines();
        let started = next(&mut records).await?.context("the server started no command")?;
        let id = cell(&started, "/command/id");
        if self.detach {
            return client.say(&started, id).map(|()| 0);
        }

        let job = format!("{path}/cmd/{id}");
        let mut gathered = client.prints_json.then(|| [Vec::new(), Vec::new()]);
        let finished = async {
            let lost_touch =
                || format!("the connection broke; `wakegate sandbox logs -f {} {id}` has the rest", self.sandbox);
            loop {
                let record = next(&mut records)
                    .await
                    .map_err(|error| if error.is::<io::Error>() { anyhow!(lost_touch()) } else { error })?;
                let mut record = record.with_context(lost_touch)?;
                match (&mut gathered, output_in(&record)?) {
                    (_, None) => return anyhow::Ok(record["command"].take()),
                    (Some(all), Some((is_error, bytes))) => all[usize::from(is_error)].extend(bytes),
                    (None, Some((is_error, bytes))) => Destination::OwnStreams.write(is_error, &bytes)?,
                }
            }
        };
        let outcome = tokio::select! {
            finished = finished => finished,
            Err(error) = pass_input(client, &job), if passes_input => Err(error),
            Err(error) = pass_signals(client, &job) => Err(error),
        };
        // As in a local pipeline, such as one that ends in `head`.
        if outcome.as_ref().is_err_and(|error| error.is::<io::Error>()) {
            return client.call(Method::POST, &format!("{job}/kill"), json!({ "signal": "PIPE" })).await.map(|_| 141);
        }
        let mut finished = outcome?;
        if let Some([stdout, stderr]) = gathered.map(|all| all.map(String::from_utf8_lossy_owned)) {
            (finished["stdout"], finished["stderr"]) = (stdout.into(), stderr.into());
            client.print(&finished, [])?;
        } else if finished["timedOut"] == true {
            eprintln!("wakegate: the command was killed at its timeout");
        }
        finished["exitCode"].as_i64().context("the command has no exit code")
    }
}

impl Logs {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let (path, job) = (client.sandbox(&self.sandbox).await?, segment(self.job.as_deref().unwrap_or("main")));
        if !client.prints_json {
            return print_log(client, &path, &job, self.follow, Destination::OwnStreams).await;
        }
        let request = client.request(Method::GET, &format!("{path}/cmd/{job}/logs?follow={}", self.follow));
        Ok(tokio::io::copy_buf(&mut client.stream(request).await?, &mut tokio::io::stdout()).await.map(drop)?)
    }
}

pub(super) async fn print_log(client: &Client, sandbox: &str, job: &str, follow: bool, to: Destination) -> Result<()> {
    let request = client.request(Method::GET, &format!("{sandbox}/cmd/{job}/logs?binary=true&follow={follow}"));
    let mut records = client.stream(request).await?.lines();
    while let Some(record) = next(&mut records).await? {
        if let Some((is_error, bytes)) = output_in(&record)? {
            to.write(is_error, &bytes)?;
        }
    }
    Ok(())
}

async fn next(records: &mut Lines<impl AsyncBufRead + Unpin>) -> Result<Option<Value>> {
    Ok(records.next_line().await?.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// Whether it is for standard error, and the bytes.
fn output_in(record: &Value) -> Result<Option<(bool, Vec<u8>)>> {
    match record["stream"].as_str() {
        None => Ok(None),
        Some("error") => bail!("{}", cell(record, "/data/message")),
        Some(stream) => {
            Ok(Some((stream == "stderr", BASE64_STANDARD.decode(record["data"].as_str().unwrap_or_default())?)))
        }
    }
}

impl Destination {
    pub(super) fn write(&self, is_error: bool, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::OwnStreams if is_error => io::stderr().write_all(bytes),
            Self::OwnStreams => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Above(spinner) => spinner.suspend(|| io::stderr().write_all(bytes)),
        }
    }
}

/// From a thread of its own: a read on the runtime's would keep the program from ending.
pub(super) fn standard_input() -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel(8);
    std::thread::spawn(move || {
        let mut buffer = vec![0; INPUT_CHUNK_BYTES / 8];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    receiver
}

async fn pass_input(client: &Client, job: &str) -> Result<()> {
    let mut input = standard_input();
    loop {
        let mut chunks = Vec::new();
        let close = input.recv_many(&mut chunks, 8).await == 0;
        let body = json!({ "data": BASE64_STANDARD.encode(chunks.concat()), "close": close });
        match client.call(Method::POST, &format!("{job}/stdin"), body).await {
            // A command need not read all of it.
            Err(error) if error.downcast_ref().is_some_and(|it: &Refusal| it.code == "command_stdin_unavailable") => {
                return Ok(());
            }
            Err(error) => return Err(error),
            Ok(_) if close => return Ok(()),
            Ok(_) => {}
        }
    }
}

/// The first is passed on, the second kills the command, and the third gives up on it.
async fn pass_signals(client: &Client, job: &str) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    for count in 0.. {
        let name = tokio::select! {
            _ = interrupt.recv() => "INT",
            _ = terminate.recv() => "TERM",
        };
        if count == 2 {
            break;
        }
        let (client, kill) = (client.clone(), format!("{job}/kill"));
        tokio::spawn(
            async move { client.call(Method::POST, &kill, json!({ "signal": name, "force": count == 1 })).await },
        );
    }
    bail!("interrupted; the command may still be running")
}
