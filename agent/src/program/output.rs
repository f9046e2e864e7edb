//! The newest part of what the command has written to its standard output and error.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::rc::Rc;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::watch;

const KEPT_BYTES: usize = 256 << 10;
const TAIL_BYTES: usize = 4 << 10;

pub(crate) struct Output {
    reader: pipe::Receiver,
    writer: OwnedFd,
    log: watch::Sender<Log>,
}

#[derive(Default)]
struct Log {
    kept: VecDeque<u8>,
    /// How many older bytes have been dropped.
    dropped: usize,
    closed: bool,
}

impl Output {
    pub(crate) fn new() -> io::Result<Rc<Self>> {
        let (writer, reader) = pipe::pipe()?;
        let output = Rc::new(Self { reader, writer: writer.into_blocking_fd()?, log: watch::Sender::default() });
        // Images often reopen /dev/stdout, which needs rights to the pipe, after they have dropped to another user.
        nix::sys::stat::fchmod(&output.writer, nix::sys::stat::Mode::from_bits_truncate(0o666))?;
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
        self.log.send_modify(|log| {
            log.kept.extend(bytes);
            let excess = log.kept.len().saturating_sub(KEPT_BYTES);
            log.kept.drain(..excess);
            log.dropped += excess;
        });
    }

    /// Ends every `follow`, once it has caught up.
    pub(crate) fn close(&self) {
        self.collect();
        self.log.send_modify(|log| log.closed = true);
    }

    pub(crate) fn tail(&self) -> String {
        self.collect();
        let kept = &self.log.borrow().kept;
        let tail: Vec<u8> = kept.range(kept.len().saturating_sub(TAIL_BYTES)..).copied().collect();
        String::from_utf8_lossy_owned(tail)
    }

    pub(crate) async fn follow(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut changes = self.log.subscribe();
        let mut sent = 0_usize;
        loop {
            let (news, closed): (Vec<u8>, bool) = {
                let log = changes.borrow_and_update();
                let news = log.kept.range(sent.saturating_sub(log.dropped)..).copied().collect();
                sent = log.dropped + log.kept.len();
                (news, log.closed)
            };
            to.write_all(&news).await?;
            if closed || changes.changed().await.is_err() {
                return Ok(());
            }
        }
    }
}
