//! Bodies on their way through. Nothing is buffered: each frame is passed on as it comes.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use wakegate_lifecycle::{Admission, Lease, Sandbox};

use super::pool::{Pool, Upstream};
use crate::reply::BodyError;
use crate::request::Visit;

/// A visitor's request body.
pub(super) enum Upload {
    Empty,
    Streaming(Incoming, Progress),
}

/// Whether an upload has moved. An app is not late with its response while it is still being sent the request.
#[derive(Clone, Default)]
pub(super) struct Progress(Rc<Cell<bool>>);

/// An app's response body. It keeps the sandbox awake to its last byte, and breaks off if the visitor's access ends.
pub(crate) struct AppBody {
    body: Incoming,
    /// Goes back to the pool only if the body is read to its end.
    upstream: Option<Upstream>,
    pool: Rc<Pool>,
    sandbox: Arc<Sandbox>,
    admission: Admission,
    /// Made only once the body has to wait, which most never do.
    revoked: Option<Pin<Box<dyn Future<Output = ()>>>>,
    _lease: Option<Lease>,
}

impl Upload {
    pub(super) fn new(body: Incoming) -> Self {
        if body.is_end_stream() { Self::Empty } else { Self::Streaming(body, Progress::default()) }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    pub(super) fn progress(&self) -> Option<Progress> {
        match self {
            Self::Empty => None,
            Self::Streaming(_, progress) => Some(progress.clone()),
        }
    }
}

impl Progress {
    /// Whether it has moved since the last call.
    pub(super) fn take(&self) -> bool {
        self.0.take()
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self::Streaming(body, progress) = self.get_mut() else { return Poll::Ready(None) };
        let frame = std::task::ready!(Pin::new(body).poll_frame(cx));
        progress.0.set(true);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Streaming(body, _) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            Self::Streaming(body, _) => body.size_hint(),
        }
    }
}

impl AppBody {
    pub(super) fn new(body: Incoming, upstream: Upstream, lease: Option<Lease>, visit: Visit<'_>) -> Self {
        let pool = visit.visitor.worker.pool.clone();
        let Visit { sandbox, admission, .. } = visit;
        let mut this = Self { body, upstream: Some(upstream), pool, sandbox, admission, revoked: None, _lease: lease };
        if this.body.is_end_stream() {
            this.release_upstream();
        }
        this
    }

    fn release_upstream(&mut self) {
        if let Some(upstream) = self.upstream.take() {
            self.pool.put(upstream);
        }
    }
}

impl Body for AppBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = self.get_mut();
        let access_ended = || Poll::Ready(Some(Err("the visitor's access has ended".into())));
        if !this.sandbox.still_admits(this.admission) {
            return access_ended();
        }
        match Pin::new(&mut this.body).poll_frame(cx) {
            Poll::Ready(Some(Err(error))) => Poll::Ready(Some(Err(error.into()))),
            Poll::Ready(frame) => {
                if frame.is_none() || this.body.is_end_stream() {
                    this.release_upstream();
                }
                Poll::Ready(frame.map(|frame| Ok(frame?)))
            }
            Poll::Pending => {
                let revoked =
                    this.revoked.get_or_insert_with(|| Box::pin(this.sandbox.clone().revoked(this.admission)));
                if revoked.as_mut().poll(cx).is_ready() { access_ended() } else { Poll::Pending }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
