use axum::body::Body;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{Client, Driver, Preview, Protocol, Server, free_port, promptly, text_body};

/// Sends bytes as they are, with HOST standing for the preview's, and reads until the gateway closes.
async fn raw(preview: &Preview<'_>, request: &str) -> String {
    let mut stream = Client::tls_stream(&preview.origin, &preview.server.state_file("ca.pem"), Protocol::H1).await;
    stream.write_all(request.replace("HOST", &preview.origin["https://".len()..]).as_bytes()).await.unwrap();
    let mut response = Vec::new();
    let _ = promptly(stream.read_to_end(&mut response)).await;
    String::from_utf8(response).unwrap()
}

#[tokio::test]
async fn the_app_gets_the_same_request_and_only_the_gateways_word_on_where_it_came_from() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let (public, local) = (&preview.origin["https://".len()..], format!("localhost:{}", preview.port));
    for protocol in Protocol::BOTH {
        let mut client = preview.connect(protocol).await;
        let forged =
            ["x-forwarded-for", "x_forwarded_for", "x-forwarded-host", "x-forwarded.port", "forwarded", "x-real-ip"];
        let sent = [&forged.map(|name| (name, "forged"))[..], &[("x-kept", "1"), ("x-kept", "2")]].concat();
        let seen = client.call("GET", "/a/%2F/../b//?x=%20", &sent, "").await.json();
        assert_eq!(seen["uri"], "/a/%2F/../b//?x=%20");
        let headers = json!({ "host": local, "x-kept": "1\n2", "x-forwarded-for": "127.0.0.1", "x-forwarded-host": public, "x-forwarded-proto": "https" });
        assert_eq!(seen["headers"], headers);

        for (origin, seen_as, forwarded_host) in [
            (&*preview.origin, &*format!("http://{local}"), &*local),
            ("https://evil.test", "https://evil.test", public),
        ] {
            let seen = client.call("POST", "/", &[("origin", origin)], "").await.json();
            assert_eq!([&seen["headers"]["origin"], &seen["headers"]["x-forwarded-host"]], [seen_as, forwarded_host]);
        }
        let redirect = client.get(&format!("/respond?status=302&location=http://{local}/next")).await;
        assert_eq!(redirect.header("location"), format!("{}/next", preview.origin));
    }
}

#[tokio::test]
async fn bodies_stream_both_ways_at_once() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    for protocol in Protocol::BOTH {
        let (pieces, mut queue) = tokio::sync::mpsc::channel::<std::io::Result<&str>>(1);
        let upload = Body::from_stream(futures_util::stream::poll_fn(move |cx| queue.poll_recv(cx)));
        let mut client = preview.connect(protocol).await;
        let mut echo = client.start("POST", "/duplex", &[], upload).await.into_body();
        for piece in ["one", "two"] {
            pieces.send(Ok(piece)).await.unwrap();
            assert_eq!(text_body(&mut echo).await.unwrap().unwrap(), piece);
        }
        drop(pieces);
        assert_eq!(text_body(&mut echo).await.unwrap(), None);
    }
}

#[tokio::test]
async fn large_bodies_and_heads_arrive_whole() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    for (protocol, depth) in [(Protocol::H1, "frozen"), (Protocol::H2, "stopped")] {
        let mut client = preview.connect(protocol).await;
        let download = client.get("/bytes/5000000").await.body;
        assert!(download.iter().copied().eq((0..=250).cycle().take(5_000_000)));
        let head = client.call("HEAD", "/bytes/77", &[], "").await;
        assert_eq!((head.header("content-length"), head.text()), ("77", ""));

        preview.sleep(depth).await;
        let seen = client.call("PUT", "/", &[], vec![3; 50_000_000]).await.json();
        assert_eq!([&seen["length"], &seen["sum"]], [50_000_000, 150_000_000]);

        let cookie = format!("big={}", "x".repeat(30 << 10));
        assert_eq!(client.call("GET", "/", &[("cookie", &cookie)], "").await.json()["headers"]["cookie"], cookie);
        assert_eq!(client.get(&format!("/respond?set-cookie={cookie}")).await.header("set-cookie"), cookie);
        assert_eq!(client.call("GET", "/", &[("cookie", &"x".repeat(65 << 10))], "").await.status, 431);
    }
}

#[tokio::test]
async fn doubtful_requests_are_refused_and_hop_headers_stay_on_their_hop() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    for refused in [
        "GET / HTTP/1.1\r\n",
        "GET / HTTP/1.1\r\nHost: HOST\r\nHost: HOST\r\n",
        "GET https://HOST/ HTTP/1.1\r\nHost: other.test\r\n",
        "CONNECT HOST HTTP/1.1\r\nHost: HOST\r\n",
        "POST / HTTP/1.1\r\nHost: HOST\r\nTransfer-Encoding: gzip, chunked\r\n",
    ] {
        let response = raw(&preview, &format!("{refused}Connection: close\r\n\r\n")).await;
        assert!(response.starts_with("HTTP/1.1 400"), "{refused:?} gave {response}");
    }
    let hops =
        "Connection: close, x-hop, x-forwarded-for, upgrade\r\nX-Hop: 1\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked";
    let response = raw(&preview, &format!("GET / HTTP/1.1\r\nHost: HOST\r\n{hops}\r\n\r\n2\r\nhi\r\n0\r\n\r\n")).await;
    assert!(response.contains(r#""x-forwarded-for":"127.0.0.1""#) && response.contains(r#""length":2"#), "{response}");
    assert!(!response.contains("x-hop") && !response.contains("h2c"), "{response}");
}

#[tokio::test]
async fn an_app_that_does_not_answer_in_time_gets_a_504() {
    let server = Server::with_settings(Driver::Process, "gateway.response_timeout_secs = 1");
    server.create(json!({})).await.get("/slow").await.assert_error(504, "no response in time");
}

#[tokio::test]
async fn the_plain_listener_only_redirects() {
    let port = free_port();
    let server = Server::with_settings(Driver::Process, &format!("gateway.http = '127.0.0.1:{port}'"));
    let preview = server.create(json!({})).await;
    let host = preview.created["routes"][0]["subdomain"].as_str().unwrap();
    let answer = Client::plain(&format!("http://{host}.preview.test:{port}")).await.get("/a?b").await;
    assert_eq!((answer.status, answer.header("location")), (308, &*format!("{}/a?b", preview.origin)));
}

#[tokio::test]
async fn the_operators_own_certificate_is_served() {
    let (folder, made) =
        (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["*.preview.test".to_owned()]).unwrap());
    let pem = folder.path().join("both.pem");
    std::fs::write(&pem, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    let server = Server::with_settings(Driver::Process, &format!("tls = {{ cert = {pem:?}, key = {pem:?} }}"));
    let preview = server.create(json!({})).await;
    assert_eq!(Client::tls(&preview.origin, &pem, Protocol::H2).await.get("/hello").await.ok(), "hello");
    assert!(!server.state_file("ca.pem").exists());
}
