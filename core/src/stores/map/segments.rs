//! Each partition's flushed changes, in seqno order, cut into rows that are called segments.
//!
//! Beside each segment is its dead list: a small row with the seqnos of its entries that have been
//! superseded or purged. So an overwrite need not touch the segment, which is rewritten only once
//! enough of it is dead. A segment's key has a seqno at or above its last entry's, and below the next
//! segment's first.

use std::ops::ControlFlow;

use super::batch::WriteBatch;
use super::entry::StoredEntry;
use super::error::{Damage, FileError};
use super::rows::{CHECKSUM_BYTES, GO_ON, RowKey, RowKind, RowReader, STOP, Visited};
use crate::change::{PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};

/// A segment's dead list, with what else is known of the segment without reading it.
#[derive(Clone, Debug)]
pub(super) struct DeadList {
    pub(super) partition: PartitionId,
    /// The seqno in the segment's key.
    pub(super) last: Seqno,
    bytes: usize,
    dead_bytes: usize,
    /// Whether the segment was written with any tombstone. A purge skips the others.
    pub(super) has_tombstones: bool,
    /// In order.
    dead: Vec<Seqno>,
}

impl DeadList {
    fn decode(key: RowKey, row: &[u8]) -> Result<Self, FileError> {
        let mut fields = Fields::new(row);
        let mut decode = || {
            let mut list = Self {
                partition: key.partition(),
                last: Some(Seqno(key.number_in_partition())).filter(|&last| last != Seqno::MAX)?,
                bytes: fields.varint::<u32>()? as usize,
                dead_bytes: fields.varint::<u32>()? as usize,
                has_tombstones: fields.u8().ok()? != 0,
                dead: Vec::with_capacity(fields.rest.len()),
            };
            let mut seqno = 0_u64;
            while !fields.is_empty() {
                seqno = seqno.checked_add(fields.varint()?)?;
                list.dead.push(Seqno(seqno));
            }
            Some(list)
        };
        decode().ok_or_else(|| key.damaged())
    }

    pub(super) fn write(&self, batch: &mut WriteBatch) {
        let mut row = Vec::with_capacity(24 + 2 * self.dead.len());
        put_varint(&mut row, self.bytes as u64);
        put_varint(&mut row, self.dead_bytes as u64);
        row.push(self.has_tombstones.into());
        let mut previous = 0;
        for seqno in &self.dead {
            put_varint(
                &mut row,
                seqno.0 - std::mem::replace(&mut previous, seqno.0),
            );
        }
        batch.put(RowKind::DeadList.at(self.partition, self.last.0), row);
    }

    /// Visits the lists of the segments that may have entries above `after`, in order.
    pub(super) fn scan(
        reader: RowReader<'_>,
        partition: PartitionId,
        after: Seqno,
        mut visit: impl FnMut(Self) -> Visited,
    ) -> Visited {
        let keys = RowKind::DeadList.starting_at(partition, after.0.saturating_add(1));
        reader.scan(keys, |key, row| visit(Self::decode(key, row)?))
    }

    /// The list of the first segment that may have entries above `after`.
    pub(super) fn first_after(
        reader: RowReader<'_>,
        partition: PartitionId,
        after: Seqno,
    ) -> Result<Option<Self>, FileError> {
        let mut first = None;
        let _ = Self::scan(reader, partition, after, |list| {
            first = Some(list);
            STOP
        })?;
        Ok(first)
    }

    /// The list of the last segment whose key is below `seqno`.
    pub(super) fn last_before(
        reader: RowReader<'_>,
        partition: PartitionId,
        seqno: Seqno,
    ) -> Result<Option<Self>, FileError> {
        let keys = RowKind::DeadList.of(partition)..RowKind::DeadList.at(partition, seqno.0);
        match reader.last_key(keys)? {
            Some(key) => reader.get(key, |row| Self::decode(key, row)),
            None => Ok(None),
        }
    }

    /// Adds entries, each as its seqno and its size. Those that are listed already are skipped.
    pub(super) fn add(&mut self, entries: impl IntoIterator<Item = (Seqno, u32)>) {
        let listed = self.dead.len();
        for (seqno, bytes) in entries {
            if self.dead[..listed].binary_search(&seqno).is_err() {
                self.dead.push(seqno);
                self.dead_bytes += bytes as usize;
            }
        }
        self.dead.sort();
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.bytes.saturating_sub(self.dead_bytes)
    }

    /// Whether a third of the segment is dead, which makes it worth rewriting.
    pub(super) fn needs_rewrite(&self) -> bool {
        self.dead_bytes * 3 >= self.bytes
    }

