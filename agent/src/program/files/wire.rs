//! The chunks of the file protocol, as blocking streams.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use wakegate_agent::protocol::{FileRequest, MAX_CHUNK_BYTES};

pub(super) fn read_request(connection: &UnixStream) -> io::Result<FileRequest> {
    let mut json = Vec::new();
    connection.take(read_length(connection)?.into()).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

fn read_length(mut connection: &UnixStream) -> io::Result<u32> {
    let mut length = [0; 4];
    connection.read_exact(&mut length)?;
    Ok(u32::from_be_bytes(length))
}

pub(super) struct Incoming<'a> {
    /// None after the last chunk.
    chunk: Option<io::Take<&'a UnixStream>>,
}

impl<'a> Incoming<'a> {
    pub(super) fn new(connection: &'a UnixStream) -> Self {
        Self { chunk: Some(connection.take(0)) }
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(chunk) = self.chunk.as_ref().filter(|chunk| chunk.limit() == 0) {
            let connection = *chunk.get_ref();
            let length = read_length(connection)?;
            self.chunk = (length > 0).then(|| connection.take(length.into()));
        }
        match self.chunk.as_mut().map(|chunk| chunk.read(buffer)) {
            Some(Ok(0)) if !buffer.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => outcome.unwrap_or(Ok(0)),
        }
    }
}

#[derive(Debug)]
pub(super) struct Outgoing<'a>(pub(super) &'a UnixStream);

impl Outgoing<'_> {
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.0.write_all(&[0; 4])
    }
}

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        if !chunk.is_empty() {
            self.0.write_all(&u32::try_from(chunk.len()).map_err(io::Error::other)?.to_be_bytes())?;
            self.0.write_all(chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
