//! `wakegate serve` on free ports, with its own data folder. Dropping it destroys its sandboxes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use axum::body::Body;
use hyper::Response;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Answer, Client, Protocol, Terminal, WAKEGATE, docker, docker_host, eventually, free_port, processes_with, tar_of,
    test_app, wakegate,
};

pub(crate) const PASSWORD: &str = "correct horse";
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    Process,
    Docker,
    /// A gateway that may use the engine and nothing more, so it pauses through the engine and dials through the agent.
    UnprivilegedDocker,
}

pub(crate) struct Server {
    pub(crate) driver: Driver,
    pub(crate) folder: TempDir,
    pub(crate) api_origin: String,
    child: Option<Child>,
}

/// A sandbox, and the link of its first port.
pub(crate) struct Preview<'a> {
    pub(crate) server: &'a Server,
    pub(crate) id: String,
    pub(crate) port: u16,
    pub(crate) origin: String,
    /// The answer to its create.
    pub(crate) created: Value,
}

impl Server {
    pub(crate) fn start(driver: Driver) -> Self {
        Self::with_settings(driver, "")
    }

    /// `settings` are lines with dotted keys.
    pub(crate) fn with_settings(driver: Driver, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let backend = match driver {
            Driver::Process => "backends.default = 'process'\nbackends.process = {}".to_owned(),
            _ => format!("backends.docker.host = '{}'\nbackends.docker.image = 'rig-app'", docker_host()),
        };
        let (https, api) = (free_port(), free_port());
        let config = format!(
            "domain = 'preview.test'\ngateway.https = '127.0.0.1:{https}'\ngateway.workers = 2\n\
             api.listen = '127.0.0.1:{api}'\n{backend}\n{settings}"
        );
        fs::write(folder.path().join("config.toml"), config).unwrap();
        if driver == Driver::UnprivilegedDocker {
            // The build folder may be closed to other users.
            assert!(Command::new("cp").arg(WAKEGATE).arg(folder.path()).status().unwrap().success());
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), None).unwrap();
        }
        let mut server = Self { driver, folder, api_origin: format!("http://127.0.0.1:{api}"), child: None };
        server.launch();
        server
    }

    /// Returns once it is ready.
    pub(crate) fn launch(&mut self) {
        let mut command = wakegate(WAKEGATE);
        if self.driver == Driver::UnprivilegedDocker {
            let socket = fs::metadata(docker_host().trim_start_matches("unix://")).unwrap();
            command = wakegate(self.folder.path().join("wakegate"));
            command.uid(NOBODY).gid(socket.gid());
        }
        let log = File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        command
            .args(["serve", "--config", "config.toml"])
            .current_dir(&self.folder)
            .env("DOCKER_CONFIG", self.folder.path());
        let child = self.child.insert(command.stdout(Stdio::piped()).stderr(log).spawn().unwrap());
        let ready = BufReader::new(child.stdout.take().unwrap()).lines().any(|line| line.unwrap().starts_with("API"));
        assert!(ready, "the server did not start: {}", self.log());
    }

    /// With SIGKILL.
    pub(crate) fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub(crate) fn state_file(&self, name: &str) -> PathBuf {
        self.folder.path().join("state").join(name)
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Whether the text is anywhere in the store or the log.
    pub(crate) fn has_stored(&self, text: &str) -> bool {
        let files = fs::read_dir(self.state_file("")).unwrap().filter_map(|entry| fs::read(entry.unwrap().path()).ok());
        files.chain([self.log().into()]).any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    /// The most that has been resident so far, in bytes.
    pub(crate) fn peak_memory(&self) -> u64 {
        memory_of(self.pid(), "VmHWM")
    }

    /// `path` follows `/v1/sandboxes`.
    pub(crate) async fn api(&self, method: &str, path: &str, body: Value) -> Answer {
        self.call(method, &format!("/v1/sandboxes{path}"), body).await
    }

    pub(crate) async fn raw_api(&self, method: &str, path: &str, body: String) -> Answer {
        self.send(&self.token(), method, path, body).await
    }

    pub(crate) async fn call(&self, method: &str, path: &str, body: Value) -> Answer {
        self.call_as(&self.token(), method, path, body).await
    }

    pub(crate) async fn call_as(&self, token: &str, method: &str, path: &str, body: Value) -> Answer {
        self.send(token, method, path, if body.is_null() { String::new() } else { body.to_string() }).await
    }

    async fn send(&self, token: &str, method: &str, path: &str, body: impl Into<Body>) -> Answer {
        let authorization = format!("Bearer {token}");
        Client::plain(&self.api_origin).await.call(method, path, &[("authorization", &authorization)], body).await
    }

    pub(crate) fn token(&self) -> String {
        fs::read_to_string(self.state_file("admin.token")).unwrap().trim().to_owned()
    }

    /// A `source` with these files.
    pub(crate) async fn upload(&self, files: &[(&str, &str)]) -> Value {
        let sent = self.send(&self.token(), "POST", "/v1/uploads", tar_of(files)).await;
        json!({ "type": "upload", "upload_id": sent.json()["upload_id"] })
    }

    /// An open workspace that runs the test app, unless `changes` say otherwise. In a `command`, APP and PORT stand for
    /// the test app and its port.
    pub(crate) async fn create(&self, changes: Value) -> Preview<'_> {
        let port = free_port();
        let app = if self.driver == Driver::Process { test_app() } else { "/bin/test-app".into() };
        let mut body = json!({ "lifecycle": "workspace", "ports": [port], "command": ["APP", "127.0.0.1:PORT"] });
        body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let body = body.to_string().replace("PORT", &port.to_string()).replace("APP", app.to_str().unwrap());
        let answer = self.raw_api("POST", "/v1/sandboxes", body).await;
        assert_eq!(answer.status, 201, "{}", answer.text());
        self.preview(answer.json())
    }

    pub(crate) async fn create_gated(&self) -> Preview<'_> {
        self.create(json!({ "preview_password": PASSWORD })).await
    }

    /// Its app listens only once `let_start` has been called.
    pub(crate) async fn create_slow_starter(&self) -> Preview<'_> {
        self.create(json!({ "command": "until [ -e go ]; do sleep 0.02; done; exec APP 127.0.0.1:PORT" })).await
    }

    /// From the answer to a create.
    pub(crate) fn preview(&self, created: Value) -> Preview<'_> {
        let (id, route) = (created["sandbox"]["id"].as_str().unwrap().to_owned(), &created["routes"][0]);
        let (port, origin) =
            (route["port"].as_u64().unwrap().try_into().unwrap(), route["url"].as_str().unwrap().to_owned());
        Preview { server: self, id, port, origin, created }
    }

    /// The names of all folders, containers, volumes and images that its sandboxes and snapshots have.
    pub(crate) async fn belongings(&self) -> Vec<String> {
        let folders = fs::read_dir(self.state_file("sandboxes")).unwrap().map(|entry| entry.unwrap().file_name());
        let mut all: Vec<String> =
            folders.map(|name| name.into_string().unwrap()).filter(|name| name != "wakegate-agent").collect();
        if self.driver != Driver::Process {
            let secret =
                wakegate_auth::ServerSecret::parse(&fs::read_to_string(self.state_file("secret.key")).unwrap());
            let ours =
                format!("label=wakegate.installation={}", wakegate_auth::Keys::new(&secret.unwrap()).public_name());
            for list in [["container", "ls", "-aq"], ["volume", "ls", "-q"], ["image", "ls", "-aq"]] {
                all.extend(docker(&[&list[..], &["--filter", &ours]].concat()).await.lines().map(str::to_owned));
            }
        }
        all
    }

    async fn destroy_all(&self) {
        for sandbox in self.api("GET", "?limit=100", Value::Null).await.json()["sandboxes"].as_array().unwrap() {
            self.api("POST", &format!("/{}/destroy", sandbox["id"].as_str().unwrap()), Value::Null).await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let clean_up = || {
            if self.child.is_none() {
                self.launch();
            }
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(self.destroy_all());
        };
        let cleaned = std::thread::scope(|threads| threads.spawn(clean_up).join());
        self.kill();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        } else {
            assert!(cleaned.is_ok() && !self.log().contains("panicked"), "{}", self.log());
        }
    }
}

