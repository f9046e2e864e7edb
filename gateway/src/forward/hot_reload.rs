//! Tells a dev server's hot-reload channel from real traffic.
//!
//! A tab that is left open holds such a channel for ever, and probes for it every second once it breaks. If that
//! counted as activity, the sandbox would never sleep.

use hyper::header::{HeaderMap, SEC_WEBSOCKET_PROTOCOL};

use crate::target::{Target, has_token};

const SUBPROTOCOLS: [&str; 2] = ["vite-hmr", "vite-ping"];
const PATHS: [&str; 3] = ["/_next/webpack-hmr", "/_next/hmr", "/__webpack_hmr"];

pub(super) fn is_channel(target: &Target, headers: &HeaderMap) -> bool {
    let path = target.path_and_query.path();
    PATHS.into_iter().any(|channel| path.ends_with(channel))
        || (target.websocket.is_some()
            && SUBPROTOCOLS.into_iter().any(|name| has_token(headers, &SEC_WEBSOCKET_PROTOCOL, name)))
}
