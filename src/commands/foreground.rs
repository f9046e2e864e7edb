//! One gated workspace for as long as a terminal stays open. Everything is removed afterwards.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use secrecy::ExposeSecret;
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::SignalKind;
use tokio::sync::broadcast::{self, error::RecvError};
use wakegate_agent::protocol::JobId;
use wakegate_auth::Password;
use wakegate_backends::docker::Docker;
use wakegate_lifecycle::{
    Action, Blueprint, Class, Depth, Domain, Logged, Notice, Outcome, Owner, Port, PreviewHost, Sandbox, Scheme, Site,
    Spec, State,
};

use super::{say, signalled};
use crate::config::{self, Address, BackendName, Within};
use crate::data_dir::CA_CERTIFICATE;
use crate::server::{Foreground, Server};

const LOOK_FOR_PORT_EVERY: Duration = Duration::from_millis(50);
const WATCH_PORTS_FOR: Duration = Duration::from_secs(60);
/// Node's debugger, which opens before the app does and must never be what gets the link.
const DEBUGGER_PORT: u16 = 9229;

#[derive(Args)]
pub(crate) struct LinkOptions {
    /// The password, of 8 to 256 characters [default: a random one]
    #[arg(long, value_name = "P")]
    password: Option<String>,
    /// The link's host is one label under this [default: preview.localhost]
    #[arg(long)]
    domain: Option<Domain>,
    /// Where to serve HTTPS [default: a free port on 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", value_parser = |text: &str| Address::try_from(text.to_owned()))]
    https: Option<Address>,
    /// Keep the local CA in this folder, so that trusting it once is enough [default: a new CA each time]
    #[arg(long, value_name = "DIR")]
    ca_dir: Option<PathBuf>,
}

/// What to run.
pub(super) struct Job {
    pub(super) blueprint: Blueprint,
    pub(super) port: Option<Port>,
    pub(super) idle_timeout: Duration,
    pub(super) work_dir: Option<PathBuf>,
}

/// Exits with the command's own code, if the command ends first.
pub(super) async fn run(options: LinkOptions, job: Job) -> Result<ExitCode> {
    crate::log::start(tracing::Level::WARN);
    let interrupted = signalled([SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()])?;
    let password = options.password.as_deref().map(Password::new).transpose().context("--password")?;
    let password = password.unwrap_or_else(Password::generate);
    let in_docker = job.blueprint.image.is_some();
    let scratch = tempfile::Builder::new().prefix("wakegate-").tempdir().context("cannot make a temporary folder")?;
    let settings = settings(&options, scratch.path(), in_docker).await?;
    let foreground = Foreground { work_dir: job.work_dir.as_deref(), ca_dir: options.ca_dir.as_deref() };
    let server = Server::start(&settings, Some(foreground)).await?;
    let ca = options.ca_dir.as_deref().unwrap_or(scratch.path()).join(CA_CERTIFICATE);

    let reporter = tokio::spawn(report(server.sandboxes.notices(), job.idle_timeout));
    let outcome = tokio::select! {
        outcome = preview(&server, job, password, &ca) => outcome,
        () = interrupted => {
            say!("\nStopping");
            Ok(ExitCode::SUCCESS)
        }
    };
    reporter.abort();

    for sandbox in server.sandboxes.all() {
        // A stop first, so that the app gets its signal and its grace.
        let _ = sandbox.act(Action::Stop).await;
        if sandbox.record().state != State::Destroyed {
            sandbox.act(Action::Destroy).await.context("cannot remove the sandbox")?;
        }
    }
    if in_docker {
        server.docker.remove_network().await?;
    }
    server.close().await;
    outcome
}

/// `WAKEGATE_` variables apply, apart from those that would tie this run to a server's state or listeners.
async fn settings(options: &LinkOptions, scratch: &Path, in_docker: bool) -> Result<config::Loaded> {
    let mut loaded = config::load(None)?;
    let config = &mut loaded.config;
    config.data_dir = scratch.to_owned();
    config.tls = config::Tls::default();
    config.domain = options.domain.clone().unwrap_or_else(|| config.domain.clone());
    config.gateway.https = options.https.unwrap_or(Address::loopback(0));
    config.gateway.http = config.domain.as_str().ends_with(".localhost").then_some(Address::loopback(0));
    config.backends.default = if in_docker { BackendName::Docker } else { BackendName::Process };
    config.backends.process.enabled = true;
    config.backends.docker.network = scratch.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if in_docker && !Docker::report_on(crate::server::docker_options(config, "")).await?.limits_pids {
        say!("Docker cannot limit processes on this host, so the container has no such limit.");
        config.backends.docker.pids_limit = Within(0);
    }
    Ok(loaded)
}

async fn preview(server: &Server, job: Job, password: Password, ca: &Path) -> Result<ExitCode> {
    let spec = Spec {
        idle_timeout: job.idle_timeout,
        ports: Some(job.port.into_iter().collect()),
        password: Some(password.clone()),
        blueprint: job.blueprint,
        ..Spec::new(Owner::admin(), Class::Workspace)
    };
    let sandbox = server.sandboxes.create(spec).await?;
    ensure!(
        !sandbox.record().provision.program.argv.is_empty(),
        "the image has no command of its own; give one after --"
    );
    // A task of its own, so that the app's last words still show during the stop.
    let ended = tokio::spawn(show_output(sandbox.clone()));
    let announce = async |port| {
        sandbox.add_port(port).await?;
        show_link(server, PreviewHost { sandbox: sandbox.record().id, port }, &password, ca, job.idle_timeout);
        anyhow::Ok(())
    };
    let code = tokio::select! {
        biased;
        Err(error) = link_the_app(&sandbox, job.port, announce) => return Err(error),
        code = ended => code??,
    };
    if sandbox.record().ports.is_empty() {
        say!("The command ended without opening a port.");
    }
    Ok(code)
}

