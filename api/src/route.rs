//! One call of the API. What it declares is both enforced and documented, so the two cannot drift apart.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::handler::Handler;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use futures_util::StreamExt;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use wakegate_lifecycle::Scope;

use crate::Api;
use crate::caller::Caller;
use crate::error::{Answer, ApiError, Code};
use crate::input::{Field, Query};

const MAX_JSON_BYTES: usize = 1 << 20;

pub(crate) struct Route {
    pub(crate) terms: Terms,
    handler: MethodRouter<Api>,
}

pub(crate) struct Terms {
    pub(crate) method: &'static str,
    pub(crate) path: String,
    pub(crate) summary: &'static str,
    pub(crate) needs: Needs,
    pub(crate) query: Vec<Field>,
    /// The fields of a JSON body. Any other is refused.
    pub(crate) fields: Vec<Field>,
    pub(crate) max_json_bytes: usize,
    /// The media types of a body that is not JSON.
    pub(crate) raw_body: &'static [&'static str],
    pub(crate) answers: Vec<(u16, Content)>,
    /// For a client that takes the body of any error but 404 for the file that it asked for.
    breaks_errors_off: bool,
    /// For a list, where a mistyped filter would select everything.
    refuses_other_parameters: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    Scope(Scope),
    AnyToken,
    Admin,
    /// The call has a credential of its own.
    Nothing,
}

#[derive(Clone, Copy)]
pub(crate) enum Content {
    Empty,
    Json(fn(&mut SchemaGenerator) -> Schema),
    Media(&'static str),
}

pub(crate) const READ: Needs = Needs::Scope(Scope::Read);
pub(crate) const WRITE: Needs = Needs::Scope(Scope::Write);
pub(crate) const EXEC: Needs = Needs::Scope(Scope::Exec);
pub(crate) const MANAGE: Needs = Needs::Scope(Scope::Manage);

macro_rules! methods {
    ($($name:ident $filter:ident),*) => {$(
        pub(crate) fn $name<T: 'static>(
            path: impl Into<String>,
            needs: Needs,
            handler: impl Handler<T, Api>,
            summary: &'static str,
        ) -> Route {
            Route::new(stringify!($name), path.into(), needs, on(MethodFilter::$filter, handler), summary)
        }
    )*};
}
methods!(get GET, post POST, put PUT, patch PATCH, delete DELETE);

impl Route {
    fn new(
        method: &'static str,
        path: String,
        needs: Needs,
        handler: MethodRouter<Api>,
        summary: &'static str,
    ) -> Self {
        let (query, fields, answers, raw_body, breaks_errors_off, refuses_other_parameters) = Default::default();
        let max_json_bytes = MAX_JSON_BYTES;
        Self {
            terms: Terms {
                method,
                path,
                summary,
                needs,
                query,
                fields,
                max_json_bytes,
                raw_body,
                answers,
                breaks_errors_off,
                refuses_other_parameters,
            },
            handler,
        }
    }

    pub(crate) fn query(mut self, parameters: &[Field]) -> Self {
        self.terms.query.extend(parameters);
        self
    }

    /// Parameters that select from a list. Any that the route does not declare is refused.
    pub(crate) fn filters(mut self, parameters: &[Field]) -> Self {
        self.terms.refuses_other_parameters = true;
        self.query(parameters)
    }

    pub(crate) fn takes(mut self, fields: &[Field]) -> Self {
        self.terms.fields.extend(fields);
        self
    }

    pub(crate) fn takes_json_up_to(mut self, bytes: usize) -> Self {
        self.terms.max_json_bytes = bytes;
        self
    }

    pub(crate) fn takes_raw(mut self, media_types: &'static [&'static str]) -> Self {
        self.terms.raw_body = media_types;
        self
    }

    pub(crate) fn gives<T: JsonSchema>(self, status: u16) -> Self {
        self.answers(status, Content::Json(SchemaGenerator::subschema_for::<T>))
    }

    pub(crate) fn gives_media(self, media_type: &'static str) -> Self {
        self.answers(200, Content::Media(media_type))
    }

    pub(crate) fn gives_nothing(self, status: u16) -> Self {
        self.answers(status, Content::Empty)
    }

    pub(crate) fn breaks_errors_off(mut self, yes: bool) -> Self {
        self.terms.breaks_errors_off = yes;
        self
    }

    fn answers(mut self, status: u16, content: Content) -> Self {
        self.terms.answers.push((status, content));
        self
    }

    pub(crate) fn add_to(self, router: Router<Api>, api: &Api) -> Router<Api> {
        let (api, path, terms) = (api.clone(), self.terms.path.clone(), Arc::new(self.terms));
        let guard = move |request: Request, next: Next| {
            let (api, terms) = (api.clone(), terms.clone());
            async move {
                let is_vercel = Query::of(request.uri()).is_from_vercel();
                let response = admit(api, &terms, request, next).await.into_response();
                terms.suit_client(response, is_vercel)
            }
        };
        router.route(&path, self.handler.route_layer(middleware::from_fn(guard)))
    }
}

async fn admit(api: Api, terms: &Arc<Terms>, mut request: Request, next: Next) -> Answer<Response> {
    request.extensions_mut().insert(terms.clone());
    if terms.needs == Needs::Nothing {
        return Ok(next.run(request).await);
    }
    let (mut head, body) = request.into_parts();
    let caller = Caller::authenticate(&api, &head).await?;
    match terms.needs {
        Needs::Scope(scope) => caller.require(scope)?,
        Needs::Admin => caller.require_admin()?,
        Needs::AnyToken | Needs::Nothing => {}
    }
    if terms.refuses_other_parameters {
        let ambient: &[&str] = if caller.is_vercel { &["teamId", "project", "projectId"] } else { &[] };
        Query::of(&head.uri).allow_only(&terms.query, ambient)?;
    }
    head.extensions.insert(caller.clone());
    let response = next.run(Request::from_parts(head, body)).await;
    if caller.token.is_none() || response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    Ok(response.map(|stream| broken_off_at(stream, caller.dismissed(api))))
}

/// The client sees a broken connection, and never a clean end.
fn broken_off_at(body: Body, signal: impl Future<Output = ()> + Send + 'static) -> Body {
    Body::from_stream(async_stream::stream! {
        let (mut data, mut signal) = (body.into_data_stream(), std::pin::pin!(signal));
        while let Some(next) = tokio::select! {
            next = data.next() => next,
            () = &mut signal => Some(Err(axum::Error::new("the token no longer counts"))),
        } {
            let is_last = next.is_err();
            yield next;
            if is_last {
                return;
            }
        }
    })
}

impl Terms {
    fn suit_client(&self, response: Response, is_vercel: bool) -> Response {
        let Some(error) = response.extensions().get::<ApiError>() else { return response };
        // The newer SDKs resume a sandbox on a 410, and try again.
        if error.code == Code::Parked && self.path.starts_with("/v2/") {
            return ApiError { code: Code::Stopped, ..error.clone() }.into_response();
        }
        if !self.breaks_errors_off || !is_vercel || response.status() == 404 {
            return response;
        }
        // The pause lets the head go out first.
        let failure = async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Err(axum::Error::new("this is no file"))
        };
        response.map(|body| Body::from_stream(body.into_data_stream().chain(futures_util::stream::once(failure))))
    }
}
