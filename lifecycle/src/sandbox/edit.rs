//! Changes to a sandbox's record other than its state. Each is stored before it takes effect, and wakes nothing.

use std::sync::Arc;
use std::time::Duration;

use wakegate_auth::{LinkId, LinkToken, Password, PasswordHash};

use super::Sandbox;
use crate::state::Event;
use crate::{Access, Error, Labels, Port, PreviewRules, Record, ShareLink, Timestamp};

pub struct NewLink {
    pub port: Port,
    pub lifetime: Duration,
    pub single_use: bool,
}

/// A setup can take many minutes, and an edit must not take effect long after its caller has given up.
const PATIENCE: Duration = Duration::from_secs(10);

type Edited = Result<Arc<Record>, Error>;

impl Sandbox {
    pub const MAX_PORTS: usize = 64;

    /// Gates the previews, and ends the sign-ins that an earlier password earned.
    pub async fn set_password(self: &Arc<Self>, password: Password) -> Edited {
        let hash = self.services.verifier.hash(password).await?;
        self.edit(Some("preview_password_set"), |record| {
            record.gate.set_password(hash);
            Ok(())
        })
        .await
    }

    pub(super) async fn hash_if_new(&self, password: Option<Password>) -> Result<Option<PasswordHash>, Error> {
        let Some(password) = password else { return Ok(None) };
        let (verifier, current) = (&self.services.verifier, self.record().gate.active_password().cloned());
        match current {
            Some(current) if verifier.is_same(current.clone(), password.clone()).await? => Ok(None),
            _ => Ok(Some(verifier.hash(password).await?)),
        }
    }

    /// Replaces them all, unless they have changed since `revision` was read.
    pub async fn set_labels(self: &Arc<Self>, labels: Labels, revision: Option<u32>) -> Edited {
        self.edit(Some("labels_changed"), move |record| {
            if revision.is_some_and(|seen| seen != record.labels_revision) {
                return Err(Error::Conflict(format!("labelsRevision: it is {} by now", record.labels_revision)));
            }
            record.relabel(labels);
            Ok(())
        })
        .await
    }

    pub async fn clear_password(self: &Arc<Self>) -> Edited {
        self.edit(Some("preview_password_cleared"), |record| {
            record.gate.clear_password();
            Ok(())
        })
        .await
    }

    pub async fn set_access(
        self: &Arc<Self>,
        access: Option<Access>,
        change: impl FnOnce(&mut PreviewRules) + Send + 'static,
    ) -> Edited {
        self.edit(Some("preview_access_changed"), move |record| {
            change(Arc::make_mut(&mut record.rules));
            access.map_or(Ok(()), |access| record.gate.set_access(access))
        })
        .await
    }

    /// Gives a port a link.
    pub async fn add_port(self: &Arc<Self>, port: Port) -> Result<(), Error> {
        if !self.record().ports.contains(&port) {
            self.edit(None, move |record| declare(record, port)).await?;
        }
        Ok(())
    }

    /// The token is not kept, so this is the only time that it can be had.
    pub async fn add_link(self: &Arc<Self>, wanted: NewLink) -> Result<(ShareLink, LinkToken), Error> {
        let token = LinkToken::generate();
        // A cookie's end is in whole seconds, and a link must not outlast the cookies that it earns.
        let expires_at = Timestamp(Timestamp::now().plus(wanted.lifetime + Duration::from_millis(999)).0 / 1000 * 1000);
        let link = ShareLink::new(&token, wanted.port, expires_at, wanted.single_use);
        let stored = link.clone();
        self.edit(Some("preview_share_link_created"), move |record| {
            declare(record, wanted.port).and_then(|()| record.gate.add_link(stored))
        })
        .await?;
        Ok((link, token))
    }

    pub async fn revoke_link(self: &Arc<Self>, id: LinkId) -> Edited {
        self.edit(Some("preview_share_link_revoked"), move |record| record.gate.revoke_link(id)).await
    }

    /// Uses up a single-use link. Of any number of callers, one succeeds.
    pub async fn spend_link(self: &Arc<Self>, id: LinkId) -> Edited {
        self.edit(None, move |record| record.gate.spend_link(id)).await
    }

    /// Moves the idle deadline out. It is the one edit that wakes a sleeping workspace.
    pub async fn extend(self: &Arc<Self>, extra: Duration) -> Edited {
        let sandbox = self.clone();
        self.detached(async move {
            let mut version = sandbox.urgent_turn().await;
            sandbox.apply(&mut version, Event::Traffic).await?;
            let awake_until = Some(sandbox.deadline().max(Timestamp::now()).plus(extra));
            let saved = sandbox.save(Record { awake_until, ..Record::clone(&sandbox.record()) }, &mut version).await?;
            sandbox.note("timeout_extended", serde_json::json!({ "extra_secs": extra.as_secs() }));
            Ok(saved)
        })
        .await
    }

    pub(super) async fn edit(
        self: &Arc<Self>,
        event: Option<&'static str>,
        change: impl FnOnce(&mut Record) -> Result<(), Error> + Send + 'static,
    ) -> Edited {
        let sandbox = self.clone();
        self.detached(async move {
            sandbox.refuse_if_doomed()?;
            let mut version = loop {
                match tokio::time::timeout(PATIENCE, sandbox.turn.lock()).await {
                    Ok(version) => break version,
                    Err(_) if sandbox.phase().is_some() => {
                        return Err(Error::Conflict(
                            "the sandbox is being created or updated; try again after".to_owned(),
                        ));
                    }
                    Err(_) => {}
                }
            };
            sandbox.refuse_if_doomed()?;
            let mut record = Record::clone(&sandbox.record());
            change(&mut record)?;
            let saved = sandbox.save(record, &mut version).await?;
            event.into_iter().for_each(|kind| sandbox.note(kind, serde_json::Value::Null));
            Ok(saved)
        })
        .await
    }

    pub(super) async fn save(&self, record: Record, version: &mut crate::store::Version) -> Edited {
        let record = Record { updated_at: Timestamp::now(), ..record };
        self.services.store.update(&record, version).await?;
        self.replace_record(record);
        Ok(self.record.load_full())
    }
}

fn declare(record: &mut Record, port: Port) -> Result<(), Error> {
    if !record.ports.contains(&port) {
        if record.ports.len() >= Sandbox::MAX_PORTS {
            return Err(Error::TooMany(Sandbox::MAX_PORTS, "ports"));
        }
        record.ports.push(port);
    }
    Ok(())
}
