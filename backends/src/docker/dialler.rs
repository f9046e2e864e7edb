//! Makes sockets inside a container's network namespace.
//!
//! A socket stays in the namespace that it was made in. So the gateway reaches an app that is bound to 127.0.0.1 with
//! no extra hop, and an address that the engine hands to another container can never misdirect a visitor. Entering a
//! namespace changes the whole thread, so one thread does nothing else.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock, mpsc};

use nix::sched::{CloneFlags, setns};
use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio::sync::oneshot;

const OWN_NAMESPACE: &str = "/proc/self/ns/net";

#[derive(Clone, Default)]
pub(super) struct Dialler {
    orders: Arc<OnceLock<mpsc::Sender<Order>>>,
}

/// One container's network.
pub(super) struct Namespace {
    file: Arc<File>,
    dialler: Dialler,
    /// The address that was dialled last, and perhaps a socket for it.
    spare: Mutex<(Option<SocketAddr>, Option<TcpSocket>)>,
}

struct Order {
    namespace: Arc<File>,
    address: SocketAddr,
    reply: oneshot::Sender<io::Result<TcpSocket>>,
}

impl Namespace {
    pub(super) fn new(file: Arc<File>, dialler: Dialler) -> Self {
        Self { file, dialler, spare: Mutex::default() }
    }

    pub(super) async fn socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let spare = std::mem::replace(&mut *self.spare.lock(), (Some(address), None));
        match spare {
            (Some(last), Some(socket)) if last.is_ipv4() == address.is_ipv4() => Ok(socket),
            _ => self.dialler.socket(&self.file, address).await,
        }
    }

    /// Before a freeze, so that the wake need not wait for the dialler's thread.
    pub(super) async fn make_spare(&self) {
        let Some(address) = self.spare.lock().0 else { return };
        let socket = self.dialler.socket(&self.file, address).await.ok();
        *self.spare.lock() = (Some(address), socket);
    }
}

impl Dialler {
    /// An unconnected socket of the address's family.
    async fn socket(&self, namespace: &Arc<File>, address: SocketAddr) -> io::Result<TcpSocket> {
        let (reply, socket) = oneshot::channel();
        let _ = self.orders.get_or_init(start).send(Order { namespace: namespace.clone(), address, reply });
        socket.await.map_err(|_| io::Error::other("the dialler thread is not running"))?
    }

    pub(super) async fn can_enter(&self, namespace: &Arc<File>) -> bool {
        self.socket(namespace, (Ipv4Addr::LOCALHOST, 0).into()).await.is_ok()
    }

    pub(super) async fn is_privileged(&self) -> bool {
        let Ok(own) = File::open(OWN_NAMESPACE) else { return false };
        self.can_enter(&Arc::new(own)).await
    }
}

/// If the thread cannot start, every order fails, and streams go through the agents instead.
fn start() -> mpsc::Sender<Order> {
    let (sender, orders) = mpsc::channel::<Order>();
    let work = move || -> io::Result<()> {
        let home = File::open(OWN_NAMESPACE)?;
        for Order { namespace, address, reply } in orders {
            let entered = setns(&*namespace, CloneFlags::CLONE_NEWNET).map_err(io::Error::from);
            let _ = reply.send(entered.and_then(|()| wakegate_agent::socket_for(address)));
            // Staying would keep a dead container's namespace alive.
            let _ = setns(&home, CloneFlags::CLONE_NEWNET);
        }
        Ok(())
    };
    let _ = std::thread::Builder::new().name("dialler".to_owned()).spawn(work);
    sender
}
