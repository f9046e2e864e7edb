//! `create` and `up`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use indicatif::{HumanBytes, ProgressBar};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::copy::{self, Selection};
use super::exec::{self, Destination};
use crate::access::Repository;
use crate::client::{Client, Refusal, path_of};
use crate::print::{cell, spinner};

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Create {
    /// [default: the id]
    #[arg(long)]
    name: Option<String>,
    /// Return as soon as the sandbox is stored
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
#[command(
    after_help = "On an update, what is not given stays as it is, and --env and --label replace all of their kind."
)]
pub struct Up {
    #[arg(long)]
    name: String,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
struct Settings {
    /// A Docker image. On an update its tag is looked up again
    #[arg(long)]
    image: Option<String>,
    /// Send this folder as the source, without .git and what .gitignore names
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["git", "revision", "tarball"])]
    dir: Option<PathBuf>,
    /// With --dir, send what .gitignore names too
    #[arg(long, requires = "dir")]
    no_ignore: bool,
    #[command(flatten)]
    repository: Repository,
    /// Fetch only this many commits
    #[arg(long)]
    depth: Option<u32>,
    /// A tar or a gzipped tar, as the source
    #[arg(long, value_name = "URL", conflicts_with_all = ["git", "revision"])]
    tarball: Option<String>,
    /// A shell line that runs once the source is in place, such as "npm ci"
    #[arg(long, value_name = "LINE")]
    setup: Option<String>,
    /// Give this port a link
    #[arg(short, long = "port", value_name = "N", value_delimiter = ',')]
    ports: Option<Vec<u16>>,
    /// The previews' password, of 8 to 256 characters. Without one, anyone who has the link gets in
    #[arg(long, env = "WAKEGATE_PREVIEW_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    #[command(flatten)]
    env: exec::Variables,
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    labels: Option<Vec<(String, String)>>,
    /// Sleep after this long without activity
    #[arg(long, value_name = "SECONDS")]
    idle: Option<u64>,
    #[arg(long)]
    cpus: Option<f64>,
    #[arg(long, value_name = "MB")]
    memory: Option<u32>,
    /// The project that it is in, whose repository is the default source
    #[arg(long)]
    project: Option<String>,
    /// At creation: start from this snapshot, instead of an image
    #[arg(long, value_name = "ID")]
    from_snapshot: Option<String>,
    /// At creation: docker or process
    #[arg(long)]
    backend: Option<String>,
    /// At creation: park it when idle, and delete it on `stop` or by age
    #[arg(long)]
    ephemeral: bool,
    /// At creation: take a snapshot before the command first starts
    #[arg(long)]
    checkpoint: bool,
    /// The supervised command, after --
    #[arg(last = true, value_name = "CMD")]
    command: Option<Vec<String>>,
}

/// Shows the steps of a creation or an update, and the setup's output.
struct Watcher<'a> {
    client: &'a Client,
    spinner: ProgressBar,
    step: String,
    setup: Option<JoinHandle<()>>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("must be KEY=VALUE")
}

impl Create {
    pub(super) async fn run(self, client: &Client) -> Result<Value> {
        let project = client.project(self.settings.project.as_deref()).await?;
        let body = self.settings.for_creation(self.settings.changeable(client).await?, self.name, project);
        let begun = client.call(Method::POST, "/v1/sandboxes", body).await?;
        if self.no_wait { Ok(begun) } else { Watcher::new(client).until_created(&path_of(&begun["sandbox"])).await }
    }
}

impl Up {
    pub(super) async fn run(self, client: &Client) -> Result<Value> {
        let project = client.project(self.settings.project.as_deref()).await?;
        let mut changes = self.settings.changeable(client).await?;
        let mut may_race = true;
        loop {
            match self.existing(client, project).await? {
                Some(failed) if failed["state"] == "failed" => self.clear_away(client, &failed).await?,
                Some(existing) => {
                    self.settings.check_fits(&existing)?;
                    self.settings.complete_source(client, &mut changes["source"], &existing).await?;
                    return update(client, &path_of(&existing), changes).await;
                }
                None => {
                    let mut body = self.settings.for_creation(changes.clone(), Some(self.name.clone()), project);
                    body["verify"] = true.into();
                    match client.call(Method::POST, "/v1/sandboxes", body).await {
                        // Another `up` has just taken the name.
                        Err(error)
                            if may_race && error.downcast_ref().is_some_and(|it: &Refusal| it.code == "conflict") =>
                        {
                            may_race = false
                        }
                        begun => return Watcher::new(client).until_created(&path_of(&begun?["sandbox"])).await,
                    }
                }
            }
        }
    }

