//! The conformance suite, on the store that a feed keeps to itself.

use std::path::PathBuf;

use tempfile::TempDir;

use super::attach::prepare;
use super::options::Options;
use super::store::RedbStore;
use crate::change::{Change, PartitionId};
use crate::engine::Config;
use crate::store::{BoxError, Store, Update};
use crate::stores::conformance::{Harness, PARTITIONS, check_replica, check_store};
use crate::sync::Arc;

struct InFile(TempDir);

impl InFile {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("feed.redb")
    }

    fn open(&self) -> Result<Arc<RedbStore>, BoxError> {
        let options = Options::new(Config::new().partitions(PARTITIONS));
        let db = redb::Database::create(self.path())?;
        Ok(prepare(db.into(), &options)?)
    }
}

impl Harness for InFile {
    type Store = Arc<RedbStore>;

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

    /// The file of an open database has only the commits that were synced.
    fn crash(&mut self, store: Self::Store) -> Result<Self::Store, BoxError> {
        let copy = Self::new();
        std::fs::copy(self.path(), copy.path())?;
        drop(store);
        *self = copy;
        self.open()
    }
}

#[test]
fn redb_is_a_store() {
    check_store(&mut InFile::new()).unwrap();
}

#[test]
fn redb_is_a_replica() {
    check_replica(&mut InFile::new()).unwrap();
}
