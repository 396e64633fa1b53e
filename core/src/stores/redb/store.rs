//! The database, as the engine sees it.

use redb::ReadableDatabase;

use super::error::FileError;
use super::records::{Folded, Recorder, Retention, states};
use super::view::PartitionView;
use super::{apply, catalog};
use crate::change::{PartitionId, Seqno};
use crate::store_api::{BoxError, Store, Update, View, Writer};
use crate::stores::adapter::catalog::Catalog;
use crate::stores::adapter::collections::Collections;
use crate::stores::adapter::leases::Unsynced;
use crate::stores::adapter::roster::Roster;
use crate::sync::{Arc, Mutex, MutexGuard};

pub(super) struct RedbStore {
    pub(super) db: Arc<redb::Database>,
    pub(super) roster: Roster,
    /// Orders the writers, from begin to publish. Syncs, purges and saved states publish nothing,
    /// so redb's own lock is all that they need.
    ordering: Mutex<Unsynced>,
}

impl RedbStore {
    pub(super) fn new(db: Arc<redb::Database>, catalog: Catalog, keep_tombstones: u64) -> Self {
        Self {
            db,
            roster: Roster::new(catalog, keep_tombstones),
            ordering: Mutex::default(),
        }
    }

    pub(super) fn retention(&self) -> Retention<'_> {
        Retention {
            tombstones_each: self.roster.tombstones_each,
            partitions: self.roster.partitions(),
        }
    }

    /// Blocks while anyone else is writing.
    pub(super) fn lock(&self) -> RedbWriter<'_> {
        RedbWriter {
            store: self,
            unsynced: self.ordering.lock(),
        }
    }

    /// Commits `work` durably, and with it every commit before.
    fn write<T>(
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

    pub(super) fn read(&self) -> Result<redb::ReadTransaction, FileError> {
        Ok(self.db.begin_read()?)
    }
}

impl Store for RedbStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(states::load(&self.read()?)?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.roster.state_saves.add(1);
        Ok(self.write(|txn| states::save(txn, states))?)
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self.fsync()?)
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(PartitionView::open(self.read()?, partition)?))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        Ok(self.write(|txn| Folded::fold(txn, Retention::KEEP_ALL)?.purge(partition, through))?)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.lock().rewind(partition, Seqno::ZERO)?;
        self.sync()
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(self.lock()))
    }
}

/// The right to write. It keeps no redb transaction open, so its thread can still sync.
pub(super) struct RedbWriter<'a> {
    pub(super) store: &'a RedbStore,
    pub(super) unsynced: MutexGuard<'a, Unsynced>,
}

impl RedbWriter<'_> {
    /// Commits `work` without a sync, together with what it makes of the catalog.
    pub(super) fn write<T, E: From<FileError>>(
        &mut self,
        work: impl FnOnce(&redb::WriteTransaction, &mut Arc<Catalog>) -> Result<T, E>,
    ) -> Result<T, E> {
        let before = self.store.roster.catalog.load_full();
        let mut catalog = Arc::clone(&before);
        let mut txn = self.store.db.begin_write().map_err(FileError::from)?;
        let buffered = txn.set_durability(redb::Durability::None);
        buffered.map_err(FileError::from)?;
        let outcome = work(&txn, &mut catalog)?;
        if !Arc::ptr_eq(&catalog, &before) {
            catalog::write(&txn, &catalog)?;
        }
        txn.commit().map_err(FileError::from)?;
        self.store.roster.catalog.store(catalog);
        Ok(outcome)
    }
}

impl Writer for RedbWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        let store = self.store;
        self.write(|txn, catalog| {
            let mut recorder = Recorder::new(store.retention());
            for update in updates {
                let collections = Collections::of(update.partition, txn, catalog, &store.roster);
                apply::update(collections, &mut recorder, update)?;
            }
            recorder.flush(txn).map_err(BoxError::from)
        })?;
        let written = updates.iter().map(|update| update.partition);
        self.unsynced.extend(written);
        Ok(())
    }

    /// The file has only each key's newest version, so the one point to go back to is the start.
    fn rewind(&mut self, partition: PartitionId, _bound: Seqno) -> Result<(), BoxError> {
        let store = self.store;
        self.write(|txn, catalog| {
            apply::empty(Collections::of(partition, txn, catalog, &store.roster))
        })
    }
}
