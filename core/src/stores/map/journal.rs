//! The journal: the changes of each commit in one row, whatever their partitions.
//!
//! ```text
//! row:    flags:u8 [unix_ms:var] [earlier_rows:var] item*
//! item:   partition*4+0:var entry  | partition*4+1:var entry old_value
//!       | partition*4+2:var seqnos | partition*4+3:var seqnos
//! seqnos: high:var purged:var is_partial:u8
//! ```
//!
//! Rows are numbered without gaps. A large transaction takes several, and its last one says so. An
//! item of an odd kind is *retained*: no version is missing between it and the partition's previous
//! item. Only a feed that keeps history writes those, and the fields in brackets.

use std::ops::Range;
use std::time::SystemTime;

use super::entry::{self, StoredEntry, StoredValue, StoredVersion};
use super::error::{Damage, FileError};
use super::rows::{RowKey, RowKind, RowReader, Visited};
use crate::change::{Change, OldValue, PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};

// The flags of a row.
const ENDS_TRANSACTION: u8 = 1;
const HAS_TIME: u8 = 2;
const HAS_EARLIER_ROWS: u8 = 4;

// The kinds of item.
const CHANGE: u64 = 0;
const RETAINED_CHANGE: u64 = 1;
const SEQNOS: u64 = 2;
const RETAINED_SEQNOS: u64 = 3;

/// What an item and a row count as in the backlog, at least. Small ones cost more than their bytes.
pub(super) const MIN_ITEM_WEIGHT: u64 = 128;
const MIN_ROW_WEIGHT: u64 = 512;

pub(super) fn key(number: u64, owner: u32) -> RowKey {
    RowKind::Journal.numbered(number).and(owner.to_be_bytes())
}

/// How far a partition has got. Each of the engine's updates records this, since its high seqno may
/// be above that of its last change.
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
    is_retaining: bool,
    /// How many rows the transaction has had before this one.
    earlier_rows: u64,
}

impl JournalWriter {
    pub(super) fn new(is_retaining: bool) -> Self {
        Self::after_rows(is_retaining, 0)
    }

    fn after_rows(is_retaining: bool, earlier_rows: u64) -> Self {
        let mut row = Vec::with_capacity(256);
        row.push(u8::from(is_retaining) * HAS_TIME);
        if is_retaining {
            put_varint(&mut row, unix_ms());
            if earlier_rows > 0 {
                row[0] |= HAS_EARLIER_ROWS;
                put_varint(&mut row, earlier_rows);
            }
        }
        Self {
            row,
            items: 0,
            is_retaining,
            earlier_rows,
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

    /// The change is retained if it has an `old_value`, even an unknown one.
    #[inline]
    pub(super) fn push_change(
        &mut self,
        partition: PartitionId,
        (change, value): (&Change<'_>, StoredValue<'_>),
        old_value: Option<OldValue<'_>>,
    ) {
        self.begin_item(partition, old_value.map_or(CHANGE, |_| RETAINED_CHANGE));
        entry::encode(change, value, &mut self.row);
        if let Some(old_value) = old_value {
            entry::encode_old_value(old_value, &mut self.row);
        }
    }

    pub(super) fn push_seqnos(
        &mut self,
        partition: PartitionId,
        seqnos: PartitionSeqnos,
        is_retained: bool,
    ) {
        self.begin_item(
            partition,
            if is_retained { RETAINED_SEQNOS } else { SEQNOS },
        );
        seqnos.encode(&mut self.row);
    }

    /// Returns the row and its weight, and starts another row of the same transaction.
    pub(super) fn cut(&mut self) -> (Vec<u8>, u64) {
        let next = Self::after_rows(self.is_retaining, self.earlier_rows + 1);
        let Self { row, items, .. } = std::mem::replace(self, next);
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
    /// A change, and if it is retained, the value that it replaced.
    Change(StoredEntry<'a>, Option<OldValue<'a>>),
    /// Where an update ends, and whether it is retained.
    Seqnos(PartitionSeqnos, bool),
}

impl<'a> JournalItem<'a> {
    #[inline]
    pub(super) fn seqno(&self) -> Seqno {
        match self {
            Self::Change(entry, _) => entry.seqno,
            Self::Seqnos(seqnos, _) => seqnos.high,
        }
    }

    #[inline]
    pub(super) fn is_retained(&self) -> bool {
        matches!(self, Self::Change(_, Some(_)) | Self::Seqnos(_, true))
    }

    /// Returns the version, if this is a retained change.
    #[inline]
    pub(super) fn version(&self, transaction: u64) -> Option<StoredVersion<'a>> {
        let &Self::Change(entry, Some(old_value)) = self else {
            return None;
        };
        Some(StoredVersion {
            entry,
            old_value,
            transaction,
        })
    }
}

pub(super) struct JournalRow<'a> {
    pub(super) bytes: usize,
    pub(super) ends_transaction: bool,
    /// The first row of its transaction, if it has retained items.
    pub(super) transaction: u64,
    /// When the row was begun, or zero if nothing was being retained then.
    pub(super) unix_ms: u64,
    pub(super) items: &'a [u8],
}

impl<'a> JournalRow<'a> {
    fn decode(number: u64, row: &'a [u8]) -> Option<Self> {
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
            transaction: match flags & HAS_EARLIER_ROWS {
                0 => number,
                _ => number.checked_sub(fields.varint()?)?,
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
        RETAINED_CHANGE => {
            let (entry, old_value) = StoredEntry::decode_with_old_value(fields)?;
            JournalItem::Change(entry, Some(old_value))
        }
        kind => JournalItem::Seqnos(PartitionSeqnos::decode(fields)?, kind == RETAINED_SEQNOS),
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
        let row = JournalRow::decode(key.number(), row);
        let row = row.filter(|_| numbers.next() == Some(key.number()));
        visit(key, row.ok_or(Damage::Journal)?)
    })?;
    match scanned.is_continue() && !numbers.is_empty() {
        true => Err(Damage::Journal.into()),
        false => Ok(()),
    }
}
