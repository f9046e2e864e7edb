//! Clones with the host's git, cut off from the host's settings, and pinned to an address that was checked.

use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process_group, prlimit};
use secrecy::ExposeSecret;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use wakegate_agent::protocol::SOURCE_LIST;

use crate::{Archive, Fetcher, Git, SourceError, http};

/// The first with `http.curloptResolve`. An older one would ignore it, and look the name up again.
const OLDEST_GIT: (u32, u32) = (2, 37);
const MEASURE_EVERY: Duration = Duration::from_millis(250);
const MAX_COMPLAINT_BYTES: u64 = 16 << 10;
/// A small repository of nested trees can make a checkout fill memory before it writes any file.
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const REFS_PATH: &str = "/info/refs";

/// The place and the settings of one clone.
struct Checkout {
    folder: PathBuf,
    settings: Vec<(&'static str, String)>,
    secrets: Vec<String>,
}

/// Ends git's helpers too, if the fetch is cancelled.
struct Group(Option<Pid>);

pub(crate) async fn fetch(fetcher: &Fetcher, git: Git) -> Result<Archive, SourceError> {
    check_git().await?;
    // Git may follow no redirect, since it would check none. This finds where they lead.
    let mut refs = git.url.clone();
    refs.0.set_path(&format!("{}{REFS_PATH}", git.url.0.path().trim_end_matches('/')));
    refs.0.set_query(Some("service=git-upload-pack"));
    let found = http::get(refs, git.login.as_ref(), &fetcher.allowed_networks).await?;
    let url = found.url.to_string();
    let url =
        url.strip_suffix(REFS_PATH).ok_or_else(|| SourceError::Refused(format!("{} is no git repository", git.url)))?;

    let scratch = tempfile::tempdir_in(&fetcher.scratch)?;
    let checkout = Checkout::new(scratch.path().to_owned(), found);
    tokio::select! {
        cloned = checkout.clone_from(url, &git) => cloned?,
        () = outgrown(scratch.path(), fetcher.max_bytes) => return Err(SourceError::TooLarge(fetcher.max_bytes)),
    }

    let mut file = tempfile::tempfile_in(&fetcher.scratch)?;
    let pack = move || {
        let metadata = scratch.path().join(".git");
        if git.strip_metadata {
            std::fs::remove_dir_all(metadata)?;
        } else {
            std::fs::create_dir_all(metadata.join("info"))?;
            std::fs::write(metadata.join("info/exclude"), format!("{SOURCE_LIST}\n"))?;
        }
        wakegate_agent::archive::pack(scratch.path(), Path::new("."), BufWriter::new(&file))?;
        file.rewind().map(|()| Archive { file, strip_top: false })
    };
    Ok(spawn_blocking(pack).await.map_err(io::Error::from)??)
}

/// Whether this host can clone.
pub async fn check_git() -> Result<(), SourceError> {
    let said = Command::new("git").arg("version").output().await.map(|output| output.stdout).unwrap_or_default();
    let said = String::from_utf8_lossy_owned(said);
    let mut numbers = said.split([' ', '.', '\n']).filter_map(|word| word.parse().ok());
    match numbers.next().zip(numbers.next()) {
        Some(version) if version >= OLDEST_GIT => Ok(()),
        _ => Err(SourceError::Refused(format!("the server needs git {}.{} or newer", OLDEST_GIT.0, OLDEST_GIT.1))),
    }
}

impl Checkout {
    fn new(folder: PathBuf, found: http::Found<'_>) -> Self {
        let mut settings = Vec::from_iter(
            [("http.followRedirects", "false"), ("core.logAllRefUpdates", "false"), ("maintenance.auto", "false")]
                .map(|(name, value)| (name, value.to_owned())),
        );
        if let Some((host, first)) = found.url.0.domain().zip(found.addresses.first()) {
            let all =
                found.addresses.iter().filter_map(|address| Some(address.to_string().rsplit_once(':')?.0.to_owned()));
            settings
                .push(("http.curloptResolve", format!("{host}:{}:{}", first.port(), Vec::from_iter(all).join(","))));
        }
        let mut secrets = Vec::new();
        if let Some(login) = found.login {
            let password = login.password.expose_secret();
            let encoded = BASE64_STANDARD.encode(format!("{}:{password}", login.username.expose_secret()));
            settings.push(("http.extraHeader", format!("Authorization: Basic {encoded}")));
            secrets = vec![encoded, password.to_owned()];
        }
        Self { folder, settings, secrets }
    }

