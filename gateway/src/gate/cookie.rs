//! The gate's cookie, and keeping it apart from the app's.
//!
//! The app's cookies are handled as bytes, never parsed and printed again, so they arrive exactly as they were sent.

use std::time::Duration;

use hyper::header::{COOKIE, Entry, HeaderMap, HeaderValue, SET_COOKIE};
use wakegate_lifecycle::Scheme;

/// Browsers let no sibling host set a cookie with this prefix.
const SECURE_NAME: &str = "__Host-wakegate";
/// Not every client keeps a `Secure` cookie from plain HTTP, even on localhost.
const PLAIN_NAME: &str = "wakegate-session";
const IN_FRAMES: &str = "SameSite=None; Secure; Partitioned";
/// A stale cookie may stand beside a good one, but a thousand forged ones must not cost a thousand checks.
const MAX_SESSIONS: usize = 4;

fn name_for(scheme: Scheme) -> &'static str {
    if scheme == Scheme::Https { SECURE_NAME } else { PLAIN_NAME }
}

/// Inside another site's frame, only a partitioned cookie gets past a block on third-party cookies.
pub(super) fn set_session(scheme: Scheme, value: &str, lifetime: Duration, framed: bool) -> HeaderValue {
    let reach = match scheme {
        _ if framed => IN_FRAMES,
        Scheme::Https => "SameSite=Lax; Secure",
        Scheme::Http => "SameSite=Lax",
    };
    let seconds = lifetime.as_millis().div_ceil(1000);
    HeaderValue::try_from(format!("{}={value}; Path=/; Max-Age={seconds}; HttpOnly; {reach}", name_for(scheme)))
        .expect("a session is base64")
}

pub(super) fn sessions(headers: &HeaderMap, scheme: Scheme) -> impl Iterator<Item = &[u8]> {
    let name = name_for(scheme).as_bytes();
    let pairs = headers.get_all(COOKIE).into_iter().flat_map(pieces);
    pairs.filter_map(move |pair| pair.strip_prefix(name)?.strip_prefix(b"=")).take(MAX_SESSIONS)
}

/// Leaves the app's cookies in one field, as HTTP/1.1 wants them (RFC 9113, 8.2.3).
pub(crate) fn hide_from_app(headers: &mut HeaderMap) {
    let Entry::Occupied(mut fields) = headers.entry(COOKIE) else { return };
    let mut joined = Vec::new();
    for pair in fields.iter().flat_map(pieces).filter(|pair| !is_ours(pair)) {
        if !joined.is_empty() {
            joined.extend_from_slice(b"; ");
        }
        joined.extend_from_slice(pair);
    }
    match HeaderValue::try_from(joined) {
        Ok(value) if !value.is_empty() => drop(fields.insert(value)),
        _ => drop(fields.remove()),
    }
}

/// Drops the app's attempts at the gate's cookie, and confines the rest to this host: the parent domain belongs to every
/// preview. With `embedded`, they are also made to work inside another site's frame.
pub(crate) fn confine_to_host(headers: &mut HeaderMap, embedded: bool) {
    let Entry::Occupied(fields) = headers.entry(SET_COOKIE) else { return };
    let replaced: &[&str] = if embedded { &["domain", "samesite", "secure", "partitioned"] } else { &["domain"] };
    let is_kept =
        |attribute: &&[u8]| !replaced.iter().any(|name| name_of(attribute).eq_ignore_ascii_case(name.as_bytes()));
    let cookies: Vec<HeaderValue> = fields.remove_entry_mult().1.collect();
    for cookie in cookies {
        // Not `pieces`: an empty first piece is still the cookie, and no attribute may take its place.
        let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
        let pair = parts.next().unwrap_or_default();
        // A cookie with no name is sent back as its bare value, which could pose as ours.
        if is_ours(pair) || is_ours(pair.trim_ascii().strip_prefix(b"=").unwrap_or_default()) {
            continue;
        }
        let kept: Vec<&[u8]> =
            [pair].into_iter().chain(parts.filter(is_kept)).chain(embedded.then_some(IN_FRAMES.as_bytes())).collect();
        if let Ok(cookie) = HeaderValue::from_bytes(&kept.join(&b';')) {
            headers.append(SET_COOKIE, cookie);
        }
    }
}

fn pieces(field: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let (field, mut start) = (field.as_bytes(), 0);
    let ends = memchr::memchr_iter(b';', field).chain([field.len()]);
    ends.map(move |end| field[std::mem::replace(&mut start, end + 1)..end].trim_ascii())
        .filter(|piece| !piece.is_empty())
}

fn name_of(pair: &[u8]) -> &[u8] {
    pair.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii()
}

fn is_ours(pair: &[u8]) -> bool {
    let name = name_of(pair);
    name.eq_ignore_ascii_case(SECURE_NAME.as_bytes()) || name.eq_ignore_ascii_case(PLAIN_NAME.as_bytes())
}

#[cfg(test)]
mod tests {
    use hyper::header::HeaderName;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn map(name: &HeaderName, fields: &[impl AsRef<str>]) -> HeaderMap {
        fields.iter().map(|field| (name.clone(), field.as_ref().parse().unwrap())).collect()
    }

    #[test]
    fn an_app_sets_cookies_for_its_own_host_only() {
        let set = [
            "a=1; Domain=preview.test; Path=/",
            "__host-WAKEGATE =x",
            "=wakegate-session=x",
            "domain=2;DOMAIN =x",
            "b=\"3\"; Secure",
        ];
        let mut headers = map(&SET_COOKIE, &set);
        confine_to_host(&mut headers, false);
        assert_eq!(Vec::from_iter(headers.get_all(SET_COOKIE)), ["a=1; Path=/", "domain=2", "b=\"3\"; Secure"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_gate_finds_its_cookie_anywhere_and_the_app_gets_all_the_rest(
            theirs in prop::collection::vec("[a-z]{1,5}=[!-:<-~]{0,9}", 0..6), at: prop::sample::Index, per_field in 1..4_usize,
        ) {
            let mut all = theirs.clone();
            all.insert(at.index(theirs.len() + 1), "__Host-wakegate=value".to_owned());
            let mut headers = map(&COOKIE, &Vec::from_iter(all.chunks(per_field).map(|pairs| pairs.join(";"))));
            prop_assert_eq!(Vec::from_iter(sessions(&headers, Scheme::Https)), [b"value"]);
            prop_assert_eq!(sessions(&headers, Scheme::Http).count(), 0);

            hide_from_app(&mut headers);
            let expected = Vec::from_iter((!theirs.is_empty()).then(|| theirs.join("; ")));
            prop_assert_eq!(headers, map(&COOKIE, &expected));
        }
    }
}
