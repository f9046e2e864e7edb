use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{Answer, Driver, Preview, Server, Terminal, eventually, promptly, text_body};

on_every_backend!(
    a_command_gives_its_output_and_its_code,
    a_stream_loses_no_byte_and_a_replay_says_what_is_gone,
    input_is_given_once_however_often_it_is_sent,
    signals_and_timeouts_reach_the_whole_group,
    a_job_outlives_its_caller_the_gateway_and_a_crash_of_the_app,
    a_job_whose_boot_ends_is_lost_and_never_run_again,
    calls_wake_a_sleeper_and_reads_do_not,
    a_sleep_cuts_no_attached_command_off,
    the_jobs_that_ended_last_are_kept,
    a_terminal_lasts_through_a_freeze_and_can_be_joined_again,
);

fn records(answer: &Answer) -> Vec<Value> {
    assert_eq!(answer.header("content-type"), "application/x-ndjson");
    answer.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn joined(records: &[Value], stream: &str) -> String {
    records.iter().filter(|record| record["stream"] == stream).map(|record| record["data"].as_str().unwrap()).collect()
}

async fn detach(preview: &Preview<'_>, body: Value) -> String {
    let answer = preview.api("POST", "/exec-detached", body).await;
    assert_eq!(answer.status, 202, "{}", answer.text());
    answer.json()["job_id"].as_str().unwrap().to_owned()
}

async fn job(preview: &Preview<'_>, id: &str) -> Value {
    preview.get_json(&format!("/jobs/{id}")).await
}

async fn exit_code(preview: &Preview<'_>, id: &str) -> Value {
    preview.get_json(&format!("/cmd/{id}?wait=true")).await["command"]["exitCode"].take()
}

async fn a_command_gives_its_output_and_its_code(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "env": { "A": "sandbox", "B": "sandbox" } })).await;
    preview.sh("mkdir sub").await;
    let body = json!({ "cmd": ["sh", "-c", "echo $A $B ${PWD##*/} $0; echo é >&2; exit 3", "a b;"], "env": { "B": "job" }, "cwd": "sub" });
    let done = preview.api("POST", "/exec", body).await.json();
    assert_eq!(
        (&done["exit_code"], &done["stdout"], &done["stderr"]),
        (&json!(3), &json!("sandbox job sub a b;\n"), &json!("é\n"))
    );
    assert_eq!(preview.api("POST", "/exec", json!({ "cmd": ["cat"], "stdin": "in" })).await.json()["stdout"], "in");
    assert_eq!(preview.sh("cat; sleep 1000 & echo left a daemon").await, "left a daemon\n");

    let missing = preview.api("POST", "/exec", json!({ "cmd": ["no-such-program"] })).await.json();
    assert!(missing["exit_code"] == 127 && missing["stderr"].as_str().unwrap().contains("no-such-program"));
    preview.api("POST", "/exec", json!({ "cmd": [] })).await.assert_error(400, "cmd: ");
    preview.api("GET", "/jobs/job_0000000000000000", Value::Null).await.assert_error(404, "no such command");
    assert_eq!(preview.get_json("/jobs").await["items"][0]["cmd"], "no-such-program");
    preview.get("/hello").await.ok();
    assert_eq!(preview.api("GET", "/logs", Value::Null).await.ok(), "test app is listening\n");
}

async fn a_stream_loses_no_byte_and_a_replay_says_what_is_gone(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    let line = "yes 'ü€ text' | head -n 2000000; echo end >&2";
    let run = |logs| {
        preview.api("POST", "/cmd", json!({ "command": "sh", "args": ["-c", line], "wait": true, "logs": logs }))
    };
    let all = records(&run(true).await);
    assert!(joined(&all, "stdout") == "ü€ text\n".repeat(2_000_000) && joined(&all, "stderr") == "end\n");
    assert_eq!(
        (&all[0]["command"]["exitCode"], &all.last().unwrap()["command"]["exitCode"]),
        (&Value::Null, &json!(0))
    );

    let bare = records(&run(false).await);
    assert_eq!(bare.len(), 2);
    let id = bare[0]["command"]["id"].as_str().unwrap();
    let replay = records(&preview.api("GET", &format!("/cmd/{id}/logs"), Value::Null).await);
    assert!(joined(&replay, "stderr").contains("bytes of output are no longer kept"));
    assert!((7 << 20..9 << 20).contains(&joined(&replay, "stdout").len()));

    let binary = json!({ "command": "printf", "args": ["\\377\\000"], "wait": true, "logs": true, "binary": true });
    assert_eq!(
        joined(&records(&preview.api("POST", "/cmd", binary).await), "stdout"),
        BASE64_STANDARD.encode([255, 0])
    );
}

