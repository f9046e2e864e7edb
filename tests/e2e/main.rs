//! End-to-end tests of the real binary, on loopback. Those that need Docker are ignored here, and run by
//! `tests/real/run`.

mod addressing;
mod api;
mod commands;
mod compression;
mod contract;
mod docker;
mod gate;
mod limits;
mod proxy;
mod sharing;
mod support;
mod timers;
mod waking;
