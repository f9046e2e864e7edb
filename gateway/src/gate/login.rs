//! Signing in and out.
//!
//! Each port is its own host with its own cookie. So a browser that signs in on one is given a page that carries a
//! ticket to each of the others, and then moves on.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderMap, LOCATION, SET_COOKIE};
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::timeout;
use wakegate_auth::{Voucher, is_local_path};
use wakegate_lifecycle::{Access, PreviewHost};

use super::pass::Proof;
use super::{
    Framing, SEC_FETCH_DEST, Sender, at_a_glance, audience, cookie, embed, from_link, from_password, from_voucher,
    provenance,
};
use crate::own::{LOGIN, LOGOUT};
use crate::pages::{self, Action, Errand, Icon, Message};
use crate::refusal::Refusal;
use crate::reply::Reply;
use crate::request::Visit;

pub(crate) async fn login(visit: &Visit<'_>, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    let (head, body) = request.into_parts();
    let form = if is_post(&head.method)? { read_form(visit, body).await? } else { Bytes::new() };
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let next = field(&form, "next").or_else(|| field(query, "next")).filter(|next| is_local_path(next));
    let next = next.as_deref().unwrap_or("/");

    let for_link = field(query, "grant").is_some();
    if visit.sandbox.record().gate.access() == Access::Public {
        // A browser keeps the old fragment unless it is given another, and that one has the link's secret.
        return Ok(see_other(&format!("{next}{}", if for_link && !next.contains('#') { "#" } else { "" })));
    }
    if head.method != Method::POST {
        return Ok(show_form(visit, for_link, next));
    }
    // Another site could otherwise use up its visitors' tries, or guess from their addresses.
    if !provenance::is_trusted(visit, &head.method, &head.headers) {
        return Ok(Refusal::ForeignForm.respond_to_form(visit, next));
    }
    if let Some(ticket) = field(&form, "ticket") {
        let proof = from_voucher(visit, Voucher::Ticket, ticket.as_bytes()).ok_or(Refusal::DeadLink)?;
        return Ok(with_cookie(pages::bare(StatusCode::NO_CONTENT, []), visit, proof));
    }

    let proof = match field(&form, "session_grant") {
        Some(token) => from_link(visit, token.as_bytes()).await,
        None => from_password(visit, &field(&form, "password").unwrap_or_default(), Sender::Form).await,
    };
    Ok(match proof {
        Ok(mut proof) => {
            proof.session.framed = visit.framing == Framing::Allowed && embed::is_embeddable(visit);
            let ticket = |host| issue(visit, Voucher::Ticket, proof, host);
            with_cookie(tell_other_ports(visit, &head.headers, LOGIN, ticket, next), visit, proof)
        }
        // Whoever has used a single-use link may open it again.
        Err(Refusal::DeadLink) if at_a_glance(visit, &head.method, &head.headers).is_some() => see_other(next),
        Err(refusal) => refusal.respond_to_form(visit, next),
    })
}

/// Only a POST from the preview itself signs out, so that no link or image can.
pub(crate) fn logout(visit: &Visit<'_>, request: &Request<Incoming>) -> Result<Response<Reply>, Refusal> {
    if !is_post(request.method())? {
        let question = Message::notice(
            "Sign out of this preview?",
            "This browser will be signed out of all of its ports.",
            Icon::Lock,
            Action::SignOut,
        );
        return Ok(pages::html(&question, Some(visit), "/"));
    }
    if !provenance::is_trusted(visit, request.method(), request.headers()) {
        return Ok(Refusal::ForeignForm.respond_to_form(visit, "/"));
    }
    let mut response = match request.headers().get(SEC_FETCH_DEST) {
        // A script's fetch, such as another port's errand, would follow a redirect for nothing.
        Some(destination) if destination == "empty" => pages::bare(StatusCode::NO_CONTENT, []),
        _ => tell_other_ports(visit, request.headers(), LOGOUT, |_| String::new(), "/"),
    };
    for framed in [false, true] {
        response
            .headers_mut()
            .append(SET_COOKIE, cookie::set_session(visit.visitor.scheme(), "", Duration::ZERO, framed));
    }
    Ok(response)
}

fn is_post(method: &Method) -> Result<bool, Refusal> {
    match *method {
        Method::POST => Ok(true),
        Method::GET | Method::HEAD => Ok(false),
        _ => Err(Refusal::FormMethod),
    }
}

/// A share link's page spends nothing by being fetched: its script posts the secret from the fragment.
fn show_form(visit: &Visit<'_>, for_link: bool, next: &str) -> Response<Reply> {
    let mut page = match for_link {
        true => pages::html(
            &Message::notice("Opening the preview", "Checking your link.", Icon::Lock, Action::Redeem),
            Some(visit),
            next,
        ),
        false => Refusal::locked(&visit.sandbox.record()).respond_to_form(visit, next),
    };
    *page.status_mut() = StatusCode::OK;
    page
}

/// Ends at `next`. Only a browser goes by way of the other ports, since only it would run the page.
fn tell_other_ports(
    visit: &Visit<'_>,
    headers: &HeaderMap,
    path: &str,
    ticket: impl Fn(PreviewHost) -> String,
    next: &str,
) -> Response<Reply> {
    let others = visit.other_origins();
    if others.is_empty() || !visit.wants_page || !headers.contains_key(SEC_FETCH_DEST) {
        return see_other(next);
    }
    let errands =
        others.into_iter().map(|(host, origin)| Errand { url: format!("{origin}{path}"), ticket: ticket(host) });
    let page = Message::notice(
        "One moment",
        "Telling the preview's other ports.",
        Icon::Lock,
        Action::Relay(errands.collect()),
    );
    pages::html(&page, Some(visit), next)
}

fn with_cookie(mut response: Response<Reply>, visit: &Visit<'_>, proof: Proof) -> Response<Reply> {
    let value = issue(visit, Voucher::Cookie, proof, visit.target.host);
    response.headers_mut().append(
        SET_COOKIE,
        cookie::set_session(visit.visitor.scheme(), &value, proof.remaining(), proof.session.framed),
    );
    response
}

fn issue(visit: &Visit<'_>, voucher: Voucher, proof: Proof, host: PreviewHost) -> String {
    visit.visitor.gateway().verifier.keys().issue(
        voucher,
        proof.session,
        audience(host),
        proof.fingerprint,
        SystemTime::now(),
    )
}

fn see_other(next: &str) -> Response<Reply> {
    pages::bare(StatusCode::SEE_OTHER, [(LOCATION, next.to_owned())])
}

async fn read_form(visit: &Visit<'_>, body: Incoming) -> Result<Bytes, Refusal> {
    let limits = &visit.visitor.gateway().limits;
    match timeout(limits.head, Limited::new(body, limits.form_bytes).collect()).await {
        Ok(Ok(form)) => Ok(form.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Refusal::FormTooLarge),
        Ok(Err(_)) => Err(Refusal::Malformed("The form did not arrive whole.")),
        Err(_) => Err(Refusal::Stalled),
    }
}

fn field(form: &[u8], name: &str) -> Option<String> {
    form_urlencoded::parse(form).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}
