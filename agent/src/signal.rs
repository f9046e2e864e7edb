//! Signals as people write them.

use nix::sys::signal::Signal;

/// Takes the forms of a Dockerfile's `STOPSIGNAL`: `SIGQUIT`, `QUIT` or `3`.
pub fn parse_signal(text: &str) -> Option<Signal> {
    match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number).ok(),
        Err(_) => format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG")).parse().ok(),
    }
}
