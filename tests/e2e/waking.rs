use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::support::{Driver, PAGE_LOAD, Protocol, Server, eventually, free_port, promptly};

#[tokio::test]
async fn only_a_page_load_gets_the_waiting_page_and_the_rest_are_held() {
    let server = Server::start(Driver::Process);
    let preview = server.create_slow_starter().await;
    let mut client = preview.connect(Protocol::H2).await;
    let (mut script, mut form, mut poll) = (client.share(), client.share(), client.share());
    let page = async {
        let page = client.call("GET", "/", &PAGE_LOAD, "").await;
        assert_eq!((page.status, page.header("cache-control")), (503, "no-store"));
        assert!(page.text().contains("Waking up"));
        preview.let_start();
    };
    let (script, form, poll, ()) = tokio::join!(
        script.get("/hello"),
        form.call("POST", "/", &PAGE_LOAD, "x"),
        poll.get("/__wakegate/ready"),
        page
    );
    assert_eq!((script.ok(), form.status, poll.status), ("hello", 200, 204));
}

#[tokio::test]
async fn an_app_that_drops_its_first_connection_while_it_starts_costs_no_error() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    preview.sleep("stopped").await;
    let starting = async {
        drop(app.accept().await);
        app.answer("200 OK", "up").await
    };
    let answer = tokio::join!(preview.get("/"), starting).0;
    assert!(answer.ok() == "up" && answer.header("server-timing").starts_with("wake"));
}

#[tokio::test]
async fn held_requests_are_capped() {
    let server = Server::with_settings(Driver::Process, "lifecycle.max_held_per_sandbox = 5");
    let preview = server.create_slow_starter().await;
    let client = preview.connect(Protocol::H2).await;
    let mut requests =
        JoinSet::from_iter((0..6).map(|_| client.share()).map(async |mut client| client.get("/hello").await.status));
    assert_eq!(requests.join_next().await.unwrap().unwrap(), 503);
    preview.let_start();
    assert_eq!(requests.join_all().await, [200; 5]);
}

#[tokio::test]
async fn a_held_upload_does_not_stall_its_connection() {
    let server = Server::start(Driver::Process);
    let (slow, quick) = (server.create_slow_starter().await, server.create(json!({})).await);
    let mut held = slow.connect(Protocol::H2).await;
    let mut other = held.share();
    other.origin = quick.origin.clone();
    let meanwhile = async {
        assert_eq!(other.call("POST", "/", &[], vec![0; 3_000_000]).await.json()["length"], 3_000_000);
        slow.let_start();
    };
    assert_eq!(
        tokio::join!(held.call("POST", "/", &[], vec![0; 30_000_000]), meanwhile).0.json()["length"],
        30_000_000
    );
}

#[tokio::test]
async fn a_request_that_a_sleep_overtakes_is_still_answered() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let owner = async {
        eventually("the app has the request", async || preview.get("/peek").await.ok() == "1").await;
        assert_eq!(preview.sleep("frozen").await, "sleeping frozen");
        preview.reaches("running").await;
        preview.connect(Protocol::H2).await.call("POST", "/release", &[], "").await.ok();
    };
    assert_eq!(tokio::join!(preview.get("/slow"), owner).0.ok(), "released");
}

#[tokio::test]
async fn hot_reload_wakes_nothing() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let mut client = preview.connect(Protocol::H2).await;
    client.get("/hello").await.ok();
    let mut channel = client.websocket("/ws", &[("sec-websocket-protocol", "vite-hmr")]).await.unwrap();
    preview.sleep("frozen").await;

    channel.send("ping").await;
    assert_eq!(client.websocket("/ws", &[("sec-websocket-protocol", "vite-ping")]).await.err(), Some(503));
    assert_eq!(client.get("/__webpack_hmr").await.status, 503);
    assert_eq!(preview.state().await, "sleeping frozen");
    client.get("/hello").await.ok();
    assert_eq!(channel.receive().await.as_deref(), Some("ping"));
}

