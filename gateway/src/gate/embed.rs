//! Previews inside other sites' frames.
//!
//! Browsers block ordinary cookies there, and many apps forbid framing. For the origins that an owner lists, cookies
//! are made `Partitioned`, and the gateway's `frame-ancestors` takes the place of the app's.

use hyper::header::{CONTENT_SECURITY_POLICY, Entry, HeaderMap, HeaderName, HeaderValue, REFERER, X_FRAME_OPTIONS};

use super::{Pass, SEC_FETCH_DEST, SEC_FETCH_SITE};
use crate::request::Visit;

/// Browsers send it only from inside another site's page.
const SEC_FETCH_STORAGE_ACCESS: HeaderName = HeaderName::from_static("sec-fetch-storage-access");

/// Whose frame a request is loading into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    None,
    /// The sandbox's own, or a listed embedder's.
    Allowed,
    Foreign,
}

impl Framing {
    pub(crate) fn of(visit: &Visit<'_>, headers: &HeaderMap) -> Self {
        let header = |name| headers.get(name).map(HeaderValue::as_bytes);
        if !matches!(header(SEC_FETCH_DEST), Some(b"iframe" | b"frame")) {
            return Self::None;
        }
        let listed = &visit.record.rules.embed_origins;
        let allowed = match (header(SEC_FETCH_SITE), header(REFERER)) {
            (Some(b"same-origin" | b"none"), _) => true,
            (_, Some(referer)) => {
                let is_at = |origin: &String| matches!(referer.strip_prefix(origin.as_bytes()), Some([] | [b'/', ..]));
                visit.own_host_at(referer).is_some() || listed.iter().any(is_at)
            }
            // An embedder may hide its address. From another site only a cookie that was earned under that very site
            // is sent, and `frame-ancestors` has the last word.
            (site, None) => site == Some(b"cross-site") && !listed.is_empty(),
        };
        if allowed { Self::Allowed } else { Self::Foreign }
    }
}

pub(super) fn is_embeddable(visit: &Visit<'_>) -> bool {
    !visit.record.rules.embed_origins.is_empty()
}

/// Whether the app's cookies must be partitioned to survive. Outside a frame they keep the app's own `SameSite`.
pub(crate) fn is_embedded(visit: &Visit<'_>, pass: &Pass, headers: &HeaderMap) -> bool {
    let says_so = || {
        let cross_site = headers.get(SEC_FETCH_SITE).is_some_and(|site| site == "cross-site");
        headers.contains_key(SEC_FETCH_STORAGE_ACCESS) || (cross_site && visit.framing == Framing::Allowed)
    };
    is_embeddable(visit) && (pass.session().is_some_and(|session| session.framed) || says_so())
}

pub(crate) fn frame_ancestors(visit: &Visit<'_>) -> String {
    let own = visit.other_origins().into_iter().map(|(_, origin)| origin);
    let all: Vec<String> = own.chain(visit.record.rules.embed_origins.iter().cloned()).collect();
    format!("frame-ancestors 'self' {}", all.join(" ")).trim_end().to_owned()
}

/// Replaces the app's word on who may frame it, and leaves the rest of its policies alone.
pub(crate) fn let_embedders_in(visit: &Visit<'_>, headers: &mut HeaderMap) {
    if !is_embeddable(visit) {
        return;
    }
    headers.remove(X_FRAME_OPTIONS);
    if let Entry::Occupied(mut policies) = headers.entry(CONTENT_SECURITY_POLICY) {
        for field in policies.iter_mut() {
            if let Ok(rest) = HeaderValue::from_bytes(&without_frame_ancestors(field.as_bytes())) {
                *field = rest;
            }
        }
    }
    if let Ok(ours) = HeaderValue::try_from(frame_ancestors(visit)) {
        headers.append(CONTENT_SECURITY_POLICY, ours);
    }
}

/// Commas part policies, and semicolons their directives.
fn without_frame_ancestors(field: &[u8]) -> Vec<u8> {
    let is_ancestors = |directive: &&[u8]| {
        let name = directive.trim_ascii().split(u8::is_ascii_whitespace).next();
        name.is_some_and(|name| name.eq_ignore_ascii_case(b"frame-ancestors"))
    };
    let rest = |policy: &[u8]| {
        Vec::from_iter(policy.split(|byte| *byte == b';').filter(|directive| !is_ancestors(directive))).join(&b';')
    };
    Vec::from_iter(field.split(|byte| *byte == b',').map(rest)).join(&b',').trim_ascii().to_vec()
}
