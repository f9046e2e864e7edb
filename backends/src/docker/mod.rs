//! Runs each sandbox in a locked-down container of a Docker engine on this host.
//!
//! The agent is mounted in and runs as process 1. `/workspace` is a volume, so a container that someone removes can be
//! made again around it.

mod container;
mod dialler;
mod engine;
mod events;
mod image;
mod instance;
mod network;
mod snapshot;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::query_parameters::{
    ListContainersOptions, RemoveContainerOptions, RemoveVolumeOptions, StopContainerOptions,
};
use tokio::sync::mpsc;
use wakegate_agent::protocol::Launch;
use wakegate_lifecycle::backend::{
    Backend, BackendError, Base, Hint, Instance, Power, Progress, Provision, Pull, Result, Saved,
};
use wakegate_lifecycle::{Blueprint, Limits, SandboxId, SnapshotId};

use self::container::{Details, INSTALLATION_LABEL, SANDBOX_LABEL};
use self::dialler::Dialler;
use self::engine::{Engine, failed, found};
use self::image::Images;
use self::instance::DockerInstance;
use self::network::Network;
use crate::shelf::Shelf;
use crate::{Folders, cgroup};

/// The agent keeps a stop's grace itself. The engine's SIGKILL comes this much later, for an agent that hangs.
const STOP_MARGIN_SECS: i32 = 2;

pub struct Docker {
    engine: Arc<Engine>,
    network: Network,
    dialler: Dialler,
    images: Images,
    folders: Folders,
    options: Options,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// `unix://PATH`. None means `DOCKER_HOST`, then the usual socket.
    pub host: Option<String>,
    /// For sandboxes that name none.
    pub image: String,
    /// Those of the engine's images, besides that one, which every account may use.
    pub shared_images: Vec<String>,
    pub network: String,
    /// For sandboxes that ask for none. None waives the limit.
    pub pids_limit: Option<u32>,
    /// Tells this server's containers from those of others on the same engine.
    pub installation: String,
}

/// What the engine and this process's privileges allow.
#[derive(Debug)]
pub struct Report {
    pub version: String,
    pub has_default_image: bool,
    pub limits_pids: bool,
    /// Whether sockets can be made inside a container's network namespace.
    pub dials_directly: bool,
    pub freezes_directly: bool,
}

impl Docker {
    pub const NAME: &str = "docker";
    pub const NO_PIDS_LIMIT: &str = "the Docker engine cannot limit a container's processes. Enable the pids cgroup \
        controller, or waive the limit with `pids_limit = 0` under [backends.docker]";

    /// Connects to nothing yet: the engine may start later than the gateway.
    pub fn new(folders: Folders, options: Options) -> Self {
        let engine = Arc::new(Engine::new(options.host.clone()));
        Self {
            engine,
            network: Network::new(options.network.clone()),
            dialler: Dialler::default(),
            images: Images::default(),
            folders,
            options,
        }
    }

    pub async fn report_on(options: Options) -> Result<Report> {
        let engine = Engine::new(options.host);
        let docker = engine.client().await?;
        let info = docker.info().await.map_err(failed("describe itself"))?;
        Ok(Report {
            version: info.server_version.unwrap_or_default(),
            has_default_image: image::local(docker, &options.image).await?.is_some(),
            limits_pids: info.pids_limit == Some(true),
            dials_directly: Dialler::default().is_privileged().await,
            freezes_directly: cgroup::is_privileged(),
        })
    }

    /// For a network that was made for one use. Containers that are merely stopped would lose it.
    pub async fn remove_network(&self) -> Result<()> {
        self.network.remove(self.engine.client().await?).await
    }

    /// The engine would drop a limit that the kernel lacks, with no more than a warning.
    async fn check_enforceable(&self, asked: Limits) -> Result<()> {
        let info = self.engine.client().await?.info().await.map_err(failed("describe itself"))?;
        for (field, wanted, supported) in [
            ("cpu_limit", asked.cpus.is_some(), info.cpu_cfs_quota),
            ("memory_limit_mb", asked.memory_mb.is_some(), info.memory_limit),
            ("pids_limit", asked.pids.is_some(), info.pids_limit),
        ] {
            if wanted && supported != Some(true) {
                let reason = "the Docker engine lacks the cgroup controller to enforce this".to_owned();
                return Err(BackendError::Refused { field, reason });
            }
        }
        if self.options.pids_limit.is_some() && info.pids_limit != Some(true) {
            return Err(BackendError::Unavailable(Self::NO_PIDS_LIMIT.to_owned()));
        }
        Ok(())
    }

