//! Decides who gets past a preview's gate. `docs/gate.md` has the threat model.

pub(crate) mod cookie;
pub(crate) mod cors;
pub(crate) mod embed;
mod login;
mod memo;
mod pass;
mod provenance;

use std::time::SystemTime;

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName};
use wakegate_auth::{Attempt, Audience, Credential, LinkToken, Voucher};
use wakegate_lifecycle::{Access, PreviewHost};

pub(crate) use self::embed::Framing;
pub(crate) use self::login::{login, logout};
pub(crate) use self::memo::Memo;
pub(crate) use self::pass::Pass;
use self::pass::{Grant, Proof};
pub(crate) use self::provenance::{SEC_FETCH_DEST, SEC_FETCH_SITE};
use crate::refusal::Refusal;
use crate::request::Visit;

const PASSWORD_HEADER: HeaderName = HeaderName::from_static("x-wakegate-password");
const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-wakegate-token");

pub(crate) async fn check(visit: &Visit<'_>, method: &Method, headers: &HeaderMap) -> Result<Pass, Refusal> {
    let grant = match at_a_glance(visit, method, headers) {
        Some(grant) => grant,
        None if visit.record.rules.is_public(visit.target.path()) => {
            Grant::PublicPath(visit.target.path_and_query.clone())
        }
        None => Grant::Proved(Box::pin(from_script_header(visit, headers)).await?),
    };
    Ok(Pass::new(visit, grant))
}

/// As `check`, but no public path gets round it.
pub(crate) async fn check_credentials(visit: &Visit<'_>, method: &Method, headers: &HeaderMap) -> Result<(), Refusal> {
    match at_a_glance(visit, method, headers) {
        Some(_) => Ok(()),
        None => from_script_header(visit, headers).await.map(drop),
    }
}

/// What takes neither a password hash nor the store.
fn at_a_glance(visit: &Visit<'_>, method: &Method, headers: &HeaderMap) -> Option<Grant> {
    if visit.record.gate.access() == Access::Public {
        return Some(Grant::Open);
    }
    let sessions =
        provenance::is_trusted(visit, method, headers).then(|| cookie::sessions(headers, visit.visitor.scheme()))?;
    let (memo, scope) = (&visit.visitor.memo, (visit.target.host, visit.revision));
    let prove = |value| memo.recall_or(value, scope, || from_voucher(visit, Voucher::Cookie, value));
    sessions.filter_map(prove).next().map(Grant::Proved)
}

fn from_voucher(visit: &Visit<'_>, voucher: Voucher, value: &[u8]) -> Option<Proof> {
    let (keys, record) = (visit.visitor.gateway().verifier.keys(), visit.sandbox.record());
    let current = |credential| record.gate.fingerprint(credential);
    let (session, fingerprint) =
        keys.verify(voucher, value, audience(visit.target.host), current, SystemTime::now())?;
    Some(Proof { session, fingerprint })
}

async fn from_script_header(visit: &Visit<'_>, headers: &HeaderMap) -> Result<Proof, Refusal> {
    match (headers.get(TOKEN_HEADER), headers.get(PASSWORD_HEADER)) {
        (Some(token), _) => from_link(visit, token.as_bytes()).await,
        (None, Some(password)) => {
            from_password(visit, &String::from_utf8_lossy(password.as_bytes()), Sender::Script).await
        }
        (None, None) => Err(Refusal::locked(&visit.sandbox.record())),
    }
}

enum Sender {
    Form,
    Script,
}

async fn from_password(visit: &Visit<'_>, text: &str, sender: Sender) -> Result<Proof, Refusal> {
    let hash = visit.sandbox.record().gate.active_password().cloned().ok_or(Refusal::Private)?;
    let gateway = visit.visitor.gateway();
    let attempt = Attempt { sandbox: visit.target.host.sandbox.bytes(), visitor: visit.visitor.address, text };
    match sender {
        Sender::Form => gateway.verifier.sign_in(&hash, &attempt).await?,
        Sender::Script => gateway.verifier.verify(&hash, &attempt).await?,
    }
    Ok(Proof::new(Credential::Password, hash.fingerprint(), gateway.session_lifetime))
}

/// Spends a single-use link. There is no throttle: a token is too long to guess.
async fn from_link(visit: &Visit<'_>, token: &[u8]) -> Result<Proof, Refusal> {
    let link = LinkToken::parse(token).and_then(|token| visit.sandbox.record().gate.link_for(&token).cloned());
    let link = link.filter(|link| link.used_at.is_none()).ok_or(Refusal::DeadLink)?;
    if link.single_use {
        visit.sandbox.spend_link(link.id).await.map_err(|error| match error {
            wakegate_lifecycle::Error::Store(error) => {
                tracing::error!(%error, "cannot redeem a single-use link");
                Refusal::Crowded
            }
            _ => Refusal::DeadLink,
        })?;
    }
    Ok(Proof::new(Credential::Link(link.id), link.fingerprint(), link.expires_at.remaining()))
}

fn audience(host: PreviewHost) -> Audience {
    Audience { sandbox: host.sandbox.bytes(), port: host.port.get() }
}
