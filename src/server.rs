//! Wires the parts together. `serve`, `run` and `demo` are all this one server.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use wakegate_auth::{Keys, Verifier};
use wakegate_backends::Folders;
use wakegate_backends::docker::{self, Docker};
use wakegate_backends::process::{self, Process};
use wakegate_certs::{CertError, Certificates, LocalCa};
use wakegate_gateway::{Compression, Gateway, Limits, Listener, Role};
use wakegate_lifecycle::backend::Backend;
use wakegate_lifecycle::{Sandboxes, Scheme, Settings, Site, Store};
use wakegate_sources::Fetcher;

use crate::config::{Address, BackendName, Config, Loaded};
use crate::data_dir::{CA_CERTIFICATE, DataDir};

pub(crate) struct Server {
    pub(crate) sandboxes: Sandboxes,
    pub(crate) data_dir: DataDir,
    pub(crate) docker: Arc<Docker>,
    pub(crate) https: SocketAddr,
    pub(crate) http: Option<SocketAddr>,
    store: Store,
    _lock: File,
}

/// How a server that runs one command in a terminal differs from `serve`.
pub(crate) struct Foreground<'a> {
    /// Where the command runs.
    pub(crate) work_dir: Option<&'a Path>,
    /// Where the local CA is kept, since the data folder is thrown away.
    pub(crate) ca_dir: Option<&'a Path>,
}

impl Server {
    /// Returns once previews are being served.
    pub(crate) async fn start(loaded: &Loaded, foreground: Option<Foreground<'_>>) -> Result<Self> {
        let config = &loaded.config;
        raise_open_file_limit();
        let in_data_dir = |error: anyhow::Error| loaded.blame("data_dir", format_args!("{error:#}"));
        let data_dir = DataDir::create(&config.data_dir).map_err(in_data_dir)?;
        let lock = data_dir.lock().map_err(in_data_dir)?;
        let ca_dir = foreground.as_ref().and_then(|foreground| foreground.ca_dir).map(DataDir::create).transpose()?;
        let certificates = certificates(loaded, ca_dir.as_ref().unwrap_or(&data_dir))?;

        let limits = Limits::from(&config.limits);
        let bind = |key, Address(address), role| {
            Listener::bind(address, role, &limits)
                .map_err(|error| loaded.blame(key, format_args!("cannot listen on {address}: {error}")))
        };
        let http_role = if foreground.is_some() { Role::Plain } else { Role::Redirect };
        let mut listeners = vec![bind("gateway.https", config.gateway.https, Role::Https)?];
        listeners.extend(config.gateway.http.map(|address| bind("gateway.http", address, http_role)).transpose()?);
        let (https, http) = (listeners[0].address()?, listeners.get(1).map(Listener::address).transpose()?);

        let keys = Arc::new(Keys::new(&data_dir.secret()?));
        let store = Store::open(&data_dir.store_path()?, &keys).await?;
        let folders = Folders::install(&data_dir.path("sandboxes")).context("cannot install the agent")?;
        let docker = Arc::new(Docker::new(folders.clone(), docker_options(config, keys.public_name())));
        let mut backends: Vec<(_, Arc<dyn Backend>)> = vec![(Docker::NAME, docker.clone())];
        if config.backends.process.enabled {
            let work_dir = foreground.as_ref().and_then(|foreground| foreground.work_dir).map(Path::to_owned);
            let options = process::Options { work_dir, tethered: foreground.is_some() };
            backends.push((Process::NAME, Arc::new(Process::new(folders, options))));
        }

        let cores = std::thread::available_parallelism()?.get();
        // A flood of passwords gets a quarter of the machine at most.
        let verifier = Arc::new(Verifier::new(keys, cores.div_ceil(4)));
        let site = Site { scheme: Scheme::Https, domain: config.domain.clone(), port: https.port() };
        let settings =
            Settings { restart_on_failure: foreground.is_none(), ..settings(config, site, data_dir.empty_scratch()?) };
        let sandboxes = Sandboxes::open(store.clone(), verifier.clone(), backends, settings).await?;

        let gateway = Gateway {
            sandboxes: sandboxes.clone(),
            verifier,
            certificates,
            session_lifetime: config.gateway.session_hours.hours(),
            compression: Compression {
                zstd_level: config.gateway.zstd_level.0,
                gzip_level: config.gateway.gzip_level.0,
            },
            limits,
        };
        gateway.start(&listeners, config.gateway.workers.map_or(cores, |workers| workers.count()))?;
        Ok(Self { sandboxes, data_dir, docker, https, http, store, _lock: lock })
    }

