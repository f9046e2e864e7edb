use super::{Store, StoreError, from_json, json};
use crate::{Account, Snapshot, SnapshotId};

impl Store {
    pub(crate) async fn save_snapshot(&self, snapshot: &Snapshot) -> Result<(), StoreError> {
        let query = sqlx::query(
            "INSERT INTO snapshots (id, account, snapshot) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET snapshot = $3",
        );
        let query = query.bind(snapshot.id.to_string()).bind(snapshot.owner.account.to_string()).bind(json(snapshot));
        Ok(query.execute(&self.pool).await.map(drop)?)
    }

    pub(crate) async fn snapshot(&self, id: SnapshotId) -> Result<Option<Snapshot>, StoreError> {
        let query = sqlx::query_scalar("SELECT snapshot FROM snapshots WHERE id = $1").bind(id.to_string());
        let text: Option<String> = query.fetch_optional(&self.pool).await?;
        Ok(text.as_deref().map(from_json).transpose()?)
    }

    /// An account's, or everyone's.
    pub(crate) async fn snapshots(&self, account: Option<&Account>) -> Result<Vec<Snapshot>, StoreError> {
        let query = match account {
            Some(account) => {
                sqlx::query_scalar("SELECT snapshot FROM snapshots WHERE account = $1").bind(account.to_string())
            }
            None => sqlx::query_scalar("SELECT snapshot FROM snapshots"),
        };
        let texts: Vec<String> = query.fetch_all(&self.pool).await?;
        Ok(texts.iter().map(|text| from_json(text)).collect::<Result<_, _>>()?)
    }

    pub(crate) async fn delete_snapshot(&self, id: SnapshotId) -> Result<(), StoreError> {
        Ok(sqlx::query("DELETE FROM snapshots WHERE id = $1")
            .bind(id.to_string())
            .execute(&self.pool)
            .await
            .map(drop)?)
    }
}
