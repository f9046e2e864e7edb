//! The supervised command's output. One pipe takes both channels, which keeps their order, and lasts through restarts.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::rc::Rc;

use tokio::net::unix::pipe;
use wakegate_agent::protocol::{Channel, Exit};

use crate::log::{Log, Overflow};

const KEPT_BYTES: usize = 256 << 10;
const TAIL_BYTES: usize = 4 << 10;

pub(crate) struct Output {
    reader: pipe::Receiver,
    writer: OwnedFd,
    pub(crate) log: Rc<Log>,
}

/// A pipe from a child.
pub(crate) fn output_pipe() -> io::Result<(OwnedFd, pipe::Receiver)> {
    let (writer, reader) = pipe::pipe()?;
    Ok((reopenable(writer.into_blocking_fd()?)?, reader))
}

/// Images often reopen /dev/stdout, which needs rights to the pipe, after they have dropped to another user.
pub(crate) fn reopenable(childs_end: OwnedFd) -> io::Result<OwnedFd> {
    nix::sys::stat::fchmod(&childs_end, nix::sys::stat::Mode::from_bits_truncate(0o666))?;
    Ok(childs_end)
}

impl Output {
    pub(crate) fn new() -> io::Result<Rc<Self>> {
        let (writer, reader) = output_pipe()?;
        // Whoever reads the app's log must never hold the app up.
        let output = Rc::new(Self { reader, writer, log: Rc::new(Log::new(KEPT_BYTES, Overflow::ReaderMisses)) });
        let collector = output.clone();
        tokio::task::spawn_local(async move {
            while collector.reader.readable().await.is_ok() {
                collector.collect();
                tokio::task::yield_now().await;
            }
        });
        Ok(output)
    }

    pub(crate) fn sink(&self) -> io::Result<Stdio> {
        self.writer.try_clone().map(Stdio::from)
    }

    /// Takes in one pipeful.
    fn collect(&self) {
        let mut buffer = Vec::with_capacity(64 << 10);
        if self.reader.try_read_buf(&mut buffer).is_ok() {
            self.append(&buffer);
        }
    }

    pub(crate) fn append(&self, bytes: &[u8]) {
        // The engine's own log, such as `docker logs`, shows the output too.
        let _ = io::stdout().write_all(bytes);
        self.log.append(Channel::Stdout, bytes);
    }

    /// Ends every reader, once it has caught up.
    pub(crate) fn close(&self, exit: Exit) {
        self.collect();
        self.log.finish(exit);
    }

    pub(crate) fn tail(&self) -> String {
        self.collect();
        String::from_utf8_lossy_owned(self.log.tail(TAIL_BYTES))
    }
}
