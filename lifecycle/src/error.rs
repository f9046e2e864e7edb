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
    #[error("the sandbox has no such link")]
    NoSuchLink,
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
