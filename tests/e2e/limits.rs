//! Each limit from both sides, and the floods that they are there for.

use serde_json::json;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::support::{Driver, Preview, Protocol, Server, Wire, eventually, h2};

const GET: &str = "GET /hello HTTP/1.1\r\nHost: HOST\r\n";
const MIB: u64 = 1 << 20;

async fn bare_tcp(preview: &Preview<'_>) -> Wire<TcpStream> {
    let port = preview.origin.rsplit_once(':').unwrap().1;
    Wire::new(TcpStream::connect(format!("127.0.0.1:{port}")).await.unwrap())
}

/// Returns once the gateway has waited out a limit of one second on some other connection.
async fn outlast_a_second(preview: &Preview<'_>) {
    bare_tcp(preview).await.rest().await;
}

#[tokio::test]
async fn a_head_may_reach_its_limits_but_not_pass_them() {
    let server = Server::with_settings(Driver::Process, "limits = { head_kib = 8, headers = 20 }");
    let preview = server.create(json!({})).await;
    for protocol in Protocol::BOTH {
        let status = async |headers: &[(&str, &str)]| {
            preview.connect(protocol).await.call("GET", "/hello", headers, "").await.status
        };
        let (fits, too_long) = ("x".repeat(7800), "x".repeat(8192));
        assert_eq!([status(&[("big", &fits)]).await, status(&[("big", &too_long)]).await], [200, 431]);
        // HTTP/1.1 has the host among its headers.
        let room = if protocol == Protocol::H1 { 19 } else { 20 };
        let many = [("a", "1"); 21];
        assert_eq!([status(&many[..room]).await, status(&many[..=room]).await], [200, 431]);
    }
    let cookies = [("cookie", "a=1"); 50];
    preview.connect(Protocol::H2).await.call("GET", "/", &cookies, "").await.ok();
    preview.get(&format!("/respond?a={0}&b={0}", "x".repeat(3000))).await.ok();

    let ((preview, app), head) = (server.create_puppet().await, format!("200 OK\r\nbig: {}", "x".repeat(8192)));
    tokio::join!(preview.get("/"), app.answer(&head, "")).0.assert_error(502, "too large");
}

#[tokio::test]
async fn a_slow_start_is_cut_off_but_a_connection_at_rest_is_not() {
    let server = Server::with_settings(Driver::Process, "limits = { tls_handshake_secs = 1, head_secs = 2 }");
    let preview = server.create(json!({})).await;
    let mut resting = preview.wire(Protocol::H1).await;
    resting.send(&format!("{GET}\r\n")).await;
    resting.head().await;

    let dripping = async {
        let mut wire = preview.wire(Protocol::H1).await;
        wire.send(&format!("{GET}\r\n")).await;
        wire.head().await;
        wire.send("GET /").await;
        eventually("a dripping head is cut off", async || !wire.offer(b"a").await).await;
    };
    let pinging = async {
        let mut wire = preview.wire(Protocol::H2).await;
        let ping = h2::frame(h2::PING, 0, 0, &[0; 8]);
        eventually("pings do not stand for a request", async || !wire.offer(&ping).await).await;
    };
    let stalled_form = async {
        let mut wire = preview.wire(Protocol::H1).await;
        wire.send("POST /__wakegate/login HTTP/1.1\r\nHost: HOST\r\nContent-Length: 9\r\n\r\n").await;
        assert!(wire.head().await.starts_with("HTTP/1.1 408"));
    };
    tokio::join!(dripping, pinging, stalled_form, async { preview.wire(Protocol::H1).await.rest().await });
    outlast_a_second(&preview).await;
    resting.send(&format!("{GET}\r\n")).await;
    assert!(resting.head().await.contains("200 OK"));
}