async fn input_is_given_once_however_often_it_is_sent(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    let id = detach(&preview, json!({ "cmd": ["cat"], "attachStdin": true })).await;
    let feed = async |text: &str, offset: u64, close: bool| {
        let body = json!({ "data": BASE64_STANDARD.encode(text), "offset": offset, "close": close });
        preview.api("POST", &format!("/cmd/{id}/stdin"), body).await
    };
    for (text, offset, total) in [("abc", 0, 3), ("abc", 0, 3), ("cde", 2, 5), ("", 5, 5)] {
        assert_eq!(feed(text, offset, false).await.json()["bytesWritten"], total);
    }
    feed("x", 9, false).await.assert_error(400, "only 5 bytes");
    feed("f", 5, true).await.ok();
    assert_eq!((exit_code(&preview, &id).await, &job(&preview, &id).await["stdout"]), (json!(0), &json!("abcdef")));
    assert_eq!(feed("g", 6, false).await.json()["error"]["code"], "command_stdin_unavailable");
}

async fn signals_and_timeouts_reach_the_whole_group(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    for (body, code) in [
        (Value::Null, 143),
        (json!({ "force": true }), 137),
        (json!({ "signal": "usr1" }), 138),
        (json!({ "signal": 1 }), 129),
    ] {
        let id = detach(&preview, json!({ "cmd": "sleep 1000 | cat" })).await;
        assert_eq!(preview.api("POST", &format!("/jobs/{id}/kill"), body).await.status, 204);
        assert_eq!(exit_code(&preview, &id).await, code);
    }
    let late = preview.api("POST", "/exec", json!({ "cmd": "sleep 1000 | cat", "timeout": 50 })).await.json();
    assert_eq!((&late["exit_code"], &late["timed_out"]), (&json!(137), &json!(true)));
    eventually("only the agent is left", async || {
        crate::support::processes_with(&preview.id).iter().all(|(_, name, _)| name == "wakegate-agent")
    })
    .await;
}

async fn a_job_outlives_its_caller_the_gateway_and_a_crash_of_the_app(driver: Driver) {
    let mut server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let body = json!({ "command": "sh", "args": ["-c", "echo one; until [ -e go ]; do sleep 0.02; done; echo two; exit 4"], "wait": true });
    let mut stream = preview.start("POST", "/cmd", &[], body.to_string()).await.into_body();
    let started: Value = serde_json::from_str(&text_body(&mut stream).await.unwrap().unwrap()).unwrap();
    let (id, created) = (started["command"]["id"].as_str().unwrap(), preview.created);
    drop(stream);
    server.kill();
    server.launch();

    let preview = server.preview(created);
    assert_eq!(preview.get("/count").await.ok(), "1");
    preview.connect(crate::support::Protocol::H1).await.call("POST", "/crash", &[], "").await;
    eventually("the app is back", async || preview.get("/peek").await.text() == "0").await;
    assert_eq!(job(&preview, id).await["status"], "running");
    let events = preview.start("GET", &format!("/jobs/{id}/logs"), &[], "").await;
    preview.sh("touch go").await;
    let events = Answer::read(events).await;
    assert!(
        events.ok().contains("one")
            && events.ok().contains("two")
            && events.ok().contains("event: done\ndata: {\"exit_code\":4")
    );
}

async fn a_job_whose_boot_ends_is_lost_and_never_run_again(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let finished = detach(&preview, json!({ "cmd": "echo s3cret-output" })).await;
    let id = detach(&preview, json!({ "cmd": "echo ran >> runs; echo began; sleep 1000" })).await;
    eventually("it has begun", async || job(&preview, &id).await["stdout"] == "began\n").await;
    preview.sleep("stopped").await;
    for _ in ["stopped", "booted again"] {
        let lost = job(&preview, &id).await;
        assert_eq!(
            (&lost["status"], &lost["reason"], &lost["stdout"]),
            (&json!("failed"), &json!("lost"), &json!("began\n"))
        );
        assert_eq!(exit_code(&preview, &id).await, -1);
        assert_eq!(job(&preview, &finished).await["stdout"], "s3cret-output\n");
        assert_eq!(preview.sh("cat runs").await, "ran\n");
    }
    assert!(!server.has_stored("s3cret-output"));
}

