//! The changes since the last fold: one row for each transaction, whatever its partitions.
//!
//! ```text
//! words:u8  words * bitmap:u64  crc:u32  count * (end:u32  crc:u32)  parts
//! ```
//!
//! A part is one partition's entries, and the bitmap says which partitions have one. Each has its
//! own checksum, so a view reads just the bitmap of a row that has nothing for it. A row's key is
//! the journal's size in bytes, with that row.

use std::collections::BTreeMap;
use std::ops::Range;

use redb::{ReadableTable, ReadableTableMetadata};

use super::schema::{self, Bytes, JOURNAL};
use crate::change::{Change, PartitionId, Seqno};
use crate::encoding::Fields;
use crate::stores::adapter::codec::{SEAL_BYTES, seal, unseal};
use crate::stores::adapter::entry::{self, Entries};
use crate::stores::redb::error::{Damage, FileError};

/// A transaction that is larger than this is cut into several rows.
const FULL_ROW_BYTES: usize = 240 << 10;
/// Bounds the rows that a view must look through.
const FULL_JOURNAL_ROWS: u64 = 1024;
/// Bounds the memory of a view and of a fold, and the length of a fold's pause.
const FULL_JOURNAL_BYTES: u64 = 4 << 20;

const WORD_BYTES: usize = 8;
const LISTING_BYTES: usize = 8;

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
        self.spans
            .sort_unstable_by_key(|(partition, span)| (*partition, span.start));
        let (last_word, _) = bit_of(self.spans.last()?.0);
        let mut bitmap = vec![0; last_word + 1];
        for (word, bit) in self.spans.iter().map(|span| bit_of(span.0)) {
            bitmap[word] |= bit;
        }
        let mut row = vec![bitmap.len() as u8];
        row.extend(bitmap.into_iter().flat_map(u64::to_le_bytes));
        seal(&mut row);

        let mut parts = Vec::with_capacity(self.entries.len());
        for group in self.spans.chunk_by(|a, b| a.0 == b.0) {
            let start = parts.len();
            for (_, span) in group {
                parts.extend_from_slice(&self.entries[span.clone()]);
            }
            row.extend((parts.len() as u32).to_le_bytes());
            row.extend(crc32fast::hash(&parts[start..]).to_le_bytes());
        }
        row.append(&mut parts);
        self.entries.clear();
        self.spans.clear();
        Some(row)
    }
}

/// The word of a bitmap that stands for `partition`, and the bit in it.
fn bit_of(partition: PartitionId) -> (usize, u64) {
    (usize::from(partition / 64), 1 << (partition % 64))
}

fn ones(words: &[[u8; WORD_BYTES]]) -> usize {
    let ones = |&word| u64::from_le_bytes(word).count_ones() as usize;
    words.iter().map(ones).sum()
}

struct Row<'a> {
    bitmap: &'a [[u8; WORD_BYTES]],
    /// The listings, and then the parts.
    body: &'a [u8],
}

impl<'a> Row<'a> {
    fn decode(row: &'a [u8]) -> Result<Self, Damage> {
        let decode = || {
            let words = usize::from(*row.first()?);
            let (header, body) = row.split_at_checked(1 + words * WORD_BYTES + SEAL_BYTES)?;
            let (bitmap, _) = unseal(header)?[1..].as_chunks();
            Some(Self { bitmap, body })
        };
        decode().ok_or(Damage::Journal)
    }

    /// Where among the parts `partition` has its own, if it has one.
    fn rank(&self, partition: PartitionId) -> Option<usize> {
        let (index, bit) = bit_of(partition);
        let word = u64::from_le_bytes(*self.bitmap.get(index)?);
        let below = || ones(&self.bitmap[..index]) + (word & (bit - 1)).count_ones() as usize;
        (word & bit != 0).then(below)
    }

    /// The partitions that have a part, in order.
    fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.bitmap
            .iter()
            .zip(0..)
            .flat_map(|(&word, index): (_, PartitionId)| {
                let without_lowest = |word: &u64| Some(word & word.wrapping_sub(1));
                std::iter::successors(Some(u64::from_le_bytes(word)), without_lowest)
                    .take_while(|&word| word != 0)
                    .map(move |word| index * 64 + word.trailing_zeros() as PartitionId)
            })
    }

    /// A listing needs no checksum: if it is wrong, its part fails its own, or is empty.
    fn part(&self, rank: usize) -> Result<&'a [u8], Damage> {
        let read = || {
            let listed_bytes = ones(self.bitmap) * LISTING_BYTES;
            let (listings, parts) = self.body.split_at_checked(listed_bytes)?;
            let listing = |rank: usize| Fields::new(&listings[rank * LISTING_BYTES..]);
            let start = rank
                .checked_sub(1)
                .map_or(Some(0), |r| listing(r).u32_le())?;
            let mut own = listing(rank);
            let (end, crc) = (own.u32_le()?, own.u32_le()?);
            let part = parts.get(start as usize..end as usize)?;
            (!part.is_empty() && crc32fast::hash(part) == crc).then_some(part)
        };
        read().ok_or(Damage::Journal)
    }

    /// The entries of `partition`, if any.
    fn find(&self, partition: PartitionId) -> Result<&'a [u8], Damage> {
        self.rank(partition).map_or(Ok(&[]), |rank| self.part(rank))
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
    let journal = txn.open_table(JOURNAL)?;
    // Measured first: growing to megabytes costs more in fresh pages than a second pass does.
    let mut lens = BTreeMap::<_, usize>::new();
    for_each_part(&journal, |partition, part| {
        *lens.entry(partition).or_default() += part.len()
    })?;
    let mut drained = BTreeMap::from_iter(
        lens.into_iter()
            .map(|(id, len)| (id, Vec::with_capacity(len))),
    );
    for_each_part(&journal, |partition, part| {
        drained
            .entry(partition)
            .or_default()
            .extend_from_slice(part)
    })?;
    drop(journal);
    schema::empty(txn, JOURNAL)?;
    Ok(drained)
}

fn for_each_part(
    journal: &impl ReadableTable<u64, Bytes>,
    mut visit: impl FnMut(PartitionId, &[u8]),
) -> Result<(), FileError> {
    let mut size = 0;
    for row in journal.iter()? {
        let (key, row) = row?;
        size = follow(size, key.value(), row.value())?;
        let row = Row::decode(row.value())?;
        for (rank, partition) in row.partitions().enumerate() {
            visit(partition, row.part(rank)?);
        }
    }
    Ok(())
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
        entries.extend_from_slice(part_of(row.value(), partition)?);
    }
    Ok(entries)
}

/// The entries that one row has for `partition`.
pub(super) fn part_of(row: &[u8], partition: PartitionId) -> Result<&[u8], Damage> {
    Row::decode(row)?.find(partition)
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
        if let Some(last) = Entries::new(part_of(row.value(), partition)?).last() {
            return Ok(Some(last?.seqno));
        }
    }
    Ok(None)
}
