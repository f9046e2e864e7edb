//! Who owns things: accounts, their projects, their tokens, and their logins to image registries.

mod projects;
mod registries;
mod tokens;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;
use tokio::sync::watch;
use wakegate_auth::Verifier;

pub use self::projects::{Project, ProjectId, Repository};
pub use self::tokens::{Scope, Token};
use crate::{Error, Timestamp};

pub struct Accounts {
    pool: SqlitePool,
    verifier: Arc<Verifier>,
    revocations: watch::Sender<()>,
}

/// An account's name, which is also its id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Account(Box<str>);

/// What a thing belongs to, and also how far a token reaches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub account: Account,
    pub project: Option<ProjectId>,
}

impl Account {
    pub const RULE: &str = "1 to 63 letters, digits, dashes and underscores";

    /// The admin token's own.
    pub fn admin() -> Self {
        Self("admin".into())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let name = text.trim().to_ascii_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        (is_plain && (1..=63).contains(&name.len())).then(|| Self(name.into()))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Owner {
    pub fn admin() -> Self {
        Self { account: Account::admin(), project: None }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.account == other.account && self.project.is_none_or(|own| other.project == Some(own))
    }

    pub(crate) fn stored(account: String, project: Option<i32>) -> Self {
        Self { account: Account(account.into()), project: project.map(ProjectId) }
    }

    pub(crate) fn project_number(&self) -> Option<i32> {
        self.project.map(|project| project.0)
    }
}

impl Accounts {
    pub(crate) fn new(pool: SqlitePool, verifier: Arc<Verifier>) -> Self {
        Self { pool, verifier, revocations: watch::Sender::new(()) }
    }

    pub async fn create(&self, account: &Account) -> Result<(), Error> {
        let insert = sqlx::query("INSERT INTO accounts (name, created_at) VALUES ($1, $2)");
        let inserted = insert.bind(&*account.0).bind(Timestamp::now().0).execute(&self.pool).await;
        inserted.map(drop).map_err(Error::taken("an account"))
    }

    pub async fn all(&self) -> Result<Vec<Account>, Error> {
        let names = sqlx::query_scalar("SELECT name FROM accounts ORDER BY name").fetch_all(&self.pool).await?;
        Ok(names.into_iter().map(Account).collect())
    }

    pub async fn exists(&self, account: &Account) -> Result<bool, Error> {
        let found = sqlx::query("SELECT 1 FROM accounts WHERE name = $1").bind(&*account.0);
        Ok(found.fetch_optional(&self.pool).await?.is_some())
    }
}
