//! Compresses text that the app sent as it is, as dev servers do with megabytes of it.
//!
//! Whatever has come from the app is flushed as soon as the app pauses, so no stream is ever delayed.

use std::cell::Cell;
use std::io::{self, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use flate2::write::GzEncoder;
use hyper::body::{Body, Frame};
use hyper::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG, HeaderMap,
    HeaderValue, VARY,
};
use hyper::{Method, Request, Response, StatusCode};
use zstd::stream::raw::CParameter;

use super::AppBody;
use crate::gate::SEC_FETCH_SITE;
use crate::limits::MAX_COMPRESSORS;
use crate::net::Worker;
use crate::reply::{BodyError, Reply};
use crate::target::has_token;

/// A smaller body fits one packet either way.
const MIN_BYTES: u64 = 1400;
/// 512 KiB. The default for a stream of unknown length would cost megabytes for each response.
const ZSTD_WINDOW_LOG: u32 = 19;
const EMIT_AT: usize = 32 << 10;
/// Headers that describe the very bytes that the app sent.
const DIGESTS: [&str; 5] = ["content-digest", "repr-digest", "digest", "content-md5", "signature"];

/// The level of each coding. Zero turns it off.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    pub zstd_level: u32,
    pub gzip_level: u32,
}

/// The visitor's `Accept-Encoding`, kept for when the response comes.
pub(super) struct Offer(HeaderValue);

/// How many of a worker's responses are being compressed.
#[derive(Default)]
pub(crate) struct Compressors(Rc<Cell<usize>>);

pub(crate) struct Compressed {
    body: AppBody,
    /// `None` once it has finished.
    encoder: Option<Encoder>,
    unflushed: bool,
    trailers: Option<Frame<Bytes>>,
    in_use: Rc<Cell<usize>>,
}

enum Encoder {
    Zstd(zstd::stream::write::Encoder<'static, Vec<u8>>),
    Gzip(GzEncoder<Vec<u8>>),
}

impl Offer {
    /// What another site causes is never compressed, or it could read a secret off the sizes (BREACH).
    pub(super) fn of<B>(request: &Request<B>) -> Option<Self> {
        let headers = request.headers();
        let foreign = headers.get(SEC_FETCH_SITE).is_some_and(|site| site == "cross-site" || site == "same-site");
        headers.get(ACCEPT_ENCODING).filter(|_| !foreign && request.method() != Method::HEAD).cloned().map(Self)
    }

    /// Zero for a coding that is not named (RFC 9110, 12.5.3).
    fn weight(&self, coding: &str) -> f32 {
        let weigh = |item: &str| {
            let (name, parameter) = item.split_once(';').unwrap_or((item, "q=1"));
            name.trim().eq_ignore_ascii_case(coding).then(|| parameter.trim().get(2..)?.parse().ok())?
        };
        self.0.to_str().unwrap_or_default().split(',').find_map(weigh).unwrap_or(0.0)
    }

