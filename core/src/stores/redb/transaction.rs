//! One redb transaction, and the engine's transactions that share its fate.

use std::cell::{Cell, RefCell};
use std::fmt;

use redb::{ReadableTable, TableDefinition, TableHandle};

use super::error::{FileError, TableError, WriteError};
use super::records::{Bytes, Folded, Recorder, Retention};
use super::store::RedbWriter;
use super::table::{Stager, Table};
use super::{catalog, rows};
use crate::change::{Edit, Seqno};
use crate::partition::{Durability, SyncPoint};
use crate::stores::adapter::catalog::Catalog;
use crate::stores::adapter::leases::Leases;
use crate::sync::Arc;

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
    /// Last, so that the next writer finds the leases free.
    writer: RedbWriter<'a>,
}

impl<'a> WriteTransaction<'a> {
    pub(super) fn begin(writer: RedbWriter<'a>) -> Result<Self, FileError> {
        let store = writer.store;
        Ok(Self {
            txn: store.db.begin_write()?,
            leases: RefCell::new(Leases::new(store.roster.partitions())),
            recorder: RefCell::new(Recorder::new(store.retention())),
            poisoned: Cell::new(false),
            durability: Durability::Synced,
            catalog: store.roster.catalog.load_full(),
            writer,
        })
    }

    /// Commits each row of a table as a new change, and notes in the catalog that it has.
    pub(super) fn adopt(mut self, name: &str, collection: u32) -> Result<(), TableError> {
        rows::for_each(&self.txn, name, |mut edit| {
            edit.metadata.collection = collection;
            let recorded = self.record(edit, || Ok(()));
            (recorded.map(drop)).map_err(|error| TableError::adopting(name, error))
        })?;
        self.recorder.get_mut().flush(&self.txn)?;
        Folded::fold(&self.txn, Retention::KEEP_ALL)?;
        Arc::make_mut(&mut self.catalog).mark_adopted(name);
        catalog::write(&self.txn, &self.catalog)?;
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
        Ok(Table {
            collection: WriteError::check_fed(&self.catalog, table.name())?,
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
        WriteError::check_unfed(&self.catalog, table.name())?;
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
        let leases = self.leases.get_mut().put_in_doubt();
        match self.txn.commit() {
            Ok(()) => {}
            Err(redb::CommitError::TransactionPoisoned) => {
                leases.abort();
                return Err(WriteError::Poisoned);
            }
            Err(error) => return Err(WriteError::CommitInDoubt(error)),
        }
        let (store, unsynced) = (self.writer.store, &mut self.writer.unsynced);
        if !Arc::ptr_eq(&self.catalog, &store.roster.catalog.load()) {
            store.roster.catalog.store(self.catalog);
        }
        match self.durability {
            Durability::Synced => {
                (unsynced.take(store.roster.partitions())).for_each(SyncPoint::mark_durable)
            }
            Durability::Buffered => unsynced.extend(leases.partitions()),
        }
        leases.publish(self.durability);
        Ok(())
    }

    /// Discards every change, in every partition, as a drop does. Blocks while redb rolls back.
    pub fn abort(self) {}

    /// Gives `edit` to the engine, which may refuse it, and only then writes its row and records it.
    fn record(
        &self,
        edit: Edit<'_>,
        write_row: impl FnOnce() -> redb::Result<()>,
    ) -> Result<Seqno, WriteError> {
        let (partition, seqno) = self.leases.borrow_mut().stage::<WriteError>(edit)?;
        // Any way out before the end, a panic included, may leave the three in disagreement.
        self.poisoned.set(true);
        write_row().map_err(FileError::from)?;
        let mut recorder = self.recorder.borrow_mut();
        recorder.record(&self.txn, partition, &edit.at(seqno))?;
        self.poisoned.set(false);
        Ok(seqno)
    }

    fn check_edit(&self, edit: Edit<'_>) -> Result<(), WriteError> {
        self.check_not_poisoned()?;
        Ok(edit.check_size()?)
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
    ) -> Result<Seqno, WriteError> {
        self.check_edit(edit)?;
        self.record(edit, || match edit.op.is_tombstone() {
            true => rows.remove(edit.key).map(drop),
            false => rows.insert(edit.key, edit.value).map(drop),
        })
    }

    fn has_row(
        &self,
        rows: &redb::Table<'_, Bytes, Bytes>,
        edit: Edit<'_>,
    ) -> Result<bool, WriteError> {
        self.check_edit(edit)?;
        let row = rows.get(edit.key);
        match row.map_err(|error| self.poison(error.into()))? {
            Some(_) => Ok(true),
            None => (self.leases.borrow_mut().check_writable(edit)).map(|()| false),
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
