//! Jobs: the commands that are run in a sandbox on request. The supervised command is read as one too.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most output in one [`Piece`].
pub const MAX_PIECE_BYTES: usize = 64 << 10;

/// The most standard input in one request.
pub const MAX_INPUT_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobId(String);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JobSpec {
    /// Empty means the image's shell.
    pub argv: Vec<String>,
    /// From the work directory.
    pub directory: Option<String>,
    pub env: BTreeMap<String, String>,
    /// Runs as the agent's own user, instead of the image's.
    pub privileged: bool,
    /// It is killed after this long.
    pub timeout: Option<Duration>,
    pub input: Input,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    #[default]
    Closed,
    Pipe,
    Terminal(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// All that it has written, kept or not.
    pub output_bytes: u64,
    pub exit: Option<Exit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// 128 plus the signal, for a process that was killed.
    pub code: i32,
    pub timed_out: bool,
    pub after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdout,
    Stderr,
}

/// A frame of a job's output.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    /// Followed by its bytes. `at` counts both channels, and jumps where output is no longer kept.
    Output {
        at: u64,
        channel: Channel,
        length: usize,
    },
    End(Option<Exit>),
}

impl JobId {
    /// The supervised command.
    pub fn main() -> Self {
        Self("main".to_owned())
    }

    /// The command that runs once after seeding.
    pub fn setup() -> Self {
        Self("setup".to_owned())
    }

    pub fn numbered(number: u64) -> Self {
        Self(format!("job_{number:016x}"))
    }

    pub fn of_tab(name: &str) -> Self {
        Self(format!("tab_{name}"))
    }

    /// Terminals are not reached by id.
    pub fn parse(text: &str) -> Option<Self> {
        let numbered = text.strip_prefix("job_").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        [Self::main(), Self::setup()].into_iter().chain(numbered.map(Self::numbered)).find(|id| id.0 == text)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
