//! The connection to a server, and finding things there by name.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use futures_util::TryStreamExt;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;
use url::{Host, Url};

const TOKEN_VARIABLE: &str = "WAKEGATE_TOKEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The API's address
    #[arg(long, global = true, env = "WAKEGATE_SERVER", value_name = "URL", default_value = "http://127.0.0.1:7070")]
    server: String,
    /// A file with the token [default: the token in WAKEGATE_TOKEN, else state/admin.token for a local server]
    #[arg(long, global = true, env = "WAKEGATE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// With the admin token, the account to act as
    #[arg(long, global = true, env = "WAKEGATE_ACCOUNT", value_name = "NAME")]
    account: Option<String>,
    /// Print the API's own JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Clone)]
pub(crate) struct Client {
    http: reqwest::Client,
    base: String,
    pub(crate) is_local: bool,
    pub(crate) prints_json: bool,
}

/// An error that the server answered with.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub(crate) code: String,
    message: String,
    /// Of a setup or a command that failed.
    pub(crate) output: String,
}

impl Client {
    pub(crate) fn new(connection: Connection) -> Result<Self> {
        let typed = connection.server.trim().trim_end_matches('/');
        let base = if typed.contains("://") { typed.to_owned() } else { format!("http://{typed}") };
        let url = Url::parse(&base).context("--server")?;
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let mut token = HeaderValue::try_from(format!("Bearer {}", token(connection.token_file, is_local)?.trim()))
            .context("the token must be one line")?;
        token.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, token)]);
        if let Some(account) = connection.account {
            headers.insert("x-wakegate-account", account.try_into().context("--account")?);
        }
        let mut http =
            reqwest::Client::builder().default_headers(headers).connect_timeout(CONNECT_TIMEOUT).http1_only();
        // Loading the system's certificates takes longer than a command's round trip.
        if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        if is_local {
            http = http.no_proxy();
        }
        Ok(Self { http: http.build()?, base, is_local, prints_json: connection.json })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base))
    }

    /// An answer that is no success becomes a `Refusal`.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            anyhow!("cannot reach {}: {}", self.base, anyhow::Error::from(error.without_url()).root_cause())
        })?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let body: Value = response.json().await.unwrap_or_default();
        let [code, message, output] = [&body["error"]["code"], &body["error"]["message"], &body["output"]]
            .map(|text| text.as_str().map(str::to_owned));
        let message = message.unwrap_or_else(|| format!("{} answered {status}", self.base));
        Err(Refusal { code: code.unwrap_or_default(), message, output: output.unwrap_or_default() }.into())
    }

    /// Null for an answer with no body.
    pub(crate) async fn json(&self, request: RequestBuilder) -> Result<Value> {
        let body = self.send(request).await?.bytes().await?;
        if body.is_empty() { Ok(Value::Null) } else { serde_json::from_slice(&body).context("the answer is not JSON") }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.json(self.request(Method::GET, path)).await
    }

    /// To the server, a null field is one that is not given.
    pub(crate) async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let request = self.request(method, path);
        self.json(if body.is_null() { request } else { request.json(&body) }).await
    }

    pub(crate) async fn stream(&self, request: RequestBuilder) -> Result<impl AsyncBufRead + Unpin + use<>> {
        Ok(StreamReader::new(self.send(request).await?.bytes_stream().map_err(io::Error::other)))
    }

    /// The path of the sandbox with this id or name.
    pub(crate) async fn sandbox(&self, typed: &str) -> Result<String> {
        let digits = typed.strip_prefix("sbx_").filter(|digits| digits.len() == 32);
        if digits.is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            return Ok(format!("/v1/sandboxes/{typed}"));
        }
        let found = self.sandbox_named(typed, None).await?;
        Ok(path_of(&found.with_context(|| format!("there is no sandbox named {typed:?}"))?))
    }

    pub(crate) async fn sandbox_named(&self, name: &str, project: Option<i64>) -> Result<Option<Value>> {
        let request = self.request(Method::GET, "/v1/sandboxes?state=creating,running,sleeping,parked,failed");
        let list = self.json(request.query(&[("name", name)]).query(&[("project_id", project)])).await?;
        match items(&list, "sandboxes") {
            [] => Ok(None),
            [only] => Ok(Some(only.clone())),
            several => Err(ambiguous(several, name)),
        }
    }

    /// The number of the project with this name or number.
    pub(crate) async fn project(&self, typed: Option<&str>) -> Result<Option<i64>> {
        let Some(typed) = typed else { return Ok(None) };
        let all = self.get("/v1/projects").await?;
        let named = items(&all, "projects").iter().find(|project| project["name"] == typed);
        let id = named.and_then(|project| project["id"].as_i64()).or(typed.parse().ok());
        id.map(Some).with_context(|| format!("there is no project named {typed:?}"))
    }
}

pub(crate) fn items<'a>(answer: &'a Value, key: &str) -> &'a [Value] {
    answer[key].as_array().map_or(&[], Vec::as_slice)
}

/// The id of the one thing that has the typed text as its id, or else under `key`.
pub(crate) fn id_among(all: &[Value], key: &str, typed: &str) -> Result<Option<String>> {
    match &Vec::from_iter(all.iter().filter(|item| item["id"] == typed || item[key] == typed).cloned())[..] {
        several @ [_, _, ..] => Err(ambiguous(several, typed)),
        found => Ok(found.first().and_then(|item| item["id"].as_str()).map(str::to_owned)),
    }
}

fn ambiguous(several: &[Value], name: &str) -> anyhow::Error {
    let ids = Vec::from_iter(several.iter().filter_map(|item| item["id"].as_str()));
    anyhow!("several are named {name:?}; use an id: {}", ids.join(", "))
}

pub(crate) fn path_of(sandbox: &Value) -> String {
    format!("/v1/sandboxes/{}", sandbox["id"].as_str().unwrap_or_default())
}

/// For text that the user typed, inside a path.
pub(crate) fn segment(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.trim().as_bytes()).collect()
}

/// This machine's admin token is never sent to another.
fn token(file: Option<PathBuf>, is_local: bool) -> Result<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let hint = format!("set {TOKEN_VARIABLE}, or name a file with --token-file");
    match (file, variable(TOKEN_VARIABLE)) {
        (Some(file), _) => std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display())),
        (None, Some(token)) => Ok(token),
        (None, None) if is_local => {
            let file =
                PathBuf::from(variable("WAKEGATE_DATA_DIR").unwrap_or_else(|| "state".to_owned())).join("admin.token");
            std::fs::read_to_string(&file).map_err(|_| anyhow!("there is no token in {}; {hint}", file.display()))
        }
        (None, None) => bail!("there is no token; {hint}"),
    }
}
