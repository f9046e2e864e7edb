//! Every answer that the gateway gives in the app's place: its status, its stable code and its words.

use std::borrow::Cow;
use std::time::Duration;

use hyper::header::{ALLOW, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use wakegate_auth::Denied;
use wakegate_lifecycle::{Problem, Record, State, Unreachable};

use crate::pages::{self, Action, Icon, Message};
use crate::reply::Reply;
use crate::request::Visit;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Malformed(&'static str),
    TooManyHeaders,
    FormTooLarge,
    FormMethod,
    Stalled,
    NotFound,

    WrongNetwork,
    NeedsPassword,
    WrongPassword,
    Throttled(Duration),
    /// Only share links get in.
    Private,
    DeadLink,
    /// The form was posted from another site.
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
    /// For a visitor with no credentials that count.
    pub(crate) fn locked(record: &Record) -> Self {
        if record.gate.active_password().is_some() { Self::NeedsPassword } else { Self::Private }
    }

    /// A page for a browser's navigation, else JSON.
    pub(crate) fn respond(&self, visit: &Visit<'_>) -> Response<Reply> {
        self.render(visit.wants_page, Some(visit), visit.target.path_and_query.as_str())
    }

    pub(crate) fn respond_unrouted(&self, wants_page: bool) -> Response<Reply> {
        self.render(wants_page, None, "/")
    }

    /// Always a page. Signing in on it leads to `next`.
    pub(crate) fn respond_to_form(&self, visit: &Visit<'_>, next: &str) -> Response<Reply> {
        self.render(true, Some(visit), next)
    }

    fn render(&self, as_page: bool, visit: Option<&Visit<'_>>, next: &str) -> Response<Reply> {
        let (status, code, title, text) = self.words();
        let (icon, action) = self.look(status);
        let message = Message { status, title, text, icon, action };
        let mut response = if as_page { pages::html(&message, visit, next) } else { pages::json(&message, code) };
        let headers = response.headers_mut();
        if status == StatusCode::UNAUTHORIZED {
            // RFC 9110, 15.5.2, demands a challenge. Browsers know no such scheme, so they show the page.
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Wakegate"));
        }
        match self {
            Self::Throttled(wait) => headers.insert(RETRY_AFTER, whole_seconds(*wait).into()),
            Self::Waking | Self::Crowded => headers.insert(RETRY_AFTER, 1.into()),
            Self::FormMethod => headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD, POST")),
            _ => None,
        };
        response
    }

    #[rustfmt::skip]
    fn words(&self) -> (StatusCode, &'static str, &'static str, Cow<'static, str>) {
        use StatusCode as S;
        const BAD: &str = "Bad request";
        const LOCKED: &str = "This preview needs a password";
        const PRIVATE: &str = "This preview is private";
        const NOT_ANSWERING: &str = "The app is not answering";
        match self {
            Self::Malformed(reason) => (S::BAD_REQUEST, "bad_request", BAD, (*reason).into()),
            Self::TooManyHeaders => (S::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_many_headers", BAD,
                "It has too many headers.".into()),
            Self::FormTooLarge => (S::PAYLOAD_TOO_LARGE, "form_too_large", BAD, "The form is too large.".into()),
            Self::FormMethod => (S::METHOD_NOT_ALLOWED, "method_not_allowed", BAD, "Send the form by POST.".into()),
            Self::Stalled => (S::REQUEST_TIMEOUT, "stalled", BAD, "Its body stopped arriving.".into()),
            Self::NotFound => (S::NOT_FOUND, "not_found", "No preview here",
                "The link may be mistyped, or the preview may have been removed.".into()),

            Self::WrongNetwork => (S::FORBIDDEN, "network_not_allowed", PRIVATE,
                "It cannot be opened from your network.".into()),
            Self::NeedsPassword => (S::UNAUTHORIZED, "password_required", LOCKED,
                "Sign in with a browser, or send the password in the X-Wakegate-Password header.".into()),
            Self::WrongPassword => (S::UNAUTHORIZED, "wrong_password", LOCKED, "That password is not right.".into()),
            Self::Throttled(wait) => (S::TOO_MANY_REQUESTS, "too_many_attempts", LOCKED,
                format!("Too many wrong passwords. Try again in {} s.", whole_seconds(*wait)).into()),
            Self::Private => (S::UNAUTHORIZED, "link_required", PRIVATE, "Ask its owner for a share link.".into()),
            Self::DeadLink => (S::UNAUTHORIZED, "dead_link", "This link does not work",
                "It may be incomplete, expired, revoked or already used. Ask for a new one.".into()),
            Self::ForeignForm => (S::FORBIDDEN, "foreign_form", PRIVATE,
                "That form came from another site, so it was ignored.".into()),

            Self::Waking => (S::SERVICE_UNAVAILABLE, "waking", "Waking up",
                "This preview is starting. The page will continue by itself.".into()),
            Self::Asleep => (S::SERVICE_UNAVAILABLE, "asleep", "This preview is asleep",
                "Bots, monitors and hot reload do not wake it. Open it in a browser.".into()),
            Self::Suspended => (S::CONFLICT, "suspended", "This preview is suspended",
                "It will be back when its owner resumes it.".into()),
            Self::Failed => (S::CONFLICT, "failed", "This preview has ended",
                "Its sandbox stopped unexpectedly. Ask its owner for a new link.".into()),
            Self::Crowded => (S::SERVICE_UNAVAILABLE, "crowded", "This preview is busy",
                "Too many requests are waiting. Try again in a moment.".into()),
            Self::WakeFailed => (S::BAD_GATEWAY, "wake_failed", "This preview could not start",
                "The reason is in the gateway's log.".into()),

            Self::App(problem @ Problem::TooSlow(_)) => (S::GATEWAY_TIMEOUT, "app_not_ready", NOT_ANSWERING,
                problem.to_string().into()),
            Self::App(problem) => (S::BAD_GATEWAY, "app_not_listening", NOT_ANSWERING, problem.to_string().into()),
            Self::BadResponse(reason) => (S::BAD_GATEWAY, "bad_app_response", NOT_ANSWERING, (*reason).into()),
            Self::NoResponse => (S::GATEWAY_TIMEOUT, "app_timeout", NOT_ANSWERING,
                "It took the request, but sent no response in time.".into()),
        }
    }

    fn look(&self, status: StatusCode) -> (Icon, Action) {
        match self {
            Self::NeedsPassword => (Icon::Lock, Action::SignIn { failed: false }),
            Self::WrongPassword | Self::Throttled(_) => (Icon::Lock, Action::SignIn { failed: true }),
            Self::Private | Self::DeadLink | Self::WrongNetwork | Self::ForeignForm => (Icon::Lock, Action::Nothing),
            Self::Waking => (Icon::Sunrise, Action::Wait),
            Self::Asleep | Self::Suspended => (Icon::Moon, Action::Retry),
            Self::NotFound => (Icon::Search, Action::Nothing),
            _ if status.is_server_error() => (Icon::Warning, Action::Retry),
            _ => (Icon::Warning, Action::Nothing),
        }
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
