//! `MemoryStore`: its `Store` and `Writer` implementations, and the methods that a host calls.
//!
//! The lock on the partitions is held only briefly, and is taken after the write lock.

use std::collections::BTreeMap;

use super::data::PartitionData;
use super::partition::MemoryPartition;
use crate::change::{Change, Edit, PartitionId, Seqno};
use crate::debug::debug_fields;
use crate::partition::{Durability, Partition, StageError, Unavailable};
use crate::store_api::{BoxError, Store, Update, View, Writer};
use crate::sync::{Arc, Mutex, MutexGuard};

#[derive(Default)]
struct MemoryState {
    partitions: Mutex<BTreeMap<PartitionId, MemoryPartition>>,
    subscribers: Mutex<BTreeMap<u16, Vec<u8>>>,
    /// The host's write lock, which orders `write` and the engine's own writes.
    write_lock: Mutex<()>,
}

/// A [`Store`] in memory. Clones share their data.
///
/// The methods take a lock that is held only for work in memory. [`write`](Self::write) also waits
/// for other writers.
///
/// # Examples
///
/// ```
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Durability, Edit, Engine};
///
/// let store = MemoryStore::new();
/// let engine = Engine::open(store.clone(), Config::new())?;
/// store.write(&engine.partition(0)?, [Edit::put(b"tea", b"2")], Durability::Synced)?;
/// assert_eq!(store.get(0, b"tea").unwrap(), b"2");
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<MemoryState>);

impl MemoryStore {
    /// Makes an empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Commits and publishes `edits` as one transaction, and returns the partition's high seqno.
    /// Blocks while another thread is writing.
    ///
    /// # Errors
    ///
    /// If the partition is unavailable, an edit is refused, or another engine has written to the
    /// store. Nothing is written then.
    pub fn write<'a>(
        &self,
        partition: &Partition,
        edits: impl IntoIterator<Item = Edit<'a>>,
        durability: Durability,
    ) -> Result<Seqno, WriteError> {
        let edits = Vec::from_iter(edits);
        let _write_lock = self.0.write_lock.lock();
        let mut transaction = partition.begin()?;
        let stored_high = self.with_partition(partition.id(), |stored| stored.data.high_seqno());
        if stored_high > transaction.last_seqno() {
            return Err(WriteError::NotOwner);
        }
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

    /// Commits without publishing, for a host that runs the [`Transaction`](crate::Transaction)
    /// itself. `changes` must be those that it staged, in order. If the engine writes too, hold a
    /// [`Store::writer`] from `begin` to `publish`.
    pub fn commit(&self, partition: PartitionId, changes: &[Change<'_>], durability: Durability) {
        self.with_partition(partition, |stored| stored.commit(changes, durability));
    }

    /// Returns the value of `key` in the default collection, unless it is absent or deleted.
    pub fn get(&self, partition: PartitionId, key: &[u8]) -> Option<Vec<u8>> {
        self.data(partition).get(key).map(<[u8]>::to_vec)
    }

    /// Calls `visit` for each key that has a value, in key order, as of the start of the call.
    pub fn for_each(&self, partition: PartitionId, visit: impl FnMut(Change<'_>)) {
        self.data(partition).live().for_each(visit);
    }

    /// Returns a separate store that holds only what this one has synced, as a disk would after a
    /// crash. Use it to test how your subscriber handles a rollback.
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
        let mut partitions = self.0.partitions.lock().clone();
        partitions
            .values_mut()
            .for_each(MemoryPartition::lose_unsynced);
        Self(Arc::new(MemoryState {
            partitions: Mutex::new(partitions),
            subscribers: Mutex::new(self.0.subscribers.lock().clone()),
            write_lock: Mutex::default(),
        }))
    }

    fn data(&self, partition: PartitionId) -> PartitionData {
        self.with_partition(partition, |stored| stored.data.clone())
    }

    fn with_partition<T>(
        &self,
        partition: PartitionId,
        work: impl FnOnce(&mut MemoryPartition) -> T,
    ) -> T {
        work(self.0.partitions.lock().entry(partition).or_default())
    }
}

impl Store for MemoryStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        let partitions = self.0.partitions.lock();
        let states = partitions
            .iter()
            .filter_map(|(&id, stored)| Some((id, stored.state.clone()?)));
        Ok(states.collect())
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        for (partition, state) in states {
            self.with_partition(*partition, |stored| stored.state = Some(state.clone()));
        }
        Ok(())
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        Ok(Vec::from_iter(self.0.subscribers.lock().clone()))
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        let mut stored = self.0.subscribers.lock();
        for (number, record) in records {
            match record {
                Some(record) => stored.insert(*number, record.clone()),
                None => stored.remove(number),
            };
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.0
            .partitions
            .lock()
            .values_mut()
            .for_each(MemoryPartition::sync);
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(self.data(partition)))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        Ok(self.with_partition(partition, |stored| stored.data.purge(through)))
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.with_partition(partition, MemoryPartition::clear);
        Ok(())
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(MemoryWriter {
            store: self,
            _write_lock: self.0.write_lock.lock(),
        }))
    }
}

struct MemoryWriter<'a> {
    store: &'a MemoryStore,
    _write_lock: MutexGuard<'a, ()>,
}

impl Writer for MemoryWriter<'_> {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        for update in updates {
            (self.store).with_partition(update.partition, |stored| stored.update(update));
        }
        Ok(())
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.store
            .with_partition(partition, |stored| stored.rewind(bound));
        Ok(())
    }
}

debug_fields!(MemoryStore {});

/// [`MemoryStore::write`] wrote nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The partition does not accept transactions now.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// An edit was refused.
    #[error(transparent)]
    Stage(#[from] StageError),
    /// The store has a change that this engine did not publish, so its next seqno is taken.
    #[error("another engine has written to the store; close one, and open the other again")]
    NotOwner,
}
