//! Points webpack-dev-server's hot reload at the preview.
//!
//! It writes its own port into the bundle, so the browser would dial a port that no preview has. This is the one place
//! where a body is changed: that port becomes 0, which its client reads as the page's own. The length stays the same,
//! so offsets and source maps hold.

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::{ACCEPT_ENCODING, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{Request, Response};
use memchr::memmem::Finder;
use wakegate_lifecycle::Port;

const X_POWERED_BY: HeaderName = HeaderName::from_static("x-powered-by");
pub(super) const SOCKET_PATH: &str = "/ws";

/// What stands before and after the port, and what fills the place of its other digits.
const SPELLINGS: [(&str, &str, char); 2] = [
    // Older versions: fields of a query.
    ("&hostname=0.0.0.0&port=", "&pathname=%2Fws&", '&'),
    // Newer ones, such as 6.5: JSON in a query, where `+` is a space.
    ("%22hostname%22%3A%220.0.0.0%22%2C%22port%22%3A", "%2C%22pathname%22%3A%22%2Fws%22", '+'),
];

pub(super) struct Bundle {
    pub(super) port: Port,
    /// For each spelling, the text with the server's own port, and that with the page's.
    changes: [(Finder<'static>, String); SPELLINGS.len()],
    /// The end of the last piece, if a match may begin there.
    held: Vec<u8>,
}

fn is_express<B>(response: &Response<B>) -> bool {
    response.headers().get(X_POWERED_BY).is_some_and(|name| name == "Express")
}

/// Version 4 refuses a host with a 200.
pub(super) fn may_be_refusal(response: &Response<Incoming>) -> bool {
    let is_html = || response.headers().get(CONTENT_TYPE).is_none_or(|name| name.as_bytes().starts_with(b"text/html"));
    response.body().size_hint().exact() == Some("Invalid Host header".len() as u64) && is_express(response) && is_html()
}

/// A compressed bundle could not be mended. The gateway compresses it afterwards.
pub(super) fn ask_for_plain_script<B>(request: &mut Request<B>) {
    if request.uri().path().ends_with(".js") {
        request.headers_mut().remove(ACCEPT_ENCODING);
    }
}

impl Bundle {
    /// Only a script of known length, so no stream is held back.
    pub(super) fn of(response: &Response<Incoming>, port: Port) -> Option<Box<Self>> {
        let is_script = |media_type: &HeaderValue| {
            [&b"text/javascript"[..], b"application/javascript"].iter().any(|js| media_type.as_bytes().starts_with(js))
        };
        let suspect = response.headers().get(CONTENT_TYPE).is_some_and(is_script)
            && is_express(response)
            && response.body().size_hint().exact().is_some();
        suspect.then(|| Box::new(Self::new(port)))
    }

    fn new(port: Port) -> Self {
        let changes = SPELLINGS.map(|(before, after, filler)| {
            let filling = String::from(filler).repeat(port.to_string().len() - 1);
            (Finder::new(&format!("{before}{port}{after}")).into_owned(), format!("{before}0{filling}{after}"))
        });
        Self { port, changes, held: Vec::new() }
    }

    /// Returns what to send, and whether it was changed.
    pub(super) fn mend(&mut self, piece: Bytes, is_last: bool) -> (Bytes, bool) {
        let mut bytes = if self.held.is_empty() { piece } else { [&self.held, &piece[..]].concat().into() };
        let (mut is_changed, mut begun) = (false, 0);
        for (own_port, pages_port) in &self.changes {
            let matches = Vec::from_iter(own_port.find_iter(&bytes));
            if !matches.is_empty() {
                let mut changed = Vec::from(bytes);
                matches.iter().for_each(|&at| changed[at..][..pages_port.len()].copy_from_slice(pages_port.as_bytes()));
                (bytes, is_changed) = (changed.into(), true);
            }
            let needle = own_port.needle();
            let start = (1..needle.len()).rev().find(|&length| !is_last && bytes.ends_with(&needle[..length]));
            begun = begun.max(start.unwrap_or(0));
        }
        self.held = bytes.split_off(bytes.len() - begun).into();
        (bytes, is_changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_port_changes_however_the_bundle_is_cut() {
        let bundle = |field, json| {
            format!("a&hostname=0.0.0.0&port={field}&pathname=%2Fws&x;").repeat(2)
                + &format!("%2C%22hostname%22%3A%220.0.0.0%22%2C%22port%22%3A{json}%2C%22pathname%22%3A%22%2Fws%22%7D")
                + "&hostname=0.0.0.0&port=9000&pathname=%2Fws&hostname="
        };
        let sent = bundle("8080", "8080");
        for size in 1..=sent.len() {
            let (mut mender, mut received) = (Bundle::new(Port::new(8080).unwrap()), Vec::new());
            let mut pieces = sent.as_bytes().chunks(size);
            while let Some(piece) = pieces.next() {
                received.extend(mender.mend(Bytes::copy_from_slice(piece), pieces.len() == 0).0);
            }
            assert_eq!(String::from_utf8(received).unwrap(), bundle("0&&&", "0+++"));
        }
    }
}
