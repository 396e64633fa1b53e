//! The engine's own writes: a replica's batches, synchronous writes, collections and rollbacks.

use std::collections::BTreeMap;

use super::batch::WriteBatch;
use super::catalog::Catalog;
use super::checks::{check_edit, check_prepare, has_checks};
use super::collections::PartitionCollections;
use super::commit::{PendingRows, WriteLock};
use super::error::{Conflict, FileError};
use super::history::History;
use super::journal::PartitionSeqnos;
use super::manifest::PartitionSummary;
use super::rows::{RowKind, RowReader};
use super::{removal, repair};
use crate::change::{Change, CollectionChange, Edit, OldValue, PartitionId, Seqno};
use crate::engine_records::EngineRecords;
use crate::store_api::{BoxError, Update, Writer};
use crate::sync::Arc;

/// The write lock, as the engine holds it.
pub(super) struct EngineWriter<'a>(pub(super) WriteLock<'a>);

/// A commit that is being put together.
struct UpdateBatch<'a> {
    batch: WriteBatch,
    rows: PendingRows<'a>,
    catalog: Arc<Catalog>,
    /// The collections that each partition has dropped, and may have keys of.
    dropping: BTreeMap<PartitionId, Vec<u32>>,
}

impl<'a> UpdateBatch<'a> {
    fn new(lock: &WriteLock<'a>) -> Self {
        Self {
            batch: WriteBatch::default(),
            rows: lock.begin_rows(),
            catalog: lock.history().catalog.load_full(),
            dropping: BTreeMap::new(),
        }
    }

    fn collections<'c>(
        &'c mut self,
        lock: &WriteLock<'c>,
        partition: PartitionId,
    ) -> PartitionCollections<'c> {
        let (history, catalog, batch) = (lock.history(), &mut self.catalog, &mut self.batch);
        PartitionCollections {
            history,
            partition,
            catalog,
            batch,
        }
    }

    /// Drops go first. The outcome is the same as if they came last, but a table that is created
    /// again in this update keeps its new rows.
    fn add(
        &mut self,
        lock: &WriteLock<'_>,
        reader: Option<RowReader<'_>>,
        update: &Update<'_>,
    ) -> Result<(), BoxError> {
        let (partition, mut dropped) = (update.partition, Vec::new());
        for event in &update.collection_changes {
            if let CollectionChange::Dropped { id } = *event {
                dropped.push(id);
                if self.collections(lock, partition).drop_collection(id)? {
                    self.dropping.entry(partition).or_default().push(id);
                }
            }
        }
        for event in &update.collection_changes {
            if let CollectionChange::Created { id, name } = *event
                && !dropped.contains(&id)
            {
                self.collections(lock, partition).create(id, name)?;
            }
        }
        // The changes of a collection that the update drops are left out.
        let is_compacted =
            update.is_compacted || !(dropped.is_empty() || update.changes.is_empty());
        // The snapshot has the rows of a renamed table under its old name.
        let reader = reader.filter(|_| self.batch.renames().next().is_none());
        let collection = |change: &Change<'_>| change.metadata().collection;
        let runs = update
            .changes
            .chunk_by(|a, b| collection(a) == collection(b));
        for run in runs.filter(|run| !dropped.contains(&collection(&run[0]))) {
            let table = self
                .collections(lock, partition)
                .table_of(collection(&run[0]))?;
            for change in run {
                change.edit.check_size()?;
                match is_compacted {
                    true => self.rows.push_compacted(partition, change),
                    false => self.push_version(reader, (partition, &table), change)?,
                }
                self.set_row(&table, change);
                self.rows.cut_if_full(&mut self.batch);
            }
        }
        let (high, is_partial) = (update.high_seqno, !update.consistent);
        self.rows.push_seqnos(
            partition,
            PartitionSeqnos {
                high,
                is_partial,
                purged: Seqno::ZERO,
            },
            is_compacted,
        );
        self.set_engine_records(update);
        Ok(self.check_rows(lock.history(), update)?)
    }

    /// Refuses what the host's own writes could not have made. A prepare is checked too, since nothing
    /// could refuse it once it had to commit. The catalog must have the update's collections.
    fn check_rows(&self, history: &History, update: &Update<'_>) -> Result<(), Conflict> {
        if !has_checks(history) {
            return Ok(());
        }
        let check = |change: &Change<'_>| {
            check_edit(history, &self.catalog, update.partition, &change.edit)
        };
        update.changes.iter().try_for_each(&check)?;
        (update.records.iter())
            .filter_map(|(number, record)| EngineRecords::prepare_in(*number, record.as_ref()?))
            .try_for_each(|prepare| check(&prepare.entry().change))
    }

    /// Records a change that follows the partition's last. `reader` is there if it has the old value.
    fn push_version(
        &mut self,
        reader: Option<RowReader<'_>>,
        (partition, table): (PartitionId, &str),
        change: &Change<'_>,
    ) -> Result<(), FileError> {
        let stored;
        let old_value = match (reader, self.batch.row(table, change.key())) {
            (None, _) => OldValue::Unknown,
            (_, Some(written)) => written.map_or(OldValue::Absent, OldValue::Value),
            (Some(reader), None) => {
                stored = reader.get_in(table, change.key(), <[u8]>::to_vec)?;
                stored.as_deref().map_or(OldValue::Absent, OldValue::Value)
            }
        };
        self.rows.push(partition, change, old_value);
        Ok(())
    }

    fn set_row(&mut self, table: &str, change: &Change<'_>) {
        self.batch
            .set_row(table, change.key(), change.edit.row_value());
    }

    fn set_engine_records(&mut self, update: &Update<'_>) {
        for (number, record) in &update.records {
            let key = RowKind::EngineRecord.at(update.partition, *number);
            match record {
                Some(record) => self.batch.put(key, record.clone()),
                None => self.batch.delete(key),
            }
        }
    }

    fn commit(self, lock: &mut WriteLock<'_>) -> Result<(), FileError> {
        lock.commit(self.batch, self.rows, Some(self.catalog))
    }
}

