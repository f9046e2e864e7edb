//! A preview's password, and all that is kept of it.

use std::fmt;
use std::sync::OnceLock;

use argon2::password_hash::{PasswordHasher, PasswordVerifier, phc};
use argon2::{Algorithm, Argon2, Params, Version};
use secrecy::{ExposeSecret, SecretString};
use unicode_normalization::UnicodeNormalization;

use crate::keys::{Keys, random_bytes};
use crate::queue::Queue;
use crate::session::Fingerprint;

const MIN_CHARS: usize = 8;
const MAX_CHARS: usize = 256;
const HINT_CHARS: usize = 4;
const MEMORY_KIB: u32 = 19 * 1024;
const PASSES: u32 = 2;

/// A valid password, in NFKC, so that it matches however a keyboard composes it.
#[derive(Clone, Debug)]
pub struct Password(SecretString);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PasswordError {
    #[error("must have {MIN_CHARS} to {MAX_CHARS} characters")]
    Length,
    #[error("must have no control characters, such as line ends, because a visitor cannot type them")]
    Control,
}

/// An Argon2id hash that is keyed with the server secret, and the password's last four characters.
pub struct PasswordHash {
    encoded: String,
    hint: String,
    fingerprint: Fingerprint,
    /// A fast keyed hash of the password, in memory only, once someone has presented it.
    pub(crate) memo: OnceLock<[u8; 32]>,
    pub(crate) queue: Queue,
}

impl Password {
    pub fn new(text: &str) -> Result<Self, PasswordError> {
        let normal: String = text.nfkc().take(MAX_CHARS + 1).collect();
        if !(MIN_CHARS..=MAX_CHARS).contains(&normal.chars().count()) {
            return Err(PasswordError::Length);
        }
        if normal.chars().any(char::is_control) {
            return Err(PasswordError::Control);
        }
        Ok(Self(normal.into()))
    }

    /// 80 random bits, in groups, without characters that look alike.
    pub fn generate() -> Self {
        const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
        let letter = |byte: &u8| char::from(ALPHABET[usize::from(byte % 32)]);
        let groups: Vec<String> =
            random_bytes::<16>().chunks(4).map(|group| group.iter().map(letter).collect()).collect();
        Self(groups.join("-").into())
    }

    /// Slow on purpose.
    pub(crate) fn hash(&self, keys: &Keys) -> PasswordHash {
        let text = self.0.expose_secret();
        let hash = hasher(keys)
            .hash_password_with_salt(text.as_bytes(), &random_bytes::<16>())
            .expect("the password and the salt are within Argon2's bounds");
        let hint = text.chars().skip(text.chars().count() - HINT_CHARS).collect();
        PasswordHash::from_stored(format!("{}{hash}", keys.id), hint)
    }
}

impl ExposeSecret<str> for Password {
    fn expose_secret(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PasswordHash {
    pub fn from_stored(encoded: String, hint: String) -> Self {
        let fingerprint = Fingerprint::of(encoded.as_bytes());
        Self { encoded, hint, fingerprint, memo: OnceLock::new(), queue: Queue::default() }
    }

    /// The key's id, then the PHC string.
    pub fn encoded(&self) -> &str {
        &self.encoded
    }

    /// For the owner only: never for a page or a log.
    pub fn hint(&self) -> &str {
        &self.hint
    }

    /// Differs each time that a password is set, even to the same text.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// Slow on purpose.
    pub(crate) fn matches(&self, password: &Password, keys: &Keys) -> bool {
        let parsed = self.encoded.strip_prefix(&keys.id.to_string()).and_then(|text| phc::PasswordHash::new(text).ok());
        parsed.is_some_and(|hash| hasher(keys).verify_password(password.expose_secret().as_bytes(), &hash).is_ok())
    }
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PasswordHash([REDACTED])")
    }
}

fn hasher(keys: &Keys) -> Argon2<'_> {
    Params::new(MEMORY_KIB, PASSES, 1, None)
        .and_then(|params| {
            Argon2::new_with_secret(keys.pepper.expose_secret(), Algorithm::Argon2id, Version::V0x13, params)
        })
        .expect("the parameters are valid constants")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ServerSecret;

    #[test]
    fn length_is_counted_in_characters() {
        assert_eq!(Password::new(&"é".repeat(7)).err(), Some(PasswordError::Length));
        assert_eq!(Password::new(&"e\u{301}".repeat(7)).err(), Some(PasswordError::Length));
        assert!(Password::new(&"é".repeat(8)).is_ok());
        assert!(Password::new(&"🔑".repeat(256)).is_ok());
        assert_eq!(Password::new(&"a".repeat(257)).err(), Some(PasswordError::Length));
        assert_eq!(Password::new("from-a-file\n").err(), Some(PasswordError::Control));
    }

    #[test]
    fn a_hash_matches_any_composition_and_needs_the_server_secret() {
        let keys = Keys::new(&ServerSecret::generate());
        let hash = Password::new("crème brûlée").unwrap().hash(&keys);
        let decomposed = Password::new("cre\u{300}me bru\u{302}le\u{301}e").unwrap();

        assert!(hash.encoded().starts_with("1$argon2id$v=19$m=19456,t=2,p=1$"));
        assert_eq!(hash.hint(), "ûlée");
        assert!(hash.matches(&decomposed, &keys));
        assert!(!hash.matches(&Password::new("creme brulee").unwrap(), &keys));
        assert!(!hash.matches(&decomposed, &Keys::new(&ServerSecret::generate())));
        assert!(!format!("{hash:?} {decomposed:?}").contains("lée"));
    }
}
