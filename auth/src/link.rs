//! The secret of a share link. It is random and long, so a plain digest is all that the store needs.

use std::fmt;

use aws_lc_rs::digest;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use secrecy::{ExposeSecret, SecretBox, SecretString};
use serde::{Deserialize, Serialize};

use crate::keys::{random_bytes, same_secret};
use crate::session::Fingerprint;

/// Lets secret scanners know the token for what it is.
const PREFIX: &str = "wgl_";
const SECRET_BYTES: usize = 24;

/// Names a link among its sandbox's. It is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkId(pub(crate) [u8; 8]);

#[derive(Debug)]
pub struct LinkToken {
    id: LinkId,
    secret: SecretBox<[u8; SECRET_BYTES]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkDigest([u8; 32]);

impl LinkToken {
    pub fn generate() -> Self {
        Self { id: LinkId(random_bytes()), secret: SecretBox::new(Box::new(random_bytes())) }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut bytes = [0; 8 + SECRET_BYTES];
        let length =
            BASE64_URL_SAFE_NO_PAD.decode_slice(text.trim_ascii().strip_prefix(PREFIX.as_bytes())?, &mut bytes).ok()?;
        let (id, secret) = bytes[..length].split_first_chunk()?;
        Some(Self { id: LinkId(*id), secret: SecretBox::new(Box::new(secret.try_into().ok()?)) })
    }

    pub fn to_text(&self) -> SecretString {
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode([&self.id.0[..], self.secret.expose_secret()].concat()))
            .into()
    }

    pub fn id(&self) -> LinkId {
        self.id
    }

    pub fn digest(&self) -> LinkDigest {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest::digest(&digest::SHA256, self.secret.expose_secret()).as_ref());
        LinkDigest(bytes)
    }
}

impl LinkDigest {
    pub fn matches(&self, token: &LinkToken) -> bool {
        same_secret(&self.0, &token.digest().0)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::from_digest(&self.0)
    }
}

impl LinkId {
    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text.strip_prefix("lnk_")?, &mut bytes).ok()?;
        Some(Self(bytes))
    }
}

impl fmt::Display for LinkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lnk_{}", hex::encode(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_matches_its_digest() {
        let token = LinkToken::generate();
        let text = token.to_text().expose_secret().to_owned();
        let passes =
            |text: &str| LinkToken::parse(text.as_bytes()).is_some_and(|parsed| token.digest().matches(&parsed));
        assert!(passes(&format!(" {text}\n")));
        let mut edited = text.clone();
        edited.replace_range(30..31, if &text[30..31] == "A" { "B" } else { "A" });
        for wrong in ["", &text[..text.len() - 4], &format!("{text}AAAA"), &edited] {
            assert!(!passes(wrong), "{wrong}");
        }
    }
}
