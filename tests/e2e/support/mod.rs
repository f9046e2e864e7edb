mod client;
mod origin;
mod registry;
mod server;
mod wire;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub(crate) use self::client::{Answer, Client, Protocol, Terminal, text_body};
pub(crate) use self::origin::{GIT_PASSWORD, git, git_routes, gzip, serve, tar_of};
pub(crate) use self::registry::serve_registry;
pub(crate) use self::server::{Driver, PASSWORD, Preview, Server};
pub(crate) use self::wire::{Wire, h2};

pub(crate) const WAKEGATE: &str = env!("CARGO_BIN_EXE_wakegate");
pub(crate) const PAGE_LOAD: [(&str, &str); 4] = [
    ("accept", "text/html"),
    ("sec-fetch-site", "none"),
    ("sec-fetch-mode", "navigate"),
    ("sec-fetch-dest", "document"),
];

/// Only a hang takes this long, however busy the machine is.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "it never came about that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub(crate) async fn promptly<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("no answer came")
}

pub(crate) fn test_app() -> PathBuf {
    let path = Path::new(WAKEGATE).with_file_name("examples/test-app");
    assert!(path.exists(), "build the test app first: cargo test --workspace --no-run");
    path
}

/// Below the ephemeral range, so that no outgoing connection takes it before the app does.
pub(crate) fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || {
        u16::try_from(10_000 + (std::process::id() % 100 * 200 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000)
            .unwrap()
    };
    std::iter::repeat_with(next).find(|port| std::net::TcpStream::connect(("127.0.0.1", *port)).is_err()).unwrap()
}

/// The binary, cut off from the settings and the Docker engine of whoever runs the tests.
pub(crate) fn wakegate(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"WAKEGATE_")) {
        command.env_remove(name);
    }
    command.env("DOCKER_HOST", "unix:///nonexistent/docker.sock").env("DOCKER_CONFIG", "/nonexistent");
    command
}

/// The private engine of `tests/real/run`. There is no fallback, so that no test ever touches a real one.
pub(crate) fn docker_host() -> String {
    std::env::var("RIG_DOCKER_HOST").expect("this test needs the engine that tests/real/run starts")
}

pub(crate) async fn try_docker(arguments: &[&str]) -> Result<String, String> {
    let output = tokio::process::Command::new("docker").args(["--host", &docker_host()]).args(arguments).output();
    let output = promptly(output).await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

pub(crate) async fn docker(arguments: &[&str]) -> String {
    try_docker(arguments).await.unwrap()
}

/// The living processes, as (pid, name, state), whose environment has this text.
pub(crate) fn processes_with(text: &str) -> Vec<(i32, String, char)> {
    let describe = |folder: PathBuf| {
        let environment = std::fs::read(folder.join("environ")).ok()?;
        let stat = std::fs::read_to_string(folder.join("stat")).ok()?;
        let ((pid, name), rest) =
            stat.rsplit_once(") ").and_then(|(head, rest)| Some((head.split_once(" (")?, rest)))?;
        String::from_utf8_lossy(&environment).contains(text).then_some((
            pid.parse().ok()?,
            name.to_owned(),
            rest.chars().next()?,
        ))
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| describe(entry.path())).collect()
}

pub(crate) fn signal(pid: impl TryInto<i32, Error: std::fmt::Debug>, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}
