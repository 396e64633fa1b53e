//! Keeps the catalog in step with what the partitions hear of collections.
//!
//! A table gets its id only from a `Created` event, whether this engine announced it or a source
//! did. So a replica assigns no id that could shadow its source's, and an id that no partition
//! holds any more is free again.
//!
//! Partitions hear of a drop at different times. A table that was dropped and created again may
//! therefore have several ids for a while, but never two in one partition.

use redb::{MultimapTableHandle, ReadableTableMetadata, TableHandle};

use super::catalog::{Catalog, DEFAULT_COLLECTION, FedTable, MAX_TABLES, definition};
use super::error::{Conflict, FileError};
use super::records::{Folded, Members, Membership, RESERVED_PREFIX, Retention};
use crate::change::PartitionId;
use crate::store::BoxError;
use crate::sync::Arc;

/// The table of a collection that was never announced.
fn stand_in_name(collection: u32) -> String {
    format!("collection-{collection}")
}

/// The collections of one partition, in a write transaction. No fed table may be open meanwhile.
pub(super) struct Collections<'a> {
    pub(super) txn: &'a redb::WriteTransaction,
    /// Copied at its first change, which tells the caller to save it.
    pub(super) catalog: &'a mut Arc<Catalog>,
    pub(super) partition: PartitionId,
    /// Whether the partition's events are this engine's own, and not a source's.
    pub(super) is_active: &'a dyn Fn() -> bool,
}

impl Collections<'_> {
    pub(super) fn create(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        match self.catalog.by_collection(id) {
            Some(fed) if fed.name == name => {}
            Some(fed) if fed.name == stand_in_name(id) => self.rename_stand_in(id, name)?,
            Some(fed) => return Err(Conflict::id_taken(id, &fed.name).into()),
            None => self.bind(id, name)?,
        }
        if !(self.is_active)() {
            self.edit(id, |fed| fed.is_numbered_here = false);
        }
        self.hold(id, name)
    }

    /// The name of the table for a change in collection `id`.
    pub(super) fn table_of(&mut self, id: u32) -> Result<String, BoxError> {
        let Some(fed) = self.catalog.by_collection(id).cloned() else {
            let name = stand_in_name(id);
            return self.create(id, &name).map(|()| name);
        };
        if id != DEFAULT_COLLECTION && !self.members()?.holds(self.partition, id)? {
            // The source has not said what it means by the id, and need not mean what we do.
            if fed.is_numbered_here && !(self.is_active)() {
                return Err(Conflict::id_taken(id, &fed.name).into());
            }
            self.hold(id, &fed.name)?;
        }
        Ok(fed.name)
    }

    /// Removes the partition's share of a collection. The last to do so removes the table.
    pub(super) fn remove(&mut self, id: u32) -> Result<(), FileError> {
        self.members()?
            .set(self.partition, Membership::Dropped, id)?;
        let Some(fed) = self.catalog.by_collection(id) else {
            return Ok(());
        };
        let mut rows = self.txn.open_table(fed.definition())?;
        let mut folded = Folded::fold(self.txn, Retention::KEEP_ALL)?;
        folded.remove_collection(self.partition, id, &mut rows)?;
        drop((rows, folded));
        if id == DEFAULT_COLLECTION {
            return Ok(());
        }
        self.edit(id, |fed| fed.is_dropped = true);
        if !self.members()?.any(Membership::Holds, id)? {
            self.retire(id)?;
        }
        Ok(())
    }

    /// Removes all the partition's rows and changes, and frees the ids that only it held.
    pub(super) fn clear(&mut self) -> Result<(), FileError> {
        let catalog = Arc::clone(self.catalog);
        let mut folded = Folded::fold(self.txn, Retention::KEEP_ALL)?;
        for (id, fed) in catalog.numbered() {
            let mut rows = self.txn.open_table(fed.definition())?;
            folded.remove_rows(self.partition, id, &mut rows)?;
        }
        folded.clear(self.partition)?;
        self.members()?.clear(self.partition)?;

        for (id, fed) in catalog.numbered() {
            if id == DEFAULT_COLLECTION {
                continue;
            }
            let is_dropped = self.members()?.any(Membership::Dropped, id)?;
            let is_shared = self.catalog.named(&fed.name).count() > 1;
            if self.members()?.any(Membership::Holds, id)? {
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
        let is_dropped = self.members()?.any(Membership::Dropped, id)?;
        let is_active = (self.is_active)();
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
        self.txn.open_table(definition(name))?;
        Ok(())
    }

    /// Moves the rows that came before their collection's name to the table of that name.
    fn rename_stand_in(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let tables = &mut Arc::make_mut(self.catalog).tables;
        tables.retain(|fed| fed.collection != Some(id));
        self.bind(id, name)?;
        if !self.txn.open_table(definition(name))?.is_empty()? {
            return Err(Conflict::id_taken(id, &stand_in_name(id)).into());
        }
        self.txn.delete_table(definition(name))?;
        let stand_in = stand_in_name(id);
        Ok((self.txn).rename_table(definition(&stand_in), definition(name))?)
    }

    /// A name from a peer must open no table that the catalog does not list.
    fn check_unused(&self, id: u32, name: &str) -> Result<(), BoxError> {
        let is_unusable = name.is_empty()
            || name.starts_with(RESERVED_PREFIX)
            || self.txn.list_tables()?.any(|table| table.name() == name)
            || (self.txn.list_multimap_tables()?).any(|table| table.name() == name);
        match is_unusable {
            true => Err(Conflict::not_fed(id, name).into()),
            false => Ok(()),
        }
    }

    fn hold(&mut self, id: u32, name: &str) -> Result<(), BoxError> {
        let mut members = self.members()?;
        for other in self.catalog.named(name).filter_map(|fed| fed.collection) {
            if other != id && members.holds(self.partition, other)? {
                return Err(Conflict::name_taken(id, name, other).into());
            }
        }
        Ok(members.set(self.partition, Membership::Holds, id)?)
    }

    /// Forgets a collection. Its table goes too, unless another id or unrecorded rows need it.
    fn retire(&mut self, id: u32) -> Result<(), FileError> {
        let catalog = Arc::make_mut(self.catalog);
        let has_id = |fed: &FedTable| fed.collection == Some(id);
        if let Some(place) = catalog.tables.iter().position(has_id) {
            let fed = catalog.tables.remove(place);
            if !catalog.has(&fed.name) && self.txn.open_table(fed.definition())?.is_empty()? {
                self.txn.delete_table(fed.definition())?;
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

    fn members(&self) -> Result<Members<'_>, FileError> {
        Members::open(self.txn)
    }
}
