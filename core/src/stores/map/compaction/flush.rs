//! The flush, which moves the oldest journal rows into the segments and the index.
//!
//! It appends each key's last entry to the segments, writes an index run, lists the entries that
//! those supersede as dead, writes the versions that are retained, and then switches the manifest.
//! Until the switch, readers take the same changes from the journal. A flush that a crash cuts short
//! is done again on the same rows, and skips what it has written to the segments.

use super::output::{JobContext, end_step};
use super::reclaim::{self, Segments};
use super::retention::{self, FlushedVersions};
use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::stores::map::batch::WriteBatch;
use crate::stores::map::entry::StoredEntry;
use crate::stores::map::error::{Damage, FileError};
use crate::stores::map::index::{Location, RunWriter, look_up, set_name};
use crate::stores::map::journal::{self, JournalItem};
use crate::stores::map::manifest::{IndexRun, Summaries};
use crate::stores::map::rows::{GO_ON, RowReader, STOP};
use crate::stores::map::segments::{DeadList, SegmentWriter};
use crate::sync::Arc;

/// How much of the journal one step reads.
const STEP_WEIGHT: u64 = 1 << 20;
/// How many keys one step looks up. Each may read a block of the index.
const STEP_LOOKUPS: usize = 1024;
/// A partition's last segment is always filled further if it is smaller than this.
const SMALL_SEGMENT_BYTES: usize = 2 << 10;

/// The journal rows of one flush.
#[derive(Default)]
struct FlushInput {
    end_row: u64,
    weight: u64,
    entries: Vec<u8>,
    /// In the order of the journal.
    changes: Vec<FlushedChange>,
    /// The partitions that it has items for, as they will be after the flush.
    summaries: Summaries,
    versions: FlushedVersions,
}

struct FlushedChange {
    location: Location,
    collection: u32,
    offset: usize,
    /// The key, within the entry.
    key: std::ops::Range<u16>,
    /// Whether no later change of the flush has its key.
    is_newest: bool,
}

impl FlushInput {
    #[inline]
    fn key(&self, change: &FlushedChange) -> &[u8] {
        &self.entries[change.offset..][change.key.start.into()..change.key.end.into()]
    }

    fn entry(&self, change: &FlushedChange) -> StoredEntry<'_> {
        StoredEntry::decode(&mut Fields::new(&self.entries[change.offset..]))
            .expect("it was encoded here")
    }

    /// Reads some more rows below `end_row`, and stops early once it has `max_weight`.
    fn read(
        &mut self,
        context: &JobContext,
        reader: RowReader<'_>,
        end_row: u64,
        max_weight: u64,
    ) -> Result<(), FileError> {
        let (history, first_change, mut seqnos) =
            (&context.history, self.changes.len(), Vec::new());
        let step_weight = max_weight.min(self.weight + STEP_WEIGHT);
        journal::scan(reader, self.end_row..end_row, |key, row| {
            self.versions.begin_row(key.number(), &row);
            self.weight += row.for_each(history.partitions, |partition, item| {
                self.versions.push(partition, &item);
                match item {
                    JournalItem::Change(entry, _) => {
                        self.push(partition, &entry, history.options.inline_value_bytes)
                    }
                    JournalItem::Seqnos(later, _) => seqnos.push((partition, later)),
                }
            })?;
            self.end_row += 1;
            if self.weight < step_weight {
                GO_ON
            } else {
                STOP
            }
        })?;
        for (partition, later) in seqnos {
            self.summaries.get(reader, partition)?.seqnos.advance(later);
        }
        for run in self.changes[first_change..]
            .chunk_by(|a, b| a.location.partition == b.location.partition)
        {
            let Location {
                partition, seqno, ..
            } = run[run.len() - 1].location;
            let high = &mut self.summaries.get(reader, partition)?.seqnos.high;
            *high = seqno.max(*high);
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, partition: PartitionId, entry: &StoredEntry<'_>, inline_bytes: usize) {
        let offset = self.entries.len();
        let after_key = entry.copy_to(inline_bytes, &mut self.entries);
        let key_start = (self.entries.len() - offset - after_key - entry.key.len()) as u16;
        self.changes.push(FlushedChange {
            location: Location {
                bytes: (self.entries.len() - offset) as u32,
                ..Location::of(partition, entry)
            },
            collection: entry.collection,
            offset,
            key: key_start..key_start + entry.key.len() as u16,
            is_newest: false,
        });
    }

    /// Finds each key's last change, and returns their indexes in the order of the index.
    fn newest_by_key(&mut self) -> Vec<u32> {
        // The collection and the key's first 16 bytes settle most comparisons without the entries.
        let start = |change: &FlushedChange| {
            let (mut start, key) = ([0; 20], self.key(change));
            start[..4].copy_from_slice(&change.collection.to_be_bytes());
            start[4..][..key.len().min(16)].copy_from_slice(&key[..key.len().min(16)]);
            let words: &[[u8; 4]] = start.as_chunks().0;
            let word = |index: usize| u64::from(u32::from_be_bytes(words[index]));
            (
                word(0) << 32 | word(1),
                word(2) << 32 | word(3),
                word(4) as u32,
            )
        };
        let rest = |index: u32| {
            let change = &self.changes[index as usize];
            (self.key(change), change.location.partition)
        };
        let mut order = Vec::from_iter(
            (0..)
                .zip(&self.changes)
                .map(|(index, change)| (start(change), index)),
        );
        order.sort_unstable_by(|a, b| {
            a.0.cmp(&b.0)
                .then_with(|| (rest(a.1), a.1).cmp(&(rest(b.1), b.1)))
        });
        let keys = order.chunk_by(|a, b| a.0 == b.0 && rest(a.1) == rest(b.1));
        let newest = Vec::from_iter(keys.map(|changes| changes[changes.len() - 1].1));
        newest
            .iter()
            .for_each(|&index| self.changes[index as usize].is_newest = true);
        newest
    }
}

