//! `run`, with an app that is built in and a short idle timeout.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CACHE_CONTROL};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use clap::Args;
use tokio::net::TcpListener;
use wakegate_lifecycle::Blueprint;

use super::foreground::{self, Job, LinkOptions};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    link: LinkOptions,
}

pub(crate) async fn demo(arguments: Arguments) -> Result<ExitCode> {
    let program = std::env::current_exe()?.to_str().context("the program's path is not UTF-8")?.to_owned();
    let blueprint = Blueprint { command: Some(vec![program, "demo-app".to_owned()]), ..Blueprint::default() };
    foreground::run(arguments.link, Job { blueprint, port: None, idle_timeout: IDLE_TIMEOUT, work_dir: None }).await
}

/// Counts its visits in memory, which shows that a freeze keeps the process.
pub(crate) async fn app() -> Result<ExitCode> {
    let visits = Arc::new(AtomicU64::new(0));
    let page = async move |headers: HeaderMap| {
        let visit = visits.fetch_add(1, Ordering::Relaxed) + 1;
        if !headers.get(ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/html")) {
            return format!("Hello from behind the gate. This is visit {visit}.\n").into_response();
        }
        let html = include_str!("demo.html")
            .replace("{visit}", &visit.to_string())
            .replace("{idle}", &IDLE_TIMEOUT.as_secs().to_string());
        ([(CACHE_CONTROL, "no-store")], Html(html)).into_response()
    };
    axum::serve(TcpListener::bind("127.0.0.1:0").await?, Router::new().route("/", get(page))).await?;
    Ok(ExitCode::SUCCESS)
}
