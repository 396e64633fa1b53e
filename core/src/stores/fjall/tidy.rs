//! What a drop or a rewind leaves to be done, in batches of a bounded size.
//!
//! Views leave out what awaits a sweep, so to them the drop was atomic. No other write comes
//! before the sweep's end, and after a crash the next attach goes on with it.

use std::ops::Bound::Excluded;

use fjall::Slice;
use fjall::util::prefix_to_range;

use super::batch::{Batch, decode_slot};
use super::draft::Draft;
use super::error::{Damage, FileError};
use super::files::{Files, existing};
use super::layout::{Kind, STEP_ROWS};
use crate::change::PartitionId;
use crate::stores::adapter::codec::unseal;
use crate::sync::Relaxed;

/// The caller holds the writers' lock.
pub(super) fn tidy(files: &Files) -> Result<(), FileError> {
    if !files.is_untidy.load(Relaxed) {
        return Ok(());
    }
    let prefix = Kind::Sweep.prefix();
    for row in files.records.prefix(&prefix) {
        let (key, row) = row.into_inner()?;
        let [p0, p1, collection @ ..] =
            (prefix.last_field::<6>(&key)).ok_or(Damage::Collections)?;
        let table = unseal(&row).and_then(|name| str::from_utf8(name).ok());
        let sweep = Sweep {
            partition: PartitionId::from_be_bytes([p0, p1]),
            collection: u32::from_be_bytes(collection),
            table: table.ok_or(Damage::Collections)?,
        };
        let mut last = sweep.step(files, None)?;
        while last.is_some() {
            last = sweep.step(files, last)?;
        }
    }
    let prefix = Kind::Orphan.prefix();
    for row in files.records.prefix(&prefix) {
        let key = row.key()?;
        let table = str::from_utf8(prefix.rest(&key)).map_err(|_| Damage::Collections)?;
        delete_if_unwanted(files, table)?;
        let mut draft = Draft::new(files);
        draft.remove_record(&key);
        files.commit(draft.into_batch(), None)?;
    }
    files.is_untidy.store(false, Relaxed);
    Ok(())
}

/// The removal of one collection's keys from one partition.
struct Sweep<'a> {
    partition: PartitionId,
    collection: u32,
    table: &'a str,
}

impl Sweep<'_> {
    /// Removes some keys after the index row `last`, and returns the last of theirs. With none
    /// left, it ends the sweep.
    fn step(&self, files: &Files, last: Option<Slice>) -> Result<Option<Slice>, FileError> {
        let Self {
            partition,
            collection,
            table,
        } = *self;
        let mut batch = Batch::new(files);
        let rows = existing(&files.db, table)?.map(|keyspace| files.rows(keyspace));
        // The update that dropped the table may have created it again, and written to it.
        let heirs = (batch.listed.catalog.named(table)).filter_map(|fed| fed.collection);
        let heirs = Vec::from_iter(heirs.filter(|&id| id != collection));

        let prefix = Kind::Index.within(partition, collection);
        let (start, end) = prefix_to_range(prefix.as_ref());
        let indexed = files.records.range((last.map_or(start, Excluded), end));
        let mut reached = None;
        for row in indexed.take(STEP_ROWS) {
            let (index_key, slot) = row.into_inner()?;
            batch.forget(partition, decode_slot(&slot, partition)?)?;
            batch.draft.remove_record(&index_key);
            let (key, mut is_inherited) = (prefix.rest(&index_key), false);
            for &heir in &heirs {
                let inherited = Kind::Index.within(partition, heir).and(key);
                is_inherited |= files.records.contains_key(inherited)?;
            }
            if let Some(rows) = rows.as_ref().filter(|_| !is_inherited) {
                batch.draft.set_row(rows, key, None);
            }
            reached = Some(index_key);
        }
        if reached.is_none() {
            (batch.draft).remove_record(Kind::Sweep.within(partition, collection));
        }
        batch.commit()?;
        Ok(reached)
    }
}

/// A table that no catalog lists goes, unless it has rows that the feed never recorded.
fn delete_if_unwanted(files: &Files, table: &str) -> fjall::Result<()> {
    if !files.roster.catalog.load().has(table)
        && let Some(keyspace) = existing(&files.db, table)?
        && keyspace.is_empty()?
    {
        // The deletion is durable at once, so the drop must be so already.
        files.sync()?;
        files.db.delete_keyspace(keyspace)?;
    }
    Ok(())
}
