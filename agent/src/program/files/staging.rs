//! Makes a write whole or absent: everything goes under temporary names, and is renamed once all of it has come.
//!
//! A temporary file lies in the nearest folder above its target that exists. That is on the target's file system, and
//! needs no new folder that a failure would leave behind.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::{Reach, about};

pub(super) struct Staging<'a> {
    reach: &'a Reach,
    /// By target. Whatever is still here at the end is removed.
    files: BTreeMap<PathBuf, PathBuf>,
    folders: BTreeMap<PathBuf, u32>,
    /// For each target's parent, where its temporary files go.
    shelves: HashMap<PathBuf, PathBuf>,
    next_name: u128,
}

impl<'a> Staging<'a> {
    pub(super) fn new(reach: &'a Reach) -> Self {
        let next_name = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        Self { reach, files: BTreeMap::new(), folders: BTreeMap::new(), shelves: HashMap::new(), next_name }
    }

    /// Without a mode, it gets that of the file which it replaces.
    pub(super) fn add_file(
        &mut self,
        target: PathBuf,
        mode: Option<u32>,
        contents: &mut impl Read,
    ) -> io::Result<File> {
        let mode = mode.unwrap_or_else(|| fs::metadata(&target).map_or(0o644, |old| old.permissions().mode()));
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(self.reserve(target)?)?;
        io::copy(contents, &mut file)?;
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        Ok(file)
    }

    pub(super) fn add_symlink(&mut self, target: PathBuf, leads_to: &Path) -> io::Result<()> {
        symlink(leads_to, self.reserve(target)?)
    }

    pub(super) fn add_hard_link(&mut self, target: PathBuf, original: &Path) -> io::Result<()> {
        let original = self.files.get(original).cloned();
        fs::hard_link(
            original.ok_or_else(|| io::Error::other("links to a file outside the archive"))?,
            self.reserve(target)?,
        )
    }

    pub(super) fn add_folder(&mut self, target: PathBuf, mode: u32) -> io::Result<()> {
        self.reach.check(&target)?;
        self.folders.insert(target, mode);
        Ok(())
    }

    /// Moves everything up a level, if it all lies in one folder of `into`.
    pub(super) fn strip_top_folder(&mut self, into: &Path) -> io::Result<()> {
        let first = self.targets().next().and_then(|target| target.strip_prefix(into).ok()?.iter().next());
        let Some(top) = first.map(|name| into.join(name)) else { return Ok(()) };
        let folders = self.folders.keys().filter(|folder| *folder != into);
        if self.brings_file(&top) || !self.files.keys().chain(folders).all(|path| path.starts_with(&top)) {
            return Ok(());
        }
        let lift = |path: PathBuf| into.join(path.strip_prefix(&top).unwrap_or(Path::new("")));
        self.files = std::mem::take(&mut self.files).into_iter().map(|(target, file)| (lift(target), file)).collect();
        self.shelves =
            std::mem::take(&mut self.shelves).into_iter().map(|(parent, shelf)| (lift(parent), shelf)).collect();
        self.folders = std::mem::take(&mut self.folders).into_iter().map(|(path, mode)| (lift(path), mode)).collect();
        self.shelves.keys().chain(self.folders.keys()).try_for_each(|folder| self.reach.check(folder))
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.keys()
    }

    pub(super) fn brings_file(&self, target: &Path) -> bool {
        self.files.contains_key(target)
    }

    pub(super) fn commit(mut self) -> io::Result<()> {
        let parents = Vec::from_iter(self.shelves.keys().chain(self.folders.keys()));
        // What could fail halfway is refused beforehand. That covers a path through one of the archive's own symlinks.
        for path in parents
            .iter()
            .flat_map(|parent| parent.ancestors().take_while(|path| self.brings_file(path) || !path.is_dir()))
        {
            if self.brings_file(path) || path.symlink_metadata().is_ok() {
                return Err(about(path, &io::ErrorKind::NotADirectory.into()));
            }
        }
        if let Some(path) = self.targets().find(|path| path.symlink_metadata().is_ok_and(|old| old.is_dir())) {
            return Err(about(path, &io::ErrorKind::IsADirectory.into()));
        }
        for (folder, mode) in self.folders.iter().chain(self.shelves.keys().map(|parent| (parent, &0o755))) {
            let made = fs::DirBuilder::new().recursive(true).mode(mode & 0o777 | 0o700).create(folder);
            made.map_err(|error| about(folder, &error))?;
        }
        while let Some(file) = self.files.first_entry() {
            fs::rename(file.get(), file.key()).map_err(|error| about(file.key(), &error))?;
            file.remove();
        }
        Ok(())
    }

    /// A temporary name for the target. A later entry for the same target replaces an earlier one.
    fn reserve(&mut self, target: PathBuf) -> io::Result<PathBuf> {
        let parent = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        if target.iter().any(|name| name.len() > 255) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        if !self.shelves.contains_key(parent) {
            let shelf = parent.ancestors().find(|folder| folder.is_dir()).ok_or(io::ErrorKind::NotFound)?;
            self.reach.check(shelf)?;
            self.shelves.insert(parent.to_owned(), shelf.to_owned());
        }
        self.next_name += 1;
        let temporary = self.shelves[parent].join(format!(".wakegate-{}-{:x}", std::process::id(), self.next_name));
        if let Some(earlier) = self.files.insert(target, temporary.clone()) {
            fs::remove_file(earlier)?;
        }
        Ok(temporary)
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.files.values().for_each(|temporary| drop(fs::remove_file(temporary)));
    }
}
