//! The REST API. Wire shapes stay in this crate, and become a checked `Spec` at the door.

mod create;
mod error;
mod fields;
mod routes;
mod rules;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::get;
use wakegate_auth::AdminToken;
use wakegate_lifecycle::Sandboxes;

use crate::error::{ApiError, Code};

const MAX_BODY_BYTES: usize = 1 << 20;

pub fn router(sandboxes: Sandboxes, token: AdminToken) -> Router {
    let guarded = routes::all()
        .method_not_allowed_fallback(async || {
            ApiError::new(Code::MethodNotAllowed, "this path does not take that method")
        })
        .route_layer(middleware::from_fn_with_state(Arc::new(token), authorise))
        .with_state(sandboxes);
    Router::new()
        // The listener opens only once the server is ready, so to answer at all is to be both.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get("ok\n"))
        // Temps' clients put `/api` in front, and others don't.
        .nest("/api", guarded.clone())
        .merge(guarded)
        .fallback(async || ApiError::new(Code::NotFound, "there is no such route"))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn authorise(State(token): State<Arc<AdminToken>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let credentials = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match credentials {
        Some((scheme, presented)) if scheme.eq_ignore_ascii_case("bearer") && token.matches(presented.trim()) => {
            Ok(next.run(request).await)
        }
        _ => Err(ApiError::new(Code::Unauthorized, "send a valid token as `Authorization: Bearer TOKEN`")),
    }
}
