use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpCongestion;
use tokio::net::{TcpSocket, TcpStream};

/// A local handshake finishes inside `connect`, unless the accept queue is full and the kernel drops the SYN. Its
/// own retry would come a second later, so the attempt is given up and the caller tries again sooner.
const QUEUE_FULL_AFTER: Duration = Duration::from_millis(3);

/// Connects to an address of the socket's own network namespace. `None` means that nothing accepts there right now.
pub async fn connect_local(socket: io::Result<TcpSocket>, address: SocketAddr) -> io::Result<Option<TcpStream>> {
    let attempt = async { socket?.connect(address).await };
    match tokio::time::timeout(QUEUE_FULL_AFTER, attempt).await {
        // Dialling a closed port in the ephemeral range can connect a socket to itself.
        Ok(Ok(stream)) if stream.local_addr()? == address => {
            stream.set_zero_linger()?;
            Ok(None)
        }
        Ok(Ok(stream)) => stream.set_nodelay(true).map(|()| Some(stream)),
        Ok(Err(error)) if !means_not_listening(&error) => Err(error),
        Ok(Err(_)) | Err(_) => Ok(None),
    }
}

/// All but the first two are how a host without IPv6 answers for `::1`.
fn means_not_listening(error: &io::Error) -> bool {
    use nix::libc::{EADDRNOTAVAIL, EAFNOSUPPORT, ECONNREFUSED, ECONNRESET, ENETUNREACH};
    matches!(error.raw_os_error(), Some(ECONNREFUSED | ECONNRESET | EADDRNOTAVAIL | EAFNOSUPPORT | ENETUNREACH))
}

/// A socket of the address's family, in the calling thread's network namespace.
pub fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Loopback has no congestion, and a host's default may be BBR, whose pacing takes a timer for every burst.
    let _ = setsockopt(&socket, TcpCongestion, &"reno".into());
    Ok(socket)
}
