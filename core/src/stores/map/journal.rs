//! The journal: the changes of each commit in one row, whatever their partitions.
//!
//! ```text
//! row:  flags:u8 [unix_ms:var] item*
//! item: partition*4+0:var entry | partition*4+1:var entry old_len:var old_value
//!     | partition*4+2:var high:var purged:var is_partial:u8
//! ```
//!
//! Rows are numbered without gaps. A large transaction takes several, and its last one says so.

use std::ops::Range;
use std::time::SystemTime;

use super::entry::{self, StoredEntry, StoredValue};
use super::error::{Damage, FileError};
use super::rows::{RowKey, RowKind, RowReader, Visited};
use crate::change::{Change, PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};

// The flags of a row.
const ENDS_TRANSACTION: u8 = 1;
const HAS_TIME: u8 = 2;

// The kinds of item.
const CHANGE: u64 = 0;
const CHANGE_WITH_OLD_VALUE: u64 = 1;
const SEQNOS: u64 = 2;

/// What an item and a row count as in the backlog, at least. Small ones cost more than their bytes.
pub(super) const MIN_ITEM_WEIGHT: u64 = 128;
const MIN_ROW_WEIGHT: u64 = 512;

pub(super) fn key(number: u64, owner: u32) -> RowKey {
    RowKind::Journal.numbered(number).and(owner.to_be_bytes())
}

/// How far a partition has got. The engine's updates set this, since it may belong to no change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PartitionSeqnos {
    pub(crate) high: Seqno,
    /// No tombstone at or below this is left.
    pub(crate) purged: Seqno,
    /// Whether the partition has only part of a snapshot.
    pub(crate) is_partial: bool,
}

impl PartitionSeqnos {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        put_varint(out, self.high.0);
        put_varint(out, self.purged.0);
        out.push(self.is_partial.into());
    }

    pub(super) fn decode(fields: &mut Fields<'_>) -> Option<Self> {
        Some(Self {
            high: Seqno(fields.varint().filter(|&high| high != Seqno::MAX.0)?),
            purged: Seqno(fields.varint()?),
            is_partial: fields.u8().ok()? != 0,
        })
    }

    /// Moves on to what a later item says. An update does not know the purge seqno, and gives zero.
    pub(super) fn advance(&mut self, later: Self) {
        *self = Self {
            purged: self.purged.max(later.purged),
            ..later
        };
    }
}

/// The items of the next row.
pub(super) struct JournalWriter {
    row: Vec<u8>,
    items: u64,
    has_time: bool,
}

impl JournalWriter {
    pub(super) fn new(has_time: bool) -> Self {
        let mut row = Vec::with_capacity(256);
        row.push(u8::from(has_time) * HAS_TIME);
        if has_time {
            put_varint(&mut row, unix_ms());
        }
        Self {
            row,
            items: 0,
            has_time,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.row.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items == 0
    }

    #[inline]
    fn begin_item(&mut self, partition: PartitionId, kind: u64) {
        put_varint(&mut self.row, u64::from(partition) * 4 + kind);
        self.items += 1;
    }

    #[inline]
    pub(super) fn push_change(
        &mut self,
        partition: PartitionId,
        (change, value): (&Change<'_>, StoredValue<'_>),
        old_value: Option<&[u8]>,
    ) {
        self.begin_item(
            partition,
            old_value.map_or(CHANGE, |_| CHANGE_WITH_OLD_VALUE),
        );
        entry::encode(change, value, &mut self.row);
        if let Some(old_value) = old_value {
            put_varint(&mut self.row, old_value.len() as u64);
            self.row.extend_from_slice(old_value);
        }
    }

    pub(super) fn push_seqnos(&mut self, partition: PartitionId, seqnos: PartitionSeqnos) {
        self.begin_item(partition, SEQNOS);
        seqnos.encode(&mut self.row);
    }

    /// Returns the row and its weight, and starts another row of the same transaction.
    pub(super) fn cut(&mut self) -> (Vec<u8>, u64) {
        let Self { row, items, .. } = std::mem::replace(self, Self::new(self.has_time));
        let weight = weight(row.len(), items);
        (row, weight)
    }

    /// Returns the last row of the transaction, and its weight. Nothing may follow.
    pub(super) fn finish(&mut self) -> (Vec<u8>, u64) {
        self.row[0] |= ENDS_TRANSACTION;
        let weight = weight(self.row.len(), self.items);
        (std::mem::take(&mut self.row), weight)
    }
}

pub(super) fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis() as u64)
}

