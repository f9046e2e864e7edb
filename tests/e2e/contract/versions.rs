//! Snapshots, forks, rollbacks, and updates in place.

use serde_json::{Value, json};

use crate::support::{Driver, PASSWORD, Preview, Protocol, Server, eventually};

on_every_backend!(
    a_snapshot_keeps_processes_and_outlives_its_sandbox,
    a_fork_is_independent_and_keeps_the_gate_but_no_sign_in,
    a_rollback_returns_the_files_and_keeps_the_rest,
    an_update_holds_requests_and_keeps_the_link_and_the_data,
    a_version_that_does_not_start_leaves_the_old_one,
    an_update_that_a_crash_cuts_short_is_undone,
    a_followed_creation_that_fails_stays_with_its_log,
    a_deletion_fences_at_once_and_cuts_a_creation_short,
);

async fn snapshot(preview: &Preview<'_>) -> String {
    let begun = preview.api("POST", "/snapshots", json!({ "label": "first" })).await;
    assert_eq!(begun.status, 202, "{}", begun.text());
    let status = async || preview.server.call("GET", begun.header("location"), Value::Null).await.json();
    eventually("the snapshot is taken", async || status().await["status"] != "creating").await;
    assert_eq!(status().await["status"], "ready", "{}", status().await);
    begun.json()["id"].as_str().unwrap().to_owned()
}

async fn delete_snapshot(server: &Server, id: &str) {
    let answer = server.call("DELETE", &format!("/v1/sandbox-snapshots/{id}"), Value::Null).await;
    assert_eq!(answer.status, 204, "{}", answer.text());
}

async fn a_snapshot_keeps_processes_and_outlives_its_sandbox(driver: Driver) {
    let server = Server::with_settings(driver, "snapshots.quota_mb = 2");
    let preview = server.create(json!({})).await;
    preview.get("/count").await.ok();
    preview.sh("mkdir -p d/empty; echo one > d/f; chmod 750 d/f; ln -s d/f link").await;
    let id = snapshot(&preview).await;
    assert_eq!(preview.get("/count").await.ok(), "2");

    preview.sh("head -c 1200000 /dev/urandom > big").await;
    for _ in 0..3 {
        assert_eq!(preview.api("POST", "/snapshots?wait=true", json!({ "expiration": 1 })).await.status, 201);
    }
    assert_eq!(server.belongings().await.iter().filter(|name| name.starts_with("snap_")).count(), 2);
    preview.sh("head -c 3000000 /dev/urandom > big").await;
    preview.api("POST", "/snapshots?wait=true", Value::Null).await.assert_error(422, "quota");
    let listed = server.call("GET", "/v1/sandbox-snapshots?status=failed", Value::Null).await.json();
    let failed = listed["snapshots"][0]["id"].as_str().unwrap();
    server.api("POST", "", json!({ "from_snapshot": failed })).await.assert_error(422, "not ready");
    server
        .api("POST", "", json!({ "from_snapshot": id, "image": "a" }))
        .await
        .assert_error(400, "does not go with image");
    preview.api("POST", "/destroy", Value::Null).await;

    let copy = server.create(json!({ "from_snapshot": id })).await;
    delete_snapshot(&server, &id).await;
    delete_snapshot(&server, failed).await;
    copy.act("restart").await;
    assert_eq!(copy.sh("cat link; stat -c %a d/f; ls . d").await, "one\n750\n.:\nd\nlink\n\nd:\nempty\nf\n");
    assert_eq!(copy.get("/hello").await.ok(), "hello");
    copy.api("POST", "/destroy", Value::Null).await;
    assert_eq!(server.belongings().await, [""; 0]);
}

