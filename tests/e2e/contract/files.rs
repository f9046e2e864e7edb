use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::support::{Answer, Driver, Server, eventually, gzip, tar_of};

on_every_backend!(
    any_bytes_go_in_and_come_out,
    a_large_file_streams_past_the_gateways_memory,
    a_write_is_whole_or_absent,
    an_archive_of_a_growing_file_is_well_formed,
    no_path_leads_out_of_the_sandbox,
);

async fn any_bytes_go_in_and_come_out(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(1_000_001));
    let encoded = BASE64_STANDARD.encode(&bytes);
    let path = format!("{}/a/b/ü x", preview.created["sandbox"]["cwd"].as_str().unwrap());
    assert_eq!(
        preview.api("POST", "/fs/write", json!({ "path": path, "contents_b64": encoded, "mode": 0o750 })).await.status,
        204
    );
    assert!(preview.api("POST", "/fs/read", json!({ "path": "ü x", "cwd": "a/b" })).await.body == bytes);
    let read = preview.get_json("/fs/read?path=a/b/%C3%BC+x").await;
    assert!(read == json!({ "path": "a/b/ü x", "contents_b64": encoded, "size": 1_000_001 }));
    preview.api("PUT", "/fs/file?path=a/b/%C3%BC+x", json!(1)).await;
    preview.api("POST", "/fs/write-batch", json!({ "files": [{ "path": path, "contents_b64": "" }] })).await.ok();
    let stat = preview.get_json("/fs/stat?path=a/b/%C3%BC+x").await;
    assert_eq!((&stat["size"], &stat["mode"]), (&json!(0), &json!(0o750)));

    let files = json!({ "files": [{ "path": "a/1", "contents_b64": "MQ==" }, { "path": "a/2", "contents_b64": "" }] });
    assert_eq!(preview.api("POST", "/fs/write-batch", files).await.json()["written"], 2);
    assert_eq!(preview.untar("a", gzip(&tar_of(&[("z/3", "3"), ("./1", "one")]))).await.status, 204);
    assert_eq!(preview.api("POST", "/fs/mkdir", json!({ "path": "a/y/deep" })).await.status, 204);
    assert_eq!(preview.sh("ln -s 1 a/link; cat a/1 a/2 a/z/3").await, "one3");
    let page = preview.get_json("/fs/list?path=a&page=2&page_size=3").await;
    let names = Vec::from_iter(
        page["entries"].as_array().unwrap().iter().map(|entry| format!("{} {}", entry["name"], entry["kind"])),
    );
    assert_eq!(names, [r#""1" "file""#, r#""2" "file""#, r#""link" "symlink""#]);
    assert_eq!((&page["total"], &page["has_more"]), (&json!(6), &json!(false)));

    assert_eq!(preview.get_json("/fs/stat?path=nothing").await["exists"], false);
    assert_eq!(preview.get_json("/fs/stat?path=a/1/below").await["exists"], false);
    assert_eq!(
        preview.api("GET", "/fs/file?path=nothing", Value::Null).await.json()["error"]["code"],
        "file_not_found"
    );
    preview.api("GET", "/fs/file?path=a", Value::Null).await.assert_error(400, "is a directory");
    preview.sh("mkfifo pipe").await;
    preview.api("GET", "/fs/file?path=pipe", Value::Null).await.assert_error(400, "not an ordinary file");
}

async fn a_large_file_streams_past_the_gateways_memory(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    let before = server.peak_memory();
    let pieces = futures_util::stream::iter((0..2048).map(|_| Ok::<_, std::io::Error>(&[7_u8; 1 << 16][..])));
    assert_eq!(preview.start("PUT", "/fs/file?path=big", &[], Body::from_stream(pieces)).await.status(), 204);
    let back = preview.api("GET", "/fs/file?path=big", Value::Null).await.body;
    assert!(back == vec![7; 128 << 20]);
    assert!(server.peak_memory() - before < 48 << 20);
}

async fn a_write_is_whole_or_absent(driver: Driver) {
    let server = Server::with_settings(driver, "sources.max_mb = 1");
    let preview = server.create(json!({ "command": null })).await;
    preview.sh("echo old > kept; mkdir folder").await;
    let untouched = async || preview.sh("ls -A; cat kept").await == "folder\nkept\nold\n";

    let mut socket = tokio::net::TcpStream::connect(server.api_origin.trim_start_matches("http://")).await.unwrap();
    let head = format!(
        "PUT /v1/sandboxes/{}/fs/file?path=kept HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\n",
        preview.id,
        server.token()
    );
    socket.write_all(format!("{head}content-length: 100\r\n\r\nhalf").as_bytes()).await.unwrap();
    eventually("the write has begun", async || !untouched().await).await;
    assert_eq!(preview.sh("cat kept").await, "old\n");
    drop(socket);
    eventually("nothing of it is left", untouched).await;

    let whole = tar_of(&[("kept", "new"), ("new/file", "new")]);
    let mut wrong_checksum = gzip(&whole);
    *wrong_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    for (archive, status, reason) in [
        (whole[..1024].to_vec(), 400, "not a whole tar"),
        (whole[..1537].to_vec(), 400, "not a whole tar"),
        (wrong_checksum, 400, "not a whole tar"),
        (b"no tar".repeat(200), 400, "not a whole tar"),
        (tar_of(&[("kept", "new"), ("folder", "a file")]), 400, "is a directory"),
        (tar_of(&[("kept", "new"), ("kept/below", "")]), 400, "not a directory"),
        (gzip(&tar_of(&[("kept", "new"), ("bomb", &"0".repeat(2 << 20))])), 413, "more than 1 MiB"),
    ] {
        preview.untar(".", archive).await.assert_error(status, reason);
        assert!(untouched().await, "{reason}");
    }
    let files = json!({ "files": [{ "path": "kept", "contents_b64": "" }, { "path": "folder", "contents_b64": "" }] });
    preview.api("POST", "/fs/write-batch", files).await.assert_error(400, "is a directory");
    assert!(untouched().await);
}

async fn no_path_leads_out_of_the_sandbox(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null, "env": { "KEY": "s3cret" } })).await;
    let outside = tempfile::tempdir().unwrap();
    std::fs::write(outside.path().join("host"), "s3cret").unwrap();
    let outside_path = outside.path().to_str().unwrap();
    preview.sh(&format!("ln -s {outside_path} out; ln -s {outside_path}/host file")).await;

    for path in [&format!("{outside_path}/host"), "out/host", "file", "../../../secret.key", "/proc/self/environ"] {
        let answer = preview.api("GET", &format!("/fs/file?path={path}"), Value::Null).await;
        assert!(matches!(answer.status, 400 | 404) && !answer.text().contains("s3cret"), "{path}: {answer:?}");
    }
    let packed = preview.api("GET", "/fs/archive?path=/proc/self/environ", Value::Null).await;
    assert!(!String::from_utf8_lossy(&packed.body).contains("PATH="));
    for path in [&format!("{outside_path}/new"), "out/new", "file"] {
        preview.api("PUT", &format!("/fs/file?path={path}"), json!("changed")).await;
    }
    preview.untar(".", tar_of(&[("out/new", "changed")])).await;
    preview.api("POST", "/fs/mkdir", json!({ "path": "out/new" })).await;

    let mut through_own_link = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_entry_type(tar::EntryType::Symlink);
    through_own_link.append_link(&mut header, "own", outside_path).unwrap();
    header.set_entry_type(tar::EntryType::Regular);
    through_own_link.append_data(&mut header, "own/new", &[][..]).unwrap();
    let refused: Answer = preview.untar(".", through_own_link.into_inner().unwrap()).await;
    refused.assert_error(400, "not a directory");

    assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(std::fs::read_to_string(outside.path().join("host")).unwrap(), "s3cret");
}

async fn an_archive_of_a_growing_file_is_well_formed(driver: Driver) {
    let server = Server::start(driver);
    let preview = server.create(json!({ "command": null })).await;
    preview
        .sh("mkdir d; touch d/a d/z; head -c 4000000 /dev/zero > d/log; (while :; do echo more; done >> d/log &)")
        .await;
    let packed = preview.api("GET", "/fs/archive?path=d", Value::Null).await.body;
    assert_eq!(tar::Archive::new(&packed[..]).entries().unwrap().map(Result::unwrap).count(), 4);
}
