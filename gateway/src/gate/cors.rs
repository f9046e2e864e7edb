//! Lets a sandbox's ports call each other, as a page on 5173 does its API on 8000.
//!
//! A preflight carries no cookie, so the app could never be asked; and its own CORS settings name localhost, or `*`,
//! which browsers refuse with credentials. The ports are one owner's and share one gate, so the gateway says yes for
//! them. Any other origin is left to the gate and the app.

use hyper::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HeaderMap, HeaderName, HeaderValue, ORIGIN, VARY,
};
use hyper::{Method, Request, Response, StatusCode};

use crate::pages;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::has_token;

const PREFLIGHT_CACHE_SECONDS: u32 = 600;

/// The request's origin, if that is another port of the same sandbox.
pub(crate) fn from_other_port(visit: &Visit<'_>, headers: &HeaderMap) -> Option<HeaderValue> {
    let origin = headers.get(ORIGIN)?;
    (visit.own_host_at(origin.as_bytes())? != visit.target.host).then(|| origin.clone())
}

pub(crate) fn answer_preflight<B>(request: &Request<B>) -> Option<Response<Reply>> {
    let method =
        request.headers().get(ACCESS_CONTROL_REQUEST_METHOD).filter(|_| request.method() == Method::OPTIONS)?;
    let mut response = pages::bare(StatusCode::NO_CONTENT, []);
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    headers.insert(ACCESS_CONTROL_MAX_AGE, PREFLIGHT_CACHE_SECONDS.into());
    for names in request.headers().get_all(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.append(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}

pub(crate) fn allow(mut response: Response<Reply>, origin: Option<HeaderValue>) -> Response<Reply> {
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        // With credentials, a browser takes `*` for a name.
        if has_token(headers, &ACCESS_CONTROL_EXPOSE_HEADERS, "*")
            && let Ok(all) = Vec::from_iter(headers.keys().map(HeaderName::as_str)).join(", ").try_into()
        {
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, all);
        }
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        headers.append(VARY, HeaderValue::from_static("Origin"));
    }
    response
}
