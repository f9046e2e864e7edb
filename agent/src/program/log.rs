//! The newest part of a job's output, and how the job ended.

use std::collections::{HashMap, VecDeque};
use std::io;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use wakegate_agent::Chunk;
use wakegate_agent::protocol::{Channel, Exit, MAX_PIECE_BYTES, Piece, Progress, encode_frame};

/// What a chunk costs besides its bytes, so that output in tiny pieces is bounded too.
const CHUNK_OVERHEAD: usize = 64;

pub(crate) struct Log(watch::Sender<Kept>);

/// What happens when a reader falls behind by all that the log holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overflow {
    ReaderMisses,
    WriterWaits,
}

struct Kept {
    chunks: VecDeque<Chunk>,
    weight: usize,
    limit: usize,
    overflow: Overflow,
    progress: Progress,
    /// The next byte that each reader wants.
    readers: HashMap<u64, u64>,
    last_reader: u64,
}

pub(crate) struct Reader<'a> {
    log: &'a Log,
    key: u64,
    position: u64,
}

impl Log {
    pub(crate) fn new(limit: usize, overflow: Overflow) -> Self {
        let progress = Progress { output_bytes: 0, exit: None };
        let (chunks, readers) = Default::default();
        Self(watch::Sender::new(Kept { chunks, weight: 0, limit, overflow, progress, readers, last_reader: 0 }))
    }

    pub(crate) fn progress(&self) -> Progress {
        self.0.borrow().progress
    }

    pub(crate) fn weight(&self) -> usize {
        self.0.borrow().weight
    }

    /// What comes after the end is dropped.
    pub(crate) fn append(&self, channel: Channel, bytes: &[u8]) {
        if self.progress().exit.is_none() {
            self.0.send_modify(|kept| bytes.chunks(MAX_PIECE_BYTES).for_each(|bytes| kept.push(channel, bytes)));
        }
    }

    pub(crate) fn finish(&self, exit: Exit) {
        self.0.send_modify(|kept| kept.progress.exit = kept.progress.exit.or(Some(exit)));
    }

    pub(crate) async fn has_room(&self) {
        let _ = self.0.subscribe().wait_for(|kept| kept.weight <= kept.limit || kept.progress.exit.is_some()).await;
    }

    pub(crate) fn tail(&self, length: usize) -> Vec<u8> {
        let kept = self.0.borrow();
        let backwards = kept.chunks.iter().flat_map(|chunk| &chunk.bytes).rev();
        let mut tail = Vec::from_iter(backwards.take(length).copied());
        tail.reverse();
        tail
    }

    pub(crate) fn reader(&self, position: u64) -> Reader<'_> {
        let mut key = 0;
        self.0.send_modify(|kept| {
            kept.last_reader += 1;
            key = kept.last_reader;
            kept.readers.insert(key, position);
        });
        Reader { log: self, key, position }
    }
}

impl Kept {
    fn push(&mut self, channel: Channel, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some(last) if last.channel == channel && last.bytes.len() + bytes.len() <= MAX_PIECE_BYTES / 4 => {
                last.bytes.extend(bytes);
            }
            _ => {
                self.chunks.push_back(Chunk { at: self.progress.output_bytes, channel, bytes: bytes.to_vec() });
                self.weight += CHUNK_OVERHEAD;
            }
        }
        self.weight += bytes.len();
        self.progress.output_bytes += bytes.len() as u64;
        self.trim();
    }

    fn trim(&mut self) {
        let awaited = self.readers.values().copied().min().filter(|_| self.overflow == Overflow::WriterWaits);
        while self.weight > self.limit
            && let Some(old) = self.chunks.pop_front_if(|old| awaited.is_none_or(|from| old.end() <= from))
        {
            self.weight -= old.bytes.len() + CHUNK_OVERHEAD;
        }
    }

    fn first_after(&self, position: u64) -> Option<Chunk> {
        self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= position))?.after(position)
    }
}

impl Reader<'_> {
    /// Sends what has been written so far, and with `follow` the rest as it comes.
    pub(crate) async fn send(mut self, to: &mut (impl AsyncWrite + Unpin), follow: bool) -> io::Result<()> {
        let mut changes = self.log.0.subscribe();
        let until = if follow { u64::MAX } else { self.log.progress().output_bytes };
        loop {
            let (piece, progress) = {
                let kept = changes.borrow_and_update();
                (kept.first_after(self.position).filter(|_| self.position < until), kept.progress)
            };
            if let Some(chunk) = piece {
                to.write_all(&chunk.to_frame()?).await?;
                self.position = chunk.end();
                self.log.0.send_modify(|kept| {
                    kept.readers.insert(self.key, self.position);
                    kept.trim();
                });
            } else if !follow || progress.exit.is_some() || changes.changed().await.is_err() {
                let exit = progress.exit.filter(|_| self.position >= progress.output_bytes);
                return to.write_all(&encode_frame(&Piece::End(exit))?).await;
            }
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.log.0.send_modify(|kept| {
            kept.readers.remove(&self.key);
            kept.trim();
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_log_keeps_what_a_reader_awaits_and_then_only_its_newest_part(
            writes in prop::collection::vec((any::<bool>(), 1..70_000_usize), 1..20),
        ) {
            let (log, mut all) = (Log::new(200_000, Overflow::WriterWaits), Vec::new());
            let reader = log.reader(0);
            for (index, (is_error, length)) in writes.into_iter().enumerate() {
                let bytes = vec![u8::try_from(index).unwrap(); length];
                log.append(if is_error { Channel::Stderr } else { Channel::Stdout }, &bytes);
                all.extend(bytes);
            }
            prop_assert!(log.tail(usize::MAX) == all);
            drop(reader);
            let kept = log.tail(usize::MAX);
            prop_assert!(log.weight() <= 200_000 && all.ends_with(&kept) && kept.len() >= all.len().min(130_000));
        }
    }
}
