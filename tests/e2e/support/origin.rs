//! Archives, and a server on loopback that sources are fetched from.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::any;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

pub(crate) const GIT_PASSWORD: &str = "git-s3cret";

pub(crate) fn tar_of(files: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, path, contents.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns its origin.
pub(crate) async fn serve(host: &str, routes: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind((host, 0)).await.unwrap();
    let origin = format!("http://{host}:{}", listener.local_addr().unwrap().port());
    tokio::spawn(axum::serve(listener, routes).into_future());
    origin
}

pub(crate) fn git(folder: &Path, arguments: &[&str], input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("git");
    command.args(["-c", "user.name=test", "-c", "user.email=test@example.test"]).args(arguments).current_dir(folder);
    command.env("GIT_PROTOCOL", "version=2").env("GIT_CONFIG_GLOBAL", "/dev/null");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap().stdout
}

/// Serves the repository at `/app.git` to the user `me`, by git's own protocol.
pub(crate) fn git_routes(folder: &Path) -> axum::Router {
    let (folder, expected) =
        (folder.to_owned(), format!("Basic {}", BASE64_STANDARD.encode(format!("me:{GIT_PASSWORD}"))));
    let answer = async move |uri: Uri, headers: HeaderMap, body: Bytes| {
        if headers.get("authorization").is_none_or(|sent| *sent != *expected) {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        let (kind, flag) =
            if uri.query().is_some() { ("advertisement", "--advertise-refs") } else { ("result", "--no-strict") };
        let output = git(&folder, &["upload-pack", "--stateless-rpc", flag, "."], &body);
        ([("content-type", format!("application/x-git-upload-pack-{kind}"))], output).into_response()
    };
    axum::Router::new().route("/app.git/{*rest}", any(answer))
}
