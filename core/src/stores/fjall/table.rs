//! The tables of a transaction.

use std::fmt;

use fjall::Slice;

use super::error::WriteError;
use crate::change::{Edit, MAX_KEY_BYTES, Seqno};

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
///
/// A table is only a name. A keyspace's handle would keep the database locked for as long as it
/// lived.
pub(super) trait Stager {
    /// Makes the change in `table`, in the feed's records and in the engine, or in none of them.
    fn stage(&self, table: &str, edit: Edit<'_>) -> Result<Seqno, WriteError>;

    /// Whether the key of `edit` has a row. If not, it fails wherever a change would have.
    fn has_row(&self, table: &str, edit: Edit<'_>) -> Result<bool, WriteError>;

    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Slice>, WriteError>;

    fn set_unfed(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), WriteError>;
}

/// A fed table in a [`WriteTransaction`](super::WriteTransaction).
///
/// Its methods block on reads of fjall's files, and never on a subscriber. A seqno that they return
/// is in the key's [partition](crate::partition_of), and is used again if the transaction aborts.
pub struct Table<'t> {
    pub(super) name: String,
    pub(super) collection: u32,
    pub(super) transaction: &'t dyn Stager,
}

impl Table<'_> {
    /// Sets `key` to `value`, and returns the seqno of the change.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<Seqno, WriteError> {
        let mut edit = Edit::put(key, value);
        edit.metadata.collection = self.collection;
        self.transaction.stage(&self.name, edit)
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
    /// synchronous write open, the transaction is as it was. A failure of fjall poisons it.
    pub fn apply(&mut self, mut edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        edit.metadata.collection = self.collection;
        if edit.op.is_tombstone() && !self.transaction.has_row(&self.name, edit)? {
            return Ok(None);
        }
        self.transaction.stage(&self.name, edit).map(Some)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If fjall fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<Slice>, WriteError> {
        if key.len() > MAX_KEY_BYTES {
            return Ok(None);
        }
        self.transaction.get(&self.name, key)
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.name)
            .field("collection", &self.collection)
            .finish_non_exhaustive()
    }
}

/// A plain keyspace in a [`WriteTransaction`](super::WriteTransaction). Its changes commit with the
/// rest, and reach no subscriber.
///
/// Its methods block on fjall. If that fails, the transaction is poisoned.
pub struct UnfedTable<'t> {
    pub(super) name: String,
    pub(super) transaction: &'t dyn Stager,
}

impl UnfedTable<'_> {
    /// Sets `key` to `value`.
    ///
    /// # Errors
    ///
    /// If the key is empty, it or the value is too long for fjall, or fjall fails.
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), WriteError> {
        check_unfed_row(key, value)?;
        self.transaction.set_unfed(&self.name, key, Some(value))
    }

    /// Deletes `key`.
    ///
    /// # Errors
    ///
    /// If the key is empty or too long for fjall, or fjall fails.
    pub fn remove(&mut self, key: &[u8]) -> Result<(), WriteError> {
        check_unfed_row(key, &[])?;
        self.transaction.set_unfed(&self.name, key, None)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If the key is empty or too long for fjall, or fjall fails.
    pub fn get(&self, key: &[u8]) -> Result<Option<Slice>, WriteError> {
        check_unfed_row(key, &[])?;
        self.transaction.get(&self.name, key)
    }
}

/// fjall panics on any other row.
fn check_unfed_row(key: &[u8], value: &[u8]) -> Result<(), WriteError> {
    let (key_bytes, value_bytes) = (key.len(), value.len());
    match (u16::try_from(key_bytes), u32::try_from(value_bytes)) {
        (Ok(1..), Ok(_)) => Ok(()),
        _ => Err(WriteError::UnfedRow {
            key_bytes,
            value_bytes,
        }),
    }
}

impl fmt::Debug for UnfedTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnfedTable")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
