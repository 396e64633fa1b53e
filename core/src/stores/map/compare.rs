//! Comparing a table with the history, and feeding the rows that differ.
//!
//! This is how a new table's rows are adopted, and how writes that went around the feed are found.
//! Each step walks a stretch of the table beside the index, in one short snapshot and without the
//! write lock. A key that is in the tail has been written through the feed, and is passed over.
//!
//! A typed table has another order than the index. So it takes two passes, each of which walks one of
//! the two and looks its keys up in the other.

use super::batch::WriteBatch;
use super::catalog::FedTable;
use super::commit::Committer;
use super::error::{Damage, FileError, TableError, WriteError};
use super::history::History;
use super::index::{Location, MergedCursor, look_up, set_name, split_name};
use super::manifest::Summaries;
use super::recorder::Recorder;
use super::rows::{GO_ON, RowReader, STOP};
use super::view::HistoryView;
use crate::change::{Edit, OldValue, PartitionId};
use crate::partition::{Durability, Partitioner};
use crate::sync::Arc;

/// One step reads at most this many rows and records, or this many bytes of rows.
const STEP_KEYS: usize = 4096;
const STEP_BYTES: usize = 4 << 20;

/// A key whose row is not what the history says.
pub(super) struct Difference {
    pub(super) partition: PartitionId,
    pub(super) key: Vec<u8>,
    /// Whether the index had no row for the key.
    is_new: bool,
}

/// What a step walks through.
#[derive(Clone, Copy)]
enum Pass {
    /// The table beside the index, since they have the same order.
    Both,
    /// The index of a typed table, for the keys that have no row.
    Records,
    /// A typed table in its own order, for the rows that the index lacks or that differ from it.
    Rows,
}

/// The comparison of one table.
pub(super) struct TableComparison {
    pub(super) collection: u32,
    pub(super) name: Arc<str>,
    /// Whether the table is being adopted, so that most rows are expected to differ.
    is_adoption: bool,
    /// The pass and the first key of the next step. `None` at the end.
    next: Option<(Pass, Vec<u8>)>,
}