    async fn existing(&self, client: &Client, project: Option<i64>) -> Result<Option<Value>> {
        let existing = client.sandbox_named(&self.name, project).await?;
        if existing.is_none() && project.is_some() {
            let elsewhere = client.sandbox_named(&self.name, None).await.ok().flatten();
            ensure!(
                elsewhere.is_none_or(|other| !other["project_id"].is_null()),
                "{} exists outside any project, and cannot be moved into one; delete it, or leave --project out",
                self.name
            );
        }
        Ok(existing)
    }

    /// Nothing of a failed creation is kept, so a line without its password would open what was meant to be gated.
    async fn clear_away(&self, client: &Client, failed: &Value) -> Result<()> {
        ensure!(
            failed["preview_access"] == "public" || self.settings.password.is_some(),
            "{} failed and is made afresh, so give --password and its other options again, or delete it first",
            self.name
        );
        eprintln!("{} had failed; making it afresh, from these options alone", self.name);
        client.call(Method::POST, &format!("{}/destroy", path_of(failed)), Value::Null).await.map(drop)
    }
}

async fn update(client: &Client, path: &str, changes: Value) -> Result<Value> {
    let updated = Watcher::new(client).until_updated(path, changes).await?;
    if updated["sandbox"]["state"] != "parked" {
        return Ok(updated);
    }
    client.call(Method::POST, &format!("{path}/resume"), Value::Null).await
}

impl Settings {
    async fn changeable(&self, client: &Client) -> Result<Value> {
        let (git, env) = (&self.repository, self.env.read()?);
        let is_git = git.git.is_some() || git.revision.is_some() || (self.project.is_some() && self.depth.is_some());
        ensure!(is_git || (git.git_user.is_none() && self.depth.is_none()), "--git-user and --depth go with --git");
        let source = match (&self.dir, &self.tarball) {
            (Some(folder), _) => {
                json!({ "type": "upload", "upload_id": upload(client, folder, !self.no_ignore).await? })
            }
            (_, Some(url)) => json!({ "type": "tarball", "url": url }),
            _ if is_git => json!({
                "type": "git", "url": git.git, "revision": git.revision, "depth": self.depth, "username": git.git_user,
                "password": git.password()?,
            }),
            _ => Value::Null,
        };
        Ok(json!({
            "image": self.image, "source": source, "setup": self.setup, "command": self.command.as_deref().map(exec::argv),
            "ports": self.ports, "preview_password": self.password, "env": env,
            "labels": self.labels.clone().map(BTreeMap::from_iter), "timeout_secs": self.idle, "cpu_limit": self.cpus,
            "memory_limit_mb": self.memory,
        }))
    }

    /// The line that created a sandbox must update it too, so options for creation pass if they agree with it.
    fn check_fits(&self, existing: &Value) -> Result<()> {
        for (option, fits) in [
            ("--backend", self.backend.as_ref().is_none_or(|backend| existing["backend"] == **backend)),
            ("--from-snapshot", self.from_snapshot.as_ref().is_none_or(|id| existing["sourceSnapshotId"] == **id)),
            ("--ephemeral", !self.ephemeral || existing["lifecycle"] == "ephemeral"),
            ("--checkpoint", !self.checkpoint || existing["initialCheckpointStatus"].is_string()),
        ] {
            ensure!(fits, "{option} counts only at creation, and the sandbox was created otherwise");
        }
        Ok(())
    }

    /// `--revision` alone means the repository that the sandbox has, and `--project` alone its revision of the project's.
    async fn complete_source(&self, client: &Client, source: &mut Value, existing: &Value) -> Result<()> {
        let repository = &existing["source_repo_url"];
        if self.project.is_none() && source["type"] == "git" && source["url"].is_null() {
            source["url"] = repository.clone();
        } else if self.project.is_some()
            && source.is_null()
            && repository.is_string()
            && client.get(&format!("/v1/projects/{}", existing["project_id"])).await?["repo_url"] == *repository
        {
            *source = json!({ "type": "git", "revision": existing["source_revision"] });
        }
        Ok(())
    }

