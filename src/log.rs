//! The log, on standard error.

use std::io::{self, Write};

use wakegate_lifecycle::SandboxId;

pub(crate) fn start(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(|| Discreet)
        .log_internal_errors(false)
        .init();
}

/// The id of an open preview is its key, and engines quote it in their errors. So every line has its ids cut short.
struct Discreet;

impl Write for Discreet {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(SandboxId::shorten_all(&String::from_utf8_lossy(line)).as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
