use std::io::{Read, Write};

use http_body_util::BodyExt;

use crate::support::{Driver, Protocol, Server, promptly};

const SCRIPT: &str = "200 OK\r\nContent-Type: text/javascript; charset=utf-8";
const BROWSER: (&str, &str) = ("accept-encoding", "gzip, deflate, br, zstd");

fn source() -> String {
    (0..40_000).map(|line| format!("export const value{line} = {};\n", line * line % 977)).collect()
}

#[tokio::test]
async fn text_is_compressed_in_the_coding_that_the_client_prefers() {
    let server = Server::start(Driver::Process);
    let ((preview, app), source) = (server.create_puppet().await, source());
    let head = format!("{SCRIPT}\r\nETag: \"v1\"\r\nVary: Origin");
    for protocol in Protocol::BOTH {
        let mut client = preview.connect(protocol).await;
        for (offer, coding) in [
            (BROWSER.1, "zstd"),
            ("zstd;q=0.5, GZIP", "gzip"),
            ("gzip;q=0, zstd ; q=0.000", ""),
            ("identity", ""),
            ("gzip;q=é", ""),
        ] {
            let offer = [("accept-encoding", offer)];
            let answer = tokio::join!(client.call("GET", "/", &offer, ""), app.answer(&head, &source)).0;
            assert_eq!(answer.header("content-encoding"), coding, "{offer:?}");
            let mut decoder: Box<dyn Read> = match coding {
                "zstd" => Box::new(zstd::Decoder::new(&answer.body[..]).unwrap()),
                "gzip" => Box::new(flate2::read::GzDecoder::new(&answer.body[..])),
                _ => Box::new(&answer.body[..]),
            };
            assert!(std::io::read_to_string(&mut decoder).unwrap() == source);
            if !coding.is_empty() {
                assert!(answer.body.len() < source.len() / 4);
                assert_eq!(answer.header("etag"), "W/\"v1\"");
                assert_eq!(Vec::from_iter(answer.headers.get_all("vary")), ["Origin", "Accept-Encoding"]);
            }
        }
    }
}

#[tokio::test]
async fn what_compression_would_change_or_leak_is_left_alone() {
    let server = Server::start(Driver::Process);
    let ((preview, app), source) = (server.create_puppet().await, &source()[..5000]);
    let mut client = preview.connect(Protocol::H2).await;
    for (head, site) in [
        ("200 OK\r\nContent-Type: image/png", "same-origin"),
        ("200 OK\r\nContent-Type: text/css\r\nContent-Encoding: br", "same-origin"),
        ("200 OK\r\nContent-Type: text/css\r\nCache-Control: public, No-Transform", "same-origin"),
        ("200 OK\r\nContent-Type: text/css\r\nContent-Digest: sha-256=:x:", "same-origin"),
        ("200 OK\r\nContent-Type: application/json\r\nETag: \"for-if-match\"", "same-origin"),
        ("206 Partial Content\r\nContent-Type: text/css\r\nContent-Range: bytes 0-4999/9000", "same-origin"),
        (SCRIPT, "cross-site"),
        (SCRIPT, "same-site"),
    ] {
        let headers = [BROWSER, ("sec-fetch-site", site)];
        let answer = tokio::join!(client.call("GET", "/", &headers, ""), app.answer(head, source)).0;
        assert!(answer.body == source && answer.header("content-length") == "5000", "{head} from {site}");
    }
    for status in ["204 No Content", "304 Not Modified"] {
        let head = format!("{status}\r\nContent-Type: text/css");
        let answer = tokio::join!(client.call("GET", "/", &[BROWSER], ""), app.answer(&head, "")).0;
        assert_eq!((answer.header("content-encoding"), answer.text()), ("", ""));
    }
}

#[tokio::test]
async fn each_piece_of_a_stream_arrives_at_once_and_a_break_is_not_hidden() {
    let server = Server::start(Driver::Process);
    let (preview, app) = server.create_puppet().await;
    for (media_type, coding) in [("text/html", "zstd"), ("text/html", "gzip"), ("text/event-stream", "")] {
        let mut client = preview.connect(Protocol::H2).await;
        let begin = async {
            let mut wire = app.accept().await;
            wire.head().await;
            wire.send(&format!("HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nTransfer-Encoding: chunked\r\n\r\n"))
                .await;
            wire
        };
        let offer = [("accept-encoding", if coding.is_empty() { BROWSER.1 } else { coding })];
        let (mut response, mut wire) = tokio::join!(client.start("GET", "/", &offer, ""), begin);
        let (mut received, mut expected) = (Vec::new(), String::new());
        for piece in ["data: 1\n\n", "data: 2\n\n"] {
            wire.send(&format!("{:x}\r\n{piece}\r\n", piece.len())).await;
            expected += piece;
            while decode_so_far(coding, &received) != expected.as_bytes() {
                received.extend(promptly(response.frame()).await.unwrap().unwrap().into_data().unwrap());
            }
        }
        drop(wire);
        assert!(promptly(response.collect()).await.is_err());
    }
}

fn decode_so_far(coding: &str, received: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::new();
    let mut decoder: Box<dyn Write> = match coding {
        "zstd" => Box::new(zstd::stream::write::Decoder::new(&mut decoded).unwrap()),
        "gzip" => Box::new(flate2::write::GzDecoder::new(&mut decoded)),
        _ => Box::new(&mut decoded),
    };
    decoder.write_all(received).and_then(|()| decoder.flush()).unwrap();
    drop(decoder);
    decoded
}
