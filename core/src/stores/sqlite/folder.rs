//! The folder beside a database, which holds its feed's history, and the lock that keeps a second
//! feed out. The lock has a file of its own, so that it cannot disturb SQLite's.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::error::Error;
use super::file_id::FileId;
use crate::store_api::BoxError;

pub(super) const HISTORY_FILE: &str = "history.db";
pub(super) const BACKLOG_FILE: &str = "backlog.db";
const LOCK_FILE: &str = "lock";
/// `seqfeed serve --sqlite` keeps here how the feed was last protected.
const SERVE_FILES: [&str; 2] = ["serve.json", "serve.json.new"];

/// The sole right to feed a database.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// Whether it had no history when it was locked.
    pub(super) is_new: bool,
    lock: File,
}

impl Folder {
    pub(super) fn path_for(database: &Path) -> PathBuf {
        let mut path = database.as_os_str().to_owned();
        path.push("-seqfeed");
        path.into()
    }

    /// Creates the folder if need be. From then on only its owner can enter it.
    pub(super) fn lock(database: &Path) -> Result<Self, Error> {
        let path = Self::path_for(database);
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let created = builder.recursive(true).create(&path);
        let created = created.and_then(|()| make_private(&path));
        let lock = created.and_then(|()| File::create(path.join(LOCK_FILE)));
        let lock = lock.map_err(|cause| failed(&path, cause))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::AlreadyAttached),
            Err(TryLockError::Error(cause)) => return Err(failed(&path, cause)),
        }
        let is_new = !path.join(HISTORY_FILE).exists();
        Ok(Self { path, is_new, lock })
    }

    /// Creates the history's file if need be, and notes which files the feed is about to use.
    pub(super) fn files(&self) -> Result<FolderFiles, Error> {
        let history = self.path.join(HISTORY_FILE);
        create_private(&history)?;
        let id = |found: io::Result<fs::Metadata>| match found {
            Ok(metadata) => Ok(FileId::of(&metadata)),
            Err(cause) => Err(failed(&self.path, cause)),
        };
        Ok(FolderFiles([
            (id(fs::metadata(&history))?, history),
            (id(self.lock.metadata())?, self.path.join(LOCK_FILE)),
        ]))
    }

    /// Removes the feed's own files, and fails if the folder has others.
    pub(super) fn remove(self) -> Result<(), Error> {
        // A WAL that outlived its database could be taken for the next one's.
        let files = ["-wal", "-shm", "-journal", ""].map(|suffix| [HISTORY_FILE, suffix].concat());
        let others = SERVE_FILES.into_iter().chain([BACKLOG_FILE, LOCK_FILE]);
        for name in files.iter().map(String::as_str).chain(others) {
            remove_if_present(&self.path.join(name)).map_err(|cause| failed(&self.path, cause))?;
        }
        let path = self.path.clone();
        drop(self);
        fs::remove_dir(&path).map_err(|cause| failed(&path, cause))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a child process, just forked, shares the descriptor.
        let _ = self.lock.unlock();
    }
}

/// The files that a running feed has open.
pub(super) struct FolderFiles([(FileId, PathBuf); 2]);

impl FolderFiles {
    /// Fails if a file has been removed or replaced. The feed would otherwise write a history that
    /// is lost when it stops, and its lock would keep no second feed out.
    pub(super) fn check_in_place(&self) -> Result<(), Error> {
        for (id, path) in &self.0 {
            if !id.is_at(path).map_err(|cause| failed_on(path, cause))? {
                let cause = "they have been removed or replaced; attach again";
                return Err(failed_on(path, cause));
            }
        }
        Ok(())
    }
}

/// Closes the folder to other users. It has a copy of the rows, and they may have no right to read
/// the database.
#[cfg(unix)]
fn make_private(folder: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    match fs::metadata(folder)?.permissions().mode() & 0o077 {
        0 => Ok(()),
        _ => fs::set_permissions(folder, fs::Permissions::from_mode(0o700)),
    }
}

#[cfg(not(unix))]
fn make_private(_: &Path) -> io::Result<()> {
    Ok(())
}

/// Creates an empty file for its owner alone, unless it exists. SQLite gives a WAL the same mode.
pub(super) fn create_private(path: &Path) -> Result<(), Error> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(failed_on(path, cause)),
        _ => Ok(()),
    }
}

pub(super) fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn failed_on(file: &Path, cause: impl Into<BoxError>) -> Error {
    failed(file.parent().unwrap_or(file), cause)
}

pub(super) fn failed(folder: &Path, cause: impl Into<BoxError>) -> Error {
    let (path, cause) = (folder.to_owned(), cause.into());
    Error::Folder { path, cause }
}