impl Writer for EngineWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        let (history, lock) = (self.0.history(), &mut self.0);
        lock.ensure_ready()?;
        let is_drop =
            |event: &CollectionChange<'_>| matches!(event, CollectionChange::Dropped { .. });
        let has_drops = updates
            .iter()
            .flat_map(|update| &update.collection_changes)
            .any(is_drop);
        // A drop removes entries from the segments, so the journal must have none of them.
        let paused = has_drops.then(|| lock.flush_and_pause()).transpose()?;
        let mut pending = UpdateBatch::new(lock);
        let snapshot = pending
            .rows
            .keeps_old_values()
            .then(|| history.map.snapshot())
            .transpose()?;
        for update in updates {
            pending.add(lock, snapshot.as_deref().map(RowReader), update)?;
        }
        drop(snapshot);
        pending.batch.sort_rows();
        let dropping = std::mem::take(&mut pending.dropping);
        let is_removing = !dropping.is_empty();
        for (partition, dropping) in dropping {
            let summary = history.read(|reader| PartitionSummary::read(reader, partition))?;
            PartitionSummary {
                dropping,
                ..summary
            }
            .write(partition, &mut pending.batch);
        }
        pending.commit(lock)?;
        lock.committer
            .syncs
            .next_round(updates.iter().map(|update| update.partition));
        if let Some(paused) = paused.filter(|_| is_removing) {
            removal::finish(lock, paused)?;
        }
        lock.help_compactor();
        Ok(())
    }

    /// The segments have only each key's newest version, so the one point to go back to is the start.
    fn rewind(&mut self, partition: PartitionId, _bound: Seqno) -> Result<(), BoxError> {
        let lock = &mut self.0;
        lock.ensure_ready()?;
        let (paused, history) = (lock.flush_and_pause()?, lock.history());
        let mut pending = UpdateBatch::new(lock);
        pending.collections(lock, partition).clear();
        let records = history.read(|reader| {
            reader.keys(RowKind::EngineRecord.starting_at(partition, 0), usize::MAX)
        })?;
        records
            .into_iter()
            .for_each(|key| pending.batch.delete(key));
        let mut summary = PartitionSummary {
            is_emptying: true,
            ..PartitionSummary::default()
        };
        let context = &lock.committer.compactor.context;
        context.change_manifest(&mut pending.batch, |manifest| {
            summary.first_run = manifest.next_run
        });
        summary.write(partition, &mut pending.batch);
        pending.commit(lock)?;
        Ok(removal::finish(lock, paused)?)
    }

    fn check_prepare(
        &mut self,
        partition: PartitionId,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        if !has_checks(self.0.history()) {
            return Ok(());
        }
        self.0.ensure_ready()?;
        check_prepare(self.0.history(), partition, edits)
    }

    fn can_repair(&self) -> bool {
        true
    }

    fn repair(&mut self, keys: &[(u32, Vec<u8>)], update: &Update<'_>) -> Result<bool, BoxError> {
        let lock = &mut self.0;
        lock.ensure_ready()?;
        let (_paused, history) = (lock.flush_and_pause()?, lock.history());
        let mut pending = UpdateBatch::new(lock);
        let mut tables = Vec::new();
        for change in &update.changes {
            change.edit.check_size()?;
            tables.push(
                pending
                    .collections(lock, update.partition)
                    .table_of(change.metadata().collection)?,
            );
        }
        pending.check_rows(history, update)?;
        if !history
            .read(|reader| repair::add_to_batch(lock, reader, (keys, update), &mut pending.batch))?
        {
            return Ok(false);
        }
        tables
            .iter()
            .zip(&update.changes)
            .for_each(|(table, change)| pending.set_row(table, change));
        pending.set_engine_records(update);
        pending.commit(lock)?;
        Ok(true)
    }
}

impl WriteLock<'_> {
    /// Recovers from an earlier failure, and finishes any removal that it cut short.
    #[inline]
    pub(super) fn ensure_ready(&mut self) -> Result<(), FileError> {
        self.reload_if_needed()?;
        if self.is_removing() {
            let paused = self.committer.compactor.pause();
            removal::finish(self, paused)?;
        }
        Ok(())
    }
}
