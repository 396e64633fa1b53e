//! A fed table, open for writing.

use std::fmt;

use redb::{AccessGuard, ReadableTable, TableHandle};

use super::error::{FileError, WriteError};
use super::records::Bytes;
use crate::change::{Edit, Seqno};

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
pub(super) trait Stager {
    /// Makes the change in `rows`, in the feed's records and in the engine, or in none of them.
    fn stage(
        &self,
        rows: &mut redb::Table<'_, Bytes, Bytes>,
        edit: Edit<'_>,
    ) -> Result<Seqno, WriteError>;

    /// Whether the key of `edit` has a row. If not, it fails wherever a change would have.
    fn has_row(
        &self,
        rows: &redb::Table<'_, Bytes, Bytes>,
        edit: Edit<'_>,
    ) -> Result<bool, WriteError>;

    /// Rules out a commit, because of `error`.
    fn poison(&self, error: FileError) -> WriteError;
}

/// A fed table in a [`WriteTransaction`](super::WriteTransaction).
///
/// Its methods block on redb's file, and never on a subscriber. A seqno that they return is in
/// the key's [partition](crate::partition_of), and is used again if the transaction aborts.
pub struct Table<'t> {
    pub(super) rows: redb::Table<'t, Bytes, Bytes>,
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
        self.transaction.stage(&mut self.rows, edit)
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
        if edit.op.is_tombstone() && !self.transaction.has_row(&self.rows, edit)? {
            return Ok(None);
        }
        self.transaction.stage(&mut self.rows, edit).map(Some)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If redb fails, which poisons the transaction.
    pub fn get(&self, key: &[u8]) -> Result<Option<AccessGuard<'_, &'static [u8]>>, WriteError> {
        let value = self.rows.get(key);
        value.map_err(|error| self.transaction.poison(error.into()))
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.rows.name())
            .field("collection", &self.collection)
            .finish_non_exhaustive()
    }
}
