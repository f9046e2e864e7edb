//! Renders the gateway's own responses. A page is one document, with nothing to fetch from anywhere.

use std::borrow::Cow;

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::{Response, StatusCode};

use crate::gate::{LOGIN_PATH, SEC_FETCH_DEST};
use crate::reply::Reply;

/// A longer `next` could overflow the form once it is encoded, so it travels in the form's URL instead.
const MAX_NEXT_IN_FORM: usize = 1024;

pub(crate) struct Message {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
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
    SignIn { failed: bool },
    Wait,
    Retry,
    Nothing,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    message: &'a Message,
    form_action: &'a str,
    next: Option<&'a str>,
    nonce: &'a str,
}

/// Whether a person will see the response as a page.
pub(crate) fn is_navigation(headers: &HeaderMap) -> bool {
    match headers.get(SEC_FETCH_DEST) {
        Some(destination) => matches!(destination.as_bytes(), b"document" | b"iframe" | b"frame"),
        None => headers.get(ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/html")),
    }
}

pub(crate) fn html(message: &Message, next: &str) -> Response<Reply> {
    let nonce = BASE64_STANDARD.encode(wakegate_auth::random_bytes::<12>());
    let (form_action, next) = match next.len() {
        ..=MAX_NEXT_IN_FORM => (LOGIN_PATH.to_owned(), Some(next)),
        _ => {
            (format!("{LOGIN_PATH}?next={}", String::from_iter(form_urlencoded::byte_serialize(next.as_bytes()))), None)
        }
    };
    let page = Page { message, form_action: &form_action, next, nonce: &nonce }.to_string();
    let policy = format!(
        "default-src 'none'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'"
    );
    let headers = [(CONTENT_TYPE, "text/html; charset=utf-8".to_owned()), (CONTENT_SECURITY_POLICY, policy)];
    bare(message.status, headers).map(|_| page.into())
}

pub(crate) fn json(message: &Message) -> Response<Reply> {
    let text = format!("{}. {}", message.title, message.text);
    let body = serde_json::json!({ "error": { "code": message.code, "message": text } });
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
