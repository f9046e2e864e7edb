//! The command line.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::support::{
    Client, Driver, PAGE_LOAD, Protocol, Server, WAKEGATE, docker, docker_host, eventually, processes_with, promptly,
    signal, test_app, wakegate,
};

/// `run` or `demo`, with a temporary folder of its own, which also marks its processes.
struct Terminal {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    temporary: TempDir,
}

struct Printed {
    link: String,
    plain: String,
    password: String,
    ca: PathBuf,
}

impl Terminal {
    fn start(mut command: Command) -> Self {
        let temporary = tempfile::tempdir().unwrap();
        command.env("TMPDIR", temporary.path()).stdout(Stdio::piped());
        let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, temporary }
    }

    /// The words of the next line that starts so.
    async fn expect(&mut self, start: &str) -> Vec<String> {
        loop {
            let line =
                promptly(self.lines.next_line()).await.unwrap().unwrap_or_else(|| panic!("it never printed {start:?}"));
            if line.trim_start().starts_with(start) {
                return shlex::split(&line).unwrap_or_else(|| line.split_whitespace().map(str::to_owned).collect());
            }
        }
    }

    async fn printed(&mut self) -> Printed {
        let (link, plain) = (self.expect("Link").await.remove(1), self.expect("Plain").await.remove(1));
        let (password, curl) = (self.expect("Password").await[1..].join(" "), self.expect("curl").await);
        assert_eq!(
            [&curl[1], &curl[3], &curl[4], &curl[5]],
            ["--cacert", "-H", &format!("X-Wakegate-Password: {password}"), &link]
        );
        let origin = |url: String| url.trim_end_matches('/').to_owned();
        Printed { link: origin(link), plain: origin(plain), password, ca: (&curl[2]).into() }
    }

    fn processes(&self) -> usize {
        processes_with(self.temporary.path().to_str().unwrap()).len()
    }

    async fn interrupt(mut self) {
        signal(self.child.id().unwrap(), Signal::SIGINT);
        assert!(promptly(self.child.wait()).await.unwrap().success());
        assert_eq!(std::fs::read_dir(&self.temporary).unwrap().count(), 0);
        eventually("no process is left", async || self.processes() == 0).await;
    }
}

impl Printed {
    async fn get(&self, path: &str) -> String {
        let mut client = Client::tls(&self.link, &self.ca, Protocol::H2).await;
        assert_eq!(client.get(path).await.status, 401);
        client.call("GET", path, &[("x-wakegate-password", &self.password)], "").await.ok().to_owned()
    }
}

fn command(arguments: &[&str]) -> Command {
    let mut command = wakegate(WAKEGATE);
    command.args(arguments);
    command
}

fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test]
async fn the_demo_sleeps_wakes_and_leaves_nothing() {
    let mut terminal = Terminal::start(command(&["demo"]));
    let printed = terminal.printed().await;
    assert!(printed.get("/").await.contains("visit 1"));
    terminal.expect("asleep").await;

    let mut browser = Client::plain(&printed.plain).await;
    assert_eq!(browser.call("GET", "/", &PAGE_LOAD, "").await.status, 401);
    browser.sign_in(&printed.password, "/").await;
    assert!(browser.call("GET", "/", &PAGE_LOAD, "").await.ok().contains("visit 2"));
    assert_eq!(terminal.expect("awake").await.last().unwrap(), "ms");
    terminal.interrupt().await;
}

#[tokio::test]
async fn run_finds_the_port_works_in_the_current_folder_and_keeps_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = command(&["run", "--password", "it's a secret", "--idle", "1", "--"]);
    run.arg(test_app()).arg("127.0.0.1:0").current_dir(&folder);
    let mut terminal = Terminal::start(run);
    let printed = terminal.printed().await;
    assert_eq!(printed.password, "it's a secret");
    printed.get("/record/mine").await;
    terminal.expect("asleep").await;
    terminal.interrupt().await;
    assert_eq!(std::fs::read_to_string(folder.path().join("record.log")).unwrap(), "mine\n");
}

