//! The folder that a server keeps everything in.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use secrecy::ExposeSecret;
use wakegate_auth::{AdminToken, ServerSecret};
use wakegate_certs::Storage;

const STORE: &str = "wakegate.db";
const SECRET: &str = "secret.key";
pub(crate) const ADMIN_TOKEN: &str = "admin.token";
pub(crate) const CA_CERTIFICATE: &str = "ca.pem";

pub(crate) struct DataDir {
    root: PathBuf,
}

impl DataDir {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| path.canonicalize());
        Ok(Self { root: made.with_context(|| format!("cannot make the folder {}", path.display()))? })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Keeps a second server out for as long as the file is open.
    pub(crate) fn lock(&self) -> Result<File> {
        let file = self.private_file("lock")?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => bail!("another Wakegate is using {}", self.root.display()),
            Err(TryLockError::Error(error)) => Err(error).context("cannot lock the folder"),
        }
    }

    /// SQLite would make the file readable by all, and the operator may have made the folder so too.
    pub(crate) fn store_path(&self) -> Result<PathBuf> {
        self.private_file(STORE).map(|_| self.path(STORE))
    }

    /// For sources on their way into a sandbox. A crash may have left some.
    pub(crate) fn empty_scratch(&self) -> Result<PathBuf> {
        let scratch = Self::create(&self.path("scratch"))?.root;
        fs::read_dir(&scratch)?.flatten().for_each(|entry| drop(fs::remove_dir_all(entry.path())));
        Ok(scratch)
    }

    pub(crate) fn secret(&self) -> Result<ServerSecret> {
        if self.path(STORE).exists() && !self.path(SECRET).exists() {
            bail!(
                "{} is missing. The store's passwords and variables cannot be read without it",
                self.path(SECRET).display()
            );
        }
        self.first_start_writes(
            SECRET,
            || ServerSecret::generate().to_text().expose_secret().to_owned(),
            ServerSecret::parse,
        )
    }

    pub(crate) fn admin_token(&self) -> Result<AdminToken> {
        self.first_start_writes(ADMIN_TOKEN, || AdminToken::generate().expose_secret().to_owned(), AdminToken::parse)
    }

    /// Leaves a file alone that is already so, which lets a server start on a full disk.
    pub(crate) fn write(&self, name: &str, contents: &str, mode: u32) -> io::Result<()> {
        if self.load(name)?.is_some_and(|present| present == contents) {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.root)?;
        file.write_all(contents.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(self.path(name))?;
        File::open(&self.root)?.sync_all()
    }

    fn first_start_writes<T, E: std::fmt::Display>(
        &self,
        name: &str,
        generate: impl FnOnce() -> String,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T> {
        let text = self.load(name).transpose().unwrap_or_else(|| {
            let text = generate();
            self.save(name, &format!("{text}\n")).map(|()| text)
        });
        let explain = |error: &dyn std::fmt::Display| anyhow!("{}: {error}", self.path(name).display());
        parse(&text.map_err(|error| explain(&error))?).map_err(|error| explain(&error))
    }

    fn private_file(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Storage for DataDir {
    fn load(&self, name: &str) -> io::Result<Option<String>> {
        match fs::read_to_string(self.path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn save(&self, name: &str, contents: &str) -> io::Result<()> {
        self.write(name, contents, 0o600)
    }
}