impl Preview<'_> {
    pub(crate) async fn connect(&self, protocol: Protocol) -> Client {
        Client::tls(&self.origin, &self.server.state_file("ca.pem"), protocol).await
    }

    pub(crate) async fn signed_in(&self, protocol: Protocol) -> Client {
        let mut client = self.connect(protocol).await;
        assert_eq!(client.sign_in(PASSWORD, "/").await.status, 303);
        client
    }

    /// On a connection of its own, with no credentials.
    pub(crate) async fn get(&self, path: &str) -> Answer {
        self.connect(Protocol::H2).await.get(path).await
    }

    pub(crate) async fn api(&self, method: &str, path: &str, body: Value) -> Answer {
        self.server.api(method, &format!("/{}{path}", self.id), body).await
    }

    pub(crate) async fn get_json(&self, path: &str) -> Value {
        serde_json::from_str(self.api("GET", path, Value::Null).await.ok()).unwrap()
    }

    /// Returns at the head of the answer.
    pub(crate) async fn start(
        &self,
        method: &str,
        path: &str,
        extra: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Response<Incoming> {
        let (authorization, path) =
            (format!("Bearer {}", self.server.token()), format!("/v1/sandboxes/{}{path}", self.id));
        let headers = [extra, &[("authorization", &authorization)]].concat();
        Client::plain(&self.server.api_origin).await.start(method, &path, &headers, body).await
    }

    /// The output of a shell line that must succeed.
    pub(crate) async fn sh(&self, line: &str) -> String {
        let done = self.api("POST", "/exec", json!({ "cmd": line })).await.json();
        assert_eq!(done["exit_code"], 0, "{line}: {done}");
        done["stdout"].as_str().unwrap().to_owned()
    }

    pub(crate) async fn untar(&self, into: &str, archive: Vec<u8>) -> Answer {
        Answer::read(
            self.start("POST", "/fs/write", &[("content-type", "application/gzip"), ("x-cwd", into)], archive).await,
        )
        .await
    }

    pub(crate) async fn terminal(&self, query: &str) -> Terminal {
        let (authorization, path) =
            (format!("Bearer {}", self.server.token()), format!("/v1/sandboxes/{}/terminal{query}", self.id));
        Client::plain(&self.server.api_origin)
            .await
            .websocket(&path, &[("authorization", &authorization)])
            .await
            .unwrap()
            .0
    }

    pub(crate) fn let_start(&self) {
        fs::write(format!("{}/go", self.created["sandbox"]["cwd"].as_str().unwrap()), "").unwrap();
    }

    pub(crate) async fn set_access(&self, fields: Value) -> Value {
        serde_json::from_str(self.api("PUT", "/preview-access", fields).await.ok()).unwrap()
    }

    /// The state that the answer reports.
    pub(crate) async fn act(&self, action: &str) -> String {
        describe(&self.api("POST", &format!("/{action}"), Value::Null).await)
    }

    pub(crate) async fn sleep(&self, depth: &str) -> String {
        describe(&self.api("POST", "/sleep", json!({ "depth": depth })).await)
    }

    pub(crate) async fn show(&self) -> Value {
        self.api("GET", "", Value::Null).await.json()["sandbox"].take()
    }

    /// Such as `running` or `sleeping frozen`.
    pub(crate) async fn state(&self) -> String {
        describe(&self.api("GET", "", Value::Null).await)
    }

    pub(crate) async fn reaches(&self, state: &str) {
        eventually(&format!("the sandbox is {state}"), async || self.state().await == state).await;
    }

    pub(crate) fn container(&self) -> String {
        format!("wakegate-{}", self.id)
    }

    /// A field of the test app's `/proc/PID/status`, in bytes.
    pub(crate) fn app_memory(&self, field: &str) -> u64 {
        memory_of(processes_with(&self.id).into_iter().find(|(_, name, _)| name == "test-app").unwrap().0, field)
    }

    /// What the kernel says of the test app: `on`, `frozen` or `off`.
    pub(crate) fn fact(&self) -> &'static str {
        let Some((pid, _, state)) = processes_with(&self.id).into_iter().find(|(_, name, _)| name == "test-app") else {
            return "off";
        };
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let is_frozen = |line: &str| {
            let (file, frozen) = match Vec::from_iter(line.splitn(3, ':'))[..] {
                [_, "freezer", path] => (format!("freezer{path}/freezer.state"), "FROZEN\n"),
                [_, "", path] => (format!("{path}/cgroup.freeze"), "1\n"),
                _ => return false,
            };
            fs::read_to_string(format!("/sys/fs/cgroup/{file}")).is_ok_and(|state| state == frozen)
        };
        if state == 'T' || cgroups.lines().any(is_frozen) { "frozen" } else { "on" }
    }
}

fn memory_of(pid: impl std::fmt::Display, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split(&format!("{field}:")).nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

fn describe(answer: &Answer) -> String {
    let sandbox = &serde_json::from_str::<Value>(answer.ok()).unwrap()["sandbox"];
    Vec::from_iter([&sandbox["state"], &sandbox["depth"]].into_iter().filter_map(Value::as_str)).join(" ")
}
