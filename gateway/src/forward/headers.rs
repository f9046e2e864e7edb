//! A proxy's duties towards the heads of a request and its response (RFC 9110, 7.6).

use hyper::body::{Body, Incoming};
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue, MAX_FORWARDS, SEC_WEBSOCKET_KEY, TE,
    TRANSFER_ENCODING, UPGRADE, VIA,
};
use hyper::{Method, Request, Response, StatusCode, Version};

use super::addressing;
use super::body::Upload;
use super::pool::Protocol;
use crate::gate::{cookie, embed};
use crate::pages;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::{Handshake, has_token, tokens};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Counts `Max-Forwards` down, and gives the gateway's own answer if the request may go no further.
pub(super) fn count_hop<B>(request: &mut Request<B>) -> Option<Response<Reply>> {
    let status = match *request.method() {
        Method::OPTIONS => StatusCode::NO_CONTENT,
        // Its answer would show the gate's cookie to a script.
        Method::TRACE => StatusCode::NOT_IMPLEMENTED,
        _ => return None,
    };
    let hops = request.headers_mut().get_mut(MAX_FORWARDS)?;
    let Some(left) = hops.to_str().ok()?.parse::<u64>().ok()?.checked_sub(1) else {
        return Some(pages::bare(status, []));
    };
    *hops = left.into();
    None
}

pub(super) fn prepare_request(visit: &Visit<'_>, request: &mut Request<Upload>, protocol: Protocol) {
    let via = match std::mem::replace(request.version_mut(), Version::HTTP_11) {
        Version::HTTP_2 => "2 wakegate",
        Version::HTTP_10 => "1.0 wakegate",
        _ => "1.1 wakegate",
    };
    *request.uri_mut() = visit.target.path_and_query.clone().into();
    let unknown_length = request.body().size_hint().exact().is_none();
    if visit.target.websocket.is_some() {
        *request.method_mut() = Method::GET;
    }

    // Theirs go first and ours come after, so that `Connection` cannot name one of ours away.
    let headers = request.headers_mut();
    remove(headers, |name| name == "expect" || is_spoofable(name));
    cookie::hide_from_app(headers);
    if protocol == Protocol::H2c {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    } else if unknown_length {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if let Some(handshake) = visit.target.websocket {
        offer_websocket(headers);
        // HTTP/2 has no key, but the app expects one (RFC 8441, 5).
        if handshake == Handshake::ExtendedConnect {
            headers.insert(SEC_WEBSOCKET_KEY, ascii(super::tunnel::new_key()));
        }
    }
    headers.insert(X_FORWARDED_FOR, visit.visitor.address_header.clone());
    headers.append(VIA, HeaderValue::from_static(via));
}

pub(super) fn prepare_response(
    visit: &Visit<'_>,
    response: &mut Response<Incoming>,
    embedded: bool,
) -> Result<(), Refusal> {
    let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    if switched && !(visit.target.websocket.is_some() && has_token(headers, &UPGRADE, "websocket")) {
        return Err(Refusal::BadResponse("It switched to a protocol that it was not asked for."));
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        if !tokens(headers, &TRANSFER_ENCODING).all(|coding| coding.eq_ignore_ascii_case(b"chunked")) {
            return Err(Refusal::BadResponse("Its response has a transfer coding other than chunked."));
        }
        // RFC 9112, 6.3.
        headers.remove(CONTENT_LENGTH);
    }
    remove(headers, |_| false);
    cookie::confine_to_host(headers, embedded);
    embed::let_embedders_in(visit, headers);
    addressing::publish_redirect(visit, headers);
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
            "keep-alive" | "proxy-connection" | "proxy-authorization" | "te" | "transfer-encoding" | "upgrade"
        )
    };
    // The usual `Connection: keep-alive` is taken apart from the rest, so that it costs no list.
    let (mut unwanted, mut has_connection) = (Vec::new(), false);
    for name in headers.keys() {
        if name == CONNECTION {
            has_connection = true;
        } else if is_hop(name.as_str()) || also(name.as_str()) {
            unwanted.push(name.clone());
        }
    }
    if has_connection {
        let named = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
        unwanted.extend(named.filter_map(|token| HeaderName::from_bytes(token).ok()));
        headers.remove(CONNECTION);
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
    matches!(name, "forwarded" | "proxy")
        || (name.starts_with('x') && ["x-forwarded-", "x-real-ip", "x-wakegate-"].into_iter().any(starts_with))
}

pub(super) fn ascii(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("the gateway's own values are printable ASCII")
}
