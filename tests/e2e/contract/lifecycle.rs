use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::support::{Driver, PASSWORD, Protocol, Server, eventually, processes_with, signal};

on_every_backend!(
    a_freeze_keeps_memory_and_a_stop_keeps_files,
    a_page_out_frees_memory_and_keeps_it_or_is_refused,
    a_sleeper_sinks_unless_its_processes_must_be_kept,
    a_thousand_requests_cause_one_wake_and_strangers_none,
    sandboxes_and_sign_ins_outlive_a_killed_gateway,
    requests_that_race_sleeps_are_each_answered_once,
    a_quiet_websocket_outlasts_a_freeze_and_thaws_it,
    an_app_is_reached_on_any_local_address,
    the_environment_reaches_the_app_and_nowhere_else,
    a_command_that_crashes_is_started_again,
    a_command_that_keeps_failing_is_reported_with_its_output,
    a_stop_signals_first_and_then_ends_every_process,
    a_sandbox_that_dies_is_noticed,
    a_destroy_or_a_failed_create_leaves_nothing,
);

async fn a_freeze_keeps_memory_and_a_stop_keeps_files(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let mut client = preview.connect(Protocol::H1).await;
    assert_eq!(client.get("/count").await.ok(), "1");
    client.get("/record/kept").await.ok();

    assert_eq!((preview.sleep("frozen").await.as_str(), preview.fact()), ("sleeping frozen", "frozen"));
    let woken = client.get("/count").await;
    assert_eq!((woken.ok(), preview.fact()), ("2", "on"));
    assert!(woken.header("server-timing").starts_with("wake;dur="));
    assert_eq!(client.get("/count").await.header("server-timing"), "");

    preview.sleep("frozen").await;
    assert_eq!((preview.sleep("stopped").await.as_str(), preview.fact()), ("sleeping stopped", "off"));
    assert_eq!(client.get("/count").await.ok(), "1");
    let work_dir = preview.created["sandbox"]["cwd"].as_str().unwrap();
    assert_eq!(client.get(&format!("/file?path={work_dir}/record.log")).await.ok(), "kept\n");
    assert_eq!(preview.show().await["wakes"], 2);
}

async fn a_page_out_frees_memory_and_keeps_it_or_is_refused(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let checksum = preview.get("/hold/64").await.ok().to_owned();
    preview.api("POST", "/pause", json!({ "depth": "paged_out" })).await.assert_error(400, "depth: unknown field");
    if driver != Driver::Docker {
        let answer = preview.api("POST", "/sleep", json!({ "depth": "paged_out" })).await;
        answer.assert_error(400, "depth: paged_out is not available, because");
        return assert_eq!((preview.state().await.as_str(), preview.fact()), ("running", "on"));
    }
    // The later rounds read ahead what the wake before touched.
    for _ in 0..3 {
        assert_eq!((preview.sleep("paged_out").await.as_str(), preview.fact()), ("sleeping paged_out", "frozen"));
        assert!(preview.show().await["released_bytes"].as_u64().unwrap() > 56 << 20);
        assert!(preview.app_memory("VmSwap") > 60 << 20 && preview.app_memory("RssAnon") < 4 << 20);
        assert_eq!(preview.get("/hello").await.ok(), "hello");
        assert_eq!(preview.show().await["released_bytes"], Value::Null);
        preview.sleep("paged_out").await;
        assert_eq!(preview.get("/hold/64").await.ok(), checksum);
    }
    preview.sleep("paged_out").await;
    assert_eq!((preview.sleep("stopped").await.as_str(), preview.fact()), ("sleeping stopped", "off"));
}

