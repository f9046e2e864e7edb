//! The server secret, and the keys that come from it.
//!
//! The secret lives outside the store, so a copy of the store alone yields neither an environment nor a hash to crack.
//! All that is made with it starts with the key's id, which leaves room to rotate it.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::{ExposeSecret, SecretBox, SecretSlice, SecretString};

/// The secret as it is kept in a file: the key's id, a colon, and 32 bytes in hex.
pub struct ServerSecret {
    id: u8,
    bytes: SecretBox<[u8; 32]>,
}

/// One key for each purpose.
pub struct Keys {
    pub(crate) id: u8,
    pub(crate) session: hmac::Key,
    pub(crate) ticket: hmac::Key,
    pub(crate) memo: hmac::Key,
    pub(crate) pepper: SecretBox<[u8; 32]>,
    digests: hmac::Key,
    sealing: LessSafeKey,
    public_name: String,
}

/// Encrypted bytes, as text for the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed(pub String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeysError {
    #[error("this is not a server secret: expected a key id, a colon and 64 hex digits")]
    MalformedSecret,
    #[error("a stored value was encrypted with another server secret, or is damaged")]
    CannotOpen,
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("AWS-LC aborts rather than return without randomness");
    bytes
}

impl ServerSecret {
    pub fn generate() -> Self {
        Self { id: 1, bytes: SecretBox::new(Box::new(random_bytes())) }
    }

    pub fn parse(text: &str) -> Result<Self, KeysError> {
        let (id, digits) = text.trim().split_once(':').ok_or(KeysError::MalformedSecret)?;
        let mut bytes = Box::new([0; 32]);
        hex::decode_to_slice(digits, bytes.as_mut_slice()).map_err(|_| KeysError::MalformedSecret)?;
        Ok(Self { id: id.parse().map_err(|_| KeysError::MalformedSecret)?, bytes: SecretBox::new(bytes) })
    }

    pub fn to_text(&self) -> SecretString {
        format!("{}:{}", self.id, hex::encode(self.bytes.expose_secret())).into()
    }
}

impl Keys {
    pub fn new(secret: &ServerSecret) -> Self {
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret.bytes.expose_secret());
        let derive = |purpose: &str| mac(&root, &[purpose.as_bytes()]);
        let sealing = UnboundKey::new(&AES_256_GCM_SIV, &derive("sealing")).expect("32 bytes are an AES-256 key");
        Self {
            id: secret.id,
            session: hmac::Key::new(hmac::HMAC_SHA256, &derive("session")),
            ticket: hmac::Key::new(hmac::HMAC_SHA256, &derive("ticket")),
            memo: hmac::Key::new(hmac::HMAC_SHA256, &derive("memo")),
            pepper: SecretBox::new(Box::new(derive("pepper"))),
            digests: hmac::Key::new(hmac::HMAC_SHA256, &derive("digests")),
            sealing: LessSafeKey::new(sealing),
            public_name: hex::encode(&derive("public name")[..8]),
        }
    }

    /// Tells this secret from others, and gives nothing of it away.
    pub fn public_name(&self) -> &str {
        &self.public_name
    }

    /// Tells equal texts from different ones, without letting a password inside them be guessed.
    pub fn digest(&self, text: &[u8]) -> String {
        hex::encode(mac(&self.digests, &[text]))
    }

    /// Encrypts `plain` so that it opens only for the same `owner`.
    pub fn seal(&self, owner: &[u8], plain: &[u8]) -> Sealed {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut cipher = plain.to_vec();
        self.sealing
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner), &mut cipher)
            .expect("only an input of 64 GiB cannot be sealed");
        Sealed(BASE64_STANDARD.encode([&[self.id][..], &nonce, &cipher].concat()))
    }

    pub fn open(&self, owner: &[u8], sealed: &Sealed) -> Result<SecretSlice<u8>, KeysError> {
        let open = || {
            let bytes = BASE64_STANDARD.decode(&sealed.0).ok()?;
            let (nonce, cipher) = bytes.strip_prefix(&[self.id])?.split_first_chunk::<NONCE_LEN>()?;
            let mut plain = cipher.to_vec();
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let length = self.sealing.open_in_place(nonce, Aad::from(owner), &mut plain).ok()?.len();
            plain.truncate(length);
            Some(plain.into())
        };
        open().ok_or(KeysError::CannotOpen)
    }
}

/// HMAC-SHA-256 of the parts in a row. At most one of them may vary in length.
pub(crate) fn mac(key: &hmac::Key, parts: &[&[u8]]) -> [u8; 32] {
    let mut context = hmac::Context::with_key(key);
    parts.iter().for_each(|part| context.update(part));
    let mut tag = [0; 32];
    tag.copy_from_slice(context.sign().as_ref());
    tag
}

/// Takes the same time wherever they differ.
pub fn same_secret(a: &[u8], b: &[u8]) -> bool {
    aws_lc_rs::constant_time::verify_slices_are_equal(a, b).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_for_its_owner_and_secret() {
        let secret = ServerSecret::generate();
        let sealed = Keys::new(&secret).seal(b"a", b"TOKEN=1");
        let reloaded = Keys::new(&ServerSecret::parse(&format!("{}\r\n", secret.to_text().expose_secret())).unwrap());

        assert_eq!(reloaded.open(b"a", &sealed).unwrap().expose_secret(), b"TOKEN=1");
        assert!(reloaded.open(b"b", &sealed).is_err());
        assert!(Keys::new(&ServerSecret::generate()).open(b"a", &sealed).is_err());
        assert!(reloaded.open(b"a", &Sealed("AQ==".into())).is_err());
    }

    #[test]
    fn a_damaged_secret_is_refused() {
        for text in ["", "1:", "1:abcd", &"0".repeat(64), &format!("x:{}", "0".repeat(64))] {
            assert_eq!(ServerSecret::parse(text).err(), Some(KeysError::MalformedSecret), "{text}");
        }
    }
}
