//! What a request asks for.
//!
//! One authority routes it, gates it and is forwarded. That is the request's own, never the connection's SNI, because
//! browsers use one HTTP/2 connection for every host that a wildcard certificate covers.

use hyper::header::{CONNECTION, COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::uri::PathAndQuery;
use hyper::{Method, Request, Version};
use wakegate_lifecycle::{Domain, PreviewHost, Scheme};

use crate::Gateway;
use crate::refusal::Refusal;

pub(crate) struct Target {
    pub(crate) host: PreviewHost,
    /// As the visitor spelled it, with the port that they used.
    pub(crate) authority: HeaderValue,
    pub(crate) path_and_query: PathAndQuery,
    pub(crate) websocket: Option<Handshake>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handshake {
    /// RFC 6455.
    Upgrade,
    /// RFC 8441.
    ExtendedConnect,
}

impl Target {
    pub(crate) fn of<B>(request: &Request<B>, gateway: &Gateway) -> Result<Self, Refusal> {
        let headers = request.headers();
        // HTTP/2 sends each cookie as a field of its own, and the app gets them as one.
        let limit = gateway.limits.headers;
        if headers.len() > limit && headers.len() - headers.get_all(COOKIE).iter().skip(1).count() > limit {
            return Err(Refusal::TooManyHeaders);
        }
        let authority = authority(request)?;
        let websocket = handshake(request)?;
        // hyper undoes `chunked` and nothing else, and the framing towards the app is written afresh.
        if headers.contains_key(TRANSFER_ENCODING) && tokens(headers, &TRANSFER_ENCODING).count() != 1 {
            return Err(Refusal::Malformed("The only transfer coding that is supported is chunked."));
        }
        let path_and_query = request.uri().path_and_query().ok_or(Refusal::Malformed("The request has no path."))?;
        if path_and_query == "*" && request.method() != Method::OPTIONS {
            return Err(Refusal::Malformed("Only OPTIONS may ask for *."));
        }
        let host = gateway.sandboxes.site().domain.preview(authority.as_bytes()).ok_or(Refusal::NotFound)?;
        Ok(Self { host, authority, path_and_query: path_and_query.clone(), websocket })
    }

    pub(crate) fn path(&self) -> &str {
        self.path_and_query.path()
    }

    /// Another preview's origin, on the listener that this one was reached through.
    pub(crate) fn origin_of(&self, host: PreviewHost, scheme: Scheme) -> String {
        let rest = String::from_utf8_lossy(after_label(self.authority.as_bytes()).unwrap_or_default());
        format!("{}://{host}.{rest}", scheme.as_str())
    }

    /// The preview that a URL or an origin belongs to, if it is reached in the same way as this one.
    pub(crate) fn preview_at(&self, url: &[u8], scheme: Scheme, domain: &Domain) -> Option<PreviewHost> {
        let rest = url.strip_prefix(scheme.as_str().as_bytes())?.strip_prefix(b"://")?;
        let authority = rest.split(|byte| *byte == b'/').next()?;
        let same_listener = after_label(authority)?.eq_ignore_ascii_case(after_label(self.authority.as_bytes())?);
        domain.preview(authority).filter(|_| same_listener)
    }
}

fn after_label(authority: &[u8]) -> Option<&[u8]> {
    authority.splitn(2, |byte| *byte == b'.').nth(1)
}

/// RFC 9112, 3.2, and RFC 9113, 8.3.1.
fn authority<B>(request: &Request<B>) -> Result<HeaderValue, Refusal> {
    const UNCLEAR: Refusal = Refusal::Malformed("The request must name exactly one host.");
    let mut hosts = request.headers().get_all(HOST).iter();
    match (request.uri().authority(), hosts.next(), hosts.next()) {
        (None, Some(host), None) => Ok(host.clone()),
        (Some(authority), host, None)
            if host.is_none_or(|host| host.as_bytes().eq_ignore_ascii_case(authority.as_str().as_bytes())) =>
        {
            HeaderValue::from_str(authority.as_str()).map_err(|_| UNCLEAR)
        }
        _ => Err(UNCLEAR),
    }
}

/// Any other offer to switch protocols, such as `h2c`, is dropped with the hop-by-hop headers.
fn handshake<B>(request: &Request<B>) -> Result<Option<Handshake>, Refusal> {
    if request.method() == Method::CONNECT {
        return match request.extensions().get::<hyper::ext::Protocol>() {
            Some(protocol) if protocol.as_str().eq_ignore_ascii_case("websocket") => {
                Ok(Some(Handshake::ExtendedConnect))
            }
            _ => Err(Refusal::Malformed("CONNECT is supported only for WebSockets.")),
        };
    }
    let headers = request.headers();
    let upgrades = request.version() == Version::HTTP_11
        && has_token(headers, &UPGRADE, "websocket")
        && has_token(headers, &CONNECTION, "upgrade")
        && request.method() == Method::GET;
    Ok(upgrades.then_some(Handshake::Upgrade))
}

/// The items of a comma-separated header, over all of its lines.
pub(crate) fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let items = headers.get_all(name).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

pub(crate) fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}
