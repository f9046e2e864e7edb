//! The cookie that a connection last got in with, so that its next requests cost no MAC.

use std::cell::RefCell;

use wakegate_auth::same_secret;
use wakegate_lifecycle::{PreviewHost, Revision};

use super::pass::Proof;

#[derive(Default)]
pub(crate) struct Memo(RefCell<Option<Box<Entry>>>);

struct Entry {
    cookie: Vec<u8>,
    /// Any change to the sandbox, such as a new password, is a new revision.
    scope: (PreviewHost, Revision),
    proof: Proof,
}

impl Memo {
    /// A load balancer sends many visitors over one connection, so the cookie is compared as the secret that it is.
    pub(super) fn recall_or(
        &self,
        cookie: &[u8],
        scope: (PreviewHost, Revision),
        verify: impl FnOnce() -> Option<Proof>,
    ) -> Option<Proof> {
        let mut last = self.0.borrow_mut();
        if let Some(last) = last.as_ref().filter(|last| last.scope == scope && same_secret(&last.cookie, cookie)) {
            return Some(last.proof).filter(|proof| !proof.remaining().is_zero());
        }
        verify().inspect(|&proof| *last = Some(Box::new(Entry { cookie: cookie.to_vec(), scope, proof })))
    }
}
