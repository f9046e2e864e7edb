//! Finds an image, and pulls it if the engine lacks it.

use std::collections::HashMap;

use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::models::ImageInspect;
use bollard::query_parameters::{CreateImageOptions, InspectImageOptions};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;
use tokio::time::{Duration, Instant};
use wakegate_lifecycle::backend::{BackendError, Progress, Result};

use super::engine::{failed, found};

/// The name under which `docker login` files Docker Hub's credentials.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
const REFUSALS: [&str; 4] = ["manifest unknown", "unauthorized", "denied", "no basic auth credentials"];
const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn ensure(docker: &bollard::Docker, reference: &str, progress: Progress<'_>) -> Result<ImageInspect> {
    if let Some(image) = local(docker, reference).await? {
        return Ok(image);
    }
    pull(docker, reference, progress).await.map_err(|error| explain(reference, error))?;
    local(docker, reference)
        .await?
        .ok_or_else(|| BackendError::PullFailed(format!("{reference:?} vanished after its pull")))
}

pub(super) async fn local(docker: &bollard::Docker, reference: &str) -> Result<Option<ImageInspect>> {
    found(docker.inspect_image(reference, None::<InspectImageOptions>).await).map_err(|error| explain(reference, error))
}

async fn pull(docker: &bollard::Docker, reference: &str, progress: Progress<'_>) -> std::result::Result<(), Error> {
    tracing::info!(image = reference, "pulling");
    progress(0, 0);
    let options = CreateImageOptions { from_image: Some(with_tag(reference)), ..Default::default() };
    let mut updates = docker.create_image(Some(options), None, credentials(registry(reference).to_owned()).await);
    let mut layers = HashMap::<String, (u64, u64)>::new();
    let mut logged = Instant::now();
    while let Some(update) = updates.try_next().await? {
        let (Some(layer), Some(detail)) = (update.id, update.progress_detail) else { continue };
        let bytes = |count: Option<i64>| count.unwrap_or(0).unsigned_abs();
        let (done, size) = layers.entry(layer).or_default();
        match update.status.as_deref() {
            Some("Downloading") => (*done, *size) = (bytes(detail.current), bytes(detail.total)),
            _ => *done = *size,
        }
        let (done, total) = layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
        progress(done, total);
        if logged.elapsed() >= LOG_PROGRESS_EVERY {
            logged = Instant::now();
            tracing::info!(image = reference, done_mib = done >> 20, total_mib = total >> 20, "pulling");
        }
    }
    tracing::info!(image = reference, "pulled");
    Ok(())
}

/// A wrong name or password is the caller's to mend. Anything else may pass.
fn explain(reference: &str, error: Error) -> BackendError {
    let refused =
        |reason| BackendError::Refused { field: "image", reason: format!("cannot get {reference:?}: {reason}") };
    match error {
        Error::DockerResponseServerError { status_code: 400..=404, message } => refused(message),
        // Engines pass some of the registry's refusals on as a failure of their own.
        Error::DockerResponseServerError { message, .. } if REFUSALS.iter().any(|words| message.contains(words)) => {
            refused(message)
        }
        Error::InvalidRequestPathError { .. } => refused("that is not the name of an image".to_owned()),
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
            BackendError::PullFailed(format!("cannot pull the image {reference:?}: {message}"))
        }
        error => failed("pull the image")(error),
    }
}

/// What `docker login` stored for the registry. A credential helper is a program, so this blocks.
async fn credentials(registry: String) -> Option<DockerCredentials> {
    let serveraddress = Some(registry.clone());
    let stored = tokio::task::spawn_blocking(move || docker_credential::get_credential(&registry)).await.ok()?;
    let base = DockerCredentials { serveraddress, ..DockerCredentials::default() };
    match stored {
        Ok(DockerCredential::IdentityToken(token)) => Some(DockerCredentials { identitytoken: Some(token), ..base }),
        Ok(DockerCredential::UsernamePassword(username, password)) => {
            Some(DockerCredentials { username: Some(username), password: Some(password), ..base })
        }
        Err(CredentialRetrievalError::CredentialDecodingError | CredentialRetrievalError::MalformedHelperResponse) => {
            tracing::warn!(registry = base.serveraddress, "the stored Docker credentials are damaged; pulling without");
            None
        }
        Err(_) => None,
    }
}

/// Without a tag, the engine pulls every tag that the repository has.
fn with_tag(reference: &str) -> String {
    let last_part = reference.rsplit('/').next().unwrap_or(reference);
    if last_part.contains([':', '@']) { reference.to_owned() } else { format!("{reference}:latest") }
}

fn registry(reference: &str) -> &str {
    match reference.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_names_one_tag_at_one_registry() {
        for (reference, pulled, at) in [
            ("node", "node:latest", DOCKER_HUB),
            ("node:26", "node:26", DOCKER_HUB),
            ("team/app@sha256:ab", "team/app@sha256:ab", DOCKER_HUB),
            ("docker.io/team/app", "docker.io/team/app:latest", DOCKER_HUB),
            ("localhost:5000/app", "localhost:5000/app:latest", "localhost:5000"),
            ("registry.example/a/b:1", "registry.example/a/b:1", "registry.example"),
        ] {
            assert_eq!((with_tag(reference).as_str(), registry(reference)), (pulled, at));
        }
    }
}
