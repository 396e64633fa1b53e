//! A node's folder, which holds one redb file, and the files of any rollbacks.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use redb::{Database, DatabaseError};

use super::settings;

const FILE_NAME: &str = "seqfeed.redb";
const CACHE_BYTES: usize = 256 << 20;

/// Creates a folder that only its owner can read, unless it is there.
pub fn create(folder: &Path) -> Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))
}

/// A new file survives a power cut only once its folder has been synced, and so does a new folder.
pub fn sync(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        let path = fs::canonicalize(folder)?;
        for folder in path.ancestors().take(2).flat_map(fs::File::open) {
            folder.sync_all()?;
        }
    }
    Ok(())
}

pub fn open(folder: &Path) -> Result<Database> {
    create(folder)?;
    let path = folder.join(FILE_NAME);
    // Opening a file to write changes its header, so one of a newer format is refused before that.
    // redb reads no file that a crash has left until it has repaired it, which changes no row.
    if let Ok(database) = Database::builder().open_read_only(&path) {
        settings::read(&database).with_context(|| format!("cannot use {}", folder.display()))?;
    }
    let database = match Database::builder()
        .set_cache_size(CACHE_BYTES)
        .create(&path)
    {
        Err(DatabaseError::DatabaseAlreadyOpen) => {
            bail!("another process is using {}", folder.display())
        }
        opened => opened.with_context(|| format!("cannot open {}", path.display()))?,
    };
    sync(folder)?;
    Ok(database)
}