async fn a_sleeper_sinks_unless_its_processes_must_be_kept(driver: Driver) {
    let mut server = Server::with_settings(driver, "lifecycle.page_out_after_secs = 1\nlifecycle.stop_after_secs = 2");
    let deepest_kept = if driver == Driver::Docker { "paged_out" } else { "frozen" };
    let mut kept = Vec::new();
    for (class, calls, state) in [
        ("workspace", &["pause"][..], "sleeping"),
        ("workspace", &["sleep", "pause"], "sleeping"),
        ("workspace", &["park"], "parked"),
        ("ephemeral", &["sleep"], "parked"),
    ] {
        let preview = server.create(json!({ "lifecycle": class })).await;
        assert_eq!(preview.get("/count").await.ok(), "1");
        for call in calls {
            preview.act(call).await;
        }
        kept.push((preview.created, format!("{state} {deepest_kept}")));
    }
    // It was paused once, but that sleep is over. It falls asleep last, so the others have had their time by its stop.
    let sinking = server.create(json!({})).await;
    sinking.act("pause").await;
    sinking.get("/record/kept").await.ok();
    sinking.act("sleep").await;
    let created = sinking.created;
    server.kill();
    server.launch();

    let sinking = server.preview(created);
    sinking.reaches("sleeping stopped").await;
    assert_eq!(sinking.get("/file?path=record.log").await.ok(), "kept\n");
    for (created, state) in kept {
        let preview = server.preview(created);
        assert_eq!(preview.state().await, state);
        preview.act("resume").await;
        assert_eq!(preview.get("/count").await.ok(), "2");
    }
}

async fn a_thousand_requests_cause_one_wake_and_strangers_none(driver: Driver) {
    let server = Server::start(driver);
    // With a listen queue as short as that of Python's http.server.
    let preview =
        server.create(json!({ "preview_password": PASSWORD, "command": ["APP", "127.0.0.1:PORT", "5"] })).await;
    let mut expected = Vec::new();
    for (wakes, depth) in [(0, "frozen"), (1, "stopped")] {
        let (mut strangers, mut guests) = (Vec::new(), Vec::new());
        for _ in 0..9 {
            let (stranger, guest) = (preview.connect(Protocol::H2).await, preview.signed_in(Protocol::H2).await);
            strangers.extend((0..100).map(|_| stranger.share()));
            guests.extend((0..100).map(|_| guest.share()));
        }
        for _ in 0..100 {
            guests.push(preview.signed_in(Protocol::H1).await);
        }
        preview.sleep(depth).await;

        let tries = strangers
            .into_iter()
            .map(async |mut client| client.call("POST", "/record/stranger", &[], "x").await.status);
        assert_eq!(JoinSet::from_iter(tries).join_all().await, [401; 900]);
        assert_eq!(
            (preview.state().await, preview.show().await["wakes"].take()),
            (format!("sleeping {depth}"), json!(wakes))
        );

        let mut requests = JoinSet::new();
        for (number, mut client) in guests.into_iter().enumerate() {
            let name = format!("{depth}-{number}");
            expected.push(name.clone());
            let (method, body) = if number % 2 == 0 { ("POST", name.repeat(number)) } else { ("GET", String::new()) };
            requests.spawn(async move {
                client.call(method, &format!("/record/{name}"), &[], body.clone()).await.ok() == body
            });
        }
        assert_eq!(requests.join_all().await, [true; 1000]);
        assert_eq!(preview.show().await["wakes"], wakes + 1);
    }
    let record = preview.signed_in(Protocol::H2).await.get("/file?path=record.log").await;
    let mut seen = Vec::from_iter(record.ok().lines());
    seen.sort_unstable();
    expected.sort_unstable();
    assert!(seen == expected, "the app saw {} requests", seen.len());
}

async fn sandboxes_and_sign_ins_outlive_a_killed_gateway(driver: Driver) {
    let mut server = Server::start(driver);
    let mut before = Vec::new();
    for (rest, count) in [("resume", "2"), ("pause", "2"), ("park", "2"), ("stop", "1")] {
        let preview = server.create(json!({ "preview_password": PASSWORD, "env": { "KEPT": rest } })).await;
        let mut client = preview.signed_in(Protocol::H2).await;
        assert_eq!(client.get("/count").await.ok(), "1");
        before.push((preview.act(rest).await, preview.fact(), preview.created, client.cookie, rest, count));
    }
    server.kill();
    server.launch();

    for (state, fact, created, cookie, rest, count) in before {
        let preview = server.preview(created);
        assert_eq!((preview.state().await, preview.fact()), (state.clone(), fact));
        assert_eq!(preview.get("/count").await.status, 401);
        let mut client = preview.connect(Protocol::H2).await;
        client.cookie = cookie;
        if state.starts_with("parked") {
            assert_eq!(client.get("/count").await.status, 409);
            preview.act("resume").await;
        }
        assert_eq!(client.get("/count").await.ok(), count, "after {rest}");
        assert_eq!(client.get("/env/KEPT").await.ok(), rest);
        assert_eq!(preview.signed_in(Protocol::H1).await.get("/hello").await.ok(), "hello");
        assert_eq!((preview.sleep("frozen").await.as_str(), preview.fact()), ("sleeping frozen", "frozen"));
    }
}

