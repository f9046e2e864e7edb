//! The value of the gate's cookie: a key id, an expiry, and a MAC.
//!
//! The MAC also covers the host that the cookie is for and the credential that earned it. Neither is in the value, and
//! nothing is stored, so sign-ins survive a restart and end the moment that the credential changes.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use crate::keys::{Keys, mac, same_secret};

const VALUE_BYTES: usize = 1 + 8 + 32;

/// The one preview host that a session is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Audience {
    pub sandbox: [u8; 16],
    pub port: u16,
}

/// Stands for one credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    pub(crate) fn of(credential: &[u8]) -> Self {
        let mut prefix = [0; 16];
        prefix.copy_from_slice(&digest::digest(&digest::SHA256, credential).as_ref()[..16]);
        Self(prefix)
    }
}

impl Keys {
    pub fn issue_session(&self, audience: Audience, earned_by: Fingerprint, expires: SystemTime) -> String {
        let expires = unix_seconds(expires).to_be_bytes();
        let tag = self.session_tag(audience, earned_by, expires);
        BASE64_URL_SAFE_NO_PAD.encode([&[self.id][..], &expires, &tag].concat())
    }

    /// Whether `value` is a session for this audience and credential that has not ended yet.
    pub fn check_session(&self, value: &[u8], audience: Audience, earned_by: Fingerprint, now: SystemTime) -> bool {
        let check = || {
            let mut bytes = [0; VALUE_BYTES];
            let length = BASE64_URL_SAFE_NO_PAD.decode_slice(value, &mut bytes).ok()?;
            let (expires, tag) = bytes[..length].strip_prefix(&[self.id])?.split_first_chunk::<8>()?;
            let current = unix_seconds(now) < u64::from_be_bytes(*expires);
            Some(current && same_secret(tag, &self.session_tag(audience, earned_by, *expires)))
        };
        check() == Some(true)
    }

    fn session_tag(&self, audience: Audience, earned_by: Fingerprint, expires: [u8; 8]) -> [u8; 32] {
        mac(&self.session, &[&audience.sandbox, &audience.port.to_be_bytes(), &earned_by.0, &expires])
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ServerSecret;

    const HOST: Audience = Audience { sandbox: [7; 16], port: 3000 };

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn a_session_is_good_for_one_host_one_credential_and_until_its_end() {
        let (keys, password) = (Keys::new(&ServerSecret::generate()), Fingerprint::of(b"first"));
        let value = keys.issue_session(HOST, password, at(100)).into_bytes();

        assert!(keys.check_session(&value, HOST, password, at(99)));
        assert!(!keys.check_session(&value, HOST, password, at(100)));
        assert!(!keys.check_session(&value, Audience { port: 3001, ..HOST }, password, at(0)));
        assert!(!keys.check_session(&value, Audience { sandbox: [8; 16], ..HOST }, password, at(0)));
        assert!(!keys.check_session(&value, HOST, Fingerprint::of(b"second"), at(0)));
        assert!(!Keys::new(&ServerSecret::generate()).check_session(&value, HOST, password, at(0)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_edit_of_a_session_passes(index in 0..55_usize, byte: u8, keep in 0..55_usize, extra in ".{1,80}") {
            let (keys, password) = (Keys::new(&ServerSecret::generate()), Fingerprint::of(b"p"));
            let value = keys.issue_session(HOST, password, at(100)).into_bytes();
            let mut changed = value.clone();
            changed[index] = byte;
            for edit in [changed, value[..keep].to_vec(), [&value, extra.as_bytes()].concat()] {
                prop_assert_eq!(keys.check_session(&edit, HOST, password, at(0)), edit == value);
            }
        }
    }
}
