//! Reads a JSON body one field at a time.
//!
//! Serde's own errors quote the value, which may be a password, and name no field. These name the field and what it
//! takes, and never the value.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use wakegate_auth::Password;

use super::Field;
use crate::error::{ApiError, Code};
use crate::route::Terms;

/// The most of an unknown key that an error repeats.
const MAX_QUOTED_CHARS: usize = 64;

#[derive(Default, Serialize)]
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    /// An empty body is an empty object. The Vercel SDKs pass extra options with `__` in front of their names.
    pub(crate) fn parse(body: &[u8]) -> Result<Self, ApiError> {
        if body.trim_ascii().is_empty() {
            return Ok(Self(Map::new()));
        }
        let body = serde_json::from_slice(body);
        let Value::Object(sent) =
            body.map_err(|error| ApiError::new(Code::Invalid, format!("the body is not JSON: {error}")))?
        else {
            return Err(ApiError::new(Code::Invalid, "the body must be a JSON object"));
        };
        let mut fields = Map::new();
        for (key, value) in sent {
            match key.strip_prefix("__") {
                Some(plain) => drop(fields.entry(plain).or_insert(value)),
                None if value.is_null() => drop(fields.entry(key).or_insert(value)),
                None => drop(fields.insert(key, value)),
            }
        }
        Ok(Self(fields))
    }

    /// Refuses any other key, so that a mistyped `preview_password` cannot publish a preview.
    pub(super) fn allow_only(&self, prefix: &str, known: &[Field]) -> Result<(), ApiError> {
        let known = Vec::from_iter(known.iter().map(|field| format!("{prefix}{}", field.name)));
        let Some(unknown) = self.0.keys().find(|key| !known.contains(key)) else { return Ok(()) };
        let unknown: String = unknown.chars().take(MAX_QUOTED_CHARS).collect();
        let likeness = |name: &str| {
            let (name, typed) = (name.to_lowercase(), unknown.to_lowercase());
            strsim::sorensen_dice(&name, &typed) + strsim::normalized_damerau_levenshtein(&name, &typed)
        };
        Err(match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(nearest) => ApiError::field(
                &unknown,
                format_args!("unknown field; the nearest is {nearest}, of {}", known.join(", ")),
            ),
            None => ApiError::field(&unknown, "unknown field; this call takes none"),
        })
    }

    /// Refuses what has not been taken, so that no field is ever ignored.
    pub(crate) fn refuse_rest(&self, reason: &str) -> Result<(), ApiError> {
        self.0.keys().find(|name| self.has(name)).map_or(Ok(()), |name| Err(ApiError::field(name, reason)))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !value.is_null())
    }

    /// `None` if the field is absent or null. `expected` completes "must be ...".
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        expected: impl Display,
    ) -> Result<Option<T>, ApiError> {
        self.take_if(name, expected, Some)
    }

    pub(crate) fn take_if<T: DeserializeOwned, U>(
        &mut self,
        name: &str,
        expected: impl Display,
        check: impl FnOnce(T) -> Option<U>,
    ) -> Result<Option<U>, ApiError> {
        let Some(value) = self.0.remove(name).filter(|value| !value.is_null()) else { return Ok(None) };
        let checked = serde_json::from_value(value).ok().and_then(check);
        checked.map(Some).ok_or_else(|| ApiError::field(name, format_args!("must be {expected}")))
    }

    /// One of a few words, in any letter case.
    pub(crate) fn take_word<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.take_if(name, expected, |word: String| parse(&word.trim().to_lowercase()))
    }

    pub(crate) fn take_in<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.take_if(name, expected, |number| range.contains(&number).then_some(number))
    }

    pub(crate) fn take_password(&mut self, name: &str) -> Result<Option<Password>, ApiError> {
        let text: Option<String> = self.take(name, "a string")?;
        text.map(|text| Password::new(&text).map_err(|error| ApiError::field(name, error))).transpose()
    }

    /// The fields of an object inside this one, named `outer.inner`.
    pub(crate) fn take_object(&mut self, name: &str, known: &[Field]) -> Result<Self, ApiError> {
        Self::nested(&format!("{name}."), self.take(name, "an object")?.unwrap_or_default(), known)
    }

    pub(crate) fn nested(prefix: &str, inner: Map<String, Value>, known: &[Field]) -> Result<Self, ApiError> {
        let fields = Self(inner.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect());
        fields.allow_only(prefix, known).map(|()| fields)
    }
}

/// Only the fields that the route declares.
impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let terms = request.extensions().get::<Arc<Terms>>().cloned();
        let terms = terms.ok_or_else(|| ApiError::new(Code::Internal, "this route declares no fields"))?;
        let (mut stream, mut body) = (request.into_body().into_data_stream(), Vec::new());
        while let Some(bytes) = super::next_bytes(&mut stream).await? {
            if body.len() + bytes.len() > terms.max_json_bytes {
                let limit = terms.max_json_bytes >> 20;
                return Err(ApiError::new(Code::TooLarge, format_args!("the body is larger than {limit} MiB")));
            }
            body.extend_from_slice(&bytes);
        }
        let fields = Self::parse(&body)?;
        fields.allow_only("", &terms.fields).map(|()| fields)
    }
}