impl TableComparison {
    pub(super) fn new(collection: u32, table: &FedTable, is_adoption: bool) -> Self {
        let pass = table.types.as_ref().map_or(Pass::Both, |_| Pass::Records);
        Self {
            collection,
            name: Arc::clone(&table.name),
            is_adoption,
            next: Some((pass, Vec::new())),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.next.is_none()
    }

    /// Compares the next stretch of the table. It returns nothing if the table has been dropped.
    pub(super) fn step(&mut self, history: &History) -> Result<Vec<Difference>, FileError> {
        let Some((pass, start)) = self.next.take() else {
            return Ok(Vec::new());
        };
        history.read(|reader| {
            let view = HistoryView::open(history, reader)?;
            let first: &[u8] = match pass {
                Pass::Both | Pass::Records => &start,
                Pass::Rows => &[],
            };
            let mut walk = IndexWalk::start(history, reader, &view, (self.collection, first))?;
            self.next = match pass {
                Pass::Both => walk.beside_rows(&self.name, &start)?.map(|key| (pass, key)),
                Pass::Records => Some(match walk.look_up_records(&self.name)? {
                    Some(key) => (pass, key),
                    None => (Pass::Rows, Vec::new()),
                }),
                Pass::Rows => walk
                    .look_up_rows(&self.name, &start)?
                    .map(|key| (pass, key)),
            };
            let mut differences = walk.differences;
            if (differences.iter()).any(|difference| difference.partition >= history.partitions) {
                return Err(Damage::Index.into());
            }
            differences.retain(|difference| !self.is_in_tail(history, &view, difference));
            Ok(differences)
        })
    }

    fn is_in_tail(&self, history: &History, view: &HistoryView, difference: &Difference) -> bool {
        let has = |partition| view.is_in_tail(partition, self.collection, &difference.key);
        // A source, or the caller of `prepare`, may have chosen another partition for a new key.
        has(difference.partition)
            || (difference.is_new && !self.is_adoption && (0..history.partitions).any(has))
    }

    /// Commits, as buffered changes, what the table now has for the keys that still differ. `refused`
    /// is called for each change that the engine refuses. It returns `Ok` to skip that key.
    pub(super) fn feed(
        &self,
        committer: &Committer,
        differences: Vec<Difference>,
        mut refused: impl FnMut(Difference, WriteError) -> Result<(), TableError>,
    ) -> Result<(), TableError> {
        let (history, mut lock) = (&committer.history, committer.lock(None));
        lock.ensure_ready()?;
        if history
            .catalog
            .load()
            .get(self.collection)
            .is_none_or(|table| table.is_dropped())
        {
            return Ok(());
        }
        let (mut recorder, mut batch) = (Recorder::new(lock), WriteBatch::default());
        recorder.durability = Durability::Buffered;
        history.read(|reader| {
            let view = HistoryView::open(history, reader)?;
            let mut cursors = history.cursors(reader, &view.manifest.runs)?;
            let (mut summaries, mut name) = (Summaries::default(), Vec::new());
            for difference in differences {
                let (partition, key) = (difference.partition, &difference.key);
                let value = reader.get_in(&self.name, key, <[u8]>::to_vec)?;
                set_name(&mut name, self.collection, key);
                let recorded = look_up(
                    &mut cursors,
                    reader,
                    (&name, partition),
                    summaries.get(reader, partition)?,
                )?
                .filter(|location| !location.is_tombstone);
                if self.is_in_tail(history, &view, &difference)
                    || recorded.map(|at| at.crc) == value.as_deref().map(crc32fast::hash)
                {
                    continue;
                }
                let mut edit = value
                    .as_ref()
                    .map_or(Edit::delete(key), |value| Edit::put(key, value));
                edit.metadata.collection = self.collection;
                check_row(history, &self.name, edit)?;
                let absorb = |rows| {
                    batch.absorb(rows);
                    Ok(())
                };
                // A write around the feed has left no trace of the value that it replaced.
                let old_value = recorded.map_or(OldValue::Absent, |_| OldValue::Unknown);
                if let Err(error) =
                    recorder.record(partition, edit, old_value, |_| Ok(None), absorb)
                {
                    refused(difference, error)?;
                }
            }
            Ok::<_, TableError>(())
        })?;
        Ok(recorder.commit(batch, false, |batch| history.map.apply(batch))?)
    }
}

/// Fails if a row of `table` is too large to be a change.
pub(super) fn check_row(history: &History, table: &str, row: Edit<'_>) -> Result<(), TableError> {
    history
        .map
        .limits()
        .check(&row)
        .map_err(|cause| TableError::RowTooLarge {
            table: table.to_owned(),
            key: row.key.to_vec(),
            cause,
        })
}

/// The index's side of one step.
struct IndexWalk<'a> {
    collection: u32,
    partitioner: Partitioner,
    cursor: MergedCursor,
    reader: RowReader<'a>,
    summaries: Summaries,
    visited: usize,
    /// In key order.
    differences: Vec<Difference>,
}

impl<'a> IndexWalk<'a> {
    fn start(
        history: &History,
        reader: RowReader<'a>,
        view: &HistoryView,
        (collection, key): (u32, &[u8]),
    ) -> Result<Self, FileError> {
        let mut name = Vec::new();
        set_name(&mut name, collection, key);
        Ok(Self {
            collection,
            partitioner: history.partitioner(),
            cursor: MergedCursor::new(
                reader,
                history.cursors(reader, &view.manifest.runs)?,
                &name,
            )?,
            reader,
            summaries: Summaries::default(),
            visited: 0,
            differences: Vec::new(),
        })
    }

