use std::process::ExitCode;

use anyhow::{Result, bail};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::broadcast::{self, error::RecvError};
use wakegate_backends::docker::Docker;
use wakegate_lifecycle::{Depth, Notice};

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
