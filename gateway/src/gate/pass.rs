//! A request's right to be where it is, for as long as its response or its tunnel lasts.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::http::uri::PathAndQuery;
use wakegate_auth::{Credential, Fingerprint, Session};
use wakegate_lifecycle::{Access, Revision, Sandbox, State, Unreachable};

use crate::refusal::Refusal;
use crate::request::Visit;

#[derive(Clone)]
pub(crate) struct Pass {
    pub(crate) sandbox: Arc<Sandbox>,
    grant: Grant,
    address: IpAddr,
    /// The last record that it was known to hold under.
    checked: Cell<Revision>,
}

#[derive(Clone)]
pub(super) enum Grant {
    Open,
    PublicPath(PathAndQuery),
    Proved(Proof),
}

/// A password or a link that the visitor has shown.
#[derive(Clone, Copy)]
pub(super) struct Proof {
    pub(super) session: Session,
    pub(super) fingerprint: Fingerprint,
}

impl Proof {
    pub(super) fn new(credential: Credential, fingerprint: Fingerprint, lifetime: Duration) -> Self {
        Self { session: Session { credential, framed: false, expires: SystemTime::now() + lifetime }, fingerprint }
    }

    pub(super) fn remaining(&self) -> Duration {
        self.session.expires.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

impl Pass {
    pub(super) fn new(visit: &Visit<'_>, grant: Grant) -> Self {
        Self {
            sandbox: visit.sandbox.clone(),
            grant,
            address: visit.visitor.address,
            checked: Cell::new(visit.revision),
        }
    }

    /// `None` unless the visitor signed in.
    pub(crate) fn session(&self) -> Option<Session> {
        match self.grant {
            Grant::Proved(proof) => Some(proof.session),
            Grant::Open | Grant::PublicPath(_) => None,
        }
    }

    /// One atomic load, unless the sandbox's record has changed.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let revision = self.sandbox.revision();
        if revision == self.checked.get() {
            return Ok(());
        }
        let record = self.sandbox.record();
        let granted = record.gate.access() == Access::Public
            || match &self.grant {
                Grant::Open => false,
                Grant::PublicPath(path) => record.rules.is_public(path.path()),
                Grant::Proved(proof) => record.gate.fingerprint(proof.session.credential) == Some(proof.fingerprint),
            };
        match record.state {
            _ if !record.rules.allows(self.address) => return Err(Refusal::WrongNetwork),
            _ if !granted => return Err(Refusal::locked(&record)),
            State::Running | State::Sleeping(_) | State::Creating => self.checked.set(revision),
            state => return Err(Unreachable::Suspended(state).into()),
        }
        Ok(())
    }

    pub(crate) fn has_run_out(&self) -> bool {
        matches!(&self.grant, Grant::Proved(proof) if proof.remaining().is_zero())
    }

    /// Completes when it is revoked, or the sign-in behind it runs out.
    pub(crate) async fn ended(self) {
        let revoked = async {
            while self.check().is_ok() {
                self.sandbox.changed_since(self.checked.get()).await;
            }
        };
        match &self.grant {
            Grant::Proved(proof) => drop(tokio::time::timeout(proof.remaining(), revoked).await),
            Grant::Open | Grant::PublicPath(_) => revoked.await,
        }
    }
}
