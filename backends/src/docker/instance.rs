//! One boot of a container. With the privilege for it, it is frozen and dialled directly; without, through the engine
//! and the agent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bollard::models::ContainerState;
use procfs::process::Process;
use wakegate_agent::{Agent, connect_local};
use wakegate_lifecycle::SandboxId;
use wakegate_lifecycle::backend::{BackendError, Dialled, Instance, Power, Result, Stream};

use super::container;
use super::dialler::{Dialler, Namespace};
use super::engine::{failed, found};
use crate::cgroup::{Cgroup, Freezer, Pager};
use crate::memory;

pub(super) struct DockerInstance {
    docker: bollard::Docker,
    container_id: String,
    boot_id: String,
    agent: Agent,
    freezer: Option<Freezer>,
    pager: Option<Pager>,
    /// The two ways to freeze must never be mixed, so a pause by the engine is undone by the engine.
    paused_by_engine: AtomicBool,
    network: Option<Namespace>,
}

/// A container that has processes.
pub(super) struct Running {
    container_id: String,
    state: ContainerState,
    /// Its first process and its freezer, if this host's `/proc` shows them.
    local: Option<(Process, Freezer)>,
}

impl Running {
    pub(super) async fn inspect(docker: &bollard::Docker, id: SandboxId) -> Result<Option<Self>> {
        let inspected = found(docker.inspect_container(&container::name(id), None).await)
            .map_err(failed("inspect the container"))?;
        Ok(inspected.and_then(|container| {
            let (container_id, state) = (container.id?, container.state.filter(|state| state.running == Some(true))?);
            let local = state.pid.and_then(|pid| {
                // A `Process` holds its folder open, so what is read through it later is not a successor's.
                let process = Process::new(pid.try_into().ok()?).ok()?;
                let freezer = Freezer(Cgroup::locate(&process.cgroups().ok()?.0, "freezer", &container_id)?);
                Some((process, freezer))
            });
            Some(Self { container_id, state, local })
        }))
    }

    /// The freezer, if it is engaged without the engine's knowledge.
    pub(super) fn direct_freeze(&self) -> Option<&Freezer> {
        let (_, freezer) = self.local.as_ref()?;
        (self.state.paused != Some(true) && freezer.is_engaged()).then_some(freezer)
    }
}

impl DockerInstance {
    pub(super) async fn find(
        docker: &bollard::Docker,
        id: SandboxId,
        agent: Agent,
        dialler: &Dialler,
    ) -> Result<Option<(Arc<dyn Instance>, Power)>> {
        let Some(running) = Running::inspect(docker, id).await? else { return Ok(None) };
        let paused = running.state.paused == Some(true);
        let power = if paused || running.direct_freeze().is_some() { Power::Frozen } else { Power::On };
        let (process, freezer) = running.local.unzip();
        let cgroups = process.as_ref().and_then(|process| process.cgroups().ok());
        let pager = cgroups.and_then(|all| Pager::new(Cgroup::locate(&all.0, "memory", &running.container_id)?));
        let network = match process.and_then(|process| process.open_relative("ns/net").ok()).map(Arc::new) {
            Some(namespace) if dialler.can_enter(&namespace).await => Some(Namespace::new(namespace, dialler.clone())),
            _ => None,
        };
        let instance = Self {
            docker: docker.clone(),
            boot_id: format!("{}@{}", running.container_id, running.state.started_at.unwrap_or_default()),
            container_id: running.container_id,
            agent,
            freezer: freezer.filter(Freezer::is_writable),
            pager,
            paused_by_engine: AtomicBool::new(paused),
            network,
        };
        Ok(Some((Arc::new(instance), power)))
    }

    fn pager(&self) -> Result<&Pager> {
        self.pager.as_ref().ok_or_else(|| {
            BackendError::no_page_out("the server cannot use the container's memory cgroup, which takes root")
        })
    }
}

#[async_trait]
impl Instance for DockerInstance {
    fn boot_id(&self) -> &str {
        &self.boot_id
    }

    fn agent(&self) -> &Agent {
        &self.agent
    }

    async fn freeze(&self) -> Result<()> {
        if let Some(namespace) = &self.network {
            namespace.make_spare().await;
        }
        if let Some(freezer) = &self.freezer {
            return Ok(freezer.freeze().await?);
        }
        self.docker.pause_container(&self.container_id).await.map_err(failed("pause the container"))?;
        self.paused_by_engine.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn check_page_out(&self) -> Result<()> {
        self.pager()?;
        memory::free_swap().map(drop).map_err(BackendError::no_page_out)
    }

    async fn page_out(&self) -> Result<u64> {
        Ok(self.pager()?.page_out().await?)
    }

    async fn thaw(&self) -> Result<()> {
        self.pager.iter().for_each(Pager::prefetch);
        if let Some(freezer) = self.freezer.as_ref().filter(|_| !self.paused_by_engine.load(Ordering::Relaxed)) {
            return Ok(freezer.thaw()?);
        }
        self.docker.unpause_container(&self.container_id).await.map_err(failed("unpause the container"))?;
        self.paused_by_engine.store(false, Ordering::Relaxed);
        Ok(())
    }

    async fn dial(&self, address: SocketAddr) -> Result<Dialled> {
        let stream = match &self.network {
            Some(namespace) => connect_local(namespace.socket(address).await, address).await?.map(Stream::Tcp),
            None => self.agent.connect(address).await?.map(Stream::Unix),
        };
        Ok(stream.map_or(Dialled::NotListening, Dialled::Open))
    }
}
