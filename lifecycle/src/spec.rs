//! What a caller asks for, already checked at the door.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use wakegate_auth::{Keys, KeysError, Password, Sealed};
use wakegate_sources::Source;

use crate::{Access, Labels, Owner, Pinned, Port, PreviewRules, SandboxId};

pub struct Spec {
    pub owner: Owner,
    pub name: Option<String>,
    /// Whether another sandbox that asks for this name is refused.
    pub has_unique_name: bool,
    pub namespace: Option<String>,
    /// None means the snapshot's, or the server's default.
    pub backend: Option<String>,
    pub class: Class,
    pub idle_timeout: Duration,
    /// None means the ports that the image exposes.
    pub ports: Option<Vec<Port>>,
    pub env: Option<Env>,
    pub password: Option<Password>,
    /// None means `Password` if there is one, and else an open preview.
    pub access: Option<Access>,
    pub rules: PreviewRules,
    pub labels: Labels,
    pub blueprint: Blueprint,
    pub snapshot: Option<Pinned>,
    pub source: Option<Source>,
    /// Runs once, after the source is in place and before the command.
    pub setup: Option<Vec<String>>,
    pub checkpoint: bool,
    /// Whether the creation fails unless the command starts well, as an update would.
    pub verifies: bool,
    pub waits: bool,
    pub retry: Option<Retry>,
}

/// An `Idempotency-Key`, and the request that it came with.
pub struct Retry {
    pub key: String,
    pub request: Vec<u8>,
}

/// The part of a spec that a backend builds from.
#[derive(Clone, Debug, Default)]
pub struct Blueprint {
    pub image: Option<String>,
    pub command: Option<Vec<String>>,
    pub limits: Limits,
    /// Whether whoever named the image may use any that the host has.
    pub is_operators: bool,
    /// Another path for the work directory, for programs that expect one.
    pub work_dir_alias: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: Option<f64>,
    pub memory_mb: Option<u32>,
    pub pids: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Parked when idle, and destroyed by `stop` or by age.
    Ephemeral,
    /// Sleeps when idle and wakes on traffic. Only `destroy` removes its files.
    Workspace,
}

/// A sandbox's environment. It holds secrets, so it is stored sealed and has no way into a log.
#[derive(Default, PartialEq, Eq)]
pub struct Env(BTreeMap<String, String>);

impl Spec {
    /// One with no settings.
    pub fn new(owner: Owner, class: Class) -> Self {
        Self {
            owner,
            name: None,
            has_unique_name: false,
            namespace: None,
            backend: None,
            class,
            idle_timeout: class.default_idle_timeout(),
            ports: None,
            env: None,
            password: None,
            access: None,
            rules: PreviewRules::default(),
            labels: Labels::new(),
            blueprint: Blueprint::default(),
            snapshot: None,
            source: None,
            setup: None,
            checkpoint: false,
            verifies: false,
            waits: true,
            retry: None,
        }
    }
}

impl Limits {
    /// Each of its own, and else the other's.
    pub fn or(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.or(other.cpus),
            memory_mb: self.memory_mb.or(other.memory_mb),
            pids: self.pids.or(other.pids),
        }
    }
}

impl Class {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Ephemeral, Self::Workspace].into_iter().find(|class| class.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ephemeral => "ephemeral",
            Self::Workspace => "workspace",
        }
    }

    pub fn default_idle_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Ephemeral => 3600,
            Self::Workspace => 300,
        })
    }
}

impl Env {
    pub fn new(variables: BTreeMap<String, String>) -> Self {
        Self(variables)
    }

    pub(crate) fn seal(&self, keys: &Keys, owner: SandboxId) -> Sealed {
        keys.seal(&owner.bytes(), &serde_json::to_vec(&self.0).expect("a map of strings is JSON"))
    }

    pub(crate) fn open(keys: &Keys, owner: SandboxId, sealed: &Sealed) -> Result<Self, KeysError> {
        let plain = keys.open(&owner.bytes(), sealed)?;
        serde_json::from_slice(plain.expose_secret()).map(Self).map_err(|_| KeysError::CannotOpen)
    }

    /// Adds Wakegate's own variables, and fills in `$NAME` and `${NAME}` where they name one. Any other `$` stays.
    pub(crate) fn with(self, own: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let mut all: BTreeMap<_, _> = self.0.into_iter().map(|(name, value)| (name, expand(&value, &own))).collect();
        all.extend(own);
        all
    }
}

fn expand(value: &str, known: &BTreeMap<String, String>) -> String {
    let mut pieces = value.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or_else(|| {
            piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()))
        });
        expanded.extend(known.get(name).map_or(["$", piece], |found| [found, rest]));
    }
    expanded
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Env([REDACTED])")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_variables_are_filled_in() {
        let known = BTreeMap::from([("WAKEGATE_URL_80".to_owned(), "https://a".to_owned())]);
        assert_eq!(expand("$WAKEGATE_URL_80/x,${WAKEGATE_URL_80}0", &known), "https://a/x,https://a0");
        for kept in ["pa$$word$", "$HOME ${HOME} ${", "$WAKEGATE_URL_8080", "$é"] {
            assert_eq!(expand(kept, &known), kept);
        }
    }
}
