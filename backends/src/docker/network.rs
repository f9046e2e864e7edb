//! The bridge that sandboxes share. It leads out, but not from one container to another.

use std::collections::HashMap;

use bollard::models::{NetworkConnectRequest, NetworkCreateRequest, NetworkDisconnectRequest};
use bollard::query_parameters::ListNetworksOptions;
use wakegate_lifecycle::backend::{BackendError, Result};

use super::container::map;
use super::engine::{failed, found};

const CONTAINERS_MAY_TALK: &str = "com.docker.network.bridge.enable_icc";

pub(super) struct Network {
    name: String,
    creating: tokio::sync::Mutex<()>,
}

impl Network {
    pub(super) fn new(name: String) -> Self {
        Self { name, creating: tokio::sync::Mutex::new(()) }
    }

    /// The network's id. Names are no good for attaching: older engines let two networks share one.
    pub(super) async fn ensure(&self, docker: &bollard::Docker) -> Result<String> {
        let _turn = self.creating.lock().await;
        if let Some(id) = self.existing(docker).await? {
            return Ok(id);
        }
        let request = NetworkCreateRequest {
            name: self.name.clone(),
            driver: Some("bridge".to_owned()),
            options: Some(map([(CONTAINERS_MAY_TALK, "false")])),
            ..NetworkCreateRequest::default()
        };
        match docker.create_network(request).await {
            Ok(created) => Ok(created.id),
            // Another server on this engine may have been quicker.
            Err(error) => self.existing(docker).await?.ok_or_else(|| failed("create the network")(error)),
        }
    }

    /// For a stopped container whose network was removed.
    pub(super) async fn reattach(&self, docker: &bollard::Docker, container: &str) -> Result<()> {
        let id = self.ensure(docker).await?;
        let inspected = docker.inspect_container(container, None).await.map_err(failed("inspect the container"))?;
        for old in inspected.network_settings.and_then(|settings| settings.networks).unwrap_or_default().into_keys() {
            let leave = NetworkDisconnectRequest { container: container.to_owned(), force: Some(true) };
            docker.disconnect_network(&old, leave).await.map_err(failed("detach the container"))?;
        }
        let join = NetworkConnectRequest { container: container.to_owned(), ..Default::default() };
        docker.connect_network(&id, join).await.map_err(failed("attach the container"))
    }

    pub(super) async fn remove(&self, docker: &bollard::Docker) -> Result<()> {
        found(docker.remove_network(&self.name).await).map(drop).map_err(failed("remove the network"))
    }

    async fn existing(&self, docker: &bollard::Docker) -> Result<Option<String>> {
        let filters = Some(HashMap::from([("name".to_owned(), vec![self.name.clone()])]));
        let similar =
            docker.list_networks(Some(ListNetworksOptions { filters })).await.map_err(failed("list networks"))?;
        let Some(network) = similar.into_iter().find(|network| network.name.as_ref() == Some(&self.name)) else {
            return Ok(None);
        };
        let isolates =
            network.options.unwrap_or_default().get(CONTAINERS_MAY_TALK).is_some_and(|value| value == "false");
        if !isolates || network.driver.as_deref() != Some("bridge") {
            return Err(BackendError::Unavailable(format!(
                "the Docker network {:?} lets containers reach each other. Remove it, or set `network` under \
                 [backends.docker] to a new name",
                self.name
            )));
        }
        Ok(network.id)
    }
}
