//! Freeing space: deleting flushed journal rows, purging tombstones, and rewriting segments.

use std::collections::BTreeSet;

use super::output::{JobContext, end_step};
use super::retention;
use crate::change::{PartitionId, Seqno};
use crate::stores::map::batch::WriteBatch;
use crate::stores::map::error::FileError;
use crate::stores::map::journal;
use crate::stores::map::manifest::PartitionSummary;
use crate::stores::map::rows::{GO_ON, RowReader, STOP};
use crate::stores::map::segments::{DeadList, SegmentWriter};
use crate::sync::Arc;

/// How many dead lists one step of a search reads.
const STEP_LISTS: usize = 1024;

/// Some segments, each as its partition and the seqno in its key.
pub(super) type Segments = BTreeSet<(PartitionId, Seqno)>;

/// Writes a dead list that has grown, and notes its segment if that is now worth rewriting.
pub(super) fn write_list(list: &DeadList, batch: &mut WriteBatch, to_rewrite: &mut Segments) {
    list.write(batch);
    to_rewrite.extend(list.needs_rewrite().then_some((list.partition, list.last)));
}

/// Does the trimming and the rewriting that an earlier flush may have left undone.
pub(super) async fn reclaim_all(context: Arc<JobContext>) -> Result<(), FileError> {
    context.send_and_drain(&mut WriteBatch::default()).await;
    trim_journal(&context).await?;
    retention::trim(&context).await?;
    let (mut to_rewrite, mut next) = (Segments::new(), (0, Seqno::ZERO));
    while next.0 < context.history.partitions {
        let mut lists = 0;
        let search = |reader: RowReader<'_>| {
            DeadList::scan(reader, next.0, next.1, |list| {
                to_rewrite.extend(list.needs_rewrite().then_some((list.partition, list.last)));
                (next.1, lists) = (list.last, lists + 1);
                if lists < STEP_LISTS { GO_ON } else { STOP }
            })
        };
        if context.history.read(search)?.is_continue() {
            next = (next.0 + 1, Seqno::ZERO);
        }
        end_step().await;
    }
    rewrite(&context, to_rewrite).await
}

/// Deletes the journal rows that have been flushed.
pub(super) async fn trim_journal(context: &JobContext) -> Result<(), FileError> {
    let history = &context.history;
    loop {
        let (mut batch, manifest) = (WriteBatch::default(), context.manifest.lock().clone());
        let (mut rows, mut row_bytes) = (manifest.first_undeleted..manifest.first_unflushed, 0);
        if rows.is_empty() {
            return Ok(());
        }
        history.read(|reader| {
            journal::scan(reader, rows.clone(), |key, row| {
                batch.delete(key);
                (rows.start, row_bytes) = (rows.start + 1, row_bytes + row.bytes);
                // Deleting a large row takes a map longer too.
                match batch.bytes() + row_bytes / 8 < history.options.sizes.piece_bytes {
                    true => GO_ON,
                    false => STOP,
                }
            })
        })?;
        context.change_manifest(&mut batch, |manifest| manifest.first_undeleted = rows.start);
        context.send(&mut batch).await;
    }
}

/// Purges a partition's oldest durable tombstones while they outnumber both its live keys and its
/// share of those that the feed keeps. It keeps those that a named subscriber still needs, unless
/// they are over the engine's limit.
pub(super) async fn purge_excess(
    context: &JobContext,
    partition: PartitionId,
    mut summary: PartitionSummary,
    to_rewrite: &mut Segments,
) -> Result<(), FileError> {
    let history = &context.history;
    let kept = (history
        .options
        .keep_tombstones
        .div_ceil(history.partitions.into()))
    .max(summary.live_keys);
    let Some(handle) = history.handles().get(usize::from(partition)) else {
        return Ok(());
    };
    let (subscribers, durable) = (handle.subscribers(), handle.durable_seqno());
    while summary.tombstones > kept {
        let hold = subscribers.oldest_hold(partition, summary.seqnos.purged);
        let hold = hold.filter(|&hold| hold < durable);
        let limits = (hold.unwrap_or(durable), kept);
        purge(context, (partition, &mut summary), limits, to_rewrite).await?;
        // The index has each tombstone's key once more.
        let mean_bytes = summary.tombstone_bytes.saturating_mul(2) / summary.tombstones.max(1);
        let held_bytes = (summary.tombstones.saturating_sub(kept)).saturating_mul(mean_bytes);
        if hold.is_none_or(|hold| subscribers.charge(partition, hold, held_bytes)) {
            break;
        }
        // The next purge must read what this one has written.
        context.send_and_drain(&mut WriteBatch::default()).await;
    }
    Ok(())
}

