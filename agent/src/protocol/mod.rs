//! What the gateway and the agent say to each other.
//!
//! A connection carries one [`Request`] and one [`Reply`], each a length and then JSON. Some requests turn the
//! connection into a byte stream afterwards. A running sandbox keeps its agent through an upgrade of the gateway, so
//! requests may be added, and fields with a default. Anything else needs a new [`VERSION`].

mod files;
mod jobs;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use self::files::*;
pub use self::jobs::*;

pub const VERSION: u32 = 1;

/// The socket's name, in the folder that the agent is started with.
pub const SOCKET_NAME: &str = "agent.sock";

/// The variable that names the sandbox to its command, and so marks the command's processes.
pub const ID_VARIABLE: &str = "WAKEGATE_SANDBOX_ID";

/// Marks the processes of jobs, which a boot does not bring back.
pub const JOB_VARIABLE: &str = "WAKEGATE_JOB";

/// The file beside a seeded source that names what the source brought.
pub const SOURCE_LIST: &str = ".wakegate-source";

/// Holds a [`Launch`] as large as the API's largest body.
pub const MAX_REQUEST_BYTES: u32 = 4 << 20;

/// A sandbox can replace its agent, so this is all the memory that one reply may claim.
pub const MAX_REPLY_BYTES: u32 = 128 << 10;

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    pub request: Request,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Starts the command. Only the first one of a boot counts, so it is safe to repeat.
    Start(Launch),
    Status,
    /// Relays the connection to an address, as seen from inside the sandbox.
    Connect(SocketAddr),
    /// Starts the command that a [`Launch`] has held back.
    Release,
    /// Starts a job, unless it is running. Its output follows the reply, as [`Piece`]s.
    Run {
        job: JobId,
        spec: JobSpec,
    },
    Jobs,
    Output {
        job: JobId,
        from: u64,
        follow: bool,
    },
    /// The bytes follow a first reply, and a second one says how it went.
    Feed {
        job: JobId,
        offset: Option<u64>,
        length: usize,
        close: bool,
    },
    Signal {
        job: JobId,
        signal: i32,
    },
    Resize {
        job: JobId,
        size: WindowSize,
    },
    /// Turns the connection over to a [`FileRequest`].
    Files,
    /// Stops the agent's descendants by signal, for backends that have no cgroup to freeze.
    Freeze,
    Thaw,
    /// Ends every process, with this long between the stop signal and SIGKILL, and then the agent.
    Stop(Duration),
    /// Keeps the connection open for as long as the agent lives.
    Watch,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Status(Status),
    /// Nothing accepts connections at the address of a `Connect`.
    NotListening,
    Started {
        existed: bool,
    },
    Jobs(Vec<(JobId, Progress)>),
    Fed(u64),
    NoSuchJob,
    InputClosed,
    Failed(String),
}

/// What a boot runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub program: Program,
    /// Added to the agent's own environment.
    pub env: BTreeMap<String, String>,
    /// Whether a command that fails is started again.
    pub restart_on_failure: bool,
    /// The grace of a stop that comes as SIGTERM.
    pub stop_grace: Duration,
    /// Where jobs run, and where relative paths start.
    #[serde(default)]
    pub work_dir: String,
    /// Whether file operations must stay inside `work_dir`.
    #[serde(default)]
    pub confined: bool,
    /// Whether the command waits for a `Release`, so that its files can be put in place first.
    #[serde(default)]
    pub held: bool,
}

/// A command with the settings that an image gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// Empty for a sandbox that runs nothing.
    pub argv: Vec<String>,
    pub directory: String,
    /// `user`, `uid`, `user:group` or `uid:gid`. None keeps the agent's own.
    pub user: Option<String>,
    /// A folder that is handed to `user` if another owns it.
    pub claim: Option<String>,
    /// Another path for the work directory, made as a symlink where the image has nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// A name or number. None means SIGTERM.
    pub stop_signal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub command: CommandState,
    /// Whether a `Freeze` is in force.
    pub frozen: bool,
    /// How many processes the sandbox has besides the agent.
    pub processes: usize,
    /// The CPU time that they have used.
    pub cpu_time: Duration,
    /// How many processes were started by a job or from outside, as by `docker exec`. A boot would not bring those back.
    #[serde(default)]
    pub guests: usize,
    /// The part of `cpu_time` that the living processes of jobs have used.
    #[serde(default)]
    pub job_cpu_time: Duration,
    pub listeners: Vec<Listener>,
    pub log_tail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandState {
    /// No `Start` has come yet, or it had no command.
    Absent,
    Running,
    /// It failed `failures` times in a row, and will be started again.
    Restarting {
        exit_code: i32,
        failures: u32,
    },
    Exited {
        exit_code: i32,
    },
}

/// A listening TCP socket that one of the sandbox's processes holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub address: SocketAddr,
    pub pid: i32,
    pub fd: i32,
    pub inode: u64,
}

impl Status {
    /// What is still true once the sandbox has been stopped.
    pub fn stopped(self) -> Self {
        let command = match self.command {
            CommandState::Restarting { exit_code, .. } | CommandState::Exited { exit_code } => {
                CommandState::Exited { exit_code }
            }
            CommandState::Absent | CommandState::Running => CommandState::Absent,
        };
        Self { command, processes: 0, guests: 0, listeners: Vec::new(), ..self }
    }

    /// The listening ports, sorted, each once.
    pub fn open_ports(&self) -> Vec<u16> {
        let mut ports: Vec<u16> = self.listeners.iter().map(|listener| listener.address.port()).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }
}

impl fmt::Display for CommandState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "absent",
            Self::Running => "running",
            Self::Restarting { .. } => "restarting",
            Self::Exited { .. } => "exited",
        })
    }
}

pub fn encode_frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes(), json.as_slice()].concat())
}

pub async fn write_frame(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode_frame(message)?).await
}

/// Reads one frame and not a byte more, since a byte stream may follow it.
pub async fn read_frame<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<T> {
    let length = stream.read_u32().await?;
    if length > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message of {length} bytes is too long")));
    }
    let mut json = vec![0; length as usize];
    stream.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_frame_leaves_the_bytes_after_it_unread() {
        let mut wire = Vec::new();
        write_frame(&mut wire, &Reply::Done).await.unwrap();
        wire.extend(b"HTTP/1.1");
        let mut rest = wire.as_slice();
        assert!(matches!(read_frame(&mut rest, 100).await.unwrap(), Reply::Done));
        assert_eq!(rest, b"HTTP/1.1");
    }

    #[tokio::test]
    async fn an_oversized_frame_is_refused_by_its_length_alone() {
        let mut wire = &u32::MAX.to_be_bytes()[..];
        let error = read_frame::<Reply>(&mut wire, MAX_REPLY_BYTES).await.err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
