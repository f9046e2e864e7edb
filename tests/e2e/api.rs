use serde_json::{Value, json};

use crate::support::{Client, Driver, PASSWORD, Server, free_port};

#[tokio::test]
async fn a_create_answers_with_the_envelope() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({ "name": "demo", "timeout_secs": 900, "preview_password": PASSWORD })).await;
    let (sandbox, hex) = (&preview.created["sandbox"], preview.id.strip_prefix("sbx_").unwrap());
    let (label, https) = (format!("ws-{hex}-{}", preview.port), preview.origin.rsplit(':').next().unwrap());

    assert_eq!(hex.len(), 32);
    assert_eq!(
        preview.created["routes"],
        json!([{ "url": format!("https://{label}.preview.test:{https}"), "subdomain": label, "port": preview.port }])
    );
    let expected = json!({
        "id": preview.id, "name": "demo", "status": "running", "state": "running", "depth": null, "wakes": 0,
        "lifecycle": "workspace", "backend": "process", "image": null, "cwd": sandbox["cwd"], "memory": 0, "vcpus": 0,
        "timeout": 900_000, "requestedAt": sandbox["createdAt"], "createdAt": sandbox["createdAt"],
        "updatedAt": sandbox["updatedAt"], "preview_url_template": format!("https://ws-{hex}-{{port}}.preview.test:{https}"),
        "preview_access": "password", "preview_password_hint": "orse", "preview_allowed_cidrs": [], "region": "local",
        "runtime": "node24", "node_id": null, "node_name": "control-plane", "allow_docker": false,
        "public_paths": [], "embed_origins": [], "no_wake_paths": [], "no_wake_agents": [], "host_header": "auto",
        "labels": {}, "labelsRevision": 0, "networkPolicy": { "mode": "allow-all" },
    });
    assert_eq!(*sandbox, expected);
}

#[tokio::test]
async fn each_class_moves_through_its_states() {
    let server = Server::start(Driver::Process);
    let workspace = server.create(json!({})).await;
    let ephemeral = server.create(json!({ "lifecycle": null })).await;
    for (preview, action, state, status) in [
        (&workspace, "pause", "sleeping frozen", 200),
        (&workspace, "park", "parked frozen", 409),
        (&workspace, "sleep", "parked frozen", 409),
        (&workspace, "resume", "running", 200),
        (&workspace, "stop", "parked stopped", 409),
        (&workspace, "stop", "parked stopped", 409),
        (&workspace, "resume", "running", 200),
        (&workspace, "resume", "running", 200),
        (&ephemeral, "pause", "parked frozen", 409),
        (&ephemeral, "resume", "running", 200),
        (&ephemeral, "restart", "running", 200),
        (&ephemeral, "stop", "destroyed", 404),
    ] {
        assert_eq!(
            (preview.act(action).await.as_str(), preview.get("/hello").await.status),
            (state, status),
            "{action}"
        );
    }
    ephemeral.api("GET", "", Value::Null).await.assert_error(404, "no sandbox");

    assert_eq!(workspace.get("/count").await.ok(), "1");
    workspace.act("restart").await;
    assert_eq!(workspace.get("/count").await.ok(), "1");
    workspace.act("park").await;
    assert_eq!(workspace.show().await["status"], "stopped");
    workspace.api("POST", "/restart", Value::Null).await.assert_error(409, "parked");
}

#[tokio::test]
async fn the_list_is_paged_newest_first() {
    let server = Server::start(Driver::Process);
    for (name, class) in [("a", "workspace"), ("b", "ephemeral"), ("c", "workspace")] {
        server.create(json!({ "name": name, "lifecycle": class, "command": null })).await;
    }
    for (query, names, pagination) in [
        ("", "cba", json!({ "count": 3, "next": null, "prev": null })),
        ("?page_size=2", "cb", json!({ "count": 3, "next": 2, "prev": null })),
        ("?limit=2&page=2&teamId=t", "a", json!({ "count": 3, "next": null, "prev": 1 })),
        ("?lifecycle=workspace", "ca", json!({ "count": 2, "next": null, "prev": null })),
    ] {
        let page = server.api("GET", query, Value::Null).await.json();
        let listed = String::from_iter(
            page["sandboxes"].as_array().unwrap().iter().map(|sandbox| sandbox["name"].as_str().unwrap()),
        );
        assert_eq!((listed.as_str(), &page["pagination"]), (names, &pagination));
    }
}

