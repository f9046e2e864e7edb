//! The name that an app is addressed by. `docs/proxy.md` has what real apps make of each choice.
//!
//! No one name suits all. Production apps build links from `Host`, and need the public name. Dev servers refuse any
//! host that is not on their list, and need localhost. So the public name is tried first, and a port whose app refuses
//! it but takes localhost is addressed as localhost from then on. The gateway has checked the real host itself.

use hyper::body::Incoming;
use hyper::header::{HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, ORIGIN, REFERER, SERVER};
use hyper::{Response, StatusCode};
use wakegate_lifecycle::{HostHabit, HostHeader};

use super::headers::ascii;
use super::webpack;
use crate::refusal::Refusal;
use crate::request::Visit;

const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// After this many refusals that localhost did not cure, the app is taken to mean them.
const MAX_DOUBTS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    Public,
    /// The public name, with a second try as localhost if the app refuses it.
    OnTrial,
    /// For a first request that cannot be tried twice: localhost, with the public name in `X-Forwarded-Host`.
    Cautious,
    Localhost,
}

impl Style {
    /// `is_local_kind` is for what only ever talks to localhost, and `is_safe` for what may be sent twice.
    pub(super) fn choose(visit: &Visit<'_>, is_local_kind: bool, is_safe: bool) -> Self {
        match (visit.sandbox.record().rules.host_header, habit(visit)) {
            (HostHeader::Public, _) => Self::Public,
            (HostHeader::Localhost, _) | (_, HostHabit::Localhost) => Self::Localhost,
            _ if is_local_kind => Self::Localhost,
            (_, HostHabit::Unknown | HostHabit::Public { doubts: ..MAX_DOUBTS }) if is_safe => Self::OnTrial,
            (_, HostHabit::Unknown) => Self::Cautious,
            (_, HostHabit::Public { .. }) => Self::Public,
        }
    }

    /// Frameworks compare `Origin` with the host and the scheme, so all of these must tell one story. A foreign
    /// `Origin` is never mapped, and fails that comparison as it should.
    pub(super) fn apply(self, visit: &Visit<'_>, headers: &mut HeaderMap) {
        let public = &visit.target.authority;
        let (host, forwarded_host, scheme) = match self {
            Self::Public | Self::OnTrial => (public.clone(), public.clone(), visit.visitor.scheme().as_str()),
            Self::Cautious | Self::Localhost => {
                let local = ascii(format!("localhost:{}", visit.target.host.port));
                localise(visit, headers.get_mut(REFERER));
                match (self, localise(visit, headers.get_mut(ORIGIN))) {
                    (_, true) => (local.clone(), local, "http"),
                    (Self::Cautious, false) => (local, public.clone(), visit.visitor.scheme().as_str()),
                    (_, false) => (local.clone(), local, visit.visitor.scheme().as_str()),
                }
            }
        };
        headers.insert(HOST, host);
        headers.insert(X_FORWARDED_HOST, forwarded_host);
        headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static(scheme));
    }
}

/// Rewrites a URL of the sandbox's own as the app knows it. Returns whether it was one.
fn localise(visit: &Visit<'_>, url: Option<&mut HeaderValue>) -> bool {
    let Some((host, url)) = url.and_then(|url| Some((visit.own_host_at(url.as_bytes())?, url))) else { return false };
    let path = split_url(url.as_bytes()).map_or(&[][..], |(_, path)| path);
    HeaderValue::from_bytes(&[format!("http://localhost:{}", host.port).as_bytes(), path].concat())
        .map(|local| *url = local)
        .is_ok()
}

/// Whether this could be an app's way of refusing a host. Some refuse a WebSocket with no HTTP at all.
pub(super) fn may_be_refusal(visit: &Visit<'_>, outcome: Result<&Response<Incoming>, &Refusal>) -> bool {
    match outcome {
        Ok(response) => {
            matches!(
                response.status(),
                StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN | StatusCode::MISDIRECTED_REQUEST
            ) || webpack::may_be_refusal(response)
        }
        Err(refusal) => visit.target.websocket.is_some() && matches!(refusal, Refusal::BadResponse(_)),
    }
}

