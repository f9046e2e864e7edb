use std::fmt;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

/// A TCP port inside a sandbox.
pub type Port = NonZeroU16;

/// `sbx_` and 32 random hex digits. For an open preview it is the only gate, so it must not be guessable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SandboxId([u8; 16]);

/// `snap_` and 16 random hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SnapshotId([u8; 8]);

impl SnapshotId {
    pub(crate) fn generate() -> Self {
        Self(wakegate_auth::random_bytes())
    }

    pub fn parse(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text.strip_prefix("snap_")?).ok().map(Self)
    }
}

impl fmt::Display for SnapshotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "snap_{}", hex::encode(self.0))
    }
}

macro_rules! stored_as_text {
    ($($id:ty),*) => {$(
        impl From<$id> for String {
            fn from(id: $id) -> Self {
                id.to_string()
            }
        }

        impl TryFrom<String> for $id {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                Self::parse(&text).ok_or("not an id")
            }
        }
    )*};
}
stored_as_text!(SandboxId, SnapshotId);

impl SandboxId {
    pub fn generate() -> Self {
        Self(wakegate_auth::random_bytes())
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::from_hex(text.strip_prefix("sbx_")?.as_bytes())
    }

    pub(crate) fn from_hex(digits: &[u8]) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(digits, &mut bytes).ok()?;
        Some(Self(bytes))
    }

    pub fn hex(self) -> String {
        hex::encode(self.0)
    }

    pub fn bytes(self) -> [u8; 16] {
        self.0
    }

    /// The text, with every id in it made `short`.
    pub fn shorten_all(text: &str) -> String {
        let ids = text.match_indices("sbx_").filter_map(|(at, _)| Self::parse(text.get(at..at + "sbx_".len() + 32)?));
        ids.fold(text.to_owned(), |text, id| text.replace(&id.to_string(), &id.short()))
    }

    /// Enough to find the sandbox by, and too little to open its preview with. Logs show only this.
    pub fn short(self) -> String {
        format!("sbx_{}", hex::encode(&self.0[..4]))
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sbx_{}", self.hex())
    }
}

impl fmt::Debug for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short())
    }
}
