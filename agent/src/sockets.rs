//! The listening sockets of this network namespace.

use std::fs::File;
use std::io::{BufRead, BufReader};

use procfs::net::{TcpNetEntries, TcpNetEntry};
use procfs::{FromReadSI, current_system_info};

/// The kernel lists these first, so the rest is left unread: a busy host has tens of thousands of connections.
pub fn listening_sockets() -> Vec<TcpNetEntry> {
    let read = |table| {
        let lines = BufReader::new(File::open(table).ok()?).lines().map_while(Result::ok);
        // The heading, and then the lines in the state LISTEN.
        let wanted = lines.take_while(|line| matches!(line.split_whitespace().nth(3), Some("st" | "0A")));
        let text: String = wanted.map(|line| line + "\n").collect();
        Some(TcpNetEntries::from_read(text.as_bytes(), current_system_info()).ok()?.0)
    };
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(read).flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn every_listener_is_found_among_connections_and_none_of_those() {
        let listeners = Vec::from_iter((0..50).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
        let addresses = Vec::from_iter(listeners.iter().map(|listener| listener.local_addr().unwrap()));
        let _connections = Vec::from_iter(addresses.iter().map(|address| TcpStream::connect(address).unwrap()));
        let found = listening_sockets();
        for address in addresses {
            assert!(found.iter().any(|socket| socket.local_address == address), "{address}");
        }
        assert!(found.iter().all(|socket| socket.remote_address.port() == 0));
    }
}