    /// The sandboxes live on.
    pub(crate) async fn close(self) {
        self.sandboxes.events().flush().await;
        self.store.close().await;
    }
}

pub(crate) fn docker_options(config: &Config, installation: &str) -> docker::Options {
    let docker = &config.backends.docker;
    docker::Options {
        host: docker.host.clone(),
        image: docker.image.clone(),
        shared_images: docker.shared_images.clone(),
        network: docker.network.clone(),
        pids_limit: Some(docker.pids_limit.0).filter(|limit| *limit > 0),
        installation: installation.to_owned(),
    }
}

fn settings(config: &Config, site: Site, scratch: PathBuf) -> Settings {
    let lifecycle = &config.lifecycle;
    let default_backend = match config.backends.default {
        BackendName::Docker => Docker::NAME,
        BackendName::Process => Process::NAME,
    };
    Settings {
        site,
        default_backend: default_backend.to_owned(),
        wake_timeout: lifecycle.wake_timeout_secs.seconds(),
        stop_grace: lifecycle.stop_grace_secs.seconds(),
        ephemeral_max_runtime: lifecycle.ephemeral_max_hours.hours(),
        restart_on_failure: true,
        max_held_each: lifecycle.max_held_per_sandbox.count(),
        max_held: lifecycle.max_held.count(),
        fetcher: Fetcher {
            allowed_networks: config.sources.allowed_networks.iter().map(|network| network.0).collect(),
            scratch,
            max_bytes: config.sources.max_mb.mebibytes(),
            timeout: config.sources.fetch_timeout_secs.seconds(),
        },
        setup_timeout: config.sources.setup_timeout_secs.seconds(),
        snapshot_quota: config.snapshots.quota_mb.mebibytes(),
    }
}

/// The operator's own certificate, if the settings name one.
pub(crate) fn own_certificate(loaded: &Loaded) -> Result<Option<Certificates>> {
    let Config { tls, domain, .. } = &loaded.config;
    let Some((cert, key)) = tls.cert.as_ref().zip(tls.key.as_ref()) else { return Ok(None) };
    let read = |key, path: &Path| {
        std::fs::read(path).map_err(|error| loaded.blame(key, format_args!("cannot read {}: {error}", path.display())))
    };
    match wakegate_certs::from_pem(&read("tls.cert", cert)?, &read("tls.key", key)?, domain.as_str()) {
        Ok(wildcard) => Ok(Some(Certificates::new(wildcard))),
        Err(error @ (CertError::NoKey | CertError::KeyMismatch)) => Err(loaded.blame("tls.key", error)),
        Err(error) => Err(loaded.blame("tls.cert", error)),
    }
}

fn certificates(loaded: &Loaded, ca_dir: &DataDir) -> Result<Arc<Certificates>> {
    if let Some(own) = own_certificate(loaded)? {
        return Ok(Arc::new(own));
    }
    let ca = LocalCa::open(ca_dir, loaded.config.domain.as_str()).context("cannot open the local CA")?;
    ca_dir.write(CA_CERTIFICATE, ca.certificate_pem(), 0o644).context("cannot write the local CA's certificate")?;
    let certificates = Arc::new(Certificates::new(ca.issue_wildcard()?));
    let served = certificates.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(LocalCa::REISSUE_EVERY).await;
            match ca.issue_wildcard() {
                Ok(wildcard) => served.replace(wildcard),
                Err(error) => tracing::error!(%error, "cannot renew the wildcard certificate"),
            }
        }
    });
    Ok(certificates)
}

/// Every visitor costs two descriptors, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}
