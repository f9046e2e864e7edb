//! The sign-in form's endpoint.

use std::time::SystemTime;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{LOCATION, SET_COOKIE};
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::timeout;
use wakegate_lifecycle::Access;

use super::{attempt, audience, cookie, provenance};
use crate::limits::{FORM_TIMEOUT, MAX_FORM_BYTES};
use crate::pages;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::{OWN_PATHS, Visit};

pub(crate) const LOGIN_PATH: &str = "/__wakegate/login";

pub(crate) async fn login(visit: &Visit<'_>, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    let (head, body) = request.into_parts();
    let form = match head.method {
        Method::POST => read_form(body).await?,
        Method::GET | Method::HEAD => bytes::Bytes::new(),
        _ => return Err(Refusal::LoginMethod),
    };
    let next = field(&form, "next").or_else(|| field(head.uri.query()?.as_bytes(), "next")).unwrap_or_default();
    let next = on_this_host(&next);

    let access = visit.sandbox.record().access.clone();
    let hash = match access {
        Access::Password(hash) => hash,
        Access::Public => return Ok(pages::bare(StatusCode::SEE_OTHER, [(LOCATION, next.to_owned())])),
        Access::Links => return Err(Refusal::Private),
    };
    if head.method != Method::POST {
        let mut form = Refusal::NeedsPassword.respond(true, next);
        *form.status_mut() = StatusCode::OK;
        return Ok(form);
    }
    // Another site could otherwise use up its visitors' tries, or guess from their addresses.
    if !provenance::is_trusted(visit, &head.method, &head.headers) {
        return Ok(Refusal::ForeignForm.respond(true, next));
    }

    let gateway = &visit.visitor.worker.gateway;
    let password = field(&form, "password").unwrap_or_default();
    if let Err(denied) = gateway.verifier.sign_in(&hash, &attempt(visit, &password)).await {
        return Ok(Refusal::from(denied).respond(true, next));
    }
    let expires = SystemTime::now() + gateway.session_lifetime;
    let session = gateway.verifier.keys().issue_session(audience(visit), hash.fingerprint(), expires);
    let cookie = cookie::set_session(visit.visitor.scheme(), &session, gateway.session_lifetime);
    Ok(pages::bare(StatusCode::SEE_OTHER, [(LOCATION, next.to_owned()), (SET_COOKIE, cookie)]))
}

async fn read_form(body: Incoming) -> Result<bytes::Bytes, Refusal> {
    match timeout(FORM_TIMEOUT, Limited::new(body, MAX_FORM_BYTES).collect()).await {
        Ok(Ok(form)) => Ok(form.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Refusal::FormTooLarge),
        _ => Err(Refusal::Malformed("The form did not arrive whole.")),
    }
}

fn field(form: &[u8], name: &str) -> Option<String> {
    form_urlencoded::parse(form).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// `next` if it is a path of the app's, else `/`. Browsers read a backslash as a slash and skip tabs and line ends, so
/// each of those could hide a `//host`.
fn on_this_host(next: &str) -> &str {
    let path = next.split('?').next().unwrap_or_default();
    let is_local = path.starts_with('/')
        && !path.starts_with("//")
        && !path.starts_with(OWN_PATHS)
        && !path.contains('\\')
        && !next.contains(|c: char| c.is_control() || c.is_whitespace());
    if is_local { next } else { "/" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_never_leaves_the_host() {
        for kept in ["/", "/a/%2F/b?x=//y&z=a\\b#top", "/é"] {
            assert_eq!(on_this_host(kept), kept);
        }
        for hostile in [
            "",
            "evil.test",
            "https://evil.test",
            "//evil.test",
            "/\\evil.test",
            "/\t/evil.test",
            " //evil.test",
            "/\n/e",
            LOGIN_PATH,
        ] {
            assert_eq!(on_this_host(hostile), "/", "{hostile:?}");
        }
    }
}