async fn calls_wake_a_sleeper_and_reads_do_not(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let id = detach(&preview, json!({ "cmd": "echo one; until [ -e go ]; do sleep 0.02; done; echo two" })).await;
    eventually("it has begun", async || job(&preview, &id).await["stdout"] == "one\n").await;
    preview.get("/hello").await.ok();
    preview.sleep("frozen").await;
    let follower = preview.start("GET", &format!("/cmd/{id}/logs"), &[], "").await;
    let asleep = job(&preview, &id).await;
    assert_eq!((&asleep["status"], &asleep["stdout"]), (&json!("running"), &json!("one\n")));
    assert_eq!(preview.api("GET", "/logs", Value::Null).await.ok(), "test app is listening\n");
    assert_eq!((preview.state().await.as_str(), preview.fact()), ("sleeping frozen", "frozen"));
    preview.sh("touch go").await;
    assert_eq!(joined(&records(&Answer::read(follower).await), "stdout"), "one\ntwo\n");

    preview.sleep("stopped").await;
    assert_eq!(preview.get_json("/fs/stat?path=go").await["is_file"], true);
    preview.act("park").await;
    preview.api("POST", "/exec", json!({ "cmd": ["true"] })).await.assert_error(409, "parked");
    preview.api("GET", "/fs/read?path=go", Value::Null).await.assert_error(409, "parked");
    let newer = server
        .raw_api("POST", &format!("/v2/sandboxes/sessions/{}/cmd", preview.id), r#"{"command": "true"}"#.into())
        .await;
    assert_eq!((newer.status, &newer.json()["error"]["code"]), (410, &json!("sandbox_stopped")));
}

async fn a_sleep_cuts_no_attached_command_off(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let sleeps = async {
        for _ in 0..20 {
            preview.act("sleep").await;
        }
    };
    let commands = async {
        for _ in 0..20 {
            preview.sh("echo x >> lines").await;
            assert_eq!(preview.api("PUT", "/fs/file?path=f", json!("y")).await.status, 204);
        }
    };
    tokio::join!(sleeps, commands);
    assert_eq!(preview.sh("wc -l < lines").await.trim(), "20");

    let waits = json!({ "command": "sleep", "args": ["1000"], "wait": true }).to_string();
    let stream = preview.start("POST", "/cmd", &[], waits).await;
    preview.act("sleep").await;
    preview.reaches("running").await;
    preview.act("park").await;
    assert_eq!(records(&Answer::read(stream).await)[1]["data"]["message"], "the sandbox is parked; resume it first");
}

async fn the_jobs_that_ended_last_are_kept(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    let long = detach(&preview, json!({ "cmd": "until [ -e go ]; do sleep 0.02; done; echo built" })).await;
    for _ in 0..120 {
        preview.sh("true").await;
    }
    preview.sh("touch go").await;
    assert_eq!(exit_code(&preview, &long).await, 0);
    preview.sh("true").await;
    preview.sleep("stopped").await;
    assert_eq!(job(&preview, &long).await["stdout"], "built\n");
    assert!((100..110).contains(&preview.get_json("/jobs").await["items"].as_array().unwrap().len()));
}

async fn read_until(socket: &mut Terminal, wanted: &str) {
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(wanted) {
        let message = promptly(socket.next())
            .await
            .unwrap_or_else(|| panic!("no {wanted} in {}", String::from_utf8_lossy(&seen)));
        seen.extend(message.unwrap().into_data());
    }
}

async fn a_terminal_lasts_through_a_freeze_and_can_be_joined_again(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({})).await;
    let mut socket = preview.terminal("?cols=100&rows=30&cmd=sh").await;
    read_until(&mut socket, r#"{"existed":false,"tab_id":"main","type":"ready"}"#).await;
    socket.send(Message::binary(&b"KEPT=4; stty size\n"[..])).await.unwrap();
    read_until(&mut socket, "30 100").await;
    assert_eq!(preview.sleep("frozen").await, "sleeping frozen");
    socket.send(Message::text(r#"{"type": "resize", "cols": 50, "rows": 10}"#)).await.unwrap();
    socket.send(Message::binary(&b"stty size\n"[..])).await.unwrap();
    read_until(&mut socket, "10 50").await;
    drop(socket);

    let mut socket = preview.terminal("").await;
    read_until(&mut socket, r#""existed":true"#).await;
    read_until(&mut socket, "30 100").await;
    socket.send(Message::binary(&b"exit $KEPT\n"[..])).await.unwrap();
    read_until(&mut socket, r#"{"code":4,"type":"exit"}"#).await;
}