    async fn create_container(&self, id: SandboxId, details: &Details, restored: &[&str]) -> Result<()> {
        let docker = self.engine.client().await?;
        self.folders.make_channel(id)?;
        let network = self.network.ensure(docker).await?;
        container::create(docker, id, details, &self.folders, &network, &self.options.installation, restored).await
    }

    async fn start_container(&self, id: SandboxId, provision: &Provision) -> Result<()> {
        let (docker, name) = (self.engine.client().await?, container::name(id));
        if found(docker.start_container(&name, None).await).map_err(failed("start the container"))?.is_none() {
            self.restore(id, Details::of(provision)?).await?;
            docker.start_container(&name, None).await.map_err(failed("start the container"))?;
        }
        Ok(())
    }

    /// To `docker system prune`, a stopped sandbox's container, network and image all look unused.
    async fn restore(&self, id: SandboxId, mut details: Details) -> Result<()> {
        let (docker, name) = (self.engine.client().await?, container::name(id));
        if found(docker.inspect_container(&name, None).await).map_err(failed("inspect the container"))?.is_some() {
            return self.network.reattach(docker, &name).await;
        }
        if found(docker.inspect_volume(&name).await).map_err(failed("inspect the volume"))?.is_none() {
            return Err(BackendError::Failed(
                "its container and its /workspace volume were removed from Docker; destroy it".to_owned(),
            ));
        }
        tracing::warn!(sandbox = ?id, "its container was removed; making a new one around its /workspace");
        if image::local(docker, &details.image).await?.is_none() {
            let rights = Pull { login: None, is_operator: !details.is_tenants, refresh: false };
            details.image =
                self.images.ensure(docker, &details.reference, &rights, &|_, _| ()).await?.id.unwrap_or_default();
        }
        self.create_container(id, &details, &[]).await
    }

