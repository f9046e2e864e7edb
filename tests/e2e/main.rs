//! End-to-end tests of the real binary, on loopback. Those that need Docker are ignored here, and run by
//! `tests/real/run`.

#![expect(clippy::unwrap_used, reason = "the helpers of tests may panic as tests do")]

mod api;
mod commands;
mod contract;
mod docker;
mod gate;
mod proxy;
mod support;
mod timers;
mod waking;
