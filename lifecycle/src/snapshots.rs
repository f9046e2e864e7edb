//! Copies of a sandbox's files. They outlive it, and whatever is made from one no longer needs it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::backend::Saved;
use crate::sandboxes::Services;
use crate::{Account, Error, Owner, Record, SandboxId, SnapshotId, Timestamp};

const MAX_PER_ACCOUNT: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub owner: Owner,
    pub sandbox: SandboxId,
    pub sandbox_name: String,
    pub backend: String,
    pub image: Option<String>,
    pub label: Option<String>,
    pub status: SnapshotStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// Made for a fork or an update, and removed after it. Nobody sees it, and it counts against no quota.
    pub(crate) is_internal: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotStatus {
    Creating,
    Ready(Box<Saved>),
    Failed(String),
}

pub struct Snapshots(pub(crate) Arc<Services>);

#[derive(Default)]
pub(crate) struct Ledger {
    /// How many operations are using each snapshot. None while it is being removed.
    users: Mutex<HashMap<SnapshotId, Option<usize>>>,
    /// Held from a look at the quota until the write that it allowed.
    accounting: tokio::sync::Mutex<()>,
}

/// A snapshot that cannot be deleted while this exists.
pub struct Pinned {
    pub snapshot: Snapshot,
    _pin: Pin,
}

struct Pin(Arc<Services>, SnapshotId);

impl Snapshot {
    pub(crate) fn of(record: &Record) -> Self {
        let now = Timestamp::now();
        Self {
            id: SnapshotId::generate(),
            owner: record.owner.clone(),
            sandbox: record.id,
            sandbox_name: record.name.clone(),
            backend: record.backend.clone(),
            image: record.image.clone(),
            label: None,
            status: SnapshotStatus::Creating,
            created_at: now,
            updated_at: now,
            expires_at: None,
            is_internal: false,
        }
    }

    pub fn saved(&self) -> Result<&Saved, Error> {
        match &self.status {
            SnapshotStatus::Ready(saved) => Ok(saved),
            _ => Err(Error::Unusable(format!("the snapshot {} is not ready", self.id))),
        }
    }

    pub(crate) fn require_backend(&self, backend: &str) -> Result<(), Error> {
        if self.backend != backend {
            return Err(Error::Unusable(format!("the snapshot is from the {} backend", self.backend)));
        }
        Ok(())
    }

    pub fn size_bytes(&self) -> u64 {
        self.saved().map_or(0, |saved| saved.bytes)
    }

    fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|at| at <= Timestamp::now())
    }

    fn is_visible_to(&self, owner: &Owner) -> bool {
        owner.covers(&self.owner) && !self.is_internal && !self.has_expired()
    }
}

impl Snapshots {
    pub fn quota_bytes(&self) -> u64 {
        self.0.settings.snapshot_quota
    }

    /// Newest first.
    pub async fn list(&self, owner: &Owner) -> Result<Vec<Snapshot>, Error> {
        let mut all = self.0.store.snapshots(Some(&owner.account)).await?;
        all.retain(|snapshot| snapshot.is_visible_to(owner));
        all.sort_by_key(|snapshot| std::cmp::Reverse((snapshot.created_at, snapshot.id)));
        Ok(all)
    }

    pub async fn get(&self, owner: &Owner, id: SnapshotId) -> Result<Pinned, Error> {
        let pin = self.pin(id)?;
        let snapshot = self.0.store.snapshot(id).await?.filter(|snapshot| snapshot.is_visible_to(owner));
        Ok(Pinned { snapshot: snapshot.ok_or(Error::NotFound("snapshot"))?, _pin: pin })
    }

    /// Leaving early cancels nothing.
    pub async fn delete(&self, pinned: Pinned) -> Result<(), Error> {
        let (this, id) = (Self(self.0.clone()), pinned.snapshot.id);
        let is_awaited =
            |sandbox: &Arc<crate::Sandbox>| sandbox.record().undo.is_some_and(|undo| undo.files == Some(id));
        let is_awaited = self.0.registry.all().iter().any(is_awaited);
        match self.0.ledger.users.lock().get_mut(&id) {
            Some(users @ Some(1)) if !is_awaited => *users = None,
            _ => return Err(Error::Conflict("the snapshot is in use; try again in a moment".to_owned())),
        }
        tokio::spawn(async move { this.remove(&{ pinned }.snapshot).await }).await?
    }

