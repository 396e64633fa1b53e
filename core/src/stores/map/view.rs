//! Reading one partition in one snapshot: its segments, and then its part of the tail.
//!
//! A flush writes its segments before it switches the manifest, so a reader takes from the segments
//! only what is at or below the summary's high seqno. The rest is still in the journal.

use super::catalog::FedTable;
use super::entry::{StoredEntry, StoredValue};
use super::error::{Damage, FileError};
use super::history::History;
use super::index::{self, Location};
use super::journal::PartitionSeqnos;
use super::manifest::{HistoryManifest, PartitionSummary};
use super::rows::{GO_ON, RowKind, RowReader, STOP, Visited};
use super::segments;
use super::tail::Tail;
use super::versions::VersionReader;
use crate::change::{Metadata, PartitionId, Seqno};
use crate::cluster::codec::SavedState;
use crate::store_api::{Chunk, ScannedVersions, VersionChunk};
use crate::sync::Arc;

/// The whole history in one snapshot. Each method must be given that snapshot.
pub(super) struct HistoryView {
    pub(super) manifest: HistoryManifest,
    pub(super) tail: Arc<Tail>,
    /// The first journal row that the snapshot does not have.
    pub(super) end_row: u64,
}

impl HistoryView {
    pub(super) fn open(history: &History, reader: RowReader<'_>) -> Result<Self, FileError> {
        let manifest = HistoryManifest::read(reader)?;
        let end_row = history.end_row(reader)?;
        let tail = history.tail(manifest.first_unflushed);
        tail.catch_up(reader, end_row)?;
        Ok(Self {
            manifest,
            tail,
            end_row,
        })
    }

    pub(super) fn is_in_tail(&self, partition: PartitionId, collection: u32, key: &[u8]) -> bool {
        self.tail
            .partition(partition)
            .find(collection, key, self.end_row)
            .is_some()
    }

    /// Where the segments have the newest entry of a key, if they have any.
    pub(super) fn locate(
        &self,
        (history, reader): (&History, RowReader<'_>),
        (partition, summary): (PartitionId, &PartitionSummary),
        (collection, key): (u32, &[u8]),
    ) -> Result<Option<Location>, FileError> {
        let mut name = Vec::new();
        index::set_name(&mut name, collection, key);
        index::look_up(
            &mut history.cursors(reader, &self.manifest.runs)?,
            reader,
            (&name, partition),
            summary,
        )
    }
}

pub(super) struct PartitionView {
    history: HistoryView,
    partition: PartitionId,
    summary: PartitionSummary,
    pub(super) seqnos: PartitionSeqnos,
    /// The collection that a value was last looked up in, and the name of its table.
    last_table: Option<(u32, Arc<str>)>,
}

impl PartitionView {
    pub(super) fn open(
        history: &History,
        reader: RowReader<'_>,
        partition: PartitionId,
    ) -> Result<Self, FileError> {
        let (history, summary) = (
            HistoryView::open(history, reader)?,
            PartitionSummary::read(reader, partition)?,
        );
        let mut seqnos = summary.seqnos;
        history
            .tail
            .partition(partition)
            .advance(&mut seqnos, history.end_row);
        Ok(Self {
            history,
            partition,
            summary,
            seqnos,
            last_table: None,
        })
    }

    /// Pushes the newest change of each key above `after`. Returns `Break` if `chunk` fills first.
    pub(super) fn fill(
        &mut self,
        reader: RowReader<'_>,
        after: Seqno,
        chunk: &mut Chunk,
    ) -> Visited {
        let (HistoryView { tail, end_row, .. }, summary) = (&self.history, &self.summary);
        let tail = Some(tail.partition(self.partition)).filter(|tail| tail.has_changes(*end_row));
        let through = chunk.through();
        let (last, mut is_past_last) = (summary.seqnos.high.min(through), false);
        if after < last {
            let scanned = segments::scan(reader, self.partition, after, |entry| {
                if entry.seqno > last {
                    is_past_last = true;
                    return STOP;
                }
                let is_gone = summary.dropping.contains(&entry.collection)
                    || (tail.as_ref()).is_some_and(|tail| {
                        tail.find(entry.collection, entry.key, *end_row).is_some()
                    });
                if is_gone {
                    GO_ON
                } else {
                    push(reader, entry, &mut self.last_table, chunk)
                }
            })?;
            if scanned.is_break() && !is_past_last {
                return STOP;
            }
        }
        for entry in tail
            .iter()
            .flat_map(|tail| tail.newest_between((after, through), *end_row))
        {
            if push(reader, &entry, &mut self.last_table, chunk)?.is_break() {
                return STOP;
            }
        }
        GO_ON
    }

