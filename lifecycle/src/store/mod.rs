//! The records of sandboxes, in an embedded SQLite database. No request waits for it.

mod deletions;
mod jobs;
mod snapshots;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow};
use sqlx::{ConnectOptions, Row, SqlSafeStr, Sqlite, SqlitePool};
use wakegate_auth::{Keys, PasswordHash, Sealed};

pub use self::deletions::Receipt;
pub(crate) use self::jobs::JobRow;
use crate::{
    Access, Account, Class, Depth, Error, Gate, Owner, PreviewRules, Recipe, Record, Rest, SandboxId, State, Timestamp,
};

/// In order. Add to the end, and never edit one that was released.
const MIGRATIONS: &[(&str, &str)] = &[
    ("sandboxes", include_str!("../../migrations/0001_sandboxes.sql")),
    ("rest", include_str!("../../migrations/0002_rest.sql")),
    ("accounts", include_str!("../../migrations/0003_accounts.sql")),
];

#[derive(Clone)]
pub struct Store {
    pub(crate) pool: SqlitePool,
}

/// What no other sandbox of the account may have.
#[derive(Default)]
pub(crate) struct Claims {
    pub(crate) name: Option<String>,
    pub(crate) retry: Option<String>,
}

/// The version of a row that its holder last read or wrote.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Version(i64);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the store was written by a newer Wakegate (format {0}); upgrade this one")]
    TooNew(i64),
    #[error("cannot migrate the store: {0}")]
    Migration(MigrateError),
    #[error("the store was made with another server secret; restore the secret file that belongs to it")]
    WrongSecret,
    #[error("the stored sandbox {sandbox} has a damaged {column}")]
    Damaged { sandbox: String, column: &'static str },
    #[error("the sandbox's record was changed by someone else")]
    Conflict,
}

impl Store {
    /// Opens or makes the database, and brings it to the current format.
    pub async fn open(path: &Path, keys: &Keys) -> Result<Self, StoreError> {
        // `synchronous` stays at FULL, so that what was acknowledged survives a power cut.
        let options =
            SqliteConnectOptions::new().filename(path).create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
        // Rows come from another thread. With little room for them, a large load spends its time waking that.
        let options = options.disable_statement_logging().row_buffer_size(1024);
        // SQLite has one writer, and a queue for the connection is fairer than its lock.
        let pool = SqlitePoolOptions::new().max_connections(1).idle_timeout(None).max_lifetime(None);
        let store = Self { pool: pool.test_before_acquire(false).connect_with(options).await? };

        migrator(MIGRATIONS).run(&store.pool).await.map_err(|error| match error {
            MigrateError::VersionMissing(version) => StoreError::TooNew(version),
            error => StoreError::Migration(error),
        })?;

        sqlx::query("INSERT INTO settings (name, value) VALUES ('secret', $1) ON CONFLICT DO NOTHING")
            .bind(keys.public_name())
            .execute(&store.pool)
            .await?;
        let secret: String =
            sqlx::query_scalar("SELECT value FROM settings WHERE name = 'secret'").fetch_one(&store.pool).await?;
        if secret != keys.public_name() {
            return Err(StoreError::WrongSecret);
        }
        Ok(store)
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    pub(crate) async fn load(&self, mut take: impl FnMut(Record, Version)) -> Result<(), StoreError> {
        let mut rows = sqlx::query("SELECT * FROM sandboxes").fetch(&self.pool);
        let mut shared = Default::default();
        while let Some(row) = rows.try_next().await? {
            let (record, version) = read(&row, &mut shared)?;
            take(record, version);
        }
        Ok(())
    }

    pub(crate) async fn insert(&self, record: &Record, claims: &Claims) -> Result<(), Error> {
        let query = sqlx::query(
            "INSERT INTO sandboxes (id, version, state, depth, wakes, awake_until, ports, links, rules, access,
                 password_hash, password_hint, updated_at, asleep_since, keeps_processes,
                 image, idle_timeout_ms, limits, provision, env, labels, labels_revision, recipe, undo,
                 account, project, name, class, backend, created_at, name_claim, retry_claim)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20,
                 $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, $32)",
        );
        let query = bind_changing(query, record, Version::FIRST)
            .bind(record.owner.account.to_string())
            .bind(record.owner.project_number())
            .bind(&record.name)
            .bind(record.class.as_str())
            .bind(&record.backend)
            .bind(record.created_at.0)
            .bind(&claims.name)
            .bind(&claims.retry);
        query.execute(&self.pool).await.map(drop).map_err(Error::taken("a sandbox"))
    }

    /// Compare-and-set: writes only over `version`, and then advances it.
    pub(crate) async fn update(&self, record: &Record, version: &mut Version) -> Result<(), StoreError> {
        let query = sqlx::query(
            "UPDATE sandboxes SET state = $3, depth = $4, wakes = $5, awake_until = $6, ports = $7, links = $8,
                 rules = $9, access = $10, password_hash = $11, password_hint = $12, updated_at = $13,
                 asleep_since = $14, keeps_processes = $15, image = $16, idle_timeout_ms = $17, limits = $18,
                 provision = $19, env = $20, labels = $21, labels_revision = $22, recipe = $23, undo = $24,
                 version = version + 1
             WHERE id = $1 AND version = $2",
        );
        if bind_changing(query, record, *version).execute(&self.pool).await?.rows_affected() == 0 {
            return Err(StoreError::Conflict);
        }
        version.0 += 1;
        Ok(())
    }

    pub(crate) async fn named(&self, account: &Account, name: &str) -> Result<Vec<SandboxId>, StoreError> {
        let query = sqlx::query_scalar("SELECT id FROM sandboxes WHERE account = $1 AND name = $2");
        let ids: Vec<String> = query.bind(account.to_string()).bind(name).fetch_all(&self.pool).await?;
        Ok(ids.iter().filter_map(|id| SandboxId::parse(id)).collect())
    }

    pub(crate) async fn holder_of_retry(
        &self,
        account: &Account,
        claim: &str,
    ) -> Result<Option<SandboxId>, StoreError> {
        let query = sqlx::query_scalar("SELECT id FROM sandboxes WHERE account = $1 AND retry_claim = $2");
        let id: Option<String> = query.bind(account.to_string()).bind(claim).fetch_optional(&self.pool).await?;
        Ok(id.as_deref().and_then(SandboxId::parse))
    }
}

