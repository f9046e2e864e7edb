//! File operations. Each runs in a child of its own, with the connection as its standard input.
//!
//! So it has exactly the rights of the image's user, and neither a slow disk nor a bad archive can harm the init.

mod staging;
mod unpack;
mod wire;

use std::fs::{self, Metadata, OpenOptions};
use std::io::{self, BufReader, BufWriter, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use wakegate_agent::protocol::{
    Entry, FileAnswer, FileError, FileFault, FileKind, FileReply, FileRequest, JOB_VARIABLE, Launch, MAX_CHUNK_BYTES,
    encode_frame,
};

use self::staging::Staging;
use self::wire::{Incoming, Outgoing};
use crate::user::{Session, User, become_user};

pub(crate) const FLAG: &str = "--files";
pub(crate) const CONFINED_FLAG: &str = "--confined";

/// The files that a request may reach.
struct Reach {
    work_dir: PathBuf,
    confined: bool,
}

/// Starts the child that serves this connection.
pub(crate) fn hand_over(connection: UnixStream, launch: &Launch) -> io::Result<()> {
    connection.set_nonblocking(false)?;
    let mut command = Command::new("/proc/self/exe");
    command.args([FLAG, &launch.work_dir]).args(launch.confined.then_some(CONFINED_FLAG)).env(JOB_VARIABLE, "1");
    command.stdin(Stdio::from(std::os::fd::OwnedFd::from(connection.try_clone()?)));
    let started = User::of(&launch.program).and_then(|user| {
        become_user(&mut command, user, Session::Own);
        command.spawn()
    });
    match started {
        Ok(_) => Ok(()),
        Err(error) => reply(&connection, Err(io::Error::other(format!("cannot start a process: {error}")))),
    }
}

/// The child's whole life.
pub(crate) fn serve(work_dir: &Path, confined: bool) -> io::Result<()> {
    let connection = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    hang_up_when_stopped(connection.try_clone()?)?;
    let reach = Reach { work_dir: work_dir.to_owned(), confined };
    let contents = || BufReader::with_capacity(MAX_CHUNK_BYTES, Incoming::new(&connection));
    let outcome = match wire::read_request(&connection)? {
        FileRequest::Read(path) => {
            return send(&connection, reach.at(&path, open), |mut file, to| io::copy(&mut file, to).map(drop));
        }
        FileRequest::Pack(path) => {
            let name = Path::new(&path).file_name().unwrap_or(".".as_ref());
            let top = reach.at(&path, |path| path.canonicalize());
            return send(&connection, top, |top, to| wakegate_agent::archive::pack(&top, name.as_ref(), to));
        }
        FileRequest::Write { path, mode } => reach.at(&path, |path| {
            // As an editor would, it writes to what a symlink leads to.
            let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
            let mut staging = Staging::new(&reach);
            staging.add_file(target, mode, &mut contents())?;
            staging.commit().map(|()| FileAnswer::Done)
        }),
        FileRequest::Unpack(how) => unpack::unpack(&reach, &how, contents()).map(|()| FileAnswer::Done),
        FileRequest::Stat(path) => reach.at(&path, |path| match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Err(io::ErrorKind::NotFound.into()),
            found => Ok(FileAnswer::Stat(describe(path, &found?))),
        }),
        FileRequest::List { path, skip, take } => reach.at(&path, |path| list(path, skip, take)),
        FileRequest::MakeDirectory { path, parents } => {
            reach.at(&path, |path| fs::DirBuilder::new().recursive(parents).create(path).map(|()| FileAnswer::Done))
        }
    };
    reply(&connection, outcome)
}

/// So that a write which a stop cuts short removes its temporary files.
fn hang_up_when_stopped(connection: UnixStream) -> io::Result<()> {
    let stop = SigSet::from(Signal::SIGTERM);
    stop.thread_block()?;
    std::thread::Builder::new().spawn(move || stop.wait().map(|_| connection.shutdown(Shutdown::Both))).map(drop)
}

fn reply(mut connection: &UnixStream, outcome: io::Result<FileAnswer>) -> io::Result<()> {
    let reply: FileReply = outcome.map_err(|error| {
        let fault = match error.kind() {
            io::ErrorKind::NotFound => FileFault::Missing,
            io::ErrorKind::FileTooLarge => FileFault::TooLarge,
            _ => FileFault::Other,
        };
        FileError { fault, message: error.to_string() }
    });
    connection.write_all(&encode_frame(&reply)?)
}

fn send<T>(
    connection: &UnixStream,
    opened: io::Result<T>,
    write: impl FnOnce(T, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let source = match opened {
        Ok(source) => source,
        Err(error) => return reply(connection, Err(error)),
    };
    reply(connection, Ok(FileAnswer::Done))?;
    let mut contents = BufWriter::with_capacity(MAX_CHUNK_BYTES, Outgoing(connection));
    write(source, &mut contents)?;
    contents.into_inner()?.finish()
}

/// A pipe or a device could block or never end, and `/proc` would give the environment to a token that may only read.
fn open(path: &Path) -> io::Result<fs::File> {
    let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    match file.metadata()? {
        found if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        found if found.is_file() && fstatfs(&file)?.filesystem_type() != PROC_SUPER_MAGIC => Ok(file),
        _ => Err(io::Error::other("is not an ordinary file")),
    }
}

fn list(path: &Path, skip: usize, take: usize) -> io::Result<FileAnswer> {
    let sort_key = |entry: fs::DirEntry| (!entry.file_type().is_ok_and(|kind| kind.is_dir()), entry.file_name());
    let mut names = fs::read_dir(path)?.map(|entry| entry.map(sort_key)).collect::<io::Result<Vec<_>>>()?;
    names.sort_unstable();
    let page = names.iter().skip(skip).take(take).map(|(_, name)| path.join(name));
    let entries = page.filter_map(|path| Some(describe(&path, &fs::symlink_metadata(&path).ok()?))).collect();
    Ok(FileAnswer::List { entries, total: names.len() })
}

fn describe(path: &Path, found: &Metadata) -> Entry {
    let kind = match found.file_type() {
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Entry { name, kind, size: found.len(), mode: found.mode() & 0o7777, modified_secs: found.mtime() }
}

impl Reach {
    /// Runs an operation on a path, and names the path in its error.
    fn at<T>(&self, path: &str, operation: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.work_dir.join(path);
        self.check(&path).and_then(|()| operation(&path)).map_err(|error| about(&path, &error))
    }

    /// A container's root is its boundary. A sandbox that shares the host's has only its work directory.
    fn check(&self, path: &Path) -> io::Result<()> {
        let real = || path.ancestors().find_map(|existing| existing.canonicalize().ok());
        if self.confined
            && !real().zip(self.work_dir.canonicalize().ok()).is_some_and(|(real, top)| real.starts_with(top))
        {
            return Err(io::Error::other("is outside the sandbox's work directory"));
        }
        Ok(())
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
