//! A store that keeps everything in memory: for tests, caches, and as an example.
//!
//! ```
//! use seqfeed::stores::memory::MemoryStore;
//! use seqfeed::{Config, Durability, Edit, Engine, Event, Request};
//!
//! let store = MemoryStore::new();
//! let engine = Engine::open(store.clone(), Config::new())?;
//! store.write(&engine.partition(0)?, [Edit::put(b"a", b"1")], Durability::Synced)?;
//!
//! let mut feed = engine.subscribe(Request::from_start())?;
//! let Some(Event::Batch(batch)) = feed.recv()? else { panic!("a change was written") };
//! assert_eq!(batch.changes().next().unwrap().value(), b"1");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Bound;

use rpds::RedBlackTreeMapSync as Map;

use crate::change::{Change, CollectionChange, Edit, Metadata, Op, PartitionId, Seqno};
use crate::partition::{Durability, Partition, StageError, Unavailable};
use crate::store::{BoxError, Chunk, Scanned, Store, Update, View, Writer};
use crate::sync::{Arc, Mutex, MutexGuard};

/// How many of the engine's last consistent updates a replica can go back to without being emptied.
const REWIND_POINTS: usize = 16;

/// A collection and a key.
type Key = (u32, Arc<[u8]>);

struct Version {
    op: Op,
    key: Arc<[u8]>,
    value: Box<[u8]>,
    metadata: Metadata,
}

impl Version {
    fn at(&self, seqno: Seqno) -> Change<'_> {
        let edit = Edit::new(self.op, &self.key, &self.value);
        edit.with_metadata(self.metadata).at(seqno)
    }
}

/// The maps are persistent, so a view is a copy that costs nothing and holds up no writer.
#[derive(Clone, Default)]
struct Data {
    by_seqno: Map<Seqno, Version>,
    by_key: Map<Key, Seqno>,
    records: Map<u64, Vec<u8>>,
    high: Seqno,
    purged: Seqno,
}

impl Data {
    fn apply(&mut self, change: Change<'_>) {
        let key: Key = (change.metadata().collection, change.key().into());
        if let Some(superseded) = self.by_key.get(&key) {
            self.by_seqno.remove_mut(superseded);
        }
        let version = Version {
            op: change.op(),
            key: Arc::clone(&key.1),
            value: change.value().into(),
            metadata: change.metadata(),
        };
        self.by_seqno.insert_mut(change.seqno(), version);
        self.by_key.insert_mut(key, change.seqno());
        self.high = change.seqno();
    }

    fn update(&mut self, update: &Update<'_>) {
        update.changes.iter().for_each(|&change| self.apply(change));
        for change in &update.collections {
            if let &CollectionChange::Dropped { id } = change {
                let keys = self.by_key.clone();
                for (key, seqno) in keys
                    .range((id, Arc::default())..)
                    .take_while(|(key, _)| key.0 == id)
                {
                    self.by_key.remove_mut(key);
                    self.by_seqno.remove_mut(seqno);
                }
            }
        }
        for (key, record) in &update.records {
            match record {
                Some(record) => self.records.insert_mut(*key, record.clone()),
                None => _ = self.records.remove_mut(key),
            }
        }
        self.high = update.high_seqno;
    }
}

impl View for Data {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        for (&seqno, version) in self
            .by_seqno
            .range((Bound::Excluded(after), Bound::Unbounded))
        {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(version.at(seqno));
        }
        Ok(Scanned::All)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        Ok(self
            .records
            .iter()
            .map(|(&key, record)| (key, record.clone()))
            .collect())
    }
}

#[derive(Clone, Default)]
struct Slot {
    data: Data,
    /// What a crash would leave, if that is not `data`.
    synced: Option<Data>,
    rewind_points: VecDeque<Data>,
    state: Option<Vec<u8>>,
}

impl Slot {
    /// The data, to be changed in a way that a crash would undo.
    fn buffered(&mut self) -> &mut Data {
        self.synced.get_or_insert_with(|| self.data.clone());
        &mut self.data
    }
}

#[derive(Default)]
struct Shared {
    slots: Mutex<BTreeMap<PartitionId, Slot>>,
    /// Orders `write` and the engine's own writes.
    writer: Mutex<()>,
}

/// A [`Store`] in memory. Clones share their data.
///
/// It remembers what has been synced, so that a test can [crash](Self::after_crash) it.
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
        self.with_slot(partition, |slot| {
            let data = match durability {
                Durability::Synced => {
                    slot.synced = None;
                    &mut slot.data
                }
                Durability::Buffered => slot.buffered(),
            };
            changes.iter().for_each(|&change| data.apply(change));
        });
    }

    /// The value of `key` in the default collection, unless it is absent or deleted.
    pub fn get(&self, partition: PartitionId, key: &[u8]) -> Option<Vec<u8>> {
        let data = self.with_slot(partition, |slot| slot.data.clone());
        let version = data.by_seqno.get(data.by_key.get(&(0, key.into()))?)?;
        (!version.op.is_tombstone()).then(|| version.value.to_vec())
    }

    /// Shows `visit` each key that has a value, in key order, as of the start of the call.
    pub fn for_each(&self, partition: PartitionId, mut visit: impl FnMut(Change<'_>)) {
        let data = self.with_slot(partition, |slot| slot.data.clone());
        let versions = data
            .by_key
            .values()
            .map(|seqno| data.by_seqno[seqno].at(*seqno));
        versions
            .filter(|change| !change.op().is_tombstone())
            .for_each(&mut visit);
    }

    /// A separate store that holds only what this one has synced.
    #[must_use]
    pub fn after_crash(&self) -> Self {
        let mut slots = self.0.slots.lock().clone();
        for slot in slots.values_mut() {
            if let Some(synced) = slot.synced.take() {
                slot.data = synced;
                slot.rewind_points.clear();
            }
        }
        Self(Arc::new(Shared {
            slots: Mutex::new(slots),
            writer: Mutex::default(),
        }))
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
        self.0
            .slots
            .lock()
            .values_mut()
            .for_each(|slot| slot.synced = None);
        Ok(())
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(
            self.with_slot(partition, |slot| slot.data.clone()),
        ))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        Ok(self.with_slot(partition, |Slot { data, .. }| {
            for (seqno, version) in data.by_seqno.clone().range(..=through) {
                if version.op.is_tombstone() {
                    data.by_key
                        .remove_mut(&(version.metadata.collection, Arc::clone(&version.key)));
                    data.by_seqno.remove_mut(seqno);
                    data.purged = data.purged.max(*seqno);
                }
            }
            data.purged
        }))
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.with_slot(partition, |slot| {
            (slot.data, slot.synced, slot.rewind_points) = Default::default()
        });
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
            self.store.with_slot(update.partition, |slot| {
                slot.buffered().update(update);
                if update.consistent {
                    slot.rewind_points.push_front(slot.data.clone());
                    slot.rewind_points.truncate(REWIND_POINTS);
                }
            });
        }
        Ok(())
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.store.with_slot(partition, |slot| {
            slot.rewind_points.retain(|point| point.high <= bound);
            *slot.buffered() = slot.rewind_points.front().cloned().unwrap_or_default();
        });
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
