//! What compaction has done so far: one row for the whole history, and one for each partition.
//!
//! Only the holder of the compactor's lock writes these rows. Writing the manifest is the one atomic
//! switch by which a flush or a merge takes effect.

use std::collections::btree_map::{BTreeMap, Entry};

use super::batch::WriteBatch;
use super::error::FileError;
use super::journal::PartitionSeqnos;
use super::rows::{RowKind, RowReader};
use crate::change::PartitionId;
use crate::encoding::{Fields, put_varint};

/// No history counts this far, and sums of smaller numbers do not overflow.
pub(super) const MAX_COUNT: u64 = 1 << 58;

#[derive(Clone, Debug, Default)]
pub(super) struct HistoryManifest {
    /// The first journal row that has not been flushed to the segments.
    pub(super) first_unflushed: u64,
    /// Where the flush that is under way ends. After a crash, the next one takes the same rows.
    pub(super) flush_end: u64,
    /// The first journal row that has not been deleted.
    pub(super) first_undeleted: u64,
    /// The bytes of the blocks of versions that have been flushed and not deleted.
    pub(super) retained_bytes: u64,
    /// The versions of a transaction that starts below this row are no longer retained.
    pub(super) first_retained: u64,
    pub(super) next_run: u64,
    /// The runs of the index, newest first.
    pub(super) runs: Vec<IndexRun>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IndexRun {
    pub(super) id: u64,
    pub(super) records: u64,
}

impl HistoryManifest {
    pub(super) fn read(reader: RowReader<'_>) -> Result<Self, FileError> {
        let key = RowKind::Manifest.key();
        let manifest = reader.decode(key, |row| {
            let (mut fields, mut room) = (Fields::new(row), MAX_COUNT);
            while !fields.is_empty() {
                room = room.checked_sub(fields.varint()?)?;
            }
            let mut fields = Fields::new(row);
            let mut manifest = Self {
                first_unflushed: fields.varint()?,
                flush_end: fields.varint()?,
                first_undeleted: fields.varint()?,
                retained_bytes: fields.varint()?,
                first_retained: fields.varint()?,
                next_run: fields.varint()?,
                runs: Vec::new(),
            };
            while !fields.is_empty() {
                let (id, records) = (fields.varint()?, fields.varint()?);
                manifest.runs.push(IndexRun { id, records });
            }
            Some(manifest)
        })?;
        manifest.ok_or_else(|| key.damaged())
    }

    pub(super) fn write(&self, batch: &mut WriteBatch) {
        let mut row = Vec::new();
        let fixed = [
            self.first_unflushed,
            self.flush_end,
            self.first_undeleted,
            self.retained_bytes,
            self.first_retained,
            self.next_run,
        ];
        let runs = self.runs.iter().flat_map(|run| [run.id, run.records]);
        fixed
            .into_iter()
            .chain(runs)
            .for_each(|number| put_varint(&mut row, number));
        batch.put(RowKind::Manifest.key(), row);
    }

    pub(super) fn take_run_id(&mut self) -> u64 {
        self.next_run += 1;
        self.next_run - 1
    }
}

/// One partition as its segments have it, without the unflushed journal.
#[derive(Clone, Debug, Default)]
pub(super) struct PartitionSummary {
    pub(super) seqnos: PartitionSeqnos,
    pub(super) live_keys: u64,
    pub(super) tombstones: u64,
    /// The bytes of those tombstones' entries.
    pub(super) tombstone_bytes: u64,
    /// Index runs with a lower id are from before the partition was last emptied.
    pub(super) first_run: u64,
    /// The partition has been emptied, but its segments and rows are still being removed.
    pub(super) is_emptying: bool,
    /// These collections have been dropped, but their entries and rows are still being removed.
    pub(super) dropping: Vec<u32>,
}

impl PartitionSummary {
    pub(super) fn read(reader: RowReader<'_>, partition: PartitionId) -> Result<Self, FileError> {
        let summary = reader.decode(RowKind::Summary.of(partition), |row| {
            let mut fields = Fields::new(row);
            let mut summary = Self {
                seqnos: PartitionSeqnos::decode(&mut fields)?,
                live_keys: fields.varint()?,
                tombstones: fields.varint()?,
                tombstone_bytes: fields.varint()?,
                first_run: fields.varint()?,
                is_emptying: fields.u8().ok()? != 0,
                dropping: Vec::new(),
            };
            while !fields.is_empty() {
                summary.dropping.push(fields.varint()?);
            }
            Some(summary)
        })?;
        Ok(summary.unwrap_or_default())
    }

    pub(super) fn read_all(reader: RowReader<'_>, partitions: u16) -> Result<Vec<Self>, FileError> {
        (0..partitions)
            .map(|partition| Self::read(reader, partition))
            .collect()
    }

    pub(super) fn write(&self, partition: PartitionId, batch: &mut WriteBatch) {
        let mut row = Vec::new();
        self.seqnos.encode(&mut row);
        for number in [
            self.live_keys,
            self.tombstones,
            self.tombstone_bytes,
            self.first_run,
        ] {
            put_varint(&mut row, number);
        }
        row.push(self.is_emptying.into());
        self.dropping
            .iter()
            .for_each(|&id| put_varint(&mut row, id.into()));
        batch.put(RowKind::Summary.of(partition), row);
    }

    pub(super) fn is_removing(&self) -> bool {
        self.is_emptying || !self.dropping.is_empty()
    }

    /// Adds `change`, which is 1 or -1, to the count of tombstones or to that of live keys, for an
    /// entry of `bytes`.
    pub(super) fn count(&mut self, is_tombstone: bool, bytes: u32, change: i64) {
        let count = if is_tombstone {
            let bytes = change * i64::from(bytes);
            self.tombstone_bytes = self.tombstone_bytes.saturating_add_signed(bytes);
            &mut self.tombstones
        } else {
            &mut self.live_keys
        };
        *count = count.saturating_add_signed(change);
    }
}

/// The summaries of some partitions, each read when it is first needed.
#[derive(Default)]
pub(super) struct Summaries(pub(super) BTreeMap<PartitionId, PartitionSummary>);

impl Summaries {
    #[inline]
    pub(super) fn get(
        &mut self,
        reader: RowReader<'_>,
        partition: PartitionId,
    ) -> Result<&mut PartitionSummary, FileError> {
        Ok(match self.0.entry(partition) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(PartitionSummary::read(reader, partition)?),
        })
    }
}