async fn a_fork_is_independent_and_keeps_the_gate_but_no_sign_in(driver: Driver) {
    let server = Server::start(driver);
    let original =
        server.create(json!({ "preview_password": PASSWORD, "labels": { "a": "1" }, "env": { "KEY": "kept" } })).await;
    let cookie = original.signed_in(Protocol::H2).await.cookie;
    original.api("POST", "/preview-link", Value::Null).await.ok();
    original.sh("echo original > f").await;
    original.sleep("stopped").await;

    let fork = server.preview(original.api("POST", "/fork", json!({ "name": "copy" })).await.json());
    assert_eq!(original.state().await, "sleeping stopped");
    original.api("PUT", "/labels", json!({ "labels": {} })).await.ok();
    assert_eq!(fork.show().await["labels"], json!({ "a": "1" }));
    assert_eq!(fork.sh("cat f; echo $KEY; echo fork > f").await, "original\nkept\n");
    assert_eq!(fork.get_json("/preview-link").await["links"], json!([]));
    let mut visitor = fork.connect(Protocol::H2).await;
    visitor.cookie = cookie;
    assert_eq!(visitor.get("/hello").await.status, 401);
    assert_eq!(fork.signed_in(Protocol::H2).await.get("/hello").await.ok(), "hello");
    assert_eq!(original.sh("cat f").await, "original\n");

    original.api("POST", "/destroy", Value::Null).await;
    fork.act("restart").await;
    assert_eq!(fork.sh("cat f").await, "fork\n");
    fork.api("POST", "/destroy", Value::Null).await;
    assert_eq!(server.belongings().await, [""; 0]);
}

async fn a_rollback_returns_the_files_and_keeps_the_rest(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "setup": "echo first > f", "initial_checkpoint": true })).await;
    assert_eq!(preview.created["sandbox"]["initialCheckpointStatus"], "ready");
    let back = json!({ "snapshot_id": preview.created["sandbox"]["initialCheckpointId"] });
    preview.api("PUT", "/labels", json!({ "labels": { "a": "1" } })).await.ok();
    for state in ["running", "sleeping stopped"] {
        preview.sh("echo second > f; touch extra").await;
        if state != "running" {
            preview.act("sleep").await;
        }
        preview.api("POST", "/rollback", back.clone()).await.ok();
        assert_eq!(preview.state().await, state);
        assert_eq!(preview.sh("ls; cat f").await, "f\nfirst\n");
    }
    assert_eq!((preview.get("/hello").await.ok(), &preview.show().await["labels"]), ("hello", &json!({ "a": "1" })));
}

async fn an_update_holds_requests_and_keeps_the_link_and_the_data(driver: Driver) {
    let server = Server::start(driver);
    let source = server.upload(&[("page", "one"), ("old/only", "")]).await;
    let settings =
        json!({ "source": source, "setup": "cat page >> built", "env": { "V": "1" }, "preview_password": PASSWORD });
    let preview = server.create(settings).await;
    let mut visitor = preview.signed_in(Protocol::H2).await;
    visitor.get("/record/data").await.ok();

    let source = server.upload(&[("page", "two"), ("old", "now a file")]).await;
    let update =
        preview.api("PATCH", "", json!({ "source": source, "env": { "V": "2" }, "preview_password": PASSWORD }));
    let traffic = async { while visitor.get("/env/V").await.ok() == "1" {} };
    tokio::join!(update, traffic).0.ok();
    assert_eq!(preview.sh("cat built record.log old").await, "onetwodata\nnow a file");

    assert_eq!(visitor.get("/count").await.ok(), "1");
    preview.api("PATCH", "", json!({ "env": { "V": "2" }, "timeout_secs": 70, "labels": { "a": "1" } })).await.ok();
    assert_eq!(visitor.get("/count").await.ok(), "2");
    preview.act("park").await;
    preview.api("PATCH", "", json!({ "env": { "V": "3" } })).await.ok();
    assert_eq!((preview.state().await.as_str(), preview.fact()), ("parked stopped", "off"));
    preview.api("POST", "/destroy", Value::Null).await;
    assert_eq!(server.belongings().await, [""; 0]);
}

async fn a_version_that_does_not_start_leaves_the_old_one(driver: Driver) {
    let server = Server::start(driver);
    let source = server.upload(&[("page", "one")]).await;
    let preview = server.create(json!({ "source": source, "env": { "V": "1" }, "lifecycle": "ephemeral" })).await;
    let source = server.upload(&[("page", "two"), ("more", "")]).await;
    for (change, reason, output) in [
        (json!({ "env": { "V": "2" }, "command": "echo broken; exit 7" }), "exited with code 7", "broken"),
        (
            json!({ "source": source, "setup": "rm page; echo no good; false" }),
            "setup: it exited with code 1",
            "no good",
        ),
        (json!({ "source": source, "command": ["no-such-program"] }), "no-such-program", ""),
    ] {
        let answer = preview.api("PATCH", "", change).await;
        assert!(answer.json()["detail"].as_str().unwrap().contains(reason), "{}", answer.text());
        assert!(answer.json()["output"].as_str().unwrap_or_default().contains(output), "{}", answer.text());
        assert_eq!((preview.get("/env/V").await.ok(), preview.sh("ls; cat page").await.as_str()), ("1", "page\none"));
    }
    preview.api("POST", "/destroy", Value::Null).await;
    assert_eq!(server.belongings().await, [""; 0]);
}

