//! Removing the entries and rows of a dropped collection, or of an emptied partition.
//!
//! The commit that drops or empties only says so in the partition's summary, and views then leave
//! those entries out. This removes them in batches of a bounded size, before any other write. After a
//! crash or a failure, the next writer goes on with it.

use super::batch::WriteBatch;
use super::catalog::{Catalog, FedTable};
use super::commit::WriteLock;
use super::compaction::PausedCompactor;
use super::entry::StoredEntry;
use super::error::{Damage, FileError};
use super::interface::is_empty;
use super::manifest::PartitionSummary;
use super::rows::{GO_ON, RowKind, RowReader, STOP};
use super::segments::{DeadList, SegmentWriter};
use super::view::HistoryView;
use crate::change::{PartitionId, Seqno};
use crate::sync::Arc;

/// A batch has about this many times the bytes of one of the compactor's pieces.
const BATCH_PIECES: usize = 16;
/// How many blocks of retained versions one batch deletes.
const BATCH_BLOCKS: usize = 1024;

/// Finishes every removal that the summaries list. The compactor must have been paused since before
/// the summaries were marked, or not have run.
pub(super) fn finish(
    lock: &mut WriteLock<'_>,
    mut paused: PausedCompactor<'_>,
) -> Result<(), FileError> {
    lock.set_removing(true, &mut paused);
    let history = lock.history();
    let summaries =
        history.read(|reader| PartitionSummary::read_all(reader, history.partitions))?;
    let mut removing = Vec::from_iter(
        (0..)
            .zip(summaries)
            .filter(|(_, summary)| summary.is_removing()),
    );
    let mut batch = WriteBatch::default();
    for (partition, summary) in &mut removing {
        if summary.is_emptying {
            remove_versions(lock, *partition)?;
        }
        let mut after = Some(Seqno::ZERO);
        while let Some(start) = after {
            after = history.read(|reader| {
                remove_some(lock, reader, (*partition, summary), start, &mut batch)
            })?;
            if after.is_some() {
                lock.commit_batch(std::mem::take(&mut batch))?;
            }
        }
    }
    lock.commit_batch(std::mem::take(&mut batch))?;
    let catalog = delete_retired_tables(lock)?;
    for (partition, summary) in removing {
        PartitionSummary {
            is_emptying: false,
            dropping: Vec::new(),
            ..summary
        }
        .write(partition, &mut batch);
    }
    lock.commit(batch, lock.begin_rows(), Some(catalog))?;
    lock.set_removing(false, &mut paused);
    Ok(())
}

/// Removes all the retained versions of a partition. Those of a dropped collection stay.
fn remove_versions(lock: &mut WriteLock<'_>, partition: PartitionId) -> Result<(), FileError> {
    let mut start = 0;
    loop {
        let blocks = RowKind::Versions.starting_at(partition, start);
        let keys = (lock.history()).read(|reader| reader.keys(blocks, BATCH_BLOCKS))?;
        let Some(last) = keys.last() else {
            return Ok(());
        };
        start = last.number_in_partition();
        let mut batch = WriteBatch::default();
        keys.into_iter().for_each(|key| batch.delete(key));
        lock.commit_batch(batch)?;
    }
}

/// Removes from the segments above `after` until the batch is full, and returns where to go on.
fn remove_some(
    lock: &WriteLock<'_>,
    reader: RowReader<'_>,
    (partition, summary): (PartitionId, &mut PartitionSummary),
    mut after: Seqno,
    batch: &mut WriteBatch,
) -> Result<Option<Seqno>, FileError> {
    let (history, catalog) = (lock.history(), lock.history().catalog.load());
    let (view, sizes) = (HistoryView::open(history, reader)?, history.options.sizes);
    let (is_emptying, dropping) = (summary.is_emptying, summary.dropping.clone());
    let is_gone = |entry: &StoredEntry<'_>| is_emptying || dropping.contains(&entry.collection);
    let scanned = DeadList::scan(reader, partition, after, |list| {
        let mut has_gone_entries = is_emptying;
        let _ = list.for_each_live(reader, |entry| {
            if is_gone(entry) {
                has_gone_entries = true;
                summary.count(entry.op.is_tombstone(), entry.bytes.len() as u32, -1);
                let table = catalog.get(entry.collection).ok_or(Damage::Catalog)?;
                if !entry.op.is_tombstone()
                    && !table.name.is_empty()
                    && !is_rewritten(&view, &catalog, (partition, table), entry.key)
                {
                    batch.set_row(&table.name, entry.key, None);
                }
            }
            GO_ON
        })?;
        if has_gone_entries {
            let mut writer = SegmentWriter::new(partition, sizes.segment_bytes);
            writer.take_from(reader, &list, batch, |entry| !is_gone(entry))?;
            writer.finish(batch);
        }
        after = list.last;
        if batch.bytes() < BATCH_PIECES * sizes.piece_bytes {
            GO_ON
        } else {
            STOP
        }
    })?;
    summary.write(partition, batch);
    Ok(scanned.is_break().then_some(after))
}

/// Whether the update that dropped a table has also created it again, and written to `key`.
fn is_rewritten(
    view: &HistoryView,
    catalog: &Catalog,
    (partition, table): (PartitionId, &FedTable),
    key: &[u8],
) -> bool {
    catalog
        .named(&table.name)
        .any(|(id, _)| view.is_in_tail(partition, id, key))
}

/// Deletes the tables that no partition needs, and returns the catalog without their names. A table
/// stays if it has rows that the feed never recorded.
fn delete_retired_tables(lock: &WriteLock<'_>) -> Result<Arc<Catalog>, FileError> {
    let (history, before) = (lock.history(), lock.history().catalog.load_full());
    let mut catalog = Arc::clone(&before);
    for (id, table) in before.iter().filter(|(_, table)| table.is_retired) {
        let has_table = !table.name.is_empty();
        if has_table && !before.has(&table.name) {
            let delete = || match is_empty(&*history.map.snapshot()?, &table.name)? {
                true => history.map.delete_table(&table.name),
                false => Ok(()),
            };
            delete().map_err(FileError::database)?;
        }
        if table.droppers.is_empty() {
            Arc::make_mut(&mut catalog).remove(id);
        } else if has_table {
            Arc::make_mut(&mut catalog).insert(
                id,
                FedTable {
                    name: "".into(),
                    types: None,
                    ..table.clone()
                },
            );
        }
    }
    Ok(catalog)
}
