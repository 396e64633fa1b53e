//! The store's file, as redb sees it. Every acknowledgement, a replica's too, follows a sync, so
//! this is where a node that has failed is stopped from giving any.

use std::fs::{self, File};
use std::io;
use std::ops::Bound;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use super::checksums::Checksums;
use super::failure::Failure;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

type Outcome<T = ()> = Result<T, BackendError>;

#[derive(Debug)]
pub struct StoreFile(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    file: FileBackend,
    path: PathBuf,
    identity: Option<(u64, u64)>,
    written: Mutex<Written>,
    checksums: Arc<Checksums>,
    failure: Failure,
}

/// What the file must look like, unless someone else has changed it.
#[derive(Debug)]
struct Written {
    /// What redb last wrote at the start of the file. It changes with each sync.
    header: Vec<u8>,
    length: u64,
}

/// The device and the inode, where the system lets an open file be replaced.
fn identity(metadata: &fs::Metadata) -> Option<(u64, u64)> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        Some((metadata.dev(), metadata.ino()))
    }
    #[cfg(not(unix))]
    None
}

impl StoreFile {
    pub fn new(
        file: File,
        path: &Path,
        checksums: Arc<Checksums>,
        failure: Failure,
    ) -> io::Result<Self> {
        let (metadata, header) = (file.metadata()?, Vec::new());
        let length = metadata.len();
        Ok(Self(Arc::new(Inner {
            identity: identity(&metadata),
            file: FileBackend::new(file),
            path: path::absolute(path)?,
            written: Mutex::new(Written { header, length }),
            checksums,
            failure,
        })))
    }

    /// Has even an idle node notice that its file is gone. The thread ends once that is closed.
    pub fn watch(&self) -> io::Result<()> {
        let inner = Arc::downgrade(&self.0);
        let watch = move || {
            while Weak::upgrade(&inner).is_some_and(|it| it.check_in_place(&it.written()).is_ok()) {
                thread::sleep(WATCH_INTERVAL);
            }
        };
        let thread = thread::Builder::new().name("seqfeed-folder".to_owned());
        thread.spawn(watch).map(drop)
    }
}

impl Inner {
    fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, cause: String) -> BackendError {
        self.failure.set(&cause);
        io::Error::other(cause).into()
    }

    fn noting_failure<T>(&self, outcome: Outcome<T>) -> Outcome<T> {
        outcome.inspect_err(|cause| self.failure.set(cause))
    }

    fn check_not_failed(&self) -> Outcome {
        (self.failure.get()).map_or(Ok(()), |failure| Err(io::Error::other(failure).into()))
    }

    /// A copy over the file keeps its inode, and shows only in its header or its length.
    fn check_in_place(&self, Written { header, length }: &Written) -> Outcome {
        let mut found = vec![0; header.len()];
        let is_ours = |it: fs::Metadata| identity(&it) == self.identity && it.len() >= *length;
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
    fn len(&self) -> Outcome<u64> {
        self.0.noting_failure(self.0.file.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Outcome {
        self.0.noting_failure(self.0.file.read(offset, out))?;
        self.0.checksums.verify(offset, out).map_err(|page| {
            self.0.fail(format!(
                "its file is damaged in the page at byte {page}; stop it, and run `seqfeed check`"
            ))
        })
    }

    fn set_len(&self, len: u64) -> Outcome {
        self.0.check_not_failed()?;
        let mut written = self.0.written();
        self.0.check_in_place(&written)?;
        self.0.checksums.truncate(len);
        self.0.noting_failure(self.0.file.set_len(len))?;
        written.length = len;
        Ok(())
    }

    fn sync_data(&self) -> Outcome {
        self.0.check_not_failed()?;
        self.0.noting_failure(self.0.file.sync_data())?;
        self.0.check_in_place(&self.0.written())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Outcome {
        self.0.check_not_failed()?;
        let mut written = (offset == 0).then(|| self.0.written());
        if let Some(written) = &mut written {
            self.0.check_in_place(written)?;
            data.clone_into(&mut written.header);
        }
        self.0.noting_failure(self.0.file.write(offset, data))?;
        self.0.checksums.record(offset, data);
        Ok(())
    }

    fn close(&self) -> Outcome {
        self.0.file.close()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.0.file.try_lock_range(start, end)
    }

    fn try_lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.0.file.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome {
        self.0.file.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome {
        self.0.file.lock_shared_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome {
        self.0.file.unlock_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<bool> {
        self.0.file.query_lock_range(start, end)
    }
}
