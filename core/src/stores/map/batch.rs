//! The writes of one atomic commit, as plain data that a map carries out.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::{Bound, Range};

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::error::FileError;
use super::interface::HISTORY_TABLE;
use super::rows::{RowKey, RowKind};
use crate::store_api::BoxError;

/// Writes for [`Map::apply`](super::Map::apply) to commit together. No method blocks.
#[derive(Default)]
pub struct WriteBatch {
    history: BTreeMap<RowKey, Option<Vec<u8>>>,
    tables: BTreeMap<String, TableWrites>,
    renames: Vec<(String, String)>,
    /// Roughly what the writes cost, which is used to keep batches small.
    bytes: usize,
    pub(super) ownership: Option<Ownership>,
}

/// What a write costs a map besides its bytes, measured in bytes.
const WRITE_OVERHEAD_BYTES: usize = 256;

/// Up to this many rows, a table's writes grow sixteenfold when they are full.
const FEW_ROWS: usize = 512;

/// What the last row of the journal must be, for a batch to be committed.
#[derive(Clone, Copy)]
pub(super) struct Ownership {
    pub(super) owner: u32,
    /// `None` for a batch that does not hold the write lock, and so cannot know.
    pub(super) last_row: Option<u64>,
}

impl WriteBatch {
    /// The tables that are written to, each with its keys and their new values. A value of `None`
    /// deletes its key. No key comes twice. A table with no writes is only to be created.
    pub fn tables(
        &self,
    ) -> impl Iterator<Item = (&str, impl Iterator<Item = (&[u8], Option<&[u8]>)>)> {
        let history = std::iter::once((HISTORY_TABLE, Some(&self.history), None));
        let others = (self.tables.iter()).map(|(name, writes)| (&**name, None, Some(writes)));
        others.chain(history).map(|(name, history, writes)| {
            let history = history.into_iter().flatten();
            let history = history.map(|(key, value)| (key.as_bytes(), value.as_deref()));
            (
                name,
                history.chain(writes.into_iter().flat_map(TableWrites::iter)),
            )
        })
    }

    /// Tables to rename before the writes, each as its old name and its new one. A table that has
    /// the new name has no rows. There are none unless the map [can rename](super::Map::can_rename_tables).
    pub fn renames(&self) -> impl Iterator<Item = (&str, &str)> {
        self.renames.iter().map(|(old, new)| (&**old, &**new))
    }

    /// Checks that the feed still owns the map. Call it in the transaction that commits the batch,
    /// with the last key of [`HISTORY_TABLE`], if the map can be opened twice or be restored while
    /// it is open.
    ///
    /// # Errors
    ///
    /// If another feed has been attached, or the latest commits are gone. Do not commit then.
    pub fn check_owner(&self, last_key: Option<&[u8]>) -> Result<(), BoxError> {
        let Some(Ownership { owner, last_row }) = self.ownership else {
            return Ok(());
        };
        let last = last_key.and_then(RowKey::parse);
        let is_owner = last.is_some_and(|last| {
            RowKind::Journal.all().contains(&last)
                && last.owner() == owner
                && last_row.is_none_or(|number| number == last.number())
        });
        is_owner
            .then_some(())
            .ok_or_else(|| FileError::NotOwner.into())
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn has_history(&self) -> bool {
        !self.history.is_empty()
    }

    pub(super) fn put(&mut self, key: RowKey, body: Vec<u8>) {
        self.bytes += body.len() + WRITE_OVERHEAD_BYTES;
        self.history.insert(key, Some(key.with_checksum(body)));
    }

    pub(super) fn delete(&mut self, key: RowKey) {
        self.bytes += WRITE_OVERHEAD_BYTES;
        self.history.insert(key, None);
    }

    /// Deletes a row that an earlier batch has written to any table, the history included.
    #[cfg(seqfeed_loom)]
    pub(crate) fn delete_any_row(&mut self, table: &str, key: &[u8]) {
        match RowKey::parse(key).filter(|_| table == HISTORY_TABLE) {
            Some(key) => self.delete(key),
            None => self.set_row(table, key, None),
        }
    }

    /// Adds the writes of `later`, which must all be to the history.
    pub(super) fn absorb(&mut self, later: Self) {
        self.bytes += later.bytes;
        self.history.extend(later.history);
        self.ownership = self.ownership.or(later.ownership);
    }

    pub(super) fn create_table(&mut self, table: &str) {
        self.tables.entry(table.to_owned()).or_default();
    }

    /// Renames a table, along with what this batch has written to it.
    pub(super) fn rename_table(&mut self, old: &str, new: &str) {
        let writes = self.tables.remove(old).unwrap_or_default();
        self.tables.insert(new.to_owned(), writes);
        self.renames.push((old.to_owned(), new.to_owned()));
    }

    #[inline]
    pub(crate) fn set_row(&mut self, table: &str, key: &[u8], value: Option<&[u8]>) {
        self.bytes += key.len() + value.map_or(0, <[u8]>::len) + WRITE_OVERHEAD_BYTES;
        match self.tables.get_mut(table) {
            Some(writes) => writes.set(key, value),
            None => self
                .tables
                .entry(table.to_owned())
                .or_default()
                .set(key, value),
        }
    }

    /// Puts each table's writes in the order of their keys, so that a B-tree visits each page once.
    pub(super) fn sort_rows(&mut self) {
        self.tables.values_mut().for_each(TableWrites::sort);
    }

    /// What this batch has written to a row, if it has written to it.
    pub(super) fn row(&self, table: &str, key: &[u8]) -> Option<Option<&[u8]>> {
        self.tables.get(table)?.get(key)
    }

    /// The first key within `bounds` that this batch has written to, or else the last, and what it
    /// has written. The bounds must be in order.
    pub(super) fn row_within(
        &mut self,
        table: &str,
        bounds: (Bound<&[u8]>, Bound<&[u8]>),
        wants_last: bool,
    ) -> Option<(&[u8], Option<&[u8]>)> {
        let writes = self.tables.get_mut(table)?;
        for index in writes.in_order.len()..writes.writes.len() {
            writes.in_order.insert(writes.write(index).0.into(), index);
        }
        let mut within = writes.in_order.range::<[u8], _>(bounds);
        let (_, &index) = match wants_last {
            true => within.next_back()?,
            false => within.next()?,
        };
        Some(writes.write(index))
    }
}

impl fmt::Debug for WriteBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.tables().map(|(table, writes)| (table, writes.count()));
        f.debug_map().entries(counts).finish()
    }
}

