//! One request and the head of its response, over a pooled connection or a new one.

use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::time::{Instant, Sleep, timeout};
use wakegate_lifecycle::Lease;

use super::body::{Progress, Upload};
use super::pool::{Destination, Protocol, Sent, Upstream};
use super::spare::Spare;
use crate::gate::Pass;
use crate::limits::{LOOK_AROUND_EVERY, UPSTREAM_FRESH_FOR, UPSTREAM_IDLE_TIMEOUT, WAITING_PAGE_AFTER};
use crate::refusal::Refusal;
use crate::request::Visit;

/// Enough for a stale connection, and then an app that tries its port on two addresses before it opens it.
const MAX_TRIES: u8 = 4;

pub(super) struct Errand<'a> {
    pub(super) visit: &'a Visit<'a>,
    pub(super) pass: &'a Pass,
    pub(super) urgency: Urgency,
    pub(super) protocol: Protocol,
    /// How long the app may stay silent.
    pub(super) patience: Duration,
}

/// How a request relates to a sleeping sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Held for as long as the wake takes.
    Held,
    /// A person is watching, who gets the waiting page if it takes long.
    PageLoad,
    /// Wakes nothing, and keeps nothing awake.
    Background,
}

/// A connection to the app, for one request.
pub(super) struct Line {
    pub(super) upstream: Upstream,
    pub(super) lease: Option<Lease>,
    /// How long the request was held for a wake.
    pub(super) held_for: Option<Duration>,
}

impl Errand<'_> {
    /// An app may close an idle connection just as a request goes out, or its port while it is still starting. The
    /// request is then sent again on a new connection, but only if it never left, or if it has a `spare`.
    pub(super) async fn exchange(
        &self,
        mut request: Request<Upload>,
        spare: Option<&Spare>,
    ) -> Result<(Response<Incoming>, Line), Refusal> {
        let progress = request.body().progress();
        let mut pooled = self.pooled(if spare.is_some() { UPSTREAM_IDLE_TIMEOUT } else { UPSTREAM_FRESH_FOR });
        let (mut tries, mut held_for) = (0, None);
        loop {
            let (mut line, reused) = match pooled.take() {
                Some(line) => (line, true),
                None => (Box::pin(self.connect()).await?, false),
            };
            tries += 1;
            let may_retry = (reused || line.held_for.is_some()) && tries < MAX_TRIES;
            held_for = [held_for, line.held_for].into_iter().flatten().reduce(Duration::saturating_add);
            line.held_for = held_for;
            // The password may have changed during a wake.
            self.pass.check()?;
            let sent = pin!(line.upstream.send(request));
            request = match self.response_head(sent, line.upstream.alarm.as_mut(), progress.as_ref()).await? {
                Ok(response) => return self.pass.check().map(|()| (response, line)),
                Err(_) if progress.as_ref().is_some_and(Progress::has_stalled) => return Err(Refusal::Stalled),
                Err(mut failure) => {
                    match failure.take_message().or_else(|| spare.map(|spare| spare.request(self.visit.target))) {
                        Some(request) if may_retry && !failure.error().is_parse() => request,
                        _ => return Err(explain(failure.error())),
                    }
                }
            };
        }
    }

    fn pooled(&self, max_idle: Duration) -> Option<Line> {
        if self.urgency == Urgency::Background {
            return None;
        }
        let lease = self.visit.sandbox.try_lease()?;
        let destination = Destination { host: self.visit.target.host, run: lease.run(), protocol: self.protocol };
        Some(Line {
            upstream: self.visit.visitor.worker.pool.take(destination, max_idle)?,
            lease: Some(lease),
            held_for: None,
        })
    }

    /// The request's body stays unread meanwhile, so a held upload takes no memory and gets no `100 Continue` yet.
    async fn connect(&self) -> Result<Line, Refusal> {
        let (began, sandbox, host) = (Instant::now(), &self.visit.sandbox, self.visit.target.host);
        let (stream, run, lease, waited) = if self.urgency == Urgency::Background {
            let (stream, run) = sandbox.connect_quietly(host.port).await.ok_or(Refusal::Asleep)?;
            (stream, run, None, false)
        } else {
            let connection = match self.urgency {
                Urgency::PageLoad => {
                    timeout(WAITING_PAGE_AFTER, sandbox.connect(host.port)).await.map_err(|_| Refusal::Waking)??
                }
                _ => sandbox.connect(host.port).await?,
            };
            (connection.stream, connection.lease.run(), Some(connection.lease), connection.waited)
        };
        let destination = Destination { host, run, protocol: self.protocol };
        let upstream = Upstream::start(stream, destination, &self.visit.visitor.gateway().limits).await;
        Ok(Line {
            upstream: upstream.map_err(|error| explain(&error))?,
            lease,
            held_for: waited.then(|| began.elapsed()),
        })
    }

    /// The connection's `alarm` rings now and then whatever its requests do, so that none has to set a timer.
    async fn response_head(
        &self,
        mut sent: Pin<&mut impl Future<Output = Sent>>,
        mut alarm: Pin<&mut Sleep>,
        upload: Option<&Progress>,
    ) -> Result<Sent, Refusal> {
        let (mut silent_since, mut has_rung) = (None, false);
        loop {
            if let Either::Left((outcome, _)) = select(sent.as_mut(), alarm.as_mut()).await {
                return Ok(outcome);
            }
            let now = Instant::now();
            alarm.as_mut().reset(now + LOOK_AROUND_EVERY);
            self.pass.check()?;
            silent_since = silent_since.filter(|_| !upload.is_some_and(Progress::is_under_way));
            if now - *silent_since.get_or_insert(now) >= self.patience {
                return Err(Refusal::NoResponse);
            }
            // The owner put the sandbox to sleep under this request, which is traffic like any other. A quick
            // one is given time to end first.
            if std::mem::replace(&mut has_rung, true) && !self.visit.sandbox.is_awake() {
                if self.urgency == Urgency::Background {
                    return Err(Refusal::Asleep);
                }
                match select(sent.as_mut(), Box::pin(self.visit.sandbox.lease())).await {
                    Either::Left((outcome, _)) => return Ok(outcome),
                    Either::Right((woken, _)) => drop(woken?),
                }
                silent_since = None;
            }
        }
    }
}

fn explain(error: &hyper::Error) -> Refusal {
    if error.is_user() {
        Refusal::Malformed("The request's body did not arrive whole.")
    } else if error.is_parse_too_large() {
        Refusal::BadResponse("The head of its response is too large, or has too many headers.")
    } else if error.is_parse() {
        Refusal::BadResponse("Its response is not valid HTTP.")
    } else {
        Refusal::BadResponse("It closed the connection without a response.")
    }
}
