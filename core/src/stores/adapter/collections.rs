//! Keeps the catalog in step with what the partitions hear of collections.
//!
//! A table gets its id only from a `Created` event, whether this engine announced it or a source
//! did. So a replica assigns no id that could shadow its source's, and an id that no partition
//! holds any more is free again.
//!
//! Partitions hear of a drop at different times. A table that was dropped and created again may
//! therefore have several ids for a while, but never two in one partition.

use super::catalog::{Catalog, DEFAULT_COLLECTION, FedTable, MAX_TABLES, RESERVED_PREFIX};
use super::error::Conflict;
use super::roster::Roster;
use crate::change::{CollectionChange, PartitionId};
use crate::store_api::BoxError;
use crate::sync::Arc;

/// How a partition stands to a collection that it has heard of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Membership {
    Holds = 0,
    Dropped = 1,
}

/// What the collections need of a write that is under way. Each call sees the earlier ones.
pub(crate) trait Storage {
    fn holds(&mut self, partition: PartitionId, id: u32) -> Result<bool, BoxError>;

    /// Whether any partition stands so to collection `id`.
    fn any(&mut self, membership: Membership, id: u32) -> Result<bool, BoxError>;

    fn set(&mut self, partition: PartitionId, to: Membership, id: u32) -> Result<(), BoxError>;

    /// Removes what `partition` has of a collection: its changes, and their rows in `table`.
    fn remove_keys(&mut self, partition: PartitionId, id: u32, table: &str)
    -> Result<(), BoxError>;

    /// Removes the rows, changes, seqnos and memberships of `partition`.
    fn clear(&mut self, partition: PartitionId, catalog: &Catalog) -> Result<(), BoxError>;

    /// Whether no table has this name, and one could.
    fn is_free(&mut self, table: &str) -> Result<bool, BoxError>;

    /// Does nothing if the table exists.
    fn create_table(&mut self, table: &str) -> Result<(), BoxError>;

    fn delete_if_empty(&mut self, table: &str) -> Result<(), BoxError>;

    /// Puts one table in the place of another, or returns false if it cannot.
    fn replace_table(&mut self, table: &str, with: &str) -> Result<bool, BoxError>;
}

/// The table of a collection that was never announced.
fn stand_in_name(collection: u32) -> String {
    format!("collection-{collection}")
}

/// The collections of one partition, in a write that must not be committed after an error.
pub(crate) struct Collections<'a, S> {
    pub(crate) storage: S,
    /// Copied at its first change, which tells the caller to save it.
    catalog: &'a mut Arc<Catalog>,
    pub(crate) partition: PartitionId,
    roster: &'a Roster,
}

impl<'a, S: Storage> Collections<'a, S> {
    pub(crate) fn of(
        partition: PartitionId,
        storage: S,
        catalog: &'a mut Arc<Catalog>,
        roster: &'a Roster,
    ) -> Self {
        Self {
            storage,
            catalog,
            partition,
            roster,
        }
    }

