//! One error body that suits every client: Temps reads `title` and `detail`, and the Vercel SDKs read `error`.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use wakegate_agent::AgentError;
use wakegate_lifecycle::backend::BackendError;
use wakegate_lifecycle::{Error, State};

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) code: Code,
    pub(crate) message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Invalid,
    Unauthorized,
    NotFound,
    SandboxNotFound,
    MethodNotAllowed,
    WrongState,
    TooLarge,
    UnusableNode,
    Internal,
    Unavailable,
}

impl ApiError {
    pub(crate) fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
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
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::WrongState(State::Destroyed) => Self::no_sandbox(),
            Error::WrongState(_) => Self::new(Code::WrongState, error),
            Error::NoPassword => Self::field("access", error),
            Error::TooMany(..) => Self::new(Code::Invalid, error),
            Error::NoSuchLink => Self::new(Code::NotFound, error),
            Error::Backend(BackendError::Refused { field, reason }) => Self::field(field, reason),
            Error::CannotStart(AgentError::Refused(reason)) => Self::field("command", reason),
            Error::UnknownBackend { .. }
            | Error::Backend(BackendError::Unavailable(_) | BackendError::PullFailed(_))
            | Error::Busy(_) => Self::new(Code::Unavailable, error),
            Error::Backend(_) | Error::CannotStart(_) | Error::Store(_) | Error::Keys(_) | Error::Interrupted(_) => {
                Self::new(Code::Internal, error)
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code, title) = match self.code {
            Code::Invalid => (StatusCode::BAD_REQUEST, "invalid_request", "Invalid Request"),
            Code::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized", "Unauthorized"),
            Code::NotFound => (StatusCode::NOT_FOUND, "not_found", "Not Found"),
            Code::SandboxNotFound => (StatusCode::NOT_FOUND, "sandbox_not_found", "Sandbox Not Found"),
            Code::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "Method Not Allowed"),
            Code::WrongState => (StatusCode::CONFLICT, "wrong_state", "Wrong State"),
            Code::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", "Body Too Large"),
            Code::UnusableNode => (StatusCode::UNPROCESSABLE_ENTITY, "unusable_node", "Unusable Node"),
            Code::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal", "Operation Failed"),
            Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", "Unavailable"),
        };
        let request_id = format!("req_{:016x}", u64::from_be_bytes(wakegate_auth::random_bytes()));
        if status.is_server_error() {
            tracing::error!(request_id, message = ?self.message, "an API call failed");
        }
        let body = json!({
            "title": title,
            "status": status.as_u16(),
            "detail": self.message,
            "error": { "code": code, "message": self.message, "requestId": request_id },
        });
        let headers =
            [(CONTENT_TYPE, "application/problem+json"), (HeaderName::from_static("x-request-id"), &request_id)];
        let challenge = (self.code == Code::Unauthorized).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (status, headers, challenge, Json(body)).into_response()
    }
}
