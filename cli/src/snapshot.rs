use anyhow::Result;
use clap::Subcommand;
use reqwest::Method;
use serde_json::{Value, json};

use crate::client::{Client, items, segment};
use crate::print::{Column, spinner};

const ALL: &str = "/v1/sandbox-snapshots";
const COLUMNS: &[Column] = &[
    ("id", "/id"),
    ("label", "/label"),
    ("sandbox", "/sandbox_name"),
    ("status", "/status"),
    ("size", "/size_bytes"),
    ("created", "/created_at"),
    ("failure", "/failure"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Copy a sandbox's files. It keeps its processes
    Create {
        sandbox: String,
        #[arg(long)]
        label: Option<String>,
        /// Delete it after this long
        #[arg(long, value_name = "SECONDS")]
        ttl: Option<u32>,
    },
    /// List snapshots, newest first
    #[command(alias = "ls")]
    List {
        /// Only those of the sandbox with this name
        #[arg(long, value_name = "NAME")]
        sandbox: Option<String>,
    },
    /// Show one
    Show { id: String },
    /// Delete one. What was made from it stays
    #[command(alias = "rm")]
    Delete { id: String },
    /// Show how much of the quota is used
    Usage,
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { sandbox, label, ttl } => {
                let path = format!("{}/snapshots?wait=true", client.sandbox(&sandbox).await?);
                let body = json!({ "label": label, "expiration": ttl.map(|seconds| u64::from(seconds) * 1000) });
                let copying = spinner("Copying the files");
                let made = client.call(Method::POST, &path, body).await?;
                drop(copying);
                client.fields(&made, COLUMNS)
            }
            Self::List { sandbox } => {
                let mut all = Vec::new();
                for page in 1.. {
                    let request = client.request(Method::GET, ALL).query(&[("page", page), ("page_size", 100)]);
                    match items(&client.json(request.query(&[("name", &sandbox)])).await?, "snapshots") {
                        [] => break,
                        more => all.extend_from_slice(more),
                    }
                }
                client.table(&json!({ "snapshots": all }), "snapshots", &COLUMNS[..6])
            }
            Self::Show { id } => client.fields(&client.get(&format!("{ALL}/{}", segment(&id))).await?, COLUMNS),
            Self::Delete { id } => {
                client.call(Method::DELETE, &format!("{ALL}/{}", segment(&id)), Value::Null).await.map(drop)
            }
            Self::Usage => {
                let columns = [("snapshots", "/snapshot_count"), ("used", "/total_bytes"), ("quota", "/quota_bytes")];
                client.fields(&client.get(&format!("{ALL}/storage-summary")).await?, &columns)
            }
        }
    }
}
