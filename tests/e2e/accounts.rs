//! Who may do what. The first tests walk the OpenAPI document, so a new route is covered without being listed.

use serde_json::{Value, json};

use crate::support::{Answer, Client, Driver, Server, text_body};

const ALL_SCOPES: [&str; 5] =
    ["sandboxes:read", "sandboxes:write", "sandboxes:exec", "git_repositories:read", "account:manage"];

/// Each method, path and operation.
async fn operations(server: &Server) -> Vec<(String, String, Value)> {
    let document = Client::plain(&server.api_origin).await.get("/openapi.json").await.json();
    let of_path = |(path, methods): (&String, &Value)| {
        Vec::from_iter(
            methods
                .as_object()
                .unwrap()
                .iter()
                .map(|(method, operation)| (method.to_uppercase(), path.clone(), operation.clone())),
        )
    };
    let all = Vec::from_iter(document["paths"].as_object().unwrap().iter().flat_map(of_path));
    assert!(all.len() > 100);
    all
}

async fn issue(server: &Server, account: &str, body: Value) -> (String, String) {
    server.call("POST", "/v1/accounts", json!({ "name": account })).await;
    let authorization = format!("Bearer {}", server.token());
    let headers = [("authorization", &*authorization), ("x-wakegate-account", account)];
    let token =
        Client::plain(&server.api_origin).await.call("POST", "/v1/tokens", &headers, body.to_string()).await.json();
    (token["token"].as_str().unwrap().to_owned(), token["id"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn every_route_needs_a_token_with_its_scope() {
    let server = Server::start(Driver::Process);
    let mut lacking = std::collections::HashMap::new();
    for scope in ALL_SCOPES.into_iter().chain(["admin"]) {
        let others = Vec::from_iter(ALL_SCOPES.into_iter().filter(|other| *other != scope));
        lacking.insert(scope, issue(&server, "admin", json!({ "scopes": others })).await.0);
    }
    for (method, path, operation) in operations(&server).await {
        let path = path.replace(['{', '}'], "");
        for (prefix, token) in [("", ""), ("/api", "wg_0123456789abcdef")] {
            server.call_as(token, &method, &format!("{prefix}{path}"), Value::Null).await.assert_error(401, "token");
        }
        if let Some(scope) = operation["security"][0]["token"][0].as_str() {
            server.call_as(&lacking[scope], &method, &path, Value::Null).await.assert_error(403, scope);
            assert!(method == "GET" || scope != "sandboxes:read" || path.ends_with("/fs/read"), "{method} {path}");
        }
    }
    assert_eq!(Client::plain(&server.api_origin).await.get("/healthz").await.status, 200);
}

#[tokio::test]
async fn what_belongs_to_others_is_404_on_every_route() {
    let server = Server::start(Driver::Process);
    let project = async |name| server.call("POST", "/v1/projects", json!({ "name": name })).await.json()["id"].take();
    let (own, sibling) = (project("own").await, project("sibling").await);
    let preview = server.create(json!({ "name": "victim", "project_id": own })).await;
    let (_, token_id) = issue(&server, "admin", json!({})).await;
    server.call("PUT", "/v1/registries/registry.test", json!({ "username": "a", "password": "b" })).await.ok();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let things = [
        ("{id}", preview.id.clone()),
        ("{name}", "victim".to_owned()),
        ("{job}", text(&preview.api("POST", "/exec-detached", json!({ "cmd": "sleep 1000" })).await.json()["job_id"])),
        ("{link}", text(&preview.api("POST", "/preview-link", Value::Null).await.json()["id"])),
        ("{snapshot}", text(&preview.api("POST", "/snapshots?wait=true", Value::Null).await.json()["id"])),
        ("{project}", text(&own)),
        ("{token}", token_id),
        ("{host}", "registry.test".to_owned()),
    ];
    let deleted = server.create(json!({ "project_id": own })).await;
    deleted.api("POST", "/destroy", Value::Null).await;
    let before = preview.get_json("/events").await;

    let stranger = issue(&server, "stranger", json!({ "scopes": ALL_SCOPES })).await.0;
    let neighbour = issue(&server, "admin", json!({ "project_id": sibling })).await.0;
    let mut refused = 0;
    for (method, template, _) in operations(&server).await {
        let path = things.iter().fold(template.clone(), |path, (part, thing)| path.replace(part, thing));
        let is_accounts = ["{project}", "{token}", "{host}"].iter().any(|part| template.contains(part));
        for token in [&stranger, &neighbour].into_iter().take(if is_accounts { 1 } else { 2 }) {
            // Storing a login for the same host makes the caller's own.
            if path != template && (method.as_str(), template.as_str()) != ("PUT", "/v1/registries/{host}") {
                for (path, query) in
                    [(&path, ""), (&path, "?teamId=t"), (&path.replace(&preview.id, &deleted.id), "?teamId=t")]
                {
                    let answer = server.call_as(token, &method, &format!("{path}{query}"), Value::Null).await;
                    assert_eq!(answer.status, 404, "{method} {template}{query}: {}", answer.text());
                    refused += 1;
                }
            } else if method == "GET" {
                let query = if path == "/v1/events" { "?after=0&follow=false" } else { "" };
                let listed = server.call_as(token, "GET", &format!("{path}{query}"), Value::Null).await;
                assert!(!things.iter().any(|(_, thing)| listed.text().contains(thing)), "{path}: {}", listed.text());
            }
            assert!(
                !path.contains('{') || path.contains("{drive}"),
                "{path} names a thing that this test does not make"
            );
        }
    }
    assert!(refused > 400, "{refused}");

    let upload = server.upload(&[("a", "")]).await;
    for body in [json!({ "from_snapshot": things[4].1 }), json!({ "project_id": own }), json!({ "source": upload })] {
        server.call_as(&stranger, "POST", "/v1/sandboxes", body).await.assert_error(404, "there is no such");
    }
    server
        .call_as(&neighbour, "POST", "/v1/sandboxes", json!({ "project_id": own }))
        .await
        .assert_error(403, "another project");
    assert_eq!((preview.get_json("/events").await, preview.get("/hello").await.ok()), (before, "hello"));
}

#[tokio::test]
async fn only_the_admin_token_runs_anything_on_the_host() {
    let server = Server::start(Driver::Process);
    let (preview, (token, _)) = (server.create(json!({})).await, issue(&server, "admin", json!({})).await);
    server.call_as(&token, "POST", "/v1/sandboxes", json!({})).await.assert_error(403, "admin token");
    for (method, tail) in [
        ("POST", "/exec"),
        ("POST", "/cmd"),
        ("GET", "/terminal"),
        ("PUT", "/fs/file"),
        ("POST", "/fork"),
        ("POST", "/source"),
        ("PATCH", ""),
    ] {
        server
            .call_as(&token, method, &format!("/v1/sandboxes/{}{tail}", preview.id), Value::Null)
            .await
            .assert_error(403, "admin token");
    }
    server.call_as(&token, "POST", &format!("/v1/sandboxes/{}/sleep", preview.id), Value::Null).await.ok();
}

#[tokio::test]
async fn a_token_grants_no_more_than_it_has_and_ends_with_its_streams() {
    let server = Server::start(Driver::Process);
    let (manager, id) =
        issue(&server, "team", json!({ "scopes": ["account:manage", "read"], "ttl_seconds": 1000 })).await;
    server
        .call_as(&manager, "POST", "/v1/tokens", json!({ "scopes": ["exec"] }))
        .await
        .assert_error(403, "sandboxes:exec");
    let child = server.call_as(&manager, "POST", "/v1/tokens", json!({ "scopes": ["read"] })).await.json();
    assert_eq!(
        child["expires_at"],
        server.call_as(&manager, "GET", "/v1/me", Value::Null).await.json()["token"]["expires_at"]
    );
    assert!(
        !server.has_stored(&manager)
            && !server.call_as(&manager, "GET", "/v1/tokens", Value::Null).await.ok().contains(&manager)
    );

    let (authorization, mut client) = (format!("Bearer {manager}"), Client::plain(&server.api_origin).await);
    let as_admin = [("authorization", &*authorization), ("x-wakegate-account", "admin")];
    client.call("GET", "/v1/sandboxes", &as_admin, "").await.assert_error(403, "another account");
    let mut stream = client.start("GET", "/v1/events", &as_admin[..1], "").await.into_body();
    text_body(&mut stream).await.unwrap();
    assert_eq!(server.call_as(&manager, "DELETE", &format!("/v1/tokens/{id}"), Value::Null).await.status, 204);
    assert!(text_body(&mut stream).await.is_err());
    server.call_as(&manager, "GET", "/v1/me", Value::Null).await.assert_error(401, "token");
}

#[tokio::test]
async fn the_event_stream_goes_on_from_where_it_was_left() {
    let mut server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    preview.act("sleep").await;
    preview.get("/hello").await.ok();
    let history = preview.get_json("/events").await["events"].take();
    let kinds = Vec::from_iter(history.as_array().unwrap().iter().map(|event| event["event_type"].as_str().unwrap()));
    assert_eq!(kinds, ["woken", "stopped", "ready", "created"]);
    let created = preview.created;
    server.kill();
    server.launch();

    let headers =
        [("authorization", &*format!("Bearer {}", server.token())), ("last-event-id", &history[1]["id"].to_string())];
    let mut stream = Client::plain(&server.api_origin).await.start("GET", "/v1/events", &headers, "").await.into_body();
    server.preview(created).api("POST", "/destroy", Value::Null).await;
    let mut seen = String::new();
    while !seen.contains("destroyed") {
        seen += &text_body(&mut stream).await.unwrap().unwrap();
    }
    assert!(seen.contains("woken") && !seen.contains("stopped"), "{seen}");
    let caught_up: Answer = server.call("GET", "/v1/events?after=0&follow=false", Value::Null).await;
    assert!(caught_up.ok().starts_with("id: 0\n\nid: 1\ndata: ") && caught_up.ok().contains("destroyed"));
}
