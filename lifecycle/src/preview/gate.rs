//! The credentials that open a sandbox's previews.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakegate_auth::{Credential, Fingerprint, LinkDigest, LinkId, LinkToken, PasswordHash};

use crate::{Error, Port, Timestamp};

/// Links are part of the record, which is copied at every change. Expired ones don't count.
const MAX_LINKS: usize = 500;

#[derive(Clone, Debug, Default)]
pub struct Gate {
    pub(crate) access: Access,
    /// Kept under any access, so that going back to `Password` needs no new one.
    pub(crate) password: Option<Arc<PasswordHash>>,
    pub(crate) links: Vec<ShareLink>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    Public,
    /// The password, or a share link.
    Password,
    Links,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareLink {
    pub id: LinkId,
    /// Where its URL leads. It opens the sandbox's other ports too.
    pub port: Port,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub single_use: bool,
    /// When a single-use link was redeemed. The sign-in that it earned lasts on.
    pub used_at: Option<Timestamp>,
    digest: LinkDigest,
}

impl Gate {
    pub fn access(&self) -> Access {
        self.access
    }

    pub fn password_hint(&self) -> Option<&str> {
        self.password.as_deref().map(PasswordHash::hint)
    }

    /// The password, if it lets anyone in.
    pub fn active_password(&self) -> Option<&Arc<PasswordHash>> {
        self.password.as_ref().filter(|_| self.access == Access::Password)
    }

    /// Those that have not expired, oldest first.
    pub fn links(&self) -> impl DoubleEndedIterator<Item = &ShareLink> {
        let now = Timestamp::now();
        self.links.iter().filter(move |link| link.expires_at > now)
    }

    /// The link that a token belongs to, spent or not.
    pub fn link_for(&self, token: &LinkToken) -> Option<&ShareLink> {
        self.links().find(|link| link.id == token.id() && link.digest.matches(token))
    }

    /// `None` for a credential that lets nobody in any more.
    pub fn fingerprint(&self, credential: Credential) -> Option<Fingerprint> {
        match credential {
            Credential::Password => self.active_password().map(|hash| hash.fingerprint()),
            Credential::Link(id) => self.links().find(|link| link.id == id).map(ShareLink::fingerprint),
        }
    }

    /// The same password, but no share link. The hash is a new one, since what it remembers is about one sandbox.
    pub(crate) fn for_fork(&self) -> Self {
        let copy = |hash: &PasswordHash| PasswordHash::from_stored(hash.encoded().to_owned(), hash.hint().to_owned());
        Self { access: self.access, password: self.password.as_deref().map(copy).map(Arc::new), links: Vec::new() }
    }

    pub(crate) fn set_access(&mut self, access: Access) -> Result<(), Error> {
        if access == Access::Password && self.password.is_none() {
            return Err(Error::NoPassword);
        }
        self.access = access;
        Ok(())
    }

    pub(crate) fn set_password(&mut self, hash: PasswordHash) {
        (self.access, self.password) = (Access::Password, Some(Arc::new(hash)));
    }

    /// Never opens a preview: only asking for `Public` does that.
    pub(crate) fn clear_password(&mut self) {
        self.password = None;
        if self.access == Access::Password {
            self.access = Access::Links;
        }
    }

    pub(crate) fn add_link(&mut self, link: ShareLink) -> Result<(), Error> {
        self.links = self.links().cloned().collect();
        if self.links.len() >= MAX_LINKS {
            return Err(Error::TooMany(MAX_LINKS, "share links"));
        }
        self.links.push(link);
        Ok(())
    }

    pub(crate) fn revoke_link(&mut self, id: LinkId) -> Result<(), Error> {
        self.links.remove(self.links.iter().position(|link| link.id == id).ok_or(Error::NotFound("link"))?);
        Ok(())
    }

    pub(crate) fn spend_link(&mut self, id: LinkId) -> Result<(), Error> {
        let unspent = self.links.iter_mut().find(|link| link.id == id && link.used_at.is_none());
        unspent.ok_or(Error::NotFound("link"))?.used_at = Some(Timestamp::now());
        Ok(())
    }
}

impl Access {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Public, Self::Password, Self::Links].into_iter().find(|access| access.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Password => "password",
            Self::Links => "links",
        }
    }
}

impl ShareLink {
    pub(crate) fn new(token: &LinkToken, port: Port, expires_at: Timestamp, single_use: bool) -> Self {
        Self {
            id: token.id(),
            port,
            created_at: Timestamp::now(),
            expires_at,
            single_use,
            used_at: None,
            digest: token.digest(),
        }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.digest.fingerprint()
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn links_are_capped_but_expired_ones_make_room() {
        let link = |expires_at| ShareLink::new(&LinkToken::generate(), Port::MIN, Timestamp(expires_at), false);
        let mut gate = Gate::default();
        for _ in 0..MAX_LINKS {
            gate.add_link(link(0)).unwrap();
            gate.add_link(link(i64::MAX)).unwrap();
        }
        assert_matches!(gate.add_link(link(i64::MAX)), Err(Error::TooMany(MAX_LINKS, _)));
    }
}
