use serde_json::{Value, json};

use crate::support::{Driver, PAGE_LOAD, PASSWORD, Protocol, Server, free_port, text_body};

#[tokio::test]
async fn a_visitor_meets_the_form_and_lands_where_they_asked() {
    let server = Server::start(Driver::Process);
    let preview = server.create_gated().await;
    for protocol in Protocol::BOTH {
        let mut client = preview.connect(protocol).await;
        let form = client.call("GET", "/deep?q='1'&r=2", &PAGE_LOAD, "").await;
        assert_eq!((form.status, form.header("cache-control")), (401, "no-store"));
        assert!(form.text().contains(r#"name="next" value="/deep?q=&#39;1&#39;&#38;r=2""#), "{}", form.text());
        assert!(!form.text().contains("orse"), "the hint is for the owner");
        client.get("/app.js").await.assert_error(401, "password");

        let wrong = client.sign_in("incorrect horse", "/\"><b>").await;
        assert!(wrong.status == 401 && wrong.text().contains("not right") && !wrong.text().contains("<b>"));
        assert_eq!(client.cookie, None);
        let right = client.sign_in(PASSWORD, "/deep?q=1&r=2").await;
        assert_eq!((right.status, right.header("location")), (303, "/deep?q=1&r=2"));
        let cookie = right.header("set-cookie");
        assert!(
            cookie.starts_with("__Host-")
                && cookie.ends_with("; Path=/; Max-Age=604800; HttpOnly; SameSite=Lax; Secure")
        );
        assert_eq!(client.get("/hello").await.ok(), "hello");
        assert_eq!(client.sign_in(PASSWORD, "//evil.test").await.header("location"), "/");
    }
}

#[tokio::test]
async fn a_long_link_survives_the_form_but_a_huge_form_is_refused() {
    let server = Server::start(Driver::Process);
    let mut client = server.create_gated().await.connect(Protocol::H2).await;
    let link = format!("/?state={}", "/".repeat(9000));
    let form = client.call("GET", &link, &PAGE_LOAD, "").await;
    let action = form.text().split("action=\"").nth(1).unwrap().split('"').next().unwrap();
    assert_eq!(client.call("POST", action, &[], "password=correct+horse").await.header("location"), link);
    assert_eq!(client.call("POST", action, &[], "x".repeat(8192)).await.status, 401);
    assert_eq!(client.call("POST", action, &[], "x".repeat(8193)).await.status, 413);
}

#[tokio::test]
async fn a_password_matches_in_any_unicode_composition() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({ "preview_password": "crème brûlée" })).await;
    let decomposed = "cre\u{300}me bru\u{302}le\u{301}e";
    let mut client = preview.connect(Protocol::H1).await;
    assert_eq!(client.call("GET", "/hello", &[("x-wakegate-password", decomposed)], "").await.ok(), "hello");
    assert_eq!(client.sign_in(decomposed, "/").await.status, 303);
}

#[tokio::test]
async fn a_cookie_opens_only_its_own_host_even_on_a_shared_connection() {
    let (server, second_port) = (Server::start(Driver::Process), free_port());
    let (mine, theirs) = (server.create_gated().await, server.create_gated().await);
    let other_port = mine.api("GET", &format!("/domain?port={second_port}"), Value::Null).await.json()["url"].take();
    let mut client = mine.signed_in(Protocol::H2).await;
    for (origin, status) in [
        (&*mine.origin, 200),
        (&*theirs.origin, 401),
        (other_port.as_str().unwrap(), 401),
        ("https://preview.test", 404),
    ] {
        client.origin = origin.to_owned();
        assert_eq!(client.get("/hello").await.status, status, "{origin}");
    }
}

