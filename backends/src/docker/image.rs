//! Finds an image, and pulls it if the engine lacks it.
//!
//! The engine gives any image that it has to anyone who knows its name. So an account other than the operator's gets
//! one only by a pull with its own login, which costs a look at the manifest when the layers are there.

use std::collections::HashMap;

use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::models::ImageInspect;
use bollard::query_parameters::{CreateImageOptions, InspectImageOptions};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tokio::time::{Duration, Instant};
use wakegate_lifecycle::backend::{BackendError, Progress, Pull, Result, registry_of};

use super::engine::{failed, found};

/// The name under which `docker login` files Docker Hub's credentials.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";
const REFUSALS: [&str; 4] = ["manifest unknown", "unauthorized", "denied", "no basic auth credentials"];
const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(5);
/// How long an image that was pulled with no login is taken to be public still.
const PUBLIC_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Images {
    /// By reference: the image's id, and when it was pulled.
    public: Mutex<HashMap<String, (Option<String>, Instant)>>,
}

impl Images {
    pub(super) async fn ensure(
        &self,
        docker: &bollard::Docker,
        reference: &str,
        rights: &Pull,
        progress: Progress<'_>,
    ) -> Result<ImageInspect> {
        let present = local(docker, reference).await?;
        // One that was built here has no registry to ask.
        let is_stale =
            |image: &ImageInspect| rights.refresh && image.repo_digests.as_ref().is_some_and(|all| !all.is_empty());
        let is_allowed = |image: &ImageInspect| rights.is_operator || self.is_public(reference, image);
        if let Some(image) = present.as_ref().filter(|image| is_allowed(image) && !is_stale(image)) {
            return Ok(image.clone());
        }
        let credentials = credentials(reference, rights).await;
        let is_anonymous = credentials.is_none();
        match (pull(docker, reference, credentials, progress).await.map_err(|error| explain(reference, error)), present)
        {
            (Err(BackendError::Refused { .. }), Some(image)) if rights.is_operator => return Ok(image),
            (pulled, _) => pulled?,
        }
        let vanished = || BackendError::PullFailed(format!("{reference:?} vanished after its pull"));
        let image = local(docker, &with_tag(reference)).await?.ok_or_else(vanished)?;
        if is_anonymous {
            let mut public = self.public.lock();
            public.retain(|_, (_, at)| at.elapsed() < PUBLIC_FOR);
            public.insert(reference.to_owned(), (image.id.clone(), Instant::now()));
        }
        Ok(image)
    }

    fn is_public(&self, reference: &str, image: &ImageInspect) -> bool {
        self.public.lock().get(reference).is_some_and(|(id, at)| *id == image.id && at.elapsed() < PUBLIC_FOR)
    }
}

pub(super) async fn local(docker: &bollard::Docker, reference: &str) -> Result<Option<ImageInspect>> {
    found(docker.inspect_image(reference, None::<InspectImageOptions>).await).map_err(|error| explain(reference, error))
}

async fn pull(
    docker: &bollard::Docker,
    reference: &str,
    credentials: Option<DockerCredentials>,
    progress: Progress<'_>,
) -> std::result::Result<(), Error> {
    tracing::info!(image = reference, "pulling");
    progress(0, 0);
    let options = CreateImageOptions { from_image: Some(with_tag(reference)), ..Default::default() };
    let mut updates = docker.create_image(Some(options), None, credentials);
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

async fn credentials(reference: &str, rights: &Pull) -> Option<DockerCredentials> {
    match &rights.login {
        Some(login) => Some(DockerCredentials {
            username: Some(login.username.expose_secret().to_owned()),
            password: Some(login.password.expose_secret().to_owned()),
            serveraddress: Some(registry(reference)),
            ..DockerCredentials::default()
        }),
        None if rights.is_operator => stored_credentials(registry(reference)).await,
        None => None,
    }
}

/// What `docker login` stored for the registry. A credential helper is a program, so this blocks.
async fn stored_credentials(registry: String) -> Option<DockerCredentials> {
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

fn registry(reference: &str) -> String {
    Some(registry_of(reference)).filter(|host| host != "docker.io").unwrap_or_else(|| DOCKER_HUB.to_owned())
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
            assert_eq!((with_tag(reference).as_str(), registry(reference).as_str()), (pulled, at));
        }
    }
}
