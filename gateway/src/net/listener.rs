use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{Visitor, Worker, connection};
use crate::Limits;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const PAUSE_WHEN_EXHAUSTED: Duration = Duration::from_millis(100);

/// One socket that every worker accepts from.
pub struct Listener {
    socket: std::net::TcpListener,
    role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Https,
    /// Plain HTTP that only sends visitors to HTTPS.
    Redirect,
    /// Previews over plain HTTP. Passwords travel in the clear, so this is for loopback.
    Plain,
}

impl Listener {
    pub fn bind(address: SocketAddr, role: Role, limits: &Limits) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        // Accepted sockets inherit these, which saves each of them the system calls.
        socket.set_tcp_nodelay(true)?;
        // The kernel then drops a visitor who has vanished or takes no data, which ends their leases.
        let probe_every = (limits.stall / 3).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(probe_every).with_interval(probe_every))?;
        socket.set_tcp_user_timeout(Some(limits.stall))?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Self { socket: socket.into(), role })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, role: self.role })
    }

    pub(super) fn accept_for(self, worker: &Rc<Worker>) -> io::Result<()> {
        let (socket, worker) = (tokio::net::TcpListener::from_std(self.socket)?, worker.clone());
        tokio::task::spawn_local(async move {
            loop {
                match socket.accept().await {
                    Ok((stream, peer)) => {
                        if let Some(slot) = worker.capacity.take(peer.ip()) {
                            let visitor = Visitor::new(worker.clone(), peer.ip(), self.role, slot);
                            tokio::task::spawn_local(connection::serve(stream, visitor));
                        }
                        // Leaves the rest of a burst to the workers that have less to do.
                        tokio::task::yield_now().await;
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(PAUSE_WHEN_EXHAUSTED).await;
                    }
                }
            }
        });
        Ok(())
    }
}
