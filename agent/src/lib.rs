//! The protocol of the agent, the small program inside every sandbox, and the client that speaks it.
//!
//! The agent itself is in `program/`. It is the sandbox's init: it supervises the command, runs jobs, reads and
//! writes files, finds ports and reaps orphans, so that no backend has to.

pub mod archive;
mod client;
mod dial;
pub mod protocol;
mod signal;
mod sockets;

pub use client::{Agent, AgentError, Chunk, Heard, JobOutput, Transfer};
pub use dial::{connect_local, socket_for};
pub use signal::parse_signal;
pub use sockets::listening_sockets;
