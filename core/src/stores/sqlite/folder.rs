//! The folder beside a database, which holds its feed's history, and the lock that keeps a second
//! feed out. The lock has a file of its own, so that it cannot disturb SQLite's.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::error::Error;
use crate::store_api::BoxError;

pub(super) const HISTORY_FILE: &str = "history.db";
const LOCK_FILE: &str = "lock";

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

    /// Creates the folder if need be. Only its owner can enter a new one.
    pub(super) fn lock(database: &Path) -> Result<Self, Error> {
        let path = Self::path_for(database);
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let created = builder.recursive(true).create(&path);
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

    /// Removes the feed's own files, and fails if the folder has others.
    pub(super) fn remove(self) -> Result<(), Error> {
        // A WAL that outlived its database could be taken for the next one's.
        let files = ["-wal", "-shm", "-journal", ""].map(|suffix| [HISTORY_FILE, suffix].concat());
        for name in files.iter().map(String::as_str).chain([LOCK_FILE]) {
            match fs::remove_file(self.path.join(name)) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(failed(&self.path, cause));
                }
                _ => {}
            }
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

pub(super) fn failed(folder: &Path, cause: impl Into<BoxError>) -> Error {
    let (path, cause) = (folder.to_owned(), cause.into());
    Error::Folder { path, cause }
}
