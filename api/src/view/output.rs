//! A job's output on the wire: as NDJSON, as server-sent events, as plain bytes, or gathered into one answer.

use std::convert::Infallible;
use std::time::Duration;

use async_stream::stream;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use wakegate_agent::protocol::Channel;
use wakegate_lifecycle::{JobLog, Logged, Outcome, Visit};

use crate::error::{Answer, ApiError};

/// The SDKs take no `charset` after it.
pub(crate) const NDJSON: &str = "application/x-ndjson";
pub(crate) const EVENT_STREAM: &str = "text/event-stream";
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(15);
/// The most output in one JSON answer.
const MAX_GATHERED_BYTES: usize = 16 << 20;

pub(crate) enum Item {
    Output(Channel, Vec<u8>),
    /// This many bytes are no longer kept.
    Gap(u64),
    End(Answer<Outcome>),
}

#[derive(Default)]
pub(crate) struct Gathered {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) truncated: bool,
}

/// With a visit, the sandbox stays awake for as long as this is read. With `as_text`, no item ends inside a character.
pub(crate) fn items(mut log: JobLog, visit: Option<Visit>, as_text: bool) -> impl Stream<Item = Item> + Send + Unpin {
    Box::pin(stream! {
        let (mut position, mut unfinished) = (0, [Vec::new(), Vec::new()]);
        let end = loop {
            let next = match &visit {
                Some(visit) => visit.during(async { Ok(log.next().await) }).await.flatten(),
                None => log.next().await,
            };
            let chunk = match next {
                Ok(Logged::Output(chunk)) => chunk,
                Ok(Logged::End(outcome)) => break Ok(outcome),
                Err(error) => break Err(error.into()),
            };
            if chunk.at > position {
                yield Item::Gap(chunk.at - position);
            }
            position = chunk.end();
            let carried = &mut unfinished[chunk.channel as usize];
            let bytes = if as_text { whole_characters(carried, chunk.bytes) } else { chunk.bytes };
            if !bytes.is_empty() {
                yield Item::Output(chunk.channel, bytes);
            }
        };
        for (channel, rest) in [Channel::Stdout, Channel::Stderr].into_iter().zip(unfinished) {
            if !rest.is_empty() {
                yield Item::Output(channel, rest);
            }
        }
        yield Item::End(end);
    })
}

/// Holds back the start of a character whose end has yet to come.
fn whole_characters(carried: &mut Vec<u8>, bytes: Vec<u8>) -> Vec<u8> {
    carried.extend(bytes);
    let last = carried.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    let rest = carried.split_off(carried.len() - if is_unfinished { last.len() } else { 0 });
    std::mem::replace(carried, rest)
}

fn gap_notice(bytes: u64) -> Vec<u8> {
    format!("[{bytes} bytes of output are no longer kept]\n").into_bytes()
}

fn record(channel: Channel, bytes: &[u8], as_text: bool) -> Value {
    let data = if as_text { String::from_utf8_lossy(bytes) } else { BASE64_STANDARD.encode(bytes).into() };
    json!({ "stream": channel, "data": data })
}

/// `first` goes before the output, and what `last` gives after it.
pub(crate) fn ndjson(
    mut items: impl Stream<Item = Item> + Send + Unpin + 'static,
    as_text: bool,
    first: Option<Value>,
    last: impl Fn(Outcome) -> Answer<Option<Value>> + Send + 'static,
) -> Response {
    let lines = stream! {
        let mut next = first;
        let mut is_over = false;
        let mut line_is_open = false;
        loop {
            if let Some(record) = next.take() {
                line_is_open = false;
                yield format!("{record}\n");
            }
            if is_over {
                return;
            }
            next = match tokio::time::timeout(KEEP_ALIVE_EVERY, items.next()).await {
                // The SDKs take no other kind of record and no empty line, but JSON may start with spaces.
                Err(_) => {
                    line_is_open = true;
                    yield " ".to_owned();
                    None
                }
                Ok(Some(Item::Output(channel, bytes))) => Some(record(channel, &bytes, as_text)),
                Ok(Some(Item::Gap(bytes))) => Some(record(Channel::Stderr, &gap_notice(bytes), as_text)),
                Ok(Some(Item::End(end))) => {
                    is_over = true;
                    let failed = |error: ApiError| Some(json!({ "stream": "error", "data": error.summary() }));
                    let filler = || line_is_open.then(|| record(Channel::Stdout, &[], as_text));
                    end.and_then(&last).unwrap_or_else(failed).or_else(filler)
                }
                Ok(None) => return,
            };
        }
    };
    ([(CONTENT_TYPE, NDJSON)], Body::from_stream(lines.map(Ok::<_, Infallible>))).into_response()
}

/// Temps' events: `log`, `lagged` and `done`.
pub(crate) fn events(items: impl Stream<Item = Item> + Send + 'static, done: fn(Outcome) -> Value) -> Response {
    let events = items.map(move |item| {
        let (name, data) = match item {
            Item::Output(channel, bytes) => ("log", record(channel, &bytes, true)),
            Item::Gap(bytes) => ("lagged", json!({ "bytes": bytes })),
            Item::End(Ok(outcome)) => ("done", done(outcome)),
            Item::End(Err(error)) => ("error", json!(error.summary())),
        };
        Ok::<_, Infallible>(Event::default().event(name).data(data.to_string()))
    });
    Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE_EVERY)).into_response()
}

pub(crate) fn plain(items: impl Stream<Item = Item> + Send + 'static) -> Response {
    let bytes = items.map(|item| match item {
        Item::Output(_, bytes) => Ok(bytes),
        Item::Gap(bytes) => Ok(gap_notice(bytes)),
        Item::End(end) => end.map(|_| Vec::new()).map_err(|error| error.message),
    });
    (
        [(CONTENT_TYPE.as_str(), "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff")],
        Body::from_stream(bytes),
    )
        .into_response()
}

pub(crate) async fn gather(mut items: impl Stream<Item = Item> + Unpin) -> Answer<(Gathered, Outcome)> {
    let (mut all, mut room) = (Gathered::default(), MAX_GATHERED_BYTES);
    loop {
        match items.next().await.unwrap_or(Item::End(Ok(Outcome::Lost))) {
            Item::Output(channel, bytes) if bytes.len() <= room => {
                room -= bytes.len();
                let text = if channel == Channel::Stdout { &mut all.stdout } else { &mut all.stderr };
                text.push_str(&String::from_utf8_lossy(&bytes));
            }
            Item::Output(..) => (all.truncated, room) = (true, 0),
            Item::Gap(_) => all.truncated = true,
            Item::End(outcome) => return Ok((all, outcome?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_reads_the_same_however_it_is_cut(text: String, noise: Vec<u8>, size in 1..8_usize) {
            let (bytes, mut carried) = ([text.as_bytes(), &noise, text.as_bytes()].concat(), Vec::new());
            let pieces = Vec::from_iter(bytes.chunks(size).map(|piece| whole_characters(&mut carried, piece.to_vec())));
            let joined = String::from_iter(pieces.into_iter().chain([carried]).map(String::from_utf8_lossy_owned));
            prop_assert_eq!(joined, String::from_utf8_lossy(&bytes));
        }
    }
}
