//! A private image registry on loopback, with one image: `team/app:latest`.

use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::json;

use super::{docker, docker_host};

const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// Serves the files of `rig-bare` to those who send `auth`, and returns its address.
pub(crate) async fn serve_registry(auth: &str) -> String {
    let container = docker(&["create", "rig-bare"]).await;
    let layer = std::process::Command::new("docker")
        .args(["--host", &docker_host(), "export", &container])
        .output()
        .unwrap()
        .stdout;
    docker(&["rm", &container]).await;
    let name = |bytes: &[u8]| format!("sha256:{}", hex::encode(digest(&SHA256, bytes)));
    let config = json!({
        "os": "linux", "architecture": docker(&["version", "-f", "{{.Server.Arch}}"]).await,
        "config": { "Cmd": ["/httpd", "-f", "-p", "80", "-h", "/www"], "ExposedPorts": { "80/tcp": {} } },
        "rootfs": { "type": "layers", "diff_ids": [name(&layer)] },
    });
    let config = config.to_string().into_bytes();
    let part = |kind, bytes: &[u8]| json!({ "mediaType": format!("application/vnd.docker.{kind}"), "size": bytes.len(), "digest": name(bytes) });
    let manifest = json!({
        "schemaVersion": 2, "mediaType": MANIFEST,
        "config": part("container.image.v1+json", &config), "layers": [part("image.rootfs.diff.tar.gzip", &layer)],
    });
    let manifest = manifest.to_string().into_bytes();
    let files = [
        (String::new(), vec![]),
        ("latest".to_owned(), manifest.clone()),
        (name(&manifest), manifest),
        (name(&config), config),
        (name(&layer), layer),
    ];
    let files: HashMap<String, Bytes> = files.into_iter().map(|(name, bytes)| (name, bytes.into())).collect();

    let expected = format!("Basic {auth}");
    let answer = async move |uri: Uri, headers: HeaderMap| match files.get(uri.path().rsplit('/').next().unwrap()) {
        _ if headers.get("authorization").is_none_or(|sent| *sent != *expected) => {
            (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"test\"")]).into_response()
        }
        Some(bytes) => ([("content-type", MANIFEST)], bytes.clone()).into_response(),
        None => {
            (StatusCode::NOT_FOUND, axum::Json(json!({ "errors": [{ "code": "MANIFEST_UNKNOWN" }] }))).into_response()
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    address
}
