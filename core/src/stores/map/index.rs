//! The index: for each key in the segments, where its newest entry is.
//!
//! The index is a list of immutable runs, each sorted by collection, key and partition. A flush
//! adds one, and a merge makes one of several. A key's record in a newer run hides those in older
//! ones. A *name* here is a collection followed by a key. A run is cut into blocks, and its
//! directory has the last name in each.
//!
//! ```text
//! record: shared_len:var rest_len:var rest partition:var seqno:var bytes*2+is_tombstone:var crc:u32
//! ```

use std::cmp::Ordering;

use super::batch::WriteBatch;
use super::entry::StoredEntry;
use super::error::{Damage, FileError};
use super::manifest::{IndexRun, PartitionSummary};
use super::rows::{GO_ON, RowKey, RowKind, RowReader};
use crate::change::{PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};
use crate::sync::Arc;

/// A block has at least this many records, so that long keys do not fill the directory.
const MIN_BLOCK_RECORDS: u64 = 16;
/// A record has at most this many bytes besides its name.
const MAX_RECORD_OVERHEAD_BYTES: usize = 32;

/// Makes `name` the collection, big-endian, and then the key. Names sort as the index does.
#[inline]
pub(super) fn set_name(name: &mut Vec<u8>, collection: u32, key: &[u8]) {
    name.clear();
    name.extend(collection.to_be_bytes());
    name.extend_from_slice(key);
}

/// Returns the collection and the key of a name.
pub(super) fn split_name(name: &[u8]) -> (u32, &[u8]) {
    let (collection, key) = name.split_first_chunk().unwrap_or((&[0; 4], &[]));
    (u32::from_be_bytes(*collection), key)
}

/// Where a key's newest entry is, and enough about it to replace it without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) partition: PartitionId,
    /// Zero if the key has no entry, since a repair has removed it.
    pub(super) seqno: Seqno,
    pub(super) bytes: u32,
    pub(super) is_tombstone: bool,
    /// The checksum of the value.
    pub(super) crc: u32,
}

impl Location {
    pub(super) fn of(partition: PartitionId, entry: &StoredEntry<'_>) -> Self {
        Self {
            partition,
            seqno: entry.seqno,
            bytes: entry.bytes.len() as u32,
            is_tombstone: entry.op.is_tombstone(),
            crc: entry.value.checksum(),
        }
    }

    /// Whether its entry is still there. Emptying a partition and purging leave the index as it is.
    pub(super) fn is_current(&self, run: u64, summary: &PartitionSummary) -> bool {
        let is_purged = self.is_tombstone && self.seqno <= summary.seqnos.purged;
        self.seqno != Seqno::ZERO && run >= summary.first_run && !is_purged
    }
}

fn row_key(kind: RowKind, run: u64, number: usize) -> RowKey {
    kind.numbered(run).and((number as u32).to_be_bytes())
}

/// The name and the partition of the last record in each block of a run.
pub(super) struct Directory {
    pub(super) run: u64,
    last_records: Vec<(Box<[u8]>, PartitionId)>,
}

impl Directory {
    pub(super) fn read(reader: RowReader<'_>, run: u64) -> Result<Self, FileError> {
        let (mut last_records, mut is_complete) = (Vec::new(), false);
        let keys = RowKind::Directory.numbered(run)..RowKind::Directory.numbered(run + 1);
        let _ = reader.scan(keys, |_, row| {
            let mut fields = Fields::new(row);
            let mut decode = || {
                // Each row says where it starts and whether it is the last, so a lost one shows.
                fields
                    .varint()
                    .filter(|&first: &usize| first == last_records.len())?;
                while fields.rest.len() > 1 {
                    let (partition, len) = (fields.varint()?, fields.varint()?);
                    last_records.push((fields.take(len).ok()?.into(), partition));
                }
                fields.u8().ok()
            };
            is_complete = decode().ok_or(Damage::Index)? != 0;
            GO_ON
        })?;
        is_complete
            .then_some(Self { run, last_records })
            .ok_or(Damage::Index.into())
    }
}

/// Writes a new run. Its records must come in order.
pub(super) struct RunWriter {
    run: IndexRun,
    full_bytes: usize,
    block: Vec<u8>,
    block_records: u64,
    blocks: usize,
    last: (Vec<u8>, PartitionId),
    directory_row: Vec<u8>,
    directory_rows: usize,
}

