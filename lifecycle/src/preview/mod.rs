//! What an owner decides about a sandbox's previews. The gateway enforces it.

mod gate;
mod path;

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::gate::{Access, Gate, ShareLink};
pub use self::path::PathPattern;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PreviewRules {
    /// Empty means every network.
    pub allowed_networks: Vec<IpNet>,
    /// These need no credentials.
    pub public_paths: Vec<PathPattern>,
    /// The origins, in lower case, that may show the previews in a frame.
    pub embed_origins: Vec<String>,
    /// Requests for these paths, or with one of these lower-case words in their user agent, wake nothing.
    pub no_wake_paths: Vec<PathPattern>,
    pub no_wake_agents: Vec<String>,
    pub host_header: HostHeader,
}

/// The name that the app is addressed by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostHeader {
    /// The public one, unless the app turns out to want localhost.
    #[default]
    Auto,
    Public,
    Localhost,
}

impl PreviewRules {
    pub fn allows(&self, address: IpAddr) -> bool {
        self.allowed_networks.is_empty() || self.allowed_networks.iter().any(|network| network.contains(&address))
    }

    pub fn is_public(&self, path: &str) -> bool {
        self.public_paths.iter().any(|pattern| pattern.matches(path))
    }
}
