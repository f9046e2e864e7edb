//! No session reaches the app, and nothing that the app sets comes back as one or leaves its host.
#![no_main]

#[expect(dead_code, reason = "only its parsers are fuzzed")]
#[path = "../../gateway/src/gate/cookie.rs"]
mod cookie;

use hyper::header::{COOKIE, HeaderMap, HeaderName, HeaderValue, SET_COOKIE};
use wakegate_lifecycle::Scheme;

fn fields<'a>(name: HeaderName, lines: impl Iterator<Item = &'a [u8]>) -> HeaderMap {
    lines.filter_map(|line| Some((name.clone(), HeaderValue::from_bytes(line).ok()?))).collect()
}

fn has_session(headers: &HeaderMap) -> bool {
    [Scheme::Http, Scheme::Https].into_iter().any(|scheme| cookie::sessions(headers, scheme).next().is_some())
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let lines = || text.split(|byte| *byte == b'\n');
    let mut request = fields(COOKIE, lines());
    cookie::hide_from_app(&mut request);
    assert!(!has_session(&request) && request.len() <= 1);

    let mut response = fields(SET_COOKIE, lines());
    cookie::confine_to_host(&mut response, text.len() % 2 == 0);
    for set in response.values() {
        // As a browser reads it (RFC 6265bis, 5.6 and 5.8.3).
        let mut parts = set.as_bytes().split(|byte| *byte == b';').map(|part| {
            let mut halves = part.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
            (halves.next().unwrap_or_default(), halves.next())
        });
        let sent_back = match parts.next().unwrap_or_default() {
            (value, None) | ([], Some(value)) => value.to_vec(),
            (name, Some(value)) => [name, value].join(&b'='),
        };
        assert!(!has_session(&fields(COOKIE, [&sent_back[..]].into_iter())));
        assert!(parts.all(|(name, _)| !name.eq_ignore_ascii_case(b"domain")));
    }
});
