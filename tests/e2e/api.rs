use serde_json::{Value, json};

use crate::support::{Client, Driver, PASSWORD, Server, free_port};

#[tokio::test]
async fn every_route_needs_the_admin_token() {
    let server = Server::start(Driver::Process);
    let id = server.create(json!({})).await.id;
    let mut routes = vec![
        ("GET", String::new()),
        ("POST", String::new()),
        ("GET", format!("/{id}")),
        ("GET", format!("/{id}/domain?port=1")),
    ];
    routes.extend(["PUT", "DELETE"].map(|method| (method, format!("/{id}/preview-password"))));
    routes.extend(
        ["sleep", "pause", "park", "resume", "restart", "stop", "destroy", "extend-timeout", "preview-link"]
            .map(|action| ("POST", format!("/{id}/{action}"))),
    );
    routes.extend(
        [("PUT", "preview-access"), ("GET", "preview-link"), ("DELETE", "preview-link/lnk_0")]
            .map(|(method, path)| (method, format!("/{id}/{path}"))),
    );
    let mut client = Client::plain(&server.api_origin).await;
    for (method, path) in routes {
        for prefix in ["", "/api"] {
            for headers in
                [&[][..], &[("authorization", "Bearer ")], &[("authorization", "Bearer wg_0123456789abcdef")]]
            {
                client
                    .call(method, &format!("{prefix}/v1/sandboxes{path}"), headers, "")
                    .await
                    .assert_error(401, "token");
            }
        }
    }
    assert_eq!(client.get("/healthz").await.status, 200);
    assert_eq!(
        server.raw_api("GET", &format!("/api/v1/sandboxes/{id}"), String::new()).await.json()["sandbox"]["state"],
        "running"
    );
}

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