#[tokio::test]
async fn the_app_never_sees_or_sets_the_gates_credentials() {
    let server = Server::start(Driver::Process);
    let mut client = server.create_gated().await.signed_in(Protocol::H2).await;
    let sent =
        [("cookie", "a=1"), ("cookie", "b=2"), ("authorization", "Bearer app"), ("x-wakegate-password", PASSWORD)];
    let seen = client.call("GET", "/", &sent, "").await;
    assert_eq!(seen.json()["headers"]["cookie"], "a=1; b=2");
    assert_eq!(seen.json()["headers"]["authorization"], "Bearer app");
    assert!(!seen.text().contains("-wakegate"));

    let set =
        client.get("/respond?set-cookie=__Host-wakegate%3Dx&set-cookie=a%3D1;Domain%3Dpreview.test;Path%3D/").await;
    assert_eq!(Vec::from_iter(set.headers.get_all("set-cookie")), ["a=1;Path=/"]);
}

#[tokio::test]
async fn a_sibling_preview_cannot_borrow_the_cookie() {
    let server = Server::start(Driver::Process);
    let (preview, sibling) = (server.create_gated().await, server.create(json!({})).await);
    let mut client = preview.signed_in(Protocol::H2).await;
    let form = [("origin", &*sibling.origin), ("sec-fetch-site", "same-site"), ("sec-fetch-mode", "navigate")];
    assert_eq!(client.call("POST", "/", &form, "").await.status, 401);
    assert_eq!(client.call("POST", "/__wakegate/login", &form, "password=correct+horse").await.status, 403);
    assert_eq!(client.websocket("/ws", &form[..1]).await.err(), Some(401));
    let other_listener = format!("{}:1", preview.origin.rsplit_once(':').unwrap().0);
    assert_eq!(client.websocket("/ws", &[("origin", &other_listener)]).await.err(), Some(401));
    client.websocket("/ws", &[("origin", &preview.origin)]).await.unwrap().assert_echoes("mine").await;
}

#[tokio::test]
async fn guessing_is_throttled_without_locking_out_anyone_who_is_in() {
    let server = Server::start(Driver::Process);
    let (preview, other) = (server.create_gated().await, server.create_gated().await);
    let (mut guest, mut guesser) = (preview.signed_in(Protocol::H2).await, preview.connect(Protocol::H2).await);
    for _ in 0..5 {
        assert_eq!(guesser.sign_in("wrong guess", "/").await.status, 401);
        assert_eq!(guesser.call("GET", "/", &[("x-wakegate-password", "wrong guess")], "").await.status, 401);
    }
    let refused = guesser.sign_in(PASSWORD, "/").await;
    assert_eq!(refused.status, 429);
    assert!((1..=60).contains(&refused.header("retry-after").parse::<u32>().unwrap()));
    assert_eq!(guesser.call("GET", "/", &[("x-wakegate-password", PASSWORD)], "").await.status, 429);
    assert_eq!(guest.get("/hello").await.ok(), "hello");
    assert_eq!(other.signed_in(Protocol::H2).await.get("/hello").await.ok(), "hello");
}

#[tokio::test]
async fn a_change_of_password_ends_cookies_and_open_streams_and_clearing_it_opens_nothing() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    assert_eq!(preview.api("DELETE", "/preview-password", Value::Null).await.status, 204);
    let mut client = preview.connect(Protocol::H2).await;

    for (method, body, access) in [
        ("PUT", json!({ "password": PASSWORD }), "password"),
        ("PUT", json!({ "password": PASSWORD }), "password"),
        ("DELETE", Value::Null, "links"),
    ] {
        let mut stream = client.start("GET", "/stream", &[], "").await.into_body();
        assert_eq!(text_body(&mut stream).await.unwrap().unwrap(), "first");
        let mut socket = client.websocket("/ws", &[]).await.unwrap();

        let changed = preview.api(method, "/preview-password", body).await;
        assert_eq!(changed.text(), if method == "PUT" { r#"{"preview_password_hint":"orse"}"# } else { "" });
        assert_eq!(preview.show().await["preview_access"], access);
        assert!(text_body(&mut stream).await.is_err());
        assert_eq!(socket.receive().await, None);
        assert_eq!(client.get("/hello").await.status, 401);
        assert_eq!(client.sign_in(PASSWORD, "/").await.status, if access == "password" { 303 } else { 401 });
    }
    assert_eq!(preview.show().await.get("preview_password_hint"), None);
}
