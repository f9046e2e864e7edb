//! Making and opening tar archives, for the agent and for the host.

use std::fs;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// Archives `top` under `name`. Symlinks are kept as they are, and sockets, which a tar cannot hold, are left out.
pub fn pack(top: &Path, name: &Path, to: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(to);
    tar.follow_symlinks(false);
    tar.sparse(false);
    let mut pending = vec![(top.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let kind = fs::symlink_metadata(&path)?.file_type();
        if kind.is_dir() {
            for entry in fs::read_dir(&path)? {
                let entry = entry?;
                pending.push((entry.path(), name.join(entry.file_name())));
            }
        }
        if !kind.is_socket() && !kind.is_fifo() {
            tar.append_path_with_name(&path, &name)?;
        }
    }
    tar.into_inner()?.flush()
}

/// The tar in a stream that may be gzipped. Sources and uploads come both ways, under any name.
pub fn decompressed<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(if stream.fill_buf()?.starts_with(&[0x1f]) { Box::new(MultiGzDecoder::new(stream)) } else { Box::new(stream) })
}
