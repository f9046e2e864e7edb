use wakegate_agent::AgentError;

use crate::backend::BackendError;
use crate::{Port, State, StoreError};

/// Why an operation on a sandbox failed. The messages are for its owner, not for visitors.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the sandbox is {}", .0.name())]
    WrongState(State),
    #[error("this server has no backend {wanted:?}; it offers: {offered}")]
    UnknownBackend { wanted: String, offered: String },
    #[error("the sandbox has no password; set one first")]
    NoPassword,
    #[error("a sandbox has at most {0} {1}")]
    TooMany(usize, &'static str),
    #[error("there is no such {0}")]
    NotFound(&'static str),
    #[error("{0}")]
    Conflict(String),
    /// The request is well made, but what it refers to will not do.
    #[error("{0}")]
    Unusable(String),
    #[error("source: {0}")]
    Source(#[from] wakegate_sources::SourceError),
    /// The output may hold secrets, so it is no part of the message.
    #[error("{reason}")]
    DidNotStart { reason: String, output: String },
    #[error("the sandbox could not be woken; the server's log says why")]
    CannotWake,
    #[error("the server was restarted meanwhile")]
    ServerRestarted,
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error("{0}")]
    CannotStart(AgentError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Keys(#[from] wakegate_auth::KeysError),
    #[error(transparent)]
    Busy(#[from] wakegate_auth::Busy),
    #[error("the operation was cut short")]
    Interrupted(#[from] tokio::task::JoinError),
}

impl Error {
    /// For an insert of something, such as "a project", whose name must be unique.
    pub(crate) fn taken(what: &'static str) -> impl Fn(sqlx::Error) -> Self {
        move |error| match error.as_database_error() {
            Some(cause) if cause.is_unique_violation() => Self::Conflict(format!("name: {what} has this name already")),
            _ => error.into(),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

/// Why a running sandbox's app takes no connection. The messages give away nothing that a visitor may not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("The sandbox runs no command, so nothing listens on port {0}.")]
    NoCommand(Port),
    #[error("The app's command exited with code {0}.")]
    Exited(i32),
    #[error("The app listens on another port, not on port {0}.")]
    OtherPort(Port),
    #[error("Port {0} is held by a program outside the sandbox.")]
    PortTaken(Port),
    #[error("The app is running, but has not accepted a connection on port {0} in time.")]
    TooSlow(Port),
}
