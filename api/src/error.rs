//! One error body that suits every client: Temps reads `title` and `detail`, and the Vercel SDKs read `error`.

use std::fmt::Display;

use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;
use wakegate_agent::AgentError;
use wakegate_agent::protocol::FileFault;
use wakegate_lifecycle::backend::BackendError;
use wakegate_lifecycle::{Error, State};
use wakegate_sources::SourceError;

pub(crate) type Answer<T> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub(crate) code: Code,
    pub(crate) message: String,
    pub(crate) output: Option<String>,
}

/// The SDKs repeat a call that gets a 5xx. So whatever would fail again, or may have had an effect, gets a 4xx.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Invalid,
    InputClosed,
    Unauthorized,
    Forbidden,
    NotFound,
    SandboxNotFound,
    FileNotFound,
    MethodNotAllowed,
    WrongState,
    Parked,
    Conflict,
    Lost,
    Stopped,
    TooLarge,
    Unusable,
    UnusableNode,
    DidNotStart,
    Internal,
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ErrorBody {
    title: &'static str,
    status: u16,
    detail: String,
    error: Summary,
    /// The last output of a setup or a command that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    code: &'static str,
    message: String,
    request_id: String,
}

impl ApiError {
    pub(crate) fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string(), output: None }
    }

    pub(crate) fn field(name: &str, reason: impl Display) -> Self {
        Self::new(Code::Invalid, format_args!("{name}: {reason}"))
    }

    pub(crate) fn required(name: &str) -> Self {
        Self::field(name, "is required")
    }

    pub(crate) fn no_sandbox() -> Self {
        Self::new(Code::SandboxNotFound, "there is no sandbox with this id")
    }

    pub(crate) fn summary(&self) -> Summary {
        let request_id = format!("req_{:016x}", u64::from_be_bytes(wakegate_auth::random_bytes()));
        Summary { code: self.code.describe().1, message: self.message.clone(), request_id }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::WrongState(State::Destroyed) => return Self::no_sandbox(),
            Error::NoPassword => return Self::field("access", error),
            Error::Backend(BackendError::Refused { field, reason }) => return Self::field(field, reason),
            Error::CannotStart(AgentError::Refused(reason)) => return Self::field("command", reason),
            Error::DidNotStart { output, .. } => {
                return Self { output: Some(output.clone()), ..Self::new(Code::DidNotStart, &error) };
            }
            Error::WrongState(State::Parked(_)) => {
                return Self::new(Code::Parked, format_args!("{error}; resume it first"));
            }
            Error::WrongState(_) | Error::Agent(AgentError::Gone) => Code::WrongState,
            Error::TooMany(..) | Error::Source(SourceError::Refused(_)) | Error::Agent(AgentError::Refused(_)) => {
                Code::Invalid
            }
            Error::NotFound(_) | Error::Agent(AgentError::NoSuchJob) => Code::NotFound,
            Error::Conflict(_) => Code::Conflict,
            Error::Source(SourceError::TooLarge(_)) => Code::TooLarge,
            Error::Agent(AgentError::InputClosed) => Code::InputClosed,
            Error::Agent(AgentError::File(file)) => match file.fault {
                FileFault::Missing => Code::FileNotFound,
                FileFault::TooLarge => Code::TooLarge,
                FileFault::Other => Code::Invalid,
            },
            Error::Unusable(_) | Error::Agent(_) | Error::Backend(BackendError::TooLarge(_)) => Code::Unusable,
            Error::UnknownBackend { .. }
            | Error::Backend(BackendError::Unavailable(_) | BackendError::PullFailed(_))
            | Error::CannotWake
            | Error::Busy(_) => Code::Unavailable,
            Error::Backend(_)
            | Error::CannotStart(_)
            | Error::Source(SourceError::Io(_))
            | Error::ServerRestarted
            | Error::Store(_)
            | Error::Keys(_)
            | Error::Interrupted(_) => Code::Internal,
        };
        Self::new(code, error)
    }
}

impl Code {
    fn describe(self) -> (StatusCode, &'static str, &'static str) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_request", "Invalid Request"),
            Self::InputClosed => (StatusCode::BAD_REQUEST, "command_stdin_unavailable", "Input Closed"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized", "Unauthorized"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden", "Forbidden"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found", "Not Found"),
            Self::SandboxNotFound => (StatusCode::NOT_FOUND, "sandbox_not_found", "Sandbox Not Found"),
            Self::FileNotFound => (StatusCode::NOT_FOUND, "file_not_found", "File Not Found"),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "Method Not Allowed"),
            Self::WrongState | Self::Parked => (StatusCode::CONFLICT, "wrong_state", "Wrong State"),
            Self::Conflict => (StatusCode::CONFLICT, "conflict", "Conflict"),
            Self::Lost => (StatusCode::CONFLICT, "command_lost", "Command Lost"),
            Self::Stopped => (StatusCode::GONE, "sandbox_stopped", "Sandbox Stopped"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", "Body Too Large"),
            Self::Unusable => (StatusCode::UNPROCESSABLE_ENTITY, "unusable", "Unusable"),
            Self::UnusableNode => (StatusCode::UNPROCESSABLE_ENTITY, "unusable_node", "Unusable Node"),
            Self::DidNotStart => (StatusCode::UNPROCESSABLE_ENTITY, "did_not_start", "Did Not Start"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal", "Operation Failed"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", "Unavailable"),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let ((status, _, title), error) = (self.code.describe(), self.summary());
        if status.is_server_error() {
            tracing::error!(request_id = error.request_id, message = ?self.message, "an API call failed");
        }
        let headers = [
            (CONTENT_TYPE, "application/problem+json".to_owned()),
            (HeaderName::from_static("x-request-id"), error.request_id.clone()),
        ];
        let challenge = (self.code == Code::Unauthorized).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let body = ErrorBody {
            title,
            status: status.as_u16(),
            detail: self.message.clone(),
            error,
            output: self.output.clone(),
        };
        (status, headers, challenge, Extension(self), Json(body)).into_response()
    }
}
