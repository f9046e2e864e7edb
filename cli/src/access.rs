//! Projects, tokens, registry logins and accounts.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use reqwest::Method;
use rustix::termios::LocalModes;
use serde_json::{Value, json};

use crate::client::{Client, id_among, items, segment};
use crate::print::{Column, cell};
use crate::terminal::Terminal;

const PROJECT: &[Column] = &[
    ("id", "/id"),
    ("name", "/name"),
    ("repository", "/repo_url"),
    ("revision", "/revision"),
    ("credential", "/has_credential"),
];
const TOKEN: &[Column] =
    &[("id", "/id"), ("name", "/name"), ("scopes", "/scopes"), ("project", "/project_id"), ("expires", "/expires_at")];
const REGISTRY: &[Column] = &[("host", "/host"), ("project", "/project_id")];

#[derive(Subcommand)]
pub enum ProjectCommand {
    /// Create a project
    Create {
        name: String,
        #[command(flatten)]
        repository: Repository,
    },
    /// List projects
    #[command(alias = "ls")]
    List,
    /// Show one
    Show { project: String },
    /// Change a project's name, repository or credential
    Update {
        project: String,
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        repository: Repository,
    },
    /// Delete a project that has no sandboxes, with its tokens
    #[command(alias = "rm")]
    Delete { project: String },
}

#[derive(Args)]
pub struct Repository {
    /// A git repository, over HTTP or HTTPS
    #[arg(long, visible_alias = "repo", value_name = "URL")]
    pub(crate) git: Option<String>,
    /// A branch, a tag, another ref or a commit
    #[arg(long, value_name = "REF")]
    pub(crate) revision: Option<String>,
    /// The user name for git. The password comes from WAKEGATE_GIT_PASSWORD, or else from standard input
    #[arg(long, value_name = "NAME")]
    pub(crate) git_user: Option<String>,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token, and print it. It cannot be shown again
    Create {
        /// What it is for
        name: Option<String>,
        /// read, write, exec, git_repositories:read or account:manage [default: all but the last]
        #[arg(long = "scope", value_delimiter = ',', value_name = "SCOPE")]
        scopes: Option<Vec<String>>,
        /// Confine it to one project
        #[arg(long)]
        project: Option<String>,
        /// Let it run out after this long
        #[arg(long, value_name = "SECONDS")]
        ttl: Option<u64>,
    },
    /// List the account's tokens
    #[command(alias = "ls")]
    List,
    /// Revoke a token, and end its streams
    Revoke {
        /// Its id, or its name
        token: String,
    },
}

#[derive(Subcommand)]
pub enum RegistryCommand {
    /// Store a login. The password comes from WAKEGATE_REGISTRY_PASSWORD, or else from standard input
    Login {
        host: String,
        #[arg(long)]
        username: String,
        /// Only for this project
        #[arg(long)]
        project: Option<String>,
    },
    /// List the registries that there is a login for
    #[command(alias = "ls")]
    List,
    /// Remove a login
    Logout {
        host: String,
        #[arg(long)]
        project: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum AccountCommand {
    /// Create an account. `wakegate token create --account NAME` then gives it a token
    Create { name: String },
    /// List accounts
    #[command(alias = "ls")]
    List,
}

/// Never from an argument, which every user of the machine can read.
fn password(variable: &str) -> Result<String> {
    let typed = || {
        let _hidden =
            Terminal::change(|modes| modes.local_modes.remove(LocalModes::ECHO)).inspect(|_| eprintln!("Password:"));
        std::io::stdin().lines().next()?.ok()
    };
    std::env::var(variable)
        .ok()
        .or_else(typed)
        .with_context(|| format!("there is no password in {variable} or on standard input"))
}

impl Repository {
    pub(crate) fn password(&self) -> Result<Option<String>> {
        self.git_user.as_ref().map(|_| password("WAKEGATE_GIT_PASSWORD")).transpose()
    }

    fn body(&self, name: Option<String>) -> Result<Value> {
        Ok(json!({
            "name": name, "repo_url": self.git, "revision": self.revision, "username": self.git_user,
            "password": self.password()?,
        }))
    }
}

impl ProjectCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let path = async |project: String| {
            client.project(Some(&project)).await.map(|id| format!("/v1/projects/{}", id.unwrap_or_default()))
        };
        let project = match self {
            Self::Create { name, repository } => {
                client.call(Method::POST, "/v1/projects", repository.body(Some(name))?).await?
            }
            Self::List => return client.table(&client.get("/v1/projects").await?, "projects", PROJECT),
            Self::Show { project } => client.get(&path(project).await?).await?,
            Self::Update { project, name, repository } => {
                client.call(Method::PATCH, &path(project).await?, repository.body(name)?).await?
            }
            Self::Delete { project } => {
                return client.call(Method::DELETE, &path(project).await?, Value::Null).await.map(drop);
            }
        };
        client.fields(&project, PROJECT)
    }
}

impl TokenCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, scopes, project, ttl } => {
                let project = client.project(project.as_deref()).await?;
                let body = json!({ "name": name, "scopes": scopes, "project_id": project, "ttl_seconds": ttl });
                let made = client.call(Method::POST, "/v1/tokens", body).await?;
                client.say(&made, cell(&made, "/token"))
            }
            Self::List => client.table(&client.get("/v1/tokens").await?, "tokens", TOKEN),
            Self::Revoke { token } => {
                let id = id_among(items(&client.get("/v1/tokens").await?, "tokens"), "name", &token)?;
                let id = id.context("there is no token with this id or name; see `wakegate token list`")?;
                client.call(Method::DELETE, &format!("/v1/tokens/{id}"), Value::Null).await.map(drop)
            }
        }
    }
}

impl RegistryCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let request = async |method, host: String, project: Option<String>| {
            let project = client.project(project.as_deref()).await?;
            anyhow::Ok(
                client.request(method, &format!("/v1/registries/{}", segment(&host))).query(&[("project_id", project)]),
            )
        };
        match self {
            Self::Login { host, username, project } => {
                let body = json!({ "username": username, "password": password("WAKEGATE_REGISTRY_PASSWORD")? });
                client.fields(&client.json(request(Method::PUT, host, project).await?.json(&body)).await?, REGISTRY)
            }
            Self::List => client.table(&client.get("/v1/registries").await?, "registries", REGISTRY),
            Self::Logout { host, project } => {
                client.send(request(Method::DELETE, host, project).await?).await.map(drop)
            }
        }
    }
}

impl AccountCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let columns = [("name", "/name")];
        match self {
            Self::Create { name } => {
                client.fields(&client.call(Method::POST, "/v1/accounts", json!({ "name": name })).await?, &columns)
            }
            Self::List => client.table(&client.get("/v1/accounts").await?, "accounts", &columns),
        }
    }
}
