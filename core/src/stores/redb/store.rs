//! The database, as the engine sees it.

use foldhash::HashSet;
use redb::ReadableDatabase;

use super::apply;
use super::catalog::Catalog;
use super::collections::Collections;
use super::error::FileError;
use super::records::{Folded, Recorder, Retention, states};
use super::view::PartitionView;
use crate::change::{PartitionId, Seqno};
use crate::partition::{Partition, Role};
use crate::store::{BoxError, Store, Update, View, Writer};
use crate::sync::{Arc, ArcSwap, Counter, Mutex, MutexGuard, OnceLock};

/// The partitions with buffered commits.
#[derive(Default)]
pub(super) struct Unsynced(pub(super) HashSet<PartitionId>);

impl Unsynced {
    /// Call after a durable commit, which has made all the earlier ones durable too.
    pub(super) fn raise_watermarks(&mut self, partitions: &[Partition]) {
        for id in self.0.drain() {
            partitions[usize::from(id)].sync_point().mark_durable();
        }
    }
}

pub(super) struct RedbStore {
    pub(super) db: Arc<redb::Database>,
    /// As last committed. Only a [`RedbWriter`] or a host's transaction replaces it.
    pub(super) catalog: ArcSwap<Catalog>,
    /// Set once the engine is open. Until then no fold purges.
    pub(super) partitions: OnceLock<Box<[Partition]>>,
    /// Rises before any partition becomes active, since that saves its state.
    pub(super) state_saves: Counter,
    tombstones_each: u64,
    /// Orders the writers, from begin to publish. Syncs, purges and saved states publish nothing,
    /// so redb's own lock is all that they need.
    ordering: Mutex<Unsynced>,
}

impl RedbStore {
    pub(super) fn new(db: Arc<redb::Database>, catalog: Catalog, keep_tombstones: u64) -> Self {
        Self {
            db,
            tombstones_each: keep_tombstones.div_ceil(catalog.partitions.into()),
            catalog: ArcSwap::from_pointee(catalog),
            partitions: OnceLock::new(),
            state_saves: Counter::default(),
            ordering: Mutex::default(),
        }
    }

    pub(super) fn partitions(&self) -> &[Partition] {
        self.partitions.get().map_or(&[], |all| all)
    }

    pub(super) fn retention(&self) -> Retention<'_> {
        Retention {
            tombstones_each: self.tombstones_each,
            partitions: self.partitions(),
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

    fn is_active(&self, partition: PartitionId) -> bool {
        let handle = self.partitions().get(usize::from(partition));
        handle.is_some_and(|handle| handle.info().role == Some(Role::Active))
    }
}

impl Store for RedbStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(states::load(&self.read()?)?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.state_saves.add(1);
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
        let before = self.store.catalog.load_full();
        let mut catalog = Arc::clone(&before);
        let mut txn = self.store.db.begin_write().map_err(FileError::from)?;
        let buffered = txn.set_durability(redb::Durability::None);
        buffered.map_err(FileError::from)?;
        let outcome = work(&txn, &mut catalog)?;
        if !Arc::ptr_eq(&catalog, &before) {
            catalog.write(&txn)?;
        }
        txn.commit().map_err(FileError::from)?;
        self.store.catalog.store(catalog);
        Ok(outcome)
    }
}

impl Writer for RedbWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        let store = self.store;
        self.write(|txn, catalog| {
            let mut recorder = Recorder::new(store.retention());
            for update in updates {
                let collections = Collections {
                    txn,
                    catalog,
                    partition: update.partition,
                    is_active: &|| store.is_active(update.partition),
                };
                apply::update(collections, &mut recorder, update)?;
            }
            recorder.flush(txn).map_err(BoxError::from)
        })?;
        let written = updates.iter().map(|update| update.partition);
        self.unsynced.0.extend(written);
        Ok(())
    }

    /// The file has only each key's newest version, so the one point to go back to is the start.
    fn rewind(&mut self, partition: PartitionId, _bound: Seqno) -> Result<(), BoxError> {
        let store = self.store;
        Ok(self.write(|txn, catalog| {
            apply::empty(Collections {
                txn,
                catalog,
                partition,
                is_active: &|| store.is_active(partition),
            })
        })?)
    }
}
