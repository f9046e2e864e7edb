//! The certificate that previews are served with: a wildcard from the local CA, or the operator's own.

mod local_ca;
mod pem;

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

pub use local_ca::LocalCa;
pub use pem::from_pem;

/// Where keys are kept between starts.
pub trait Storage {
    /// `None` if nothing was ever saved under this name.
    fn load(&self, name: &str) -> io::Result<Option<String>>;
    /// Saves whole or not at all, and readable by the owner alone.
    fn save(&self, name: &str, contents: &str) -> io::Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum CertError {
    #[error("no PEM certificate was found")]
    NoCertificate,
    #[error("no unencrypted PEM private key was found")]
    NoKey,
    #[error("the private key does not belong to the first certificate")]
    KeyMismatch,
    #[error("the certificate does not cover *.{0}")]
    NotWildcard(String),
    #[error("the certificate has expired, or is not valid yet")]
    OutOfDate,
    #[error("the certificate or key is unusable: {0}")]
    Unusable(#[from] rustls::Error),
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot keep the local CA: {0}")]
    Storage(#[from] io::Error),
}

/// Hands the wildcard to every handshake. It can be replaced without any open connection noticing.
#[derive(Debug)]
pub struct Certificates {
    wildcard: ArcSwap<CertifiedKey>,
}

impl Certificates {
    pub fn new(wildcard: CertifiedKey) -> Self {
        Self { wildcard: ArcSwap::from_pointee(wildcard) }
    }

    pub fn replace(&self, wildcard: CertifiedKey) {
        self.wildcard.store(Arc::new(wildcard));
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.wildcard.load_full())
    }
}
