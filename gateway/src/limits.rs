//! The bounds on what visitors and apps can make the gateway hold or wait for.

use std::time::Duration;

/// Those that an operator can set. `config.example.toml` has the defaults and their reasons.
#[derive(Clone, Debug)]
pub struct Limits {
    pub connections: usize,
    pub connections_per_address: usize,
    /// Of a request or a response.
    pub head_bytes: u32,
    pub headers: usize,
    pub form_bytes: usize,
    pub h2_streams: u32,
    /// How many requests one HTTP/2 connection may cancel unanswered in `CANCEL_WINDOW`.
    pub h2_cancels: u32,
    pub tls_handshake: Duration,
    /// For a connection's first request, and for any head from its first byte.
    pub head: Duration,
    pub keep_alive: Duration,
    /// For a visitor who neither sends the body nor takes the response, or has vanished.
    pub stall: Duration,
    /// For the head of the app's response, once it has the whole request.
    pub response: Duration,
    pub tunnel_idle: Duration,
}

/// Any other number makes hyper allocate for every message.
pub(crate) const HYPERS_OWN_MAX_HEADERS: usize = 100;
pub(crate) const CANCEL_WINDOW: Duration = Duration::from_secs(10);
/// The connection's window has room for every stream's, so that uploads held for a wake cannot stall the others.
pub(crate) const H2_STREAM_WINDOW: u32 = 256 << 10;
/// The most of one response that waits in each buffer for a slow visitor.
pub(crate) const BODY_BUFFER: usize = 256 << 10;

/// How long a connection that is closing may take over it.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a page load is held before it gets the waiting page instead.
pub(crate) const WAITING_PAGE_AFTER: Duration = Duration::from_secs(1);

/// How often a request that waits for its response looks at the time and at the sandbox.
pub(crate) const LOOK_AROUND_EVERY: Duration = Duration::from_secs(1);

/// Under Node's 5 s, so that the gateway is the one to close an idle connection.
pub(crate) const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// For requests that cannot be sent twice: under the shortest keep-alive in common use, Gunicorn's 2 s.
pub(crate) const UPSTREAM_FRESH_FOR: Duration = Duration::from_secs(1);
/// For each port of each sandbox, in each worker. With fewer than its visitors, a busy port would be dialled all the time.
pub(crate) const MAX_IDLE_UPSTREAMS: usize = 4096;

/// In each worker. Each takes up to about 2 MiB, and past this number responses go out uncompressed.
pub(crate) const MAX_COMPRESSORS: usize = 64;
