//! Every way past the gate other than the password.

use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::support::{
    Answer, Client, Driver, PAGE_LOAD, PASSWORD, Preview, Protocol, Server, eventually, free_port, text_body,
};

async fn new_link(preview: &Preview<'_>, fields: Value) -> Value {
    serde_json::from_str(preview.api("POST", "/preview-link", fields).await.ok()).unwrap()
}

async fn redeem(client: &mut Client, link: &Value) -> Answer {
    client.post_form("/__wakegate/login", &[], &format!("session_grant={}", link["token"].as_str().unwrap())).await
}

#[tokio::test]
async fn a_link_needs_no_password_and_its_sign_ins_end_with_it() {
    let mut server = Server::start(Driver::Process);
    let created = server.create_gated().await.created;
    let preview = server.preview(created.clone());
    let (first, second) = (new_link(&preview, json!({ "path": "/a?b=1" })).await, new_link(&preview, json!({})).await);
    let token = first["token"].as_str().unwrap();
    assert_eq!(
        first["url"],
        format!("{}/__wakegate/login?grant=1&next=%2Fa%3Fb%3D1#session_grant={token}", preview.origin)
    );
    let listed = preview.api("GET", "/preview-link", Value::Null).await;
    assert_eq!([&listed.json()["links"][0]["id"], &listed.json()["links"][1]["id"]], [&second["id"], &first["id"]]);
    assert!(!listed.text().contains(token) && !server.has_stored(token));

    server.kill();
    server.launch();
    let preview = server.preview(created);
    let (mut guest, mut other) = (preview.connect(Protocol::H2).await, preview.connect(Protocol::H2).await);
    guest.cookie = Some("__Host-wakegate=expired".to_owned());
    for _twice in 0..2 {
        assert_eq!(redeem(&mut guest, &first).await.status, 303);
        assert_eq!(guest.call("GET", "/hello", &[("cookie", "__Host-wakegate=expired")], "").await.ok(), "hello");
    }
    redeem(&mut other, &second).await;
    preview.api("PUT", "/preview-password", json!({ "password": "another password" })).await.ok();
    let mut stream = guest.start("GET", "/stream", &[], "").await.into_body();
    assert_eq!(text_body(&mut stream).await.unwrap().unwrap(), "first");

    let path = format!("/preview-link/{}", first["id"].as_str().unwrap());
    assert_eq!(preview.api("DELETE", &path, Value::Null).await.status, 204);
    assert!(text_body(&mut stream).await.is_err());
    assert_eq!([guest.get("/hello").await.status, other.get("/hello").await.status], [401, 200]);
    assert_eq!(redeem(&mut guest, &first).await.status, 401);
    assert_eq!(preview.api("DELETE", &path, Value::Null).await.status, 404);
}

