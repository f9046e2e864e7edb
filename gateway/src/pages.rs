//! Renders the gateway's own responses. A page is one document, with nothing to fetch from anywhere.

use std::borrow::Cow;

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::{Response, StatusCode};

use crate::gate::{Framing, SEC_FETCH_DEST, embed};
use crate::own::LOGIN;
use crate::reply::Reply;
use crate::request::Visit;

/// A longer `next` could overflow the form once it is encoded, so it travels in the form's URL instead.
const MAX_NEXT_IN_FORM: usize = 1024;

pub(crate) struct Message {
    pub(crate) status: StatusCode,
    pub(crate) title: &'static str,
    pub(crate) text: Cow<'static, str>,
    pub(crate) icon: Icon,
    pub(crate) action: Action,
}

pub(crate) enum Icon {
    Lock,
    Sunrise,
    Moon,
    Search,
    Warning,
}

/// What the page offers the visitor.
pub(crate) enum Action {
    SignIn {
        failed: bool,
    },
    /// Posts the secret of a share link.
    Redeem,
    /// Posts to the sandbox's other ports, and moves on.
    Relay(Vec<Errand>),
    SignOut,
    NewTab,
    Wait,
    Retry,
    Nothing,
}

pub(crate) struct Errand {
    pub(crate) url: String,
    pub(crate) ticket: String,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    message: &'a Message,
    /// Whether a visitor who cannot sign in here should be offered a new tab.
    in_frame: bool,
    next: &'a str,
    form_action: &'a str,
    next_in_form: bool,
    nonce: &'a str,
}

impl Message {
    pub(crate) fn notice(title: &'static str, text: &'static str, icon: Icon, action: Action) -> Self {
        Self { status: StatusCode::OK, title, text: text.into(), icon, action }
    }
}

/// Whether a person will see the response as a page.
pub(crate) fn is_navigation(headers: &HeaderMap) -> bool {
    match headers.get(SEC_FETCH_DEST) {
        Some(destination) => matches!(destination.as_bytes(), b"document" | b"iframe" | b"frame"),
        None => headers.get(ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/html")),
    }
}

/// `next` is where signing in leads.
pub(crate) fn html(message: &Message, visit: Option<&Visit<'_>>, next: &str) -> Response<Reply> {
    let framing = visit.map_or(Framing::None, |visit| visit.framing);
    let takes_input = matches!(message.action, Action::SignIn { .. } | Action::Redeem | Action::SignOut);
    // No cookie would last in a foreign frame, so a form there could only come round again.
    if framing == Framing::Foreign
        && (takes_input || message.status == StatusCode::UNAUTHORIZED)
        && !matches!(message.action, Action::NewTab)
    {
        let offer = Message::notice(
            "This preview is private",
            "It cannot be shown inside this page.",
            Icon::Lock,
            Action::NewTab,
        );
        return html(&Message { status: message.status, ..offer }, visit, next);
    }

    let nonce = BASE64_STANDARD.encode(wakegate_auth::random_bytes::<12>());
    let mut policy = format!(
        "default-src 'none'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'; img-src data:; base-uri 'none'; connect-src 'self'"
    );
    if let Action::Relay(errands) = &message.action {
        policy.extend(errands.iter().flat_map(|errand| [" ", &errand.url]));
    }
    if let Some(visit) = visit.filter(|_| takes_input) {
        policy.extend(["; ", &embed::frame_ancestors(visit)]);
    }
    let next = if wakegate_auth::is_local_path(next) { next } else { "/" };
    let next_in_form = next.len() <= MAX_NEXT_IN_FORM;
    let form_action = match next_in_form {
        true => LOGIN.to_owned(),
        false => format!("{LOGIN}?next={}", String::from_iter(form_urlencoded::byte_serialize(next.as_bytes()))),
    };
    let page = Page {
        message,
        in_frame: framing != Framing::None,
        next,
        form_action: &form_action,
        next_in_form,
        nonce: &nonce,
    };
    let headers = [(CONTENT_TYPE, "text/html; charset=utf-8".to_owned()), (CONTENT_SECURITY_POLICY, policy)];
    bare(message.status, headers).map(|_| page.to_string().into())
}

pub(crate) fn json(message: &Message, code: &str) -> Response<Reply> {
    let text = format!("{}. {}", message.title, message.text);
    let body = serde_json::json!({ "error": { "code": code, "message": text } });
    bare(message.status, [(CONTENT_TYPE, "application/json".to_owned())]).map(|_| format!("{body}\n").into())
}

/// A response with no body. It stands at the app's URLs, so nothing may cache it.
pub(crate) fn bare<const N: usize>(status: StatusCode, extra: [(HeaderName, String); N]) -> Response<Reply> {
    let mut response = Response::new(Reply::default());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    headers.extend(extra.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::try_from(value).ok()?))));
    response
}