#[tokio::test]
async fn a_list_is_filtered_and_its_cursor_outlasts_changes() {
    let server = Server::start(Driver::Process);
    let mut all = Vec::new();
    for (name, labels) in [
        ("Alpha", json!({ "pr": "1", "team": "web" })),
        ("beta", json!({ "pr": "1" })),
        ("gamma", json!({ "team": "Web" })),
    ] {
        all.push(server.create(json!({ "name": name, "metadata": labels, "command": null })).await);
    }
    all[1].act("sleep").await;
    let list = async |query: &str| {
        let page = server.api("GET", query, Value::Null).await.json();
        let names = page["sandboxes"].as_array().unwrap().iter().map(|sandbox| &sandbox["name"].as_str().unwrap()[..1]);
        (String::from_iter(names), page["next_cursor"].as_str().unwrap_or_default().to_owned())
    };
    for (query, names) in [
        ("?label=pr%3D1", "bA"),
        ("?label=pr%3D1&label=team%3Dweb", "A"),
        ("?tags=team:Web", "g"),
        ("?q=ALP", "A"),
        (&format!("?q={}", &all[2].id[10..30]), "g"),
        ("?state=sleeping,failed", "b"),
        ("?all=true&limit=1", "gbA"),
    ] {
        assert_eq!(list(query).await.0, names, "{query}");
    }
    server.api("GET", "?status=failed", Value::Null).await.assert_error(400, "the nearest is state");
    let (first, cursor) = list("?limit=1").await;
    all[2].api("POST", "/destroy", Value::Null).await;
    server.create(json!({ "name": "newer", "command": null })).await;
    assert_eq!((first.as_str(), list(&format!("?cursor={cursor}")).await), ("g", ("bA".to_owned(), String::new())));

    let relabel =
        |revision| all[1].api("PUT", "/labels", json!({ "labels": { "only": "this" }, "labelsRevision": revision }));
    let changed = relabel(0).await.json()["sandbox"].take();
    assert_eq!(
        (&changed["labels"], &changed["labelsRevision"], &changed["state"]),
        (&json!({ "only": "this" }), &json!(1), &json!("sleeping"))
    );
    relabel(0).await.assert_error(409, "labelsRevision");
}

#[tokio::test]
async fn a_create_that_is_tried_again_makes_one_sandbox() {
    let server = Server::start(Driver::Process);
    let headers = [("authorization", &*format!("Bearer {}", server.token())), ("idempotency-key", "try-1")];
    let create = async |body: &'static str| {
        Client::plain(&server.api_origin).await.call("POST", "/v1/sandboxes", &headers, body).await
    };
    create(r#"{"setup": "false"}"#).await.assert_error(422, "setup");
    let answers = futures_util::future::join_all([r#"{"setup": "true", "name": "a"}"#; 8].map(create)).await;
    let again = create(r#"{"name": "a", "setup": "true"}"#).await.json()["sandbox"]["id"].take();
    assert!(
        answers.iter().all(|answer| answer.status == 201 && answer.json()["sandbox"]["id"] == again),
        "{answers:?}"
    );
    create("{}").await.assert_error(422, "a different request");
    assert_eq!(server.belongings().await.len(), 1);
}

#[tokio::test]
async fn bad_input_is_named_and_leaves_nothing() {
    let server = Server::start(Driver::Process);
    for (body, status, message) in [
        (json!({ "backend": "firecracker" }), 400, "backend: this server has no backend \"firecracker\""),
        (json!({ "backend": "docker" }), 400, "backend: cannot reach Docker"),
        (json!({ "image": "node" }), 400, "image: the process backend"),
        (json!({ "memory_limit_mb": 64 }), 400, "memory_limit_mb: the process backend"),
        (json!({ "preview_pasword": PASSWORD }), 400, "the nearest is preview_password"),
        (json!({ "node": "worker-2" }), 422, "node: "),
        (json!({ "name": "x".repeat(1 << 20) }), 413, "1 MiB"),
    ] {
        let answer = server.api("POST", "", body).await;
        answer.assert_error(status, message);
        assert_eq!(answer.json()["detail"], answer.json()["error"]["message"]);
        assert_eq!(answer.json()["error"]["requestId"], answer.header("x-request-id"));
    }
    server.raw_api("POST", "/v1/sandboxes", "{".into()).await.assert_error(400, "not JSON");
    assert_eq!(server.belongings().await, [""; 0]);

    let preview = server.create(json!({})).await;
    preview.api("POST", "/sleep", json!({ "depth": "deep" })).await.assert_error(400, "depth: ");
    preview
        .api("PUT", "/preview-password", json!({ "password": "short" }))
        .await
        .assert_error(400, "password: must have 8");
    preview.api("PUT", "/preview-password", Value::Null).await.assert_error(400, "password: is required");
    preview.api("GET", "/domain?port=0", Value::Null).await.assert_error(400, "port: ");
    preview.api("DELETE", "/sleep", Value::Null).await.assert_error(405, "method");
    server.api("GET", "?page=0", Value::Null).await.assert_error(400, "page: ");
    server.api("GET", "/sbx_zz", Value::Null).await.assert_error(404, "no sandbox");
}

#[tokio::test]
async fn only_declared_ports_have_links() {
    let (server, port) = (Server::start(Driver::Process), free_port());
    let mut preview = server.create(json!({ "command": ["APP", format!("127.0.0.1:{port}")] })).await;
    preview.origin =
        preview.created["sandbox"]["preview_url_template"].as_str().unwrap().replace("{port}", &port.to_string());
    assert_eq!(preview.get("/hello").await.status, 404);
    assert_eq!(preview.api("GET", &format!("/domain?port={port}"), Value::Null).await.json()["url"], preview.origin);
    assert_eq!(preview.get("/hello").await.ok(), "hello");
}