/// Purges tombstones at or below `through`, oldest first, until only `kept` are left.
pub(super) async fn purge(
    context: &JobContext,
    (partition, summary): (PartitionId, &mut PartitionSummary),
    (through, kept): (Seqno, u64),
    to_rewrite: &mut Segments,
) -> Result<(), FileError> {
    let mut after = summary.seqnos.purged;
    while after < through && summary.tombstones > kept {
        let mut batch = WriteBatch::default();
        let purge_one_segment = |reader: RowReader<'_>| {
            DeadList::scan(reader, partition, after, |mut list| {
                after = list.last;
                if !list.has_tombstones {
                    return if after < through { GO_ON } else { STOP };
                }
                let mut purged = Vec::new();
                let _ = list.for_each_live(reader, |entry| {
                    if entry.op.is_tombstone()
                        && entry.seqno <= through
                        && summary.tombstones > kept
                    {
                        summary.count(true, entry.bytes.len() as u32, -1);
                        summary.seqnos.purged = summary.seqnos.purged.max(entry.seqno);
                        purged.push((entry.seqno, entry.bytes.len() as u32));
                    }
                    GO_ON
                })?;
                if !purged.is_empty() {
                    list.add(purged);
                    write_list(&list, &mut batch, to_rewrite);
                    summary.write(partition, &mut batch);
                }
                STOP
            })
        };
        if context.history.read(purge_one_segment)?.is_continue() {
            break;
        }
        context.send(&mut batch).await;
    }
    Ok(())
}

/// Rewrites `segments` without their dead entries, and joins each with the neighbours that then fit.
pub(super) async fn rewrite(context: &JobContext, mut segments: Segments) -> Result<(), FileError> {
    let (mut batch, full_bytes) = (
        WriteBatch::default(),
        context.history.options.sizes.segment_bytes,
    );
    // A snapshot may still show the segments up to here as they were.
    let mut done = (0, Seqno::ZERO);
    context.send_and_drain(&mut batch).await;
    while let Some((partition, last)) = segments.pop_first() {
        context.history.read(|reader| {
            let (mut writer, mut is_first) = (SegmentWriter::new(partition, full_bytes), true);
            let previous = DeadList::last_before(reader, partition, last)?;
            let mut previous = previous.filter(|list| (partition, list.last) > done);
            let _ = DeadList::scan(reader, partition, Seqno(last.0 - 1), |list| {
                let fits =
                    |previous: &DeadList| previous.live_bytes() + list.live_bytes() <= full_bytes;
                if let Some(previous) = previous.take().filter(fits) {
                    writer.take_from(reader, &previous, &mut batch, |_| true)?;
                }
                // Segments that are due are packed together, even if that splits one of them.
                let is_wanted = segments.contains(&(partition, list.last))
                    || list.live_bytes() <= writer.room_bytes();
                if !std::mem::take(&mut is_first) && (!is_wanted || context.is_full(&batch)) {
                    return STOP;
                }
                done = (partition, list.last);
                segments.remove(&done);
                writer.take_from(reader, &list, &mut batch, |_| true)?;
                GO_ON
            })?;
            writer.finish(&mut batch);
            Ok::<_, FileError>(())
        })?;
        context.send_if_full(&mut batch).await;
    }
    context.send(&mut batch).await;
    Ok(())
}
