//! No change to a cookie passes for it, and a link's token has one spelling.
#![no_main]

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use secrecy::ExposeSecret;
use wakegate_auth::{Audience, Credential, Fingerprint, Keys, LinkToken, ServerSecret, Session, Voucher};

const AUDIENCE: Audience = Audience { sandbox: [7; 16], port: 3000 };

static ISSUED: LazyLock<(Keys, Fingerprint, String)> = LazyLock::new(|| {
    let (keys, link) = (Keys::new(&ServerSecret::generate()), LinkToken::generate());
    let expires = UNIX_EPOCH + Duration::from_secs(60);
    let session = Session { credential: Credential::Link(link.id()), framed: false, expires };
    let cookie = keys.issue(Voucher::Cookie, session, AUDIENCE, link.digest().fingerprint(), UNIX_EPOCH);
    (keys, link.digest().fingerprint(), cookie)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (keys, fingerprint, cookie) = &*ISSUED;
    let changed = Vec::from_iter(cookie.bytes().zip(bytes.iter().chain([0].iter().cycle())).map(|(a, b)| a ^ b));
    for value in [bytes, &changed] {
        let passes = |voucher| keys.verify(voucher, value, AUDIENCE, |_| Some(*fingerprint), UNIX_EPOCH).is_some();
        assert_eq!((passes(Voucher::Cookie), passes(Voucher::Ticket)), (value == cookie.as_bytes(), false));
    }
    if let Some(token) = LinkToken::parse(bytes) {
        assert_eq!(token.to_text().expose_secret().as_bytes(), bytes.trim_ascii());
    }
});
