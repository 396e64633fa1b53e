//! The versions that a feed retains, in *blocks*, each of one partition and in seqno order.
//!
//! ```text
//! block:   flush:var after:var version*
//! version: entry old_value transaction:var
//! ```
//!
//! A flush copies the journal's versions into blocks, so reading one partition reads no other. A
//! block has every version above `after` and through the seqno in its key. So versions are missing
//! exactly where one block does not follow another. A flush and a transaction are each named by their
//! first journal row. Those below the manifest's `first_retained` count as gone, even before their
//! blocks are deleted, so no reader gets only the end of a transaction.

use std::ops::ControlFlow::{self, Break, Continue};

use super::batch::WriteBatch;
use super::entry::{StoredValue, StoredVersion};
use super::error::FileError;
use super::journal::JournalItem;
use super::rows::{GO_ON, RowKey, RowKind, RowReader, STOP, Visited};
use crate::change::{PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};
use crate::store_api::{ScannedVersions, VersionChunk};

/// The most that a block takes besides its versions.
pub(super) const BLOCK_HEADER_BYTES: usize = 20;

/// `V` holds the encoded versions.
#[derive(Default)]
pub(super) struct VersionBlock<V> {
    pub(super) flush: u64,
    pub(super) after: Seqno,
    pub(super) last: Seqno,
    pub(super) versions: V,
}

impl<V: AsRef<[u8]>> VersionBlock<V> {
    pub(super) fn key(&self, partition: PartitionId) -> RowKey {
        RowKind::Versions.at(partition, self.last.0)
    }

    pub(super) fn write(&self, partition: PartitionId, batch: &mut WriteBatch) {
        let mut row = Vec::with_capacity(BLOCK_HEADER_BYTES + self.versions.as_ref().len());
        put_varint(&mut row, self.flush);
        put_varint(&mut row, self.after.0);
        row.extend_from_slice(self.versions.as_ref());
        batch.put(self.key(partition), row);
    }
}

/// Visits the blocks that end above `after`.
pub(super) fn scan_blocks(
    reader: RowReader<'_>,
    partition: PartitionId,
    after: Seqno,
    mut visit: impl FnMut(VersionBlock<&[u8]>) -> Visited,
) -> Visited {
    let keys = RowKind::Versions.starting_at(partition, after.0.saturating_add(1));
    reader.scan(keys, |key, row| {
        let (mut fields, last) = (Fields::new(row), Seqno(key.number_in_partition()));
        let header = fields.varint().zip(fields.varint().map(Seqno));
        let (flush, after) =
            (header.filter(|header| header.1 < last)).ok_or_else(|| key.damaged())?;
        visit(VersionBlock {
            flush,
            after,
            last,
            versions: fields.rest,
        })
    })
}

/// Adds to `batch` the removal of a partition's versions above `bound`.
pub(super) fn truncate(
    reader: RowReader<'_>,
    partition: PartitionId,
    bound: Seqno,
    batch: &mut WriteBatch,
) -> Result<(), FileError> {
    let scanned = scan_blocks(reader, partition, bound, |mut block| {
        let key = block.key(partition);
        batch.delete(key);
        if block.after < bound {
            let (mut fields, mut len) = (Fields::new(block.versions), 0);
            while !fields.is_empty() {
                let version = StoredVersion::decode(&mut fields).ok_or_else(|| key.damaged())?;
                if version.entry.seqno <= bound {
                    len = block.versions.len() - fields.rest.len();
                }
            }
            (block.last, block.versions) = (bound, &block.versions[..len]);
            block.write(partition, batch);
        }
        GO_ON
    });
    scanned.map(drop)
}

/// Sorts one partition's journal items into blocks. The caller names their flush, and corrects the
/// `after` of the first, which is zero.
#[derive(Default)]
pub(super) struct BlockWriter {
    full: Vec<VersionBlock<Vec<u8>>>,
    open: VersionBlock<Vec<u8>>,
}

