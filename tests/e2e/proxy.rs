use axum::body::Body;
use serde_json::json;

use crate::support::{Client, Driver, Preview, Protocol, Server, Wire, free_port, h2, text_body};

/// Sends bytes as they are, with HOST standing for the preview's, and reads until the gateway closes.
async fn raw(preview: &Preview<'_>, request: &str) -> String {
    let mut wire = preview.wire(Protocol::H1).await;
    wire.send(request).await;
    wire.rest().await
}

#[tokio::test]
async fn the_app_gets_the_same_request_and_only_the_gateways_word_on_where_it_came_from() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let public = preview.authority();
    for (protocol, via) in [(Protocol::H1, "1.1 wakegate"), (Protocol::H2, "2 wakegate")] {
        let mut client = preview.connect(protocol).await;
        let forged =
            ["x-forwarded-for", "x_forwarded_for", "x-forwarded-host", "x-forwarded.port", "forwarded", "x-real-ip"];
        let sent = [&forged.map(|name| (name, "forged"))[..], &[("x-kept", "1"), ("x-kept", "2")]].concat();
        let seen = client.call("GET", "/a/%2F/../b//?x=%20", &sent, "").await.json();
        assert_eq!(seen["uri"], "/a/%2F/../b//?x=%20");
        let headers = json!({ "host": public, "x-kept": "1\n2", "x-forwarded-for": "127.0.0.1", "x-forwarded-host": public, "x-forwarded-proto": "https", "via": via });
        assert_eq!(seen["headers"], headers);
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
async fn a_body_is_asked_for_only_after_the_gate_and_never_becomes_a_request() {
    let server = Server::start(Driver::Process);
    let preview = server.create_gated().await;
    preview.sleep("stopped").await;
    let upload = "PUT / HTTP/1.1\r\nHost: HOST\r\nExpect: 100-continue\r\nContent-Length: 2\r\n";
    let mut stranger = preview.wire(Protocol::H1).await;
    stranger.send(&format!("{upload}\r\n")).await;
    assert!(stranger.head().await.starts_with("HTTP/1.1 401"));

    let mut guest = preview.wire(Protocol::H1).await;
    guest.send(&format!("{upload}X-Wakegate-Password: correct horse\r\nConnection: close\r\n\r\n")).await;
    assert!(guest.head().await.starts_with("HTTP/1.1 100"));
    assert_eq!(preview.fact(), "on");
    guest.send("hi").await;
    assert!(guest.rest().await.contains(r#""length":2"#));

    let hidden = format!("GET /robots.txt HTTP/1.1\r\nHost: {}\r\n\r\n", preview.authority());
    let outer = format!("POST / HTTP/1.1\r\nHost: HOST\r\nContent-Length: {}\r\n\r\n{hidden}", hidden.len());
    let responses = raw(&preview, &format!("{outer}GET / HTTP/1.1\r\nHost: HOST\r\nConnection: close\r\n\r\n")).await;
    assert!(responses.starts_with("HTTP/1.1 401") && !responses.contains("Disallow"), "{responses}");
}

#[tokio::test]
async fn nothing_that_http2_can_say_becomes_a_second_request() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    for (path, field) in [
        ("/count HTTP/1.1\r\nx: ", ("a", "1")),
        ("/count", ("a", "1\r\n\r\nGET /count HTTP/1.1")),
        ("/count", ("a: 1\r\nb", "1")),
        ("/count", ("transfer-encoding", "chunked")),
        ("/count", ("content-length", "5")),
        ("/count", ("host", "other.test")),
        ("/count", (":path", "/count")),
        ("count", ("a", "1")),
    ] {
        let mut wire = preview.wire(Protocol::H2).await;
        assert!(wire.offer(&wire.get_frame(1, path, &[field])).await);
        wire.frame_among(&[h2::HEADERS, h2::RST_STREAM, h2::GOAWAY]).await;
        assert_eq!(preview.get("/peek").await.ok(), "0", "{path:?} with {field:?}");
    }
}

#[tokio::test]
async fn an_idle_connection_that_the_app_closes_costs_no_error_and_no_second_post() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    let mut client = preview.connect(Protocol::H2).await;
    for (method, status) in [("GET", 200), ("POST", 502)] {
        let visitor = async {
            client.get("/first").await.ok();
            client.call(method, "/second", &[], "").await.status
        };
        let node = async {
            let mut wire = app.accept().await;
            wire.head().await;
            wire.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
            tokio::select! {
                _ = wire.head() => drop(wire),
                // On a busy machine the connection may be too old for a POST by then.
                mut fresh = app.accept() => drop(fresh.head().await),
            }
            if method == "GET" {
                app.answer("200 OK", "").await;
            }
        };
        assert_eq!(tokio::join!(visitor, node).0, status);
    }
}

#[tokio::test]
async fn a_broken_answer_is_explained_and_its_connection_dropped() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    preview.set_access(json!({ "host_header": "public" })).await;
    let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
    for (headers, reply, reason) in [
        (&upgrade[..], "Unauthorized", "not valid HTTP"),
        (&upgrade, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n", "not asked for"),
        (&[], "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n", "not asked for"),
        (&[], "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", "not valid HTTP"),
    ] {
        let mut client = preview.connect(Protocol::H1).await;
        let broken = async {
            let mut wire = app.accept().await;
            wire.head().await;
            wire.send(reply).await;
            wire.rest().await
        };
        tokio::join!(client.call("GET", "/", headers, ""), broken).0.assert_error(502, reason);
    }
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

#[tokio::test]
async fn a_connection_goes_on_after_a_silence_exactly_where_it_was() {
    let server = Server::with_settings(Driver::Process, "limits.tls_handshake_secs = 1");
    let (preview, (early, app)) = (server.create(json!({})).await, server.create_puppet().await);
    const HELLO: &str = "GET /hello HTTP/1.1\r\nHost: HOST\r\n\r\n";
    const LAST: &str = "GET /count HTTP/1.1\r\nHost: HOST\r\nConnection: close\r\n\r\n";
    let mut resumed = Vec::new();
    let large = "GET /bytes/300000 HTTP/1.1\r\nHost: HOST\r\n\r\n";
    for (before, after) in
        [(HELLO.to_owned(), LAST), (HELLO.to_owned() + &LAST[..9], &LAST[9..]), (large.to_owned(), LAST)]
    {
        let mut wire = preview.wire(Protocol::H1).await;
        wire.send(&before).await;
        resumed.push((wire, after));
    }
    let disguised = "GET /robots.txt HTTP/1.1\r\nHost: HOST\r\n\r\n".replace("HOST", early.authority());
    let mut uploader = early.wire(Protocol::H1).await;
    uploader.send(&format!("POST / HTTP/1.1\r\nHost: HOST\r\nContent-Length: {}\r\n\r\n.", disguised.len() + 1)).await;
    let mut at_app = app.accept().await;
    at_app.head().await;
    at_app.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n").await;
    assert!(uploader.head().await.contains("202"));

    // A second has passed when the gateway gives up on a handshake that never began.
    let port = preview.authority().rsplit(':').next().unwrap();
    Wire::new(tokio::net::TcpStream::connect(format!("127.0.0.1:{port}")).await.unwrap()).rest().await;

    for (number, (mut wire, after)) in resumed.into_iter().enumerate() {
        wire.send(after).await;
        let all = wire.rest().await;
        assert_eq!(all.matches("HTTP/1.1 200").count(), 2);
        assert!(all.ends_with(&format!("\r\n\r\n{}", number + 1)) && (number < 2 || all.len() > 300_000));
    }
    uploader.send(&disguised).await;
    assert_eq!(at_app.head().await, format!(".{disguised}"));
}

#[tokio::test]
async fn the_key_that_a_client_sends_first_is_taken_without_a_second_round_trip() {
    use rustls::crypto::aws_lc_rs::default_provider;
    use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
    let server = Server::start(Driver::Process);
    let (preview, ca) = (server.create(json!({})).await, server.state_file("ca.pem"));
    let browser = [X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    for offer in [&browser[..], &browser[1..], &browser[2..]] {
        let provider = rustls::crypto::CryptoProvider { kx_groups: offer.into(), ..default_provider() };
        let stream = Client::tls_stream_with(provider, &preview.origin, &ca, Protocol::H1).await;
        let tls = stream.get_ref().1;
        assert_eq!(tls.handshake_kind(), Some(rustls::HandshakeKind::Full));
        assert_eq!(tls.negotiated_key_exchange_group().unwrap().name(), offer[0].name());
    }
}
