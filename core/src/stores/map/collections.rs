//! Keeping the catalog in step with what one partition hears of collections.
//!
//! Whatever would let a row land in another table than its source meant is refused with a
//! [`Conflict`]. The commit must then be given up.

use super::batch::WriteBatch;
use super::catalog::{Catalog, DEFAULT_COLLECTION, FedTable, MAX_TABLES, RESERVED_PREFIX};
use super::error::{Conflict, TableError};
use super::history::History;
use super::interface::is_empty;
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::store_api::BoxError;
use crate::sync::Arc;

/// The name of the table for a collection whose changes have come without its name.
pub(super) fn stand_in_name(collection: u32) -> String {
    format!("collection-{collection}")
}

fn id_taken(collection: u32, table: &str) -> BoxError {
    let table = table.to_owned();
    Conflict::IdTaken { collection, table }.into()
}

fn name_taken(collection: u32, table: &str, other: u32) -> BoxError {
    let table = table.to_owned();
    Conflict::NameTaken {
        collection,
        table,
        other,
    }
    .into()
}

fn not_fed(collection: u32, table: &str) -> BoxError {
    let table = table.to_owned();
    Conflict::NotFed { collection, table }.into()
}

pub(super) struct PartitionCollections<'a> {
    pub(super) history: &'a History,
    pub(super) partition: PartitionId,
    /// This is copied at its first change, which tells the commit to save it.
    pub(super) catalog: &'a mut Arc<Catalog>,
    pub(super) batch: &'a mut WriteBatch,
}

