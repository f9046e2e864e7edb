//! Deleting a sandbox. The fence goes up at once, without the lifecycle lock, and cuts short a creation or an update.

use std::sync::Arc;

use tokio::time::sleep;

use super::Sandbox;
use super::timers::RETRY_AFTER;
use crate::{Action, Error, Record, State};

impl Sandbox {
    /// Returns once the deletion is stored. It goes on in the background until it has succeeded.
    pub async fn delete(self: &Arc<Self>) -> Result<(), Error> {
        let sandbox = self.clone();
        self.detached(async move {
            let stored = sandbox.fence().await;
            tokio::spawn(sandbox.destroy_eventually());
            stored
        })
        .await
    }

    pub(crate) async fn destroy_eventually(self: Arc<Self>) {
        while let Err(error) = self.act(Action::Destroy).await {
            tracing::warn!(sandbox = ?self.record().id, %error, "cannot destroy a sandbox");
            sleep(RETRY_AFTER).await;
        }
    }

    pub(super) async fn fence(&self) -> Result<(), Error> {
        self.doom();
        Ok(self.services.store.begin_deletion(&self.record.load_full()).await?)
    }

    /// From now on, `replace_record` lets no other state in.
    pub(crate) fn doom(&self) {
        self.record.rcu(|record| match record.state {
            State::Destroyed => record.clone(),
            _ => Arc::new(Record::clone(record).moved_to(State::Destroying)),
        });
        self.door.shut();
        self.announce_revision();
    }

    pub(super) fn refuse_if_doomed(&self) -> Result<(), Error> {
        match self.record().state {
            state if state.is_doomed() => Err(Error::WrongState(state)),
            _ => Ok(()),
        }
    }

    pub(super) fn unregister(&self) {
        self.volatile.lock().expiry_timer = None;
        self.services.registry.remove(&self.record());
    }
}
