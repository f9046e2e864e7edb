//! A snapshot is a commit of the container's root, and a tar of each volume, which a commit leaves out.
//!
//! The engine removes an image with its last tag. So a snapshot has one, and so has each sandbox that is made from it.

use std::path::{Path, PathBuf};

use bollard::models::ContainerConfig;
use bollard::query_parameters::{
    CommitContainerOptions, DownloadFromContainerOptions, InspectContainerOptions, RemoveImageOptions, TagImageOptions,
    UploadToContainerOptions,
};
use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio_util::io::ReaderStream;
use wakegate_lifecycle::backend::{Provision, Result, Saved};
use wakegate_lifecycle::{SandboxId, SnapshotId};

use super::container::{self, Details, WORK_DIR};
use super::engine::{failed, found};
use super::image;
use crate::shelf::{Shelf, damaged};

pub(super) const REPOSITORY: &str = "wakegate-snapshot";

pub(super) async fn take(
    docker: &bollard::Docker,
    id: SandboxId,
    provision: &Provision,
    name: SnapshotId,
    mut shelf: Shelf,
) -> Result<Saved> {
    let (container, details) = (container::name(id), Details::of(provision)?);
    let inspected = docker.inspect_container(&container, Some(InspectContainerOptions { size: true })).await;
    let inspected = inspected.map_err(failed("inspect the container"))?;
    shelf.count(inspected.size_rw.unwrap_or(0).unsigned_abs())?;
    // It is frozen already, perhaps without the engine's knowledge, and the two ways must never be mixed.
    let options = CommitContainerOptions {
        container: Some(container.clone()),
        repo: Some(REPOSITORY.to_owned()),
        tag: Some(name.to_string()),
        pause: false,
        ..Default::default()
    };
    let image =
        docker.commit_container(options, ContainerConfig::default()).await.map_err(failed("commit the container"))?.id;
    let provision = Provision {
        details: Details { image, base: Some(details.first_image().to_owned()), ..details }.to_json()?,
        ..provision.clone()
    };

    let volumes = inspected.mounts.unwrap_or_default().into_iter().filter(|mount| mount.name.is_some());
    let (volumes, docker) = (Vec::from_iter(volumes.filter_map(|mount| mount.destination)), docker.clone());
    let save = move || {
        for path in volumes {
            let mut tar =
                docker.download_from_container(&container, Some(DownloadFromContainerOptions { path: path.clone() }));
            shelf.put(&path, |to| {
                while let Some(bytes) = Handle::current().block_on(tar.next()) {
                    to.write_all(&bytes.map_err(failed("read a volume"))?)?;
                }
                Ok(())
            })?;
        }
        shelf.finish(provision)
    };
    tokio::task::spawn_blocking(save).await.map_err(std::io::Error::from)?
}

/// The volumes of the image that the snapshot has files for, each with its tar, outer ones first.
pub(super) async fn volumes(
    docker: &bollard::Docker,
    details: &Details,
    folder: &Path,
) -> Result<Vec<(String, PathBuf)>> {
    let config = image::local(docker, &details.image).await?.ok_or_else(damaged)?.config.unwrap_or_default();
    let declared = config.volumes.unwrap_or_default().into_iter().map(|path| format!("/{}", path.trim_matches('/')));
    let paths = std::collections::BTreeSet::from_iter(declared.chain([WORK_DIR.to_owned()]));
    let saved = Vec::from_iter(paths.into_iter().filter_map(|path| {
        let tar = folder.join(Shelf::file_name(&path));
        tar.exists().then_some((path, tar))
    }));
    if saved.iter().any(|(path, _)| path == WORK_DIR) { Ok(saved) } else { Err(damaged()) }
}

/// Fills the volumes of a container that has not been started.
pub(super) async fn restore(docker: &bollard::Docker, id: SandboxId, volumes: Vec<(String, PathBuf)>) -> Result<()> {
    for (path, tar) in volumes {
        let parent = path.rsplit_once('/').map(|(parent, _)| format!("{parent}/")).unwrap_or_default();
        let tar = ReaderStream::with_capacity(tokio::fs::File::open(tar).await?, 256 << 10);
        let options = UploadToContainerOptions { path: parent, ..Default::default() };
        let uploaded =
            docker.upload_to_container(&container::name(id), Some(options), bollard::body_try_stream(tar)).await;
        uploaded.map_err(failed("fill a volume"))?;
    }
    Ok(())
}

pub(super) async fn tag(docker: &bollard::Docker, image: &str, holder: impl ToString) -> Result<()> {
    let options = TagImageOptions { repo: Some(REPOSITORY.to_owned()), tag: Some(holder.to_string()) };
    docker.tag_image(image, Some(options)).await.map_err(failed("tag the image"))
}

pub(super) async fn untag(docker: &bollard::Docker, holder: impl ToString) -> Result<()> {
    let name = format!("{REPOSITORY}:{}", holder.to_string());
    let removed =
        docker.remove_image(&name, Some(RemoveImageOptions { force: true, ..Default::default() }), None).await;
    found(removed).map(drop).map_err(failed("remove the snapshot's image"))
}
