//! The floor: ends TLS and copies bytes, parsing nothing. Usage: `relay PORT APP_PORT CERTIFICATE KEY`.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, bail};
use rustls::ServerConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BUFFER: usize = 64 << 10;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, port, app, certificate, key] = &Vec::from_iter(std::env::args())[..] else { bail!("wrong arguments") };
    let (chain, key) = (vec![CertificateDer::from_pem_file(certificate)?], PrivateKeyDer::from_pem_file(key)?);
    let provider = CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..aws_lc_rs::default_provider() };
    let builder = ServerConfig::builder_with_provider(provider.into());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    let (tls, app) = (TlsAcceptor::from(Arc::new(config)), app.parse()?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.parse()?)).await?;
    loop {
        tokio::spawn(relay(listener.accept().await?.0, tls.clone(), app));
    }
}

async fn relay(visitor: TcpStream, tls: TlsAcceptor, app: u16) -> Result<()> {
    visitor.set_nodelay(true)?;
    let mut visitor = tls.accept(visitor).await?;
    let mut app = TcpStream::connect((Ipv4Addr::LOCALHOST, app)).await?;
    app.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut visitor, &mut app, BUFFER, BUFFER).await?;
    Ok(())
}
