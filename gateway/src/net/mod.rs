//! From a listening socket to a parsed request: workers, TLS, and the two versions of HTTP.

mod batch;
mod capacity;
mod connection;
mod http1;
mod http2;
mod listener;
mod socket;
mod visitor;
mod watched;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, kx_group};
use tokio::runtime::{Builder, LocalOptions};
use tokio_rustls::TlsAcceptor;

use self::capacity::Capacity;
pub use self::listener::{Listener, Role};
pub(crate) use self::visitor::{Busy, Visitor, WaitingOn};
use crate::Gateway;
use crate::forward::{Compressors, Pool};

/// What one thread's requests share.
pub(crate) struct Worker {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) pool: Rc<Pool>,
    pub(crate) compressors: Compressors,
    capacity: Arc<Capacity>,
    tls: TlsAcceptor,
}

pub(crate) fn start_workers(gateway: Arc<Gateway>, listeners: &[Listener], count: usize) -> io::Result<()> {
    let tls = TlsAcceptor::from(Arc::new(tls_config(&gateway).map_err(io::Error::other)?));
    let capacity = Capacity::new(gateway.limits.connections, gateway.limits.connections_per_address);
    let (report, reports) = std::sync::mpsc::channel();
    for index in 0..count {
        let listeners = listeners.iter().map(Listener::try_clone).collect::<io::Result<Vec<_>>>()?;
        let (gateway, capacity, tls, report) = (gateway.clone(), capacity.clone(), tls.clone(), report.clone());
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            let worker =
                Rc::new(Worker { gateway, pool: Rc::default(), compressors: Compressors::default(), capacity, tls });
            let started =
                Builder::new_current_thread().enable_all().build_local(LocalOptions::default()).and_then(|runtime| {
                    runtime.block_on(async {
                        listeners.into_iter().try_for_each(|listener| listener.accept_for(&worker))
                    })?;
                    Ok(runtime)
                });
            match started {
                Ok(runtime) => {
                    drop(report);
                    runtime.block_on(std::future::pending())
                }
                Err(error) => drop(report.send(error)),
            }
        })?;
    }
    drop(report);
    reports.recv().map_or(Ok(()), Err)
}

fn tls_config(gateway: &Gateway) -> Result<ServerConfig, rustls::Error> {
    // Without P-384, which rustls would prefer to the X25519 key that older clients send, at the cost of a round trip.
    let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1];
    let provider = CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() };
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(gateway.certificates.clone());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config.ticketer = aws_lc_rs::Ticketer::new()?;
    config.send_tls13_tickets = 1;
    Ok(config)
}
