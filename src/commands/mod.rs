//! One module for each subcommand. `foreground` is what `run` and `demo` share.

pub(crate) mod demo;
pub(crate) mod doctor;
mod foreground;
pub(crate) mod run;
pub(crate) mod serve;

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Prints a line. Unlike `println!` it survives a closed pipe, so that the clean-up still runs.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($format)*);
    }};
}
use say;

fn start_log(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
}

/// Completes on Ctrl-C, SIGTERM or a closed terminal. The handlers are in place when this returns.
fn interrupted() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate, mut hangup) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
