//! Taking snapshots. A running sandbox is frozen for as long as that takes, so its files agree and its processes live.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::Sandbox;
use crate::state::Effect;
use crate::{Error, Pinned, Snapshot, Snapshots, State, Timestamp};

impl Sandbox {
    /// Returns the snapshot as it is stored at first, and what completes once it is ready. That need not be awaited.
    pub async fn snapshot(
        self: &Arc<Self>,
        label: Option<String>,
        lifetime: Option<Duration>,
    ) -> Result<(Snapshot, impl Future<Output = Result<Snapshot, Error>> + use<>), Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let record = sandbox.record.load_full();
            if !record.state.has_files() {
                return Err(Error::WrongState(record.state));
            }
            let expires_at = lifetime.map(|lifetime| Timestamp::now().plus(lifetime));
            let pinned = sandbox.snapshots().begin(Snapshot { label, expires_at, ..Snapshot::of(&record) }).await?;
            let (begun, taker) = (pinned.snapshot.clone(), sandbox.clone());
            Ok((begun, sandbox.detached(async move { Ok(taker.take(pinned).await?.snapshot) })))
        })
        .await
    }

    /// An internal snapshot, for the caller to discard. Must not be cancelled.
    pub(crate) async fn copy_files(self: &Arc<Self>) -> Result<Pinned, Error> {
        self.take(self.begin_internal().await?).await
    }

    async fn take(self: &Arc<Self>, mut pinned: Pinned) -> Result<Pinned, Error> {
        let mut version = self.turn.lock().await;
        let hold_still = async {
            let record = self.settled(&mut version).await?;
            if record.state == State::Running {
                self.shut_and_drain().await;
                self.run_effect(&record, Effect::Freeze).await?;
            }
            Ok(record)
        };
        let record = match hold_still.await {
            Ok(record) => record,
            Err(error) => {
                self.reopen_if_running();
                return self.snapshots().finish(&mut pinned.snapshot, Err(error)).await.map(|()| pinned);
            }
        };
        let taken = self.save_files(pinned).await;
        if record.state == State::Running {
            match self.run_effect(&record, Effect::Thaw).await {
                Ok(()) => self.reopen_if_running(),
                Err(_) => self.reconcile(&mut version).await?,
            }
        }
        taken
    }

    /// For the holder of the lifecycle lock, who has seen to it that nothing writes.
    pub(super) async fn save_files(&self, mut pinned: Pinned) -> Result<Pinned, Error> {
        let (record, snapshots, snapshot) = (self.record.load_full(), self.snapshots(), &mut pinned.snapshot);
        snapshot.image.clone_from(&record.image);
        let saved = self.backend()?.snapshot(record.id, &record.provision, snapshot.id, snapshots.quota_bytes()).await;
        let outcome = snapshots.finish(snapshot, saved.map_err(Error::from)).await;
        if !snapshot.is_internal {
            let kind = if outcome.is_ok() { "snapshot_created" } else { "snapshot_failed" };
            self.note(kind, json!({ "snapshot": snapshot.id }));
        }
        outcome.map(|()| pinned)
    }

    pub(super) async fn save_files_internally(&self) -> Result<Pinned, Error> {
        self.save_files(self.begin_internal().await?).await
    }

    async fn begin_internal(&self) -> Result<Pinned, Error> {
        let snapshot = Snapshot { is_internal: true, ..Snapshot::of(&self.record()) };
        self.snapshots().begin(snapshot).await
    }

    pub(super) fn snapshots(&self) -> Snapshots {
        Snapshots(self.services.clone())
    }
}
