//! Tells the traffic that no person is waiting for. It wakes nothing and keeps nothing awake.
//!
//! A tab that is left open holds a hot-reload channel for ever, and a monitor polls for ever. If either counted as
//! activity, the sandbox would never sleep.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use hyper::header::{HeaderMap, HeaderValue, SEC_WEBSOCKET_PROTOCOL, USER_AGENT};

use super::webpack;
use crate::gate::Pass;
use crate::request::Visit;
use crate::target::has_token;

const HOT_RELOAD_SUBPROTOCOLS: [&str; 2] = ["vite-hmr", "vite-ping"];
const HOT_RELOAD_PATHS: [&str; 3] = ["/_next/webpack-hmr", "/_next/hmr", "/__webpack_hmr"];

/// Crawlers, chat apps' link previews and uptime monitors. Not a bare "bot", which webhook senders and phones have too.
#[rustfmt::skip]
const BOTS: [&str; 35] = [
    "crawler", "spider", "googlebot", "bingbot", "yandexbot", "duckduckbot", "applebot", "amazonbot", "petalbot",
    "ahrefsbot", "semrushbot", "mj12bot", "gptbot", "claudebot", "perplexitybot", "ccbot",
    "slackbot-linkexpanding", "slack-imgproxy", "discordbot", "telegrambot", "twitterbot", "linkedinbot",
    "facebookexternalhit", "whatsapp/", "skypeuripreview",
    "uptimerobot", "uptime-kuma", "uptime bot", "pingdom", "statuscake", "site24x7", "blackbox exporter",
    "kube-probe", "elb-healthchecker", "googlehc",
];

static BOT_FINDER: LazyLock<AhoCorasick> =
    LazyLock::new(|| AhoCorasick::builder().ascii_case_insensitive(true).build(BOTS).expect("a few short words fit"));

pub(super) fn is_hot_reload(visit: &Visit<'_>, headers: &HeaderMap) -> bool {
    let target = visit.target;
    // Many apps have a socket of their own at this path.
    let is_webpacks = || target.path() == webpack::SOCKET_PATH && visit.sandbox.habits(target.host.port).runs_webpack;
    let offers = |name| has_token(headers, &SEC_WEBSOCKET_PROTOCOL, name);
    HOT_RELOAD_PATHS.into_iter().any(|channel| target.path().ends_with(channel))
        || (target.websocket.is_some() && (HOT_RELOAD_SUBPROTOCOLS.into_iter().any(offers) || is_webpacks()))
}

/// Whoever has signed in is taken for a person, unless the owner's own lists say otherwise.
pub(super) fn is_robot(visit: &Visit<'_>, pass: &Pass, headers: &HeaderMap) -> bool {
    let rules = &visit.record.rules;
    let agent = || headers.get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
    let is_listed =
        |word: &String| agent().windows(word.len().max(1)).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
    (pass.session().is_none() && BOT_FINDER.is_match(agent()))
        || rules.no_wake_agents.iter().any(is_listed)
        || rules.no_wake_paths.iter().any(|pattern| pattern.matches(visit.target.path()))
}
