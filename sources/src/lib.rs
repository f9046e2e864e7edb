//! Fetches a git repository or a tarball, and makes a tar of it for a sandbox's work directory.
//!
//! This happens on the host, not in the sandbox. So a credential never comes near code that could read it, an image
//! needs neither git nor certificates, and every address is checked where the connection is made.

mod address;
mod git;
mod http;

use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use tokio::io::AsyncWriteExt;
use wakegate_auth::Login;

pub use crate::address::SourceUrl;
pub use crate::git::check_git;

#[derive(Debug)]
pub struct Source {
    pub origin: Origin,
    /// A folder inside the work directory. Empty for that itself.
    pub destination: String,
}

#[derive(Debug)]
pub enum Origin {
    Git(Git),
    Tarball(SourceUrl),
    Upload(Archive),
}

#[derive(Debug)]
pub struct Git {
    pub url: SourceUrl,
    /// A branch, a tag, any other ref, or a commit.
    pub revision: Option<String>,
    pub depth: Option<u32>,
    pub login: Option<Login>,
    pub strip_metadata: bool,
}

/// A tar, gzipped or not, in a file that has no name.
#[derive(Debug)]
pub struct Archive {
    pub file: File,
    /// Whether a folder that holds all the rest is unwanted, as in a forge's download.
    pub strip_top: bool,
}

#[derive(Clone, Debug)]
pub struct Fetcher {
    /// The private networks that may be fetched from.
    pub allowed_networks: Vec<IpNet>,
    pub scratch: PathBuf,
    pub max_bytes: u64,
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    /// The text holds no credential and no query.
    #[error("{0}")]
    Refused(String),
    #[error("it is larger than {} MiB", .0 >> 20)]
    TooLarge(u64),
    #[error("the server cannot keep it: {0}")]
    Io(#[from] io::Error),
}

/// An archive that is still arriving.
pub struct Receiving {
    file: tokio::fs::File,
    bytes: u64,
    max_bytes: u64,
}

impl Origin {
    pub fn url(&self) -> Option<&SourceUrl> {
        match self {
            Self::Git(Git { url, .. }) | Self::Tarball(url) => Some(url),
            Self::Upload(_) => None,
        }
    }
}

impl Fetcher {
    /// Refuses early what `fetch` would refuse by its address.
    pub async fn check(&self, origin: &Origin) -> Result<(), SourceError> {
        match origin.url() {
            Some(url) => url.addresses(&self.allowed_networks).await.map(drop),
            None => Ok(()),
        }
    }

    /// Cancelling it leaves nothing.
    pub async fn fetch(&self, origin: Origin) -> Result<Archive, SourceError> {
        let fetch = async {
            match origin {
                Origin::Git(git) => git::fetch(self, git).await,
                Origin::Tarball(url) => self.download(url).await,
                Origin::Upload(archive) => Ok(archive),
            }
        };
        let too_slow = |_| SourceError::Refused(format!("fetching it took more than {} s", self.timeout.as_secs()));
        tokio::time::timeout(self.timeout, fetch).await.map_err(too_slow)?
    }

    pub fn receive(&self) -> io::Result<Receiving> {
        Ok(Receiving { file: tempfile::tempfile_in(&self.scratch)?.into(), bytes: 0, max_bytes: self.max_bytes })
    }

    async fn download(&self, url: SourceUrl) -> Result<Archive, SourceError> {
        let mut found = http::get(url, None, &self.allowed_networks).await?;
        let mut receiving = self.receive()?;
        while let Some(bytes) = found.response.chunk().await.map_err(|error| http::failed(&found.url, error))? {
            receiving.write(&bytes).await?;
        }
        Ok(Archive { strip_top: true, ..receiving.finish().await? })
    }
}

impl Receiving {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), SourceError> {
        self.bytes += bytes.len() as u64;
        if self.bytes > self.max_bytes {
            return Err(SourceError::TooLarge(self.max_bytes));
        }
        Ok(self.file.write_all(bytes).await?)
    }

    pub async fn finish(mut self) -> io::Result<Archive> {
        self.file.flush().await?;
        let mut file = self.file.into_std().await;
        file.rewind().map(|()| Archive { file, strip_top: false })
    }
}
