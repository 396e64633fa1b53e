//! Creates, opens and verifies the redb file in a node's folder, for `serve`, `check` and `compact`.
//!
//! Every page is verified before the node serves. A store that is lost or empty is an error, and is
//! never replaced with a new one.

mod backup;

pub use backup::BackupStore;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Error, Result, anyhow, ensure};
use redb::backends::FileBackend;
use redb::{Builder, CompactionMode, Database, DatabaseError, StorageBackend, StorageError};

use super::checksums::Checksums;
use super::failure::NodeFailure;
use super::file::StoreFile;
use super::{folder, rollback, settings};
use crate::output::warn;

const FILE_NAME: &str = "seqfeed.redb";
/// A check reads each page about once, so a larger cache would not help it.
const CHECK_CACHE_BYTES: usize = 16 << 20;
const REMEDY: &str =
    "restore a backup, or move the folder aside and start again as a replica of another node";

const LAST_COMMIT_LOST: &str = "is not whole, and a start leaves it out. Either a crash cut it short before it was acknowledged, or it has been damaged since, and its writes are lost";
/// redb reports this progress only when a repair rolls back to the commit before the last.
const FALLBACK_PROGRESS: f64 = 0.3;

fn builder(verifies: bool) -> Builder {
    let mut builder = Database::builder();
    builder
        .set_cache_size(CHECK_CACHE_BYTES)
        .set_check_integrity_on_open(verifies);
    builder
}

/// Opens the file to write. Also returns whether a repair has dropped its last commit.
fn open_and_repair(
    mut builder: Builder,
    file: impl StorageBackend,
    path: &Path,
) -> Result<(Database, bool)> {
    let has_fallen_back = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_fallen_back);
    builder.set_repair_callback(move |repair| {
        flag.fetch_or(repair.progress() == FALLBACK_PROGRESS, Relaxed);
    });
    let database = builder.create_with_backend(file);
    let database = database.map_err(|cause| cannot_open(path, cause))?;
    Ok((database, has_fallen_back.load(Relaxed)))
}

fn cannot_open(path: &Path, cause: impl Into<DatabaseError>) -> Error {
    let path = path.display();
    match cause.into() {
        DatabaseError::DatabaseAlreadyOpen => anyhow!("another process is using {path}"),
        DatabaseError::Storage(StorageError::Io(cause))
            if ![ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&cause.kind()) =>
        {
            anyhow!("cannot open {path}: {cause}")
        }
        cause => anyhow!("cannot open {path}, which is damaged or not a store ({cause}); {REMEDY}"),
    }
}

/// Fails if a folder with no store shows that it has had one.
fn check_unused(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        ensure!(
            name != rollback::FOLDER_NAME && !name.starts_with(FILE_NAME),
            "{} has {name:?} but no {FILE_NAME}, so its store has been lost or renamed; {REMEDY}",
            folder.display()
        );
    }
    Ok(())
}

/// Creates a store. It gets its name only once it is set up, so that no crash leaves an empty one.
fn create(folder: &Path, path: &Path) -> Result<()> {
    let new = tempfile::NamedTempFile::with_prefix_in("new-store-", folder)?;
    let backend = FileBackend::new(new.reopen()?);
    builder(false).create_with_backend(backend)?.close()?;
    match new.persist_noclobber(path) {
        Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => {
            Err(refused.error.into())
        }
        _ => Ok(()),
    }
}

/// Verifies the file and its format, changes nothing, and returns the checksums of its pages.
/// Returns `None` if the file is damaged or was left by a crash: only a repair can tell which.
fn verify_untouched(path: &Path) -> Result<Option<Arc<Checksums>>> {
    // Opening a named pipe would wait for a writer.
    let metadata = fs::metadata(path).map_err(|cause| cannot_open(path, cause))?;
    ensure!(metadata.is_file(), "{} is not a file", path.display());
    let file = File::open(path).map_err(|cause| cannot_open(path, cause))?;
    // redb would take an empty file for a new store.
    ensure!(
        metadata.len() > 0,
        "{} is empty, so its data has been lost; {REMEDY}",
        path.display()
    );
    let checksums = Arc::<Checksums>::default();
    let file = StoreFile::new(file, path, Arc::clone(&checksums), NodeFailure::default())?;
    match builder(true).open_read_only_with_backend(file) {
        Ok(database) => {
            settings::read(&database).with_context(|| format!("cannot use {}", path.display()))?;
            Ok(Some(checksums))
        }
        Err(cause @ DatabaseError::DatabaseAlreadyOpen) => Err(cannot_open(path, cause)),
        Err(_) => Ok(None),
    }
}

pub fn open(folder: &Path, cache_bytes: usize, failure: &NodeFailure) -> Result<Database> {
    folder::create(folder)?;
    backup::check_finished(folder)?;
    let path = folder.join(FILE_NAME);
    if fs::symlink_metadata(&path).is_err() {
        check_unused(folder)?;
        create(folder, &path).with_context(|| format!("cannot create {}", path.display()))?;
    }
    // Opening a file to write changes its header, so one of a newer format is refused before that.
    // redb reads no file that a crash has left until it has repaired it, which changes no row.
    let verified = verify_untouched(&path)?;
    let mut builder = builder(verified.is_none());
    builder.set_cache_size(cache_bytes);
    let file = File::options().read(true).write(true).open(&path);
    let file = file.map_err(|cause| cannot_open(&path, cause))?;
    let file = StoreFile::new(file, &path, verified.unwrap_or_default(), failure.clone())?;
    file.watch()?;
    let (database, has_fallen_back) = open_and_repair(builder, file, &path)?;
    // This is only a warning, since a power cut looks the same, and a node must start after one.
    if has_fallen_back {
        warn(&format!(
            "the last commit in {} {LAST_COMMIT_LOST}",
            path.display()
        ));
    }
    folder::make_private(&path);
    folder::sync(folder)?;
    Ok(database)
}

/// Fails if [`open`] would find damage. A repair is tried only on a temporary copy.
pub fn check(folder: &Path) -> Result<()> {
    backup::check_finished(folder)?;
    let path = folder.join(FILE_NAME);
    if verify_untouched(&path)?.is_some() {
        return Ok(());
    }
    let copy = tempfile::tempfile_in(folder)
        .or_else(|_| tempfile::tempfile())
        .and_then(|mut copy| io::copy(&mut File::open(&path)?, &mut copy).map(|_| copy))
        .with_context(|| format!("cannot copy {}, to try a repair", path.display()))?;
    let (database, has_fallen_back) =
        open_and_repair(builder(true), FileBackend::new(copy), &path)?;
    ensure!(
        !has_fallen_back,
        "the last commit in {} {LAST_COMMIT_LOST}",
        path.display()
    );
    settings::read(&database).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(())
}

/// Gives the free space of a store that passes [`check`] back to the system. Returns the file's
/// length before and after. No feed is attached, so no row changes and no branch starts.
pub fn compact(folder: &Path) -> Result<(u64, u64)> {
    check(folder)?;
    let path = folder.join(FILE_NAME);
    let file = File::options().read(true).write(true).open(&path);
    let file = file.map_err(|cause| cannot_open(&path, cause))?;
    let bytes_before = file.metadata()?.len();
    let (mut database, _) = open_and_repair(builder(false), FileBackend::new(file), &path)?;
    let failed = || format!("cannot compact {}", path.display());
    (database.compact(CompactionMode::default())).with_context(failed)?;
    database.close().with_context(failed)?;
    Ok((bytes_before, fs::metadata(&path)?.len()))
}
