//! Noticing that a file which the feed has open is no longer the one at its path.

use std::path::Path;
use std::{fs, io};

/// A file's device and inode. Only Unix lets an open file be removed or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId(Option<(u64, u64)>);

impl FileId {
    #[cfg(unix)]
    pub(super) fn of(metadata: &fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self(Some((metadata.dev(), metadata.ino())))
    }

    #[cfg(not(unix))]
    pub(super) fn of(_: &fs::Metadata) -> Self {
        Self(None)
    }

    pub(super) fn is_at(self, path: &Path) -> io::Result<bool> {
        match fs::metadata(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            metadata => Ok(Self::of(&metadata?) == self),
        }
    }
}
