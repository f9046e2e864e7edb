//! One boot of a host process.
//!
//! It shares the host's ports, so an open port may be anyone's: a database, or another sandbox's app. A connection
//! is handed out only if one of the sandbox's processes held the listening socket both before and after it was made.

use std::collections::HashMap;
use std::net::SocketAddr;

use async_trait::async_trait;
use parking_lot::Mutex;
use procfs::net::{TcpNetEntry, TcpState};
use tokio::net::TcpStream;
use wakegate_agent::protocol::Listener;
use wakegate_agent::{Agent, connect_local, socket_for};
use wakegate_lifecycle::backend::{Dialled, Instance, Result, Stream};

pub(super) struct ProcessInstance {
    agent: Agent,
    boot_id: String,
    /// Asking the agent takes milliseconds, and confirming its last answer microseconds.
    listeners: Mutex<HashMap<SocketAddr, Listener>>,
}

impl ProcessInstance {
    pub(super) fn new(agent: Agent, boot_id: String) -> Self {
        Self { agent, boot_id, listeners: Mutex::default() }
    }

    async fn own_listener(&self, address: SocketAddr) -> Result<Option<Listener>> {
        let serves = |listener: &Listener| match listener.address.ip().to_canonical() {
            _ if listener.address.port() != address.port() => false,
            ip if !ip.is_unspecified() => ip == address.ip(),
            ip if ip.is_ipv4() == address.is_ipv4() => true,
            // A socket on `::` takes IPv4 too, unless it is IPv6-only, and then what accepted must be an IPv4 socket.
            ip => ip.is_ipv6() && !has_ipv4_listener(address.port()),
        };
        Ok(self.agent.status().await?.listeners.into_iter().find(serves))
    }
}

#[async_trait]
impl Instance for ProcessInstance {
    fn boot_id(&self) -> &str {
        &self.boot_id
    }

    fn agent(&self) -> &Agent {
        &self.agent
    }

    async fn freeze(&self) -> Result<()> {
        Ok(self.agent.freeze().await?)
    }

    async fn thaw(&self) -> Result<()> {
        Ok(self.agent.thaw().await?)
    }

    async fn dial(&self, address: SocketAddr) -> Result<Dialled> {
        let known = self.listeners.lock().get(&address).copied().filter(is_still_held);
        let listener = match known {
            Some(listener) => listener,
            // These connections only tell whether anything listens. Nothing is sent on them.
            None if connect(address).await?.is_none() => return Ok(Dialled::NotListening),
            None => match self.own_listener(address).await? {
                Some(listener) => *self.listeners.lock().entry(address).insert_entry(listener).get(),
                None if connect(address).await?.is_some() => return Ok(Dialled::Foreign),
                None => return Ok(Dialled::NotListening),
            },
        };
        let stream = connect(address).await?.filter(|_| is_still_held(&listener));
        Ok(stream.map_or(Dialled::NotListening, |stream| Dialled::Open(Stream::Tcp(stream))))
    }
}

async fn connect(address: SocketAddr) -> std::io::Result<Option<TcpStream>> {
    connect_local(socket_for(address), address).await
}

fn is_still_held(listener: &Listener) -> bool {
    std::fs::read_link(format!("/proc/{}/fd/{}", listener.pid, listener.fd))
        .is_ok_and(|target| target.as_os_str() == format!("socket:[{}]", listener.inode).as_str())
}

fn has_ipv4_listener(port: u16) -> bool {
    let listens = |socket: &TcpNetEntry| socket.state == TcpState::Listen && socket.local_address.port() == port;
    procfs::net::tcp().map_or(true, |sockets| sockets.iter().any(listens))
}
