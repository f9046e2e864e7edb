//! The life of a request.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::LOCATION;
use hyper::{Request, Response, StatusCode};
use wakegate_lifecycle::{Admission, Sandbox, State};

use crate::net::{Role, Visitor};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::target::Target;
use crate::{forward, gate, pages};

/// Paths under this are the gateway's own on every preview host.
pub(crate) const OWN_PATHS: &str = "/__wakegate/";
/// Answers once the app accepts connections. The waiting page asks it.
const READY_PATH: &str = "/__wakegate/ready";

/// A request that has been routed.
pub(crate) struct Visit<'a> {
    pub(crate) visitor: &'a Rc<Visitor>,
    pub(crate) target: &'a Target,
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) admission: Admission,
}

pub(crate) async fn handle(visitor: Rc<Visitor>, request: Request<Incoming>) -> Result<Response<Reply>, Infallible> {
    let busy = visitor.busy();
    let wants_page = pages::is_navigation(request.headers());
    let mut response = match Target::of(&request, &visitor.worker.gateway.sandboxes.site().domain) {
        Ok(target) => match answer(&visitor, &target, request, wants_page).await {
            Ok(response) => response,
            Err(refusal) => refusal.respond(wants_page, target.path_and_query.as_str()),
        },
        Err(refusal) => refusal.respond(wants_page, "/"),
    };
    response.body_mut().keep(busy);
    Ok(response)
}

async fn answer(
    visitor: &Rc<Visitor>,
    target: &Target,
    request: Request<Incoming>,
    wants_page: bool,
) -> Result<Response<Reply>, Refusal> {
    if visitor.role == Role::Redirect {
        return Ok(redirect_to_https(visitor, target));
    }
    let visit = route(visitor, target)?;
    if target.path_and_query.path() == gate::LOGIN_PATH {
        return Box::pin(gate::login(&visit, request)).await;
    }
    // The gate comes before the wake, so that a stranger costs no wake and resets no idle clock.
    gate::check(&visit, request.method(), request.headers()).await?;
    if target.path_and_query.path().starts_with(OWN_PATHS) {
        return Box::pin(own_path(&visit)).await;
    }
    forward::to_app(visit, request, wants_page).await
}

fn route<'a>(visitor: &'a Rc<Visitor>, target: &'a Target) -> Result<Visit<'a>, Refusal> {
    let sandbox = visitor.worker.gateway.sandboxes.get(target.host.sandbox).ok_or(Refusal::NotFound)?;
    let admission = sandbox.admission();
    let record = sandbox.record();
    if !record.ports.contains(&target.host.port) || matches!(record.state, State::Destroying | State::Destroyed) {
        return Err(Refusal::NotFound);
    }
    Ok(Visit { visitor, target, sandbox, admission })
}

async fn own_path(visit: &Visit<'_>) -> Result<Response<Reply>, Refusal> {
    if visit.target.path_and_query.path() != READY_PATH || visit.target.websocket.is_some() {
        return Err(Refusal::NotFound);
    }
    visit.sandbox.connect(visit.target.host.port).await?;
    Ok(pages::bare(StatusCode::NO_CONTENT, []))
}

fn redirect_to_https(visitor: &Visitor, target: &Target) -> Response<Reply> {
    let origin = visitor.worker.gateway.sandboxes.site().url(target.host);
    let path = Some(target.path_and_query.as_str()).filter(|path| path.starts_with('/')).unwrap_or("/");
    pages::bare(StatusCode::PERMANENT_REDIRECT, [(LOCATION, format!("{origin}{path}"))])
}
