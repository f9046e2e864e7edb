use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::broadcast::{self, error::RecvError};
use wakegate_backends::docker::Docker;
use wakegate_backends::memory;
use wakegate_lifecycle::{Depth, Descent, Notice};

use super::{say, signalled};
use crate::config::{BackendName, Config, Loaded};
use crate::data_dir::ADMIN_TOKEN;
use crate::server::{Server, docker_options};

pub(crate) async fn serve(loaded: &Loaded) -> Result<ExitCode> {
    let config = &loaded.config;
    crate::log::start(config.log_level.into());
    let interrupted = signalled([SignalKind::interrupt(), SignalKind::terminate()])?;
    // A server outlives its terminal.
    let _hangups = signal(SignalKind::hangup())?;
    check_default_backend(config).await?;
    let server = Server::start(loaded, None).await?;
    tokio::spawn(log_changes(server.sandboxes.notices()));
    server.sandboxes.start_descent(descent(config));

    let router = wakegate_api::router(server.sandboxes.clone(), server.data_dir.admin_token()?);
    let address = config.api.listen.0;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|error| loaded.blame("api.listen", format_args!("cannot listen on {address}: {error}")))?;

    say!("Previews  *.{} on https://{}", config.domain, server.https);
    if let Some(http) = server.http {
        say!("Redirect  http://{http}");
    }
    say!("API       http://{} (token in {})", listener.local_addr()?, server.data_dir.path(ADMIN_TOKEN).display());
    tokio::select! {
        _ = axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router) => {}
        () = interrupted => tracing::info!("exiting on a signal; the sandboxes live on"),
    }
    server.close().await;
    Ok(ExitCode::SUCCESS)
}

/// `run` and `demo` have none: their one command lasts as long as they do.
fn descent(config: &Config) -> Descent {
    let lifecycle = &config.lifecycle;
    let unless_zero = |delay: Duration| (!delay.is_zero()).then_some(delay);
    let min_free_percent = lifecycle.min_free_memory_percent.0;
    Descent {
        page_out_after: unless_zero(lifecycle.page_out_after_secs.seconds()),
        stop_after: unless_zero(lifecycle.stop_after_secs.seconds()),
        is_memory_short: Box::new(move || memory::is_short(min_free_percent)),
    }
}

/// An engine that is down may come up later, so only a missing protection stops the start.
async fn check_default_backend(config: &Config) -> Result<()> {
    if config.backends.default == BackendName::Docker {
        match Docker::report_on(docker_options(config, "")).await {
            Ok(report) if !report.limits_pids && config.backends.docker.pids_limit.0 > 0 => {
                bail!(Docker::NO_PIDS_LIMIT)
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "the default backend is not available"),
        }
    }
    Ok(())
}

async fn log_changes(mut notices: broadcast::Receiver<Notice>) {
    loop {
        match notices.recv().await {
            Ok(Notice::Changed { id, to, took, .. }) => {
                tracing::info!(sandbox = ?id, depth = to.depth().map(Depth::as_str), ?took, "{}", to.name());
            }
            Ok(Notice::Pulling { .. }) | Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}