#[tokio::test]
async fn idle_connections_and_tunnels_are_closed_but_a_quiet_response_is_not() {
    let limits = "limits = { keep_alive_secs = 1, tunnel_idle_secs = 2, stall_secs = 1, response_secs = 1 }";
    let server = Server::with_settings(Driver::Process, limits);
    let preview = server.create(json!({})).await;
    let (mut old, mut new) = (preview.wire(Protocol::H1).await, preview.wire(Protocol::H2).await);
    old.send(&format!("{GET}\r\n")).await;
    assert!(new.offer(&new.get_frame(1, "/hello", &[])).await);
    let mut streams = Vec::new();
    for protocol in Protocol::BOTH {
        streams.push(preview.connect(protocol).await.start("GET", "/stream", &[], "").await);
    }
    let mut talking = preview.connect(Protocol::H1).await.websocket("/ws", &[]).await.unwrap();
    let mut silent = preview.connect(Protocol::H2).await.websocket("/ws", &[]).await.unwrap();

    tokio::select! {
        () = eventually("never", async || (talking.assert_echoes("still here").await, false).1) => {}
        ended = silent.receive() => assert_eq!(ended, None),
    }
    talking.send("the last").await;
    assert!(talking.receive().await.is_some());
    assert!(old.rest().await.ends_with("hello"));
    assert_eq!(new.frame_among(&[h2::GOAWAY]).await, Some((h2::GOAWAY, 0)));
    for _ in &streams {
        preview.connect(Protocol::H1).await.call("POST", "/release", &[], "").await.ok();
    }
    for stream in streams {
        assert_eq!(crate::support::Answer::read(stream).await.ok(), "firstreleased");
    }
    preview.get("/slow").await.assert_error(504, "no response in time");
}

#[tokio::test]
async fn a_visitor_who_stops_sending_or_reading_loses_the_apps_connection() {
    let server = Server::with_settings(Driver::Process, "limits.stall_secs = 1");
    let (preview, app) = server.create_puppet().await;
    let mut sender = preview.wire(Protocol::H1).await;
    sender.send("POST / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 9\r\n\r\nhalf").await;
    assert!(app.accept().await.rest().await.ends_with("half"));
    assert!(sender.head().await.starts_with("HTTP/1.1 408"));

    for protocol in Protocol::BOTH {
        let mut reader = preview.wire(protocol).await;
        match protocol {
            Protocol::H1 => reader.send(&format!("{GET}\r\n")).await,
            Protocol::H2 => assert!(reader.offer(&reader.get_frame(1, "/", &[])).await),
        }
        let mut response = app.accept().await;
        response.head().await;
        response.send("HTTP/1.1 200 OK\r\n\r\n").await;
        let mut sent = 0;
        while response.offer(&[0; 1 << 16]).await {
            sent += 1 << 16;
            assert!(sent < 100 * MIB, "the gateway took more than any socket holds");
        }
    }
}

#[tokio::test]
async fn no_timer_but_the_wakes_runs_while_a_request_is_held() {
    let limits =
        "limits = { tls_handshake_secs = 1, head_secs = 1, keep_alive_secs = 1, stall_secs = 1, response_secs = 1 }";
    let server = Server::with_settings(Driver::Process, limits);
    let preview = server.create_slow_starter().await;
    let upload = async |protocol| preview.connect(protocol).await.call("PUT", "/", &[], vec![1; 20 << 20]).await;
    let meanwhile = async {
        for _ in 0..3 {
            outlast_a_second(&preview).await;
        }
        preview.let_start();
    };
    let (old, new, ()) = tokio::join!(upload(Protocol::H1), upload(Protocol::H2), meanwhile);
    assert_eq!([&old.json()["sum"], &new.json()["sum"]], [20 << 20; 2]);
}

