//! Writing the versions that a flush retains, and deleting them once retention has passed.
//!
//! ```text
//! retained flush: end_row:var whole_below:var bytes:var unix_ms:var (partition:var after:var last:var)*
//! ```
//!
//! Each flush that has versions writes that row before its blocks, so no crash leaves a block that
//! nothing lists. Versions are deleted a flush at a time, oldest first. Those that a named subscriber has
//! yet to acknowledge stay, until more than the engine's limit are past retention.

use std::ops::Range;

use super::output::{JobContext, end_step};
use crate::change::{PartitionId, Seqno};
use crate::encoding::{Fields, put_varint};
use crate::partition::Partition;
use crate::stores::map::batch::WriteBatch;
use crate::stores::map::error::FileError;
use crate::stores::map::journal::{self, JournalItem, JournalRow};
use crate::stores::map::manifest::{MAX_COUNT, PartitionSummary};
use crate::stores::map::options::Retention;
use crate::stores::map::rows::{GO_ON, RowKey, RowKind, RowReader, STOP};
use crate::stores::map::versions::{self, BLOCK_HEADER_BYTES, BlockWriter};

/// A job deletes the versions of at most this many flushes, since no flush runs meanwhile. It is more
/// than one, so that deletion keeps up even if a flush is always due.
const FLUSHES_PER_TRIM: usize = 2;

#[derive(Default)]
struct RetainedFlush {
    end_row: u64,
    /// Every transaction that starts below this row has ended, in this flush or an earlier one.
    whole_below: u64,
    bytes: u64,
    /// When its newest row was begun.
    unix_ms: u64,
    /// In each partition, its blocks are above the first seqno and at or below the second.
    partitions: Vec<(PartitionId, Seqno, Seqno)>,
}

impl RetainedFlush {
    /// Whether `retention` keeps it, when the later flushes have `later_bytes`.
    fn is_within(&self, retention: Option<Retention>, later_bytes: u64) -> bool {
        match retention {
            None => false,
            Some(Retention::Bytes(bytes)) => later_bytes < bytes,
            Some(Retention::Time(time)) => {
                u128::from(journal::unix_ms().saturating_sub(self.unix_ms)) < time.as_millis()
            }
        }
    }

    /// Whether a named subscriber has yet to acknowledge some of it. Until the engine is open, one may.
    fn is_awaited(&self, handles: &[Partition]) -> bool {
        let mut partitions = self.partitions.iter();
        handles.first().is_none_or(|handle| {
            partitions.any(|&(partition, _, last)| handle.subscribers().awaits(partition, last))
        })
    }

    fn encode(&self) -> Vec<u8> {
        let mut row = Vec::new();
        let ranges =
            (self.partitions.iter()).map(|&(id, after, last)| [id.into(), after.0, last.0]);
        [self.end_row, self.whole_below, self.bytes, self.unix_ms]
            .into_iter()
            .chain(ranges.flatten())
            .for_each(|number| put_varint(&mut row, number));
        row
    }

    fn decode(row: &[u8], partitions: u16) -> Option<Self> {
        let mut fields = Fields::new(row);
        let mut flush = Self {
            end_row: fields.varint().filter(|&row| row < MAX_COUNT)?,
            whole_below: fields.varint()?,
            bytes: fields.varint()?,
            unix_ms: fields.varint()?,
            partitions: Vec::new(),
        };
        while !fields.is_empty() {
            let partition = fields.varint().filter(|&id| id < partitions)?;
            let (after, last) = (Seqno(fields.varint()?), Seqno(fields.varint()?));
            flush.partitions.push((partition, after, last));
        }
        Some(flush)
    }
}

/// The versions in the rows that a flush has read.
#[derive(Default)]
pub(super) struct FlushedVersions {
    flush: RetainedFlush,
    partitions: Vec<BlockWriter>,
    block_bytes: usize,
    /// The transaction of the row that is being read.
    transaction: u64,
}

impl FlushedVersions {
    pub(super) fn new(context: &JobContext) -> Self {
        let history = &context.history;
        Self {
            partitions: Vec::from_iter((0..history.partitions).map(|_| BlockWriter::default())),
            block_bytes: history.options.sizes.segment_bytes,
            ..Self::default()
        }
    }

    pub(super) fn begin_row(&mut self, number: u64, row: &JournalRow<'_>) {
        (self.transaction, self.flush.end_row) = (row.transaction, number + 1);
        self.flush.unix_ms = self.flush.unix_ms.max(row.unix_ms);
        self.flush.whole_below = match row.ends_transaction {
            true => number + 1,
            false => row.transaction,
        };
    }

    #[inline]
    pub(super) fn push(&mut self, partition: PartitionId, item: &JournalItem<'_>) {
        self.partitions[usize::from(partition)].push(item, self.transaction, self.block_bytes);
    }

