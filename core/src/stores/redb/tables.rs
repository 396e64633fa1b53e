//! Adding tables to a running feed, announcing them as collections, and dropping them.

use super::catalog::{DEFAULT_COLLECTION, FedTable, MAX_TABLES};
use super::error::{FileError, TableError, WriteError};
use super::records::Members;
use super::rows;
use super::store::RedbStore;
use super::transaction::WriteTransaction;
use crate::change::{FIRST_COLLECTION, partition_of};
use crate::engine::Engine;
use crate::ledger::MAX_COLLECTION_NAME_BYTES;
use crate::partition::{CollectionError, Partition, Unavailable};
use crate::sync::{Arc, MutexGuard};

/// The right to change which tables are fed. It is taken before any lock of the engine's.
pub(super) struct Tables<'a> {
    pub(super) engine: &'a Engine,
    pub(super) store: &'a RedbStore,
    pub(super) _turn: MutexGuard<'a, ()>,
}

impl Tables<'_> {
    /// Enters, announces and adopts `name`. Each step is skipped if it is done, so a second call
    /// finishes what a crash has cut short. With no active partition, the table gets no id.
    pub(super) fn add(&self, name: &str) -> Result<(), TableError> {
        self.enter(name)?;
        if let Some(fed) = self.entry(name) {
            self.announce(&fed)?;
        }
        match self.entry(name) {
            Some(fed) if !fed.is_adopted => self.adopt(&fed),
            _ => Ok(()),
        }
    }

    pub(super) fn remove(&self, name: &str) -> Result<(), TableError> {
        let id = self.entry(name).and_then(|fed| fed.collection);
        match id.ok_or_else(|| WriteError::NotFed(name.to_owned()))? {
            DEFAULT_COLLECTION => Err(TableError::Default(name.to_owned())),
            id => Ok(self.engine.drop_collection(id)?),
        }
    }

    /// Tells the active partitions what they missed while they were not active.
    ///
    /// A failure concerns one table, and must not stop the writes to the others.
    pub(super) fn announce_all(&self) {
        let catalog = self.store.catalog.load_full();
        // Drops first: a later table may have the same name.
        let (dropped, live): (Vec<_>, Vec<_>) =
            catalog.tables.iter().partition(|fed| fed.is_dropped);
        for fed in dropped.into_iter().chain(live) {
            if let Err(cause) = self.announce(fed) {
                tracing::warn!(table = ?fed.name, %cause, "a table could not be announced");
            }
        }
    }

    /// Fails unless some partition is active.
    pub(super) fn check_any_active(&self, name: &str) -> Result<(), TableError> {
        let _writer = self.store.lock();
        let checks = self.store.partitions().iter().map(check_active);
        let any = checks.reduce(Result::or).unwrap_or(Ok(()));
        any.map_err(|cause| TableError::not_active(name, cause))
    }

    fn entry(&self, name: &str) -> Option<FedTable> {
        self.store.catalog.load().by_name(name).cloned()
    }

    /// Puts `name` in the catalog, unless its rows could not be adopted.
    fn enter(&self, name: &str) -> Result<(), TableError> {
        if self.entry(name).is_some() {
            return Ok(());
        }
        self.store.lock().write(|txn, catalog| {
            // A source may have created it since the look above.
            if catalog.by_name(name).is_some() {
                return Ok(());
            }
            let mut fed = FedTable::new(name, true);
            // If it is listed as dropped, its rows are those of partitions yet to hear of that.
            if !catalog.has(name) {
                rows::for_each(txn, name, |edit| {
                    fed.is_adopted = false;
                    let id = partition_of(edit.key, catalog.partitions);
                    check_active(&self.store.partitions()[usize::from(id)])
                        .map_err(|cause| TableError::not_active(name, cause))
                })?;
                if catalog.by_collection(DEFAULT_COLLECTION).is_none() {
                    fed.collection = Some(DEFAULT_COLLECTION);
                }
            }
            if fed.collection.is_none() && name.len() > MAX_COLLECTION_NAME_BYTES {
                return Err(CollectionError::Name.into());
            }
            if catalog.tables.len() >= MAX_TABLES {
                return Err(CollectionError::TooMany.into());
            }
            Arc::make_mut(catalog).tables.push(fed);
            Ok(())
        })
    }

    /// The engine commits the event to the store, and that is what gives a table its id.
    fn announce(&self, fed: &FedTable) -> Result<(), TableError> {
        let announced = match fed.collection {
            Some(..FIRST_COLLECTION) => Ok(()),
            Some(id) if fed.is_dropped => self.engine.drop_collection(id),
            Some(id) => self.engine.create_collection(id, &fed.name),
            None => self.engine.create_collection(self.unused_id()?, &fed.name),
        };
        Ok(announced?)
    }

    fn unused_id(&self) -> Result<u32, TableError> {
        let last = self.store.lock().write(|txn, catalog| {
            let listed = catalog.numbered().map(|(id, _)| id).max();
            Ok::<_, FileError>(listed.max(Members::open(txn)?.last_collection()?))
        })?;
        let next = last.unwrap_or(0).checked_add(1);
        Ok(next.ok_or(CollectionError::TooMany)?.max(FIRST_COLLECTION))
    }

    fn adopt(&self, fed: &FedTable) -> Result<(), TableError> {
        let unannounced = || WriteError::Unannounced(fed.name.clone());
        let collection = fed.collection.ok_or_else(unannounced)?;
        WriteTransaction::begin(self.store.lock())?.adopt(&fed.name, collection)
    }
}

/// The caller holds the store's writer, so the partition is not merely busy.
fn check_active(partition: &Partition) -> Result<(), Unavailable> {
    partition.begin().map(|lease| lease.abort())
}
