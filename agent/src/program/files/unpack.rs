//! Unpacks a tar: files, folders and links, owned by the image's user.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tar::EntryType;
use wakegate_agent::archive::decompressed;
use wakegate_agent::protocol::{SOURCE_LIST, Unpack};

use super::staging::Staging;
use super::{Reach, about};

pub(super) fn unpack(reach: &Reach, how: &Unpack, contents: impl BufRead) -> io::Result<()> {
    let into = reach.work_dir.join(&how.into);
    let mut staging = Staging::new(reach);
    // Headers count too, which bounds the number of entries and the length of their names.
    let mut stream = decompressed(contents)?.take(how.max_bytes);
    let staged = stage_all(&mut staging, &into, BufReader::with_capacity(64 << 10, &mut stream));
    if stream.limit() == 0 {
        let reason = format!("the archive unpacks to more than {} MiB", how.max_bytes >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
    }
    staged?;
    if how.strip_top {
        staging.strip_top_folder(&into)?;
    }
    if how.is_source {
        replace_source(reach, &mut staging, &into)?;
    }
    staging.commit()
}

fn stage_all(staging: &mut Staging<'_>, into: &Path, stream: impl Read) -> io::Result<()> {
    let damaged = |error| io::Error::other(format!("this is not a whole tar or gzipped tar: {error}"));
    let place = |name: &Path| Ok::<_, io::Error>(into.join(relative(name)?));
    let mut archive = tar::Archive::new(stream);
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let (name, link) = (entry.path()?.into_owned(), entry.link_name()?.unwrap_or_default().into_owned());
        let (mode, modified) = (entry.header().mode().ok(), entry.header().mtime().unwrap_or(0));
        let staged = place(&name).and_then(|target| match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let file = staging.add_file(target, mode, &mut entry)?;
                // The SDKs send zero for "now".
                let time = UNIX_EPOCH.checked_add(Duration::from_secs(modified)).filter(|_| modified > 0);
                time.map_or(Ok(()), |time| file.set_modified(time))
            }
            EntryType::Directory => staging.add_folder(target, mode.unwrap_or(0o755)),
            EntryType::Symlink => staging.add_symlink(target, &link),
            EntryType::Link => staging.add_hard_link(target, &place(&link)?),
            EntryType::XGlobalHeader => Ok(()),
            _ => Err(io::Error::other("is not a file, a folder or a link")),
        });
        staged.map_err(|error| about(&name, &error))?;
    }
    // A tar ends with two empty blocks, of which one has been read. Reading on also checks the gzip's checksum.
    match io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(damaged)? {
        0 => Err(damaged(io::ErrorKind::UnexpectedEof.into())),
        _ => Ok(()),
    }
}

fn relative(name: &Path) -> io::Result<PathBuf> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("a path must not hold .."));
    }
    Ok(name.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// What the app or its setup has made stays, such as a database or `node_modules`.
fn replace_source(reach: &Reach, staging: &mut Staging<'_>, into: &Path) -> io::Result<()> {
    let list = into.join(SOURCE_LIST);
    // Half of a repository is none, and it may hold commits that were made here.
    let spared = (!staging.brings_file(&into.join(".git/HEAD"))).then(|| into.join(".git"));
    for name in fs::read(&list).unwrap_or_default().split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let old = into.join(relative(Path::new(OsStr::from_bytes(name)))?);
        let is_ours = || old.parent().is_some_and(|folder| reach.check(folder).is_ok());
        let is_spared = spared.as_ref().is_some_and(|folder| old.starts_with(folder));
        if !is_spared && !staging.brings_file(&old) && is_ours() && fs::remove_file(&old).is_ok() {
            let _ = old.ancestors().skip(1).take_while(|folder| *folder != into).try_for_each(fs::remove_dir);
        }
    }
    let names = staging.targets().filter_map(|target| target.strip_prefix(into).ok());
    let names = Vec::from_iter(names.map(|name| name.as_os_str().as_bytes())).join(&0);
    staging.add_file(list, None, &mut names.as_slice()).map(drop)
}