    fn encoder(&self, levels: Compression, length: Option<u64>) -> Option<(&'static str, Encoder)> {
        let weight = |coding, level| if level == 0 { 0.0 } else { self.weight(coding) };
        let (zstd, gzip) = (weight("zstd", levels.zstd_level), weight("gzip", levels.gzip_level));
        if zstd > 0.0 && zstd >= gzip {
            let mut encoder = zstd::stream::write::Encoder::new(Vec::new(), levels.zstd_level.cast_signed()).ok()?;
            encoder.set_parameter(CParameter::WindowLog(ZSTD_WINDOW_LOG)).ok()?;
            // Knowing the size, zstd sets up tables no larger than it needs.
            encoder.set_pledged_src_size(length).ok()?;
            return Some(("zstd", Encoder::Zstd(encoder)));
        }
        (gzip > 0.0)
            .then(|| ("gzip", Encoder::Gzip(GzEncoder::new(Vec::new(), flate2::Compression::new(levels.gzip_level)))))
    }
}

pub(super) fn if_worthwhile(response: Response<AppBody>, offer: Option<Offer>, worker: &Worker) -> Response<Reply> {
    let (in_use, length) = (&worker.compressors.0, response.body().size_hint().exact());
    let suitable =
        length.is_none_or(|length| length >= MIN_BYTES) && may_compress(response.status(), response.headers());
    let chosen = offer
        .filter(|_| suitable && in_use.get() < MAX_COMPRESSORS)
        .and_then(|offer| offer.encoder(worker.gateway.compression, length));
    let Some((coding, encoder)) = chosen else { return response.map(Reply::from) };

    let (mut head, body) = response.into_parts();
    let headers = &mut head.headers;
    headers.insert(CONTENT_ENCODING, HeaderValue::from_static(coding));
    headers.append(VARY, HeaderValue::from_static("Accept-Encoding"));
    headers.remove(CONTENT_LENGTH);
    headers.remove(ACCEPT_RANGES);
    // Other bytes are another representation, which may not share a strong validator (RFC 9110, 8.8.3).
    if let Some(tag) = headers.get_mut(ETAG).filter(|tag| is_strong(tag))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat())
    {
        *tag = weak;
    }
    in_use.update(|count| count + 1);
    let compressed =
        Compressed { body, encoder: Some(encoder), unflushed: false, trailers: None, in_use: in_use.clone() };
    Response::from_parts(head, compressed.into())
}

fn may_compress(status: StatusCode, headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let ends = |suffix: &str| {
        media_type.len().checked_sub(suffix.len()).is_some_and(|at| media_type[at..].eq_ignore_ascii_case(suffix))
    };
    let is_asset = ["/html", "/css", "/javascript", "/svg+xml", "/wasm"].into_iter().any(ends);
    let is_text = || media_type.get(..5).is_some_and(|kind| kind.eq_ignore_ascii_case("text/"));
    // An event stream stays open for hours, and would hold a compressor for a few bytes at a time.
    let is_data = || ["json", "/xml", "+xml"].into_iter().any(ends) || (is_text() && !ends("/event-stream"));
    // A client may send a data document's tag back in If-Match, where a weakened one never matches.
    (is_asset || (is_data() && !headers.get(ETAG).is_some_and(is_strong)))
        && status != StatusCode::PARTIAL_CONTENT
        && !headers.contains_key(CONTENT_ENCODING)
        && !has_token(headers, &CACHE_CONTROL, "no-transform")
        && !DIGESTS.into_iter().any(|name| headers.contains_key(name))
}

fn is_strong(tag: &HeaderValue) -> bool {
    !tag.as_bytes().starts_with(b"W/")
}

impl Encoder {
    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Zstd(encoder) => encoder,
            Self::Gzip(encoder) => encoder,
        }
    }

    fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Zstd(encoder) => encoder.get_mut(),
            Self::Gzip(encoder) => encoder.get_mut(),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Zstd(encoder) => encoder.finish(),
            Self::Gzip(encoder) => encoder.finish(),
        }
    }
}

impl Body for Compressed {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = self.get_mut();
        let emit = |bytes: Vec<u8>| Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
        let Some(encoder) = &mut this.encoder else { return Poll::Ready(this.trailers.take().map(Ok)) };
        while !this.body.is_end_stream() {
            if encoder.output().len() >= EMIT_AT {
                return emit(std::mem::take(encoder.output()));
            }
            match Pin::new(&mut this.body).poll_frame(cx)?.map(|frame| frame.map(Frame::into_data)) {
                Poll::Ready(Some(Ok(data))) => {
                    encoder.writer().write_all(&data)?;
                    this.unflushed = true;
                }
                Poll::Ready(end) => {
                    this.trailers = end.and_then(Result::err);
                    break;
                }
                Poll::Pending if std::mem::take(&mut this.unflushed) => {
                    encoder.writer().flush()?;
                    return emit(std::mem::take(encoder.output()));
                }
                Poll::Pending => return Poll::Pending,
            }
        }
        emit(this.encoder.take().map(Encoder::finish).transpose()?.unwrap_or_default())
    }

    fn is_end_stream(&self) -> bool {
        self.encoder.is_none() && self.trailers.is_none()
    }
}

impl Drop for Compressed {
    fn drop(&mut self) {
        self.in_use.update(|count| count - 1);
    }
}
