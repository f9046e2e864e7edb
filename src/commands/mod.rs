//! One module for each subcommand. `foreground` is what `run` and `demo` share.

pub(crate) mod demo;
pub(crate) mod doctor;
mod foreground;
pub(crate) mod run;
pub(crate) mod serve;

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use tokio::signal::unix::{SignalKind, signal};

/// Prints a line. Unlike `println!` it survives a closed pipe, so that the clean-up still runs.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($format)*);
    }};
}
use say;

/// Completes at the first of these signals. The handlers are in place when this returns.
fn signalled<const N: usize>(kinds: [SignalKind; N]) -> io::Result<impl Future<Output = ()>> {
    let mut signals = kinds.into_iter().map(signal).collect::<io::Result<Vec<_>>>()?;
    Ok(poll_fn(move |cx| {
        if signals.iter_mut().any(|signal| signal.poll_recv(cx).is_ready()) { Poll::Ready(()) } else { Poll::Pending }
    }))
}
