//! The data plane. `request::handle` is the life of a request, as a list of steps.
//!
//! Each worker is a thread with its own single-threaded runtime and its own connections to apps. An awake, signed-in
//! request touches no database, no password hash and no other thread.

mod forward;
mod gate;
mod limits;
mod net;
mod own;
mod pages;
mod refusal;
mod reply;
mod request;
mod target;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::server::ResolvesServerCert;
use wakegate_auth::Verifier;
use wakegate_lifecycle::Sandboxes;

pub use forward::Compression;
pub use limits::Limits;
pub use net::{Listener, Role};

pub struct Gateway {
    pub sandboxes: Sandboxes,
    pub verifier: Arc<Verifier>,
    pub certificates: Arc<dyn ResolvesServerCert>,
    /// How long a sign-in by password lasts.
    pub session_lifetime: Duration,
    pub compression: Compression,
    pub limits: Limits,
}

impl Gateway {
    /// Starts the workers, which serve until the process ends.
    pub fn start(self, listeners: &[Listener], workers: usize) -> io::Result<()> {
        net::start_workers(Arc::new(self), listeners, workers)
    }
}
