//! What is known of jobs outside their sandbox: that they began, and a copy of their last output and their end.

use sqlx::Row;
use sqlx::sqlite::SqliteRow;
use wakegate_agent::protocol::{JobId, Progress};
use wakegate_auth::Sealed;

use super::{Store, StoreError, from_json, json};
use crate::{SandboxId, Timestamp};

/// Past this many, a sandbox's jobs that have been over for longest are forgotten.
const KEPT_JOBS: i64 = 100;

pub(crate) struct JobRow {
    pub(crate) id: JobId,
    pub(crate) boot: String,
    pub(crate) started_at: Timestamp,
    pub(crate) command: Sealed,
    pub(crate) progress: Progress,
}

impl Store {
    /// Replaces a job of the same id, which `main` and `setup` have in every boot.
    pub(crate) async fn insert_job(&self, sandbox: SandboxId, job: &JobRow) -> Result<(), StoreError> {
        sqlx::query(
            "INSERT INTO jobs (sandbox, id, boot, started_at, updated_at, command, output_bytes)
             VALUES ($1, $2, $3, $4, $4, $5, 0)
             ON CONFLICT (sandbox, id) DO UPDATE
             SET boot = $3, started_at = $4, updated_at = $4, command = $5, output_bytes = 0, output = NULL, ending = NULL",
        )
        .bind(sandbox.to_string())
        .bind(job.id.to_string())
        .bind(&job.boot)
        .bind(job.started_at.0)
        .bind(&job.command.0)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub(crate) async fn update_job(
        &self,
        sandbox: SandboxId,
        (id, boot): (&JobId, &str),
        progress: Progress,
        output: &Sealed,
    ) -> Result<(), StoreError> {
        let (mut transaction, sandbox) = (self.pool.begin().await?, sandbox.to_string());
        sqlx::query(
            "UPDATE jobs SET ending = $4, output_bytes = $5, output = $6, updated_at = $7
             WHERE sandbox = $1 AND id = $2 AND boot = $3 AND ending IS NULL",
        )
        .bind(&sandbox)
        .bind(id.to_string())
        .bind(boot)
        .bind(progress.exit.as_ref().map(json))
        .bind(progress.output_bytes.cast_signed())
        .bind(&output.0)
        .bind(Timestamp::now().0)
        .execute(&mut *transaction)
        .await?;
        sqlx::query(
            "DELETE FROM jobs WHERE sandbox = $1 AND id LIKE 'job%' AND (ending IS NOT NULL OR boot <> $2) AND updated_at <
                 (SELECT updated_at FROM jobs WHERE sandbox = $1 ORDER BY updated_at DESC LIMIT 1 OFFSET $3)",
        )
        .bind(&sandbox)
        .bind(boot)
        .bind(KEPT_JOBS - 1)
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    /// All of them, newest first, or only the one named.
    pub(crate) async fn jobs(&self, sandbox: SandboxId, only: Option<&JobId>) -> Result<Vec<JobRow>, StoreError> {
        let query = sqlx::query(
            "SELECT id, boot, started_at, ending, output_bytes, command FROM jobs
             WHERE sandbox = $1 AND $2 IN (id, '') ORDER BY started_at DESC",
        );
        let query = query.bind(sandbox.to_string()).bind(only.map(JobId::to_string).unwrap_or_default());
        Ok(query.try_map(read).fetch_all(&self.pool).await?)
    }

    pub(crate) async fn job_output(&self, sandbox: SandboxId, id: &JobId) -> Result<Option<Sealed>, StoreError> {
        let query = sqlx::query_scalar("SELECT output FROM jobs WHERE sandbox = $1 AND id = $2");
        let query = query.bind(sandbox.to_string()).bind(id.to_string());
        let output: Option<Option<String>> = query.fetch_optional(&self.pool).await?;
        Ok(output.flatten().map(Sealed))
    }
}

fn read(row: SqliteRow) -> sqlx::Result<JobRow> {
    Ok(JobRow {
        id: JobId::parse(row.try_get("id")?).ok_or_else(|| sqlx::Error::Decode("not a job's id".into()))?,
        boot: row.try_get("boot")?,
        started_at: Timestamp(row.try_get("started_at")?),
        command: Sealed(row.try_get("command")?),
        progress: Progress {
            output_bytes: row.try_get::<i64, _>("output_bytes")?.cast_unsigned(),
            exit: row.try_get::<Option<&str>, _>("ending")?.map(from_json).transpose()?,
        },
    })
}
