//! What an adapter's store keeps in memory: its tables, and the engine's partitions.

use super::catalog::{Catalog, DEFAULT_COLLECTION, FedTable, MAX_TABLES};
use super::error::TableFault;
use crate::change::{Edit, PartitionId, partition_of};
use crate::cluster::Role;
use crate::engine_records::MAX_COLLECTION_NAME_BYTES;
use crate::partition::{CollectionError, Partition, Unavailable};
use crate::sync::{Arc, ArcSwap, Counter, OnceLock};

/// How many tombstones the partitions keep between them, unless the options say otherwise.
pub(crate) const DEFAULT_KEPT_TOMBSTONES: u64 = 1_000_000;

pub(crate) struct Roster {
    /// As last committed. Only the holder of the writers' lock replaces it.
    pub(crate) catalog: ArcSwap<Catalog>,
    /// Set once the engine is open. Until then nothing is purged unasked.
    pub(super) partitions: OnceLock<Box<[Partition]>>,
    /// Rises before any partition becomes active, since that saves its state.
    pub(crate) state_saves: Counter,
    /// How many a partition keeps, even if it has fewer live keys than that.
    pub(crate) tombstones_each: u64,
}

impl Roster {
    pub(crate) fn new(catalog: Catalog, keep_tombstones: u64) -> Self {
        Self {
            tombstones_each: keep_tombstones.div_ceil(catalog.partitions.into()),
            catalog: ArcSwap::from_pointee(catalog),
            partitions: OnceLock::new(),
            state_saves: Counter::default(),
        }
    }

    pub(crate) fn partitions(&self) -> &[Partition] {
        self.partitions.get().map_or(&[], |all| all)
    }

    pub(super) fn is_active(&self, partition: PartitionId) -> bool {
        let handle = self.partitions().get(usize::from(partition));
        handle.is_some_and(|handle| handle.info().role == Some(Role::Active))
    }

    /// Puts `name` in `catalog`, unless the rows that `for_each_row` shows could not be adopted.
    /// The caller holds the writers' lock.
    pub(crate) fn enter<E: TableFault>(
        &self,
        catalog: &mut Arc<Catalog>,
        name: &str,
        for_each_row: impl FnOnce(&mut dyn FnMut(Edit<'_>) -> Result<(), E>) -> Result<(), E>,
    ) -> Result<(), E> {
        // A source may have created it since the caller looked.
        if catalog.by_name(name).is_some() {
            return Ok(());
        }
        let mut fed = FedTable::new(name, true);
        // If it is listed as dropped, its rows are those of partitions yet to hear of that.
        if !catalog.has(name) {
            for_each_row(&mut |row| {
                fed.is_adopted = false;
                let id = partition_of(row.key, catalog.partitions);
                check_active(&self.partitions()[usize::from(id)])
                    .map_err(|cause| E::not_active(name, cause))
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
    }
}

/// The caller holds the writers' lock, so the partition is not merely busy.
pub(super) fn check_active(partition: &Partition) -> Result<(), Unavailable> {
    partition.begin().map(|lease| lease.abort())
}
