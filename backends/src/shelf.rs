//! A snapshot's folder on the host: one tar for each directory that was saved.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA256};
use wakegate_lifecycle::backend::{BackendError, Provision, Result, Saved};

/// Counts and hashes all that is put on it.
pub(crate) struct Shelf {
    folder: PathBuf,
    bytes: u64,
    max_bytes: u64,
    digest: Context,
}

struct Tally<'a>(&'a mut Shelf, &'a File);

impl Shelf {
    pub(crate) fn create(folder: PathBuf, max_bytes: u64) -> io::Result<Self> {
        fs::create_dir(&folder)?;
        Ok(Self { folder, bytes: 0, max_bytes, digest: Context::new(&SHA256) })
    }

    /// The name of a directory's tar.
    pub(crate) fn file_name(directory: &str) -> String {
        format!("{}.tar", hex::encode(aws_lc_rs::digest::digest(&SHA256, directory.as_bytes())))
    }

    /// Blocks.
    pub(crate) fn put(&mut self, directory: &str, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let file = File::create_new(self.folder.join(Self::file_name(directory)))?;
        let mut writer = BufWriter::with_capacity(256 << 10, Tally(self, &file));
        let written = write(&mut writer).and_then(|()| Ok(writer.flush()?));
        drop(writer);
        self.count(0)?;
        written.and_then(|()| Ok(file.sync_all()?))
    }

    /// For a part that is kept elsewhere.
    pub(crate) fn count(&mut self, bytes: u64) -> Result<()> {
        self.bytes += bytes;
        if self.bytes > self.max_bytes { Err(BackendError::TooLarge(self.max_bytes)) } else { Ok(()) }
    }

    /// Blocks.
    pub(crate) fn finish(mut self, provision: Provision) -> Result<Saved> {
        for folder in self.folder.ancestors().take(2) {
            File::open(folder)?.sync_all()?;
        }
        self.digest.update(provision.details.get().as_bytes());
        Ok(Saved { provision, bytes: self.bytes, digest: format!("sha256:{}", hex::encode(self.digest.finish())) })
    }
}

impl Write for Tally<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.count(bytes.len() as u64).map_err(io::Error::other)?;
        self.0.digest.update(bytes);
        self.1.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn damaged() -> BackendError {
    BackendError::Refused { field: "snapshot", reason: "a part of it was removed from this host".to_owned() }
}
