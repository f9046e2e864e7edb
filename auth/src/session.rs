//! A sign-in, as the value of the gate's cookie or of a ticket for another port.
//!
//! The value has the session's fields and a MAC. The MAC also covers the host that the value is for and the credential
//! that earned it. Nothing is stored, so sign-ins survive a restart and end the moment that the credential does.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use crate::keys::{Keys, mac, same_secret};
use crate::link::LinkId;

/// The key's id, flags, the link's id, the session's end and the value's own end.
const FIELD_BYTES: usize = 1 + 1 + 8 + 8 + 8;
const BY_LINK: u8 = 1;
const FRAMED: u8 = 2;
/// A page redeems its tickets at once. This allows for a slow network.
const TICKET_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session {
    pub credential: Credential,
    /// Whether it began inside another site's frame.
    pub framed: bool,
    pub expires: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credential {
    Password,
    Link(LinkId),
}

/// The two things that carry a session. Neither passes for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Voucher {
    Cookie,
    /// Short-lived, and good only for getting a cookie.
    Ticket,
}

/// The one preview host that a voucher is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Audience {
    pub sandbox: [u8; 16],
    pub port: u16,
}

/// Stands for one password or link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    pub(crate) fn of(credential: &[u8]) -> Self {
        Self::from_digest(digest::digest(&digest::SHA256, credential).as_ref())
    }

    pub(crate) fn from_digest(sha256: &[u8]) -> Self {
        let mut prefix = [0; 16];
        prefix.copy_from_slice(&sha256[..16]);
        Self(prefix)
    }
}

impl Keys {
    pub fn issue(
        &self,
        voucher: Voucher,
        session: Session,
        audience: Audience,
        earned_by: Fingerprint,
        now: SystemTime,
    ) -> String {
        let (flags, link) = match session.credential {
            Credential::Password => (0, [0; 8]),
            Credential::Link(id) => (BY_LINK, id.0),
        };
        let good_until =
            if voucher == Voucher::Ticket { session.expires.min(now + TICKET_LIFETIME) } else { session.expires };
        let flags = if session.framed { flags | FRAMED } else { flags };
        let fields = [
            &[self.id, flags][..],
            &link,
            &unix_seconds(session.expires).to_be_bytes(),
            &unix_seconds(good_until).to_be_bytes(),
        ]
        .concat();
        BASE64_URL_SAFE_NO_PAD.encode([&fields[..], &self.tag(voucher, &fields, audience, earned_by)].concat())
    }

    /// The session in `value`, if it is ours, for this audience and current. `look_up` gives the fingerprint that a
    /// credential has now, or `None` if it lets nobody in any more.
    pub fn verify(
        &self,
        voucher: Voucher,
        value: &[u8],
        audience: Audience,
        look_up: impl FnOnce(Credential) -> Option<Fingerprint>,
        now: SystemTime,
    ) -> Option<(Session, Fingerprint)> {
        let mut bytes = [0; FIELD_BYTES + 32];
        let length = BASE64_URL_SAFE_NO_PAD.decode_slice(value, &mut bytes).ok()?;
        let (fields, tag) = bytes[..length].split_at_checked(FIELD_BYTES)?;
        let (&flags, rest) = fields.strip_prefix(&[self.id])?.split_first()?;
        let ([link, expires, good_until], _) = rest.as_chunks::<8>() else { return None };
        let credential = if flags & BY_LINK == 0 { Credential::Password } else { Credential::Link(LinkId(*link)) };
        let earned_by = look_up(credential)?;
        if unix_seconds(now) >= u64::from_be_bytes(*good_until)
            || !same_secret(tag, &self.tag(voucher, fields, audience, earned_by))
        {
            return None;
        }
        let expires = UNIX_EPOCH.checked_add(Duration::from_secs(u64::from_be_bytes(*expires)))?;
        Some((Session { credential, framed: flags & FRAMED != 0, expires }, earned_by))
    }

    fn tag(&self, voucher: Voucher, fields: &[u8], audience: Audience, earned_by: Fingerprint) -> [u8; 32] {
        let key = if voucher == Voucher::Cookie { &self.session } else { &self.ticket };
        mac(key, &[fields, &audience.sandbox, &audience.port.to_be_bytes(), &earned_by.0])
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Voucher::{Cookie, Ticket};
    use super::*;
    use crate::ServerSecret;

    const HOST: Audience = Audience { sandbox: [7; 16], port: 3000 };
    const FIRST: Fingerprint = Fingerprint([1; 16]);

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn session() -> Session {
        Session { credential: Credential::Link(LinkId([9; 8])), framed: true, expires: at(100) }
    }

    #[test]
    fn a_voucher_is_good_for_one_use_one_host_one_credential_and_until_its_end() {
        let keys = Keys::new(&ServerSecret::generate());
        for (voucher, other, end) in [(Cookie, Ticket, 100), (Ticket, Cookie, 60)] {
            let value = keys.issue(voucher, session(), HOST, FIRST, at(0)).into_bytes();
            let verify = |voucher, host, current, now| keys.verify(voucher, &value, host, |_| current, at(now));

            assert_eq!(verify(voucher, HOST, Some(FIRST), end - 1), Some((session(), FIRST)));
            assert_eq!(verify(voucher, HOST, Some(FIRST), end), None);
            assert_eq!(verify(other, HOST, Some(FIRST), 0), None);
            assert_eq!(verify(voucher, Audience { port: 3001, ..HOST }, Some(FIRST), 0), None);
            assert_eq!(verify(voucher, Audience { sandbox: [8; 16], ..HOST }, Some(FIRST), 0), None);
            assert_eq!(verify(voucher, HOST, Some(Fingerprint([2; 16])), 0), None);
            assert_eq!(verify(voucher, HOST, None, 0), None);
            assert_eq!(
                Keys::new(&ServerSecret::generate()).verify(voucher, &value, HOST, |_| Some(FIRST), at(0)),
                None
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_edit_of_a_cookie_passes(index in 0..78_usize, byte: u8, keep in 0..78_usize, extra in ".{1,80}") {
            let keys = Keys::new(&ServerSecret::generate());
            let value = keys.issue(Cookie, session(), HOST, FIRST, at(0)).into_bytes();
            let mut changed = value.clone();
            changed[index] = byte;
            for edit in [changed, value[..keep].to_vec(), [&value, extra.as_bytes()].concat()] {
                prop_assert_eq!(keys.verify(Cookie, &edit, HOST, |_| Some(FIRST), at(0)).is_some(), edit == value);
            }
        }
    }
}