    /// Compares the rows from `start` on. Like the two below, it returns where the next step starts.
    fn beside_rows(&mut self, table: &str, start: &[u8]) -> Result<Option<Vec<u8>>, FileError> {
        let (reader, mut next, mut read_bytes) = (self.reader, None, 0);
        let scanned = reader.scan_in(table, (start, None), |key, value| {
            next = self.pass_records_below(Some(key))?;
            if next.is_none() && (self.visited >= STEP_KEYS || read_bytes >= STEP_BYTES) {
                next = Some(key.to_vec());
            }
            if next.is_some() {
                return STOP;
            }
            read_bytes += value.len();
            self.compare_row(key, crc32fast::hash(value))?;
            GO_ON
        })?;
        match scanned.is_break() {
            true => Ok(next),
            false => self.pass_records_below(None),
        }
    }

    fn look_up_records(&mut self, table: &str) -> Result<Option<Vec<u8>>, FileError> {
        let next = self.pass_records_below(None)?;
        for difference in std::mem::take(&mut self.differences) {
            if self
                .reader
                .get_in(table, &difference.key, |_| ())?
                .is_none()
            {
                self.differences.push(difference);
            }
        }
        Ok(next)
    }

    fn look_up_rows(&mut self, table: &str, start: &[u8]) -> Result<Option<Vec<u8>>, FileError> {
        let (mut rows, mut next, mut read_bytes) = (Vec::new(), None, 0);
        let _ = self.reader.scan_in(table, (start, None), |key, value| {
            // The empty key need not sort first, and a scan from it would start over.
            if (rows.len() >= STEP_KEYS || read_bytes >= STEP_BYTES) && !key.is_empty() {
                next = Some(key.to_vec());
                return STOP;
            }
            read_bytes += key.len() + value.len();
            rows.push((key.to_vec(), crc32fast::hash(value)));
            GO_ON
        })?;
        rows.sort_unstable();
        let mut name = Vec::new();
        for (key, crc) in rows {
            set_name(&mut name, self.collection, &key);
            self.cursor.seek(self.reader, &name)?;
            self.compare_row(&key, crc)?;
        }
        Ok(next)
    }

    fn current_key(&self) -> Option<&[u8]> {
        let (collection, key) = split_name(self.cursor.current()?.0);
        (collection == self.collection).then_some(key)
    }

    /// Moves past the current record, and returns it if it stands for a row.
    fn take_live(&mut self) -> Result<Option<Location>, FileError> {
        let Some((_, location, run)) = self.cursor.current() else {
            return Ok(None);
        };
        self.cursor.advance(self.reader)?;
        let summary = self.summaries.get(self.reader, location.partition)?;
        Ok(Some(location).filter(|_| !location.is_tombstone && location.is_current(run, summary)))
    }

    /// Passes the records below `end`, and takes their keys to have no row. If the step is over first,
    /// it returns the key at which the next one starts.
    fn pass_records_below(&mut self, end: Option<&[u8]>) -> Result<Option<Vec<u8>>, FileError> {
        while let Some(key) = self
            .current_key()
            .filter(|key| end.is_none_or(|end| *key < end))
        {
            let key = key.to_vec();
            if self.visited >= STEP_KEYS {
                return Ok(Some(key));
            }
            self.visited += 1;
            if let Some(location) = self.take_live()? {
                self.differences.push(Difference {
                    partition: location.partition,
                    key,
                    is_new: false,
                });
            }
        }
        Ok(None)
    }

    /// `crc` is the checksum of the row's value.
    fn compare_row(&mut self, key: &[u8], crc: u32) -> Result<(), FileError> {
        let mut recorded = None;
        self.visited += 1;
        while self.current_key() == Some(key) {
            recorded = self.take_live()?.or(recorded);
        }
        if recorded.is_none_or(|location| location.crc != crc) {
            let partition = recorded.map_or_else(|| self.partitioner.of(key), |at| at.partition);
            self.differences.push(Difference {
                partition,
                key: key.to_vec(),
                is_new: recorded.is_none(),
            });
        }
        Ok(())
    }
}
