//! The paths that the gateway answers itself on every preview host.

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, LOCATION};
use hyper::{Request, Response, StatusCode};
use serde_json::json;
use wakegate_lifecycle::Depth;

use crate::net::Visitor;
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::Target;
use crate::{gate, pages};

const PREFIX: &str = "/__wakegate/";
pub(crate) const LOGIN: &str = "/__wakegate/login";
pub(crate) const LOGOUT: &str = "/__wakegate/logout";
/// Answers once the app accepts connections. The waiting page asks it.
const READY: &str = "/__wakegate/ready";
/// For monitors. It wakes nothing.
const STATUS: &str = "/__wakegate/status";
const ROBOTS: &str = "/robots.txt";

pub(crate) fn is_own(path: &str) -> bool {
    path.starts_with(PREFIX) || path == ROBOTS
}

pub(crate) async fn answer(visit: &Visit<'_>, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    match visit.target.path() {
        _ if visit.target.websocket.is_some() => Err(Refusal::NotFound),
        LOGIN => gate::login(visit, request).await,
        LOGOUT => gate::logout(visit, &request),
        ROBOTS => Ok(text("text/plain", "User-agent: *\nDisallow: /\n".to_owned())),
        READY => {
            gate::check_credentials(visit, request.method(), request.headers()).await?;
            visit.sandbox.connect(visit.target.host.port).await?;
            Ok(pages::bare(StatusCode::NO_CONTENT, []))
        }
        STATUS => {
            gate::check_credentials(visit, request.method(), request.headers()).await?;
            let state = visit.sandbox.record().state;
            Ok(text(
                "application/json",
                json!({ "state": state.name(), "depth": state.depth().map(Depth::as_str) }).to_string(),
            ))
        }
        _ => Err(Refusal::NotFound),
    }
}

pub(crate) fn redirect_to_https(visitor: &Visitor, target: &Target) -> Response<Reply> {
    let origin = visitor.gateway().sandboxes.site().url(target.host);
    let path = Some(target.path_and_query.as_str()).filter(|path| path.starts_with('/')).unwrap_or("/");
    pages::bare(StatusCode::PERMANENT_REDIRECT, [(LOCATION, format!("{origin}{path}"))])
}

fn text(content_type: &str, body: String) -> Response<Reply> {
    pages::bare(StatusCode::OK, [(CONTENT_TYPE, content_type.to_owned())]).map(|_| body.into())
}
