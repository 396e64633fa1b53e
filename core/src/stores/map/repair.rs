//! Replacing a few keys of a partition, so that a small rollback need not empty it.
//!
//! The engine names every key that changed above the bound, and has fetched from the source the
//! entries that some of them have at or below it. One batch swaps those in: in the segments, in the
//! index and in the user's tables. It also removes the retained versions above the bound.

use std::collections::{BTreeMap, BTreeSet};

use super::batch::WriteBatch;
use super::commit::WriteLock;
use super::entry::{self, StoredEntry, StoredValue};
use super::error::FileError;
use super::index::{Location, RunWriter, set_name};
use super::journal::PartitionSeqnos;
use super::manifest::PartitionSummary;
use super::rows::{GO_ON, RowReader};
use super::segments::{DeadList, SegmentWriter};
use super::versions;
use super::view::HistoryView;
use crate::change::{Change, Seqno};
use crate::encoding::Fields;
use crate::store_api::Update;

/// A repair that would write more than this is refused, and the partition is emptied instead.
const MAX_BATCH_BYTES: usize = 128 << 20;

/// Adds the repair to `batch`, or returns false if it cannot be made. The journal must have been
/// flushed, and the compactor be paused. The caller writes the rows of `update`'s changes.
pub(super) fn add_to_batch(
    lock: &WriteLock<'_>,
    reader: RowReader<'_>,
    (keys, update): (&[(u32, Vec<u8>)], &Update<'_>),
    batch: &mut WriteBatch,
) -> Result<bool, FileError> {
    let (history, partition, bound) = (lock.history(), update.partition, update.high_seqno);
    let (view, catalog) = (HistoryView::open(history, reader)?, history.catalog.load());
    let mut summary = PartitionSummary::read(reader, partition)?;
    // A key whose tombstone has been purged above the bound is not among `keys`.
    if summary.seqnos.purged > bound {
        return Ok(false);
    }

    let (mut removed, mut records) = (BTreeSet::new(), BTreeMap::new());
    for (collection, key) in keys {
        let absent = Location {
            partition,
            ..Location::default()
        };
        let Some(table) = catalog.get(*collection).filter(|table| !table.is_retired) else {
            return Ok(false);
        };
        if records
            .insert((*collection, key.as_slice()), absent)
            .is_some()
        {
            continue;
        }
        batch.set_row(&table.name, key, None);
        if let Some(old) =
            view.locate((history, reader), (partition, &summary), (*collection, key))?
        {
            summary.count(old.is_tombstone, old.bytes, -1);
            removed.insert(old.seqno);
        }
    }

    let is_purged = |change: &&Change<'_>| {
        change.op().is_tombstone() && change.seqno() <= summary.seqnos.purged
    };
    let mut bytes = Vec::new();
    for change in update.changes.iter().filter(|change| !is_purged(change)) {
        let value = StoredValue::of(
            change.op(),
            change.value(),
            history.options.inline_value_bytes,
        );
        entry::encode(change, value, &mut bytes);
    }
    let mut fields = Fields::new(&bytes);
    let restored = Vec::from_iter(std::iter::from_fn(|| StoredEntry::decode(&mut fields)));
    for entry in &restored {
        summary.count(entry.op.is_tombstone(), entry.bytes.len() as u32, 1);
        records.insert(
            (entry.collection, entry.key),
            Location::of(partition, entry),
        );
    }

    let segments = SegmentEdits {
        removed,
        restored: &restored,
        bound,
    };
    let writer = SegmentWriter::new(partition, history.options.sizes.segment_bytes);
    if !segments.apply(reader, (partition, writer), batch)? {
        return Ok(false);
    }
    versions::truncate(reader, partition, bound, batch)?;
    summary.seqnos = PartitionSeqnos {
        high: bound,
        is_partial: !update.consistent,
        ..summary.seqnos
    };
    summary.write(partition, batch);
    // If the commit fails, the reload puts the manifest in memory right again.
    let (context, mut name) = (&lock.committer.compactor.context, Vec::new());
    let mut run = RunWriter::new(
        context.manifest.lock().take_run_id(),
        history.options.sizes.index_block_bytes,
    );
    for ((collection, key), location) in records {
        set_name(&mut name, collection, key);
        run.push(&name, location, batch);
    }
    let run = run.finish(batch);
    context.change_manifest(batch, |manifest| drop(manifest.runs.splice(..0, run)));
    Ok(true)
}

struct SegmentEdits<'a> {
    removed: BTreeSet<Seqno>,
    /// In seqno order.
    restored: &'a [StoredEntry<'a>],
    bound: Seqno,
}

impl SegmentEdits<'_> {
    /// Rewrites the segments that lose or gain an entry, or reach above the bound. Returns false if
    /// that would leave an entry above the bound, or two at one seqno, or is too much for one batch.
    fn apply(
        mut self,
        reader: RowReader<'_>,
        (partition, mut writer): (crate::change::PartitionId, SegmentWriter),
        batch: &mut WriteBatch,
    ) -> Result<bool, FileError> {
        let (mut after, mut is_valid) = (Seqno::ZERO, true);
        loop {
            let removed = self.removed.range(Seqno(after.0 + 1)..).next().copied();
            let restored = self.restored.first().map(|entry| entry.seqno);
            let next =
                (removed.into_iter().chain(restored)).fold(Seqno(self.bound.0 + 1), Seqno::min);
            let Some(list) =
                DeadList::first_after(reader, partition, after.max(Seqno(next.0 - 1)))?
            else {
                break;
            };
            list.delete(batch);
            let _ = list.for_each_live(reader, |entry| {
                if !self.removed.contains(&entry.seqno) {
                    self.push_restored(entry.seqno, &mut writer, batch);
                    let is_taken = self
                        .restored
                        .first()
                        .is_some_and(|next| next.seqno == entry.seqno);
                    is_valid &= entry.seqno <= self.bound && !is_taken;
                    writer.push(entry, batch);
                }
                GO_ON
            })?;
            self.push_restored(Seqno(list.last.0 + 1), &mut writer, batch);
            writer.finish(batch);
            after = list.last;
            if !is_valid || batch.bytes() > MAX_BATCH_BYTES {
                return Ok(false);
            }
        }
        self.push_restored(Seqno::MAX, &mut writer, batch);
        writer.finish(batch);
        Ok(true)
    }

    fn push_restored(&mut self, below: Seqno, writer: &mut SegmentWriter, batch: &mut WriteBatch) {
        let count = self.restored.partition_point(|entry| entry.seqno < below);
        self.restored[..count]
            .iter()
            .for_each(|entry| writer.push(entry, batch));
        self.restored = &self.restored[count..];
    }
}
