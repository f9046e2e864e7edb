//! `cp`, by the rules of `cp -r`: into the target if that is a folder, and else under the target's name.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, RequestBuilder};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::client::Client;
use crate::print::byte_bar;

#[derive(Clone, Copy)]
pub(super) enum Selection {
    Everything,
    /// Without `.git`, and with `ignores` without what `.gitignore` names.
    Source {
        ignores: bool,
    },
}

pub(super) async fn copy(client: &Client, from: &str, to: &str) -> Result<()> {
    match (remote(from), remote(to)) {
        (None, Some((sandbox, path))) => upload(client, Path::new(from), &client.sandbox(sandbox).await?, path).await,
        (Some((sandbox, path)), None) => download(client, &client.sandbox(sandbox).await?, path, to).await,
        _ => bail!("exactly one side must be in a sandbox, written SANDBOX:PATH"),
    }
}

/// A local path with a colon in it starts with `./` or `/`.
fn remote(text: &str) -> Option<(&str, &str)> {
    let (sandbox, path) = text.split_once(':').filter(|_| !text.starts_with(['.', '/']))?;
    Some((sandbox, if path.is_empty() { "." } else { path }))
}

/// `folder/.` stands for what is in the folder.
fn target(from: &Path, to: &str, to_is_folder: bool) -> PathBuf {
    let name = from.file_name().filter(|_| !from.as_os_str().as_encoded_bytes().ends_with(b"/."));
    Path::new(to).join(name.filter(|_| to_is_folder || to.ends_with('/')).unwrap_or_default()).components().collect()
}

async fn stat(client: &Client, sandbox: &str, path: &str) -> Result<Value> {
    client.json(client.request(Method::GET, &format!("{sandbox}/fs/stat")).query(&[("path", path)])).await
}

async fn upload(client: &Client, from: &Path, sandbox: &str, to: &str) -> Result<()> {
    let found = fs::metadata(from).with_context(|| format!("cannot read {}", from.display()))?;
    let to = target(from, to, stat(client, sandbox, to).await?["is_dir"] == true);
    let request = if found.is_dir() {
        let request = client
            .request(Method::POST, &format!("{sandbox}/fs/write"))
            .header("x-cwd", to.as_os_str().as_encoded_bytes());
        with_tar(client, request, from, Selection::Everything)?
    } else {
        let mode = format!("{:o}", found.permissions().mode() & 0o777);
        let request = client.request(Method::PUT, &format!("{sandbox}/fs/file")).query(&[("path", &to)]);
        request.query(&[("mode", mode)]).body(streamed(File::open(from)?)?)
    };
    client.send(request).await.map(drop)
}

/// Makes a tar of the folder the request's body.
pub(super) fn with_tar(
    client: &Client,
    request: RequestBuilder,
    folder: &Path,
    selection: Selection,
) -> Result<RequestBuilder> {
    let mut file = tempfile::tempfile()?;
    let pack = |to: &mut dyn Write| match selection {
        Selection::Everything => Ok(wakegate_agent::archive::pack(folder, Path::new("."), to)?),
        Selection::Source { ignores } => pack_source(folder, ignores, to),
    };
    let mut writer = BufWriter::with_capacity(256 << 10, &file);
    // Compressing takes longer than loopback does.
    let media_type = if client.is_local {
        pack(&mut writer).map(|()| "application/x-tar")
    } else {
        let mut gzip = GzEncoder::new(&mut writer, Compression::fast());
        pack(&mut gzip).and_then(|()| Ok(gzip.try_finish()?)).map(|()| "application/gzip")
    };
    let media_type = media_type.with_context(|| format!("cannot read {}", folder.display()))?;
    writer.into_inner().map_err(io::IntoInnerError::into_error)?;
    file.rewind()?;
    Ok(request.header(CONTENT_TYPE, media_type).body(streamed(file)?))
}

fn pack_source(folder: &Path, ignores: bool, to: &mut dyn Write) -> Result<()> {
    // A server's own data folder, with its token and its key, is often right beside the project.
    let is_wanted =
        |entry: &ignore::DirEntry| entry.file_name() != ".git" && !entry.path().join("wakegate.db").exists();
    let mut tar = tar::Builder::new(to);
    let mut files = 0;
    for entry in ignore::WalkBuilder::new(folder)
        .standard_filters(ignores)
        .hidden(false)
        .require_git(false)
        .filter_entry(is_wanted)
        .build()
        .skip(1)
    {
        let entry = entry?;
        if let Some(kind) = entry.file_type() {
            wakegate_agent::archive::append(&mut tar, kind, entry.path(), entry.path().strip_prefix(folder)?)?;
            files += usize::from(kind.is_file() || kind.is_symlink());
        }
    }
    eprintln!("Files to send: {files}{}", if ignores { ", without what .gitignore names" } else { "" });
    Ok(tar.finish()?)
}

fn streamed(file: File) -> Result<Body> {
    let reader = byte_bar(file.metadata()?.len()).wrap_async_read(tokio::fs::File::from(file));
    Ok(Body::wrap_stream(ReaderStream::with_capacity(reader, 256 << 10)))
}

/// It is put together beside the target, so a broken transfer leaves nothing, and an archive reaches nothing else.
async fn download(client: &Client, sandbox: &str, from: &str, to: &str) -> Result<()> {
    let found = stat(client, sandbox, from).await?;
    ensure!(found["exists"] == true, "there is no {from} in the sandbox");
    let (is_folder, to) = (found["is_dir"] == true, target(Path::new(from), to, Path::new(to).is_dir()));
    let request = client.request(Method::GET, &format!("{sandbox}/fs/{}", if is_folder { "archive" } else { "file" }));
    let mut contents = client.stream(request.query(&[("path", from)])).await?;
    if to == Path::new("-") {
        return Ok(tokio::io::copy_buf(&mut contents, &mut tokio::io::stdout()).await.map(drop)?);
    }
    let beside =
        if to.is_dir() { &to } else { to.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")) };
    let scratch = tempfile::tempdir_in(beside).with_context(|| format!("cannot write in {}", beside.display()))?;
    let mut arrived = scratch.path().join("arrived");
    let size = found["size"].as_u64().filter(|_| !is_folder).unwrap_or(0);
    let mut file = byte_bar(size).wrap_async_write(tokio::fs::File::create(&arrived).await?);
    tokio::io::copy_buf(&mut contents, &mut file).await?;
    file.flush().await?;
    if is_folder {
        let unpacked = scratch.path().join("unpacked");
        tar::Archive::new(BufReader::new(File::open(&arrived)?)).unpack(&unpacked)?;
        arrived = unpacked.join(Path::new(from).file_name().unwrap_or_default());
    } else {
        let mode = found["mode"].as_u64().and_then(|mode| u32::try_from(mode & 0o755).ok());
        fs::set_permissions(&arrived, fs::Permissions::from_mode(mode.unwrap_or(0o644)))?;
    }
    merge(&arrived, &to).with_context(|| format!("cannot write {}", to.display()))
}

/// Follows no symlink on either side.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if !(from.symlink_metadata()?.is_dir() && to.symlink_metadata().is_ok_and(|old| old.is_dir())) {
        return fs::rename(from, to);
    }
    fs::read_dir(from)?.try_for_each(|entry| entry.and_then(|entry| merge(&entry.path(), &to.join(entry.file_name()))))
}
