use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;
use wakegate_auth::{Login, Sealed};
use wakegate_sources::SourceUrl;

use super::{Account, Accounts, Owner};
use crate::{Error, Timestamp};

/// A number, as Temps has it. It is random, so that a deleted project's is not given out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProjectId(pub i32);

#[derive(Clone, Debug)]
pub struct Project {
    pub id: ProjectId,
    pub account: Account,
    pub name: String,
    pub repository: Option<Repository>,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Repository {
    pub url: SourceUrl,
    pub revision: Option<String>,
    pub login: Option<Login>,
}

impl Project {
    pub fn new(account: Account, name: String) -> Self {
        let number = (i32::from_be_bytes(wakegate_auth::random_bytes()) & i32::MAX).max(1);
        Self { id: ProjectId(number), account, name, repository: None, created_at: Timestamp::now() }
    }

    pub fn as_owner(&self) -> Owner {
        Owner { account: self.account.clone(), project: Some(self.id) }
    }
}

impl Accounts {
    /// Creates it, or replaces it.
    pub async fn save_project(&self, project: &Project) -> Result<(), Error> {
        let repository = project.repository.as_ref();
        let login = repository.and_then(|repository| repository.login.as_ref());
        let saved = sqlx::query(
            "INSERT INTO projects (id, account, name, repository, revision, login, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (id) DO UPDATE SET name = $3, repository = $4, revision = $5, login = $6
             WHERE projects.account = $2 AND projects.created_at = $7",
        )
        .bind(project.id.0)
        .bind(&*project.account.0)
        .bind(&project.name)
        .bind(repository.map(|repository| repository.url.to_string()))
        .bind(repository.and_then(|repository| repository.revision.as_deref()))
        .bind(login.map(|login| login.seal(self.verifier.keys(), &seal_owner(project.id)).0))
        .bind(project.created_at.0)
        .execute(&self.pool);
        match saved.await.map_err(Error::taken("a project"))?.rows_affected() {
            0 => Err(Error::Conflict("the id that was drawn for the project is in use; try again".to_owned())),
            _ => Ok(()),
        }
    }

    pub async fn projects(&self, account: &Account) -> Result<Vec<Project>, Error> {
        let query = sqlx::query("SELECT * FROM projects WHERE account = $1 ORDER BY name").bind(&*account.0);
        query.fetch_all(&self.pool).await?.iter().map(|row| self.read_project(row)).collect()
    }

    pub async fn project(&self, account: &Account, id: ProjectId) -> Result<Project, Error> {
        let query = sqlx::query("SELECT * FROM projects WHERE account = $1 AND id = $2").bind(&*account.0).bind(id.0);
        self.read_project(&query.fetch_optional(&self.pool).await?.ok_or(Error::NotFound("project"))?)
    }

    /// Its tokens and registry logins go with it.
    pub async fn delete_project(&self, project: &Project) -> Result<(), Error> {
        let mut transaction = self.pool.begin().await?;
        let delete = "DELETE FROM projects WHERE id = $1
                      AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE account = $2 AND project = $1)";
        let delete = sqlx::query(delete).bind(project.id.0).bind(&*project.account.0);
        if delete.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(Error::Conflict("the project still has sandboxes".to_owned()));
        }
        sqlx::query("DELETE FROM registries WHERE project = $1").bind(project.id.0).execute(&mut *transaction).await?;
        transaction.commit().await?;
        self.revocations.send_replace(());
        Ok(())
    }

    fn read_project(&self, row: &SqliteRow) -> Result<Project, Error> {
        let (id, revision) = (ProjectId(row.try_get("id")?), row.try_get("revision")?);
        let open = |sealed| Login::open(self.verifier.keys(), &seal_owner(id), &Sealed(sealed));
        let login = row.try_get::<Option<String>, _>("login")?.map(open).transpose()?;
        let url = row.try_get::<Option<&str>, _>("repository")?.and_then(|url| SourceUrl::parse(url).ok());
        Ok(Project {
            id,
            account: Account(row.try_get("account")?),
            name: row.try_get("name")?,
            repository: url.map(|url| Repository { url, revision, login }),
            created_at: Timestamp(row.try_get("created_at")?),
        })
    }
}

fn seal_owner(id: ProjectId) -> String {
    format!("project {}", id.0)
}
