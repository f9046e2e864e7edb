use wakegate_auth::{Login, Sealed};

use super::{Account, Accounts, Owner};
use crate::Error;
use crate::backend::registry_of;

impl Accounts {
    pub async fn set_registry_login(&self, owner: &Owner, host: &str, login: &Login) -> Result<(), Error> {
        sqlx::query(
            "INSERT INTO registries (account, project, host, login) VALUES ($1, $2, $3, $4)
             ON CONFLICT (account, project, host) DO UPDATE SET login = $4",
        )
        .bind(&*owner.account.0)
        .bind(owner.project_number().unwrap_or(0))
        .bind(host)
        .bind(login.seal(self.verifier.keys(), &seal_owner(&owner.account, host)).0)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn remove_registry_login(&self, owner: &Owner, host: &str) -> Result<(), Error> {
        let query = sqlx::query("DELETE FROM registries WHERE account = $1 AND project = $2 AND host = $3");
        let query = query.bind(&*owner.account.0).bind(owner.project_number().unwrap_or(0)).bind(host);
        match query.execute(&self.pool).await?.rows_affected() {
            0 => Err(Error::NotFound("registry login")),
            _ => Ok(()),
        }
    }

    /// The hosts that the account or its projects have a login for.
    pub async fn registries(&self, account: &Account) -> Result<Vec<(Owner, String)>, Error> {
        let query = sqlx::query_as("SELECT NULLIF(project, 0), host FROM registries WHERE account = $1 ORDER BY 2, 1");
        let rows: Vec<(Option<i32>, String)> = query.bind(&*account.0).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(|(project, host)| (Owner::stored(account.to_string(), project), host)).collect())
    }

    /// For an image's registry. A project's own comes before its account's.
    pub(crate) async fn registry_login(&self, owner: &Owner, image: Option<&str>) -> Result<Option<Login>, Error> {
        let host = image.map(registry_of).unwrap_or_default();
        let query = sqlx::query_scalar(
            "SELECT login FROM registries WHERE account = $1 AND project IN (0, $2) AND host = $3 ORDER BY project DESC",
        );
        let query = query.bind(&*owner.account.0).bind(owner.project_number().unwrap_or(0)).bind(&host);
        let open = |sealed| Login::open(self.verifier.keys(), &seal_owner(&owner.account, &host), &Sealed(sealed));
        Ok(query.fetch_optional(&self.pool).await?.map(open).transpose()?)
    }
}

fn seal_owner(account: &Account, host: &str) -> String {
    format!("registry {account} {host}")
}
