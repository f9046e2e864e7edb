//! The life of a request.

use std::rc::Rc;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{Request, Response};
use wakegate_lifecycle::{Domain, PreviewHost, Record, Revision, Sandbox};

use crate::gate::{self, Framing, cors};
use crate::net::{Busy, Role, Visitor};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::target::Target;
use crate::{forward, own, pages};

const X_ROBOTS_TAG: HeaderName = HeaderName::from_static("x-robots-tag");

/// A request that has been routed.
pub(crate) struct Visit<'a> {
    pub(crate) visitor: &'a Rc<Visitor>,
    pub(crate) target: &'a Target,
    pub(crate) sandbox: Arc<Sandbox>,
    /// As it was when the request came. The request's `Pass` notices what changes later.
    pub(crate) record: Arc<Record>,
    pub(crate) revision: Revision,
    /// Whether a person will see the response as a page.
    pub(crate) wants_page: bool,
    pub(crate) framing: Framing,
}

pub(crate) async fn handle(busy: Busy, visitor: Rc<Visitor>, request: Request<Incoming>) -> Result<Response<Reply>, !> {
    let wants_page = pages::is_navigation(request.headers());
    let mut response = match Target::of(&request, visitor.gateway()) {
        Err(refusal) => refusal.respond_unrouted(wants_page),
        Ok(target) if visitor.role == Role::Redirect => own::redirect_to_https(&visitor, &target),
        Ok(target) => match route(&visitor, &target, &request, wants_page) {
            Err(refusal) => refusal.respond_unrouted(wants_page),
            Ok(visit) => {
                let other_port = cors::from_other_port(&visit, request.headers());
                let answer = answer(&visit, request, other_port.is_some()).await;
                cors::allow(answer.unwrap_or_else(|refusal| refusal.respond(&visit)), other_port)
            }
        },
    };
    response.headers_mut().append(X_ROBOTS_TAG, HeaderValue::from_static("noindex, nofollow"));
    response.body_mut().keep(busy.answered());
    Ok(response)
}

fn route<'a>(
    visitor: &'a Rc<Visitor>,
    target: &'a Target,
    request: &Request<Incoming>,
    wants_page: bool,
) -> Result<Visit<'a>, Refusal> {
    let sandbox = visitor.gateway().sandboxes.get(target.host.sandbox).ok_or(Refusal::NotFound)?;
    let revision = sandbox.revision();
    let record = Arc::clone(&sandbox.record());
    if !record.ports.contains(&target.host.port) || record.state.is_doomed() {
        return Err(Refusal::NotFound);
    }
    if !record.rules.allows(visitor.address) {
        return Err(Refusal::WrongNetwork);
    }
    let mut visit = Visit { visitor, target, sandbox, record, revision, wants_page, framing: Framing::None };
    if wants_page {
        visit.framing = Framing::of(&visit, request.headers());
    }
    Ok(visit)
}

async fn answer(
    visit: &Visit<'_>,
    request: Request<Incoming>,
    from_other_port: bool,
) -> Result<Response<Reply>, Refusal> {
    if from_other_port && let Some(preflight) = cors::answer_preflight(&request) {
        return Ok(preflight);
    }
    if own::is_own(visit.target.path()) {
        return Box::pin(own::answer(visit, request)).await;
    }
    // The gate comes before the wake, so that a stranger costs no wake and resets no idle clock.
    let pass = gate::check(visit, request.method(), request.headers()).await?;
    forward::to_app(visit, pass, request).await
}

impl Visit<'_> {
    /// The port of this sandbox that a URL or an origin belongs to.
    pub(crate) fn own_host_at(&self, url: &[u8]) -> Option<PreviewHost> {
        let domain: &Domain = &self.visitor.gateway().sandboxes.site().domain;
        self.target
            .preview_at(url, self.visitor.scheme(), domain)
            .filter(|host| host.sandbox == self.target.host.sandbox)
    }

    /// The origins of the sandbox's other ports, as this visitor reaches them.
    pub(crate) fn other_origins(&self) -> Vec<(PreviewHost, String)> {
        let hosts = self.record.ports.iter().map(|&port| PreviewHost { port, ..self.target.host });
        let others = hosts.filter(|host| *host != self.target.host);
        others.map(|host| (host, self.target.origin_of(host, self.visitor.scheme()))).collect()
    }
}
