use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::{Agent, AgentError, printable};
use crate::protocol::{
    self, FileAnswer, FileError, FileReply, FileRequest, MAX_CHUNK_BYTES, MAX_FILE_FRAME_BYTES, Request,
};

/// One file operation under way. Dropping it before `finish` leaves the sandbox's files as they were.
pub struct Transfer(UnixStream);

impl Agent {
    pub async fn files(&self, request: &FileRequest) -> Result<Transfer, AgentError> {
        let mut stream = self.order(Request::Files).await?;
        protocol::write_frame(&mut stream, request).await?;
        Ok(Transfer(stream))
    }
}

impl Transfer {
    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), AgentError> {
        for chunk in bytes.chunks(MAX_CHUNK_BYTES) {
            self.send_chunk(chunk).await?;
        }
        Ok(())
    }

    /// Says that all of the contents have been sent.
    pub async fn finish(mut self) -> Result<(), AgentError> {
        self.send_chunk(&[]).await?;
        self.answer().await.map(drop)
    }

    pub async fn answer(&mut self) -> Result<FileAnswer, AgentError> {
        let reply: FileReply = protocol::read_frame(&mut self.0, MAX_FILE_FRAME_BYTES).await?;
        reply.map_err(|error| AgentError::File(FileError { message: printable(&error.message), ..error }))
    }

    /// The next part of the contents that follow the answer, or `None` at their end.
    pub async fn receive(&mut self) -> Result<Option<Vec<u8>>, AgentError> {
        let length = self.0.read_u32().await? as usize;
        if length > MAX_CHUNK_BYTES {
            return Err(AgentError::Confused);
        }
        let mut chunk = vec![0; length];
        self.0.read_exact(&mut chunk).await?;
        Ok((length > 0).then_some(chunk))
    }

    async fn send_chunk(&mut self, chunk: &[u8]) -> Result<(), AgentError> {
        let length = u32::try_from(chunk.len()).map_err(|_| AgentError::Confused)?.to_be_bytes();
        if self.0.write_all(&[&length, chunk].concat()).await.is_err() {
            // It hangs up once it has refused, and has left the reason.
            self.answer().await?;
            return Err(AgentError::Confused);
        }
        Ok(())
    }
}