/// Until the command is over.
async fn show_output(sandbox: Arc<Sandbox>) -> Result<ExitCode> {
    let (mut log, mut stdout) = (sandbox.job_log(JobId::main(), true), tokio::io::stdout());
    loop {
        match log.next().await? {
            // A closed pipe must not end the app.
            Logged::Output(chunk) => drop((stdout.write_all(&chunk.bytes).await, stdout.flush().await)),
            Logged::End(Outcome::Exited(exit)) => {
                return Ok(u8::try_from(exit.code).map_or(ExitCode::FAILURE, ExitCode::from));
            }
            Logged::End(_) => bail!("the sandbox has stopped"),
        }
    }
}

/// Announces the app's port, and again if a likelier one opens soon after, since a helper's may come first.
async fn link_the_app(
    sandbox: &Arc<Sandbox>,
    given: Option<Port>,
    announce: impl AsyncFn(Port) -> Result<()>,
) -> Result<()> {
    let record = Arc::clone(&sandbox.record());
    // One that the image exposes, else the lowest: helpers tend to take theirs from the ephemeral range.
    let rank = |port: &Port| (!record.provision.exposed_ports.contains(port), *port);
    if let Some(port) = given {
        announce(port).await?;
    }
    // An app that is slow to start must not be frozen before it has a link.
    let mut lease = sandbox.try_lease().filter(|_| given.is_none());
    let (mut linked, mut warned, mut since) = (given, false, Instant::now());
    while linked.is_none() || since.elapsed() < WATCH_PORTS_FOR {
        let listeners = sandbox.app_status().await.map(|status| status.listeners.clone()).unwrap_or_default();
        let open = listeners
            .iter()
            .filter_map(|listener| Port::new(listener.address.port()))
            .filter(|port| port.get() != DEBUGGER_PORT);
        if let Some(port) = open.chain(linked).min_by_key(rank).filter(|port| given.is_none() && linked != Some(*port))
        {
            announce(port).await?;
            (linked, since) = (Some(port), Instant::now());
            lease.take();
        }
        let is_exposed = |address: SocketAddr| Port::new(address.port()) == linked && !address.ip().is_loopback();
        if !warned && record.image.is_none() && listeners.iter().any(|listener| is_exposed(listener.address)) {
            warned = true;
            say!(
                "Warning: the app listens on more than 127.0.0.1, so the network can reach it without the password.\n"
            );
        }
        tokio::time::sleep(if linked.is_none() { LOOK_FOR_PORT_EVERY } else { LOOK_FOR_PORT_EVERY * 10 }).await;
    }
    Ok(())
}

fn show_link(server: &Server, host: PreviewHost, password: &Password, ca: &Path, idle_timeout: Duration) {
    let site = server.sandboxes.site();
    let (url, password) = (site.url(host), password.expose_secret());
    let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let ca = quote(&ca.to_string_lossy());

    say!("\n  Link      {url}/");
    if let Some(http) = server.http {
        say!(
            "  Plain     {}/  (needs no trust step)",
            Site { scheme: Scheme::Http, port: http.port(), ..site.clone() }.url(host)
        );
    }
    say!("  Password  {password}\n");
    say!("  curl --cacert {ca} -H {} {url}/\n", quote(&format!("X-Wakegate-Password: {password}")));
    say!("The HTTPS link is signed by a local CA that can speak only for {}. To trust it:", site.domain);
    say!("  Chrome    chrome://certificate-manager > Local certificates > Installed by you > Import {ca}");
    say!("  Firefox   Settings > Privacy & Security > View Certificates > Authorities > Import {ca}");
    say!("\nIt sleeps after {} s without a request. Ctrl-C ends it.\n", idle_timeout.as_secs());
}

async fn report(mut notices: broadcast::Receiver<Notice>, idle_timeout: Duration) {
    let mut pull: Option<ProgressBar> = None;
    loop {
        match notices.recv().await {
            Ok(Notice::Pulling { done, total }) => {
                let bar = pull.get_or_insert_with(pull_bar);
                bar.set_length(total);
                bar.set_position(done);
            }
            Ok(Notice::Changed { from, to, took, .. }) => {
                pull = None;
                let millis = took.as_secs_f64() * 1000.0;
                match (from, to) {
                    (State::Running, State::Sleeping(Depth::Frozen)) => {
                        say!("asleep  frozen in {millis:.2} ms, after {} s idle", idle_timeout.as_secs());
                    }
                    (State::Sleeping(_), State::Running) => say!("awake   woke in {millis:.2} ms"),
                    _ => {}
                }
            }
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}

fn pull_bar() -> ProgressBar {
    say!("Pulling the image");
    let style = ProgressStyle::with_template("{bar:40} {bytes} of {total_bytes}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(0).with_style(style)
}
