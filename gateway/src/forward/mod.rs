//! Takes an admitted request to its app, and the response back.

mod addressing;
mod background;
mod body;
mod compress;
mod exchange;
mod frames;
mod headers;
mod pool;
mod spare;
mod tunnel;
mod webpack;

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderName};
use hyper::{Method, Request, Response, StatusCode, Version};
use wakegate_lifecycle::HostHabit;

use self::addressing::Style;
pub(crate) use self::body::AppBody;
use self::body::Upload;
pub use self::compress::Compression;
pub(crate) use self::compress::{Compressed, Compressors};
use self::exchange::{Errand, Line, Urgency};
pub(crate) use self::pool::Pool;
use self::pool::Protocol;
use self::spare::Spare;
use crate::gate::{Pass, embed};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;
use crate::target::Handshake;

const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

pub(crate) async fn to_app(
    visit: &Visit<'_>,
    pass: Pass,
    mut request: Request<Incoming>,
) -> Result<Response<Reply>, Refusal> {
    if let Some(last_hop) = headers::count_hop(&mut request) {
        return Ok(last_hop);
    }
    let hot_reload = background::is_hot_reload(visit, request.headers());
    let urgency = if hot_reload || background::is_robot(visit, &pass, request.headers()) {
        Urgency::Background
    } else if visit.wants_page && request.method() == Method::GET {
        Urgency::PageLoad
    } else {
        Urgency::Held
    };
    let protocol = if is_grpc(&request) { Protocol::H2c } else { Protocol::Http1 };
    let embedded = embed::is_embedded(visit, &pass, request.headers());
    let offer = compress::Offer::of(&request);
    let visitor_side = visit.target.websocket.map(|handshake| (handshake, hyper::upgrade::on(&mut request)));

    // A gRPC stream may rightly be quiet in both directions, as a WebSocket may.
    let limits = &visit.visitor.gateway().limits;
    let (stall, patience) = if protocol == Protocol::H2c {
        (limits.tunnel_idle, limits.tunnel_idle)
    } else {
        (limits.stall, limits.response)
    };
    let mut request = request.map(|body| Upload::new(body, stall));
    headers::prepare_request(visit, &mut request, protocol);
    let is_safe = request.method().is_safe() && request.body().is_empty();
    let style = Style::choose(visit, hot_reload || protocol == Protocol::H2c, is_safe);
    style.apply(visit, request.headers_mut());
    if style == Style::Localhost {
        webpack::ask_for_plain_script(&mut request);
    }

    let errand = Errand { visit, pass: &pass, urgency, protocol, patience };
    let (mut response, line) = send(&errand, request, style).await?;
    if let Some(held_for) = line.held_for {
        response
            .headers_mut()
            .append(SERVER_TIMING, headers::ascii(format!("wake;dur={:.1}", held_for.as_secs_f64() * 1000.0)));
    }
    headers::prepare_response(visit, &mut response, embedded)?;

    match (visitor_side, response.status()) {
        (Some((handshake, upgrade)), StatusCode::SWITCHING_PROTOCOLS) => {
            if hot_reload {
                // Only a dev server has such a channel, and its other routes check `Origin` too.
                addressing::learn(visit, HostHabit::Localhost);
            }
            Ok(tunnel::open(visit, pass, handshake, upgrade, response, urgency != Urgency::Background))
        }
        // Over HTTP/2, any success would tell the visitor that the tunnel is open.
        (Some((Handshake::ExtendedConnect, _)), status) if status.is_success() => {
            Err(Refusal::BadResponse("It did not accept the WebSocket."))
        }
        _ => {
            let worker = &visit.visitor.worker;
            let bundle = webpack::Bundle::of(&response, visit.target.host.port);
            let response = response.map(|body| AppBody::new(body, line, pass, worker.pool.clone(), bundle));
            Ok(compress::if_worthwhile(response, offer, worker))
        }
    }
}

/// Sends the request, and once more as localhost if the app may have refused its public name.
async fn send(
    errand: &Errand<'_>,
    request: Request<Upload>,
    style: Style,
) -> Result<(Response<Incoming>, Line), Refusal> {
    let visit = errand.visit;
    let spare = Spare::of(&request);
    let first = errand.exchange(request, spare.as_ref()).await;
    let Some(spare) = spare.filter(|_| style == Style::OnTrial) else { return first };
    if !addressing::may_be_refusal(visit, first.as_ref().map(|(response, _)| response)) {
        return first.inspect(|(response, _)| addressing::learn_accepted(visit, response));
    }

    let mut request = spare.request(visit.target);
    Style::Localhost.apply(visit, request.headers_mut());
    let spare = Spare::of(&request);
    // The first connection is given up, because an app that serves one at a time would never get to the second.
    let held_for = first.ok().and_then(|(_, line)| line.held_for);
    let second = Box::pin(errand.exchange(request, spare.as_ref())).await;
    addressing::learn_from_second_try(visit, second.as_ref().map(|(response, _)| response));
    second.map(|(response, line)| (response, Line { held_for, ..line }))
}

/// gRPC needs HTTP/2 all the way. gRPC-Web does not, and has a `-` where this has `+`, `;` or nothing.
fn is_grpc(request: &Request<Incoming>) -> bool {
    let subtype = || request.headers().get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc");
    request.version() == Version::HTTP_2
        && request.method() == Method::POST
        && matches!(subtype(), Some([] | [b'+' | b';', ..]))
}
