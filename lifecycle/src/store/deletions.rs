//! A deletion's receipt. It is the stored intent while the deletion runs, and all that is left of the sandbox after.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Store, StoreError, from_json, json};
use crate::{Owner, Record, SandboxId, Timestamp};

const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub sandbox: SandboxId,
    pub owner: Owner,
    pub name: String,
    pub work_dir: String,
    pub created_at: Timestamp,
    pub requested_at: Timestamp,
    #[serde(skip)]
    pub finished_at: Option<Timestamp>,
}

impl Store {
    /// Frees the sandbox's name at once. Safe to repeat.
    pub(crate) async fn begin_deletion(&self, record: &Record) -> Result<(), StoreError> {
        let receipt = Receipt {
            sandbox: record.id,
            owner: record.owner.clone(),
            name: record.name.clone(),
            work_dir: record.provision.work_dir.clone(),
            created_at: record.created_at,
            requested_at: Timestamp::now(),
            finished_at: None,
        };
        let (mut transaction, id) = (self.pool.begin().await?, record.id.to_string());
        let insert = sqlx::query("INSERT INTO deletions (sandbox, receipt) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(&id).bind(json(&receipt)).execute(&mut *transaction).await?;
        let release = sqlx::query("UPDATE sandboxes SET name_claim = NULL, retry_claim = NULL WHERE id = $1");
        release.bind(&id).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn finish_deletion(&self, id: SandboxId) -> Result<(), StoreError> {
        let (mut transaction, id) = (self.pool.begin().await?, id.to_string());
        sqlx::query("DELETE FROM sandboxes WHERE id = $1").bind(&id).execute(&mut *transaction).await?;
        let finish = sqlx::query("UPDATE deletions SET finished_at = $2 WHERE sandbox = $1");
        finish.bind(&id).bind(Timestamp::now().0).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn receipt(&self, id: SandboxId) -> Result<Option<Receipt>, StoreError> {
        let query = sqlx::query_as("SELECT receipt, finished_at FROM deletions WHERE sandbox = $1");
        let row: Option<(String, Option<i64>)> = query.bind(id.to_string()).fetch_optional(&self.pool).await?;
        let Some((receipt, finished_at)) = row else { return Ok(None) };
        Ok(Some(Receipt { finished_at: finished_at.map(Timestamp), ..from_json(&receipt)? }))
    }

    pub(crate) async fn unfinished_deletions(&self) -> Result<Vec<SandboxId>, StoreError> {
        let query = sqlx::query_scalar("SELECT sandbox FROM deletions WHERE finished_at IS NULL");
        let ids: Vec<String> = query.fetch_all(&self.pool).await?;
        Ok(ids.iter().filter_map(|id| SandboxId::parse(id)).collect())
    }

    pub(crate) async fn forget_old_deletions(&self) -> Result<(), StoreError> {
        let query =
            sqlx::query("DELETE FROM deletions WHERE finished_at < $1").bind(Timestamp::now().minus(KEPT_FOR).0);
        Ok(query.execute(&self.pool).await.map(drop)?)
    }
}
