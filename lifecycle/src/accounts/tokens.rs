use secrecy::ExposeSecret;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;
use wakegate_auth::ApiToken;

use super::{Account, Accounts, Owner};
use crate::{Error, Timestamp};

#[derive(Clone, Debug)]
pub struct Token {
    pub id: String,
    pub name: String,
    pub owner: Owner,
    pub scopes: Vec<Scope>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Read,
    Write,
    Exec,
    /// Seeding from a project's repository, with the project's credential.
    Repositories,
    /// The account's projects, tokens and registry logins.
    Manage,
}

impl Scope {
    pub const ALL: [Self; 5] = [Self::Read, Self::Write, Self::Exec, Self::Repositories, Self::Manage];

    /// `read`, `write` and `exec` need no prefix.
    pub fn parse(text: &str) -> Option<Self> {
        let is_named = |scope: &Self| scope.as_str() == text || scope.as_str().strip_prefix("sandboxes:") == Some(text);
        Self::ALL.into_iter().find(is_named)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "sandboxes:read",
            Self::Write => "sandboxes:write",
            Self::Exec => "sandboxes:exec",
            Self::Repositories => "git_repositories:read",
            Self::Manage => "account:manage",
        }
    }
}

impl Token {
    pub fn new(name: String, owner: Owner, scopes: Vec<Scope>, expires_at: Option<Timestamp>) -> Self {
        let id = format!("tok_{}", hex::encode(wakegate_auth::random_bytes::<8>()));
        Self { id, name, owner, scopes, created_at: Timestamp::now(), expires_at }
    }

    fn read(row: &SqliteRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            name: row.try_get("name")?,
            owner: Owner::stored(row.try_get("account")?, row.try_get("project")?),
            scopes: row.try_get::<&str, _>("scopes")?.split(' ').filter_map(Scope::parse).collect(),
            created_at: Timestamp(row.try_get("created_at")?),
            expires_at: row.try_get::<Option<i64>, _>("expires_at")?.map(Timestamp),
        })
    }
}

impl Accounts {
    /// The secret is not kept, so this is the only time that it can be had.
    pub async fn issue(&self, token: &Token) -> Result<ApiToken, Error> {
        let secret = ApiToken::generate();
        sqlx::query(
            "INSERT INTO tokens (id, digest, account, project, name, scopes, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        )
        .bind(&token.id)
        .bind(ApiToken::digest_of(secret.expose_secret()))
        .bind(&*token.owner.account.0)
        .bind(token.owner.project_number())
        .bind(&token.name)
        .bind(Vec::from_iter(token.scopes.iter().map(|scope| scope.as_str())).join(" "))
        .bind(token.created_at.0)
        .bind(token.expires_at.map(|at| at.0))
        .execute(&self.pool)
        .await?;
        Ok(secret)
    }

    pub async fn authenticate(&self, presented: &str) -> Result<Option<Token>, Error> {
        let query = sqlx::query("SELECT * FROM tokens WHERE digest = $1 AND (expires_at IS NULL OR expires_at > $2)");
        let query = query.bind(ApiToken::digest_of(presented)).bind(Timestamp::now().0);
        Ok(query.try_map(|row| Token::read(&row)).fetch_optional(&self.pool).await?)
    }

    pub async fn tokens(&self, account: &Account) -> Result<Vec<Token>, Error> {
        let query = sqlx::query("SELECT * FROM tokens WHERE account = $1 ORDER BY created_at DESC").bind(&*account.0);
        Ok(query.try_map(|row| Token::read(&row)).fetch_all(&self.pool).await?)
    }

    pub async fn revoke(&self, account: &Account, id: &str) -> Result<(), Error> {
        let query = sqlx::query("DELETE FROM tokens WHERE account = $1 AND id = $2").bind(&*account.0).bind(id);
        if query.execute(&self.pool).await?.rows_affected() == 0 {
            return Err(Error::NotFound("token"));
        }
        self.revocations.send_replace(());
        Ok(())
    }

    pub async fn is_valid(&self, token: &Token) -> bool {
        let found = sqlx::query("SELECT 1 FROM tokens WHERE id = $1").bind(&token.id).fetch_optional(&self.pool).await;
        matches!(found, Ok(Some(_))) && token.expires_at.is_none_or(|at| at > Timestamp::now())
    }

    /// Completes when the token is revoked or runs out, for the streams that it has opened.
    pub async fn until_void(&self, token: &Token) {
        let mut revocations = self.revocations.subscribe();
        let revoked = async { while self.is_valid(token).await && revocations.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(token.expires_at.map_or(std::time::Duration::MAX, Timestamp::remaining), revoked)
            .await;
    }
}
