use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{Agent, AgentError};
use crate::protocol::{
    self, Channel, Exit, JobId, JobSpec, MAX_PIECE_BYTES, Piece, Progress, Reply, Request, WindowSize,
};

/// A job's output, as it comes. While this is not read, a job that has filled its log waits.
pub struct JobOutput(Box<dyn AsyncRead + Send + Sync + Unpin>);

#[derive(Debug)]
pub enum Heard {
    Output(Chunk),
    /// Without an exit, the job runs on.
    End(Option<Exit>),
}

#[derive(Debug)]
pub struct Chunk {
    /// How much the job wrote before it, on both channels.
    pub at: u64,
    pub channel: Channel,
    pub bytes: Vec<u8>,
}

impl Agent {
    /// Starts a job, and says whether one with this id was running already. Dropping the output detaches from it.
    pub async fn run(&self, job: JobId, spec: JobSpec) -> Result<(JobOutput, bool), AgentError> {
        match self.ask(Request::Run { job, spec }).await? {
            (Reply::Started { existed }, stream) => Ok((JobOutput(Box::new(BufReader::new(stream))), existed)),
            _ => Err(AgentError::Confused),
        }
    }

    pub async fn jobs(&self) -> Result<Vec<(JobId, Progress)>, AgentError> {
        match self.ask(Request::Jobs).await? {
            (Reply::Jobs(jobs), _) => Ok(jobs),
            _ => Err(AgentError::Confused),
        }
    }

    /// What is kept from the byte `from` on, and with `follow` all that comes until the job ends.
    pub async fn output(&self, job: JobId, from: u64, follow: bool) -> Result<JobOutput, AgentError> {
        Ok(JobOutput(Box::new(BufReader::new(self.order(Request::Output { job, from, follow }).await?))))
    }

    /// Returns how much the job has been given in all. What lies below that, by `offset`, is not given again. This
    /// waits for as long as the job does not read.
    pub async fn feed(&self, job: JobId, offset: Option<u64>, bytes: &[u8], close: bool) -> Result<u64, AgentError> {
        let mut stream = self.order(Request::Feed { job, offset, length: bytes.len(), close }).await?;
        stream.write_all(bytes).await?;
        match Self::checked(protocol::read_frame(&mut stream, protocol::MAX_REPLY_BYTES).await?)? {
            Reply::Fed(total) => Ok(total),
            _ => Err(AgentError::Confused),
        }
    }

    /// Reaches the job's whole process group, and does nothing to a job that has ended.
    pub async fn signal(&self, job: JobId, signal: i32) -> Result<(), AgentError> {
        self.order(Request::Signal { job, signal }).await.map(drop)
    }

    pub async fn resize(&self, job: JobId, size: WindowSize) -> Result<(), AgentError> {
        self.order(Request::Resize { job, size }).await.map(drop)
    }
}

impl JobOutput {
    /// Plays a copy that is made of chunks' frames. Its end is `AgentError::Gone`.
    pub fn replay(frames: Vec<u8>) -> Self {
        Self(Box::new(io::Cursor::new(frames)))
    }

    /// After a cancelled call, it is of no more use.
    pub async fn next(&mut self) -> Result<Heard, AgentError> {
        match protocol::read_frame(&mut self.0, protocol::MAX_REPLY_BYTES).await? {
            Piece::End(exit) => Ok(Heard::End(exit)),
            Piece::Output { at, channel, length } if (1..=MAX_PIECE_BYTES).contains(&length) && at < 1 << 62 => {
                let mut bytes = vec![0; length];
                self.0.read_exact(&mut bytes).await?;
                Ok(Heard::Output(Chunk { at, channel, bytes }))
            }
            Piece::Output { .. } => Err(AgentError::Confused),
        }
    }
}

impl Chunk {
    /// The part from the job's byte `position` on, if there is any.
    pub fn after(&self, position: u64) -> Option<Self> {
        let bytes = self.bytes.get(usize::try_from(position.saturating_sub(self.at)).ok()?..)?;
        (!bytes.is_empty()).then(|| Self { at: position.max(self.at), channel: self.channel, bytes: bytes.to_vec() })
    }

    pub fn to_frame(&self) -> io::Result<Vec<u8>> {
        let head = Piece::Output { at: self.at, channel: self.channel, length: self.bytes.len() };
        Ok([&protocol::encode_frame(&head)?[..], &self.bytes].concat())
    }

    pub fn end(&self) -> u64 {
        self.at + self.bytes.len() as u64
    }
}
