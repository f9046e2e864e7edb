//! Follows the engine's events, so that what someone does to a container by hand is noticed at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bollard::query_parameters::EventsOptions;
use futures_util::TryStreamExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;
use wakegate_lifecycle::backend::{Hint, Result};
use wakegate_lifecycle::{SandboxId, Timestamp};

use super::container::{INSTALLATION_LABEL, SANDBOX_LABEL};
use super::engine::{Engine, failed};
use super::instance::Running;

const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// Longer than `docker stop` waits, so that a container is not frozen again while it shuts down.
const SIGNAL_SETTLES_AFTER: Duration = Duration::from_secs(15);

pub(super) async fn follow(engine: Arc<Engine>, installation: String, hints: UnboundedSender<Hint>) {
    let mut missed_some = false;
    while !hints.is_closed() {
        if let Err(error) = follow_once(&engine, &installation, &hints, missed_some).await {
            tracing::debug!(%error, "no events from Docker");
        }
        missed_some = true;
        sleep(RECONNECT_AFTER).await;
    }
}

async fn follow_once(
    engine: &Engine,
    installation: &str,
    hints: &UnboundedSender<Hint>,
    missed_some: bool,
) -> Result<()> {
    // The engine replays from here, which covers the moment until the stream is open.
    let since = Some((Timestamp::now().0 / 1000).to_string());
    let docker = engine.client().await?;
    if missed_some {
        docker.ping().await.map_err(failed("answer"))?;
        let _ = hints.send(Hint::Everything);
    }
    let filters = Some(HashMap::from([
        ("type".to_owned(), vec!["container".to_owned()]),
        ("label".to_owned(), vec![format!("{INSTALLATION_LABEL}={installation}")]),
        ("event".to_owned(), ["start", "die", "pause", "unpause", "kill"].map(str::to_owned).into()),
    ]));
    let mut events = docker.events(Some(EventsOptions { since, until: None, filters }));
    while let Some(event) = events.try_next().await.map_err(failed("report events"))? {
        let labels = event.actor.and_then(|actor| actor.attributes).unwrap_or_default();
        let Some(id) = labels.get(SANDBOX_LABEL).and_then(|id| SandboxId::parse(id)) else { continue };
        if event.action.as_deref() == Some("kill") {
            tokio::spawn(let_signal_in(docker.clone(), id, hints.clone()));
        } else {
            let _ = hints.send(Hint::Sandbox(id));
        }
    }
    Ok(())
}

/// A signal waits for a thaw, and whoever sent it does not know that the container is frozen.
async fn let_signal_in(docker: bollard::Docker, id: SandboxId, hints: UnboundedSender<Hint>) {
    if let Ok(Some(running)) = Running::inspect(&docker, id).await
        && running.direct_freeze().is_some_and(|freezer| freezer.thaw().is_ok())
    {
        sleep(SIGNAL_SETTLES_AFTER).await;
        let _ = hints.send(Hint::Sandbox(id));
    }
}
