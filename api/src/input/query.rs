use std::num::NonZeroU32;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::Uri;
use axum::http::request::Parts;

use super::{Field, Fields};
use crate::error::{Answer, ApiError};

const DEFAULT_PAGE_SIZE: usize = 20;

pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// `ambient` are those that a client sends with every call.
    pub(crate) fn allow_only(&self, known: &[Field], ambient: &[&str]) -> Answer<()> {
        let given = self.0.iter().filter(|(name, _)| !ambient.contains(&name.as_str()));
        Fields::nested("", given.map(|(name, _)| (name.clone(), serde_json::Value::Null)).collect(), known).map(drop)
    }

    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The Vercel SDKs always send a `teamId`, and the Temps clients never do.
    pub(crate) fn is_from_vercel(&self) -> bool {
        self.get("teamId").is_some()
    }

    /// In any letter case. `expected` completes "must be ...".
    pub(crate) fn word<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Answer<Option<T>> {
        let parse = |text: &str| parse(&text.trim().to_lowercase());
        self.get(name)
            .map(|text| parse(text).ok_or_else(|| ApiError::field(name, format_args!("must be {expected}"))))
            .transpose()
    }

    pub(crate) fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Answer<Option<T>> {
        self.word(name, expected, |text| text.parse().ok())
    }

    pub(crate) fn flag(&self, name: &str) -> Answer<Option<bool>> {
        self.word(name, "true or false", |text| match text {
            "true" | "1" | "" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })
    }

    /// The page's number, from 1, and its size.
    pub(crate) fn page(&self, max_size: usize) -> Answer<(usize, usize)> {
        let count =
            |name| Ok::<_, ApiError>(self.parse(name, "a whole number from 1")?.map(|n: NonZeroU32| n.get() as usize));
        let size = count("page_size")?.or(count("limit")?).unwrap_or(DEFAULT_PAGE_SIZE);
        Ok((count("page")?.unwrap_or(1), size.min(max_size)))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        Ok(Self::of(&parts.uri))
    }
}
