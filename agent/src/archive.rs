//! Making and opening tar archives, for the agent and for the host.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// Archives `top` under `name`, while it may be in use. Symlinks are kept as they are. What is neither those, a file nor
/// a folder is left out, and so is what vanishes meanwhile.
pub fn pack(top: &Path, name: &Path, to: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(to);
    fs::symlink_metadata(top)?;
    let mut pending = vec![(top.to_owned(), name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let appended = fs::symlink_metadata(&path).and_then(|found| {
            if found.is_dir() {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    pending.push((entry.path(), name.join(entry.file_name())));
                }
            }
            append(&mut tar, found.file_type(), &path, &name)
        });
        if let Err(error) = appended
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())));
        }
    }
    tar.into_inner()?.flush()
}

/// Adds one file, symlink or folder, without what the folder holds. Other kinds are left out.
pub fn append(tar: &mut tar::Builder<impl Write>, kind: fs::FileType, path: &Path, name: &Path) -> io::Result<()> {
    tar.follow_symlinks(false);
    match kind {
        kind if kind.is_file() => append_file(tar, path, name),
        kind if kind.is_dir() || kind.is_symlink() => tar.append_path_with_name(path, name),
        _ => Ok(()),
    }
}

/// Exactly as many bytes as the header says, however the file changes. For one in `/proc` that is none.
fn append_file(tar: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let (found, mut header) = (file.metadata()?, tar::Header::new_gnu());
    header.set_metadata(&found);
    tar.append_data(&mut header, name, BufReader::with_capacity(64 << 10, file.chain(io::repeat(0)).take(found.len())))
}

/// The tar in a stream that may be gzipped. Sources and uploads come both ways, under any name.
pub fn decompressed<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(if stream.fill_buf()?.starts_with(&[0x1f]) { Box::new(MultiGzDecoder::new(stream)) } else { Box::new(stream) })
}
