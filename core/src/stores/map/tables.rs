//! Adding a table to a running feed, adopting its rows, and dropping it.
//!
//! Each step is skipped if it is done, so a second call finishes what a crash has cut short.

use std::ops::ControlFlow;

use super::batch::WriteBatch;
use super::catalog::{DEFAULT_COLLECTION, FedTable, MAX_TABLES, RESERVED_PREFIX};
use super::commit::WriteLock;
use super::compare::{TableComparison, check_row};
use super::error::{TableError, WriteError};
use super::history::History;
use super::store::MapStore;
use crate::change::Edit;
use crate::engine::Engine;
use crate::engine_records::MAX_COLLECTION_NAME_BYTES;
use crate::partition::{CollectionError, Partition, StageError, Unavailable};
use crate::sync::{Arc, MutexGuard};

/// Fails if `name` cannot be fed, or has a row that is too large. Shows `visit` each key.
pub(super) fn check_rows(
    history: &History,
    name: &str,
    mut visit: impl FnMut(&[u8]) -> Result<(), TableError>,
) -> Result<(), TableError> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(TableError::ReservedName(name.to_owned()));
    }
    if name.is_empty() {
        return Err(TableError::NameLength(0));
    }
    history.check_table(name)?;
    let scanned = history.read(|reader| {
        reader.scan_in(name, (&[], None), |key, value| {
            check_row(history, name, Edit::put(key, value))?;
            visit(key).map(ControlFlow::Continue)
        })
    });
    scanned.map(drop)
}

fn not_active(table: &str, cause: Unavailable) -> TableError {
    let table = table.to_owned();
    TableError::NotActive { table, cause }
}

/// Fails unless the partition takes writes. The caller holds the write lock, so no other writer can
/// make it busy.
fn check_active(partition: &Partition) -> Result<(), Unavailable> {
    partition.begin().map(|lease| lease.abort())
}

/// Whether the same call could succeed once more partitions are active, or a synchronous write is over.
fn is_premature(error: &TableError) -> bool {
    matches!(
        error,
        TableError::NotActive { .. }
            | TableError::Write(
                WriteError::Unannounced(_) | WriteError::Stage(StageError::UnknownCollection(_))
            )
    ) || is_key_locked(error)
}

fn is_key_locked(error: &TableError) -> bool {
    matches!(
        error,
        TableError::Write(WriteError::Stage(StageError::SyncWriteInProgress))
    )
}

/// When the unfinished adoptions were last tried.
#[derive(Default)]
pub(super) struct AdoptionAttempt {
    state_saves: u64,
    /// Whether one met a synchronous write, whose end saves no state.
    was_key_locked: bool,
}

/// The right to change which tables are fed. It is taken before any other lock.
pub(super) struct TableChanges<'a> {
    pub(super) engine: &'a Engine,
    pub(super) store: &'a MapStore,
    pub(super) last_attempt: MutexGuard<'a, AdoptionAttempt>,
}