#[tokio::test]
async fn one_connection_too_many_is_closed_until_there_is_room() {
    let server = Server::with_settings(Driver::Process, "limits = { connections = 2, tls_handshake_secs = 600 }");
    let preview = server.create(json!({})).await;
    let (mut first, second) = (preview.connect(Protocol::H1).await, preview.connect(Protocol::H2).await);
    assert_eq!(bare_tcp(&preview).await.rest().await, "");
    first.get("/hello").await.ok();
    drop(second);
    eventually("a new connection gets TLS's own complaint", async || {
        let mut wire = bare_tcp(&preview).await;
        wire.offer(b"not a handshake").await && !wire.rest().await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn streams_and_cancels_are_counted_on_each_connection() {
    let server = Server::with_settings(Driver::Process, "limits = { h2_streams = 2, h2_cancels = 5 }");
    let preview = server.create(json!({})).await;
    let mut greedy = preview.wire(Protocol::H2).await;
    assert!(greedy.offer(&[1, 3, 5].map(|stream| greedy.get_frame(stream, "/slow", &[])).concat()).await);
    assert_eq!(greedy.frame_among(&[h2::RST_STREAM, h2::GOAWAY]).await, Some((h2::RST_STREAM, 5)));

    let (preview, app) = server.create_puppet().await;
    let mut fickle = preview.wire(Protocol::H2).await;
    for stream in [1, 3, 5, 7, 9, 11] {
        assert!(fickle.offer(&fickle.get_frame(stream, "/", &[])).await);
        let mut request = app.accept().await;
        request.head().await;
        assert!(fickle.offer(&h2::frame(h2::RST_STREAM, 0, stream, &h2::CANCEL)).await);
        assert_eq!(request.rest().await, "", "the work ends with its stream");
    }
    fickle.offer(&fickle.get_frame(13, "/robots.txt", &[])).await;
    assert_eq!(fickle.frame_among(&[h2::HEADERS]).await, None);
}

#[tokio::test]
async fn floods_of_frames_end_their_connection_and_no_other() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    let mut bystander = preview.connect(Protocol::H2).await;
    bystander.get("/hello").await.ok();
    let before = server.peak_memory();
    for flood in ["resets", "provoked resets", "continuations", "empty data"] {
        let mut wire = preview.wire(Protocol::H2).await;
        let head = |flags| {
            let fields =
                [(":method", "POST"), (":scheme", "https"), (":authority", preview.authority()), (":path", "/")];
            h2::frame(h2::HEADERS, flags, 1, &h2::fields(&fields))
        };
        let frames = |stream: u32| match flood {
            "resets" => {
                [wire.get_frame(stream, "/slow", &[]), h2::frame(h2::RST_STREAM, 0, stream, &h2::CANCEL)].concat()
            }
            "provoked resets" => wire.get_frame(stream, "/slow", &[("connection", "close")]),
            "continuations" if stream == 1 => head(0),
            "continuations" => h2::frame(h2::CONTINUATION, 0, 1, &h2::fields(&[("a", "1")])),
            _ if stream == 1 => head(h2::END_HEADERS),
            _ => h2::frame(h2::DATA, 0, 1, &[]),
        };
        let bytes = Vec::from_iter((0..50_000).flat_map(|index| frames(index * 2 + 1)));
        wire.offer(&bytes).await;
        wire.rest().await;
        bystander.get("/hello").await.ok();
    }
    assert!(server.peak_memory() - before < 40 * MIB);
}

#[tokio::test]
async fn a_client_that_floods_pings_and_reads_nothing_is_dropped() {
    let server = Server::with_settings(Driver::Process, "limits.stall_secs = 1");
    let preview = server.create(json!({})).await;
    let mut wire = preview.wire(Protocol::H2).await;
    assert!(wire.offer(&wire.get_frame(1, "/slow", &[])).await);
    let before = server.peak_memory();
    let flood = [h2::frame(h2::PING, 0, 0, &[0; 8]), h2::frame(h2::SETTINGS, 0, 0, &[])].concat().repeat(4000);
    let mut sent = 0;
    while wire.offer(&flood).await {
        sent += flood.len() as u64;
        assert!(sent < 100 * MIB, "the gateway took more than any socket holds");
    }
    assert!(server.peak_memory() - before < 20 * MIB);
}

#[tokio::test]
async fn memory_stays_bounded_under_slow_readers_and_slow_writers() {
    let server = Server::start(Driver::Process);
    let preview = server.create(json!({})).await;
    preview.get("/bytes/1000000").await;
    let before = server.peak_memory();
    let (mut readers, mut writers) = (Vec::new(), Vec::new());
    for _ in 0..25 {
        for protocol in Protocol::BOTH {
            readers.push(preview.connect(protocol).await.start("GET", "/endless", &[], "").await);
            let mut writer = preview.wire(Protocol::H1).await;
            writer.send("PUT / HTTP/1.1\r\nHost: HOST\r\nContent-Length: 1000000000\r\n\r\nslow").await;
            writers.push(writer);
        }
    }
    let mut last = String::new();
    eventually("the app can send no more", async || {
        let now = preview.get("/peek").await.ok().to_owned();
        std::mem::replace(&mut last, now.clone()) == now
    })
    .await;
    assert!(server.peak_memory() - before < 50 * MIB, "{}", server.peak_memory() - before);
}

#[tokio::test]
async fn memory_stays_bounded_under_a_flood_of_sign_ins() {
    let server = Server::start(Driver::Process);
    let mut clients = Vec::new();
    for _ in 0..10 {
        let client = server.create_gated().await.connect(Protocol::H2).await;
        clients.extend((0..100).map(|_| client.share()));
    }
    let before = server.peak_memory();
    let guess = async |mut client: crate::support::Client| client.sign_in("wrong guess", "/").await.status;
    let statuses = JoinSet::from_iter(clients.into_iter().map(guess)).join_all().await;
    assert!(statuses.iter().all(|status| [401, 429, 503].contains(status)));
    assert!(statuses.iter().filter(|status| **status == 401).count() <= 100);
    // Each hash takes 19 MiB while it runs.
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    assert!(server.peak_memory() - before < (60 + 20 * cores) * MIB, "{}", server.peak_memory() - before);
}
