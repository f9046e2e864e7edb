//! The REST API. Wire shapes stay in this crate, and become checked values at the door.
//!
//! - `routes`: the calls. Each is a [`route::Route`], from which come the router, its checks and the OpenAPI document.
//! - `input`: what requests may hold.
//! - `view`: what answers hold.

mod caller;
mod error;
mod expiring;
mod input;
mod openapi;
mod route;
mod routes;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use wakegate_auth::AdminToken;
use wakegate_lifecycle::Sandboxes;

use crate::error::{ApiError, Code};
use crate::input::source::Uploads;
use crate::routes::terminal::Tickets;

/// What every call has at hand.
struct Shared {
    sandboxes: Sandboxes,
    admin: AdminToken,
    uploads: Uploads,
    tickets: Tickets,
}

type Api = Arc<Shared>;

pub fn router(sandboxes: Sandboxes, admin: AdminToken) -> Router {
    let api = Arc::new(Shared { sandboxes, admin, uploads: Uploads::default(), tickets: Tickets::default() });
    let routes = routes::all();
    let document = axum::body::Bytes::from(openapi::document(&routes).to_string());
    let calls = routes
        .into_iter()
        .fold(Router::new(), |router, route| route.add_to(router, &api))
        .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], document)))
        .method_not_allowed_fallback(async || {
            ApiError::new(Code::MethodNotAllowed, "this path does not take that method")
        })
        .with_state(api);
    Router::new()
        // The listener opens only once the server is ready, so to answer at all is to be both.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get("ok\n"))
        // Temps' clients put `/api` in front, and others don't.
        .nest("/api", calls.clone())
        .merge(calls)
        .fallback(async || ApiError::new(Code::NotFound, "there is no such route"))
}