    fn for_creation(&self, mut body: Value, name: Option<String>, project: Option<i64>) -> Value {
        for (key, value) in [
            ("name", json!(name)),
            ("unique_name", json!(true)),
            ("wait", json!(false)),
            ("persistent", json!(!self.ephemeral)),
            ("project_id", json!(project)),
            ("from_snapshot", json!(self.from_snapshot)),
            ("backend", json!(self.backend)),
            ("initial_checkpoint", json!(self.checkpoint)),
        ] {
            body[key] = value;
        }
        body
    }
}

async fn upload(client: &Client, folder: &Path, ignores: bool) -> Result<Value> {
    ensure!(folder.is_dir(), "--dir: {} is no folder", folder.display());
    let request =
        copy::with_tar(client, client.request(Method::POST, "/v1/uploads"), folder, Selection::Source { ignores })?;
    Ok(client.json(request).await?["upload_id"].take())
}

impl<'a> Watcher<'a> {
    fn new(client: &'a Client) -> Self {
        Self { client, spinner: spinner("Starting"), step: String::new(), setup: None }
    }

    async fn until_created(mut self, path: &str) -> Result<Value> {
        let settled = format!("{path}?wait=true");
        let mut envelope = self.during(path, self.client.get(&settled)).await?;
        while envelope["sandbox"]["state"] == "creating" {
            envelope = self.during(path, self.client.get(&settled)).await?;
        }
        let Some(failure) = envelope["sandbox"]["failure"].as_str() else {
            return self.finish().await.map(|_| envelope);
        };
        if failure.starts_with("setup") {
            self.follow_setup(path);
        }
        let (client, has_run) = (self.client, failure.starts_with("command"));
        self.finish().await?;
        if has_run {
            let _ = exec::print_log(client, path, "main", false, Destination::Above(ProgressBar::hidden())).await;
        }
        bail!("{failure}")
    }

    async fn until_updated(mut self, path: &str, changes: Value) -> Result<Value> {
        let outcome = match self.during(path, self.client.call(Method::PATCH, path, changes)).await {
            Ok(updated) => Ok(updated),
            Err(error) => Err(error.downcast::<Refusal>()?),
        };
        let has_shown_setup = self.finish().await?;
        outcome.map_err(|refusal| {
            if !(has_shown_setup && refusal.to_string().starts_with("setup")) {
                eprint!("{}", refusal.output);
            }
            anyhow!(refusal)
        })
    }

    async fn during(&mut self, path: &str, work: impl Future<Output = Result<Value>>) -> Result<Value> {
        let watch = async {
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                if let Ok(envelope) = self.client.get(path).await {
                    self.show(path, &envelope["sandbox"]["progress"]);
                }
            }
        };
        tokio::select! {
            outcome = work => outcome,
            _ = tokio::signal::ctrl_c() => bail!("interrupted, but the server goes on; `wakegate sandbox show` tells how"),
            never = watch => never,
        }
    }

    fn show(&mut self, path: &str, progress: &Value) {
        let step = cell(progress, "/step");
        let [done, total] = ["done", "total"].map(|key| HumanBytes(progress[key].as_u64().unwrap_or(0)));
        let message = match step.as_str() {
            "pulling" => format!("Pulling the image: {done} of {total}"),
            "fetching" => "Fetching the source".to_owned(),
            "copying" => "Copying the files".to_owned(),
            "seeding" => "Unpacking the source".to_owned(),
            "setup" => "Running the setup".to_owned(),
            "starting" => "Starting".to_owned(),
            _ => return,
        };
        if self.spinner.is_hidden() && step != self.step {
            eprintln!("{message}");
        }
        if step == "setup" {
            self.follow_setup(path);
        }
        self.spinner.set_message(message);
        self.step = step;
    }

    fn follow_setup(&mut self, path: &str) {
        let (client, path, to) = (self.client.clone(), path.to_owned(), Destination::Above(self.spinner.clone()));
        // Its output only informs, so a failure to get it is none of the command's.
        let follow = async move { drop(exec::print_log(&client, &path, "setup", true, to).await) };
        self.setup.get_or_insert_with(|| tokio::spawn(follow));
    }

    /// Says whether the setup's output was shown.
    async fn finish(self) -> Result<bool> {
        let Some(setup) = self.setup else { return Ok(false) };
        setup.await.context("cannot show the setup's output").map(|()| true)
    }
}
