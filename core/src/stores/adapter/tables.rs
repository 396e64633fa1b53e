//! Adding tables to a running feed, announcing them as collections, and dropping them.

use super::catalog::{DEFAULT_COLLECTION, FedTable};
use super::error::TableFault;
use super::roster::{Roster, check_active};
use crate::change::FIRST_COLLECTION;
use crate::engine::Engine;
use crate::partition::CollectionError;
use crate::store_api::Store;
use crate::sync::{AtomicBool, MutexGuard, Relaxed};

/// A store whose tables are fed. Each method but `roster` takes the writers' lock.
pub(crate) trait Adapter: Store {
    type Error: TableFault;
    /// The right to write.
    type Writer<'a>;

    fn roster(&self) -> &Roster;

    fn lock_for_host(&self) -> Self::Writer<'_>;

    /// Commits what [`Roster::enter`] makes of the catalog, and creates the table.
    fn enter(&self, name: &str) -> Result<(), Self::Error>;

    /// The highest collection that any partition has heard of.
    fn last_collection(&self) -> Result<Option<u32>, Self::Error>;

    /// Commits each row of a table as a new change, and notes in the catalog that it has.
    fn adopt(&self, name: &str, collection: u32) -> Result<(), Self::Error>;
}

/// The right to change which tables are fed. It is taken before any lock of the engine's.
pub(super) struct Tables<'a, A> {
    pub(super) engine: &'a Engine,
    pub(super) store: &'a A,
    /// Set when an adoption meets a key that has a synchronous write open.
    pub(super) is_held_up: &'a AtomicBool,
    pub(super) _turn: MutexGuard<'a, ()>,
}

impl<A: Adapter> Tables<'_, A> {
    /// Enters, announces and adopts `name`. Each step is skipped if it is done, so a second call
    /// finishes what a crash has cut short. With no active partition, the table gets no id.
    pub(super) fn add(&self, name: &str) -> Result<(), A::Error> {
        if self.entry(name).is_none() {
            self.store.enter(name)?;
        }
        if let Some(fed) = self.entry(name) {
            self.announce(&fed)?;
        }
        match self.entry(name) {
            Some(fed) if !fed.is_adopted => self.adopt(&fed),
            _ => Ok(()),
        }
    }

    pub(super) fn remove(&self, name: &str) -> Result<(), A::Error> {
        let fed = self.entry(name).ok_or_else(|| A::Error::not_fed(name))?;
        let id = fed.collection.ok_or_else(|| A::Error::not_fed(name))?;
        if id == DEFAULT_COLLECTION {
            return Err(A::Error::undroppable(name));
        }
        // A drop removes only the rows that have been recorded.
        if !fed.is_adopted {
            self.adopt(&fed)?;
        }
        Ok(self.engine.drop_collection(id)?)
    }

    /// Tells the active partitions what they missed while they were not active.
    ///
    /// A failure concerns one table, and must not stop the writes to the others.
    pub(super) fn announce_all(&self) {
        let catalog = self.store.roster().catalog.load_full();
        // Drops first: a later table may have the same name.
        let (dropped, live): (Vec<_>, Vec<_>) =
            catalog.tables.iter().partition(|fed| fed.is_dropped);
        for fed in dropped.into_iter().chain(live) {
            if let Err(cause) = self.announce(fed) {
                tracing::warn!(table = ?fed.name, %cause, "a table could not be announced");
            }
        }
    }

    /// Takes each unfinished adoption as far as it can go. As above, a failure stops no other.
    pub(super) fn resume_adoptions(&self) {
        let catalog = self.store.roster().catalog.load_full();
        for table in catalog.unadopted() {
            if let Err(cause) = self.add(table) {
                tracing::warn!(?table, %cause, "subscribers lack rows that are yet to be adopted");
            }
            // The caller may commit nothing, and subscribers get the rows only after a sync.
            if let Err(cause) = self.store.sync() {
                tracing::warn!(?table, %cause, "adopted rows could not be synced");
            }
        }
    }

    /// Fails unless some partition is active.
    pub(super) fn check_any_active(&self, name: &str) -> Result<(), A::Error> {
        let _writer = self.store.lock_for_host();
        let checks = self.store.roster().partitions().iter().map(check_active);
        let any = checks.reduce(Result::or).unwrap_or(Ok(()));
        any.map_err(|cause| A::Error::not_active(name, cause))
    }

    fn entry(&self, name: &str) -> Option<FedTable> {
        self.store.roster().catalog.load().by_name(name).cloned()
    }

    /// The engine commits the event to the store, and that is what gives a table its id.
    fn announce(&self, fed: &FedTable) -> Result<(), A::Error> {
        let announced = match fed.collection {
            Some(..FIRST_COLLECTION) => Ok(()),
            Some(id) if fed.is_dropped => self.engine.drop_collection(id),
            Some(id) => self.engine.create_collection(id, &fed.name),
            None => self.engine.create_collection(self.unused_id()?, &fed.name),
        };
        Ok(announced?)
    }

    fn unused_id(&self) -> Result<u32, A::Error> {
        let heard_of = self.store.last_collection()?;
        let catalog = self.store.roster().catalog.load();
        let last = catalog.numbered().map(|(id, _)| id).max().max(heard_of);
        let next = last.unwrap_or(0).checked_add(1);
        Ok(next.ok_or(CollectionError::TooMany)?.max(FIRST_COLLECTION))
    }

    fn adopt(&self, fed: &FedTable) -> Result<(), A::Error> {
        let collection = (fed.collection).ok_or_else(|| A::Error::unannounced(&fed.name))?;
        let adopted = self.store.adopt(&fed.name, collection);
        if adopted.as_ref().is_err_and(A::Error::is_held_up) {
            self.is_held_up.store(true, Relaxed);
        }
        adopted
    }
}
