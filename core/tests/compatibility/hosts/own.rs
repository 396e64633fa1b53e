//! A host's own store, which keeps the engine's states and records as opaque bytes.

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine, PartitionId, Seqno, Store, Update, partition_of};

use super::host::{Host, PARTITIONS, Table};
use crate::feeds::{Feed, Rows, Seen};
use crate::files::NamedBytes;
use crate::support::{Call, Fault, SpyStore};

pub struct OwnStore {
    engine: Engine,
    pub store: SpyStore,
}

/// Returns the states, records and named subscribers that an engine has saved in `store`.
pub fn saved_by(store: &MemoryStore) -> NamedBytes {
    let mut saved = NamedBytes::new();
    for (partition, state) in store.load_state().unwrap() {
        saved.insert(format!("{partition} state"), state);
        for (key, record) in store.view(partition).unwrap().records().unwrap() {
            saved.insert(format!("{partition} record {key}"), record);
        }
    }
    for (number, record) in store.load_subscribers().unwrap() {
        saved.insert(format!("subscriber {number}"), record);
    }
    saved
}

/// Builds a store from what an engine has `saved`, and the host's own part: the changes, in order,
/// and each partition's high seqno.
pub fn restore(saved: &NamedBytes, changes: &[Seen], highs: &[(PartitionId, u64)]) -> SpyStore {
    let store = SpyStore::default();
    for &(partition, high) in highs {
        let changes = changes.iter().filter(|seen| seen.partition == partition);
        let changes = Vec::from_iter(changes.map(|seen| {
            let edit = Edit::new(seen.op, &seen.key, &seen.value);
            edit.with_metadata(seen.metadata).at(seen.seqno)
        }));
        let mut update = Update::new(partition, &changes);
        update.high_seqno = Seqno(high);
        let prefix = format!("{partition} record ");
        update
            .records
            .extend(saved.iter().filter_map(|(name, record)| {
                let key = name.strip_prefix(&prefix)?.parse().unwrap();
                Some((key, Some(record.clone())))
            }));
        store.data.writer().unwrap().commit(&[update]).unwrap();
        let state = saved[&format!("{partition} state")].clone();
        store.data.save_state(&[(partition, state)]).unwrap();
    }
    let subscribers = Vec::from_iter(saved.iter().filter_map(|(name, record)| {
        let number = name.strip_prefix("subscriber ")?.parse().unwrap();
        Some((number, Some(record.clone())))
    }));
    store.data.save_subscribers(&subscribers).unwrap();
    store
}

impl OwnStore {
    pub fn open(store: SpyStore, config: Config) -> Self {
        let engine = Engine::open(store.clone(), config).unwrap();
        Self { engine, store }
    }
}

impl Feed for OwnStore {
    fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl Host for OwnStore {
    const LISTS_COLLECTIONS: bool = false;

    fn create(config: Config) -> Self {
        Self::open(SpyStore::default(), config)
    }

    fn reopen(self, config: Config) -> Self {
        drop(self.engine);
        Self::open(self.store, config)
    }

    fn write(&self, edits: &[Edit<'_>]) {
        for &edit in edits {
            let id = partition_of(edit.at(Seqno::ZERO).key(), PARTITIONS);
            let partition = self.engine.partition(id).unwrap();
            let written = (self.store.data).write(&partition, [edit], Durability::Synced);
            written.unwrap();
        }
    }

    fn create_table(&self, (name, id): Table) {
        self.engine.create_collection(id, name).unwrap();
    }

    fn drop_table(&self, (_, id): Table) {
        self.engine.drop_collection(id).unwrap();
    }

    fn begin_to_delete(&self, partition: PartitionId) {
        self.store.inject(Call::Clear, Fault::Error);
        self.engine.delete_partition(partition).unwrap_err();
        self.store.heal();
    }

    fn rows(&self, (_, id): Table) -> Rows {
        let all = self.store.state(&self.engine).into_iter();
        all.filter_map(|((_, collection, key), value)| (collection == id).then_some((key, value)))
            .collect()
    }
}
