//! Decides who gets past a preview's gate.

pub(crate) mod cookie;
mod login;
mod provenance;

use std::sync::Arc;
use std::time::SystemTime;

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName};
use wakegate_auth::{Attempt, Audience, PasswordHash};
use wakegate_lifecycle::Access;

pub(crate) use self::login::{LOGIN_PATH, login};
pub(crate) use self::provenance::SEC_FETCH_DEST;
use crate::refusal::Refusal;
use crate::request::Visit;

const PASSWORD_HEADER: HeaderName = HeaderName::from_static("x-wakegate-password");

pub(crate) async fn check(visit: &Visit<'_>, method: &Method, headers: &HeaderMap) -> Result<(), Refusal> {
    let hash = match &visit.sandbox.record().access {
        Access::Public => return Ok(()),
        Access::Links => return Err(Refusal::Private),
        Access::Password(hash) if is_signed_in(visit, hash, method, headers) => return Ok(()),
        Access::Password(hash) => hash.clone(),
    };
    Box::pin(check_header(visit, &hash, headers)).await
}

fn is_signed_in(visit: &Visit<'_>, hash: &PasswordHash, method: &Method, headers: &HeaderMap) -> bool {
    let (keys, now) = (visit.visitor.worker.gateway.verifier.keys(), SystemTime::now());
    provenance::is_trusted(visit, method, headers)
        && cookie::sessions(headers, visit.visitor.scheme())
            .any(|session| keys.check_session(session, audience(visit), hash.fingerprint(), now))
}

async fn check_header(visit: &Visit<'_>, hash: &Arc<PasswordHash>, headers: &HeaderMap) -> Result<(), Refusal> {
    let text = String::from_utf8_lossy(headers.get(PASSWORD_HEADER).ok_or(Refusal::NeedsPassword)?.as_bytes());
    Ok(visit.visitor.worker.gateway.verifier.verify(hash, &attempt(visit, &text)).await?)
}

fn audience(visit: &Visit<'_>) -> Audience {
    Audience { sandbox: visit.target.host.sandbox.bytes(), port: visit.target.host.port.get() }
}

fn attempt<'a>(visit: &Visit<'_>, text: &'a str) -> Attempt<'a> {
    Attempt { sandbox: visit.target.host.sandbox.bytes(), visitor: visit.visitor.address, text }
}