impl RunWriter {
    pub(super) fn new(id: u64, full_bytes: usize) -> Self {
        Self {
            run: IndexRun { id, records: 0 },
            full_bytes,
            block: Vec::new(),
            block_records: 0,
            blocks: 0,
            last: (Vec::new(), 0),
            directory_row: vec![0],
            directory_rows: 0,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, name: &[u8], location: Location, batch: &mut WriteBatch) {
        let is_full = self.block.len() + name.len() + MAX_RECORD_OVERHEAD_BYTES > self.full_bytes;
        if is_full && self.block_records >= MIN_BLOCK_RECORDS {
            self.write_block(batch);
        }
        let (last, block) = (&mut self.last.0, &mut self.block);
        let shared = last.iter().zip(name).take_while(|(a, b)| a == b).count();
        put_varint(block, shared as u64);
        put_varint(block, (name.len() - shared) as u64);
        block.extend_from_slice(&name[shared..]);
        put_varint(block, location.partition.into());
        put_varint(block, location.seqno.0);
        put_varint(
            block,
            u64::from(location.bytes) * 2 + u64::from(location.is_tombstone),
        );
        block.extend(location.crc.to_le_bytes());
        last.truncate(shared);
        last.extend_from_slice(&name[shared..]);
        self.last.1 = location.partition;
        self.block_records += 1;
    }

    fn write_block(&mut self, batch: &mut WriteBatch) {
        let block = std::mem::replace(&mut self.block, Vec::with_capacity(self.full_bytes + 4));
        batch.put(
            row_key(RowKind::IndexBlock, self.run.id, self.blocks),
            block,
        );
        self.blocks += 1;
        self.run.records += std::mem::take(&mut self.block_records);
        put_varint(&mut self.directory_row, self.last.1.into());
        put_varint(&mut self.directory_row, self.last.0.len() as u64);
        // This also empties the name, so the next block starts with a whole one.
        self.directory_row.append(&mut self.last.0);
        if self.directory_row.len() > self.full_bytes / 2 {
            self.write_directory_row(false, batch);
        }
    }

    fn write_directory_row(&mut self, is_last: bool, batch: &mut WriteBatch) {
        let mut row = std::mem::take(&mut self.directory_row);
        row.push(is_last.into());
        batch.put(
            row_key(RowKind::Directory, self.run.id, self.directory_rows),
            row,
        );
        self.directory_rows += 1;
        put_varint(&mut self.directory_row, self.blocks as u64);
    }

    /// Returns `None` if the run has no record, and so no row.
    pub(super) fn finish(mut self, batch: &mut WriteBatch) -> Option<IndexRun> {
        if self.block_records > 0 {
            self.write_block(batch);
        }
        (self.blocks > 0).then(|| {
            self.write_directory_row(true, batch);
            self.run
        })
    }
}

/// Reads one run forwards. It holds a copy of one block, so each call may use another snapshot.
pub(super) struct RunCursor {
    directory: Arc<Directory>,
    next_block: usize,
    block: Vec<u8>,
    offset: usize,
    name: Vec<u8>,
    /// `None` before the first seek, and at the end.
    location: Option<Location>,
}

impl RunCursor {
    pub(super) fn new(directory: Arc<Directory>) -> Self {
        Self {
            directory,
            next_block: 0,
            block: Vec::new(),
            offset: 0,
            name: Vec::new(),
            location: None,
        }
    }

    fn run(&self) -> u64 {
        self.directory.run
    }

    #[inline]
    fn position(&self) -> Option<(&[u8], PartitionId)> {
        Some((&self.name, self.location?.partition))
    }

    /// Moves on to the first record at or above `target`, and returns it if it is `target`'s.
    #[inline]
    fn seek(
        &mut self,
        reader: RowReader<'_>,
        target: (&[u8], PartitionId),
    ) -> Result<Option<Location>, FileError> {
        let is_below = |(name, partition): &(Box<[u8]>, _)| (&**name, *partition) < target;
        let blocks = &self.directory.last_records;
        if blocks[..self.next_block].last().is_none_or(is_below) {
            self.next_block += blocks[self.next_block..].partition_point(is_below);
            self.offset = self.block.len();
            self.advance(reader)?;
        }
        while let Some(position) = self.position() {
            match position.cmp(&target) {
                Ordering::Less => self.advance(reader)?,
                Ordering::Equal => return Ok(self.location),
                Ordering::Greater => break,
            }
        }
        Ok(None)
    }