pub(super) fn learn_accepted<B>(visit: &Visit<'_>, response: &Response<B>) {
    if habit(visit) == HostHabit::Unknown {
        // Django's dev server may take any host, but believes no X-Forwarded-Proto, so an https Origin fails its forms.
        let is_django =
            response.headers().get(SERVER).is_some_and(|server| server.as_bytes().starts_with(b"WSGIServer"));
        learn(visit, if is_django { HostHabit::Localhost } else { HostHabit::Public { doubts: 0 } });
    }
}

pub(super) fn learn_doubt(visit: &Visit<'_>) {
    let doubts = match habit(visit) {
        HostHabit::Public { doubts } => doubts,
        HostHabit::Unknown | HostHabit::Localhost => 0,
    };
    learn(visit, HostHabit::Public { doubts: doubts.saturating_add(1) });
}

/// `Localhost` is final, so that a request that was already under way cannot undo it.
pub(super) fn learn(visit: &Visit<'_>, habit: HostHabit) {
    visit.sandbox.learn(visit.target.host.port, |habits| {
        if habits.host != HostHabit::Localhost {
            habits.host = habit;
        }
    });
}

fn habit(visit: &Visit<'_>) -> HostHabit {
    visit.sandbox.habits(visit.target.host.port).host
}

/// Points a redirect at the public origin, if it names the app itself in a way that a visitor cannot reach.
pub(super) fn publish_redirect(visit: &Visit<'_>, headers: &mut HeaderMap) {
    let Some(location) = headers.get_mut(LOCATION) else { return };
    let public = visit.target.authority.as_bytes();
    if let Some(rest) = after_own_origin(location.as_bytes(), public, visit.target.host.port.get())
        && let Ok(fixed) =
            HeaderValue::from_bytes(&[visit.visitor.scheme().as_str().as_bytes(), b"://", public, rest].concat())
    {
        *location = fixed;
    }
}

/// The app's internal address counts, and so does its public name with the wrong scheme or port.
fn after_own_origin<'a>(url: &'a [u8], public: &[u8], port: u16) -> Option<&'a [u8]> {
    let name_of =
        |authority: &[u8]| authority.split(|byte| *byte == b':').next().unwrap_or_default().to_ascii_lowercase();
    let (authority, rest) = split_url(url)?;
    let internal_host = authority.strip_suffix(format!(":{port}").as_bytes()).or((port == 80).then_some(authority));
    let is_internal = matches!(internal_host, Some(b"localhost" | b"127.0.0.1" | b"0.0.0.0" | b"[::1]" | b"[::]"));
    (is_internal || (name_of(authority) == name_of(public) && !authority.contains(&b'@'))).then_some(rest)
}

/// The authority, and all that follows it.
fn split_url(url: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = [&b"http://"[..], b"https://", b"//"].into_iter().find_map(|scheme| url.strip_prefix(scheme))?;
    Some(rest.split_at(rest.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(rest.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_app_itself_is_rewritten() {
        for (url, port, rest) in [
            ("http://localhost:3000/a?b", 3000, Some("/a?b")),
            ("https://[::1]:3000", 3000, Some("")),
            ("http://localhost/a", 80, Some("/a")),
            ("http://app.test:3000/dir/", 3000, Some("/dir/")),
            ("http://app.test.evil.test/", 3000, None),
            ("http://app.test:1@evil.test/", 3000, None),
            ("http://localhost:30001/", 3000, None),
            ("http://localhost:3000@evil.test/", 3000, None),
            ("http://localhost/", 3000, None),
            ("/localhost:3000", 3000, None),
        ] {
            assert_eq!(after_own_origin(url.as_bytes(), b"app.test:8443", port), rest.map(str::as_bytes), "{url}");
        }
    }
}