async fn requests_that_race_sleeps_are_each_answered_once(driver: Driver) {
    race_requests_with_sleeps(driver, 80).await;
}

#[tokio::test]
#[ignore = "takes a minute; tests/real/run runs it"]
async fn thousands_of_sleeps_lose_no_request() {
    race_requests_with_sleeps(Driver::Process, 2000).await;
}

async fn race_requests_with_sleeps(driver: Driver, sleeps: usize) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let done = std::cell::Cell::new(false);
    let visit = async |name: u64| {
        let (mut client, mut sent) = (preview.connect(Protocol::BOTH[usize::from(name == 0)]).await, 0);
        let mut random = fastrand::Rng::with_seed(name);
        while !done.get() {
            assert_eq!(client.call("POST", &format!("/record/{name}-{sent}"), &[], "body").await.ok(), "body");
            sent += 1;
            // Varies where in a transition the next request lands.
            tokio::time::sleep(std::time::Duration::from_millis(random.u64(0..12))).await;
        }
        sent
    };
    let owner = async {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..sleeps {
            let depth = match random.u8(..20) {
                0 => "stopped",
                1..8 if driver == Driver::Docker => "paged_out",
                _ => "frozen",
            };
            preview.sleep(depth).await;
        }
        done.set(true);
    };
    let (a, b, c, ()) = tokio::join!(visit(0), visit(1), visit(2), owner);
    let record = preview.get("/file?path=record.log").await;
    assert_eq!(record.ok().lines().count(), a + b + c);
    assert!(preview.show().await["wakes"].as_u64().unwrap() > 10);
}

async fn a_quiet_websocket_outlasts_a_freeze_and_thaws_it(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    for protocol in Protocol::BOTH {
        let mut client = preview.connect(protocol).await;
        client.get("/hello").await.ok();
        let mut socket = client.websocket("/ws", &[]).await.unwrap();
        socket.assert_echoes("before").await;
        assert_eq!((preview.sleep("frozen").await.as_str(), preview.fact()), ("sleeping frozen", "frozen"));
        socket.assert_echoes(&"after".repeat(200_000)).await;
        assert_eq!(preview.state().await, "running");
    }
}

async fn an_app_is_reached_on_any_local_address(driver: Driver) {
    let server = Server::start(driver);
    let own_name = if driver == Driver::Process { "127.0.0.2" } else { "$(hostname)" };
    for address in ["127.0.0.1", "0.0.0.0", own_name] {
        let preview = server.create(json!({ "command": format!("APP {address}:PORT") })).await;
        assert_eq!(preview.get("/hello").await.ok(), "hello", "{address}");
    }
}

async fn the_environment_reaches_the_app_and_nowhere_else(driver: Driver) {
    let server = Server::start(driver);
    let env = json!({ "TOKEN": "s3cret-$HOME-value", "CALLBACK": "${WAKEGATE_URL_PORT}/back" });
    let preview = server.create(json!({ "env": env, "preview_password": "hidden-password" })).await;
    preview.sleep("stopped").await;
    let mut client = preview.connect(Protocol::H2).await;
    client.sign_in("hidden-password", "/").await;
    assert_eq!(client.get("/env/TOKEN").await.ok(), "s3cret-$HOME-value");
    assert_eq!(client.get("/env/CALLBACK").await.ok(), format!("{}/back", preview.origin));
    assert_eq!(client.get("/env/WAKEGATE_SANDBOX_ID").await.ok(), preview.id);

    let stored =
        ["wakegate.db", "wakegate.db-wal"].map(|name| std::fs::read(server.state_file(name)).unwrap()).concat();
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("$argon2id$"), "this must be where the record is");
    let mut elsewhere = format!("{stored}{}{}{}", server.log(), preview.created, preview.show().await);
    if driver != Driver::Process {
        elsewhere += &crate::support::docker(&["inspect", &preview.container()]).await;
    }
    assert!(!elsewhere.contains("s3cret") && !elsewhere.contains("hidden-pass"));
    assert!(!server.log().contains(&preview.id), "the id of an open preview is its key");
}

