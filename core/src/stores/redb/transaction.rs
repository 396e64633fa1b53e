//! One redb transaction, and the engine's transactions that share its fate.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::fmt;

use foldhash::HashMap;
use redb::{ReadableTable, TableDefinition, TableHandle};

use super::catalog::Catalog;
use super::error::{FileError, TableError, WriteError};
use super::records::{Bytes, Folded, RESERVED_PREFIX, Recorder, Retention};
use super::rows;
use super::store::RedbWriter;
use super::table::{Stager, Table};
use crate::change::{Edit, PartitionId, Seqno, partition_of};
use crate::partition::{Durability, Partition, StageError, Transaction};
use crate::sync::Arc;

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
    catalog: Arc<Catalog>,
    partitions: &'a [Partition],
    /// Last, so that the next writer finds the leases free.
    writer: RedbWriter<'a>,
}

impl<'a> WriteTransaction<'a> {
    pub(super) fn begin(writer: RedbWriter<'a>) -> Result<Self, FileError> {
        let store = writer.store;
        Ok(Self {
            txn: store.db.begin_write()?,
            leases: RefCell::default(),
            recorder: RefCell::new(Recorder::new(store.retention())),
            poisoned: Cell::new(false),
            durability: Durability::Synced,
            catalog: store.catalog.load_full(),
            partitions: store.partitions(),
            writer,
        })
    }

    /// Commits each row of a table as a new change, and notes in the catalog that it has.
    pub(super) fn adopt(mut self, name: &str, collection: u32) -> Result<(), TableError> {
        rows::for_each(&self.txn, name, |mut edit| {
            edit.metadata.collection = collection;
            match self.record(edit, || Ok(())) {
                Err(WriteError::Unavailable(cause)) => Err(TableError::not_active(name, cause)),
                recorded => Ok(recorded.map(drop)?),
            }
        })?;
        self.recorder.get_mut().flush(&self.txn)?;
        Folded::fold(&self.txn, Retention::KEEP_ALL)?;
        let catalog = Arc::make_mut(&mut self.catalog);
        for fed in catalog.tables.iter_mut().filter(|fed| fed.name == name) {
            fed.is_adopted = true;
        }
        catalog.write(&self.txn)?;
        Ok(self.commit()?)
    }

    /// Opens a fed table. Several may be open at once. Blocks on redb's file.
    ///
    /// # Errors
    ///
    /// If the table is not fed, has no collection yet or is open already, or redb fails.
    pub fn open_table(
        &self,
        table: TableDefinition<'_, &'static [u8], &'static [u8]>,
    ) -> Result<Table<'_>, WriteError> {
        let name = table.name();
        let fed = self.catalog.by_name(name).filter(|fed| fed.is_adopted);
        let fed = fed.ok_or_else(|| WriteError::NotFed(name.to_owned()))?;
        let unannounced = || WriteError::Unannounced(name.to_owned());
        Ok(Table {
            collection: fed.collection.ok_or_else(unannounced)?,
            rows: self.open(table)?,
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
        if name.starts_with(RESERVED_PREFIX) || self.catalog.has(name) {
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
        let (store, unsynced) = (self.writer.store, &mut self.writer.unsynced);
        if !Arc::ptr_eq(&self.catalog, &store.catalog.load()) {
            store.catalog.store(self.catalog);
        }
        match self.durability {
            Durability::Synced => unsynced.raise_watermarks(self.partitions),
            Durability::Buffered => unsynced.0.extend(leases.keys()),
        }
        for lease in leases.into_values() {
            lease.publish(self.durability);
        }
        Ok(())
    }

    /// Discards every change, in every partition, as a drop does. Blocks while redb rolls back.
    pub fn abort(self) {}

    /// Runs `work` on the engine's transaction for the partition of `key`.
    fn with_lease<T>(
        &self,
        key: &[u8],
        work: impl FnOnce(PartitionId, &mut Transaction<'a>) -> Result<T, WriteError>,
    ) -> Result<T, WriteError> {
        let partition = partition_of(key, self.catalog.partitions);
        let mut leases = self.leases.borrow_mut();
        let lease = match leases.0.entry(partition) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => new.insert(self.partitions[usize::from(partition)].begin()?),
        };
        work(partition, lease)
    }

    /// Gives `edit` to the engine, which may refuse it, and only then writes its row and records it.
    fn record(
        &self,
        edit: Edit<'_>,
        write_row: impl FnOnce() -> redb::Result<()>,
    ) -> Result<Seqno, WriteError> {
        self.with_lease(edit.key, |partition, lease| {
            let seqno = lease.stage(edit)?;
            // Any way out before the end, a panic included, may leave the three in disagreement.
            self.poisoned.set(true);
            write_row().map_err(FileError::from)?;
            let mut recorder = self.recorder.borrow_mut();
            recorder.record(&self.txn, partition, &edit.at(seqno))?;
            self.poisoned.set(false);
            Ok(seqno)
        })
    }

    /// Refuses an edit that changes nothing, if the engine would have refused a change. The key
    /// may be absent only because its synchronous write has not committed yet.
    fn check_writable(&self, edit: Edit<'_>) -> Result<(), WriteError> {
        self.with_lease(edit.key, |_, lease| {
            match lease.is_locked(edit.metadata.collection, edit.key) {
                true => Err(StageError::SyncWriteInProgress.into()),
                false => Ok(()),
            }
        })
    }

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
        if !edit.op.is_tombstone() {
            let insert = || rows.insert(edit.key, edit.value).map(drop);
            return self.record(edit, insert).map(Some);
        }
        let exists = rows.get(edit.key).map(|row| row.is_some());
        match exists.map_err(|error| self.poison(error.into()))? {
            true => self
                .record(edit, || rows.remove(edit.key).map(drop))
                .map(Some),
            false => self.check_writable(edit).map(|()| None),
        }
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