impl BlockWriter {
    #[inline]
    pub(super) fn push(&mut self, item: &JournalItem<'_>, transaction: u64, block_bytes: usize) {
        if !item.is_retained() {
            self.close();
            self.open.after = self.open.after.max(item.seqno());
        } else if let Some(version) = item.version(transaction) {
            let len = self.open.versions.len();
            version.encode(&mut self.open.versions);
            if len > 0 && self.open.versions.len() + BLOCK_HEADER_BYTES > block_bytes {
                let next = self.open.versions.split_off(len);
                self.close();
                self.open.versions = next;
            }
        }
        self.open.last = self.open.last.max(item.seqno());
    }

    #[inline]
    fn close(&mut self) {
        if self.open.after < self.open.last {
            let mut block = std::mem::take(&mut self.open);
            (self.open.after, self.open.last) = (block.last, block.last);
            block.versions.shrink_to_fit();
            self.full.push(block);
        }
    }

    pub(super) fn finish(mut self) -> Vec<VersionBlock<Vec<u8>>> {
        self.close();
        self.full
    }
}

/// One call of `View::scan_versions`. It is told, in seqno order, what the blocks and then the tail
/// have. It covers either retained versions or missing ones, and stops where the other kind begins.
pub(super) struct VersionReader<'a, 'c> {
    chunk: &'a mut VersionChunk<'c>,
    first_retained: u64,
    after: Seqno,
    pub(super) reached: Seqno,
    is_missing: bool,
}

impl<'a, 'c> VersionReader<'a, 'c> {
    pub(super) fn new(chunk: &'a mut VersionChunk<'c>, after: Seqno, first_retained: u64) -> Self {
        Self {
            chunk,
            first_retained,
            after,
            reached: after,
            is_missing: false,
        }
    }

    /// Reads the blocks through `high`. Later ones are from a flush that has not taken effect.
    pub(super) fn read_blocks(
        &mut self,
        reader: RowReader<'_>,
        partition: PartitionId,
        high: Seqno,
    ) -> Visited {
        let mut flow = Continue(());
        if self.reached < high {
            let _ = scan_blocks(reader, partition, self.reached, |block| {
                if block.last > high {
                    return STOP;
                }
                let mut fields = Fields::new(block.versions);
                flow = self.pass(block.after, true);
                while flow.is_continue() && !fields.is_empty() {
                    let version = StoredVersion::decode(&mut fields)
                        .filter(|version| version.entry.seqno <= block.last);
                    flow = self.push(&version.ok_or_else(|| block.key(partition).damaged())?);
                }
                if flow.is_continue() {
                    flow = self.pass(block.last, false);
                }
                Ok(flow)
            })?;
        }
        Ok(match flow {
            Continue(()) => self.pass(high, true),
            stopped => stopped,
        })
    }

    /// Moves on to `through`, past versions that are missing, or else past seqnos that have none.
    pub(super) fn pass(&mut self, through: Seqno, is_missing: bool) -> ControlFlow<()> {
        if through > self.reached {
            if self.reached > self.after && self.is_missing != is_missing {
                return Break(());
            }
            (self.reached, self.is_missing) = (through, is_missing);
        }
        Continue(())
    }

    pub(super) fn push(&mut self, version: &StoredVersion<'_>) -> ControlFlow<()> {
        let (entry, transaction) = (&version.entry, version.transaction);
        let value = match entry.value {
            StoredValue::Inline(value) if transaction >= self.first_retained => value,
            _ => return self.pass(entry.seqno, true),
        };
        if entry.seqno > self.reached {
            let change = entry.with_value(value);
            if self.is_missing || !self.chunk.push(change, version.old_value, transaction) {
                return Break(());
            }
            self.reached = entry.seqno;
        }
        Continue(())
    }

    pub(super) fn finish(self) -> ScannedVersions {
        match self.is_missing {
            true => ScannedVersions::MissingThrough(self.reached),
            false => ScannedVersions::Through(self.reached),
        }
    }
}
