//! The storage backend through which redb reads and writes the node's file. `store` sets it up.
//!
//! It fails the node at an I/O error, at a damaged page, or if another process changes the file. A
//! failed node cannot write or sync. Every acknowledgement, a replica's too, follows a sync, so a
//! failed node sends none.

use std::fs::{self, File};
use std::io;
use std::ops::Bound;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use super::checksums::Checksums;
use super::failure::NodeFailure;
use crate::files::identity;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

type BackendResult<T = ()> = Result<T, BackendError>;

#[derive(Debug)]
pub struct StoreFile(Arc<CheckedFile>);

#[derive(Debug)]
struct CheckedFile {
    file: FileBackend,
    path: PathBuf,
    identity: Option<(u64, u64)>,
    expected: Mutex<ExpectedFile>,
    checksums: Arc<Checksums>,
    failure: NodeFailure,
}

/// What the file must look like, unless someone else has changed it.
#[derive(Debug)]
struct ExpectedFile {
    /// What redb last wrote at the start of the file. It changes with each sync.
    header: Vec<u8>,
    length: u64,
}

impl StoreFile {
    pub fn new(
        file: File,
        path: &Path,
        checksums: Arc<Checksums>,
        failure: NodeFailure,
    ) -> io::Result<Self> {
        let (metadata, header) = (file.metadata()?, Vec::new());
        let length = metadata.len();
        Ok(Self(Arc::new(CheckedFile {
            identity: identity(&metadata),
            file: FileBackend::new(file),
            path: path::absolute(path)?,
            expected: Mutex::new(ExpectedFile { header, length }),
            checksums,
            failure,
        })))
    }

    /// Starts a thread that checks the file even while the node is idle, until the file is closed.
    pub fn watch(&self) -> io::Result<()> {
        let weak = Arc::downgrade(&self.0);
        let is_in_place = |file: Arc<CheckedFile>| file.check_in_place(&file.expected()).is_ok();
        let watch = move || {
            while weak.upgrade().is_some_and(is_in_place) {
                thread::sleep(WATCH_INTERVAL);
            }
        };
        let thread = thread::Builder::new().name("seqfeed-folder".to_owned());
        thread.spawn(watch).map(drop)
    }
}

impl CheckedFile {
    fn expected(&self) -> MutexGuard<'_, ExpectedFile> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, cause: String) -> BackendError {
        self.failure.set(&cause);
        io::Error::other(cause).into()
    }

    fn record_failure<T>(&self, result: BackendResult<T>) -> BackendResult<T> {
        result.inspect_err(|cause| self.failure.set(cause))
    }

    fn check_not_failed(&self) -> BackendResult {
        (self.failure.get()).map_or(Ok(()), |failure| Err(io::Error::other(failure).into()))
    }

    /// Fails the node unless the path still names this file, as it was last written. A copy over
    /// the file keeps its inode, and shows only in its header or its length.
    fn check_in_place(&self, ExpectedFile { header, length }: &ExpectedFile) -> BackendResult {
        let mut found = vec![0; header.len()];
        let is_ours = |metadata: fs::Metadata| {
            identity(&metadata) == self.identity && metadata.len() >= *length
        };
        let is_in_place = fs::metadata(&self.path).is_ok_and(is_ours)
            && self.file.read(0, &mut found).is_ok()
            && found == *header;
        match is_in_place {
            true => Ok(()),
            false => Err(self.fail(
                "its file has been removed, cut short, replaced or overwritten; stop a node before you change its folder".to_owned(),
            )),
        }
    }
}

impl StorageBackend for StoreFile {
    fn len(&self) -> BackendResult<u64> {
        self.0.record_failure(self.0.file.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> BackendResult {
        self.0.record_failure(self.0.file.read(offset, out))?;
        self.0.checksums.verify(offset, out).map_err(|page| {
            self.0.fail(format!(
                "its file is damaged in the page at byte {page}; stop it, and run `seqfeed check`"
            ))
        })
    }

    fn set_len(&self, len: u64) -> BackendResult {
        self.0.check_not_failed()?;
        let mut expected = self.0.expected();
        self.0.check_in_place(&expected)?;
        self.0.checksums.truncate(len);
        self.0.record_failure(self.0.file.set_len(len))?;
        expected.length = len;
        Ok(())
    }

    fn sync_data(&self) -> BackendResult {
        self.0.check_not_failed()?;
        self.0.record_failure(self.0.file.sync_data())?;
        self.0.check_in_place(&self.0.expected())
    }

    fn write(&self, offset: u64, data: &[u8]) -> BackendResult {
        self.0.check_not_failed()?;
        let mut expected = (offset == 0).then(|| self.0.expected());
        if let Some(expected) = &mut expected {
            self.0.check_in_place(expected)?;
            data.clone_into(&mut expected.header);
        }
        self.0.record_failure(self.0.file.write(offset, data))?;
        self.0.checksums.record(offset, data);
        Ok(())
    }

    fn close(&self) -> BackendResult {
        self.0.file.close()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult<bool> {
        self.0.file.try_lock_range(start, end)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult<bool> {
        self.0.file.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult {
        self.0.file.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult {
        self.0.file.lock_shared_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult {
        self.0.file.unlock_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> BackendResult<bool> {
        self.0.file.query_lock_range(start, end)
    }
}