#[tokio::test]
async fn run_takes_its_command_with_it_even_when_killed() {
    let mut terminal = Terminal::start(command(&["run", "--port", "1", "--idle", "1", "--", "sleep", "600"]));
    terminal.expect("asleep").await;
    assert_eq!(terminal.processes(), 3);
    terminal.child.kill().await.unwrap();
    eventually("no process is left", async || terminal.processes() == 0).await;
}

#[test]
fn run_ends_with_its_commands_output_and_code() {
    let output = command(&["run", "--", "sh", "-c", "echo out; echo err >&2; exit 7"]).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(output.stdout.starts_with(b"out\nerr\n"));
    assert!(failure(&mut command(&["run", "--", "no-such-program"])).contains("cannot run \"no-such-program\""));
    assert!(failure(&mut command(&["run", "--password", "short", "--", "true"])).contains("--password: must have 8"));
    assert!(failure(&mut command(&["run", "--image", "node"])).contains("cannot reach Docker"));
}

#[tokio::test]
#[ignore = "needs Docker; tests/real/run runs it"]
async fn run_takes_an_image_and_leaves_nothing() {
    let mut run = command(&["run", "--image", "rig-entrypoint", "--idle", "1"]);
    run.env("DOCKER_HOST", docker_host());
    let mut terminal = Terminal::start(run);
    let printed = terminal.printed().await;
    let id = printed.get("/env/WAKEGATE_SANDBOX_ID").await;
    let network = printed.ca.parent().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    let remains = async || {
        let all = [docker(&["ps", "-a"]).await, docker(&["volume", "ls"]).await, docker(&["network", "ls"]).await];
        all.map(|list| list.contains(&id) || list.contains(&network))
    };
    terminal.expect("asleep").await;
    assert_eq!(remains().await, [true; 3]);
    terminal.interrupt().await;
    assert_eq!(remains().await, [false; 3]);
}

#[test]
fn a_wrong_setting_stops_the_start_and_is_named_with_its_line() {
    let (folder, taken) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    for (text, expected) in [
        ("\n[gateway]\nworkerz = 1".to_owned(), "wg.toml, line 3: gateway.workerz: unknown field"),
        (
            format!("[gateway]\nhttps = '{}'", taken.local_addr().unwrap()),
            "wg.toml, line 2: gateway.https: cannot listen",
        ),
        ("[tls]\ncert = 'missing.pem'\nkey = 'k'".to_owned(), "wg.toml, line 2: tls.cert: cannot read"),
        ("data_dir = 'wg.toml/state'".to_owned(), "wg.toml, line 1: data_dir: cannot make"),
    ] {
        std::fs::write(folder.path().join("wg.toml"), text).unwrap();
        let said = failure(command(&["serve", "--config", "wg.toml"]).current_dir(&folder));
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn the_data_folder_is_private_and_has_one_server_and_one_secret() {
    let mut server = Server::start(Driver::Process);
    for name in ["admin.token", "secret.key", "ca-preview.test.key", "wakegate.db", "wakegate.db-wal", "sandboxes"] {
        assert_eq!(server.state_file(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
    let mut second = command(&["serve", "--config", "config.toml"]);
    assert!(failure(second.current_dir(&server.folder)).contains("another Wakegate is using"));

    server.kill();
    std::fs::rename(server.state_file("secret.key"), server.state_file("aside")).unwrap();
    assert!(failure(&mut second).contains("secret.key is missing"));
    std::fs::rename(server.state_file("aside"), server.state_file("secret.key")).unwrap();
}

#[test]
fn doctor_gives_remedies_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut doctor = command(&["doctor"]);
    doctor.current_dir(&folder).env("WAKEGATE_GATEWAY_HTTPS", "127.0.0.1:0").env("WAKEGATE_API_LISTEN", "127.0.0.1:0");
    let output = doctor.output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stdout).unwrap().contains("cannot reach Docker"));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    assert!(failure(doctor.env("WAKEGATE_TLS_CERT", "c").env("WAKEGATE_TLS_KEY", "k")).contains("FAULT certificate"));
}
