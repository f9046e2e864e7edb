//! One boot of a host process.
//!
//! It shares the host's ports, so an open port may be anyone's: a database, or another sandbox's app. A connection
//! is handed out only if the sandbox's own processes hold every socket that could have accepted it.

use std::collections::HashMap;
use std::net::SocketAddr;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use wakegate_agent::protocol::Listener;
use wakegate_agent::{Agent, connect_local, listening_sockets, socket_for};
use wakegate_lifecycle::backend::{Dialled, Instance, Result, Stream};

pub(super) struct ProcessInstance {
    agent: Agent,
    boot_id: String,
    /// Finding a listener takes milliseconds, and confirming that it is still held microseconds.
    exclusive: Mutex<HashMap<SocketAddr, Listener>>,
}

impl ProcessInstance {
    pub(super) fn new(agent: Agent, boot_id: String) -> Self {
        Self { agent, boot_id, exclusive: Mutex::default() }
    }

    /// One of the sockets that accept for the address, if all of them are the sandbox's.
    async fn own_listener(&self, address: SocketAddr) -> Result<Option<Listener>> {
        let own = self.agent.status().await?.listeners;
        let accepting =
            tokio::task::spawn_blocking(move || accepting_sockets(address)).await.map_err(std::io::Error::from)?;
        let owned: Option<Vec<&Listener>> =
            accepting.iter().map(|inode| own.iter().find(|listener| listener.inode == *inode)).collect();
        Ok(owned.and_then(|listeners| listeners.first().copied().copied()))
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
        let known = self.exclusive.lock().get(&address).copied().filter(is_still_held);
        let listener = match known {
            Some(listener) => listener,
            // These connections only tell whether anything listens. Nothing is sent on them.
            None if connect(address).await?.is_none() => return Ok(Dialled::NotListening),
            None => match self.own_listener(address).await? {
                Some(listener) if can_be_joined(address) => listener,
                Some(listener) => *self.exclusive.lock().entry(address).insert_entry(listener).get(),
                // A second look, in case the app was opening or closing a socket during the first.
                None if connect(address).await?.is_some() && self.own_listener(address).await?.is_none() => {
                    return Ok(Dialled::Foreign);
                }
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

/// With SO_REUSEPORT another program could come to share the port at any time, so it is looked at for every dial.
fn can_be_joined(address: SocketAddr) -> bool {
    socket_for(address).is_ok_and(|probe| probe.set_reuseport(true).is_ok() && probe.bind(address).is_ok())
}

/// The inodes of the host's listening sockets that a connection to the address could reach.
fn accepting_sockets(address: SocketAddr) -> Vec<u64> {
    let on_port = listening_sockets().into_iter().filter(|socket| socket.local_address.port() == address.port());
    let (mut same_family, mut dual_stack) = (Vec::new(), Vec::new());
    for socket in on_port {
        match socket.local_address.ip().to_canonical() {
            ip if ip == address.ip() || (ip.is_unspecified() && ip.is_ipv4() == address.is_ipv4()) => {
                same_family.push(socket.inode)
            }
            ip if ip.is_unspecified() && ip.is_ipv6() => dual_stack.push(socket.inode),
            _ => {}
        }
    }
    // The kernel gives an IPv4 connection to a socket on `::` only if no IPv4 socket takes it.
    if same_family.is_empty() { dual_stack } else { same_family }
}