    /// The engine does not know of a direct freeze, and on cgroup v1 a frozen process cannot even be killed.
    async fn thaw_if_frozen(&self, id: SandboxId) -> Result<()> {
        match self.find(id).await? {
            Some((instance, Power::Frozen)) => instance.thaw().await,
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Backend for Docker {
    fn isolates(&self) -> bool {
        true
    }

    async fn check(&self, _: SandboxId, blueprint: &Blueprint) -> Result<String> {
        if blueprint.image.as_ref().is_some_and(|image| image.contains(snapshot::REPOSITORY)) {
            return Err(BackendError::Refused {
                field: "image",
                reason: "is a snapshot's; use from_snapshot".to_owned(),
            });
        }
        self.check_enforceable(blueprint.limits).await.map(|()| container::WORK_DIR.to_owned())
    }

    async fn prepare(
        &self,
        _: SandboxId,
        blueprint: &Blueprint,
        base: Base<'_>,
        progress: Progress<'_>,
    ) -> Result<Provision> {
        let limits = Limits { pids: blueprint.limits.pids.or(self.options.pids_limit), ..blueprint.limits };
        let mut rights = match base {
            Base::Kept(kept) => return container::keep(kept, blueprint, limits),
            Base::Image(rights) => rights,
        };
        let reference = blueprint.image.as_ref().unwrap_or(&self.options.image);
        rights.is_operator |= *reference == self.options.image || self.options.shared_images.contains(reference);
        let image = self.images.ensure(self.engine.client().await?, reference, &rights, progress).await?;
        container::provision(image, reference, blueprint, limits, !rights.is_operator)
    }

    fn has_same_root(&self, one: &Provision, other: &Provision) -> bool {
        Details::of(one).is_ok_and(|one| Details::of(other).is_ok_and(|other| one.first_image() == other.first_image()))
    }

    async fn create(&self, id: SandboxId, provision: &Provision, from: Option<SnapshotId>) -> Result<()> {
        let (docker, details) = (self.engine.client().await?, Details::of(provision)?);
        let Some(name) = from else { return self.create_container(id, &details, &[]).await };
        let volumes = snapshot::volumes(docker, &details, &self.folders.of_snapshot(name)).await?;
        if details.base.is_some() {
            snapshot::tag(docker, &details.image, id).await?;
        }
        self.create_container(id, &details, &Vec::from_iter(volumes.iter().map(|(path, _)| path.as_str()))).await?;
        snapshot::restore(docker, id, volumes).await
    }

    async fn snapshot(&self, id: SandboxId, provision: &Provision, name: SnapshotId, max_bytes: u64) -> Result<Saved> {
        let docker = self.engine.client().await?;
        if found(docker.inspect_container(&container::name(id), None).await).is_ok_and(|found| found.is_none()) {
            self.restore(id, Details::of(provision)?).await?;
        }
        snapshot::take(docker, id, provision, name, Shelf::create(self.folders.of_snapshot(name), max_bytes)?).await
    }

    async fn check_snapshot(&self, name: SnapshotId, provision: &Provision) -> Result<()> {
        let docker = self.engine.client().await?;
        snapshot::volumes(docker, &Details::of(provision)?, &self.folders.of_snapshot(name)).await.map(drop)
    }

    async fn remove_snapshot(&self, name: SnapshotId) -> Result<()> {
        snapshot::untag(self.engine.client().await?, name).await?;
        Ok(self.folders.remove_snapshot(name).await?)
    }

    async fn boot(&self, id: SandboxId, provision: &Provision, launch: &Launch) -> Result<Arc<dyn Instance>> {
        self.folders.make_channel(id)?;
        // The agent runs well before the engine has written down that it does, and the app can use that time.
        let head_start = async {
            let agent = self.folders.agent(id);
            agent.listening().await;
            let _ = agent.start(launch.clone()).await;
            std::future::pending().await
        };
        tokio::select! {
            started = self.start_container(id, provision) => started?,
            () = head_start => {}
        }
        match self.find(id).await? {
            Some((instance, _)) => Ok(instance),
            None => Err(BackendError::Failed("the container ended as soon as it started".to_owned())),
        }
    }

    async fn find(&self, id: SandboxId) -> Result<Option<(Arc<dyn Instance>, Power)>> {
        DockerInstance::find(self.engine.client().await?, id, self.folders.agent(id), &self.dialler).await
    }

    async fn live(&self) -> Result<Vec<SandboxId>> {
        let ours = format!("{INSTALLATION_LABEL}={}", self.options.installation);
        let filters = Some(HashMap::from([("label".to_owned(), vec![ours])]));
        let docker = self.engine.client().await?;
        let running = docker.list_containers(Some(ListContainersOptions { filters, ..Default::default() })).await;
        let labels = running.map_err(failed("list containers"))?.into_iter().filter_map(|container| container.labels);
        Ok(labels.filter_map(|labels| SandboxId::parse(labels.get(SANDBOX_LABEL)?)).collect())
    }

    async fn stop(&self, id: SandboxId, grace: Duration) -> Result<()> {
        self.thaw_if_frozen(id).await?;
        let t = i32::try_from(grace.as_secs()).ok().map(|seconds| seconds + STOP_MARGIN_SECS);
        let docker = self.engine.client().await?;
        let stopped = docker.stop_container(&container::name(id), Some(StopContainerOptions { t, signal: None })).await;
        found(stopped).map(drop).map_err(failed("stop the container"))
    }

    async fn destroy(&self, id: SandboxId) -> Result<()> {
        self.thaw_if_frozen(id).await?;
        let (docker, name) = (self.engine.client().await?, container::name(id));
        let with_unnamed_volumes = RemoveContainerOptions { force: true, v: true, link: false };
        found(docker.remove_container(&name, Some(with_unnamed_volumes)).await)
            .map_err(failed("remove the container"))?;
        found(docker.remove_volume(&name, None::<RemoveVolumeOptions>).await).map_err(failed("remove the volume"))?;
        snapshot::untag(docker, id).await?;
        Ok(self.folders.remove(id).await?)
    }

    fn watch(&self, hints: mpsc::UnboundedSender<Hint>) {
        tokio::spawn(events::follow(self.engine.clone(), self.options.installation.clone(), hints));
    }
}