impl TableChanges<'_> {
    fn history(&self) -> &History {
        &self.store.committer.history
    }

    /// Adds the tables of an attach. An adoption that cannot be finished yet is left for later.
    pub(super) fn add_at_attach(&mut self, names: &[String]) -> Result<(), TableError> {
        self.add_to_catalog(&mut self.store.committer.lock(None), names)?;
        self.engine.announce_collections()?;
        self.adopt_all(|error| {
            if is_premature(&error) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    /// As [`create`](Self::create), for a table of these `types`. `declare` tells the map of them,
    /// and returns what undoes that. If the table is fed already, it must have those types.
    #[cfg(feature = "redb")]
    pub(super) fn create_typed<U: FnOnce()>(
        &mut self,
        name: &str,
        types: Option<&str>,
        declare: impl FnOnce() -> U,
    ) -> Result<u32, TableError> {
        self.check_any_active(name)?;
        let (catalog, mut lock) = (&self.history().catalog, self.store.committer.lock(None));
        // This finishes any removal that needs the types which the name had before.
        lock.ensure_ready()?;
        let undo = match catalog.load().named(name).next() {
            Some((_, table)) => {
                super::typed::check_types(name, table.types.as_deref(), types)?;
                None
            }
            None => Some(declare()),
        };
        if let Err(error) = self.add_to_catalog(&mut lock, &[name.to_owned()]) {
            // A commit that failed may have entered the table even so, and only a reload tells.
            if let Some(undo) = undo
                && lock.reload_if_needed().is_ok()
                && !catalog.load().has(name)
            {
                undo();
                lock.committer.set_catalog(catalog.load_full());
            }
            return Err(error);
        }
        drop(lock);
        self.engine.announce_collections()?;
        self.adopt(name)
    }

    pub(super) fn create(&mut self, name: &str) -> Result<u32, TableError> {
        self.check_any_active(name)?;
        self.add_to_catalog(&mut self.store.committer.lock(None), &[name.to_owned()])?;
        self.engine.announce_collections()?;
        self.adopt(name)
    }

    pub(super) fn remove(&mut self, name: &str) -> Result<(), TableError> {
        self.check_any_active(name)?;
        if self
            .history()
            .catalog
            .load()
            .by_name(name)
            .is_some_and(|(id, _)| id == DEFAULT_COLLECTION)
        {
            return Err(TableError::DefaultCollection(name.to_owned()));
        }
        // A drop removes only the rows that have been recorded.
        let id = self.adopt(name)?;
        Ok(self.engine.drop_collection(id)?)
    }

    /// Goes on with the unfinished adoptions, if anything has happened that may let them.
    pub(super) fn resume_adoptions(&mut self) {
        if self.last_attempt.was_key_locked
            || self.last_attempt.state_saves != self.store.state_saves.get()
        {
            let _ = self.adopt_all(|_| Ok(()));
            // The caller may commit nothing, and subscribers get the rows only after a sync.
            if let Err(cause) = self.store.committer.syncs.sync(self.history()) {
                tracing::warn!(?cause, "adopted rows could not be synced");
            }
        }
    }

    /// `failed` is given the error of each table that cannot be adopted, and may pass over it.
    fn adopt_all(
        &mut self,
        failed: impl Fn(TableError) -> Result<(), TableError>,
    ) -> Result<(), TableError> {
        *self.last_attempt = AdoptionAttempt {
            state_saves: self.store.state_saves.get(),
            was_key_locked: false,
        };
        for (_, table) in self.history().catalog.load_full().unadopted() {
            if let Err(cause) = self.adopt(&table.name) {
                tracing::warn!(table = ?table.name, ?cause, "subscribers lack rows that are yet to be adopted");
                failed(cause)?;
            }
        }
        Ok(())
    }

    /// Fails unless some partition is active.
    fn check_any_active(&self, name: &str) -> Result<(), TableError> {
        let _lock = self.store.committer.lock(None);
        let any = self
            .history()
            .handles()
            .iter()
            .map(check_active)
            .reduce(Result::or);
        any.unwrap_or(Ok(()))
            .map_err(|cause| not_active(name, cause))
    }

    /// Puts the tables in the catalog in one commit, unless the rows of one could not be adopted.
    fn add_to_catalog(&self, lock: &mut WriteLock<'_>, names: &[String]) -> Result<(), TableError> {
        let history = self.history();
        lock.ensure_ready()?;
        let (mut catalog, mut batch) = (history.catalog.load_full(), WriteBatch::default());
        for name in names {
            if catalog.by_name(name).is_some() {
                continue;
            }
            // If the name is listed as dropped, any rows belong to partitions that have yet to hear
            // of the drop, and are not to be adopted.
            let (mut is_adopted, is_new) = (true, !catalog.has(name));
            if is_new {
                check_rows(history, name, |key| {
                    is_adopted = false;
                    let partition = &history.handles()[usize::from(history.partitioner().of(key))];
                    check_active(partition).map_err(|cause| not_active(name, cause))
                })?;
            }
            let id = match catalog.get(DEFAULT_COLLECTION) {
                None if is_new => DEFAULT_COLLECTION,
                _ if name.len() > MAX_COLLECTION_NAME_BYTES => {
                    return Err(CollectionError::Name.into());
                }
                _ => catalog.id_for(name)?,
            };
            if catalog.len() >= MAX_TABLES {
                return Err(CollectionError::TooMany.into());
            }
            let table = FedTable::declared(&*history.map, name, is_adopted);
            Arc::make_mut(&mut catalog).insert(id, table);
            batch.create_table(name);
        }
        Ok(lock.commit(batch, lock.begin_rows(), Some(catalog))?)
    }

    /// Commits each row that the history lacks as a change, unless that is done. Returns the collection.
    fn adopt(&mut self, name: &str) -> Result<u32, TableError> {
        let (committer, catalog) = (&self.store.committer, self.history().catalog.load_full());
        let (id, table) = catalog
            .by_name(name)
            .ok_or_else(|| WriteError::NotFed(name.to_owned()))?;
        if !catalog.is_announced(id) {
            return Err(WriteError::Unannounced(name.to_owned()).into());
        }
        if table.is_adopted {
            return Ok(id);
        }
        let mut comparison = TableComparison::new(id, table, true);
        while !comparison.is_finished() {
            let differences = comparison.step(&committer.history)?;
            let fed = comparison.feed(committer, differences, |_, error| match error {
                WriteError::Unavailable(cause) => Err(not_active(name, cause)),
                error => Err(error.into()),
            });
            fed.inspect_err(|error| self.last_attempt.was_key_locked |= is_key_locked(error))?;
        }
        let mut lock = committer.lock(None);
        lock.ensure_ready()?;
        let mut catalog = committer.history.catalog.load_full();
        if let Some(table) = catalog.get(id).cloned() {
            Arc::make_mut(&mut catalog).insert(
                id,
                FedTable {
                    is_adopted: true,
                    ..table
                },
            );
        }
        lock.commit(WriteBatch::default(), lock.begin_rows(), Some(catalog))?;
        Ok(id)
    }
}