impl Version {
    pub(crate) const FIRST: Self = Self(1);
}

fn migrator(steps: &[(&'static str, &'static str)]) -> Migrator {
    let migrations = (1..).zip(steps).map(|(version, &(name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

type Statement<'q> = Query<'q, Sqlite, SqliteArguments>;

/// Binds `$1` to `$24`: the id and the version, then the columns that change in a sandbox's life.
fn bind_changing<'q>(query: Statement<'q>, record: &Record, version: Version) -> Statement<'q> {
    let password = record.gate.password.as_deref();
    query
        .bind(record.id.to_string())
        .bind(version.0)
        .bind(record.state.name())
        .bind(record.state.depth().map(Depth::as_str))
        .bind(i64::from(record.wakes))
        .bind(record.awake_until.map(|until| until.0))
        .bind(json(&record.ports))
        .bind(json(&record.gate.links))
        .bind(json(&*record.rules))
        .bind(record.gate.access.as_str())
        .bind(password.map(PasswordHash::encoded))
        .bind(password.map(PasswordHash::hint))
        .bind(record.updated_at.0)
        .bind(record.rest.map(|rest| rest.since.0))
        .bind(record.rest.is_some_and(|rest| rest.keeps_processes))
        .bind(record.image.clone())
        .bind(i64::try_from(record.idle_timeout.as_millis()).unwrap_or(i64::MAX))
        .bind(json(&record.limits))
        .bind(json(&*record.provision))
        .bind(record.env.0.clone())
        .bind(json(&record.labels))
        .bind(i64::from(record.labels_revision))
        .bind(json(&*record.recipe))
        .bind(json(&record.undo))
}

pub(crate) fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> sqlx::Result<T> {
    serde_json::from_str(text).map_err(|error| sqlx::Error::Decode(error.into()))
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("these types have only string keys")
}

/// Most sandboxes have the same rules and the same recipe, so equal texts are read once and held once.
#[derive(Default)]
struct Shared<T>(HashMap<String, Arc<T>>);

impl<T: serde::de::DeserializeOwned> Shared<T> {
    fn read(&mut self, text: &str) -> Option<Arc<T>> {
        if !self.0.contains_key(text) {
            self.0.insert(text.to_owned(), Arc::new(serde_json::from_str(text).ok()?));
        }
        self.0.get(text).cloned()
    }
}

fn read(
    row: &SqliteRow,
    (rules, recipes): &mut (Shared<PreviewRules>, Shared<Recipe>),
) -> Result<(Record, Version), StoreError> {
    let text = |column: &str| row.try_get::<&str, _>(column);
    let id = text("id")?;
    let damaged = |column| StoreError::Damaged { sandbox: id.chars().take(12).collect(), column };
    let password = Option::zip(row.try_get("password_hash")?, row.try_get("password_hint")?);
    let gate = Gate {
        access: Access::parse(text("access")?).ok_or_else(|| damaged("access"))?,
        password: password.map(|(hash, hint)| Arc::new(PasswordHash::from_stored(hash, hint))),
        links: serde_json::from_str(text("links")?).map_err(|_| damaged("links"))?,
    };
    let depth = row.try_get::<Option<&str>, _>("depth")?.and_then(Depth::parse);
    let (asleep_since, keeps_processes) =
        (row.try_get::<Option<i64>, _>("asleep_since")?, row.try_get("keeps_processes")?);
    let record = Record {
        id: SandboxId::parse(id).ok_or_else(|| damaged("id"))?,
        owner: Owner::stored(row.try_get("account")?, row.try_get("project")?),
        name: row.try_get("name")?,
        labels: serde_json::from_str(text("labels")?).map_err(|_| damaged("labels"))?,
        labels_revision: row
            .try_get::<i64, _>("labels_revision")?
            .try_into()
            .map_err(|_| damaged("labels_revision"))?,
        recipe: recipes.read(text("recipe")?).ok_or_else(|| damaged("recipe"))?,
        undo: serde_json::from_str(text("undo")?).map_err(|_| damaged("undo"))?,
        class: Class::parse(text("class")?).ok_or_else(|| damaged("class"))?,
        backend: row.try_get("backend")?,
        image: row.try_get("image")?,
        limits: serde_json::from_str(text("limits")?).map_err(|_| damaged("limits"))?,
        idle_timeout: Duration::from_millis(row.try_get::<i64, _>("idle_timeout_ms")?.unsigned_abs()),
        ports: serde_json::from_str(text("ports")?).map_err(|_| damaged("ports"))?,
        gate,
        rules: rules.read(text("rules")?).ok_or_else(|| damaged("rules"))?,
        awake_until: row.try_get::<Option<i64>, _>("awake_until")?.map(Timestamp),
        state: State::parse(text("state")?, depth).ok_or_else(|| damaged("state"))?,
        rest: asleep_since.map(|since| Rest { since: Timestamp(since), keeps_processes }),
        wakes: row.try_get::<i64, _>("wakes")?.try_into().map_err(|_| damaged("wakes"))?,
        created_at: Timestamp(row.try_get("created_at")?),
        updated_at: Timestamp(row.try_get("updated_at")?),
        provision: Arc::new(serde_json::from_str(text("provision")?).map_err(|_| damaged("provision"))?),
        env: Sealed(row.try_get("env")?),
    };
    Ok((record, Version(row.try_get("version")?)))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use wakegate_auth::ServerSecret;

    use super::*;
    use crate::{Limits, Port};

    fn record() -> Record {
        Record {
            id: SandboxId::generate(),
            name: "'; DROP TABLE sandboxes; --".into(),
            owner: Owner::stored("team".into(), Some(7)),
            labels: [("a".into(), "b".into())].into(),
            labels_revision: 2,
            recipe: Arc::new(Recipe { setup: Some(vec!["make".into()]), ..Default::default() }),
            undo: Some(crate::record::Undo { files: Some(crate::SnapshotId::generate()) }),
            class: Class::Workspace,
            backend: "docker".into(),
            image: Some("node:26".into()),
            limits: Limits { cpus: Some(0.5), memory_mb: None, pids: Some(9) },
            idle_timeout: Duration::from_secs(61),
            ports: vec![Port::MAX],
            gate: Gate {
                access: Access::Links,
                password: Some(Arc::new(PasswordHash::from_stored("1$hash".into(), "hint".into()))),
                links: vec![crate::ShareLink::new(
                    &wakegate_auth::LinkToken::generate(),
                    Port::MIN,
                    Timestamp(8),
                    true,
                )],
            },
            rules: Arc::new(PreviewRules {
                allowed_networks: vec!["192.0.2.0/24".parse().unwrap()],
                ..Default::default()
            }),
            awake_until: Some(Timestamp(7)),
            state: State::Parked(Depth::Stopped),
            rest: Some(Rest { since: Timestamp(4), keeps_processes: true }),
            wakes: 3,
            created_at: Timestamp(5),
            updated_at: Timestamp(6),
            provision: Arc::default(),
            env: Sealed("sealed".into()),
        }
    }

    async fn only_row(store: &Store) -> (Record, Version) {
        let mut rows = Vec::new();
        store.load(|record, version| rows.push((record, version))).await.unwrap();
        assert_eq!(rows.len(), 1);
        rows.remove(0)
    }

    #[tokio::test]
    async fn a_record_comes_back_whole_and_a_stale_update_is_refused() {
        let (folder, keys) = (tempfile::tempdir().unwrap(), Keys::new(&ServerSecret::generate()));
        let store = Store::open(&folder.path().join("db"), &keys).await.unwrap();
        let record = record();
        store.insert(&record, &Claims::default()).await.unwrap();

        let (loaded, mut version) = only_row(&store).await;
        assert_eq!((loaded.id, format!("{loaded:?}")), (record.id, format!("{record:?}")));
        assert_eq!(loaded.gate.password.as_ref().map(|hash| (hash.encoded(), hash.hint())), Some(("1$hash", "hint")));
        let mut stale = version;
        store.update(&record, &mut version).await.unwrap();
        assert_matches!(store.update(&record, &mut stale).await, Err(StoreError::Conflict));
    }

    #[tokio::test]
    async fn a_sleeper_in_the_first_format_opens_and_keeps_its_processes() {
        let (folder, keys) = (tempfile::tempdir().unwrap(), Keys::new(&ServerSecret::generate()));
        let path = folder.path().join("db");
        let old = SqlitePool::connect_with(SqliteConnectOptions::new().filename(&path).create_if_missing(true));
        let old = old.await.unwrap();
        migrator(&MIGRATIONS[..1]).run(&old).await.unwrap();
        let row =
            "INSERT INTO sandboxes VALUES ($1, 'admin', 1, 'old', 'workspace', 'docker', NULL, 1, 5, '{}', $2, '',
                   'sleeping', 'frozen', 0, NULL, '[80]', '[]', '{}', 'public', NULL, NULL, 6)";
        let query = sqlx::query(row).bind(SandboxId::generate().to_string()).bind(json(&*record().provision));
        query.execute(&old).await.unwrap();
        old.close().await;

        let (loaded, _) = only_row(&Store::open(&path, &keys).await.unwrap()).await;
        assert_eq!((loaded.state, &loaded.owner), (State::Sleeping(Depth::Frozen), &Owner::admin()));
        assert_eq!(loaded.rest, Some(Rest { since: Timestamp(6), keeps_processes: true }));
    }

    #[tokio::test]
    async fn another_secret_or_a_newer_format_is_refused() {
        let (folder, keys) = (tempfile::tempdir().unwrap(), Keys::new(&ServerSecret::generate()));
        let path = folder.path().join("db");
        let store = Store::open(&path, &keys).await.unwrap();
        assert_matches!(
            Store::open(&path, &Keys::new(&ServerSecret::generate())).await.err(),
            Some(StoreError::WrongSecret)
        );

        let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                      VALUES (999, 'future', 1, x'00', 0)";
        sqlx::query(future).execute(&store.pool).await.unwrap();
        assert_matches!(Store::open(&path, &keys).await.err(), Some(StoreError::TooNew(999)));
    }
}
