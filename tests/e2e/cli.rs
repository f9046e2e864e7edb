//! `wakegate sandbox` and its siblings, against a server.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::Value;

use crate::support::{Driver, PASSWORD, Protocol, Server, WAKEGATE, eventually, free_port, signal, test_app, wakegate};

/// In the server's folder, where it finds the token by itself.
fn command(server: &Server, line: &str) -> std::process::Command {
    let mut command = wakegate(WAKEGATE);
    command.args(shlex::split(line).unwrap()).current_dir(&server.folder).env("WAKEGATE_SERVER", &server.api_origin);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run_with(server: &Server, line: &str, input: &[u8]) -> Output {
    let mut child = command(server, line).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

#[track_caller]
fn run(server: &Server, line: &str) -> String {
    let output = run_with(server, line, &[]);
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fail(server: &Server, line: &str) -> String {
    let output = run_with(server, line, &[]);
    assert!(!output.status.success(), "{line}");
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn up_creates_and_then_updates_from_a_folder() {
    let server = Server::start(Driver::Process);
    let write = |name: &str, text: &str| std::fs::write(server.folder.path().join(name), text).unwrap();
    write(".gitignore", "log\nlocal.env\n");
    write("local.env", "\u{feff}# settings\r\nexport A=\"two words\"\r\nB=pa$$word\r\n");
    write("page", "one");
    let (app, port) = (test_app(), free_port());
    let up = |setup| {
        format!(
            "sandbox up --name pr-12 --dir . --setup '{setup}' -p {port} --password '{PASSWORD}' --env-file local.env --json -- {} 127.0.0.1:{port}",
            app.display()
        )
    };
    assert!(fail(&server, &up("echo oh no; false")).contains("oh no\n"));
    assert!(fail(&server, "sandbox up --name pr-12 --setup true").contains("give --password"));
    let crash =
        fail(&server, &format!("sandbox up --name pr-12 -p {port} --password '{PASSWORD}' -- 'echo crashed; exit 3'"));
    assert!(crash.contains("crashed\n") && crash.contains("exited with code 3"), "{crash}");
    let preview = server.preview(serde_json::from_str(&run(&server, &up("cp page built"))).unwrap());
    assert_eq!(preview.created["sandbox"]["lifecycle"], "workspace");
    assert_eq!(preview.sh("LC_ALL=C ls; echo $A/$B").await, "built\nconfig.toml\npage\ntwo words/pa$$word\n");
    let mut visitor = preview.signed_in(Protocol::H2).await;

    write("page", "two");
    assert!(run(&server, &up("cp page built")).contains(&preview.origin));
    write("page", "three");
    assert!(fail(&server, &up("echo oh no; false")).contains("oh no\n"));
    assert_eq!(visitor.get("/file?path=built").await.ok(), "two");
    assert_eq!(run(&server, "sandbox logs pr-12"), "test app is listening\n");
    assert!(run(&server, "sandbox share pr-12").starts_with(&format!("{}/__wakegate/login", preview.origin)));
    assert!(fail(&server, "sandbox up --name pr-12 --ephemeral").contains("only at creation"));
    assert!(fail(&server, "sandbox fork pr-12").contains("the original's port"));
    assert!(fail(&server, "sandbox create --name pr-12").contains("has this name already"));
}

#[tokio::test]
async fn exec_and_shell_pass_bytes_signals_and_the_exit_code() {
    let server = Server::start(Driver::Process);
    run(&server, "sandbox create --name box");
    let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(3_000_000));
    let output = run_with(&server, "sandbox exec box -- sh -c 'cat; echo err >&2; exit 9'", &bytes);
    assert!(output.stdout == bytes && output.stderr == b"err\n" && output.status.code() == Some(9));
    assert_eq!(run_with(&server, "sandbox exec box head -c 1", &bytes).stdout, bytes[..1]);
    assert_eq!(run_with(&server, "sandbox exec nobody true", &[]).status.code(), Some(125));
    assert_eq!(
        serde_json::from_str::<Value>(&run(&server, "sandbox exec --json box 'echo a | tr a b'")).unwrap()["stdout"],
        "b\n"
    );

    let job = run(&server, "sandbox exec -d box 'echo begun; sleep 1000'");
    eventually("it has begun", async || run(&server, &format!("sandbox logs box {job}")) == "begun\n").await;
    run(&server, &format!("sandbox kill box {job}"));
    assert_eq!(run(&server, &format!("sandbox logs -f box {job}")), "begun\n");

    let mut child =
        command(&server, "sandbox exec box 'trap \"exit 5\" INT; echo ready; while :; do sleep 0.02; done'")
            .spawn()
            .unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
    signal(child.id(), nix::sys::signal::Signal::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(5));

    let shell = run_with(&server, "sandbox shell box -c sh", b"test -t 0 && echo $((6 * 7)); exit 3\n");
    assert!(String::from_utf8_lossy(&shell.stdout).contains("42") && shell.status.code() == Some(3), "{shell:?}");
    assert!(run_with(&server, "sandbox shell box", b"true\n").status.success());
}

#[tokio::test]
async fn cp_follows_the_rules_of_cp_both_ways() {
    let server = Server::start(Driver::Process);
    run(&server, "sandbox create --name box");
    run(
        &server,
        "sandbox exec box 'mkdir -p src/deep; echo 1 > src/deep/f; echo true > src/run; chmod +x src/run; ln -s deep src/link'",
    );
    for line in [
        "box:src here",
        "box:src here",
        "box:src/run here/copy",
        "here box:there",
        "here/src/. box:flat",
        "here/copy box:bin/",
    ] {
        run(&server, &format!("sandbox cp {line}"));
    }
    assert_eq!(
        run(&server, "sandbox exec box 'there/run && bin/copy && cat there/link/f there/src/deep/f flat/deep/f'"),
        "1\n1\n1\n"
    );
    assert_eq!(run(&server, "sandbox cp box:src/deep/f -"), "1\n");
    assert!(fail(&server, "sandbox cp box:nothing .").contains("there is no nothing"));
    assert!(run(&server, "sandbox files box src").contains("link"));
}

#[tokio::test]
async fn the_rest_of_the_api_is_a_line_away() {
    let server = Server::start(Driver::Process);
    run(&server, "account create team");
    let token = run(&server, "token create ci --account team --scope read");
    let as_team = command(&server, "sandbox list --json").env("WAKEGATE_TOKEN", &token).output().unwrap();
    assert!(String::from_utf8(as_team.stdout).unwrap().contains(r#""sandboxes": []"#));
    assert!(run(&server, "token list --account team").contains("sandboxes:read"));
    run(&server, "token revoke ci --account team");
    assert!(!command(&server, "sandbox list").env("WAKEGATE_TOKEN", &token).output().unwrap().status.success());
    assert!(run_with(&server, "registry login registry.test --username me", b"s3cret\n").status.success());
    assert!(run(&server, "registry list").contains("registry.test") && !server.has_stored("s3cret"));

    run(&server, "project create site");
    run(&server, "sandbox create --name a --project site -l team=web -l old=1");
    assert_eq!(run(&server, "sandbox label a pr=12 old-"), "pr=12,team=web\n");
    run(&server, "snapshot create a --label clean");
    run(&server, "sandbox exec a touch later");
    run(&server, "sandbox fork a --name b");
    run(&server, "sandbox rollback a clean");
    assert_eq!(
        (run(&server, "sandbox exec a ls"), run(&server, "sandbox exec b ls")),
        (String::new(), "later\n".to_owned())
    );
    assert_eq!(run(&server, "sandbox sleep b"), "sleeping (frozen)\n");
    let listed = run(&server, "sandbox list --project site -l pr=12 --state sleeping");
    assert_eq!(Vec::from_iter(listed.lines().map(|line| &line[..4])), ["NAME", "b   "]);
    assert!(
        run(&server, "snapshot list").contains("clean") && run(&server, "sandbox events a").contains("rolled_back")
    );
    assert!(fail(&server, "project delete site").contains("still has sandboxes"));
    assert_eq!(run(&server, "sandbox rm a b"), "deleted a\ndeleted b\n");
    run(&server, "project delete site");
}
