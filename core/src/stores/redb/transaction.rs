//! One redb transaction, and the fed tables in it.

use std::fmt;

use redb::{AccessGuard, CommitError, ReadableTable, TableDefinition, TableHandle};

use super::map::{self, Bytes, DatabaseReader, not_committed};
use crate::change::{Edit, Seqno};
use crate::partition::Durability;
use crate::store_api::BoxError;
use crate::stores::map::{FileError, Recorder, WriteBatch, WriteError};

/// A redb write transaction whose changes to fed tables reach subscribers when it commits.
///
/// Dropping it aborts it. Until then other writers wait, and so do `sync` and the engine's methods
/// that write to the store. Calling one of those from the thread that holds the transaction deadlocks.
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    pub(super) txn: redb::WriteTransaction,
    pub(super) database: &'a DatabaseReader,
    /// This is last, so that the next writer finds redb free.
    pub(super) recorder: Recorder<'a>,
}

impl WriteTransaction<'_> {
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
            collection: self.recorder.check_fed(table.name())?,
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
        self.recorder.check_unfed(table.name())?;
        self.open(table)
    }

    fn open<K: redb::Key + 'static, V: redb::Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<redb::Table<'_, K, V>, WriteError> {
        self.txn.open_table(table).map_err(|error| match error {
            redb::TableError::Storage(error) => self.recorder.poison(error),
            refused => WriteError::Table(refused.into()),
        })
    }

    /// Sets whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](crate::stores::map::Feed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.recorder.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on redb's file, and never on a subscriber.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions are fenced. After any other error, the
    /// transaction has been aborted.
    pub fn commit(self) -> Result<(), WriteError> {
        let (txn, database, durability) = (self.txn, self.database, self.recorder.durability);
        let committed = self.recorder.commit(WriteBatch::default(), true, |batch| {
            map::write(&txn, batch).map_err(not_committed)?;
            database.commit(txn, durability)
        });
        committed.map_err(|error| match error {
            // A closure of the host's has panicked in an unfed table, and redb has rolled back.
            WriteError::File(FileError::Database(cause))
                if matches!(cause.downcast_ref(), Some(CommitError::TransactionPoisoned)) =>
            {
                WriteError::Poisoned
            }
            error => error,
        })
    }

    /// Discards every change, in every partition, as a drop does. Blocks while redb rolls back.
    pub fn abort(self) {}
}

type Rows<'t> = redb::Table<'t, Bytes, Bytes>;

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
trait RedbTableAccess {
    fn apply(&self, rows: &mut Rows<'_>, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError>;
    fn poison(&self, cause: redb::StorageError) -> WriteError;
}

impl RedbTableAccess for WriteTransaction<'_> {
    fn apply(&self, rows: &mut Rows<'_>, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        let is_tombstone = edit.op.is_tombstone();
        let has_row = is_tombstone
            && rows
                .get(edit.key)
                .map_err(|cause| self.poison(cause))?
                .is_some();
        let write_row = |needs_old_value: bool| {
            let old = if is_tombstone {
                rows.remove(edit.key)?
            } else {
                rows.insert(edit.key, edit.value)?
            };
            Ok::<_, BoxError>(
                old.filter(|_| needs_old_value)
                    .map(|old| old.value().to_vec()),
            )
        };
        self.recorder.apply(edit, has_row, write_row, |batch| {
            map::write(&self.txn, &batch)
        })
    }

    fn poison(&self, cause: redb::StorageError) -> WriteError {
        self.recorder.poison(cause)
    }
}

/// A fed table in a [`WriteTransaction`].
///
/// Its methods block on redb's file, and never on a subscriber. A seqno that they return is in
/// the key's [partition](crate::partition_of), and is used again if the transaction aborts.
pub struct Table<'t> {
    rows: Rows<'t>,
    collection: u32,
    transaction: &'t dyn RedbTableAccess,
}

impl Table<'_> {
    /// Sets `key` to `value`, and returns the seqno of the change.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<Seqno, WriteError> {
        Ok(self
            .apply(Edit::put(key, value))?
            .expect("a put is always a change"))
    }

    /// Deletes `key`, and returns the seqno of the change. If it is absent, there is none.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn remove(&mut self, key: &[u8]) -> Result<Option<Seqno>, WriteError> {
        self.apply(Edit::delete(key))
    }

    /// Makes any edit, and returns its seqno. Deleting or expiring an absent key is no change.
    ///
    /// Subscribers get the edit's metadata, with the collection set to this table's.
    ///
    /// # Errors
    ///
    /// If the key or the value is too long, the key's partition is not active, or the key has a
    /// synchronous write open, the transaction is as it was. A failure of redb poisons it.
    pub fn apply(&mut self, mut edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        edit.metadata.collection = self.collection;
        self.transaction.apply(&mut self.rows, edit)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If redb fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<AccessGuard<'_, &'static [u8]>>, WriteError> {
        self.rows
            .get(key)
            .map_err(|cause| self.transaction.poison(cause))
    }
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction")
            .field("durability", &self.recorder.durability)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.rows.name())
            .finish_non_exhaustive()
    }
}
