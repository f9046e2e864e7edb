use aws_lc_rs::digest::{SHA256, digest};
use secrecy::{ExposeSecret, SecretString};

use crate::keys::{random_bytes, same_secret};

/// Anything shorter could be guessed, and an empty file must not open the API.
const MIN_CHARS: usize = 16;

/// The bearer token that may do everything through the API.
#[derive(Debug)]
pub struct AdminToken(SecretString);

/// An account's bearer token. It is random and long, so a plain digest is all that the store needs.
#[derive(Debug)]
pub struct ApiToken(SecretString);

impl ApiToken {
    /// The prefix lets secret scanners know it for what it is.
    pub fn generate() -> Self {
        Self(format!("wgt_{}", hex::encode(random_bytes::<32>())).into())
    }

    pub fn digest_of(presented: &str) -> String {
        hex::encode(digest(&SHA256, presented.as_bytes()))
    }
}

impl ExposeSecret<str> for ApiToken {
    fn expose_secret(&self) -> &str {
        self.0.expose_secret()
    }
}

impl AdminToken {
    pub fn generate() -> Self {
        Self(format!("wg_{}", hex::encode(random_bytes::<32>())).into())
    }

    /// Takes a token from a file that an operator may have written.
    pub fn parse(text: &str) -> Result<Self, String> {
        let token = text.trim();
        if token.len() < MIN_CHARS || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a token has at least {MIN_CHARS} ASCII characters, and no spaces"));
        }
        Ok(Self(token.into()))
    }

    pub fn matches(&self, presented: &str) -> bool {
        same_secret(self.0.expose_secret().as_bytes(), presented.as_bytes())
    }
}

impl ExposeSecret<str> for AdminToken {
    fn expose_secret(&self) -> &str {
        self.0.expose_secret()
    }
}
