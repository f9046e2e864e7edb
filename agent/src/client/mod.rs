mod files;
mod jobs;

use std::fs::OpenOptions;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc::{O_NOFOLLOW, O_PATH};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

pub use self::files::Transfer;
pub use self::jobs::{Chunk, Heard, JobOutput};
use crate::protocol::{self, Envelope, FileError, Launch, Reply, Request, Status};

/// An agent answers in well under a millisecond; this only ends the wait for one that is frozen or hostile.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// How much of an agent's own error text is passed on.
const MAX_REASON_CHARS: usize = 500;

/// The way to one sandbox's agent. Every call makes its own connection, and may be cancelled.
#[derive(Clone, Debug)]
pub struct Agent {
    socket: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("the sandbox's agent is not running")]
    Gone,
    #[error("the sandbox's agent did not answer")]
    Silent,
    #[error("{0}")]
    Refused(String),
    #[error("the sandbox has no such command")]
    NoSuchJob,
    #[error("the command's standard input is not open")]
    InputClosed,
    #[error(transparent)]
    File(FileError),
    #[error("the sandbox's agent gave an answer that does not fit the question")]
    Confused,
    #[error("cannot talk to the sandbox's agent: {0}")]
    Io(io::Error),
}

impl Agent {
    /// The agent that was started with `folder` for its socket.
    pub fn in_folder(folder: &Path) -> Self {
        Self { socket: folder.join(protocol::SOCKET_NAME) }
    }

    pub async fn start(&self, launch: Launch) -> Result<(), AgentError> {
        self.order(Request::Start(launch)).await.map(drop)
    }

    pub async fn status(&self) -> Result<Status, AgentError> {
        match self.ask(Request::Status).await? {
            (Reply::Status(status), _) => Ok(status),
            _ => Err(AgentError::Confused),
        }
    }

    /// A stream to an address inside the sandbox, or `None` if nothing accepts there.
    pub async fn connect(&self, address: SocketAddr) -> Result<Option<UnixStream>, AgentError> {
        match self.ask(Request::Connect(address)).await? {
            (Reply::Done, stream) => Ok(Some(stream)),
            (Reply::NotListening, _) => Ok(None),
            _ => Err(AgentError::Confused),
        }
    }

    pub async fn release(&self) -> Result<(), AgentError> {
        self.order(Request::Release).await.map(drop)
    }

    pub async fn freeze(&self) -> Result<(), AgentError> {
        self.order(Request::Freeze).await.map(drop)
    }

    pub async fn thaw(&self) -> Result<(), AgentError> {
        self.order(Request::Thaw).await.map(drop)
    }

    /// Returns once the agent has ended its processes and exited.
    pub async fn stop(&self, grace: Duration) -> Result<(), AgentError> {
        self.until_closed(Request::Stop(grace)).await
    }

    /// Returns once the agent has exited.
    pub async fn exited(&self) -> Result<(), AgentError> {
        self.until_closed(Request::Watch).await
    }

    /// Returns as soon as a newly started agent listens. The caller bounds the wait.
    pub async fn listening(&self) {
        while self.open().await.is_err() {
            sleep(Duration::from_micros(200)).await;
        }
    }

    async fn until_closed(&self, request: Request) -> Result<(), AgentError> {
        match self.order(request).await {
            // Nothing more is sent, so any outcome of this read is the end of the connection.
            Ok(mut stream) => drop(stream.read_u8().await),
            Err(AgentError::Gone) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn order(&self, request: Request) -> Result<UnixStream, AgentError> {
        match self.ask(request).await? {
            (Reply::Done, stream) => Ok(stream),
            _ => Err(AgentError::Confused),
        }
    }

    async fn ask(&self, request: Request) -> Result<(Reply, UnixStream), AgentError> {
        let exchange = async {
            let mut stream = self.open().await?;
            protocol::write_frame(&mut stream, &Envelope { version: protocol::VERSION, request }).await?;
            io::Result::Ok((protocol::read_frame(&mut stream, protocol::MAX_REPLY_BYTES).await?, stream))
        };
        let (reply, stream) = timeout(REPLY_TIMEOUT, exchange).await.map_err(|_| AgentError::Silent)??;
        Ok((Self::checked(reply)?, stream))
    }

    fn checked(reply: Reply) -> Result<Reply, AgentError> {
        match reply {
            Reply::Failed(reason) => Err(AgentError::Refused(printable(&reason))),
            Reply::NoSuchJob => Err(AgentError::NoSuchJob),
            Reply::InputClosed => Err(AgentError::InputClosed),
            reply => Ok(reply),
        }
    }

    /// The sandbox can write to the socket's folder, and a symlink there could lead to any socket of the host. So the
    /// entry is pinned without following it, and dialled through its descriptor, which also suits paths of any length.
    async fn open(&self) -> io::Result<UnixStream> {
        let entry = OpenOptions::new().read(true).custom_flags(O_PATH | O_NOFOLLOW).open(&self.socket)?;
        if !entry.metadata()?.file_type().is_socket() {
            return Err(io::ErrorKind::NotFound.into());
        }
        UnixStream::connect(format!("/proc/self/fd/{}", entry.as_raw_fd())).await
    }
}

fn printable(reason: &str) -> String {
    reason.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS).collect()
}

impl From<io::Error> for AgentError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
        match error.kind() {
            NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Self::Gone,
            _ => Self::Io(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[tokio::test]
    async fn a_symlink_in_place_of_the_socket_is_not_followed() {
        let folder = tempfile::tempdir().unwrap();
        let elsewhere = folder.path().join("host.sock");
        let host_service = std::os::unix::net::UnixListener::bind(&elsewhere).unwrap();
        host_service.set_nonblocking(true).unwrap();
        std::os::unix::fs::symlink(&elsewhere, folder.path().join(protocol::SOCKET_NAME)).unwrap();

        assert_matches!(Agent::in_folder(folder.path()).status().await, Err(AgentError::Gone));
        assert_eq!(host_service.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