#[tokio::test]
async fn a_link_runs_out_with_its_cookies_and_sockets_and_lasts_at_most_ninety_days() {
    let server = Server::start(Driver::Process);
    let preview = server.create_gated().await;
    let long = new_link(&preview, json!({ "ttl_seconds": 1_000_000_000 })).await;
    assert_eq!((long["expires_at"].as_i64().unwrap() - long["created_at"].as_i64().unwrap()) / 10, 90 * 8640);

    let mut guest = preview.signed_in(Protocol::H2).await;
    guest.get("/hello").await.ok();
    let short = new_link(&preview, json!({ "ttl_seconds": 3 })).await;
    redeem(&mut guest, &short).await;
    let mut socket = guest.websocket("/ws", &[]).await.unwrap();
    // The app is always ahead of this reader, so the download never has to wait for it.
    let mut download = guest.start("GET", "/endless", &[], "").await.into_body();
    assert_eq!(socket.receive().await, None);
    let mut bytes_after = 0;
    while let Ok(Some(piece)) = text_body(&mut download).await {
        bytes_after += piece.len();
        assert!(bytes_after < 4 << 20);
    }
    eventually("the cookie has run out", async || guest.get("/hello").await.status == 401).await;
    assert_eq!(redeem(&mut guest, &short).await.status, 401);
    assert_eq!(preview.api("GET", "/preview-link", Value::Null).await.json()["links"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_single_use_link_is_spent_by_one_post_and_by_no_fetch() {
    let server = Server::start(Driver::Process);
    let preview = server.create_gated().await;
    let link = new_link(&preview, json!({ "single_use": true })).await;
    preview.sleep("frozen").await;
    let fetched = &link["url"].as_str().unwrap().split('#').next().unwrap()[preview.origin.len()..];
    assert_eq!(preview.get(fetched).await.header("set-cookie"), "");

    let client = preview.connect(Protocol::H2).await;
    let attempt = async |(mut client, link): (Client, Value)| (redeem(&mut client, &link).await.status, client);
    let mut all = JoinSet::from_iter((0..20).map(|_| (client.share(), link.clone())).map(attempt)).join_all().await;
    all.sort_by_key(|(status, _)| *status);
    assert_eq!(Vec::from_iter(all.iter().map(|(status, _)| *status)), [&[303][..], &[401; 19]].concat());
    assert_eq!(preview.state().await, "sleeping frozen");

    let winner = &mut all[0].1;
    assert_eq!(redeem(winner, &link).await.status, 303, "whoever used it may open it again");
    assert_eq!(winner.get("/hello").await.ok(), "hello");
}

#[tokio::test]
async fn a_script_passes_with_a_header_and_is_refused_without_a_redirect() {
    let server = Server::start(Driver::Process);
    let (preview, other) = (server.create_gated().await, server.create_gated().await);
    let (link, foreign) = (new_link(&preview, json!({})).await, new_link(&other, json!({})).await);
    let [token, foreign] = [&link, &foreign].map(|link| link["token"].as_str().unwrap());
    for protocol in Protocol::BOTH {
        for header in [("x-wakegate-token", token), ("x-wakegate-password", PASSWORD)] {
            let mut client = preview.connect(protocol).await;
            assert!(!client.call("GET", "/", &[header], "").await.ok().contains(header.1));
            client.websocket("/ws", &[header]).await.unwrap().assert_echoes("in").await;
        }
        let mut client = preview.connect(protocol).await;
        for wrong in [foreign, &token[..token.len() - 1], "wgl_", ""] {
            assert_eq!(client.websocket("/ws", &[("x-wakegate-token", wrong)]).await.err(), Some(401));
        }
    }
}

#[tokio::test]
async fn the_access_mode_decides_what_counts() {
    let server = Server::start(Driver::Process);
    let preview = server.create_gated().await;
    let (mut by_password, mut by_link) = (preview.signed_in(Protocol::H2).await, preview.connect(Protocol::H2).await);
    redeem(&mut by_link, &new_link(&preview, json!({})).await).await;
    for (asked, set, expected) in [
        ("temps_login", "links", [401, 401, 200]),
        (" Public ", "public", [200, 200, 200]),
        ("password", "password", [401, 200, 200]),
    ] {
        assert_eq!(preview.set_access(json!({ "access": asked })).await["preview_access"], set);
        let answers = [preview.get("/").await, by_password.get("/").await, by_link.get("/").await];
        assert_eq!(answers.map(|answer| answer.status), expected, "{asked}");
    }
    for (body, message) in [
        (json!({ "access": "open" }), "access"),
        (json!({ "allowed_cidrs": ["10.0.0.0/8", "10.0.0.0/33"] }), "allowed_cidrs[1]"),
        (json!({ "public_paths": ["hooks"] }), "public_paths[0]"),
        (json!({ "public_path": ["/hooks"] }), "public_paths"),
        (json!({ "embed_origins": ["*"] }), "embed_origins[0]"),
    ] {
        preview.api("PUT", "/preview-access", body).await.assert_error(400, message);
    }
    let open = server.create(json!({})).await;
    assert_eq!(open.get("/__wakegate/login?grant=1&next=/a").await.header("location"), "/a#", "drops a link's secret");
    open.api("PUT", "/preview-access", json!({ "access": "password" })).await.assert_error(400, "password");
}

#[tokio::test]
async fn a_list_of_networks_keeps_out_even_those_who_have_signed_in() {
    let server = Server::start(Driver::Process);
    let preview =
        server.create(json!({ "preview_password": PASSWORD, "preview_allowed_cidrs": ["127.0.0.0/8"] })).await;
    let mut guest = preview.signed_in(Protocol::H2).await;
    let mut socket = guest.websocket("/ws", &[]).await.unwrap();
    preview.set_access(json!({ "allowed_cidrs": ["192.0.2.0/24"], "public_paths": ["/hello"] })).await;
    assert_eq!(socket.receive().await, None);
    guest.call("GET", "/hello", &[("x-forwarded-for", "192.0.2.1")], "").await.assert_error(403, "network");
    assert_eq!(guest.sign_in(PASSWORD, "/").await.status, 403);
    preview.set_access(json!({ "allowed_cidrs": [] })).await;
    guest.get("/").await.ok();
}

#[tokio::test]
async fn only_listed_and_unambiguous_paths_are_public() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({ "preview_password": PASSWORD, "public_paths": ["/hooks/*"] })).await;
    preview.sleep("frozen").await;
    let mut stranger = preview.connect(Protocol::H1).await;
    let manifest = stranger.call("GET", "/manifest.json", &[("sec-fetch-dest", "manifest")], "").await;
    manifest.assert_error(401, "password");
    assert_eq!(manifest.header("set-cookie"), "");
    for gated in ["/hooks", "/hooks/../admin", "/hooks/%2e%2e/admin", "/admin?/hooks/a", "/__wakegate/status"] {
        assert_eq!(stranger.get(gated).await.status, 401, "{gated}");
    }
    assert_eq!(preview.state().await, "sleeping frozen");
    assert_eq!(stranger.call("POST", "/hooks/push?to=../x", &[], "event").await.json()["length"], 5);
    preview.set_access(json!({ "public_paths": ["/*"] })).await;
    assert_eq!(stranger.get("/__wakegate/status").await.status, 401);
}

#[tokio::test]
async fn one_sign_in_and_one_sign_out_serve_all_of_a_sandboxs_ports() {
    let (server, ports) = (Server::start(Driver::Process), [free_port(), free_port()]);
    let command = format!("APP 127.0.0.1:{} & exec APP 127.0.0.1:{}", ports[0], ports[1]);
    let preview = server.create(json!({ "preview_password": PASSWORD, "ports": ports, "command": command })).await;
    let mut page = preview.connect(Protocol::H2).await;
    let mut api = page.share();
    api.origin = preview.created["routes"][1]["url"].as_str().unwrap().to_owned();
    preview.sleep("frozen").await;

    let relay = page.post_form("/__wakegate/login", &PAGE_LOAD, "password=correct+horse").await;
    let ticket = relay.ok().split("name=\"ticket\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    let own = [("origin", &*preview.origin), ("sec-fetch-site", "same-site"), ("sec-fetch-dest", "empty")];
    let as_cookie = format!("__Host-wakegate={ticket}");
    assert_eq!(api.call("GET", "/", &[("cookie", &as_cookie)], "").await.status, 401);
    assert_eq!(page.post_form("/__wakegate/login", &own, &format!("ticket={ticket}")).await.status, 401);
    assert_eq!(api.post_form("/__wakegate/login", &own, &format!("ticket={ticket}")).await.status, 204);

    for (origin, status) in [(&*preview.origin, 204), ("https://evil.test", 401)] {
        let asks = [("origin", origin), ("access-control-request-method", "PUT")];
        let mut no_cookie = api.share();
        no_cookie.cookie = None;
        let preflight = no_cookie.call("OPTIONS", "/", &asks, "").await;
        assert_eq!(preflight.status, status);
        assert_eq!(preflight.header("access-control-allow-origin"), if status == 204 { origin } else { "" });
    }
    assert_eq!(preview.state().await, "sleeping frozen");
    let back =
        format!("/respond?status=302&location=http://localhost:{}/back&access-control-expose-headers=*", ports[0]);
    let redirect = api.call("GET", &back, &own, "").await;
    assert_eq!(redirect.header("location"), format!("{}/back", preview.origin));
    assert!(redirect.header("access-control-expose-headers").contains("location"));
    let undeclared = api.call("GET", "/respond?location=http://localhost:1/", &own, "").await;
    assert_eq!(undeclared.header("location"), "http://localhost:1/");
    let called = api.call("PUT", "/", &own, "").await;
    assert_eq!((called.status, called.header("access-control-allow-credentials")), (200, "true"));

    assert_eq!(page.get("/__wakegate/logout").await.header("set-cookie"), "");
    assert_eq!(page.post_form("/__wakegate/logout", &[("origin", "https://evil.test")], "").await.status, 403);
    let left = page.post_form("/__wakegate/logout", &PAGE_LOAD, "").await;
    assert!(left.header("set-cookie").contains("Max-Age=0"));
    assert!(left.ok().contains(&format!("{}/__wakegate/logout", api.origin)));
    assert_eq!(page.get("/").await.status, 401);
}

#[tokio::test]
async fn only_a_listed_embedder_gets_the_apps_frame_rules_and_cookies_changed() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({ "preview_password": PASSWORD, "embed_origins": ["https://ide.test"] })).await;
    let frame = |site, referer| {
        [("sec-fetch-site", site), ("sec-fetch-mode", "navigate"), ("sec-fetch-dest", "iframe"), ("referer", referer)]
    };
    let strict = "/respond?x-frame-options=DENY&set-cookie=a%3D1;SameSite%3DStrict\
                  &content-security-policy=img-src%20a;frame-ancestors%20'none'";

    let mut framed = preview.connect(Protocol::H2).await;
    let own_form = frame("same-origin", &preview.origin);
    let signed_in = framed.post_form("/__wakegate/login", &own_form, "password=correct+horse").await;
    assert!(signed_in.header("set-cookie").ends_with("SameSite=None; Secure; Partitioned"));
    let page = framed.call("GET", strict, &frame("cross-site", "https://ide.test/"), "").await;
    assert_eq!(page.header("x-frame-options"), "");
    assert_eq!(page.header("set-cookie"), "a=1;SameSite=None; Secure; Partitioned");
    let policies = Vec::from_iter(page.headers.get_all("content-security-policy"));
    assert_eq!(policies, ["img-src a", "frame-ancestors 'self' https://ide.test"]);

    let elsewhere = framed.call("GET", "/", &frame("cross-site", "https://ide.test.evil.test/"), "").await;
    assert!(elsewhere.status == 401 && elsewhere.text().contains("new tab") && !elsewhere.text().contains("<form"));
    let mut in_a_tab = preview.signed_in(Protocol::H2).await;
    assert_eq!(in_a_tab.get(strict).await.header("set-cookie"), "a=1;SameSite=Strict");
    preview.set_access(json!({ "embed_origins": [] })).await;
    assert_eq!(in_a_tab.get(strict).await.header("x-frame-options"), "DENY");
}