/// Flushes the oldest rows, up to `max_weight`, and then reclaims the space that this frees.
pub(super) async fn flush(context: Arc<JobContext>, max_weight: u64) -> Result<(), FileError> {
    let (context, mut batch) = (&*context, WriteBatch::default());
    context.send_and_drain(&mut batch).await;
    let mut input = read_input(context, max_weight).await?;
    let newest = input.newest_by_key();
    let superseded = find_superseded(context, &mut input, &newest).await?;

    let mut run_id = 0;
    context.change_manifest(&mut batch, |manifest| {
        (manifest.flush_end, run_id) = (input.end_row, manifest.take_run_id());
    });
    append_to_segments(context, &input, &mut batch).await?;
    let run = write_run(context, run_id, &input, &newest, &mut batch).await;
    context.send_and_drain(&mut batch).await;
    let mut to_rewrite = list_as_dead(context, superseded, &mut batch).await?;

    let FlushInput {
        end_row,
        weight,
        versions,
        summaries: Summaries(summaries),
        ..
    } = input;
    let bytes = versions.write(context, &mut batch).await?;
    summaries
        .iter()
        .for_each(|(&partition, summary)| summary.write(partition, &mut batch));
    context.change_manifest(&mut batch, |manifest| {
        manifest.runs.splice(..0, run);
        context
            .history
            .trim_caches(manifest.first_unflushed, &manifest.runs);
        manifest.first_unflushed = end_row;
        manifest.retained_bytes += bytes;
    });
    context.send_and_drain(&mut batch).await;
    context.history.backlog.sub(weight);

    reclaim::trim_journal(context).await?;
    retention::trim(context).await?;
    for (partition, summary) in summaries {
        reclaim::purge_excess(context, partition, summary, &mut to_rewrite).await?;
    }
    reclaim::rewrite(context, to_rewrite).await
}

async fn read_input(context: &JobContext, max_weight: u64) -> Result<FlushInput, FileError> {
    let (history, manifest) = (&context.history, context.manifest.lock().clone());
    let (end_row, max_weight) = match manifest.flush_end > manifest.first_unflushed {
        true => (manifest.flush_end, u64::MAX),
        false => (history.read(|reader| history.end_row(reader))?, max_weight),
    };
    // Vectors that grew by doubling would touch twice the memory.
    let weight = history
        .backlog
        .get()
        .min(history.options.sizes.max_flush_bytes)
        + history.options.sizes.journal_row_bytes as u64;
    let mut input = FlushInput {
        entries: Vec::with_capacity(weight as usize),
        changes: Vec::with_capacity((weight / journal::MIN_ITEM_WEIGHT) as usize),
        end_row: manifest.first_unflushed,
        versions: FlushedVersions::new(context),
        ..FlushInput::default()
    };
    while input.end_row < end_row && input.weight < max_weight {
        history.read(|reader| input.read(context, reader, end_row, max_weight))?;
        end_step().await;
    }
    Ok(input)
}