    /// Applies the events of an update, and returns the collections whose changes to leave out.
    ///
    /// Drops go first. The outcome is the same as if they came last, but a table that is created
    /// again in this update keeps its new rows.
    pub(crate) fn apply(&mut self, events: &[CollectionChange<'_>]) -> Result<Vec<u32>, BoxError> {
        let mut dropped = Vec::new();
        for event in events {
            if let &CollectionChange::Dropped { id } = event {
                self.remove(id)?;
                dropped.push(id);
            }
        }
        for event in events {
            if let &CollectionChange::Created { id, name } = event
                && !dropped.contains(&id)
            {
                self.create(id, name)?;
            }
        }
        Ok(dropped)
    }

    fn create(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        match self.catalog.by_collection(id) {
            Some(fed) if fed.name == name => {}
            Some(fed) if fed.name == stand_in_name(id) => self.rename_stand_in(id, name)?,
            Some(fed) => return Err(Conflict::id_taken(id, &fed.name).into()),
            None => self.bind(id, name)?,
        }
        if !self.is_active() {
            self.edit(id, |fed| fed.is_numbered_here = false);
        }
        self.hold(id, name)
    }

    /// The name of the table for a change in collection `id`.
    pub(crate) fn table_of(&mut self, id: u32) -> Result<String, BoxError> {
        let Some(fed) = self.catalog.by_collection(id).cloned() else {
            let name = stand_in_name(id);
            return self.create(id, &name).map(|()| name);
        };
        if id != DEFAULT_COLLECTION && !self.storage.holds(self.partition, id)? {
            // The source has not said what it means by the id, and need not mean what we do.
            if fed.is_numbered_here && !self.is_active() {
                return Err(Conflict::id_taken(id, &fed.name).into());
            }
            self.hold(id, &fed.name)?;
        }
        Ok(fed.name)
    }

    /// Removes the partition's share of a collection. The last to do so removes the table.
    fn remove(&mut self, id: u32) -> Result<(), BoxError> {
        self.storage.set(self.partition, Membership::Dropped, id)?;
        let Some(fed) = self.catalog.by_collection(id) else {
            return Ok(());
        };
        self.storage.remove_keys(self.partition, id, &fed.name)?;
        if id == DEFAULT_COLLECTION {
            return Ok(());
        }
        self.edit(id, |fed| fed.is_dropped = true);
        if !self.storage.any(Membership::Holds, id)? {
            self.retire(id)?;
        }
        Ok(())
    }

    /// Removes all the partition's rows and changes, and frees the ids that only it held.
    pub(crate) fn clear(&mut self) -> Result<(), BoxError> {
        let catalog = Arc::clone(self.catalog);
        self.storage.clear(self.partition, &catalog)?;
        for (id, fed) in catalog.numbered() {
            if id == DEFAULT_COLLECTION {
                continue;
            }
            let is_dropped = self.storage.any(Membership::Dropped, id)?;
            let is_shared = self.catalog.named(&fed.name).count() > 1;
            if self.storage.any(Membership::Holds, id)? {
                self.edit(id, |fed| fed.is_dropped = is_dropped);
            } else if is_dropped || is_shared || fed.name == stand_in_name(id) {
                self.retire(id)?;
            } else {
                self.edit(id, |fed| *fed = FedTable::new(&fed.name, fed.is_adopted));
            }
        }
        Ok(())
    }

    /// Gives `id`, which no table has, to the table `name`, and creates that if need be.
    fn bind(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let is_dropped = self.storage.any(Membership::Dropped, id)?;
        let is_active = self.is_active();
        let mut bound = FedTable {
            collection: Some(id),
            is_dropped,
            is_numbered_here: is_active,
            ..FedTable::new(name, true)
        };
        match self.catalog.by_name(name) {
            // Its rows are the user's own until they are adopted, which a replica never does.
            Some(fed) if !fed.is_adopted && !is_active => {
                return Err(Conflict::not_fed(id, name).into());
            }
            // A partition that lags is hearing of the table's previous life.
            Some(fed) if is_dropped && fed.collection != Some(DEFAULT_COLLECTION) => {}
            Some(fed) => match fed.collection {
                Some(other) => return Err(Conflict::name_taken(id, name, other).into()),
                None => bound.is_adopted = fed.is_adopted,
            },
            None if self.catalog.has(name) => {}
            None => self.check_unused(id, name)?,
        }
        let tables = &mut Arc::make_mut(self.catalog).tables;
        let is_waiting = |fed: &&mut FedTable| fed.name == name && fed.collection.is_none();
        if let Some(waiting) = tables.iter_mut().find(is_waiting).filter(|_| !is_dropped) {
            *waiting = bound;
        } else if tables.len() < MAX_TABLES {
            tables.push(bound);
        } else {
            return Err(Conflict::TooMany { collection: id }.into());
        }
        self.storage.create_table(name)
    }

    /// Moves the rows that came before their collection's name to the table of that name.
    fn rename_stand_in(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let tables = &mut Arc::make_mut(self.catalog).tables;
        tables.retain(|fed| fed.collection != Some(id));
        self.bind(id, name)?;
        let stand_in = stand_in_name(id);
        match self.storage.replace_table(name, &stand_in)? {
            true => Ok(()),
            false => Err(Conflict::id_taken(id, &stand_in).into()),
        }
    }

    /// A name from a peer must open no table that the catalog does not list.
    fn check_unused(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let is_unusable =
            name.is_empty() || name.starts_with(RESERVED_PREFIX) || !self.storage.is_free(name)?;
        match is_unusable {
            true => Err(Conflict::not_fed(id, name).into()),
            false => Ok(()),
        }
    }

    fn hold(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        for other in self.catalog.named(name).filter_map(|fed| fed.collection) {
            if other != id && self.storage.holds(self.partition, other)? {
                return Err(Conflict::name_taken(id, name, other).into());
            }
        }
        self.storage.set(self.partition, Membership::Holds, id)
    }

    /// Forgets a collection. Its table goes too, unless another id or unrecorded rows need it.
    fn retire(&mut self, id: u32) -> Result<(), BoxError> {
        let catalog = Arc::make_mut(self.catalog);
        let has_id = |fed: &FedTable| fed.collection == Some(id);
        if let Some(place) = catalog.tables.iter().position(has_id) {
            let fed = catalog.tables.remove(place);
            if !catalog.has(&fed.name) {
                self.storage.delete_if_empty(&fed.name)?;
            }
        }
        Ok(())
    }

    fn edit(&mut self, id: u32, change: impl FnOnce(&mut FedTable)) {
        let mut tables = Arc::make_mut(self.catalog).tables.iter_mut();
        if let Some(fed) = tables.find(|fed| fed.collection == Some(id)) {
            change(fed);
        }
    }

    /// Whether the partition's events are this engine's own, and not a source's.
    fn is_active(&self) -> bool {
        self.roster.is_active(self.partition)
    }
}
