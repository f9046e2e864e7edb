//! What the app is told about a request, and what the visitor is told about its response.
//!
//! The app is addressed as `localhost:PORT`. Dev servers refuse any host that is not on their list, and that one always
//! is; the gateway has checked the real host itself. `X-Forwarded-Host` has the public name, for apps that build links.

use hyper::body::{Body, Incoming};
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, ORIGIN, SEC_WEBSOCKET_KEY,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::{Method, Request, Response, Version};

use super::body::Upload;
use crate::gate::cookie;
use crate::refusal::Refusal;
use crate::request::Visit;
use crate::target::{Handshake, tokens};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub(super) fn prepare_request(visit: &Visit<'_>, request: &mut Request<Upload>) {
    *request.version_mut() = Version::HTTP_11;
    *request.uri_mut() = visit.target.path_and_query.clone().into();
    let unknown_length = request.body().size_hint().exact().is_none();
    if visit.target.websocket.is_some() {
        *request.method_mut() = Method::GET;
    }

    // Theirs go first and ours come after, so that `Connection` cannot name one of ours away.
    let headers = request.headers_mut();
    remove(headers, |name| name == "expect" || is_spoofable(name));
    cookie::hide_from_app(headers);
    if unknown_length {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if let Some(handshake) = visit.target.websocket {
        offer_websocket(headers);
        // HTTP/2 has no key, but the app expects one (RFC 8441, 5).
        if handshake == Handshake::ExtendedConnect {
            headers.insert(SEC_WEBSOCKET_KEY, ascii(super::tunnel::new_key()));
        }
    }
    address_as_localhost(visit, headers);
    headers.insert(X_FORWARDED_FOR, visit.visitor.address_header.clone());
    headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static(visit.visitor.scheme().as_str()));
}

/// Frameworks compare `Origin` with `Host` or with `X-Forwarded-Host`, so a request from the preview's own pages has
/// all three say localhost. A foreign `Origin` stays as it is, and fails that comparison as it should.
fn address_as_localhost(visit: &Visit<'_>, headers: &mut HeaderMap) {
    let (target, domain) = (visit.target, &visit.visitor.worker.gateway.sandboxes.site().domain);
    let local = ascii(format!("localhost:{}", target.host.port));
    let is_own = |origin: &HeaderValue| {
        target.preview_at(origin.as_bytes(), visit.visitor.scheme(), domain) == Some(target.host)
    };
    if headers.get(ORIGIN).is_some_and(is_own) {
        headers.insert(ORIGIN, ascii(format!("http://localhost:{}", target.host.port)));
        headers.insert(X_FORWARDED_HOST, local.clone());
    } else {
        headers.insert(X_FORWARDED_HOST, target.authority.clone());
    }
    headers.insert(HOST, local);
}

pub(super) fn prepare_response(visit: &Visit<'_>, response: &mut Response<Incoming>) -> Result<(), Refusal> {
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    if headers.contains_key(TRANSFER_ENCODING) {
        if !tokens(headers, &TRANSFER_ENCODING).all(|coding| coding.eq_ignore_ascii_case(b"chunked")) {
            return Err(Refusal::BadResponse("Its response has a transfer coding other than chunked."));
        }
        // RFC 9112, 6.3.
        headers.remove(CONTENT_LENGTH);
    }
    remove(headers, |_| false);
    cookie::confine_to_host(headers);
    if let Some(location) = headers.get_mut(LOCATION)
        && let Some(rest) = after_local_origin(location.as_bytes(), visit.target.host.port.get())
    {
        let public =
            [visit.visitor.scheme().as_str().as_bytes(), b"://", visit.target.authority.as_bytes(), rest].concat();
        *location = HeaderValue::from_bytes(&public).map_err(|_| Refusal::BadResponse("Its redirect is not valid."))?;
    }
    Ok(())
}

pub(super) fn offer_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Removes the headers that belong to one hop (RFC 9110, 7.6.1), and those that `also` picks.
fn remove(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let is_hop = |name: &str| {
        matches!(
            name,
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authorization"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let mut unwanted: Vec<HeaderName> =
        headers.keys().filter(|name| is_hop(name.as_str()) || also(name.as_str())).cloned().collect();
    if unwanted.contains(&CONNECTION) {
        let named = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
        unwanted.extend(named.filter_map(|token| HeaderName::from_bytes(token).ok()));
    }
    for name in unwanted {
        headers.remove(name);
    }
}

/// Headers that an app would take for the gateway's word. Many frameworks read `_` and `.` as `-`.
fn is_spoofable(name: &str) -> bool {
    let starts_with = |prefix: &str| {
        let same = |(actual, wanted): (u8, u8)| actual == wanted || (wanted == b'-' && matches!(actual, b'_' | b'.'));
        name.len() >= prefix.len() && name.bytes().zip(prefix.bytes()).all(same)
    };
    // CGI turns `Proxy` into the variable HTTP_PROXY (CVE-2016-5385).
    matches!(name, "forwarded" | "proxy") || ["x-forwarded-", "x-real-ip", "x-wakegate-"].into_iter().any(starts_with)
}

/// The rest of a URL that points at the app's own internal address.
fn after_local_origin(url: &[u8], port: u16) -> Option<&[u8]> {
    let rest = [&b"http://"[..], b"https://", b"//"].into_iter().find_map(|scheme| url.strip_prefix(scheme))?;
    let (authority, rest) = rest.split_at(rest.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(rest.len()));
    let host = match authority.strip_suffix(format!(":{port}").as_bytes()) {
        None if port == 80 => authority,
        host => host?,
    };
    matches!(host, b"localhost" | b"127.0.0.1" | b"0.0.0.0" | b"[::1]" | b"[::]").then_some(rest)
}

pub(super) fn ascii(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("the gateway's own values are printable ASCII")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_apps_own_address_is_rewritten() {
        for (url, port, rest) in [
            ("http://localhost:3000/a?b", 3000, Some("/a?b")),
            ("https://[::1]:3000", 3000, Some("")),
            ("http://localhost/a", 80, Some("/a")),
            ("http://localhost:30001/", 3000, None),
            ("http://localhost:3000@evil.test/", 3000, None),
            ("http://localhost/", 3000, None),
            ("/localhost:3000", 3000, None),
        ] {
            assert_eq!(after_local_origin(url.as_bytes(), port), rest.map(str::as_bytes), "{url}");
        }
    }
}
