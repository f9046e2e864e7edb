//! File operations. After `Request::Files`, a connection carries one [`FileRequest`] and one [`FileReply`].
//!
//! Contents travel as chunks, each a length and its bytes. An empty chunk ends them, so a broken connection is never
//! taken for the end of a file. Paths are absolute, or start from the work directory.

use serde::{Deserialize, Serialize};

pub const MAX_CHUNK_BYTES: usize = 256 << 10;

/// Holds the longest page of the longest names, with every byte escaped.
pub const MAX_FILE_FRAME_BYTES: u32 = 2 << 20;
pub const MAX_PAGE_ENTRIES: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileRequest {
    /// The contents follow the reply.
    Read(String),
    /// A tar of the path follows the reply. Its entries start with the path's last name.
    Pack(String),
    /// The contents follow the request. Without a mode, a file keeps the one that it has.
    Write {
        path: String,
        mode: Option<u32>,
    },
    /// A tar, gzipped or not, follows the request.
    Unpack(Unpack),
    Stat(String),
    List {
        path: String,
        skip: usize,
        take: usize,
    },
    MakeDirectory {
        path: String,
        parents: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Unpack {
    pub into: String,
    pub max_bytes: u64,
    /// Leaves out a folder that holds all the rest.
    pub strip_top: bool,
    /// Notes what it brings, and removes what the last source brought and this one lacks.
    pub is_source: bool,
}

pub type FileReply = Result<FileAnswer, FileError>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileAnswer {
    Done,
    Stat(Entry),
    /// Directories first, then by name.
    List {
        entries: Vec<Entry>,
        total: usize,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub modified_secs: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    Directory,
    File,
    Symlink,
    Other,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct FileError {
    pub fault: FileFault,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileFault {
    Missing,
    TooLarge,
    Other,
}