    /// Reads the segment, and visits the entries that are not dead.
    #[inline]
    pub(super) fn for_each_live(
        &self,
        reader: RowReader<'_>,
        mut visit: impl FnMut(&StoredEntry<'_>) -> Visited,
    ) -> Visited {
        let damaged = || FileError::from(Damage::Segment(self.partition));
        let visited = reader.get(RowKind::Segment.at(self.partition, self.last.0), |row| {
            if row.len() != self.bytes {
                return Err(damaged());
            }
            let (mut fields, mut dead) = (Fields::new(row), &self.dead[..]);
            while !fields.is_empty() {
                let entry = StoredEntry::decode(&mut fields).ok_or_else(damaged)?;
                match dead {
                    [next, later @ ..] if *next == entry.seqno => dead = later,
                    // A seqno that is listed is always that of an entry.
                    [next, ..] if *next < entry.seqno => return Err(damaged()),
                    _ if visit(&entry)?.is_break() => return STOP,
                    _ => {}
                }
            }
            GO_ON
        })?;
        visited.ok_or_else(damaged)
    }

    /// Deletes the segment and this list.
    pub(super) fn delete(&self, batch: &mut WriteBatch) {
        batch.delete(RowKind::Segment.at(self.partition, self.last.0));
        batch.delete(RowKind::DeadList.at(self.partition, self.last.0));
    }
}

/// Visits the live entries above `after`, in order.
#[inline]
pub(super) fn scan(
    reader: RowReader<'_>,
    partition: PartitionId,
    after: Seqno,
    mut visit: impl FnMut(&StoredEntry<'_>) -> Visited,
) -> Visited {
    DeadList::scan(reader, partition, after, |list| {
        list.for_each_live(reader, |entry| match entry.seqno > after {
            true => visit(entry),
            false => Ok(ControlFlow::Continue(())),
        })
    })
}

/// Cuts one partition's entries into segments. They must come in seqno order.
pub(super) struct SegmentWriter {
    partition: PartitionId,
    full_bytes: usize,
    entries: Vec<u8>,
    last: Seqno,
    has_tombstones: bool,
    /// Whether the segment that is being filled has entries of one that the batch deletes.
    has_moved_entries: bool,
}

impl SegmentWriter {
    pub(super) fn new(partition: PartitionId, full_bytes: usize) -> Self {
        Self {
            partition,
            full_bytes,
            entries: Vec::new(),
            last: Seqno::ZERO,
            has_tombstones: false,
            has_moved_entries: false,
        }
    }

    /// Whether the batch can be committed now, with no entry missing from it.
    pub(super) fn is_batch_complete(&self) -> bool {
        !self.has_moved_entries
    }

    /// How many more bytes the segment that is being filled takes.
    pub(super) fn room_bytes(&self) -> usize {
        self.full_bytes.saturating_sub(self.entries.len())
    }

    #[inline]
    pub(super) fn push(&mut self, entry: &StoredEntry<'_>, batch: &mut WriteBatch) {
        if entry.bytes.len() > self.room_bytes() {
            self.finish(batch);
            self.entries.reserve(self.full_bytes + CHECKSUM_BYTES);
        }
        self.entries.extend_from_slice(entry.bytes);
        self.has_tombstones |= entry.op.is_tombstone();
        self.last = entry.seqno;
    }

    /// Deletes a segment, and takes those of its live entries that `keep` returns true for.
    pub(super) fn take_from(
        &mut self,
        reader: RowReader<'_>,
        list: &DeadList,
        batch: &mut WriteBatch,
        mut keep: impl FnMut(&StoredEntry<'_>) -> bool,
    ) -> Result<(), FileError> {
        // This comes first, since a new segment may get the same key.
        list.delete(batch);
        let visited = list.for_each_live(reader, |entry| {
            if keep(entry) {
                self.push(entry, batch);
            }
            GO_ON
        });
        self.has_moved_entries = !self.entries.is_empty();
        visited.map(drop)
    }

    /// Writes the segment that is being filled, if it has any entry.
    pub(super) fn finish(&mut self, batch: &mut WriteBatch) {
        if self.entries.is_empty() {
            return;
        }
        let list = DeadList {
            partition: self.partition,
            last: self.last,
            bytes: self.entries.len(),
            dead_bytes: 0,
            has_tombstones: std::mem::take(&mut self.has_tombstones),
            dead: Vec::new(),
        };
        list.write(batch);
        self.has_moved_entries = false;
        batch.put(
            RowKind::Segment.at(self.partition, self.last.0),
            std::mem::take(&mut self.entries),
        );
    }
}