/// Returns where the segments have the keys of `newest`, and corrects the summaries' counts.
async fn find_superseded(
    context: &JobContext,
    input: &mut FlushInput,
    newest: &[u32],
) -> Result<Vec<Location>, FileError> {
    let (history, runs) = (&context.history, context.manifest.lock().runs.clone());
    let mut cursors = history.read(|reader| history.cursors(reader, &runs))?;
    let (mut superseded, mut name) = (Vec::with_capacity(newest.len()), Vec::new());
    let mut summaries = std::mem::take(&mut input.summaries);
    for step in newest.chunks(STEP_LOOKUPS) {
        end_step().await;
        history.read(|reader| {
            for change in step.iter().map(|&index| &input.changes[index as usize]) {
                let partition = change.location.partition;
                let summary = summaries.get(reader, partition)?;
                summary.count(change.location.is_tombstone, change.location.bytes, 1);
                set_name(&mut name, change.collection, input.key(change));
                if let Some(old) = look_up(&mut cursors, reader, (&name, partition), summary)? {
                    summary.count(old.is_tombstone, old.bytes, -1);
                    superseded.push(old);
                }
            }
            Ok::<_, FileError>(())
        })?;
    }
    input.summaries = summaries;
    Ok(superseded)
}

async fn append_to_segments(
    context: &JobContext,
    input: &FlushInput,
    batch: &mut WriteBatch,
) -> Result<(), FileError> {
    let mut newest = Vec::from_iter(input.changes.iter().filter(|change| change.is_newest));
    newest.sort_by_key(|change| change.location.partition);
    let mut start = 0;
    while let Some(first) = newest.get(start) {
        let partition = first.location.partition;
        let end = newest.partition_point(|change| change.location.partition <= partition);
        let mut writer = SegmentWriter::new(partition, context.history.options.sizes.segment_bytes);
        let start_after_last_segment = |reader: RowReader<'_>| {
            let Some(last) = DeadList::last_before(reader, partition, Seqno::MAX)? else {
                return Ok(());
            };
            start +=
                newest[start..end].partition_point(|change| change.location.seqno <= last.last);
            // A segment is copied only to at least double it, so no entry is copied often.
            let new_bytes: usize = newest[start..end]
                .iter()
                .map(|change| change.location.bytes as usize)
                .sum();
            let is_small = last.live_bytes()
                <= new_bytes
                    .max(SMALL_SEGMENT_BYTES)
                    .min(writer.room_bytes() / 2);
            match is_small && start < end {
                true => writer.take_from(reader, &last, batch, |_| true),
                false => Ok(()),
            }
        };
        context.history.read(start_after_last_segment)?;
        for change in &newest[start..end] {
            writer.push(&input.entry(change), batch);
            if context.is_full(batch) && writer.is_batch_complete() {
                context.send(batch).await;
            }
        }
        writer.finish(batch);
        context.send_if_full(batch).await;
        start = end;
    }
    Ok(())
}

async fn write_run(
    context: &JobContext,
    id: u64,
    input: &FlushInput,
    newest: &[u32],
    batch: &mut WriteBatch,
) -> Option<IndexRun> {
    let (mut writer, mut name) = (
        RunWriter::new(id, context.history.options.sizes.index_block_bytes),
        Vec::new(),
    );
    for &index in newest {
        let change = &input.changes[index as usize];
        set_name(&mut name, change.collection, input.key(change));
        writer.push(&name, change.location, batch);
        context.send_if_full(batch).await;
    }
    writer.finish(batch)
}

/// Adds `superseded` to the dead lists, and returns the segments that then need rewriting.
async fn list_as_dead(
    context: &JobContext,
    mut superseded: Vec<Location>,
    batch: &mut WriteBatch,
) -> Result<Segments, FileError> {
    superseded.sort_unstable_by_key(|location| (location.partition, location.seqno));
    let (mut rest, mut to_rewrite) = (&superseded[..], Segments::new());
    while !rest.is_empty() {
        context.history.read(|reader| {
            while let Some(first) = rest.first().filter(|_| !context.is_full(batch)) {
                let list =
                    DeadList::first_after(reader, first.partition, Seqno(first.seqno.0 - 1))?;
                let (mut list, inside) = (list.ok_or(Damage::Index)?, rest);
                let count = rest.partition_point(|old| {
                    (old.partition, old.seqno) <= (list.partition, list.last)
                });
                list.add(inside[..count].iter().map(|old| (old.seqno, old.bytes)));
                reclaim::write_list(&list, batch, &mut to_rewrite);
                rest = &inside[count..];
            }
            Ok::<_, FileError>(())
        })?;
        context.send_if_full(batch).await;
    }
    Ok(to_rewrite)
}
