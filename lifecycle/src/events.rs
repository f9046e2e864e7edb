//! What has happened to each sandbox. Events are written in batches, a moment later, so that no wake waits for a disk.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use sqlx::sqlite::SqliteRow;
use sqlx::{Row, SqlitePool};
use tokio::sync::{Notify, watch};

use crate::{Error, Owner, Record, SandboxId, Timestamp};

const BATCH_FOR: Duration = Duration::from_millis(50);
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

pub struct Events {
    pool: SqlitePool,
    unwritten: Mutex<Vec<(Owner, Event)>>,
    noted: Notify,
    writing: tokio::sync::Mutex<()>,
    written: watch::Sender<()>,
}

#[derive(Clone, Debug)]
pub struct Event {
    /// Counts up within an account.
    pub number: i64,
    pub sandbox: String,
    pub kind: String,
    pub detail: Value,
    pub at: Timestamp,
}

impl Events {
    pub(crate) fn start(pool: SqlitePool) -> Arc<Self> {
        let (unwritten, noted, writing, written) = Default::default();
        let events = Arc::new(Self { pool, unwritten, noted, writing, written });
        let writer = events.clone();
        tokio::spawn(async move {
            loop {
                writer.noted.notified().await;
                tokio::time::sleep(BATCH_FOR).await;
                writer.flush().await;
            }
        });
        events
    }

    pub(crate) fn note(&self, record: &Record, kind: &str, detail: Value) {
        let event =
            Event { number: 0, sandbox: record.id.to_string(), kind: kind.to_owned(), detail, at: Timestamp::now() };
        self.unwritten.lock().push((record.owner.clone(), event));
        self.noted.notify_one();
    }

    /// Returns once all that has been noted is written. Leaving early cancels nothing.
    pub async fn flush(self: &Arc<Self>) {
        let events = self.clone();
        let write = async move {
            if let Err(error) = events.write().await {
                tracing::warn!(%error, "cannot store events");
            }
        };
        let _ = tokio::spawn(write).await;
    }

    async fn write(&self) -> sqlx::Result<()> {
        let _turn = self.writing.lock().await;
        let batch = std::mem::take(&mut *self.unwritten.lock());
        if batch.is_empty() {
            return Ok(());
        }
        let mut transaction = self.pool.begin().await?;
        for (owner, event) in batch {
            sqlx::query(
                "INSERT INTO events (account, number, project, sandbox, kind, detail, happened_at)
                 VALUES ($1, (SELECT COALESCE(MAX(number), 0) + 1 FROM events WHERE account = $1), $2, $3, $4, $5, $6)",
            )
            .bind(owner.account.to_string())
            .bind(owner.project_number())
            .bind(event.sandbox)
            .bind(event.kind)
            .bind(event.detail.to_string())
            .bind(event.at.0)
            .execute(&mut *transaction)
            .await?;
        }
        transaction.commit().await?;
        self.written.send_replace(());
        Ok(())
    }

    /// Newest first.
    pub async fn of_sandbox(self: &Arc<Self>, id: SandboxId, limit: u32) -> Result<Vec<Event>, Error> {
        self.flush().await;
        let query = sqlx::query("SELECT * FROM events WHERE sandbox = $1 ORDER BY number DESC LIMIT $2");
        Ok(query.bind(id.to_string()).bind(i64::from(limit)).try_map(read).fetch_all(&self.pool).await?)
    }

    /// The number of the account's newest event.
    pub async fn newest(self: &Arc<Self>, owner: &Owner) -> Result<i64, Error> {
        self.flush().await;
        let query = sqlx::query_scalar("SELECT COALESCE(MAX(number), 0) FROM events WHERE account = $1");
        Ok(query.bind(owner.account.to_string()).fetch_one(&self.pool).await?)
    }

    /// The owner's next events, oldest first. With `wait`, there is at least one.
    pub async fn after(&self, owner: &Owner, number: i64, wait: bool) -> Result<Vec<Event>, Error> {
        let mut written = self.written.subscribe();
        loop {
            let query = sqlx::query(
                "SELECT * FROM events WHERE account = $1 AND number > $2 AND ($3 = 0 OR project = $3)
                 ORDER BY number LIMIT 500",
            );
            let query = query.bind(owner.account.to_string()).bind(number).bind(owner.project_number().unwrap_or(0));
            let events = query.try_map(read).fetch_all(&self.pool).await?;
            if !events.is_empty() || !wait || written.changed().await.is_err() {
                return Ok(events);
            }
        }
    }

    /// An account's newest event stays, so that its numbers go on from there.
    pub(crate) async fn forget_old(&self) -> Result<(), Error> {
        let query = sqlx::query(
            "DELETE FROM events WHERE happened_at < $1
             AND number < (SELECT MAX(number) FROM events AS own WHERE own.account = events.account)",
        );
        Ok(query.bind(Timestamp::now().minus(KEPT_FOR).0).execute(&self.pool).await.map(drop)?)
    }
}

fn read(row: SqliteRow) -> sqlx::Result<Event> {
    Ok(Event {
        number: row.try_get("number")?,
        sandbox: row.try_get("sandbox")?,
        kind: row.try_get("kind")?,
        detail: crate::store::from_json(row.try_get("detail")?)?,
        at: Timestamp(row.try_get("happened_at")?),
    })
}
