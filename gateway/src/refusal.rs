//! Every answer that the gateway gives in the app's place: its status, its stable code and its words.

use std::borrow::Cow;
use std::time::Duration;

use hyper::header::{ALLOW, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use wakegate_auth::Denied;
use wakegate_lifecycle::{Access, Problem, Record, State, Unreachable};

use crate::pages::{self, Action, Icon, Message};
use crate::reply::Reply;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Malformed(&'static str),
    FormTooLarge,
    LoginMethod,
    NotFound,

    NeedsPassword,
    WrongPassword,
    Throttled(Duration),
    /// Gated, with no password that gets in.
    Private,
    /// The sign-in form was posted from another site.
    ForeignForm,

    Waking,
    /// For traffic that may not wake the sandbox.
    Asleep,
    Suspended,
    Failed,
    Crowded,
    WakeFailed,

    App(Problem),
    BadResponse(&'static str),
    NoResponse,
}

impl Refusal {
    /// For a request that was let in, and then overtaken by a change to its sandbox.
    pub(crate) fn revoked(record: &Record) -> Self {
        match (record.state, &record.access) {
            (State::Parked(_) | State::Failed | State::Destroying | State::Destroyed, _) | (_, Access::Public) => {
                Unreachable::Suspended(record.state).into()
            }
            (_, Access::Password(_)) => Self::NeedsPassword,
            (_, Access::Links) => Self::Private,
        }
    }

    /// A page for a browser's navigation, else JSON. Signing in on the page leads to `next`.
    pub(crate) fn respond(&self, as_page: bool, next: &str) -> Response<Reply> {
        let message = self.message();
        let mut response = if as_page { pages::html(&message, next) } else { pages::json(&message) };
        let headers = response.headers_mut();
        if message.status == StatusCode::UNAUTHORIZED {
            // RFC 9110, 15.5.2, demands a challenge. Browsers know no such scheme, so they show the page.
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Wakegate"));
        }
        match self {
            Self::Throttled(wait) => headers.insert(RETRY_AFTER, whole_seconds(*wait).into()),
            Self::Waking | Self::Crowded => headers.insert(RETRY_AFTER, 1.into()),
            Self::LoginMethod => headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD, POST")),
            _ => None,
        };
        response
    }

    fn message(&self) -> Message {
        use StatusCode as S;
        const LOCKED: &str = "This preview needs a password";
        const NOT_ANSWERING: &str = "The app is not answering";
        let (status, code, title, text): (_, _, _, Cow<'static, str>) = match self {
            Self::Malformed(reason) => (S::BAD_REQUEST, "bad_request", "Bad request", (*reason).into()),
            Self::FormTooLarge => {
                (S::PAYLOAD_TOO_LARGE, "form_too_large", "Bad request", "The form is too large.".into())
            }
            Self::LoginMethod => {
                (S::METHOD_NOT_ALLOWED, "method_not_allowed", "Bad request", "Sign in with a POST.".into())
            }
            Self::NotFound => (
                S::NOT_FOUND,
                "not_found",
                "No preview here",
                "The link may be mistyped, or the preview may have been removed.".into(),
            ),
            Self::NeedsPassword => (
                S::UNAUTHORIZED,
                "password_required",
                LOCKED,
                "Sign in with a browser, or send the password in the X-Wakegate-Password header.".into(),
            ),
            Self::WrongPassword => (S::UNAUTHORIZED, "wrong_password", LOCKED, "That password is not right.".into()),
            Self::Throttled(wait) => (
                S::TOO_MANY_REQUESTS,
                "too_many_attempts",
                LOCKED,
                format!("Too many wrong passwords. Try again in {} s.", whole_seconds(*wait)).into(),
            ),
            Self::Private => {
                (S::UNAUTHORIZED, "private", "This preview is private", "Ask its owner for access.".into())
            }
            Self::ForeignForm => {
                (S::FORBIDDEN, "foreign_form", LOCKED, "That form came from another site. Sign in here instead.".into())
            }
            Self::Waking => (
                S::SERVICE_UNAVAILABLE,
                "waking",
                "Waking up",
                "This preview is starting. The page will continue by itself.".into(),
            ),
            Self::Asleep => (
                S::SERVICE_UNAVAILABLE,
                "asleep",
                "This preview is asleep",
                "Hot reload does not wake it. Reload the page.".into(),
            ),
            Self::Suspended => (
                S::CONFLICT,
                "suspended",
                "This preview is suspended",
                "It will be back when its owner resumes it.".into(),
            ),
            Self::Failed => (
                S::CONFLICT,
                "failed",
                "This preview has ended",
                "Its sandbox stopped unexpectedly. Ask its owner for a new link.".into(),
            ),
            Self::Crowded => (
                S::SERVICE_UNAVAILABLE,
                "crowded",
                "This preview is busy",
                "Too many requests are waiting. Try again in a moment.".into(),
            ),
            Self::WakeFailed => (
                S::BAD_GATEWAY,
                "wake_failed",
                "This preview could not start",
                "The reason is in the gateway's log.".into(),
            ),
            Self::App(problem @ Problem::TooSlow(_)) => {
                (S::GATEWAY_TIMEOUT, "app_not_ready", NOT_ANSWERING, problem.to_string().into())
            }
            Self::App(problem) => (S::BAD_GATEWAY, "app_not_listening", NOT_ANSWERING, problem.to_string().into()),
            Self::BadResponse(reason) => (S::BAD_GATEWAY, "bad_app_response", NOT_ANSWERING, (*reason).into()),
            Self::NoResponse => (
                S::GATEWAY_TIMEOUT,
                "app_timeout",
                NOT_ANSWERING,
                "It took the request, but sent no response in time.".into(),
            ),
        };
        let (icon, action) = match self {
            Self::NeedsPassword => (Icon::Lock, Action::SignIn { failed: false }),
            Self::WrongPassword | Self::Throttled(_) | Self::ForeignForm => {
                (Icon::Lock, Action::SignIn { failed: true })
            }
            Self::Private => (Icon::Lock, Action::Nothing),
            Self::Waking => (Icon::Sunrise, Action::Wait),
            Self::Asleep | Self::Suspended => (Icon::Moon, Action::Retry),
            Self::NotFound => (Icon::Search, Action::Nothing),
            _ if status.is_server_error() => (Icon::Warning, Action::Retry),
            _ => (Icon::Warning, Action::Nothing),
        };
        Message { status, code, title, text, icon, action }
    }
}

fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
}

impl From<Denied> for Refusal {
    fn from(denied: Denied) -> Self {
        match denied {
            Denied::Wrong => Self::WrongPassword,
            Denied::Throttled(wait) => Self::Throttled(wait),
            Denied::Busy => Self::Crowded,
        }
    }
}

impl From<Unreachable> for Refusal {
    fn from(unreachable: Unreachable) -> Self {
        match unreachable {
            Unreachable::Suspended(State::Destroying | State::Destroyed) => Self::NotFound,
            Unreachable::Suspended(State::Failed) => Self::Failed,
            Unreachable::Suspended(_) => Self::Suspended,
            Unreachable::Crowded => Self::Crowded,
            Unreachable::WakeFailed => Self::WakeFailed,
            Unreachable::App(problem) => Self::App(problem),
        }
    }
}