    #[inline]
    fn advance(&mut self, reader: RowReader<'_>) -> Result<(), FileError> {
        if self.offset == self.block.len() && !self.read_block(reader)? {
            self.location = None;
            return Ok(());
        }
        let mut fields = Fields::new(&self.block[self.offset..]);
        let mut decode = || {
            let (shared, len) = (fields.varint()?, fields.varint()?);
            self.name.truncate(shared);
            self.name.extend_from_slice(fields.take(len).ok()?);
            let (partition, seqno, size) =
                (fields.varint()?, fields.varint()?, fields.varint::<u32>()?);
            let (seqno, bytes, is_tombstone) = (Seqno(seqno), size / 2, size % 2 == 1);
            fields.u32_le().map(|crc| Location {
                partition,
                seqno,
                bytes,
                is_tombstone,
                crc,
            })
        };
        self.location = Some(decode().ok_or(Damage::Index)?);
        self.offset = self.block.len() - fields.rest.len();
        Ok(())
    }

    /// Returns false at the end of the run.
    fn read_block(&mut self, reader: RowReader<'_>) -> Result<bool, FileError> {
        if self.next_block == self.directory.last_records.len() {
            return Ok(false);
        }
        let key = row_key(RowKind::IndexBlock, self.run(), self.next_block);
        let read = reader.get(key, |row| {
            row.clone_into(&mut self.block);
            Ok(())
        });
        read?.ok_or(Damage::Index)?;
        (self.offset, self.next_block) = (0, self.next_block + 1);
        Ok(true)
    }
}

/// Where the segments have the newest entry of `target`, if they have any. `cursors` are newest first,
/// and take their targets in ascending order. `summary` is that of the target's partition.
#[inline]
pub(super) fn look_up(
    cursors: &mut [RunCursor],
    reader: RowReader<'_>,
    target: (&[u8], PartitionId),
    summary: &PartitionSummary,
) -> Result<Option<Location>, FileError> {
    for cursor in cursors {
        if let Some(location) = cursor.seek(reader, target)? {
            return Ok(location
                .is_current(cursor.run(), summary)
                .then_some(location));
        }
    }
    Ok(None)
}

/// Reads several runs as one, in which each key has only its newest record.
pub(super) struct MergedCursor {
    /// Newest first.
    cursors: Vec<RunCursor>,
    /// The cursor that has the current record.
    current: Option<usize>,
}

impl MergedCursor {
    /// Starts at the first record whose name is at or above `name`.
    pub(super) fn new(
        reader: RowReader<'_>,
        cursors: Vec<RunCursor>,
        name: &[u8],
    ) -> Result<Self, FileError> {
        let mut merged = Self {
            cursors,
            current: None,
        };
        merged.seek(reader, name)?;
        Ok(merged)
    }

    /// Moves on to the first record whose name is at or above `name`.
    pub(super) fn seek(&mut self, reader: RowReader<'_>, name: &[u8]) -> Result<(), FileError> {
        for cursor in &mut self.cursors {
            cursor.seek(reader, (name, 0))?;
        }
        self.find_current(reader)
    }

    /// The current record's name, its location, and the id of its run.
    #[inline]
    pub(super) fn current(&self) -> Option<(&[u8], Location, u64)> {
        let cursor = &self.cursors[self.current?];
        Some((&cursor.name, cursor.location?, cursor.run()))
    }

    #[inline]
    pub(super) fn advance(&mut self, reader: RowReader<'_>) -> Result<(), FileError> {
        if let Some(current) = self.current {
            self.cursors[current].advance(reader)?;
        }
        self.find_current(reader)
    }

    fn find_current(&mut self, reader: RowReader<'_>) -> Result<(), FileError> {
        self.current = None;
        for index in 0..self.cursors.len() {
            let Some(position) = self.cursors[index].position() else {
                continue;
            };
            let lowest = self
                .current
                .and_then(|current| self.cursors[current].position());
            match lowest.map_or(Ordering::Less, |lowest| position.cmp(&lowest)) {
                Ordering::Less => self.current = Some(index),
                // A newer run has the same key, so this record is hidden.
                Ordering::Equal => self.cursors[index].advance(reader)?,
                Ordering::Greater => {}
            }
        }
        Ok(())
    }
}
