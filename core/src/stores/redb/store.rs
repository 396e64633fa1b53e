//! The database, as the engine sees it.

use redb::ReadableDatabase;

use super::catalog::Catalog;
use super::error::FileError;
use super::records::{Folded, Retention, states};
use super::view::PartitionView;
use crate::change::{PartitionId, Seqno};
use crate::store::{BoxError, Store, View};
use crate::sync::Arc;

/// Its writes publish nothing, so redb's own lock is all the ordering that they need.
pub(super) struct RedbStore {
    pub(super) db: Arc<redb::Database>,
    pub(super) catalog: Catalog,
}

impl RedbStore {
    /// Commits `work` durably, and with it every commit before.
    pub(super) fn write<T>(
        &self,
        work: impl FnOnce(&redb::WriteTransaction) -> Result<T, FileError>,
    ) -> Result<T, FileError> {
        let txn = self.db.begin_write()?;
        let outcome = work(&txn)?;
        txn.commit()?;
        Ok(outcome)
    }

    pub(super) fn fsync(&self) -> Result<(), FileError> {
        self.write(|_| Ok(()))
    }

    fn read(&self) -> Result<redb::ReadTransaction, FileError> {
        Ok(self.db.begin_read()?)
    }
}

impl Store for RedbStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(states::load(&self.read()?)?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        Ok(self.write(|txn| states::save(txn, states))?)
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self.fsync()?)
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        let view = PartitionView::open(self.read()?, &self.catalog, partition)?;
        Ok(Box::new(view))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        Ok(self.write(|txn| Folded::fold(txn, Retention::KEEP_ALL)?.purge(partition, through))?)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        Ok(self.write(|txn| {
            let mut folded = Folded::fold(txn, Retention::KEEP_ALL)?;
            for fed in &self.catalog.tables {
                let mut table = txn.open_table(fed.definition())?;
                folded.remove_rows(partition, fed.collection, &mut table)?;
            }
            folded.clear(partition)
        })?)
    }
}
