//! A copy of a request's head, for the rare second try.
//!
//! Nearly every request needs one and nearly none uses it. So it is plain bytes, which cost a fraction of a cloned
//! map with its shared count for each value.

use hyper::header::{HeaderName, HeaderValue};
use hyper::{Method, Request};

use super::body::Upload;
use crate::target::Target;

/// Neither a name nor a value can hold it.
const SEPARATOR: u8 = b'\n';
const USUAL_BYTES: usize = 1024;

pub(super) struct Spare {
    method: Method,
    headers: Vec<u8>,
}

impl Spare {
    /// `None` unless repeating the request is harmless (RFC 9110, 9.2.2).
    pub(super) fn of(request: &Request<Upload>) -> Option<Self> {
        if !request.method().is_idempotent() || !request.body().is_empty() {
            return None;
        }
        let mut headers = Vec::with_capacity(USUAL_BYTES);
        for (name, value) in request.headers() {
            for part in [name.as_ref(), value.as_bytes()] {
                headers.extend_from_slice(part);
                headers.push(SEPARATOR);
            }
        }
        Some(Self { method: request.method().clone(), headers })
    }

    pub(super) fn request(&self, target: &Target) -> Request<Upload> {
        let mut request = Request::new(Upload::Empty);
        (*request.method_mut(), *request.uri_mut()) = (self.method.clone(), target.path_and_query.clone().into());
        let mut parts = self.headers.split(|byte| *byte == SEPARATOR);
        while let (Some(Ok(name)), Some(Ok(value))) =
            (parts.next().map(HeaderName::from_bytes), parts.next().map(HeaderValue::from_bytes))
        {
            request.headers_mut().append(name, value);
        }
        request
    }
}