    /// Writes the blocks, and returns their bytes. The flush must not have taken effect yet.
    pub(super) async fn write(
        mut self,
        context: &JobContext,
        batch: &mut WriteBatch,
    ) -> Result<u64, FileError> {
        let (first_row, mut blocks) = (context.manifest.lock().first_unflushed, Vec::new());
        context.history.read(|reader| {
            for (partition, writer) in (0..).zip(self.partitions) {
                let mut own = writer.finish();
                if own.is_empty() {
                    continue;
                }
                let high = PartitionSummary::read(reader, partition)?.seqnos.high;
                own.retain(|block| block.last > high);
                for block in &mut own {
                    (block.flush, block.after) = (first_row, block.after.max(high));
                    self.flush.bytes += (BLOCK_HEADER_BYTES + block.versions.len()) as u64;
                }
                let range = own.last().map(|block| (partition, high, block.last));
                self.flush.partitions.extend(range);
                blocks.extend(own.into_iter().map(|block| (partition, block)));
            }
            Ok::<_, FileError>(())
        })?;
        if !blocks.is_empty() {
            batch.put(RowKind::Retained.numbered(first_row), self.flush.encode());
        }
        for (partition, block) in blocks {
            block.write(partition, batch);
            context.send_if_full(batch).await;
        }
        Ok(self.flush.bytes)
    }
}

/// Deletes some of the versions that are no longer to be retained. If it may have left others, it has
/// moved the manifest's `first_retained`.
pub(super) async fn trim(context: &JobContext) -> Result<(), FileError> {
    let (history, mut batch) = (&context.history, WriteBatch::default());
    for _ in 0..FLUSHES_PER_TRIM {
        if context.manifest.lock().retained_bytes == 0 {
            break;
        }
        context.send_and_drain(&mut batch).await;
        let Some((first_row, flush)) = history.read(|reader| oldest_expired(context, reader))?
        else {
            break;
        };
        context.change_manifest(&mut batch, |manifest| {
            manifest.first_retained = manifest.first_retained.max(flush.end_row);
        });
        for (partition, after, last) in flush.partitions {
            let _ = history.read(|reader| {
                versions::scan_blocks(reader, partition, after, |block| {
                    // After a rollback, a later flush may have blocks in the same range.
                    if block.flush == first_row {
                        batch.delete(block.key(partition));
                    }
                    if block.last < last { GO_ON } else { STOP }
                })
            })?;
            context.send_if_full(&mut batch).await;
            end_step().await;
        }
        batch.delete(RowKind::Retained.numbered(first_row));
        context.change_manifest(&mut batch, |manifest| {
            manifest.retained_bytes = manifest.retained_bytes.saturating_sub(flush.bytes);
        });
        context.send(&mut batch).await;
    }
    Ok(())
}

/// Returns the oldest flush and its first row, if retention has passed all its transactions. The last
/// of those may go on in later flushes.
fn oldest_expired(
    context: &JobContext,
    reader: RowReader<'_>,
) -> Result<Option<(u64, RetainedFlush)>, FileError> {
    let (history, manifest) = (&context.history, context.manifest.lock().clone());
    let (mut oldest, mut later_bytes) = (None, manifest.retained_bytes);
    let keys = RowKind::Retained.numbered(0)..RowKind::Retained.numbered(manifest.first_unflushed);
    let may_hold = may_hold(context, reader, keys.clone(), later_bytes)?;
    let _ = reader.scan(keys, |key, row| {
        let flush = RetainedFlush::decode(row, history.partitions).ok_or_else(|| key.damaged())?;
        later_bytes = later_bytes.saturating_sub(flush.bytes);
        let is_retained = flush.is_within(history.options.retention, later_bytes)
            || (may_hold && flush.is_awaited(history.handles()));
        let whole_below = flush.whole_below;
        let end_row = oldest.get_or_insert((key.number(), flush)).1.end_row;
        // A crash may have cut its deletion short.
        let is_begun = end_row <= manifest.first_retained;
        if is_retained && !is_begun {
            oldest = None;
        }
        match is_retained || is_begun || whole_below >= end_row {
            true => STOP,
            false => GO_ON,
        }
    })?;
    Ok(oldest)
}

/// Whether there are named subscribers, and they may still hold the flushes at `keys`, which have
/// `retained_bytes` in all.
fn may_hold(
    context: &JobContext,
    reader: RowReader<'_>,
    keys: Range<RowKey>,
    retained_bytes: u64,
) -> Result<bool, FileError> {
    let (history, retention) = (&context.history, context.history.options.retention);
    let find_subscriber = || reader.scan(RowKind::Subscriber.all(), |_, _| STOP);
    if retention.is_none() || find_subscriber()?.is_continue() {
        return Ok(false);
    }
    let handle = history.handles().first();
    let limit_bytes = handle.map_or(u64::MAX, |handle| handle.subscribers().max_held_bytes);
    let mut held_bytes = 0_u64;
    if retained_bytes > limit_bytes {
        let _ = reader.scan(keys, |key, row| {
            let flush = RetainedFlush::decode(row, history.partitions);
            let flush = flush.ok_or_else(|| key.damaged())?;
            let with_it = held_bytes.saturating_add(flush.bytes);
            if flush.is_within(retention, retained_bytes.saturating_sub(with_it)) {
                return STOP;
            }
            held_bytes = with_it;
            GO_ON
        })?;
    }
    Ok(held_bytes <= limit_bytes)
}
