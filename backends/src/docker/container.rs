//! What a sandbox's container looks like.

use std::collections::HashMap;
use std::path::PathBuf;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, ImageInspect, Mount, MountType,
    MountVolumeOptions,
};
use bollard::query_parameters::CreateContainerOptions;
use serde::{Deserialize, Serialize};
use wakegate_agent::protocol::Program;
use wakegate_lifecycle::backend::{BackendError, Provision, Result};
use wakegate_lifecycle::{Blueprint, Limits, SandboxId};

use super::engine::failed;
use crate::Folders;

pub(super) const SANDBOX_LABEL: &str = "wakegate.sandbox";
pub(super) const INSTALLATION_LABEL: &str = "wakegate.installation";

pub(super) const WORK_DIR: &str = "/workspace";
const AGENT_PROGRAM: &str = "/.wakegate/agent";
const CHANNEL: &str = "/.wakegate/channel";
const CPU_PERIOD_MICROS: i64 = 100_000;

/// What an entrypoint needs to chown its files, bind a low port and drop to a user. Docker's default set adds raw
/// sockets, device nodes, chroot, file capabilities and the audit log.
const CAPABILITIES: [&str; 9] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETPCAP", "SETUID"];

/// All that is needed to make the container again.
#[derive(Serialize, Deserialize)]
pub(super) struct Details {
    /// The image's id, since its tag may move.
    pub(super) image: String,
    /// Where to get it again, if that very image is gone.
    pub(super) reference: String,
    pub(super) limits: Limits,
    /// If the image is a snapshot's, the one that its first sandbox started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) base: Option<String>,
    /// Whether it was pulled with an account's rights, so that the operator's must not be used to get it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_tenants: bool,
}

impl Details {
    pub(super) fn of(provision: &Provision) -> std::io::Result<Self> {
        Ok(serde_json::from_str(provision.details.get())?)
    }

    pub(super) fn first_image(&self) -> &str {
        self.base.as_ref().unwrap_or(&self.image)
    }

    pub(super) fn to_json(&self) -> std::io::Result<Box<serde_json::value::RawValue>> {
        Ok(serde_json::value::to_raw_value(self)?)
    }
}

/// The name of both the container and its volume.
pub(super) fn name(id: SandboxId) -> String {
    format!("wakegate-{id}")
}

/// The agent replaces the image's entrypoint, so what the engine would have done with the image is noted for it to do.
pub(super) fn provision(
    image: ImageInspect,
    reference: &str,
    blueprint: &Blueprint,
    limits: Limits,
    is_tenants: bool,
) -> Result<Provision> {
    let config = image.config.unwrap_or_default();
    let set = |value: Option<String>| value.filter(|value| !value.is_empty());
    let named = blueprint.image.is_some();
    let (argv, directory) = match &blueprint.command {
        None if named => {
            let argv = [config.entrypoint, config.cmd].into_iter().flatten().flatten().skip_while(String::is_empty);
            (argv.collect(), set(config.working_dir).unwrap_or_else(|| "/".to_owned()))
        }
        command => (command.clone().unwrap_or_default(), WORK_DIR.to_owned()),
    };
    // An image's stop signal is meant for its own entrypoint.
    let stop_signal = set(config.stop_signal).filter(|_| blueprint.command.is_none());
    let (claim, alias) = (Some(WORK_DIR.to_owned()), blueprint.work_dir_alias.clone());
    let program = Program { argv, directory, user: set(config.user), claim, alias, stop_signal };

    let exposed = config.exposed_ports.filter(|_| named).unwrap_or_default();
    let mut exposed_ports: Vec<_> =
        exposed.iter().filter_map(|port| port.trim_end_matches("/tcp").parse().ok()).collect();
    exposed_ports.sort_unstable();

    let image = image.id.ok_or_else(|| BackendError::Failed("Docker gave no id for the image".to_owned()))?;
    let details = Details { image, reference: reference.to_owned(), limits, base: None, is_tenants }.to_json()?;
    Ok(Provision { work_dir: WORK_DIR.to_owned(), program, exposed_ports, details })
}