async fn a_command_that_crashes_is_started_again(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let mut client = preview.connect(Protocol::H2).await;
    assert_eq!(client.get("/count").await.ok(), "1");
    client.call("POST", "/crash", &[], "").await.assert_error(502, "closed the connection");
    assert_eq!(client.get("/count").await.ok(), "1");
}

async fn a_command_that_keeps_failing_is_reported_with_its_output(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": "echo cannot find module >&2; exit 3" })).await;
    let answer = preview.get("/").await;
    answer.assert_error(502, "exited with code 3");
    assert!(!answer.text().contains("module"), "the output is for the owner");
    preview.sleep("stopped").await;
    assert!(preview.show().await["app"]["log_tail"].as_str().unwrap().starts_with("cannot find module\n"));
}

async fn a_stop_signals_first_and_then_ends_every_process(driver: Driver) {
    let server = Server::with_settings(driver, "lifecycle.stop_grace_secs = 1");
    let stubborn = "(trap '' TERM; setsid sleep 600 &)";
    let command = format!("trap 'echo goodbye >> record.log; exit' TERM; {stubborn}; APP 127.0.0.1:PORT & wait");
    let preview = server.create(json!({ "command": command })).await;
    preview.get("/hello").await.ok();
    assert!(processes_with(&preview.id).iter().any(|(_, name, _)| name == "sleep"));
    preview.sleep("frozen").await;
    preview.sleep("stopped").await;
    eventually("no process is left", async || processes_with(&preview.id).is_empty()).await;
    assert_eq!(preview.get("/file?path=record.log").await.ok(), "goodbye\n");
}

async fn a_sandbox_that_dies_is_noticed(driver: Driver) {
    let server = Server::start(driver);
    for (class, state, status) in [("workspace", "sleeping stopped", 200), ("ephemeral", "failed", 409)] {
        let preview = server.create(json!({ "lifecycle": class })).await;
        preview.get("/hello").await.ok();
        let (app, ..) = processes_with(&preview.id).into_iter().find(|(_, name, _)| name == "test-app").unwrap();
        let stat = std::fs::read_to_string(format!("/proc/{app}/stat")).unwrap();
        let agent: i32 = stat.split(' ').nth(3).unwrap().parse().unwrap();
        signal(agent, Signal::SIGKILL);

        preview.reaches(state).await;
        eventually("the app is gone too", async || preview.fact() == "off").await;
        assert_eq!(preview.get("/hello").await.status, status);
    }
}

async fn a_destroy_or_a_failed_create_leaves_nothing(driver: Driver) {
    let server = Server::start(driver);
    server
        .api("POST", "", json!({ "command": ["no-such-program"] }))
        .await
        .assert_error(400, "command: cannot run \"no-such-program\"");
    assert_eq!(server.belongings().await, [""; 0]);

    for rest in ["resume", "pause", "stop"] {
        let preview = server.create(json!({})).await;
        preview.get("/record/file").await.ok();
        preview.act(rest).await;
        assert_ne!(server.belongings().await, [""; 0]);
        assert_eq!(preview.api("POST", "/destroy", Value::Null).await.status, 204);
        assert_eq!(server.belongings().await, [""; 0]);
        eventually("no process is left", async || processes_with(&preview.id).is_empty()).await;
        assert_eq!(preview.get("/hello").await.status, 404);
    }
    assert_eq!(server.api("GET", "", Value::Null).await.json()["pagination"]["count"], 0);
}
