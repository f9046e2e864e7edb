//! The bounds on what visitors and apps can make the gateway hold or wait for.

use std::time::Duration;

/// A request's or a response's head. Leaves room for 30 KiB of cookies.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const MAX_FORM_BYTES: usize = 8 << 10;
pub(crate) const MAX_H2_STREAMS: u32 = 100;
pub(crate) const H2_STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that uploads held for a wake cannot stall the rest of their connection.
pub(crate) const H2_CONNECTION_WINDOW: u32 = H2_STREAM_WINDOW * MAX_H2_STREAMS;

pub(crate) const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a connection that was told to close may take over it.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const FORM_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel drops a visitor who has vanished, or taken no data, for this long. That ends their leases.
pub(crate) const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const TUNNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

/// How long a page load is held before it gets the waiting page instead.
pub(crate) const WAITING_PAGE_AFTER: Duration = Duration::from_secs(1);

/// Under Node's 5 s, so that the gateway is the one to close an idle connection.
pub(crate) const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// For requests that cannot be sent twice: under the shortest keep-alive in common use, Gunicorn's 2 s.
pub(crate) const UPSTREAM_FRESH_FOR: Duration = Duration::from_secs(1);
/// For each port of each sandbox, in each worker.
pub(crate) const MAX_IDLE_UPSTREAMS: usize = 512;