    /// Pushes the retained versions above `after`, or finds how many are missing there.
    pub(super) fn fill_versions(
        &self,
        reader: RowReader<'_>,
        after: Seqno,
        chunk: &mut VersionChunk<'_>,
    ) -> Result<ScannedVersions, FileError> {
        let (partition, flushed) = (self.partition, self.summary.seqnos.high);
        let mut versions = VersionReader::new(chunk, after, self.history.manifest.first_retained);
        if versions
            .read_blocks(reader, partition, flushed)?
            .is_continue()
        {
            let tail = self.history.tail.partition(partition);
            let _ = tail.read_versions(&mut versions, self.seqnos.high);
        }
        Ok(versions.finish())
    }

    /// The seqno and metadata of a key's last change, unless that removed it.
    pub(super) fn metadata(
        &self,
        history: &History,
        reader: RowReader<'_>,
        (collection, key): (u32, &[u8]),
    ) -> Result<Option<(Seqno, Metadata)>, FileError> {
        let unless_removed = |entry: &StoredEntry<'_>| {
            (!entry.op.is_tombstone()).then(|| (entry.seqno, entry.metadata()))
        };
        let (view, partition) = (&self.history, self.partition);
        if let Some(entry) = view
            .tail
            .partition(partition)
            .find(collection, key, view.end_row)
        {
            return Ok(unless_removed(&entry));
        }
        let location = view.locate(
            (history, reader),
            (partition, &self.summary),
            (collection, key),
        )?;
        let Some(location) = location.filter(|location| !location.is_tombstone) else {
            return Ok(None);
        };
        if FedTable::read(reader, collection)?
            .is_none_or(|table| table.droppers.contains(partition))
        {
            return Ok(None);
        }
        let mut found = None;
        let _ = segments::scan(reader, partition, Seqno(location.seqno.0 - 1), |entry| {
            found = unless_removed(entry)
                .filter(|_| (entry.collection, entry.key) == (collection, key));
            STOP
        })?;
        Ok(Some(found.ok_or(Damage::Index)?))
    }

    /// Whether the snapshot's rows of the partition are a state that the partition has had.
    pub(super) fn is_consistent(&self, reader: RowReader<'_>) -> Result<bool, FileError> {
        // The engine's own copy of the state will not do, since it may be newer than the snapshot.
        let state = reader.decode(RowKind::State.of(self.partition), |row| {
            SavedState::from_bytes(row).ok()
        })?;
        let whole_at = match state {
            Some(SavedState::Present(state, _)) => state.whole_at,
            _ => Seqno::ZERO,
        };
        Ok(!self.summary.is_removing() && !self.seqnos.is_partial && self.seqnos.high >= whole_at)
    }

    pub(super) fn engine_records(
        &self,
        reader: RowReader<'_>,
    ) -> Result<Vec<(u64, Vec<u8>)>, FileError> {
        let mut records = Vec::new();
        let _ = reader.scan(
            RowKind::EngineRecord.starting_at(self.partition, 0),
            |key, row| {
                records.push((key.number_in_partition(), row.to_vec()));
                GO_ON
            },
        )?;
        Ok(records)
    }
}

/// Pushes `entry`, or returns `Break` if `chunk` is full.
#[inline(always)]
fn push(
    reader: RowReader<'_>,
    entry: &StoredEntry<'_>,
    last_table: &mut Option<(u32, Arc<str>)>,
    chunk: &mut Chunk,
) -> Visited {
    if chunk.is_full() {
        return STOP;
    }
    match entry.value {
        StoredValue::Inline(value) => chunk.push(entry.with_value(value)),
        StoredValue::InTable { len, crc } => {
            push_from_table(reader, entry, (len, crc), last_table, chunk)?
        }
    }
    GO_ON
}

#[inline(never)]
fn push_from_table(
    reader: RowReader<'_>,
    entry: &StoredEntry<'_>,
    (len, crc): (usize, u32),
    last_table: &mut Option<(u32, Arc<str>)>,
    chunk: &mut Chunk,
) -> Result<(), FileError> {
    let (_, table) = match last_table {
        Some(last) if last.0 == entry.collection => last,
        _ => {
            let table = FedTable::read(reader, entry.collection)?;
            let table = table
                .filter(|table| !table.name.is_empty())
                .ok_or(Damage::Catalog)?;
            last_table.insert((entry.collection, table.name))
        }
    };
    let pushed = reader.get_in(table, entry.key, |value| {
        let is_recorded = value.len() == len && crc32fast::hash(value) == crc;
        is_recorded.then(|| chunk.push(entry.with_value(value)))
    })?;
    pushed
        .flatten()
        .ok_or_else(|| Damage::Bypassed(table.to_string()).into())
}