    async fn clone_from(&self, url: &str, git: &Git) -> Result<(), SourceError> {
        let depth = git.depth.map(|depth| format!("--depth={depth}"));
        let depth = Vec::from_iter(depth.as_deref());
        let clone = |branch: &[&'static str]| [&["clone", "--quiet", "--template="], &depth[..], branch].concat();
        let Some(revision) = git.revision.as_deref() else {
            return self.git(&[&clone(&[])[..], &["--", url, "."]].concat()).await;
        };
        if self.git(&[&clone(&["--branch"])[..], &[revision, "--", url, "."]].concat()).await.is_ok() {
            return Ok(());
        }
        // Not a branch or a tag, so another ref or a commit. A shortened commit can only be found in the whole history.
        self.git(&["init", "--quiet", "--template="]).await?;
        self.git(&["remote", "add", "origin", url]).await?;
        let target = match self.git(&[&["fetch", "--quiet"], &depth[..], &["origin", revision]].concat()).await {
            Ok(()) => "FETCH_HEAD",
            Err(_) if revision.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                self.git(&["fetch", "--quiet", "origin"]).await.map(|()| revision)?
            }
            Err(error) => return Err(error),
        };
        self.git(&["checkout", "--quiet", "--detach", target, "--"]).await
    }

    /// The settings go in variables, because every user of the host can read arguments.
    async fn git(&self, arguments: &[&str]) -> Result<(), SourceError> {
        let mut command = Command::new("git");
        command.args(arguments).current_dir(&self.folder).process_group(0).env_clear();
        for (ours, theirs) in
            [("PATH", "PATH"), ("SSL_CERT_FILE", "GIT_SSL_CAINFO"), ("SSL_CERT_DIR", "GIT_SSL_CAPATH")]
        {
            command.envs(std::env::var_os(ours).map(|value| (theirs, value)));
        }
        command.envs([
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ALLOW_PROTOCOL", "http:https"),
        ]);
        command.env("GIT_CONFIG_COUNT", self.settings.len().to_string());
        for (index, (name, value)) in self.settings.iter().enumerate() {
            command.env(format!("GIT_CONFIG_KEY_{index}"), name).env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        let limit = Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) };
        if let Some(pid) = group.0 {
            let _ = prlimit(Some(pid), Resource::Data, limit);
        }
        let mut complaint = Vec::new();
        if let Some(mut stderr) = child.stderr.take() {
            (&mut stderr).take(MAX_COMPLAINT_BYTES).read_to_end(&mut complaint).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
        }
        let status = child.wait().await?;
        group.0 = None;
        if status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy_owned(complaint);
        let complaint = self.secrets.iter().fold(complaint, |text, secret| text.replace(secret, "[REDACTED]"));
        let reason = complaint.lines().find_map(|line| line.strip_prefix("fatal: ")).unwrap_or("it failed");
        Err(SourceError::Refused(format!("git: {}", reason.replace(char::is_control, ""))))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Completes once the folder holds more than this.
async fn outgrown(folder: &Path, max_bytes: u64) {
    loop {
        tokio::time::sleep(MEASURE_EVERY).await;
        let mut pending = vec![folder.to_owned()];
        let measure = move || {
            let mut total = 0;
            while let Some(folder) = pending.pop() {
                for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                    let Ok(found) = entry.metadata() else { continue };
                    // An empty file costs the disk something too.
                    total += found.len().max(512);
                    pending.extend(found.is_dir().then(|| entry.path()));
                }
            }
            total
        };
        if spawn_blocking(measure).await.is_ok_and(|total| total > max_bytes) {
            return;
        }
    }
}
