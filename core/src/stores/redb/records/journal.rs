//! The changes since the last fold: one row for each transaction, whatever its partitions.
//!
//! ```text
//! count:u16  count * (partition:u16  end:u32  crc:u32)  crc:u32  parts
//! ```
//!
//! A part is one partition's entries. Each has its own checksum, so that a view reads only its
//! own. A row's key is the journal's size in bytes, with that row.

use std::collections::BTreeMap;
use std::ops::Range;

use redb::{ReadableTable, ReadableTableMetadata};

use super::codec::{Fields, SEAL_BYTES, seal, unseal};
use super::entry::{self, Entries};
use super::{Bytes, JOURNAL};
use crate::change::{Change, PartitionId, Seqno};
use crate::stores::redb::error::{Damage, FileError};

/// A transaction that is larger than this is cut into several rows.
const FULL_ROW_BYTES: usize = 240 << 10;
/// Bounds the rows that a view must look through.
const FULL_JOURNAL_ROWS: u64 = 1024;
/// Bounds the memory of a view and of a fold, and the length of a fold's pause.
const FULL_JOURNAL_BYTES: u64 = 4 << 20;

const COUNT_BYTES: usize = 2;
const LISTING_BYTES: usize = 10;

/// Changes on their way to one row.
#[derive(Default)]
pub(super) struct RowBuilder {
    entries: Vec<u8>,
    spans: Vec<(PartitionId, Range<usize>)>,
}

impl RowBuilder {
    pub(super) fn push(&mut self, partition: PartitionId, change: &Change<'_>) {
        let start = self.entries.len();
        entry::encode(change, &mut self.entries);
        self.spans.push((partition, start..self.entries.len()));
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries.len() >= FULL_ROW_BYTES
    }

    /// The row, if there is anything to put in one. Leaves the builder empty.
    pub(super) fn take(&mut self) -> Option<Vec<u8>> {
        if self.spans.is_empty() {
            return None;
        }
        self.spans
            .sort_unstable_by_key(|(partition, span)| (*partition, span.start));
        let groups = self.spans.chunk_by(|a, b| a.0 == b.0);
        let count = groups.clone().count();
        let mut parts = Vec::with_capacity(self.entries.len());
        let mut row = Vec::with_capacity(directory_bytes(count) + self.entries.len());
        row.extend((count as u16).to_le_bytes());
        for group in groups {
            let start = parts.len();
            for (_, span) in group {
                parts.extend_from_slice(&self.entries[span.clone()]);
            }
            row.extend(group[0].0.to_le_bytes());
            row.extend((parts.len() as u32).to_le_bytes());
            row.extend(crc32fast::hash(&parts[start..]).to_le_bytes());
        }
        seal(&mut row);
        row.append(&mut parts);
        self.entries.clear();
        self.spans.clear();
        Some(row)
    }
}

fn directory_bytes(count: usize) -> usize {
    COUNT_BYTES + count * LISTING_BYTES + SEAL_BYTES
}

struct Row<'a> {
    directory: &'a [[u8; LISTING_BYTES]],
    parts: &'a [u8],
}

impl<'a> Row<'a> {
    fn decode(row: &'a [u8]) -> Result<Self, Damage> {
        let decode = || {
            let count = usize::from(Fields(row).u16()?);
            let (directory, parts) = row.split_at_checked(directory_bytes(count))?;
            let (directory, _) = unseal(directory)?[COUNT_BYTES..].as_chunks();
            Some(Self { directory, parts })
        };
        decode().ok_or(Damage::Journal)
    }

    /// The partition, end and checksum of a part.
    fn listing(&self, index: usize) -> Option<(PartitionId, usize, u32)> {
        let mut fields = Fields(self.directory.get(index)?);
        Some((fields.u16()?, fields.u32()? as usize, fields.u32()?))
    }

    fn part(&self, index: usize) -> Result<(PartitionId, &'a [u8]), Damage> {
        let read = || {
            let start = match index.checked_sub(1) {
                Some(previous) => self.listing(previous)?.1,
                None => 0,
            };
            let (partition, end, crc) = self.listing(index)?;
            let part = self.parts.get(start..end)?;
            (crc32fast::hash(part) == crc).then_some((partition, part))
        };
        read().ok_or(Damage::Journal)
    }

    /// The entries of `partition`, if any.
    fn find(&self, partition: PartitionId) -> Result<&'a [u8], Damage> {
        let partition_of = |listing: &[u8; LISTING_BYTES]| Fields(listing).u16();
        match self
            .directory
            .binary_search_by_key(&Some(partition), partition_of)
        {
            Ok(index) => Ok(self.part(index)?.1),
            Err(_) => Ok(&[]),
        }
    }
}

/// Whether the journal has room for more.
#[must_use]
pub(super) enum Appended {
    HasRoom,
    MustFold,
}

pub(super) fn append(txn: &redb::WriteTransaction, row: &[u8]) -> Result<Appended, FileError> {
    let mut journal = txn.open_table(JOURNAL)?;
    let before = journal.last()?.map_or(0, |(size, _)| size.value());
    let size = before.checked_add(row.len() as u64);
    let size = size.ok_or(Damage::Journal)?;
    journal.insert(size, row)?;
    if size >= FULL_JOURNAL_BYTES || journal.len()? >= FULL_JOURNAL_ROWS {
        return Ok(Appended::MustFold);
    }
    Ok(Appended::HasRoom)
}

/// Empties the journal, and returns the entries of each partition in seqno order.
pub(super) fn drain(
    txn: &redb::WriteTransaction,
) -> Result<BTreeMap<PartitionId, Vec<u8>>, FileError> {
    let mut drained = BTreeMap::<_, Vec<u8>>::new();
    let mut size = 0;
    for row in txn.open_table(JOURNAL)?.iter()? {
        let (key, row) = row?;
        size = follow(size, key.value(), row.value())?;
        let row = Row::decode(row.value())?;
        for index in 0..row.directory.len() {
            let (partition, part) = row.part(index)?;
            let entries = drained.entry(partition).or_default();
            entries.extend_from_slice(part);
        }
    }
    super::empty(txn, JOURNAL)?;
    Ok(drained)
}

/// The entries of one partition, in seqno order.
pub(crate) fn read(
    journal: &impl ReadableTable<u64, Bytes>,
    partition: PartitionId,
) -> Result<Vec<u8>, FileError> {
    let mut entries = Vec::new();
    let mut size = 0;
    for row in journal.iter()? {
        let (key, row) = row?;
        size = follow(size, key.value(), row.value())?;
        entries.extend_from_slice(Row::decode(row.value())?.find(partition)?);
    }
    Ok(entries)
}

/// The size with `row`. It differs from the row's key if a row before it has been lost.
fn follow(size: u64, key: u64, row: &[u8]) -> Result<u64, Damage> {
    let expected = size + row.len() as u64;
    (key == expected).then_some(key).ok_or(Damage::Journal)
}

pub(crate) fn last_seqno(
    journal: &impl ReadableTable<u64, Bytes>,
    partition: PartitionId,
) -> Result<Option<Seqno>, FileError> {
    for row in journal.iter()?.rev() {
        let (_, row) = row?;
        if let Some(last) = Entries::new(Row::decode(row.value())?.find(partition)?).last() {
            return Ok(Some(last?.seqno));
        }
    }
    Ok(None)
}
