//! The conformance suite, on the store that a feed keeps to itself.

use std::path::Path;
use std::{fs, io};

use tempfile::TempDir;

use super::attach::prepare;
use super::options::Options;
use super::store::FjallStore;
use crate::change::{Change, PartitionId};
use crate::engine::Config;
use crate::store::{BoxError, Store, Update};
use crate::stores::conformance::{Harness, PARTITIONS, check_replica, check_store};
use crate::sync::Arc;

struct InFolder(TempDir);

impl InFolder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Commits stay in fjall's own buffer until it is full or synced, so a copy lacks the last.
    fn open(&self) -> Result<Arc<FjallStore>, BoxError> {
        let db = fjall::Database::builder(&self.0).manual_journal_persist(true);
        let options = Options::new(Config::new().partitions(PARTITIONS));
        Ok(prepare(db.open()?, &options)?)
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

impl Harness for InFolder {
    type Store = Arc<FjallStore>;

    fn create(&mut self) -> Result<Self::Store, BoxError> {
        *self = Self::new();
        self.open()
    }

    /// A transaction takes its seqnos from an engine. The writer records in the same way.
    fn commit(
        &mut self,
        store: &Self::Store,
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError> {
        store.writer()?.commit(&[Update::new(partition, changes)])
    }

    fn reopen(&mut self, store: Self::Store) -> Result<Self::Store, BoxError> {
        drop(store);
        self.open()
    }

    fn crash(&mut self, store: Self::Store) -> Result<Self::Store, BoxError> {
        let copy = Self::new();
        copy_folder(self.0.path(), copy.0.path())?;
        drop(store);
        *self = copy;
        self.open()
    }
}

#[test]
fn fjall_is_a_store() {
    check_store(&mut InFolder::new()).unwrap();
}

#[test]
fn fjall_is_a_replica() {
    check_replica(&mut InFolder::new()).unwrap();
}