/// The same root, with the blueprint's command if it has one.
pub(super) fn keep(kept: &Provision, blueprint: &Blueprint, limits: Limits) -> Result<Provision> {
    let mut program = kept.program.clone();
    if let Some(argv) = blueprint.command.clone() {
        program = Program { argv, directory: WORK_DIR.to_owned(), stop_signal: None, ..program };
    }
    program.alias = blueprint.work_dir_alias.clone().or(program.alias);
    Ok(Provision { program, details: Details { limits, ..Details::of(kept)? }.to_json()?, ..kept.clone() })
}

/// The volumes at the `restored` paths start empty, and not with what the image has there.
pub(super) async fn create(
    docker: &bollard::Docker,
    id: SandboxId,
    details: &Details,
    folders: &Folders,
    network: &str,
    installation: &str,
    restored: &[&str],
) -> Result<()> {
    let labels = map([(SANDBOX_LABEL, &id.to_string()), (INSTALLATION_LABEL, installation)]);
    let bind = |source: PathBuf, target: &str, read_only| Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into_owned()),
        target: Some(target.to_owned()),
        read_only: Some(read_only),
        ..Mount::default()
    };
    let volume = |target: &str| Mount {
        typ: Some(MountType::VOLUME),
        source: (target == WORK_DIR).then(|| name(id)),
        target: Some(target.to_owned()),
        volume_options: Some(MountVolumeOptions {
            labels: Some(labels.clone()),
            no_copy: Some(restored.contains(&target)),
            ..Default::default()
        }),
        ..Mount::default()
    };
    let mut mounts =
        vec![bind(folders.agent_program(), AGENT_PROGRAM, true), bind(folders.channel(id), CHANNEL, false)];
    mounts.extend(restored.iter().copied().filter(|path| *path != WORK_DIR).chain([WORK_DIR]).map(volume));
    let limits = details.limits;
    #[expect(clippy::cast_possible_truncation, reason = "the API allows at most 16 CPUs")]
    let cpu_quota = limits.cpus.map(|cpus| (cpus * CPU_PERIOD_MICROS as f64).round() as i64);
    let host_config = HostConfig {
        mounts: Some(mounts),
        network_mode: Some(network.to_owned()),
        cap_drop: strings(["ALL"]),
        cap_add: strings(CAPABILITIES),
        security_opt: strings(["no-new-privileges"]),
        init: Some(false),
        pids_limit: limits.pids.map(i64::from),
        memory: limits.memory_mb.map(|megabytes| i64::from(megabytes) << 20),
        cpu_period: cpu_quota.and(Some(CPU_PERIOD_MICROS)),
        cpu_quota,
        // The engine's default log grows until the disk is full.
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".to_owned()),
            config: Some(map([("max-size", "5m"), ("max-file", "2")])),
        }),
        ..HostConfig::default()
    };
    let body = ContainerCreateBody {
        image: Some(details.image.clone()),
        entrypoint: strings([AGENT_PROGRAM]),
        cmd: strings([CHANNEL]),
        user: Some("0:0".to_owned()),
        stop_signal: Some("SIGTERM".to_owned()),
        // A health check would hang in a frozen container, and call it unhealthy.
        healthcheck: Some(HealthConfig { test: strings(["NONE"]), ..HealthConfig::default() }),
        labels: Some(labels),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    };
    let options = CreateContainerOptions { name: Some(name(id)), ..Default::default() };
    docker.create_container(Some(options), body).await.map(drop).map_err(failed("create the container"))
}

fn strings<const N: usize>(items: [&str; N]) -> Option<Vec<String>> {
    Some(items.map(str::to_owned).into())
}

pub(super) fn map<const N: usize>(pairs: [(&str, &str); N]) -> HashMap<String, String> {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}
