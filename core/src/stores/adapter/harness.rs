//! The conformance suite's harness, for the store that a feed keeps to itself.

use std::path::Path;
use std::{fs, io};

use tempfile::TempDir;

use crate::change::{Change, PartitionId};
use crate::store_api::{BoxError, Store, Update};
use crate::stores::conformance::Harness;

/// A store whose files have only what was synced, for as long as it is open.
pub(crate) struct InFolder<S> {
    folder: TempDir,
    open: fn(&Path) -> Result<S, BoxError>,
}

impl<S> InFolder<S> {
    pub(crate) fn new(open: fn(&Path) -> Result<S, BoxError>) -> Self {
        let folder = TempDir::new().unwrap();
        Self { folder, open }
    }
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let target = to.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => copy_folder(&entry.path(), &target),
            false => fs::copy(entry.path(), target).map(drop),
        }
    })
}

impl<S: Store> Harness for InFolder<S> {
    type Store = S;

    fn create(&mut self) -> Result<S, BoxError> {
        self.folder = TempDir::new()?;
        (self.open)(self.folder.path())
    }

    /// A transaction takes its seqnos from an engine. The writer records in the same way.
    fn commit(
        &mut self,
        store: &S,
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError> {
        store.writer()?.commit(&[Update::new(partition, changes)])
    }

    fn reopen(&mut self, store: S) -> Result<S, BoxError> {
        drop(store);
        (self.open)(self.folder.path())
    }

    fn crash(&mut self, store: S) -> Result<S, BoxError> {
        let copy = TempDir::new()?;
        copy_folder(self.folder.path(), copy.path())?;
        drop(store);
        self.folder = copy;
        (self.open)(self.folder.path())
    }
}
