//! One redb transaction, and the engine's transactions that share its fate.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::MutexGuard;

use foldhash::{HashMap, HashSet};
use redb::{TableDefinition, TableHandle};

use super::catalog::Catalog;
use super::error::{FileError, WriteError};
use super::records::{Bytes, RESERVED_PREFIX, Recorder, Retention};
use super::store::RedbStore;
use super::table::{Stager, Table};
use crate::change::{Edit, PartitionId, Seqno, partition_of};
use crate::partition::{Durability, Partition, Transaction};

/// The partitions with buffered commits. Its mutex orders the writers, from begin to publish.
#[derive(Default)]
pub(super) struct Unsynced(HashSet<PartitionId>);

impl Unsynced {
    /// Call after a durable commit, which has made all the earlier ones durable too.
    pub(super) fn raise_watermarks(&mut self, partitions: &[Partition]) {
        for id in self.0.drain() {
            partitions[usize::from(id)].sync_point().mark_durable();
        }
    }
}

/// The engine's transaction on each partition written to. A drop aborts them.
#[derive(Default)]
struct Leases<'a>(HashMap<PartitionId, Transaction<'a>>);

impl Drop for Leases<'_> {
    fn drop(&mut self) {
        self.0.drain().for_each(|(_, lease)| lease.abort());
    }
}

/// A redb write transaction whose changes to fed tables reach subscribers when it commits.
///
/// Dropping it aborts it. Until then other writers wait, and so do [`sync`](super::RedbFeed::sync)
/// and the engine's methods that write to the store. Calling one of those from the thread that
/// holds the transaction deadlocks.
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    txn: redb::WriteTransaction,
    leases: RefCell<Leases<'a>>,
    recorder: RefCell<Recorder<'a>>,
    poisoned: Cell<bool>,
    durability: Durability,
    catalog: &'a Catalog,
    partitions: &'a [Partition],
    /// Last, so that the next writer finds the leases free.
    unsynced: MutexGuard<'a, Unsynced>,
}

impl<'a> WriteTransaction<'a> {
    pub(super) fn begin(
        store: &'a RedbStore,
        retention: Retention<'a>,
        unsynced: MutexGuard<'a, Unsynced>,
    ) -> Result<Self, FileError> {
        Ok(Self {
            txn: store.db.begin_write()?,
            leases: RefCell::default(),
            recorder: RefCell::new(Recorder::new(retention)),
            poisoned: Cell::new(false),
            durability: Durability::Synced,
            catalog: &store.catalog,
            partitions: retention.partitions,
            unsynced,
        })
    }

    /// Opens a fed table. Several may be open at once. Blocks on redb's file.
    ///
    /// # Errors
    ///
    /// If the table is not fed or is open already, or redb fails.
    pub fn open_table(
        &self,
        table: TableDefinition<'_, &'static [u8], &'static [u8]>,
    ) -> Result<Table<'_>, WriteError> {
        let Some(fed) = self.catalog.by_name(table.name()) else {
            return Err(WriteError::NotFed(table.name().to_owned()));
        };
        Ok(Table {
            rows: self.open(table)?,
            collection: fed.collection,
            transaction: self,
        })
    }

    /// Opens a plain table, whose changes commit with the rest but reach no subscriber.
    /// Blocks on redb's file.
    ///
    /// # Errors
    ///
    /// If the table is fed, is the feed's own, is open already or has other types, or redb fails.
    pub fn open_unfed_table<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<redb::Table<'_, K, V>, WriteError> {
        let name = table.name();
        if name.starts_with(RESERVED_PREFIX) || self.catalog.by_name(name).is_some() {
            return Err(WriteError::Fed(name.to_owned()));
        }
        self.open(table)
    }

    fn open<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<redb::Table<'_, K, V>, WriteError> {
        self.check_not_poisoned()?;
        self.txn.open_table(table).map_err(|error| match error {
            redb::TableError::Storage(error) => self.poison(error.into()),
            refused => WriteError::Table(refused),
        })
    }

    /// Whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](super::RedbFeed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on redb's file, and never on a subscriber.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions that it wrote to are fenced. After any
    /// other error, the transaction has been aborted.
    pub fn commit(mut self) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        if self.durability == Durability::Buffered {
            let buffered = self.txn.set_durability(redb::Durability::None);
            buffered.map_err(FileError::from)?;
        }
        self.recorder.get_mut().flush(&self.txn)?;

        // From here an error or a panic drops the leases unresolved, which starts their recovery.
        let leases = std::mem::take(&mut self.leases.get_mut().0);
        match self.txn.commit() {
            Ok(()) => {}
            Err(redb::CommitError::TransactionPoisoned) => {
                drop(Leases(leases));
                return Err(WriteError::Poisoned);
            }
            Err(error) => return Err(WriteError::CommitInDoubt(error)),
        }
        match self.durability {
            Durability::Synced => self.unsynced.raise_watermarks(self.partitions),
            Durability::Buffered => self.unsynced.0.extend(leases.keys()),
        }
        for lease in leases.into_values() {
            lease.publish(self.durability);
        }
        Ok(())
    }

    /// Discards every change, in every partition, as a drop does. Blocks while redb rolls back.
    pub fn abort(self) {}

    fn check_not_poisoned(&self) -> Result<(), WriteError> {
        match self.poisoned.get() {
            true => Err(WriteError::Poisoned),
            false => Ok(()),
        }
    }
}

impl Stager for WriteTransaction<'_> {
    fn stage(
        &self,
        rows: &mut redb::Table<'_, Bytes, Bytes>,
        edit: Edit<'_>,
    ) -> Result<Option<Seqno>, WriteError> {
        self.check_not_poisoned()?;
        edit.check_size()?;
        let partition = partition_of(edit.key, self.catalog.partitions);
        let mut leases = self.leases.borrow_mut();
        let lease = match leases.0.entry(partition) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => new.insert(self.partitions[usize::from(partition)].begin()?),
        };

        // Any way out before the end, a panic included, may leave the three in disagreement.
        self.poisoned.set(true);
        let changed = match edit.op.is_tombstone() {
            true => rows.remove(edit.key).map(|old| old.is_some()),
            false => rows.insert(edit.key, edit.value).map(|_| true),
        };
        let changed = changed.map_err(FileError::from)?;
        let seqno = changed.then(|| lease.stage(edit)).transpose()?;
        if let Some(seqno) = seqno {
            let mut recorder = self.recorder.borrow_mut();
            recorder.record(&self.txn, partition, &edit.at(seqno))?;
        }
        self.poisoned.set(false);
        Ok(seqno)
    }

    fn poison(&self, error: FileError) -> WriteError {
        self.poisoned.set(true);
        error.into()
    }
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction")
            .field("durability", &self.durability)
            .field("poisoned", &self.poisoned.get())
            .finish_non_exhaustive()
    }
}
