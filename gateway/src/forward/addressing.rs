//! The name that an app is addressed by. `docs/proxy.md` has what real apps make of each choice.
//!
//! No one name suits all. Production apps build links from `Host`, and need the public name. Dev servers refuse any
//! host that is not on their list, and need localhost. So the public name is tried first, and a port whose app refuses
//! it but takes localhost is addressed as localhost from then on. The gateway has checked the real host itself.

use hyper::body::Incoming;
use hyper::header::{HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, ORIGIN, REFERER, SERVER};
use hyper::http::uri::Authority;
use hyper::{Response, StatusCode};
use wakegate_lifecycle::{HostHabit, HostHeader, Port, PreviewHost};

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
        let habits = visit.sandbox.habits(visit.target.host.port);
        match (visit.record.rules.host_header, habits.host) {
            (HostHeader::Public, _) => Self::Public,
            (HostHeader::Localhost, _) | (_, HostHabit::Localhost) => Self::Localhost,
            _ if is_local_kind => Self::Localhost,
            _ if habits.doubts >= MAX_DOUBTS => Self::Public,
            _ if is_safe => Self::OnTrial,
            (_, HostHabit::Unknown) => Self::Cautious,
            (_, HostHabit::Public) => Self::Public,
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
        // Next.js refuses a host for some paths only. Those that say it with a 400 or a 200 refuse it for all.
        Ok(response) => match response.status() {
            StatusCode::FORBIDDEN | StatusCode::MISDIRECTED_REQUEST => true,
            status => {
                (status == StatusCode::BAD_REQUEST || webpack::may_be_refusal(response))
                    && habit(visit) != HostHabit::Public
            }
        },
        Err(refusal) => visit.target.websocket.is_some() && matches!(refusal, Refusal::BadResponse(_)),
    }
}

pub(super) fn learn_accepted<B>(visit: &Visit<'_>, response: &Response<B>) {
    if habit(visit) == HostHabit::Unknown {
        // Django's dev server may take any host, but believes no X-Forwarded-Proto, so an https Origin fails its forms.
        let is_django =
            response.headers().get(SERVER).is_some_and(|server| server.as_bytes().starts_with(b"WSGIServer"));
        learn(visit, if is_django { HostHabit::Localhost } else { HostHabit::Public });
    }
}

/// From the answer to localhost, after a refusal of the public name. An app that has taken that name before must now
/// succeed, or any other error would count as a cure.
pub(super) fn learn_from_second_try(visit: &Visit<'_>, outcome: Result<&Response<Incoming>, &Refusal>) {
    let still_fails = |response: &Response<Incoming>| response.status().as_u16() >= 400;
    if may_be_refusal(visit, outcome) || (habit(visit) == HostHabit::Public && outcome.is_ok_and(still_fails)) {
        visit.sandbox.learn(visit.target.host.port, |habits| habits.doubts = habits.doubts.saturating_add(1));
    } else if outcome.is_ok() {
        learn(visit, HostHabit::Localhost);
    }
}

/// `Localhost` is final, so that a request that was already under way cannot undo it.
pub(super) fn learn(visit: &Visit<'_>, found: HostHabit) {
    let PreviewHost { sandbox, port } = visit.target.host;
    if found == HostHabit::Localhost && habit(visit) != found {
        tracing::info!(?sandbox, port, "addressing this app as localhost from now on");
    }
    visit.sandbox.learn(port, |habits| {
        if habits.host != HostHabit::Localhost {
            habits.host = found;
        }
    });
}

fn habit(visit: &Visit<'_>) -> HostHabit {
    visit.sandbox.habits(visit.target.host.port).host
}

/// Points a redirect at the public origin, if it names one of the sandbox's ports in a way that a visitor cannot reach.
pub(super) fn publish_redirect(visit: &Visit<'_>, headers: &mut HeaderMap) {
    let Some(location) = headers.get_mut(LOCATION) else { return };
    let (target, Some((authority, rest))) = (visit.target, split_url(location.as_bytes())) else { return };
    let Some(port) = port_meant(authority, target.authority.as_bytes(), target.host.port) else { return };
    let origin = target.origin_of(PreviewHost { port, ..target.host }, visit.visitor.scheme());
    if visit.record.ports.contains(&port)
        && let Ok(fixed) = HeaderValue::from_bytes(&[origin.as_bytes(), rest].concat())
    {
        *location = fixed;
    }
}

/// An internal address means its port, and the public name means the app's own, whatever port it comes with.
fn port_meant(authority: &[u8], public: &[u8], own: Port) -> Option<Port> {
    let (authority, public) = (Authority::try_from(authority).ok()?, Authority::try_from(public).ok()?);
    let is_named = |name: &str| authority.host().eq_ignore_ascii_case(name) && !authority.as_str().contains('@');
    if ["localhost", "127.0.0.1", "0.0.0.0", "[::1]", "[::]"].into_iter().any(is_named) {
        return Port::new(authority.port_u16().unwrap_or(80));
    }
    is_named(public.host()).then_some(own)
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
        for (url, meant) in [
            ("http://LocalHost:3000/a?b", Some((3000, "/a?b"))),
            ("https://[::1]:8000", Some((8000, ""))),
            ("http://localhost/a", Some((80, "/a"))),
            ("http://app.test:1/dir/", Some((3000, "/dir/"))),
            ("http://app.test.evil.test/", None),
            ("http://app.test:1@evil.test/", None),
            ("http://localhost:3000@evil.test/", None),
            ("/localhost:3000", None),
        ] {
            let found = split_url(url.as_bytes()).and_then(|(authority, rest)| {
                Some((port_meant(authority, b"app.test:8443", Port::new(3000).unwrap())?.get(), rest))
            });
            assert_eq!(found, meant.map(|(port, rest)| (port, rest.as_bytes())), "{url}");
        }
    }
}
