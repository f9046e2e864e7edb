//! The agent's socket, and what each request does.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use wakegate_agent::protocol::{self, Envelope, JobId, Reply, Request, read_frame, write_frame};
use wakegate_agent::{connect_local, socket_for};

use crate::files;
use crate::log::Reader;
use crate::supervisor::Supervisor;

pub(crate) fn listen(folder: &Path) -> io::Result<UnixListener> {
    // Through the descriptor, because a socket's path may have only 107 bytes.
    let folder = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), protocol::SOCKET_NAME);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    // The gateway's user has no name in here. Folders above keep the host's other users out, and `may_command` ours.
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub(crate) async fn serve(listener: UnixListener, supervisor: Rc<Supervisor>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if may_command(&stream) => {
                drop(tokio::task::spawn_local(answer(stream, supervisor.clone())))
            }
            Ok(_) => {}
            // Out of descriptors, until a relay ends.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// The socket grants the agent's own rights, so a less privileged process of the sandbox must not use it. A peer
/// outside the sandbox's pid namespace shows as pid 0.
fn may_command(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.pid() == Some(0) || peer.uid() == nix::unistd::geteuid().as_raw())
}

async fn answer(mut stream: UnixStream, supervisor: Rc<Supervisor>) -> io::Result<()> {
    let request = match read_frame(&mut stream, protocol::MAX_REQUEST_BYTES).await {
        Ok(Envelope { version: protocol::VERSION, request }) => request,
        _ => {
            let reason = "this agent is older than the server; restart the sandbox to update it".to_owned();
            return write_frame(&mut stream, &Reply::Failed(reason)).await;
        }
    };
    let reply = match request {
        Request::Start(launch) => done(supervisor.start(launch)),
        Request::Status => Reply::Status(supervisor.status()),
        Request::Freeze => done(supervisor.freeze().await),
        Request::Thaw => {
            supervisor.thaw();
            Reply::Done
        }
        Request::Connect(address) => match connect_local(socket_for(address), address).await {
            Ok(Some(mut app)) => {
                write_frame(&mut stream, &Reply::Done).await?;
                return tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut app, RELAY_BUFFER, RELAY_BUFFER)
                    .await
                    .map(drop);
            }
            Ok(None) => Reply::NotListening,
            Err(error) => Reply::Failed(error.to_string()),
        },
        Request::Release => done(supervisor.launch().and_then(|launch| supervisor.release(launch))),
        Request::Run { job, spec } => {
            match supervisor.launch().and_then(|launch| supervisor.jobs.run(launch, job, &spec)) {
                Ok((job, existed)) => {
                    return stream_log(stream, Reply::Started { existed }, job.log.reader(0), true).await;
                }
                Err(error) => Reply::Failed(error.to_string()),
            }
        }
        Request::Jobs => {
            let main = (JobId::main(), supervisor.output().log.progress());
            Reply::Jobs(supervisor.jobs.progress().into_iter().chain([main]).collect())
        }
        Request::Output { job, from, follow } => {
            let main = (job == JobId::main()).then(|| supervisor.output().log.clone());
            match main.or_else(|| supervisor.jobs.get(&job).map(|job| job.log.clone())) {
                Some(log) => return stream_log(stream, Reply::Done, log.reader(from), follow).await,
                None => Reply::NoSuchJob,
            }
        }
        Request::Feed { job, offset, length, close } => match supervisor.jobs.get(&job) {
            Some(job) => {
                write_frame(&mut stream, &Reply::Done).await?;
                let mut bytes = vec![0; length.min(protocol::MAX_INPUT_BYTES)];
                stream.read_exact(&mut bytes).await?;
                tokio::select! {
                    fed = job.feed(offset, &bytes, close) => match fed {
                        Ok(total) => Reply::Fed(total),
                        Err(error) if error.kind() == io::ErrorKind::Other => Reply::Failed(error.to_string()),
                        Err(_) => Reply::InputClosed,
                    },
                    _ = stream.read_u8() => return Ok(()),
                }
            }
            None => Reply::NoSuchJob,
        },
        Request::Signal { job, signal } => supervisor.jobs.get(&job).map_or(Reply::NoSuchJob, |job| {
            done(Signal::try_from(signal).map(|signal| job.signal(signal)).map_err(io::Error::from))
        }),
        Request::Resize { job, size } => {
            supervisor.jobs.get(&job).map_or(Reply::NoSuchJob, |job| done(job.resize(size)))
        }
        Request::Files => match supervisor.launch() {
            Ok(launch) => {
                write_frame(&mut stream, &Reply::Done).await?;
                return files::hand_over(stream.into_std()?, launch);
            }
            Err(error) => Reply::Failed(error.to_string()),
        },
        Request::Stop(_) | Request::Watch => {
            write_frame(&mut stream, &Reply::Done).await?;
            if let Request::Stop(grace) = request {
                supervisor.request_stop(grace);
            }
            return stream.read_u8().await.map(drop);
        }
    };
    write_frame(&mut stream, &reply).await
}

/// Until the log's end, or until the other side hangs up.
async fn stream_log(mut stream: UnixStream, reply: Reply, reader: Reader<'_>, follow: bool) -> io::Result<()> {
    write_frame(&mut stream, &reply).await?;
    let (mut from_gateway, mut to_gateway) = stream.split();
    tokio::select! {
        sent = reader.send(&mut to_gateway, follow) => sent,
        _ = from_gateway.read_u8() => Ok(()),
    }
}

const RELAY_BUFFER: usize = 32 << 10;

fn done(outcome: io::Result<()>) -> Reply {
    outcome.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Done)
}
