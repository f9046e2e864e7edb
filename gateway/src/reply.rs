use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use crate::forward::{AppBody, Compressed};
use crate::net::{Busy, WaitingOn};

pub(crate) type BodyError = Box<dyn std::error::Error + Send + Sync>;

/// The body of any response to a visitor.
#[derive(Default)]
pub(crate) struct Reply {
    source: Source,
    busy: Option<Busy>,
}

enum Source {
    Own(Bytes),
    App(Box<AppBody>),
    Compressed(Box<Compressed>),
}

impl Reply {
    /// The connection counts as busy until this body has been sent or dropped.
    pub(crate) fn keep(&mut self, busy: Busy) {
        self.busy = Some(busy);
    }
}

impl Default for Source {
    fn default() -> Self {
        Self::Own(Bytes::new())
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self { source: Source::Own(text.into()), busy: None }
    }
}

impl From<AppBody> for Reply {
    fn from(body: AppBody) -> Self {
        Self { source: Source::App(Box::new(body)), busy: None }
    }
}

impl From<Compressed> for Reply {
    fn from(body: Compressed) -> Self {
        Self { source: Source::Compressed(Box::new(body)), busy: None }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = self.get_mut();
        let frame = match &mut this.source {
            Source::Own(bytes) => Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes))))),
            Source::App(body) => Pin::new(&mut **body).poll_frame(cx),
            Source::Compressed(body) => Pin::new(&mut **body).poll_frame(cx),
        };
        if let Some(busy) = &this.busy {
            busy.note(if frame.is_ready() { WaitingOn::Visitor } else { WaitingOn::App });
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(bytes) => bytes.is_empty(),
            Source::App(body) => body.is_end_stream(),
            Source::Compressed(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::App(body) => body.size_hint(),
            Source::Compressed(body) => body.size_hint(),
        }
    }
}
