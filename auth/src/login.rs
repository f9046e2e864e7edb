use secrecy::{ExposeSecret, SecretString};

use crate::{Keys, KeysError, Sealed};

/// A user name and password for someone else's service: a git host or an image registry.
#[derive(Clone, Debug)]
pub struct Login {
    pub username: SecretString,
    pub password: SecretString,
}

impl Login {
    pub fn seal(&self, keys: &Keys, owner: &str) -> Sealed {
        let plain = [self.username.expose_secret(), self.password.expose_secret()].join("\n");
        keys.seal(owner.as_bytes(), plain.as_bytes())
    }

    pub fn open(keys: &Keys, owner: &str, sealed: &Sealed) -> Result<Self, KeysError> {
        let plain = keys.open(owner.as_bytes(), sealed)?;
        let parts = str::from_utf8(plain.expose_secret()).ok().and_then(|text| text.split_once('\n'));
        let (username, password) = parts.ok_or(KeysError::CannotOpen)?;
        Ok(Self { username: username.into(), password: password.into() })
    }
}
