//! The database, as the engine sees it.

use std::time::Duration;

use super::batch::Batch;
use super::draft::Draft;
use super::error::{Damage, FileError};
use super::files::Files;
use super::group::InLine;
use super::layout::{Kind, STEP_ROWS};
use super::tidy::tidy;
use super::view::PartitionView;
use crate::change::{Change, PartitionId, Seqno};
use crate::store_api::{BoxError, Store, Update, View, Writer};
use crate::stores::adapter::catalog::Catalog;
use crate::stores::adapter::codec::{sealed, unseal};
use crate::stores::adapter::collections::Collections;
use crate::sync::{Arc, Mutex, MutexGuard};

pub(super) fn load_states(
    records: &fjall::Keyspace,
) -> Result<Vec<(PartitionId, Vec<u8>)>, FileError> {
    let prefix = Kind::State.prefix();
    let decode = |row: fjall::Guard| {
        let (key, row) = row.into_inner()?;
        let partition = PartitionId::from_be_bytes(prefix.last_field(&key).ok_or(Damage::Catalog)?);
        let state = unseal(&row).ok_or(Damage::State(partition))?;
        Ok((partition, state.to_vec()))
    };
    records.prefix(&prefix).map(decode).collect()
}

pub(super) struct FjallStore {
    pub(super) files: Files,
    pub(super) group_window: Duration,
    /// Orders the writers, from begin to publish. No commit waits for its sync while it holds this.
    ordering: Mutex<()>,
}

impl FjallStore {
    pub(super) fn new(files: Files, group_window: Duration) -> Self {
        Self {
            files,
            group_window,
            ordering: Mutex::default(),
        }
    }

    /// Blocks while anyone else is writing.
    pub(super) fn lock(&self) -> FjallWriter<'_> {
        FjallWriter {
            store: self,
            _ordering: self.ordering.lock(),
            _in_line: None,
        }
    }

    /// As [`Self::lock`], for a writer that may want to share the next sync.
    pub(super) fn lock_in_line(&self) -> FjallWriter<'_> {
        let _in_line = Some(self.files.group.get_in_line());
        FjallWriter {
            _in_line,
            ..self.lock()
        }
    }
}

impl Store for FjallStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        Ok(load_states(&self.files.records)?)
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.files.roster.state_saves.add(1);
        let mut draft = Draft::new(&self.files);
        for (partition, state) in states {
            draft.set_record(Kind::State.of(*partition), &sealed(state));
        }
        (self.files.commit(draft.into_batch(), None)).map_err(FileError::from)?;
        self.sync()
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(self.files.sync().map_err(FileError::from)?)
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(PartitionView::open(&self.files, partition)?))
    }

    /// Other writers get a turn after each step.
    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        loop {
            let (count, purged) = self.lock().write(|batch, _| {
                let count = batch.purge(partition, through, STEP_ROWS)?;
                Ok::<_, FileError>((count, batch.head(partition)?.purged))
            })?;
            if count < STEP_ROWS {
                return Ok(purged);
            }
        }
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.lock().rewind(partition, Seqno::ZERO)?;
        self.sync()
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(self.lock()))
    }
}

/// The right to write.
pub(super) struct FjallWriter<'a> {
    pub(super) store: &'a FjallStore,
    _ordering: MutexGuard<'a, ()>,
    _in_line: Option<InLine<'a>>,
}

impl<'a> FjallWriter<'a> {
    pub(super) fn batch(&self) -> Result<Batch<'a>, FileError> {
        // There is work only after a failure.
        tidy(&self.store.files)?;
        Ok(Batch::new(&self.store.files))
    }

    /// Commits `work` without a sync, together with what it makes of the catalog.
    pub(super) fn write<T, E: From<FileError>>(
        &mut self,
        work: impl FnOnce(&mut Batch<'a>, &mut Arc<Catalog>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut batch = self.batch()?;
        let mut catalog = Arc::clone(&batch.listed.catalog);
        let outcome = work(&mut batch, &mut catalog)?;
        let committed = batch.prepare(catalog).and_then(|batch| batch.commit());
        committed.map_err(FileError::from)?;
        tidy(&self.store.files)?;
        Ok(outcome)
    }
}

impl Writer for FjallWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        self.write(|batch, catalog| {
            (updates.iter()).try_for_each(|update| apply(batch, catalog, update))?;
            batch.purge_excess().map_err(BoxError::from)
        })?;
        let written = updates.iter().map(|update| update.partition);
        self.store.files.group.next_round(written);
        Ok(())
    }

    /// Only each key's newest version is kept, so the one point to go back to is the start.
    fn rewind(&mut self, partition: PartitionId, _bound: Seqno) -> Result<(), BoxError> {
        let files = &self.store.files;
        self.write(|batch, catalog| {
            Collections::of(partition, &mut *batch, catalog, &files.roster).clear()?;
            batch.draft.remove_record(Kind::Partial.of(partition));
            for row in files.records.prefix(Kind::Ledger.of(partition)) {
                batch.draft.remove_record(row.key()?);
            }
            Ok(())
        })
    }
}

fn apply(
    batch: &mut Batch<'_>,
    catalog: &mut Arc<Catalog>,
    update: &Update<'_>,
) -> Result<(), BoxError> {
    let (partition, roster) = (update.partition, &batch.draft.files.roster);
    let mut collections = Collections::of(partition, batch, catalog, roster);
    let dropped = collections.apply(&update.collection_changes)?;

    let collection = |change: &Change<'_>| change.metadata().collection;
    for run in (update.changes).chunk_by(|a, b| collection(a) == collection(b)) {
        if dropped.contains(&collection(&run[0])) {
            continue;
        }
        let table = collections.table_of(collection(&run[0]))?;
        let rows = collections.storage.rows(&table)?;
        for change in run {
            change.edit.check_size()?;
            collections.storage.write(&rows, partition, change)?;
        }
    }

    let batch = collections.storage;
    batch.head(partition)?.high = update.high_seqno;
    for (number, record) in &update.records {
        let key = Kind::Ledger.of(partition).and(number.to_be_bytes());
        match record {
            Some(record) => batch.draft.set_record(key, &sealed(record)),
            None => batch.draft.remove_record(key),
        }
    }
    let partial = Kind::Partial.of(partition);
    match (update.consistent, batch.draft.record(&partial)?) {
        (false, None) => batch.draft.set_record(partial, &[]),
        (true, Some(_)) => batch.draft.remove_record(partial),
        _ => {}
    }
    Ok(())
}