/// What a row adds to the backlog. That bounds the memory of a flush and of the tail.
fn weight(bytes: usize, items: u64) -> u64 {
    // The compactor's own rows are empty, and must not make another flush due.
    match items {
        0 => 0,
        _ => (bytes as u64)
            .max(items * MIN_ITEM_WEIGHT)
            .max(MIN_ROW_WEIGHT),
    }
}

pub(super) enum JournalItem<'a> {
    /// A change, and the value that it replaced, if it replaced one and those are kept.
    Change(
        StoredEntry<'a>,
        #[cfg_attr(not(test), expect(dead_code, reason = "no reader asks for it yet"))]
        Option<&'a [u8]>,
    ),
    Seqnos(PartitionSeqnos),
}

pub(super) struct JournalRow<'a> {
    pub(super) bytes: usize,
    pub(super) ends_transaction: bool,
    /// When the row was begun, or zero if nothing was being retained then.
    pub(super) unix_ms: u64,
    pub(super) items: &'a [u8],
}

impl<'a> JournalRow<'a> {
    fn decode(row: &'a [u8]) -> Option<Self> {
        let mut fields = Fields::new(row);
        let flags = fields.u8().ok()?;
        Some(Self {
            bytes: row.len(),
            ends_transaction: flags & ENDS_TRANSACTION != 0,
            unix_ms: if flags & HAS_TIME != 0 {
                fields.varint()?
            } else {
                0
            },
            items: fields.rest,
        })
    }

    /// Visits each item, and returns the row's weight.
    #[inline]
    pub(super) fn for_each(
        &self,
        partitions: u16,
        mut visit: impl FnMut(PartitionId, JournalItem<'a>),
    ) -> Result<u64, FileError> {
        let (mut fields, mut count) = (Fields::new(self.items), 0);
        while !fields.is_empty() {
            let item = decode_item(&mut fields).filter(|(partition, _)| *partition < partitions);
            let (partition, item) = item.ok_or(Damage::Journal)?;
            visit(partition, item);
            count += 1;
        }
        Ok(weight(self.bytes, count))
    }
}

#[inline(always)]
fn decode_item<'a>(fields: &mut Fields<'a>) -> Option<(PartitionId, JournalItem<'a>)> {
    let tag: u64 = fields.varint()?;
    let item = match tag % 4 {
        CHANGE => JournalItem::Change(StoredEntry::decode(fields)?, None),
        CHANGE_WITH_OLD_VALUE => {
            let (entry, len) = (StoredEntry::decode(fields)?, fields.varint()?);
            JournalItem::Change(entry, Some(fields.take(len).ok()?))
        }
        SEQNOS => JournalItem::Seqnos(PartitionSeqnos::decode(fields)?),
        _ => return None,
    };
    Some(((tag / 4).try_into().ok()?, item))
}

/// The key of the last row. Every attach writes one, and the last is never deleted.
pub(super) fn last_key(reader: RowReader<'_>) -> Result<RowKey, FileError> {
    Ok(reader
        .last_key(RowKind::Journal.all())?
        .ok_or(Damage::Journal)?)
}

/// Visits the rows with these numbers in order, and fails if one is missing.
pub(super) fn scan(
    reader: RowReader<'_>,
    mut numbers: Range<u64>,
    mut visit: impl FnMut(RowKey, JournalRow<'_>) -> Visited,
) -> Result<(), FileError> {
    if numbers.is_empty() {
        return Ok(());
    }
    let keys = RowKind::Journal.numbered(numbers.start)..RowKind::Journal.numbered(numbers.end);
    let scanned = reader.scan(keys, |key, row| {
        let row = JournalRow::decode(row).filter(|_| numbers.next() == Some(key.number()));
        visit(key, row.ok_or(Damage::Journal)?)
    })?;
    match scanned.is_continue() && !numbers.is_empty() {
        true => Err(Damage::Journal.into()),
        false => Ok(()),
    }
}
