use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use wakegate_auth::{PasswordHash, Sealed};

use crate::backend::Provision;
use crate::{Class, Limits, Port, SandboxId, State};

/// All that is stored of a sandbox. A change replaces it whole, so a reader never sees half of one.
#[derive(Clone, Debug)]
pub struct Record {
    pub id: SandboxId,
    pub name: String,
    pub class: Class,
    pub backend: String,
    pub image: Option<String>,
    pub limits: Limits,
    pub idle_timeout: Duration,
    /// Only these have links.
    pub ports: Vec<Port>,
    pub access: Access,
    pub state: State,
    pub wakes: u32,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub provision: Arc<Provision>,
    pub(crate) env: Sealed,
}

/// Who may open the previews.
#[derive(Clone, Debug)]
pub enum Access {
    Public,
    Password(Arc<PasswordHash>),
    /// No password gets in. Clearing the password leads here, so that it never publishes a preview.
    Links,
}

/// Unix milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Access {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Password(_) => "password",
            Self::Links => "links",
        }
    }

    pub fn password(&self) -> Option<&Arc<PasswordHash>> {
        match self {
            Self::Password(hash) => Some(hash),
            Self::Public | Self::Links => None,
        }
    }
}

impl Timestamp {
    pub fn now() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self(i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX))
    }

    /// Zero for a time in the future.
    pub fn elapsed(self) -> Duration {
        Duration::from_millis(u64::try_from(Self::now().0 - self.0).unwrap_or(0))
    }
}
