//! What requests may hold.

pub(crate) mod create;
mod fields;
mod query;
pub(crate) mod rules;
pub(crate) mod source;
pub(crate) mod values;

use std::time::Duration;

use axum::body::{BodyDataStream, Bytes};
use futures_util::StreamExt;

pub(crate) use self::fields::Fields;
pub(crate) use self::query::Query;
use crate::error::{Answer, ApiError, Code};

/// An upload holds its sandbox awake, so it must keep moving.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A field of a body, or a parameter of a query.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) meaning: &'static str,
    pub(crate) is_required: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Text,
    Word(&'static [&'static str]),
    Whole,
    Number,
    Flag,
    List(&'static Kind),
    TextMap,
    Object(&'static [Field]),
    Either(&'static Kind, &'static Kind),
    Any,
}

pub(crate) const TEXTS: Kind = Kind::List(&Kind::Text);

pub(crate) const fn optional(name: &'static str, kind: Kind, meaning: &'static str) -> Field {
    Field { name, kind, meaning, is_required: false }
}

pub(crate) const fn required(name: &'static str, kind: Kind, meaning: &'static str) -> Field {
    Field { name, kind, meaning, is_required: true }
}

pub(crate) async fn next_bytes(body: &mut BodyDataStream) -> Answer<Option<Bytes>> {
    let next = tokio::time::timeout(STALL_TIMEOUT, body.next()).await.ok().and_then(|next| next.transpose().ok());
    next.ok_or_else(|| ApiError::new(Code::Invalid, "the body did not arrive whole"))
}
