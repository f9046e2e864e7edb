//! A sandbox's files. Contents stream through, except in the two JSON writes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{Stream, StreamExt};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;
use wakegate_agent::AgentError;
use wakegate_agent::protocol::{Entry, FileAnswer, FileFault, FileKind, FileRequest, MAX_PAGE_ENTRIES, Unpack};
use wakegate_lifecycle::{Error, Sandbox};

use super::lists::PAGES;
use super::{SANDBOX, SESSION};
use crate::Api;
use crate::caller::Inside;
use crate::error::{Answer, ApiError, Code};
use crate::input::{Field, Fields, Kind, Query, next_bytes, optional, required, values};
use crate::route::{READ, Route, WRITE, get, post, put};

const BYTES: &str = "application/octet-stream";
const TAR: &str = "application/x-tar";
pub(super) const TARS: &[&str] = &["application/gzip", "application/x-gzip", TAR];
const MAX_JSON_WRITE_BYTES: usize = 64 << 20;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

const PATH: Field = required("path", Kind::Text, "Absolute, or from the work directory. Without ..");
const CWD: Field = optional("cwd", Kind::Text, "Where a relative path starts");
const FILE: &[Field] = &[
    PATH,
    required("contents_b64", Kind::Text, "Base64"),
    optional("mode", Kind::Whole, "In decimal, so 420 is 0644. Default: that of the file that it replaces, or 0644"),
];

pub(super) fn routes() -> Vec<Route> {
    let at = |tail: &str| format!("{SANDBOX}/fs/{tail}");
    let batch = [required("files", Kind::List(&Kind::Object(FILE)), "All are written, or none")];
    let mode = optional("mode", Kind::Text, "In octal");
    let own = [
        get(at("read"), READ, read_json, "Read a file, as base64").query(&[PATH]).gives::<Contents>(200),
        get(at("file"), READ, download, "Read a file").query(&[PATH]).gives_media(BYTES),
        put(at("file"), WRITE, upload, "Write a file").query(&[PATH, mode]).takes_raw(&[BYTES]).gives_nothing(204),
        get(at("archive"), READ, archive, "Read a file or a folder, as a tar").query(&[PATH]).gives_media(TAR),
        post(at("write-batch"), WRITE, write_batch, "Write files")
            .takes(&batch)
            .takes_json_up_to(MAX_JSON_WRITE_BYTES)
            .gives::<Written>(200),
        get(at("stat"), READ, stat, "Describe a path, through symlinks").query(&[PATH]).gives::<Stat>(200),
        get(at("list"), READ, list, "List a folder, folders first").query(&[PATH]).query(PAGES).gives::<Listing>(200),
    ];
    let shared = |base: &str| {
        let (at, recursive) =
            (|tail: &str| format!("{base}/fs/{tail}"), optional("recursive", Kind::Flag, "Default: true"));
        let write =
            post(at("write"), WRITE, write, "Write a file, or unpack a tar into the folder in the header X-Cwd");
        [
            post(at("read"), READ, read, "Read a file")
                .takes(&[PATH, CWD])
                .gives_media(BYTES)
                .breaks_errors_off(base == SANDBOX),
            write.takes(FILE).takes_json_up_to(MAX_JSON_WRITE_BYTES).takes_raw(TARS).gives_nothing(204),
            post(at("mkdir"), WRITE, mkdir, "Make a folder").takes(&[PATH, CWD, recursive]).gives_nothing(204),
        ]
    };
    own.into_iter().chain([SANDBOX, SESSION].into_iter().flat_map(shared)).collect()
}

/// What `read_json` streams.
#[derive(JsonSchema)]
#[expect(dead_code)]
struct Contents {
    path: String,
    contents_b64: String,
    size: u64,
}

