//! Takes an admitted request to its app, and the response back.

mod body;
mod headers;
mod hot_reload;
mod pool;
mod tunnel;

use std::pin::pin;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::header::HeaderName;
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::{Instant, timeout};
use wakegate_lifecycle::Lease;

pub(crate) use self::body::AppBody;
use self::body::{Progress, Upload};
pub(crate) use self::pool::Pool;
use self::pool::{Destination, Upstream};
use crate::limits::{UPSTREAM_FRESH_FOR, UPSTREAM_IDLE_TIMEOUT, WAITING_PAGE_AFTER};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::Handshake;

const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

/// How often a request that waits for its response looks at the sandbox. Longer than the pool's sweep, so that
/// setting this timer never has to wake the runtime.
const LOOK_AROUND_EVERY: Duration = Duration::from_secs(2);

/// How a request relates to a sleeping sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    /// Held for as long as the wake takes.
    Held,
    /// A person is watching, who gets the waiting page if it takes long.
    PageLoad,
    /// Wakes nothing, and keeps nothing awake.
    Background,
}

/// A connection to the app, ready for one request.
struct Line {
    upstream: Upstream,
    lease: Option<Lease>,
    reused: bool,
    /// How long the request was held for a wake.
    held_for: Option<Duration>,
}

pub(crate) async fn to_app(
    visit: Visit<'_>,
    mut request: Request<Incoming>,
    wants_page: bool,
) -> Result<Response<Reply>, Refusal> {
    let urgency = if hot_reload::is_channel(visit.target, request.headers()) {
        Urgency::Background
    } else if wants_page && request.method() == Method::GET {
        Urgency::PageLoad
    } else {
        Urgency::Held
    };
    let visitor_side = visit.target.websocket.map(|handshake| (handshake, hyper::upgrade::on(&mut request)));
    let mut request = request.map(Upload::new);
    headers::prepare_request(&visit, &mut request);

    let (mut response, line) = exchange(&visit, request, urgency).await?;
    let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if let Some(held_for) = line.held_for {
        let timing = format!("wake;dur={:.1}", held_for.as_secs_f64() * 1000.0);
        response.headers_mut().append(SERVER_TIMING, headers::ascii(timing));
    }
    match visitor_side {
        Some((handshake, upgrade)) if switched => {
            return tunnel::open(visit, handshake, upgrade, response, urgency != Urgency::Background);
        }
        // Over HTTP/2, any success would tell the visitor that the tunnel is open.
        Some((Handshake::ExtendedConnect, _)) if response.status().is_success() => {
            return Err(Refusal::BadResponse("It did not accept the WebSocket."));
        }
        None if switched => return Err(Refusal::BadResponse("It switched protocols without being asked to.")),
        _ => {}
    }
    headers::prepare_response(&visit, &mut response)?;
    Ok(response.map(|body| AppBody::new(body, line.upstream, line.lease, visit).into()))
}

/// Sends the request and waits for the head of the response.
///
/// An app may close an idle connection just as a request goes out. The request is then sent once more on a new
/// connection, but only if it never left, or if repeating it is harmless (RFC 9110, 9.2.2).
async fn exchange(
    visit: &Visit<'_>,
    mut request: Request<Upload>,
    urgency: Urgency,
) -> Result<(Response<Incoming>, Line), Refusal> {
    let repeatable = request.method().is_idempotent() && request.body().is_empty();
    let progress = request.body().progress();
    let mut pooled = from_pool(visit, urgency, if repeatable { UPSTREAM_IDLE_TIMEOUT } else { UPSTREAM_FRESH_FOR });
    loop {
        let mut line = match pooled.take() {
            Some(line) => line,
            None => Box::pin(connect(visit, urgency)).await?,
        };
        // The password may have changed during a wake.
        still_admitted(visit)?;
        let spare = (line.reused && repeatable).then(|| copy_head(&request));
        let sent = line.upstream.sender.try_send_request(request);
        request = match response_head(visit, sent, progress.as_ref(), urgency).await? {
            Ok(response) => return still_admitted(visit).map(|()| (response, line)),
            Err(mut failure) => match failure.take_message().or(spare) {
                Some(request) if line.reused && !failure.error().is_parse() => request,
                _ => return Err(explain(failure.error())),
            },
        };
    }
}

fn from_pool(visit: &Visit<'_>, urgency: Urgency, max_idle: Duration) -> Option<Line> {
    if urgency == Urgency::Background {
        return None;
    }
    let lease = visit.sandbox.try_lease()?;
    let upstream =
        visit.visitor.worker.pool.take(Destination { host: visit.target.host, run: lease.run() }, max_idle)?;
    Some(Line { upstream, lease: Some(lease), reused: true, held_for: None })
}

/// The request's body stays unread meanwhile, so a held upload takes no memory and gets no `100 Continue` yet.
async fn connect(visit: &Visit<'_>, urgency: Urgency) -> Result<Line, Refusal> {
    let (began, host) = (Instant::now(), visit.target.host);
    let (stream, run, lease, waited) = if urgency == Urgency::Background {
        let (stream, run) = visit.sandbox.connect_quietly(host.port).await.ok_or(Refusal::Asleep)?;
        (stream, run, None, false)
    } else {
        let connecting = visit.sandbox.connect(host.port);
        let connection = match urgency {
            Urgency::PageLoad => timeout(WAITING_PAGE_AFTER, connecting).await.map_err(|_| Refusal::Waking)??,
            _ => connecting.await?,
        };
        (connection.stream, connection.lease.run(), Some(connection.lease), connection.waited)
    };
    let upstream = Upstream::start(stream, Destination { host, run }).await.map_err(|error| explain(&error))?;
    Ok(Line { upstream, lease, reused: false, held_for: waited.then(|| began.elapsed()) })
}

type Sent = Result<Response<Incoming>, TrySendError<Request<Upload>>>;

async fn response_head(
    visit: &Visit<'_>,
    sent: impl Future<Output = Sent>,
    upload: Option<&Progress>,
    urgency: Urgency,
) -> Result<Sent, Refusal> {
    let mut sent = pin!(sent);
    let mut silent_for = Duration::ZERO;
    loop {
        if let Ok(outcome) = timeout(LOOK_AROUND_EVERY, &mut sent).await {
            return Ok(outcome);
        }
        still_admitted(visit)?;
        silent_for = if upload.is_some_and(Progress::take) { Duration::ZERO } else { silent_for + LOOK_AROUND_EVERY };
        if silent_for >= visit.visitor.worker.gateway.response_timeout {
            return Err(Refusal::NoResponse);
        }
        // The owner put the sandbox to sleep under this request, which is traffic like any other.
        if !visit.sandbox.is_awake() {
            if urgency == Urgency::Background {
                return Err(Refusal::Asleep);
            }
            Box::pin(visit.sandbox.lease()).await?;
        }
    }
}

fn still_admitted(visit: &Visit<'_>) -> Result<(), Refusal> {
    if visit.sandbox.still_admits(visit.admission) { Ok(()) } else { Err(Refusal::revoked(&visit.sandbox.record())) }
}

fn copy_head(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::Empty);
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    *copy.headers_mut() = request.headers().clone();
    copy
}

fn explain(error: &hyper::Error) -> Refusal {
    if error.is_user() {
        Refusal::Malformed("The request's body did not arrive whole.")
    } else if error.is_parse_too_large() {
        Refusal::BadResponse("The head of its response is too large.")
    } else if error.is_parse() {
        Refusal::BadResponse("Its response is not valid HTTP.")
    } else {
        Refusal::BadResponse("It closed the connection without a response.")
    }
}