/// The last write to each key of one table. Keys and values share one buffer, to save allocations.
#[derive(Default)]
struct TableWrites {
    bytes: Vec<u8>,
    /// Where each key is in `bytes`, and its value.
    writes: Vec<(Range<usize>, Option<Range<usize>>)>,
    /// Indexes into `writes`, by key.
    by_key: HashTable<usize>,
    /// The first indexes into `writes`, in key order. Only a read of a range adds to it.
    in_order: BTreeMap<Box<[u8]>, usize>,
    hasher: foldhash::fast::RandomState,
}

impl TableWrites {
    #[inline]
    fn set(&mut self, key: &[u8], value: Option<&[u8]>) {
        // Growing by doubling would copy and hash each row of a small batch several times.
        if self.writes.len() == self.writes.capacity() && self.writes.len() < FEW_ROWS {
            let (rows, writes, bytes) = (self.writes.len() * 15, &self.writes, &self.bytes);
            self.by_key.reserve(rows, |&index| {
                self.hasher.hash_one(&bytes[writes[index].0.clone()])
            });
            self.bytes.reserve(self.bytes.len().min(FEW_ROWS << 8) * 15);
            self.writes.reserve(rows);
        }
        let mut copy = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        let write = (copy(key), value.map(copy));
        let key_of = |&index: &usize| &self.bytes[self.writes[index].0.clone()];
        let hash = |key: &[u8]| self.hasher.hash_one(key);
        match (self.by_key).entry(
            hash(key),
            |index| key_of(index) == key,
            |index| hash(key_of(index)),
        ) {
            Entry::Occupied(earlier) => self.writes[*earlier.get()] = write,
            Entry::Vacant(new) => {
                new.insert(self.writes.len());
                self.writes.push(write);
            }
        }
    }

    fn sort(&mut self) {
        let bytes = &self.bytes;
        (self.writes).sort_unstable_by_key(|(key, _)| &bytes[key.clone()]);
        let hash = |&index: &usize| self.hasher.hash_one(&bytes[self.writes[index].0.clone()]);
        self.by_key.clear();
        self.in_order.clear();
        for index in 0..self.writes.len() {
            self.by_key.insert_unique(hash(&index), index, hash);
        }
    }

    fn write(&self, index: usize) -> (&[u8], Option<&[u8]>) {
        let (key, value) = self.writes[index].clone();
        (&self.bytes[key], value.map(|value| &self.bytes[value]))
    }

    fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        let found = self.by_key.find(self.hasher.hash_one(key), |&index| {
            self.write(index).0 == key
        });
        found.map(|&index| self.write(index).1)
    }

    fn iter(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        (0..self.writes.len()).map(|index| self.write(index))
    }
}
