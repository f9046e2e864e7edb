//! End-to-end tests of the real binary, on loopback. Those that need Docker are ignored here, and run by
//! `tests/real/run`.

mod accounts;
mod addressing;
mod api;
mod cli;
mod commands;
mod compression;
mod contract;
mod docker;
mod gate;
mod limits;
mod proxy;
mod sharing;
mod sources;
mod support;
mod timers;
mod waking;