async fn an_update_that_a_crash_cuts_short_is_undone(driver: Driver) {
    let mut server = Server::start(driver);
    let preview = server.create(json!({ "setup": "echo one > page", "env": { "V": "1" } })).await;
    let update =
        preview.api("PATCH", "", json!({ "setup": "echo two > page; echo changed; sleep 1000", "env": { "V": "2" } }));
    let has_changed =
        eventually("the setup runs", async || preview.get_json("/jobs/setup").await["stdout"] == "changed\n");
    tokio::select! {
        answer = update => panic!("{answer:?}"),
        () = has_changed => {}
    }
    let created = preview.created;
    server.kill();
    server.launch();

    let preview = server.preview(created);
    assert_eq!((preview.get("/env/V").await.ok(), preview.sh("cat page").await.as_str()), ("1", "one\n"));
    preview.api("POST", "/destroy", Value::Null).await;
    eventually("nothing is left", async || server.belongings().await.is_empty()).await;
}

async fn a_followed_creation_that_fails_stays_with_its_log(driver: Driver) {
    let mut server = Server::start(driver);
    let waited = server.api("POST", "", json!({ "setup": "echo why; exit 9" })).await;
    waited.assert_error(422, "setup: it exited with code 9");
    assert_eq!((&waited.json()["output"], server.belongings().await), (&json!("why\n"), vec![]));

    let begin = async |setup| server.api("POST", "", json!({ "setup": setup, "ports": [1], "wait": false })).await;
    let (failing, endless) = (begin("echo why; exit 9").await, begin("echo so far; sleep 1000").await);
    assert_eq!((endless.status, &endless.json()["sandbox"]["status"]), (202, &json!("pending")));
    let preview = server.preview(failing.json());
    assert_eq!(preview.get_json("?wait=true").await["sandbox"]["state"], "failed");
    eventually("the other's setup runs", async || {
        server.preview(endless.json()).api("GET", "/jobs/setup", Value::Null).await.json()["stdout"] == "so far\n"
    })
    .await;
    server.kill();
    server.launch();

    let preview = server.preview(failing.json());
    assert_eq!(preview.show().await["failure"], "setup: it exited with code 9");
    assert_eq!(preview.get_json("/jobs/setup").await["stdout"], "why\n");
    assert_eq!(server.preview(endless.json()).show().await["failure"], "the server was restarted meanwhile");
    assert_eq!(server.preview(endless.json()).get_json("/jobs/setup").await["stdout"], "so far\n");
    assert_eq!(server.belongings().await, [""; 0]);
}

async fn a_deletion_fences_at_once_and_cuts_a_creation_short(driver: Driver) {
    let server = Server::start(driver);
    let begun = server.api("POST", "?wait=false", json!({ "setup": "sleep 1000", "ports": [1] })).await.json();
    let (creating, running) = (server.preview(begun), server.create(json!({})).await);
    eventually("the setup runs", async || creating.show().await["progress"]["step"] == "setup").await;
    for preview in [creating, running] {
        let receipt = preview.api("DELETE", "", Value::Null).await;
        assert_eq!((receipt.status, preview.get("/hello").await.status), (202, 404));
        for (path, body) in [("/exec", json!({ "cmd": ["true"] })), ("/resume", Value::Null), ("/fork", Value::Null)] {
            assert!(matches!(preview.api("POST", path, body).await.status, 404 | 409), "{path}");
        }
        let status = async || server.call("GET", receipt.header("location"), Value::Null).await.json()["status"].take();
        eventually("it is deleted", async || status().await == "completed").await;
        assert_eq!(preview.api("DELETE", "", Value::Null).await.json()["status"], "completed");
    }
    assert_eq!(server.belongings().await, [""; 0]);
}
