//! The store, and its own way to write.

use std::collections::BTreeMap;
use std::fmt;

use super::data::Data;
use super::slot::Slot;
use crate::change::{Change, Edit, PartitionId, Seqno};
use crate::partition::{Durability, Partition, StageError, Unavailable};
use crate::store_api::{BoxError, Store, Update, View, Writer};
use crate::sync::{Arc, Mutex, MutexGuard};

#[derive(Default)]
struct Shared {
    slots: Mutex<BTreeMap<PartitionId, Slot>>,
    /// Orders `write` and the engine's own writes.
    writer: Mutex<()>,
}

/// A [`Store`] in memory. Clones share their data.
///
/// Its methods take a lock that is held only for work in memory. [`write`](Self::write) also waits
/// for other writers.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Shared>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Commits and publishes `edits` as one transaction, and returns the partition's high seqno.
    /// Blocks while another thread is writing.
    ///
    /// # Errors
    ///
    /// If the partition is unavailable or an edit is refused. Nothing is written then.
    pub fn write<'a>(
        &self,
        partition: &Partition,
        edits: impl IntoIterator<Item = Edit<'a>>,
        durability: Durability,
    ) -> Result<Seqno, WriteError> {
        let edits = Vec::from_iter(edits);
        let _writer = self.0.writer.lock();
        let mut transaction = partition.begin()?;
        let stage = |edit| transaction.stage(edit).map(|seqno| edit.at(seqno));
        match edits.into_iter().map(stage).collect::<Result<Vec<_>, _>>() {
            Ok(changes) => {
                let high = transaction.last_seqno();
                self.commit(partition.id(), &changes, durability);
                transaction.publish(durability);
                Ok(high)
            }
            Err(refused) => {
                transaction.abort();
                Err(refused.into())
            }
        }
    }

    /// Only commits, for a host that runs the [`Transaction`](crate::Transaction) itself.
    /// `changes` must be those that it staged, in order. If the engine writes too, hold a
    /// [`Store::writer`] from `begin` to `publish`.
    pub fn commit(&self, partition: PartitionId, changes: &[Change<'_>], durability: Durability) {
        self.with_slot(partition, |slot| slot.commit(changes, durability));
    }

    /// The value of `key` in the default collection, unless it is absent or deleted.
    pub fn get(&self, partition: PartitionId, key: &[u8]) -> Option<Vec<u8>> {
        self.data(partition).get(key).map(<[u8]>::to_vec)
    }

    /// Shows `visit` each key that has a value, in key order, as of the start of the call.
    pub fn for_each(&self, partition: PartitionId, visit: impl FnMut(Change<'_>)) {
        self.data(partition).live().for_each(visit);
    }

    /// A separate store that holds only what this one has synced, as a disk would after a crash.
    /// It lets you see how your subscriber takes a rollback.
    ///
    /// ```
    /// # use seqfeed::stores::memory::MemoryStore;
    /// # use seqfeed::{Config, Durability, Edit, Engine, Event, Request};
    /// let store = MemoryStore::new();
    /// let engine = Engine::open(store.clone(), Config::new())?;
    /// store.write(&engine.partition(0)?, [Edit::put(b"a", b"1")], Durability::Buffered)?;
    /// let saved = engine.subscribe(Request::from_now().include_buffered())?.positions();
    ///
    /// let engine = Engine::open(store.after_crash(), Config::new())?;
    /// assert!(matches!(engine.subscribe(saved)?.recv()?, Some(Event::Rollback(_))));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn after_crash(&self) -> Self {
        let mut slots = self.0.slots.lock().clone();
        slots.values_mut().for_each(Slot::lose_unsynced);
        Self(Arc::new(Shared {
            slots: Mutex::new(slots),
            writer: Mutex::default(),
        }))
    }

    fn data(&self, partition: PartitionId) -> Data {
        self.with_slot(partition, |slot| slot.data.clone())
    }

    fn with_slot<T>(&self, partition: PartitionId, work: impl FnOnce(&mut Slot) -> T) -> T {
        work(self.0.slots.lock().entry(partition).or_default())
    }
}

impl Store for MemoryStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        let slots = self.0.slots.lock();
        let states = slots
            .iter()
            .filter_map(|(&id, slot)| Some((id, slot.state.clone()?)));
        Ok(states.collect())
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        for (partition, state) in states {
            self.with_slot(*partition, |slot| slot.state = Some(state.clone()));
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.0.slots.lock().values_mut().for_each(Slot::sync);
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.data(partition)))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        Ok(self.with_slot(partition, |slot| slot.data.purge(through)))
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.with_slot(partition, Slot::clear);
        Ok(())
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(MemoryWriter {
            store: self,
            _ordering: self.0.writer.lock(),
        }))
    }
}

struct MemoryWriter<'a> {
    store: &'a MemoryStore,
    _ordering: MutexGuard<'a, ()>,
}

impl Writer for MemoryWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        for update in updates {
            (self.store).with_slot(update.partition, |slot| slot.update(update));
        }
        Ok(())
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.store.with_slot(partition, |slot| slot.rewind(bound));
        Ok(())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

/// [`MemoryStore::write`] wrote nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The partition takes no transaction.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// An edit was refused.
    #[error(transparent)]
    Stage(#[from] StageError),
}
