//! The commands that only look.

use anyhow::{Result, bail};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;

use crate::client::{Client, items};
use crate::print::{Column, cell};

pub(super) const JOB: &[Column] = &[
    ("id", "/id"),
    ("status", "/status"),
    ("exit", "/exit_code"),
    ("reason", "/reason"),
    ("started", "/started_at"),
    ("command", "/cmd"),
];
const EVENT: &[Column] = &[("time", "/at"), ("event", "/event_type"), ("detail", "/detail")];
const LISTED: &[Column] = &[
    ("name", "/name"),
    ("state", "/state"),
    ("class", "/lifecycle"),
    ("access", "/preview_access"),
    ("created", "/createdAt"),
    ("id", "/id"),
    ("labels", "/labels"),
];
const DETAILS: &[Column] = &[
    ("busy with", "/progress/step"),
    ("class", "/lifecycle"),
    ("backend", "/backend"),
    ("image", "/image"),
    ("repository", "/source_repo_url"),
    ("revision", "/source_revision"),
    ("project", "/project_id"),
    ("labels", "/labels"),
    ("checkpoint", "/initialCheckpointId"),
    ("command", "/app/status"),
    ("exit code", "/app/exit_code"),
    ("failure", "/failure"),
];

#[derive(Args)]
pub struct Filters {
    /// A part of the name, the id or the repository
    keyword: Option<String>,
    /// Any of these states
    #[arg(long, value_delimiter = ',')]
    state: Vec<String>,
    #[arg(long, value_parser = ["ephemeral", "workspace"])]
    class: Option<String>,
    #[arg(long)]
    project: Option<String>,
    /// All of these labels
    #[arg(short, long = "label", value_name = "KEY=VALUE")]
    labels: Vec<String>,
}

impl Filters {
    pub(super) async fn list(self, client: &Client) -> Result<()> {
        let project = client.project(self.project.as_deref()).await?;
        let repeated =
            self.state.iter().map(|state| ("state", state)).chain(self.labels.iter().map(|label| ("label", label)));
        let request = client.request(Method::GET, "/v1/sandboxes?all=true").query(&Vec::from_iter(repeated));
        let request = request.query(&[("q", self.keyword), ("class", self.class)]).query(&[("project_id", project)]);
        client.table(&client.json(request).await?, "sandboxes", LISTED)
    }
}

pub(super) fn state(sandbox: &Value) -> String {
    match sandbox["depth"].as_str() {
        Some(depth) => format!("{} ({depth})", cell(sandbox, "/state")),
        None => cell(sandbox, "/state"),
    }
}

pub(super) fn show(client: &Client, envelope: &Value) -> Result<()> {
    let sandbox = &envelope["sandbox"];
    let access = match sandbox["preview_access"].as_str() {
        Some("password") => format!("by the password that ends in {}", cell(sandbox, "/preview_password_hint")),
        Some("links") => "by share links only".to_owned(),
        _ => "open to anyone who has the link".to_owned(),
    };
    let mut rows = vec![("name", cell(sandbox, "/name")), ("id", cell(sandbox, "/id")), ("state", state(sandbox))];
    rows.extend(DETAILS.iter().map(|(heading, pointer)| (*heading, cell(sandbox, pointer))));
    rows.extend(items(envelope, "routes").iter().map(|route| ("link", cell(route, "/url"))));
    rows.push(("access", access));
    rows.extend(sandbox["app"]["log_tail"].is_string().then(|| ("output", "see `wakegate sandbox logs`".to_owned())));
    let filled = rows.into_iter().filter(|(_, text)| !text.is_empty());
    client.print(envelope, filled.map(|(heading, text)| vec![heading.to_owned(), text]))
}

pub(super) async fn files(client: &Client, sandbox: &str, path: &str) -> Result<()> {
    let (list, mut all) = (format!("{}/fs/list", client.sandbox(sandbox).await?), Vec::new());
    for page in 1.. {
        let request =
            client.request(Method::GET, &list).query(&[("path", path)]).query(&[("page", page), ("page_size", 1000)]);
        let answer = client.json(request).await?;
        if answer["is_dir"] != true {
            bail!("{path} is no folder in {sandbox}");
        }
        all.extend_from_slice(items(&answer, "entries"));
        if answer["has_more"] != true {
            break;
        }
    }
    client.table(&json!({ "entries": all }), "entries", &[("kind", "/kind"), ("size", "/size"), ("name", "/name")])
}

pub(super) async fn events(client: &Client, sandbox: Option<String>) -> Result<()> {
    if let Some(sandbox) = sandbox {
        return client.table(
            &client.get(&format!("{}/events", client.sandbox(&sandbox).await?)).await?,
            "events",
            EVENT,
        );
    }
    let mut lines = client.stream(client.request(Method::GET, "/v1/events")).await?.lines();
    while let Some(line) = lines.next_line().await? {
        if let Some(json) = line.strip_prefix("data: ") {
            let event: Value = serde_json::from_str(json)?;
            client.say(
                &event,
                ["/at", "/sandbox_id", "/event_type", "/detail"].map(|pointer| cell(&event, pointer)).join("  "),
            )?;
        }
    }
    bail!("the server ended the stream")
}
