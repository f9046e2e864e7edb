//! The connection to the engine, and what its errors mean.

use bollard::errors::Error;
use tokio::sync::OnceCell;
use wakegate_lifecycle::backend::{BackendError, Result};

const USUAL_SOCKET: &str = "unix:///var/run/docker.sock";
/// Longer than the longest grace that a stop may have.
const CALL_TIMEOUT_SECS: u64 = 600;
const FIRST_CALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

pub(super) struct Engine {
    host: String,
    client: OnceCell<bollard::Docker>,
}

impl Engine {
    pub(super) fn new(host: Option<String>) -> Self {
        let from_environment = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        Self {
            host: host.or_else(from_environment).unwrap_or_else(|| USUAL_SOCKET.to_owned()),
            client: OnceCell::new(),
        }
    }

    pub(super) async fn client(&self) -> Result<&bollard::Docker> {
        self.client.get_or_try_init(|| self.connect()).await
    }

    async fn connect(&self) -> Result<bollard::Docker> {
        if !self.host.starts_with("unix://") {
            let reason = "the docker backend mounts its agent from this host, so it needs a local engine: set \
                          `host` under [backends.docker] to a unix:// socket";
            return Err(BackendError::Unavailable(reason.to_owned()));
        }
        let connect = async {
            let client =
                bollard::Docker::connect_with_unix(&self.host, CALL_TIMEOUT_SECS, bollard::API_DEFAULT_VERSION)?;
            let negotiated = tokio::time::timeout(FIRST_CALL_TIMEOUT, client.negotiate_version()).await;
            negotiated.unwrap_or(Err(Error::RequestTimeoutError))
        };
        connect.await.map_err(|error| {
            BackendError::Unavailable(format!(
                "cannot reach Docker at {} ({}). Start it, and let this user use its socket",
                self.host,
                root_cause(&error)
            ))
        })
    }
}

/// Makes "no such thing" a `None`.
pub(super) fn found<T>(outcome: std::result::Result<T, Error>) -> std::result::Result<Option<T>, Error> {
    match outcome {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Explains the failure of a call that was meant to `action`.
pub(super) fn failed(action: &'static str) -> impl Fn(Error) -> BackendError {
    move |error| match error {
        Error::DockerResponseServerError { message, .. } => {
            BackendError::Failed(format!("Docker cannot {action}: {message}"))
        }
        Error::HyperLegacyError { .. } | Error::RequestTimeoutError => {
            BackendError::Unavailable(format!("Docker does not answer: {}", root_cause(&error)))
        }
        error => BackendError::Failed(format!("Docker cannot {action}: {error}")),
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
