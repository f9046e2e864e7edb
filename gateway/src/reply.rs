use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use crate::forward::AppBody;
use crate::net::Busy;

pub(crate) type BodyError = Box<dyn std::error::Error + Send + Sync>;

/// The body of any response to a visitor.
#[derive(Default)]
pub(crate) struct Reply {
    source: Source,
    _busy: Option<Busy>,
}

enum Source {
    Own(Bytes),
    App(AppBody),
}

impl Reply {
    /// The connection counts as busy until this body has been sent or dropped.
    pub(crate) fn keep(&mut self, busy: Busy) {
        self._busy = Some(busy);
    }
}

impl Default for Source {
    fn default() -> Self {
        Self::Own(Bytes::new())
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self { source: Source::Own(text.into()), _busy: None }
    }
}

impl From<AppBody> for Reply {
    fn from(body: AppBody) -> Self {
        Self { source: Source::App(body), _busy: None }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match &mut self.get_mut().source {
            Source::Own(bytes) => Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes))))),
            Source::App(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(bytes) => bytes.is_empty(),
            Source::App(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::App(body) => body.size_hint(),
        }
    }
}
