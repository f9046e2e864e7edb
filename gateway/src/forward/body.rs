//! Bodies on their way through. Nothing is buffered: each frame is passed on as it comes.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Sleep, sleep};
use wakegate_lifecycle::Lease;

use super::exchange::Line;
use super::pool::{Pool, Upstream};
use super::webpack::Bundle;
use crate::gate::Pass;
use crate::reply::BodyError;

/// A visitor's request body.
pub(super) enum Upload {
    Empty,
    Streaming(Box<Streaming>),
}

pub(super) struct Streaming {
    body: Incoming,
    progress: Progress,
    stall_limit: Duration,
    /// Runs only while the app could take more and the visitor sends nothing.
    stall: Option<Pin<Box<Sleep>>>,
}

/// How an upload is getting on, for the request that waits for its response.
#[derive(Clone)]
pub(super) struct Progress(Rc<Cell<Step>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Still,
    Moved,
    WaitingForVisitor,
    Stalled,
}

/// An app's response body. It keeps the sandbox awake to its last byte, and breaks off if the visitor's access ends.
pub(crate) struct AppBody {
    body: Incoming,
    /// Goes back to the pool only if the body is read to its end.
    upstream: Option<Upstream>,
    pool: Rc<Pool>,
    pass: Pass,
    /// Made only once the body has to wait, which most never do.
    pass_ended: Option<Pin<Box<dyn Future<Output = ()>>>>,
    bundle: Option<Box<Bundle>>,
    _lease: Option<Lease>,
}

impl Upload {
    pub(super) fn new(body: Incoming, stall_limit: Duration) -> Self {
        if body.is_end_stream() {
            return Self::Empty;
        }
        Self::Streaming(Box::new(Streaming {
            body,
            progress: Progress(Rc::new(Cell::new(Step::Still))),
            stall_limit,
            stall: None,
        }))
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    pub(super) fn progress(&self) -> Option<Progress> {
        match self {
            Self::Empty => None,
            Self::Streaming(upload) => Some(upload.progress.clone()),
        }
    }
}

impl Progress {
    /// Whether it has moved since the last call, or waits for the visitor. The app is not late while that is so.
    pub(super) fn is_under_way(&self) -> bool {
        let step = self.0.get();
        if step == Step::Moved {
            self.0.set(Step::Still);
        }
        matches!(step, Step::Moved | Step::WaitingForVisitor)
    }

    pub(super) fn has_stalled(&self) -> bool {
        self.0.get() == Step::Stalled
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self::Streaming(upload) = self.get_mut() else { return Poll::Ready(None) };
        let Streaming { body, progress, stall_limit, stall } = &mut **upload;
        let (step, outcome) = match Pin::new(body).poll_frame(cx) {
            Poll::Ready(frame) => {
                *stall = None;
                (Step::Moved, Poll::Ready(frame.map(|frame| Ok(frame?))))
            }
            Poll::Pending => match stall.get_or_insert_with(|| Box::pin(sleep(*stall_limit))).as_mut().poll(cx) {
                Poll::Pending => (Step::WaitingForVisitor, Poll::Pending),
                Poll::Ready(()) => (Step::Stalled, Poll::Ready(Some(Err("the upload has stalled".into())))),
            },
        };
        progress.0.set(step);
        outcome
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Streaming(upload) => upload.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            Self::Streaming(upload) => upload.body.size_hint(),
        }
    }
}

impl AppBody {
    pub(super) fn new(body: Incoming, line: Line, pass: Pass, pool: Rc<Pool>, bundle: Option<Box<Bundle>>) -> Self {
        let Line { upstream, lease, .. } = line;
        let mut this = Self { body, upstream: Some(upstream), pool, pass, pass_ended: None, bundle, _lease: lease };
        if this.body.is_end_stream() {
            this.release_upstream();
        }
        this
    }

    fn mend(&mut self, piece: Bytes) -> Bytes {
        let Some(bundle) = &mut self.bundle else { return piece };
        let (piece, changed) = bundle.mend(piece, self.body.is_end_stream());
        if changed {
            self.pass.sandbox.learn(bundle.port, |habits| habits.runs_webpack = true);
        }
        piece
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
        if this.pass.check().is_err() || this.pass.has_run_out() {
            return access_ended();
        }
        match Pin::new(&mut this.body).poll_frame(cx) {
            Poll::Ready(Some(Err(error))) => Poll::Ready(Some(Err(error.into()))),
            Poll::Ready(frame) => {
                if frame.is_none() || this.body.is_end_stream() {
                    this.release_upstream();
                }
                Poll::Ready(frame.map(|frame| Ok(frame?.map_data(|piece| this.mend(piece)))))
            }
            Poll::Pending => {
                let ended = this.pass_ended.get_or_insert_with(|| Box::pin(this.pass.clone().ended()));
                if ended.as_mut().poll(cx).is_ready() { access_ended() } else { Poll::Pending }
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
