//! A fed table in a transaction. Reads go straight to redb's table, and each write is recorded first.
//!
//! redb's table is never lent for writing, so no write can pass the feed by. A change has the bytes
//! that redb keeps for its key and its value.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Bound;

use redb::{
    AccessGuard, Cursor, Key, KeyRange, Range, ReadableTable, ReadableTableMetadata, TableHandle,
    TableStats, Value,
};

use super::argument::Argument;
use super::codec::{Bytes, RowCodec, to_vec};
use crate::change::{Edit, Seqno};
use crate::partition::{OrderedKeys, StageError};
use crate::store_api::BoxError;
use crate::stores::map::WriteError;

/// Writes a table's row. If it is given true, it returns the value that it replaced.
pub(super) type RowWriter<'a> = dyn FnMut(bool) -> Result<Option<Vec<u8>>, BoxError> + 'a;

/// What a table needs of its transaction. As a trait object, it hides the feed's lifetime.
pub(super) trait Recording {
    /// As `Recorder::apply`. It calls `write_row` once, unless it changes nothing.
    fn record(
        &self,
        edit: Edit<'_>,
        has_row: bool,
        write_row: &mut RowWriter<'_>,
    ) -> Result<Option<Seqno>, WriteError>;

    fn poison(&self, cause: redb::StorageError) -> WriteError;

    /// Removes the rows that the key `held` shadows, each as a change.
    fn remove_shadowed(&self, table: &str, collection: u32, held: &[u8]) -> Result<(), WriteError>;
}

/// What a table must know if its key type may take different bytes for equal.
pub(super) struct EqualKeys {
    /// The keys that have a synchronous write open, in any partition.
    pub(super) locked: OrderedKeys,
    pub(super) has_shadowed: bool,
}

/// The feed's side of a table.
struct Changes<'t> {
    transaction: &'t dyn Recording,
    collection: u32,
    last_seqno: Option<Seqno>,
}

impl Changes<'_> {
    /// Records `edit`, which `write` then makes in redb's table. `write` returns the old row.
    #[inline]
    fn record<T>(
        &mut self,
        mut edit: Edit<'_>,
        has_row: bool,
        write: impl FnOnce() -> redb::Result<Option<T>>,
        old_value: impl Fn(&T) -> Vec<u8>,
    ) -> Result<(Option<Seqno>, Option<T>), WriteError> {
        edit.metadata.collection = self.collection;
        let (mut write, mut old) = (Some(write), None);
        let seqno = self.transaction.record(edit, has_row, &mut |needs_old| {
            old = write.take().map_or(Ok(None), |write| write())?;
            Ok(old.as_ref().filter(|_| needs_old).map(&old_value))
        })?;
        self.last_seqno = seqno.or(self.last_seqno);
        Ok((seqno, old))
    }
}

type Row<'a, K, V> = (AccessGuard<'a, K>, AccessGuard<'a, V>);

/// A fed table in a [`WriteTransaction`](super::WriteTransaction). It is written to as redb's own
/// table is, and read through [`ReadableTable`].
///
/// Its methods block on redb's file, and never on a subscriber. A seqno that they return is in
/// the key's [partition](crate::Engine::partition_of), and is used again if the transaction aborts.
pub struct Table<'t, K: Key + 'static = Bytes, V: Value + 'static = Bytes> {
    rows: redb::Table<'t, K, V>,
    codec: RowCodec<K, V>,
    /// `None` for one of redb's own key types.
    equal_keys: Option<EqualKeys>,
    changes: Changes<'t>,
}

impl<'t, K: Key + 'static, V: Value + 'static> Table<'t, K, V> {
    pub(super) fn new(
        rows: redb::Table<'t, K, V>,
        collection: u32,
        transaction: &'t dyn Recording,
        equal_keys: impl FnOnce() -> Result<EqualKeys, WriteError>,
    ) -> Result<Self, WriteError> {
        let codec = RowCodec::<K, V>::new();
        Ok(Self {
            rows,
            equal_keys: (!codec.keys.is_built_in()).then(equal_keys).transpose()?,
            codec,
            changes: Changes {
                transaction,
                collection,
                last_seqno: None,
            },
        })
    }

