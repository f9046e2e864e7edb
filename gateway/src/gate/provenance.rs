//! Whether a browser made a request on the visitor's behalf, or on a stranger's.
//!
//! Sibling previews are the same site and may be hostile, so `SameSite` protects nothing: the browser attaches the
//! gate's cookie to whatever they send. The headers that only a browser can set tell the two apart.

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName, ORIGIN, REFERER};

use super::Framing;
use crate::request::Visit;

pub(crate) const SEC_FETCH_DEST: HeaderName = HeaderName::from_static("sec-fetch-dest");
const SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
pub(crate) const SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

pub(super) fn is_trusted(visit: &Visit<'_>, method: &Method, headers: &HeaderMap) -> bool {
    decide(method, headers, visit.framing, |url| visit.own_host_at(url).is_some())
}

/// The first rule that applies decides.
fn decide(method: &Method, headers: &HeaderMap, framing: Framing, is_own: impl Fn(&[u8]) -> bool) -> bool {
    let header = |name| headers.get(name).map(|value| value.as_bytes());
    let own_referer = || header(REFERER).is_some_and(&is_own);
    let site = header(SEC_FETCH_SITE);
    if matches!(site, Some(b"same-origin" | b"none")) {
        return true;
    }
    // Anyone may link to a preview, but only the sandbox itself and its listed embedders may frame it.
    if method == Method::GET && header(SEC_FETCH_MODE) == Some(b"navigate") {
        return matches!(header(SEC_FETCH_DEST), None | Some(b"document"))
            || framing == Framing::Allowed
            || own_referer();
    }
    match (header(ORIGIN), site) {
        (Some(origin), _) => is_own(origin),
        (None, Some(b"same-site")) => own_referer(),
        (None, Some(_)) => false,
        // Not a browser, so there is no stranger who could have borrowed the cookie.
        (None, None) => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_counts_only_for_the_visitors_own_doing() {
        for (case, method, site, mode, dest, origin, referer, trusted) in [
            ("curl", "POST", "", "", "", "", "", true),
            ("typed address", "GET", "none", "navigate", "document", "", "", true),
            ("own form with no referrer", "POST", "same-origin", "navigate", "document", "null", "", true),
            ("link in a chat", "GET", "cross-site", "navigate", "document", "", "other", true),
            ("own frame from another port", "GET", "same-site", "navigate", "iframe", "", "own", true),
            ("own WebSocket", "GET", "", "", "", "own", "", true),
            ("own image from another port", "GET", "same-site", "no-cors", "image", "", "own", true),
            ("sibling's frame", "GET", "same-site", "navigate", "iframe", "", "other", false),
            ("sibling's form", "POST", "same-site", "navigate", "document", "other", "other", false),
            ("sibling's form with no referrer", "POST", "same-site", "navigate", "document", "null", "", false),
            ("sibling's WebSocket", "GET", "", "", "", "other", "", false),
            ("sibling's script tag", "GET", "same-site", "no-cors", "script", "", "", false),
            ("stranger's image", "GET", "cross-site", "no-cors", "image", "", "own", false),
        ] {
            let all = [
                (SEC_FETCH_SITE, site),
                (SEC_FETCH_MODE, mode),
                (SEC_FETCH_DEST, dest),
                (ORIGIN, origin),
                (REFERER, referer),
            ];
            let headers = all
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| (name, value.parse().unwrap()));
            assert_eq!(
                decide(&method.parse().unwrap(), &headers.collect(), Framing::None, |url| url == b"own"),
                trusted,
                "{case}"
            );
        }
    }
}