    /// Stores a snapshot that is about to be taken, if the account has room.
    pub(crate) async fn begin(&self, snapshot: Snapshot) -> Result<Pinned, Error> {
        for expired in self.of_account(&snapshot.owner.account).await?.into_iter().filter(Snapshot::has_expired) {
            if let Ok(pin) = self.pin(expired.id) {
                let _ = self.delete(Pinned { snapshot: expired, _pin: pin }).await;
            }
        }
        let _turn = self.0.ledger.accounting.lock().await;
        if !snapshot.is_internal {
            let all = self.of_account(&snapshot.owner.account).await?;
            if all
                .iter()
                .any(|other| other.sandbox == snapshot.sandbox && matches!(other.status, SnapshotStatus::Creating))
            {
                return Err(Error::Conflict("a snapshot of this sandbox is being taken already".to_owned()));
            }
            if all.len() >= MAX_PER_ACCOUNT {
                return Err(Error::Unusable(format!("an account has at most {MAX_PER_ACCOUNT} snapshots")));
            }
            self.check_room(&all, 1)?;
        }
        let pin = self.pin(snapshot.id)?;
        self.0.store.save_snapshot(&snapshot).await?;
        Ok(Pinned { snapshot, _pin: pin })
    }

    /// Stores how taking it went. A failure leaves no files, and of an internal snapshot nothing.
    pub(crate) async fn finish(&self, snapshot: &mut Snapshot, taken: Result<Saved, Error>) -> Result<(), Error> {
        snapshot.updated_at = Timestamp::now();
        let accept = async {
            let (saved, _turn) = (taken?, self.0.ledger.accounting.lock().await);
            if !snapshot.is_internal {
                self.check_room(&self.of_account(&snapshot.owner.account).await?, saved.bytes)?;
            }
            snapshot.status = SnapshotStatus::Ready(Box::new(saved));
            Ok::<_, Error>(self.0.store.save_snapshot(snapshot).await?)
        };
        let Err(error) = accept.await else { return Ok(()) };
        snapshot.status = SnapshotStatus::Failed(error.to_string());
        if snapshot.is_internal {
            self.discard(snapshot).await;
        } else {
            self.0.backend(&snapshot.backend)?.remove_snapshot(snapshot.id).await?;
            self.0.store.save_snapshot(snapshot).await?;
        }
        Err(error)
    }

    /// Removes an internal snapshot that has served. If that fails, a later sweep does it.
    pub(crate) async fn discard(&self, snapshot: &Snapshot) {
        if snapshot.is_internal
            && let Err(error) = self.remove(snapshot).await
        {
            tracing::warn!(snapshot = %snapshot.id, %error, "cannot remove a snapshot");
        }
    }

    /// Removes what has expired, and what a crash has left.
    pub(crate) async fn sweep(&self) -> Result<(), Error> {
        let is_idle = |id| !self.0.ledger.users.lock().contains_key(&id);
        for id in self.0.store.snapshots(None).await?.into_iter().map(|snapshot| snapshot.id).filter(|id| is_idle(*id))
        {
            // Read again, since it may have been finished meanwhile.
            let Some(mut snapshot) = self.0.store.snapshot(id).await? else { continue };
            if snapshot.is_internal || snapshot.has_expired() {
                match self.delete(Pinned { snapshot, _pin: self.pin(id)? }).await {
                    Ok(()) | Err(Error::Conflict(_)) => {}
                    Err(error) => tracing::warn!(snapshot = %id, %error, "cannot remove a snapshot"),
                }
            } else if matches!(snapshot.status, SnapshotStatus::Creating) {
                let _ = self.finish(&mut snapshot, Err(Error::ServerRestarted)).await;
            }
        }
        Ok(())
    }

    async fn remove(&self, snapshot: &Snapshot) -> Result<(), Error> {
        // Hidden first, so that a crash cannot leave it ready and without its files.
        self.0.store.save_snapshot(&Snapshot { is_internal: true, ..snapshot.clone() }).await?;
        self.0.backend(&snapshot.backend)?.remove_snapshot(snapshot.id).await?;
        Ok(self.0.store.delete_snapshot(snapshot.id).await?)
    }

    /// Those that count against the quota, which an expired one does until it is removed.
    pub async fn of_account(&self, account: &Account) -> Result<Vec<Snapshot>, Error> {
        Ok(self.0.store.snapshots(Some(account)).await?.into_iter().filter(|snapshot| !snapshot.is_internal).collect())
    }

    fn check_room(&self, all: &[Snapshot], bytes: u64) -> Result<(), Error> {
        if all.iter().map(Snapshot::size_bytes).sum::<u64>() + bytes > self.quota_bytes() {
            let quota = self.quota_bytes() >> 20;
            return Err(Error::Unusable(format!("the account's snapshots would pass its quota of {quota} MiB")));
        }
        Ok(())
    }

    fn pin(&self, id: SnapshotId) -> Result<Pin, Error> {
        *self.0.ledger.users.lock().entry(id).or_insert(Some(0)).as_mut().ok_or(Error::NotFound("snapshot"))? += 1;
        Ok(Pin(self.0.clone(), id))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut users = self.0.ledger.users.lock();
        match users.get_mut(&self.1) {
            Some(Some(count @ 2..)) => *count -= 1,
            _ => drop(users.remove(&self.1)),
        }
    }
}