    /// Sets `key` to `value`, and returns the value that it had.
    ///
    /// # Errors
    ///
    /// If the key or the value is too long, the key's partition is not active, or the key has a
    /// synchronous write open, the transaction is as it was. A failure of redb poisons it.
    pub fn insert<'k, 'v, A, B>(
        &mut self,
        key: impl Argument<'k, K, A>,
        value: impl Argument<'v, V, B>,
    ) -> Result<Option<AccessGuard<'_, V>>, WriteError> {
        let (key, value) = (key.into_borrow(), value.into_borrow());
        let encoded = (K::as_bytes(key.borrow()), V::as_bytes(value.borrow()));
        let edit = Edit::put(encoded.0.as_ref(), encoded.1.as_ref());
        Ok(self.write(edit, Some(value.borrow()))?.1)
    }

    /// Deletes `key`, and returns the value that it had. If it had none, there is no change.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn remove<'k, A>(
        &mut self,
        key: impl Argument<'k, K, A>,
    ) -> Result<Option<AccessGuard<'_, V>>, WriteError> {
        let key = key.into_borrow();
        self.remove_encoded(K::as_bytes(key.borrow()).as_ref())
    }

    pub(super) fn remove_encoded(
        &mut self,
        key: &[u8],
    ) -> Result<Option<AccessGuard<'_, V>>, WriteError> {
        Ok(self.write(Edit::delete(key), None)?.1)
    }

    /// Makes any edit, and returns its seqno. Deleting or expiring an absent key is no change.
    ///
    /// The edit has the key and the value as redb encodes them. Subscribers get its metadata, with
    /// the collection set to this table's.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert). Also, with the transaction as it was, if the bytes are not of the
    /// table's types.
    pub fn apply(&mut self, edit: Edit<'_>) -> Result<Option<Seqno>, WriteError> {
        let value = edit.row_value();
        let RowCodec { keys, values } = &self.codec;
        if !keys.is_exact(edit.key) || value.is_some_and(|value| !values.is_exact(value)) {
            let invalid = RowCodec::<K, V>::invalid(self.rows.name(), edit.key);
            return Err(WriteError::Table(invalid.into()));
        }
        let value = value.map(|value| V::from_bytes(value));
        Ok(self.write(edit, value.as_ref())?.0)
    }

    /// Removes the first row, and returns it.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn pop_first(&mut self) -> Result<Option<Row<'_, K, V>>, WriteError> {
        let first = self.checked(self.rows.first())?;
        let key = first.map(|(key, _)| to_vec(&key));
        self.pop(key, redb::Table::pop_first)
    }

    /// Removes the last row, and returns it.
    ///
    /// # Errors
    ///
    /// As [`insert`](Self::insert).
    pub fn pop_last(&mut self) -> Result<Option<Row<'_, K, V>>, WriteError> {
        let last = self.checked(self.rows.last())?;
        let key = last.map(|(key, _)| to_vec(&key));
        self.pop(key, redb::Table::pop_last)
    }

    /// The value of `key`, as this transaction has left it so far.
    ///
    /// # Errors
    ///
    /// If redb fails, which poisons the transaction.
    pub fn get<'k, A>(
        &self,
        key: impl Argument<'k, K, A>,
    ) -> Result<Option<AccessGuard<'_, V>>, WriteError> {
        self.checked(self.rows.get(key.into_borrow()))
    }

    /// The seqno of the last change that was made through this value. Never blocks.
    pub fn last_seqno(&self) -> Option<Seqno> {
        self.changes.last_seqno
    }

    /// Poisons the transaction if a read has failed.
    pub(super) fn checked<T>(&self, read: redb::Result<T>) -> Result<T, WriteError> {
        read.map_err(|cause| self.changes.transaction.poison(cause))
    }

    /// The key of `edit` must be an encoding of `K`, and `value` be its value, if it is a put.
    #[inline]
    fn write(
        &mut self,
        edit: Edit<'_>,
        value: Option<&V::SelfType<'_>>,
    ) -> Result<(Option<Seqno>, Option<AccessGuard<'_, V>>), WriteError> {
        // A type of the host's may take keys of different bytes for equal. To a subscriber they would
        // be two keys, so a row keeps the bytes that it was first given.
        let stored = match self.codec.keys.is_built_in() {
            true => None,
            false => self.checked(self.stored_key(edit.key))?,
        };
        let edit = Edit {
            key: stored.as_deref().unwrap_or(edit.key),
            ..edit
        };
        self.clear_equal_keys(edit.key, value.is_none() && stored.is_some())?;
        let key = K::from_bytes(edit.key);
        let has_row = value.is_none() && self.checked(self.rows.get(&key))?.is_some();
        let rows = &mut self.rows;
        self.changes.record(
            edit,
            has_row,
            move || match value {
                Some(value) => rows.insert(key, value),
                None => rows.remove(key),
            },
            to_vec,
        )
    }

    /// Fails if an equal key of other bytes is locked. The engine's own locks go by the bytes. A
    /// removal first removes the rows that its key shadows, which subscribers hold too.
    #[inline]
    fn clear_equal_keys(&self, key: &[u8], is_removal: bool) -> Result<(), WriteError> {
        let Some(equal) = &self.equal_keys else {
            return Ok(());
        };
        if equal.locked.get(key).is_some_and(|locked| locked != key) {
            return Err(StageError::SyncWriteInProgress.into());
        }
        let Changes {
            transaction,
            collection,
            ..
        } = self.changes;
        match is_removal && equal.has_shadowed {
            true => transaction.remove_shadowed(self.rows.name(), collection, key),
            false => Ok(()),
        }
    }

    fn stored_key(&self, key: &[u8]) -> redb::Result<Option<Vec<u8>>> {
        let key = K::from_bytes(key);
        let row = self.rows.range(&key..=&key)?.next().transpose()?;
        Ok(row.map(|(stored, _)| to_vec(&stored)))
    }

    fn pop<'a>(
        &'a mut self,
        key: Option<Vec<u8>>,
        pop: impl FnOnce(&'a mut redb::Table<'t, K, V>) -> redb::Result<Option<Row<'a, K, V>>>,
    ) -> Result<Option<Row<'a, K, V>>, WriteError> {
        let Some(key) = key else {
            return Ok(None);
        };
        self.clear_equal_keys(&key, true)?;
        let (edit, rows) = (Edit::delete(&key), &mut self.rows);
        let popped = (self.changes).record(edit, true, move || pop(rows), |row| to_vec(&row.1));
        Ok(popped?.1)
    }
}

