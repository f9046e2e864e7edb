//! The name that an app is addressed by. `tests/real/test_apps.py` holds the rule against real apps.

use serde_json::json;

use crate::support::{Driver, Protocol, Server};

#[tokio::test]
async fn what_the_app_sees_agrees_all_public_or_all_localhost() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let (public, local) = (preview.authority(), &*format!("localhost:{}", preview.port));
    let (own, foreign, mapped) = (&*preview.origin, "https://evil.test", &*format!("http://{local}"));
    let mut client = preview.connect(Protocol::H2).await;
    client.get("/").await.ok();
    for (setting, origin, expected) in [
        ("auto", own, [public, public, "https", own]),
        ("localhost", own, [local, local, "http", mapped]),
        ("localhost", foreign, [local, local, "https", foreign]),
        ("public", own, [public, public, "https", own]),
    ] {
        preview.set_access(json!({ "host_header": setting })).await;
        let seen = client.call("POST", "/", &[("origin", origin)], "").await.json();
        let names = ["host", "x-forwarded-host", "x-forwarded-proto", "origin"];
        assert_eq!(names.map(|name| seen["headers"][name].as_str().unwrap()), expected, "{setting}");
    }
    let redirect = client.get(&format!("/respond?status=302&location={mapped}/next")).await;
    assert_eq!(redirect.header("location"), format!("{own}/next"));
}

#[tokio::test]
async fn an_app_that_refuses_its_public_name_is_localhost_from_then_on() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    let mut client = preview.connect(Protocol::H2).await;
    let host = |name: &str| format!("\r\nhost: {name}");
    let dev_server = async { [app.answer("403 Forbidden", "Blocked host").await, app.answer("200 OK", "page").await] };
    let (page, [first, second]) = tokio::join!(client.get("/"), dev_server);
    assert_eq!(page.ok(), "page");
    assert!(first.contains(&host(preview.authority())) && second.contains(&host("localhost:")));

    let (refused, third) = tokio::join!(client.get("/secret"), app.answer("403 Forbidden", "Not yours"));
    assert!(third.contains(&host("localhost:")) && refused.text() == "Not yours");

    preview.act("restart").await;
    assert!(tokio::join!(client.get("/"), app.answer("200 OK", "")).1.contains(&host(preview.authority())));
}

#[tokio::test]
async fn the_ordinary_errors_of_an_app_that_takes_its_public_name_change_nothing() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    let mut client = preview.connect(Protocol::H2).await;
    for answers in [&["200 OK"][..], &["400 Bad Request"], &["403 Forbidden", "429 Too Many Requests"], &["200 OK"]] {
        let play = async {
            assert!(app.answer(answers[0], "").await.contains(&format!("\r\nhost: {}", preview.authority())));
            for again in &answers[1..] {
                app.answer(again, "").await;
            }
        };
        assert_eq!(tokio::join!(client.get("/"), play).0.status.to_string(), answers[answers.len() - 1][..3]);
    }
}

#[tokio::test]
async fn a_post_is_never_tried_twice_and_a_real_refusal_is_soon_believed() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    let mut client = preview.connect(Protocol::H2).await;
    assert_eq!(tokio::join!(client.call("POST", "/", &[], ""), app.answer("403 Forbidden", "")).0.status, 403);
    for tries in [2, 2, 2, 1, 1] {
        let refuse = async {
            for _ in 0..tries {
                app.answer("403 Forbidden", "").await;
            }
        };
        assert_eq!(tokio::join!(client.get("/"), refuse).0.status, 403);
    }
}
