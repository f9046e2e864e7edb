//! The settings. `config.example.toml` explains each, and `load` reads them.

mod limits;
mod load;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use wakegate_lifecycle::Domain;

use self::limits::Limits;
pub(crate) use self::load::{Loaded, load};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) domain: Domain,
    pub(crate) data_dir: PathBuf,
    #[serde(deserialize_with = "in_any_case")]
    pub(crate) log_level: LogLevel,
    pub(crate) gateway: Gateway,
    pub(crate) tls: Tls,
    pub(crate) api: Api,
    pub(crate) limits: Limits,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) sources: Sources,
    pub(crate) snapshots: Snapshots,
    pub(crate) backends: Backends,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Gateway {
    pub(crate) https: Address,
    pub(crate) http: Option<Address>,
    pub(crate) workers: Option<Within<1, 1024>>,
    /// Browsers keep a cookie for 400 days at most.
    pub(crate) session_hours: Within<1, 9600>,
    pub(crate) zstd_level: Within<0, 9>,
    pub(crate) gzip_level: Within<0, 9>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Api {
    pub(crate) listen: Address,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Lifecycle {
    pub(crate) wake_timeout_secs: Within<1, 86_400>,
    pub(crate) stop_grace_secs: Within<0, 300>,
    pub(crate) page_out_after_secs: Within<0, 31_536_000>,
    pub(crate) stop_after_secs: Within<0, 31_536_000>,
    pub(crate) min_free_memory_percent: Within<0, 100>,
    pub(crate) ephemeral_max_hours: Within<1, 87_600>,
    pub(crate) max_held_per_sandbox: Within<1, 1_000_000>,
    pub(crate) max_held: Within<1, 1_000_000>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Sources {
    pub(crate) allowed_networks: Vec<Network>,
    pub(crate) max_mb: Within<1, 1_048_576>,
    pub(crate) fetch_timeout_secs: Within<1, 86_400>,
    pub(crate) setup_timeout_secs: Within<1, 86_400>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Snapshots {
    pub(crate) quota_mb: Within<1, 1_073_741_824>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Backends {
    #[serde(deserialize_with = "in_any_case")]
    pub(crate) default: BackendName,
    pub(crate) process: Process,
    pub(crate) docker: Docker,
}

/// Off without its section, and on with an empty one.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Process {
    #[serde(default = "yes")]
    pub(crate) enabled: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Docker {
    pub(crate) host: Option<String>,
    pub(crate) image: String,
    pub(crate) shared_images: Vec<String>,
    pub(crate) network: String,
    pub(crate) pids_limit: Within<0, 4_194_304>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BackendName {
    #[default]
    Docker,
    Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

fn in_any_case<'de, D: Deserializer<'de>, Word: Deserialize<'de>>(text: D) -> Result<Word, D::Error> {
    Word::deserialize(String::deserialize(text)?.trim().to_lowercase().into_deserializer())
}

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Address(pub(crate) SocketAddr);

/// A network, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Network(pub(crate) ipnet::IpNet);

/// A whole number in a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub(crate) struct Within<const MIN: u32, const MAX: u32>(pub(crate) u32);

impl Default for Config {
    fn default() -> Self {
        Self {
            domain: Domain::default(),
            data_dir: "state".into(),
            log_level: LogLevel::Info,
            gateway: Gateway::default(),
            tls: Tls::default(),
            api: Api::default(),
            limits: Limits::default(),
            lifecycle: Lifecycle::default(),
            sources: Sources::default(),
            snapshots: Snapshots::default(),
            backends: Backends::default(),
        }
    }
}

impl Default for Gateway {
    fn default() -> Self {
        Self {
            https: Address::loopback(8443),
            http: None,
            workers: None,
            session_hours: Within(168),
            zstd_level: Within(3),
            gzip_level: Within(4),
        }
    }
}

impl Default for Api {
    fn default() -> Self {
        Self { listen: Address::loopback(7070) }
    }
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            wake_timeout_secs: Within(120),
            stop_grace_secs: Within(10),
            page_out_after_secs: Within(600),
            stop_after_secs: Within(86_400),
            min_free_memory_percent: Within(15),
            ephemeral_max_hours: Within(12),
            max_held_per_sandbox: Within(4096),
            max_held: Within(32_768),
        }
    }
}

impl Default for Sources {
    fn default() -> Self {
        Self {
            allowed_networks: Vec::new(),
            max_mb: Within(4096),
            fetch_timeout_secs: Within(600),
            setup_timeout_secs: Within(1800),
        }
    }
}

impl Default for Snapshots {
    fn default() -> Self {
        Self { quota_mb: Within(10_240) }
    }
}

impl Default for Docker {
    fn default() -> Self {
        Self {
            host: None,
            image: "node:26".to_owned(),
            shared_images: Vec::new(),
            network: "wakegate".to_owned(),
            pids_limit: Within(512),
        }
    }
}

fn yes() -> bool {
    true
}

impl From<LogLevel> for tracing::Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::ERROR,
            LogLevel::Warn => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
        }
    }
}

impl Address {
    pub(crate) fn loopback(port: u16) -> Self {
        Self(([127, 0, 0, 1], port).into())
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let numeric = text.trim().to_ascii_lowercase().replace("localhost", "127.0.0.1");
        let example = "such as \"127.0.0.1:8443\" or \"[::]:443\"";
        numeric.parse().map(Self).map_err(|_| format!("{text:?} is not an IP address and a port, {example}"))
    }
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = text.trim().parse().or_else(|_| text.trim().parse::<std::net::IpAddr>().map(Into::into));
        parsed.map(Self).map_err(|_| format!("{text:?} is not an address or a network, such as \"10.0.0.0/8\""))
    }
}

impl<const MIN: u32, const MAX: u32> Within<MIN, MAX> {
    pub(crate) fn mebibytes(self) -> u64 {
        u64::from(self.0) << 20
    }

    pub(crate) fn count(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn seconds(self) -> Duration {
        Duration::from_secs(self.0.into())
    }

    pub(crate) fn hours(self) -> Duration {
        self.seconds() * 3600
    }
}

impl<const MIN: u32, const MAX: u32> TryFrom<i64> for Within<MIN, MAX> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        let fitting = u32::try_from(number).ok().filter(|number| (MIN..=MAX).contains(number));
        fitting.map(Self).ok_or_else(|| format!("must be from {MIN} to {MAX}"))
    }
}