impl<K: Key + 'static, V: Value + 'static> ReadableTableMetadata for Table<'_, K, V> {
    fn stats(&self) -> redb::Result<TableStats> {
        self.rows.stats()
    }

    fn len(&self) -> redb::Result<u64> {
        self.rows.len()
    }
}

impl<K: Key + 'static, V: Value + 'static> ReadableTable<K, V> for Table<'_, K, V> {
    fn get<'a>(
        &self,
        key: impl Borrow<K::SelfType<'a>>,
    ) -> redb::Result<Option<AccessGuard<'_, V>>> {
        self.rows.get(key)
    }

    fn range(&self, range: impl KeyRange<K>) -> redb::Result<Range<'_, K, V>> {
        self.rows.range(range)
    }

    fn first(&self) -> redb::Result<Option<Row<'_, K, V>>> {
        self.rows.first()
    }

    fn last(&self) -> redb::Result<Option<Row<'_, K, V>>> {
        self.rows.last()
    }

    fn lower_bound<'a>(
        &self,
        bound: Bound<impl Borrow<K::SelfType<'a>>>,
    ) -> redb::Result<Cursor<'_, K, V>> {
        self.rows.lower_bound(bound)
    }

    fn upper_bound<'a>(
        &self,
        bound: Bound<impl Borrow<K::SelfType<'a>>>,
    ) -> redb::Result<Cursor<'_, K, V>> {
        self.rows.upper_bound(bound)
    }
}

impl<K: Key + 'static, V: Value + 'static> fmt::Debug for Table<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.rows.name())
            .finish_non_exhaustive()
    }
}