#[tokio::test]
async fn bots_and_monitors_wake_nothing_and_index_nothing() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({ "no_wake_paths": ["/health"], "no_wake_agents": ["My Monitor"] })).await;
    let mut client = preview.connect(Protocol::H2).await;
    assert_eq!(client.get("/hello").await.header("x-robots-tag"), "noindex, nofollow");
    let polls = [("/", "Mozilla/5.0 (compatible; Googlebot/2.1)"), ("/", "my monitor/1"), ("/health", "curl/8")];
    for (state, status) in [("running", 200), ("sleeping", 503)] {
        for (path, agent) in polls {
            assert_eq!(client.call("GET", path, &[("user-agent", agent)], "").await.status, status, "{agent}");
        }
        assert!(client.get("/robots.txt").await.ok().contains("Disallow: /"));
        assert_eq!(client.get("/__wakegate/status").await.json()["state"], state);
        assert_eq!(preview.show().await["wakes"], 0);
        preview.sleep("frozen").await;
    }
    client.call("POST", "/", &[("user-agent", "GitHub-Hookshot/1")], "").await.ok();
}

#[tokio::test]
async fn only_a_person_moves_the_idle_deadline() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let deadline = async || preview.show().await["timeout"].as_i64().unwrap();
    let mut client = preview.connect(Protocol::H2).await;
    let mut socket = client.websocket("/ws", &[]).await.unwrap();
    let mut channel = client.websocket("/ws", &[("sec-websocket-protocol", "vite-hmr")]).await.unwrap();
    let (first, began) = (deadline().await, std::time::Instant::now());
    eventually("a change would show", async || {
        channel.assert_echoes("ping").await;
        client.call("GET", "/", &[("user-agent", "UptimeRobot/2.0")], "").await.ok();
        began.elapsed().as_millis() > 1000
    })
    .await;
    assert!(deadline().await - first < 500);
    socket.assert_echoes("typed").await;
    assert!(deadline().await - first > 500);

    preview.sleep("frozen").await;
    preview.api("POST", "/extend-timeout", json!({ "extra_secs": 1200 })).await.ok();
    assert!(preview.state().await == "running" && deadline().await > 1_200_000);
    preview.api("POST", "/extend-timeout", Value::Null).await.assert_error(400, "extra_secs");
}

#[tokio::test]
async fn a_tab_left_open_on_a_parked_or_destroyed_sandbox_starts_nothing() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let mut tab = preview.connect(Protocol::H2).await;
    let mut socket = tab.websocket("/ws", &[]).await.unwrap();
    for (action, status, fact) in [("park", 409, "frozen"), ("stop", 409, "off"), ("destroy", 404, "off")] {
        preview.api("POST", &format!("/{action}"), Value::Null).await;
        assert_eq!([tab.get("/").await.status, tab.get("/__wakegate/ready").await.status], [status; 2]);
        assert_eq!((tab.websocket("/ws", &[]).await.err(), preview.fact()), (Some(status), fact));
    }
    assert_eq!(socket.receive().await, None);
}

#[tokio::test]
async fn an_app_that_will_never_listen_is_explained() {
    let (server, elsewhere) = (Server::start(Driver::Process), free_port());
    for (command, message) in [(json!(null), "runs no command"), (json!("true"), "exited with code 0")] {
        server.create(json!({ "command": command })).await.get("/").await.assert_error(502, message);
    }
    let preview = server.create(json!({ "command": format!("APP 127.0.0.1:{elsewhere}") })).await;
    preview.get("/").await.assert_error(502, "another port");
    let app = json!({ "status": "running", "exit_code": null, "open_ports": [elsewhere], "log_tail": "test app is listening\n" });
    assert_eq!(preview.show().await["app"], app);

    let impatient = Server::with_settings(Driver::Process, "lifecycle.wake_timeout_secs = 1");
    impatient.create_slow_starter().await.get("/").await.assert_error(504, "in time");
}

#[tokio::test]
async fn no_request_reaches_whoever_else_holds_the_port() {
    let server = Server::start(Driver::Process);
    let first = server.create(json!({ "command": "APP 127.0.0.1:PORT & exec sleep 600" })).await;
    let mut client = first.connect(Protocol::H2).await;
    client.call("POST", "/crash", &[], "").await.assert_error(502, "closed the connection");
    eventually("the first app is gone", async || first.fact() == "off").await;

    let second =
        server.create(json!({ "ports": [first.port], "command": format!("APP 127.0.0.1:{}", first.port) })).await;
    assert_eq!(promptly(second.get("/count")).await.ok(), "1");
    client.get("/count").await.assert_error(502, "outside the sandbox");
    assert_eq!(second.get("/count").await.ok(), "2");
}