impl PartitionCollections<'_> {
    fn catalog_mut(&mut self) -> &mut Catalog {
        Arc::make_mut(self.catalog)
    }

    /// Whether the partition's events are this engine's own, and not a source's.
    fn is_active(&self) -> bool {
        // An engine that is still opening writes only to announce collections.
        self.history.handles().is_empty() || self.history.role(self.partition) == Some(Role::Active)
    }

    pub(super) fn create(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        match self.catalog.get(id).filter(|table| !table.is_retired) {
            Some(table) if *table.name == *name => {}
            Some(table) if *table.name == stand_in_name(id) => self.rename_stand_in(id, name)?,
            Some(table) => return Err(id_taken(id, &table.name)),
            None => self.give_id(id, name)?,
        }
        if !self.is_active() {
            // The rows are the user's own until they are adopted, which a replica never does.
            if self.catalog.get(id).is_some_and(|table| !table.is_adopted) {
                return Err(not_fed(id, name));
            }
            self.catalog_mut().get_mut(id).is_numbered_here = false;
        }
        self.hold(id, name)
    }

    /// The name of the table for a change in collection `id`.
    pub(super) fn table_of(&mut self, id: u32) -> Result<Arc<str>, BoxError> {
        let Some(table) = self.catalog.get(id).filter(|table| !table.is_retired) else {
            let name = stand_in_name(id);
            return self.create(id, &name).map(|()| name.into());
        };
        let name = Arc::clone(&table.name);
        if id != DEFAULT_COLLECTION && !table.holders.contains(self.partition) {
            // The source has not said what it means by the id, and need not mean what we do.
            if table.is_numbered_here && !self.is_active() {
                return Err(id_taken(id, &name));
            }
            self.hold(id, &name)?;
        }
        Ok(name)
    }

    /// Notes that the partition has dropped a collection. Returns whether it may have keys of it.
    pub(super) fn drop_collection(&mut self, id: u32) -> Result<bool, BoxError> {
        let table = self.catalog.get(id).cloned();
        let mut table = table.unwrap_or_else(|| FedTable::new("", true));
        if id == DEFAULT_COLLECTION {
            return Err(id_taken(id, &table.name));
        }
        let was_held = table.holders.contains(self.partition);
        table.holders.set(self.partition, false);
        table.droppers.set(self.partition, true);
        table.is_retired = table.holders.is_empty();
        let has_table = table.is_retired && !table.name.is_empty();
        self.catalog_mut().insert(id, table);
        Ok(was_held || has_table)
    }

    /// Forgets all that the partition has heard. An id that only it held is free again.
    pub(super) fn clear(&mut self) {
        let (before, partition) = (Arc::clone(self.catalog), self.partition);
        for (id, table) in before.iter() {
            if !table.holders.contains(partition) && !table.droppers.contains(partition) {
                continue;
            }
            let mut table = table.clone();
            table.holders.set(partition, false);
            table.droppers.set(partition, false);
            if table.holders.is_empty() && id != DEFAULT_COLLECTION {
                let is_shared = before.named(&table.name).count() > 1;
                table.is_retired |=
                    table.is_dropped() || is_shared || *table.name == stand_in_name(id);
                table.is_numbered_here = false;
                // The table goes back to its name's id. The old one stays until its rows are removed.
                if !table.is_retired
                    && let Ok(named_id) = self.catalog.id_for(&table.name)
                {
                    self.catalog_mut().insert(named_id, table.clone());
                    table.is_retired = true;
                }
            }
            self.catalog_mut().insert(id, table);
        }
    }

    /// Gives `id`, which no table has, to the table `name`, and creates that if need be.
    fn give_id(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let mut table = FedTable::declared(&*self.history.map, name, true);
        if let Some(retired) = self.catalog.get(id) {
            table.droppers = retired.droppers;
        }
        match self
            .catalog
            .by_name(name)
            .map(|(other, named)| (other, named.is_adopted))
        {
            // A partition that lags is hearing of an earlier table of this name, since dropped.
            Some((other, true)) if table.is_dropped() && other != DEFAULT_COLLECTION => {}
            Some((other, _)) if self.catalog.is_announced(other) => {
                return Err(name_taken(id, name, other));
            }
            Some((other, is_adopted)) => {
                table.is_adopted = is_adopted;
                self.catalog_mut().remove(other);
            }
            None if self.catalog.has(name) => {}
            None => self.check_unused(id, name)?,
        }
        if self.catalog.len() >= MAX_TABLES && self.catalog.get(id).is_none() {
            return Err(Conflict::TooMany { collection: id }.into());
        }
        self.catalog_mut().insert(id, table);
        self.batch.create_table(name);
        Ok(())
    }

    /// Moves the rows that came before their collection's name to the table of that name.
    fn rename_stand_in(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let (stand_in, map) = (stand_in_name(id), &self.history.map);
        let old = self
            .catalog_mut()
            .remove(id)
            .expect("the caller has looked it up");
        self.give_id(id, name)?;
        let is_taken = self.catalog.named(name).count() > 1 || !is_empty(&*map.snapshot()?, name)?;
        let is_typed = self
            .catalog
            .named(name)
            .any(|(_, table)| table.types.is_some());
        if is_taken || is_typed || old.types.is_some() || !map.can_rename_tables() {
            return Err(id_taken(id, &stand_in));
        }
        let table = self.catalog_mut().get_mut(id);
        (table.holders, table.droppers) = (old.holders, old.droppers);
        self.batch.rename_table(&stand_in, name);
        Ok(())
    }

    /// A name from a peer must open no table that the catalog does not list.
    fn check_unused(&self, id: u32, name: &str) -> Result<(), BoxError> {
        // A table that this commit retires still has its rows, but is ours.
        let is_ours = || self.catalog.iter().any(|(_, table)| *table.name == *name);
        let is_allowed = || match self.history.check_table(name) {
            Err(TableError::Write(failure)) => Err(failure),
            checked => Ok(checked.is_ok()),
        };
        let is_usable = !name.is_empty()
            && !name.starts_with(RESERVED_PREFIX)
            && is_allowed()?
            && (self.history.map.is_free(name)? || is_ours());
        is_usable.then_some(()).ok_or_else(|| not_fed(id, name))
    }

    fn hold(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let partition = self.partition;
        let mut named = self.catalog.named(name);
        if let Some((other, _)) =
            named.find(|(other, table)| *other != id && table.holders.contains(partition))
        {
            return Err(name_taken(id, name, other));
        }
        drop(named);
        self.catalog_mut().get_mut(id).holders.set(partition, true);
        Ok(())
    }
}
