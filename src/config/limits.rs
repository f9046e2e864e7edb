//! The `[limits]` section.

use serde::{Deserialize, Serialize};

use super::Within;

type Seconds = Within<1, 86_400>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    connections: Within<1, 10_000_000>,
    connections_per_address: Within<1, 10_000_000>,
    head_kib: Within<8, 1024>,
    headers: Within<20, 1000>,
    form_kib: Within<8, 1024>,
    h2_streams: Within<1, 1000>,
    h2_cancels: Within<1, 1_000_000>,
    tls_handshake_secs: Seconds,
    head_secs: Seconds,
    keep_alive_secs: Seconds,
    stall_secs: Seconds,
    response_secs: Seconds,
    tunnel_idle_secs: Within<1, 2_592_000>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: Within(50_000),
            connections_per_address: Within(256),
            head_kib: Within(64),
            headers: Within(100),
            form_kib: Within(8),
            h2_streams: Within(100),
            h2_cancels: Within(500),
            tls_handshake_secs: Within(10),
            head_secs: Within(10),
            keep_alive_secs: Within(75),
            stall_secs: Within(60),
            response_secs: Within(120),
            tunnel_idle_secs: Within(3600),
        }
    }
}

impl From<&Limits> for wakegate_gateway::Limits {
    fn from(set: &Limits) -> Self {
        Self {
            connections: set.connections.count(),
            connections_per_address: set.connections_per_address.count(),
            head_bytes: set.head_kib.0 << 10,
            headers: set.headers.count(),
            form_bytes: set.form_kib.count() << 10,
            h2_streams: set.h2_streams.0,
            h2_cancels: set.h2_cancels.0,
            tls_handshake: set.tls_handshake_secs.seconds(),
            head: set.head_secs.seconds(),
            keep_alive: set.keep_alive_secs.seconds(),
            stall: set.stall_secs.seconds(),
            response: set.response_secs.seconds(),
            tunnel_idle: set.tunnel_idle_secs.seconds(),
        }
    }
}
