//! What has happened: one sandbox's history, and the stream of all that the caller can see.

use async_stream::try_stream;
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::sse::{self, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use wakegate_lifecycle::{Error, Event};

use super::SANDBOX;
use crate::Api;
use crate::caller::{Caller, Named};
use crate::error::{Answer, ApiError};
use crate::input::{Kind, Query, optional};
use crate::route::{READ, Route, get};
use crate::view::output::EVENT_STREAM;

pub(super) fn routes() -> Vec<Route> {
    let limit = [optional("limit", Kind::Whole, "Default 100, at most 500")];
    let start = [
        optional("after", Kind::Whole, "The last id that was seen, as in Last-Event-ID. Default: only new events"),
        optional("follow", Kind::Flag, "false ends the stream once it has caught up"),
    ];
    vec![
        get(format!("{SANDBOX}/events"), READ, history, "A sandbox's events, newest first")
            .query(&limit)
            .gives::<History>(200),
        get("/v1/events", READ, stream, "Follow the account's events").query(&start).gives_media(EVENT_STREAM),
    ]
}

#[derive(Serialize, JsonSchema)]
struct History {
    events: Vec<EventView>,
}

#[derive(Serialize, JsonSchema)]
struct EventView {
    id: i64,
    sandbox_id: String,
    event_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<Value>,
    at: i64,
}

impl From<Event> for EventView {
    fn from(event: Event) -> Self {
        let detail = Some(event.detail).filter(|detail| !detail.is_null());
        Self { id: event.number, sandbox_id: event.sandbox, event_type: event.kind, detail, at: event.at.0 }
    }
}

async fn history(Named(sandbox): Named, State(api): State<Api>, query: Query) -> Answer<Json<History>> {
    let (limit, id) = (query.parse("limit", "a whole number")?.unwrap_or(100).min(500), sandbox.record().id);
    let events = api.sandboxes.events().of_sandbox(id, limit).await?;
    Ok(Json(History { events: events.into_iter().map(EventView::from).collect() }))
}

async fn stream(State(api): State<Api>, caller: Caller, query: Query, headers: HeaderMap) -> Answer<Response> {
    let events = api.sandboxes.events().clone();
    let resumed = headers.get("last-event-id").map(|value| {
        let id = value.to_str().ok().and_then(|text| text.trim().parse().ok());
        id.ok_or_else(|| ApiError::field("Last-Event-ID", "must be an event's id"))
    });
    let (newest, follows) = (events.newest(&caller.owner).await?, query.flag("follow")? != Some(false));
    let mut seen = resumed.transpose()?.or(query.parse("after", "an event's id")?).unwrap_or(newest);
    let stream = try_stream! {
        // A client that drops before the first event can then still go on from here.
        yield sse::Event::default().id(seen.to_string());
        loop {
            let batch = events.after(&caller.owner, seen, follows).await?;
            if batch.is_empty() {
                break;
            }
            for event in batch {
                seen = event.number;
                yield sse::Event::default().id(seen.to_string()).data(json!(EventView::from(event)).to_string());
            }
        }
    };
    Ok(Sse::new(stream.map(|event: Result<_, Error>| event)).keep_alive(KeepAlive::new()).into_response())
}