#[derive(Serialize, JsonSchema)]
struct Written {
    written: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct Stat {
    path: String,
    exists: bool,
    is_dir: bool,
    is_file: bool,
    size: u64,
    mode: u32,
    /// Unix seconds.
    modified: i64,
}

#[derive(Default, Serialize, JsonSchema)]
struct Listing {
    path: String,
    exists: bool,
    is_dir: bool,
    entries: Vec<Listed>,
    page: usize,
    page_size: usize,
    total: usize,
    has_more: bool,
    /// Always false: every entry is on some page.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    name: String,
    /// `file`, `directory`, `symlink` or `other`.
    #[schemars(with = "String")]
    kind: FileKind,
    size: u64,
    mode: u32,
    modified: i64,
}

fn path_in(query: &Query) -> Answer<String> {
    values::path("path", query.get("path"))
}

fn take_path(fields: &mut Fields) -> Answer<String> {
    let (path, cwd) = (fields.take_path("path")?.ok_or_else(|| ApiError::required("path"))?, fields.take_path("cwd")?);
    Ok(Path::new(&cwd.unwrap_or_default()).join(path).to_string_lossy().into_owned())
}

async fn ask(sandbox: &Arc<Sandbox>, request: FileRequest) -> Result<FileAnswer, Error> {
    let visit = sandbox.visit().await?;
    visit.during(async { visit.agent().files(&request).await?.answer().await }).await
}

/// A failure along the way breaks the answer off, so that no part is taken for the whole.
async fn fetch(
    sandbox: &Arc<Sandbox>,
    request: FileRequest,
) -> Answer<impl Stream<Item = Result<Vec<u8>, Error>> + use<>> {
    let visit = sandbox.visit().await?;
    let mut transfer = visit.during(visit.agent().files(&request)).await?;
    visit.during(transfer.answer()).await?;
    Ok(try_stream! {
        while let Some(bytes) = visit.during(transfer.receive()).await? {
            yield bytes;
        }
    })
}

async fn send(sandbox: &Arc<Sandbox>, request: FileRequest, body: Body) -> Answer<StatusCode> {
    let mut body = body.into_data_stream();
    let send = async {
        let visit = sandbox.visit().await?;
        let mut transfer = visit.during(visit.agent().files(&request)).await?;
        while let Some(bytes) = next_bytes(&mut body).await? {
            visit.during(transfer.send(&bytes)).await?;
        }
        Ok::<_, ApiError>(visit.during(transfer.finish()).await?)
    };
    let sent = send.await;
    if sent.is_err() {
        // A client that is cut off while it sends never reads why.
        let _ = timeout(DRAIN_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await;
    }
    sent.map(|()| StatusCode::NO_CONTENT)
}

async fn raw(sandbox: &Arc<Sandbox>, request: FileRequest, media_type: &'static str) -> Answer<Response> {
    Ok(([(CONTENT_TYPE, media_type)], Body::from_stream(fetch(sandbox, request).await?)).into_response())
}

async fn read(Inside(sandbox): Inside, mut fields: Fields) -> Answer<Response> {
    raw(&sandbox, FileRequest::Read(take_path(&mut fields)?), BYTES).await
}

async fn download(Inside(sandbox): Inside, query: Query) -> Answer<Response> {
    raw(&sandbox, FileRequest::Read(path_in(&query)?), BYTES).await
}

async fn archive(Inside(sandbox): Inside, query: Query) -> Answer<Response> {
    raw(&sandbox, FileRequest::Pack(path_in(&query)?), TAR).await
}

async fn read_json(Inside(sandbox): Inside, query: Query) -> Answer<Response> {
    let path = path_in(&query)?;
    let contents = fetch(&sandbox, FileRequest::Read(path.clone())).await?;
    let json = try_stream! {
        yield format!(r#"{{"path":{},"contents_b64":""#, json!(path));
        let (mut unsent, mut size) = (Vec::new(), 0);
        for await bytes in contents {
            let bytes = bytes?;
            size += bytes.len();
            unsent.extend(bytes);
            // Only whole groups of three bytes encode without padding.
            let rest = unsent.split_off(unsent.len() - unsent.len() % 3);
            yield BASE64_STANDARD.encode(std::mem::replace(&mut unsent, rest));
        }
        yield format!(r#"{}","size":{size}}}"#, BASE64_STANDARD.encode(unsent));
    };
    let body = Body::from_stream(json.map(|text: Result<String, Error>| text));
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

async fn upload(Inside(sandbox): Inside, query: Query, body: Body) -> Answer<StatusCode> {
    let mode = query
        .word("mode", "in octal, up to 777", |text| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777))?;
    send(&sandbox, FileRequest::Write { path: path_in(&query)?, mode }, body).await
}

fn unpack(api: &Api, into: String) -> FileRequest {
    FileRequest::Unpack(Unpack {
        into,
        max_bytes: api.sandboxes.fetcher().max_bytes,
        strip_top: false,
        is_source: false,
    })
}

async fn write(Inside(sandbox): Inside, State(api): State<Api>, request: Request) -> Answer<StatusCode> {
    let [media_type, cwd] = [CONTENT_TYPE.as_str(), "x-cwd"]
        .map(|name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()));
    let media_type = media_type.unwrap_or_default().to_ascii_lowercase();
    if TARS.iter().any(|tar| media_type.starts_with(tar)) {
        let into = values::path("x-cwd", Some(cwd.as_deref().unwrap_or(".")))?;
        return send(&sandbox, unpack(&api, into), request.into_body()).await;
    }
    let (path, mode, contents) = take_file(Fields::from_request(request, &api).await?, "")?;
    send(&sandbox, FileRequest::Write { path, mode }, contents.into()).await
}

fn take_file(mut fields: Fields, prefix: &str) -> Answer<(String, Option<u32>, Vec<u8>)> {
    let [path, contents, mode] = ["path", "contents_b64", "mode"].map(|name| format!("{prefix}{name}"));
    Ok((
        fields.take_path(&path)?.ok_or_else(|| ApiError::required(&path))?,
        fields.take_if(&mode, "in decimal, up to 511: 420 for 0644, or 493 for 0755", |mode| {
            (mode <= 0o777).then_some(mode)
        })?,
        fields.take_base64(&contents)?.ok_or_else(|| ApiError::required(&contents))?,
    ))
}

/// The files go as one tar, which the agent writes whole or not at all.
async fn write_batch(Inside(sandbox): Inside, State(api): State<Api>, mut fields: Fields) -> Answer<Json<Written>> {
    let files: Vec<_> = fields.take("files", "a list of objects")?.ok_or_else(|| ApiError::required("files"))?;
    let (written, work_dir) = (files.len(), sandbox.record().provision.work_dir.clone());
    let mut tar = tar::Builder::new(Vec::new());
    for (index, file) in files.into_iter().enumerate() {
        let name = format!("files[{index}]");
        let prefix = format!("{name}.");
        let (path, mode, contents) = take_file(Fields::nested(&prefix, file, FILE)?, &prefix)?;
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        mode.into_iter().for_each(|mode| header.set_mode(mode));
        let path = Path::new(&work_dir).join(path).components().skip(1).collect::<std::path::PathBuf>();
        tar.append_data(&mut header, path, &contents[..])
            .map_err(|_| ApiError::field(&name, "its path names no file"))?;
    }
    let tar = tar.into_inner().map_err(|error| ApiError::new(Code::Internal, error))?;
    send(&sandbox, unpack(&api, "/".to_owned()), tar.into()).await.map(|_| Json(Written { written }))
}

async fn mkdir(Inside(sandbox): Inside, mut fields: Fields) -> Answer<StatusCode> {
    let (path, parents) = (take_path(&mut fields)?, fields.take_flag("recursive")?.unwrap_or(true));
    ask(&sandbox, FileRequest::MakeDirectory { path, parents }).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn look_up(sandbox: &Arc<Sandbox>, path: &str) -> Answer<Option<Entry>> {
    match ask(sandbox, FileRequest::Stat(path.to_owned())).await {
        Ok(FileAnswer::Stat(entry)) => Ok(Some(entry)),
        Ok(_) => Err(Error::from(AgentError::Confused).into()),
        Err(Error::Agent(AgentError::File(error))) if error.fault == FileFault::Missing => Ok(None),
        Err(error) => Err(error.into()),
    }
}

async fn stat(Inside(sandbox): Inside, query: Query) -> Answer<Json<Stat>> {
    let path = path_in(&query)?;
    let Some(Entry { kind, size, mode, modified_secs: modified, .. }) = look_up(&sandbox, &path).await? else {
        return Ok(Json(Stat { path, ..Stat::default() }));
    };
    let (is_dir, is_file) = (kind == FileKind::Directory, kind == FileKind::File);
    Ok(Json(Stat { path, exists: true, is_dir, is_file, size, mode, modified }))
}

async fn list(Inside(sandbox): Inside, query: Query) -> Answer<Json<Listing>> {
    let (path, (page, page_size)) = (path_in(&query)?, query.page(MAX_PAGE_ENTRIES)?);
    let kind = look_up(&sandbox, &path).await?.map(|entry| entry.kind);
    let (exists, is_dir) = (kind.is_some(), kind == Some(FileKind::Directory));
    let empty = Listing { path: path.clone(), exists, is_dir, page, page_size, ..Listing::default() };
    if !is_dir {
        return Ok(Json(empty));
    }
    let request = FileRequest::List { path, skip: (page - 1) * page_size, take: page_size };
    let FileAnswer::List { entries, total } = ask(&sandbox, request).await? else {
        return Err(Error::from(AgentError::Confused).into());
    };
    let listed =
        |Entry { name, kind, size, mode, modified_secs }| Listed { name, kind, size, mode, modified: modified_secs };
    Ok(Json(Listing {
        entries: entries.into_iter().map(listed).collect(),
        total,
        has_more: page * page_size < total,
        ..empty
    }))
}
