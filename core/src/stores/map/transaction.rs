//! A host's transaction on a map that takes its writes as one batch.

use std::cell::RefCell;
use std::fmt;

use super::batch::WriteBatch;
use super::error::WriteError;
use super::interface::Map;
use super::recorder::Recorder;
use super::rows::RowReader;
use crate::change::{Edit, Seqno};
use crate::partition::Durability;
use crate::store_api::BoxError;

/// Writes that commit as one batch, and whose changes to fed tables then reach subscribers. They are
/// held in memory until then.
///
/// Dropping it aborts it. Until then other writers wait, and so do the engine's methods that write
/// to the store. Calling one of those from the thread that holds the transaction deadlocks.
#[must_use = "a transaction that is dropped is aborted"]
pub struct WriteTransaction<'a> {
    pub(super) map: &'a dyn Map,
    pub(super) batch: RefCell<WriteBatch>,
    pub(super) recorder: Recorder<'a>,
}

impl WriteTransaction<'_> {
    /// Opens a fed table. Several may be open at once. Never blocks.
    ///
    /// # Errors
    ///
    /// If the table is not fed or has no collection yet, or the transaction is poisoned.
    pub fn open_table<'t>(&'t self, name: &'t str) -> Result<Table<'t>, WriteError> {
        Ok(Table {
            collection: self.recorder.check_fed(name)?,
            name,
            transaction: self,
        })
    }

    /// Opens a plain table, whose changes commit with the rest but reach no subscriber. The commit
    /// creates it if need be. Never blocks.
    ///
    /// # Errors
    ///
    /// If the table is fed or is the feed's own, or the map can have none of that name.
    pub fn open_unfed_table<'t>(&'t self, name: &'t str) -> Result<UnfedTable<'t>, WriteError> {
        self.recorder.check_unfed(name)?;
        self.map.check_table(name).map_err(WriteError::Table)?;
        self.batch.borrow_mut().create_table(name);
        Ok(UnfedTable {
            name,
            transaction: self,
        })
    }

    /// Sets whether the commit waits for the disk, as it does by default. Never blocks.
    ///
    /// A buffered commit becomes durable with the next synced one, or at
    /// [`sync`](super::Feed::sync). Until then, only subscribers that
    /// [ask for it](crate::Request::include_buffered) see it.
    pub fn set_durability(&mut self, durability: Durability) {
        self.recorder.durability = durability;
    }

    /// Commits, and publishes the changes. Blocks on the map, and never on a subscriber.
    ///
    /// A synced commit lets the next writer in before it waits for the disk, and shares one sync
    /// with the others that wait. On return the durable watermarks have reached it.
    ///
    /// # Errors
    ///
    /// After [`WriteError::CommitInDoubt`], the partitions that it wrote to recover, or are fenced.
    /// After any other error, the transaction has been aborted.
    pub fn commit(self) -> Result<(), WriteError> {
        self.recorder
            .commit(self.batch.into_inner(), false, |batch| {
                self.map.apply(batch)
            })
    }

    /// Discards every change, in every partition, as a drop does. Never blocks.
    pub fn abort(self) {}

    fn read(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, BoxError> {
        if let Some(written) = self.batch.borrow().row(table, key) {
            return Ok(written.map(<[u8]>::to_vec));
        }
        Ok(RowReader(&*self.map.snapshot()?).get_in(table, key, <[u8]>::to_vec)?)
    }
}

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
trait TableAccess {
    fn apply(&self, table: &str, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError>;
    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError>;
    /// Whether a fed table can have `key`. The map is asked for no other.
    fn allows_key(&self, key: &[u8]) -> bool;
    fn check_unfed(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), WriteError>;
    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>);
}

impl TableAccess for WriteTransaction<'_> {
    fn apply(&self, table: &str, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        let is_tombstone = edit.op.is_tombstone();
        let has_row =
            is_tombstone && self.allows_key(edit.key) && self.get(table, edit.key)?.is_some();
        let write_row = |needs_old_value| {
            let old_value = if needs_old_value {
                self.read(table, edit.key)?
            } else {
                None
            };
            self.batch
                .borrow_mut()
                .set_row(table, edit.key, (!is_tombstone).then_some(edit.value));
            Ok(old_value)
        };
        self.recorder.apply(edit, has_row, write_row, |rows| {
            self.batch.borrow_mut().absorb(rows);
            Ok(())
        })
    }

    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        self.recorder.check_not_poisoned()?;
        self.read(table, key)
            .map_err(|cause| self.recorder.poison(cause))
    }

    fn allows_key(&self, key: &[u8]) -> bool {
        self.map.limits().allows_key(key)
    }

    fn check_unfed(&self, table: &str, key: &[u8], value: &[u8]) -> Result<(), WriteError> {
        self.map
            .check_unfed_write(table, key, value)
            .map_err(WriteError::Table)
    }

    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>) {
        self.batch.borrow_mut().set_row(table, key, value);
    }
}

/// A fed table in a [`WriteTransaction`].
///
/// Its methods block on reads of the map, and never on a subscriber. A seqno that they return is in
/// the key's [partition](crate::partition_of), and is used again if the transaction aborts.
pub struct Table<'t> {
    name: &'t str,
    collection: u32,
    transaction: &'t dyn TableAccess,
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
    /// synchronous write open, the transaction is as it was. A failure of the map poisons it.
    pub fn apply(&mut self, mut edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        edit.metadata.collection = self.collection;
        self.transaction.apply(self.name, edit)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If the map fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        if self.transaction.allows_key(key) {
            self.transaction.get(self.name, key)
        } else {
            Ok(None)
        }
    }
}

/// A plain table in a [`WriteTransaction`]. Its changes commit with the rest, and reach no subscriber.
pub struct UnfedTable<'t> {
    name: &'t str,
    transaction: &'t dyn TableAccess,
}

impl UnfedTable<'_> {
    /// Sets `key` to `value`. Never blocks.
    ///
    /// # Errors
    ///
    /// If the map cannot hold the row. The transaction is as it was.
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), WriteError> {
        self.transaction.check_unfed(self.name, key, value)?;
        self.transaction.set_unfed(self.name, key, Some(value));
        Ok(())
    }

    /// Deletes `key`. Never blocks.
    ///
    /// # Errors
    ///
    /// If the map cannot hold such a key. The transaction is as it was.
    pub fn remove(&mut self, key: &[u8]) -> Result<(), WriteError> {
        self.transaction.check_unfed(self.name, key, &[])?;
        self.transaction.set_unfed(self.name, key, None);
        Ok(())
    }

    /// The value of `key`, as this transaction has left it so far. Blocks on the map.
    ///
    /// # Errors
    ///
    /// If the map cannot hold such a key. Also if it fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, WriteError> {
        self.transaction.check_unfed(self.name, key, &[])?;
        self.transaction.get(self.name, key)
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
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for UnfedTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnfedTable")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
