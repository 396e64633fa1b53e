//! Puts arbitrary engine records in a store, for the `saved_bytes` target. Only an engine can
//! create an [`Update`], so this makes an engine write one, through a store that swaps its records.

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{BoxError, Engine, PartitionId, Seqno, Store, Update, View, Writer};

use crate::node;

pub fn inject_records(store: &MemoryStore, records: Vec<(u64, Vec<u8>)>) {
    let swapper = RecordSwapper {
        store: store.clone(),
        records,
    };
    let (engine, _background) = Engine::open_unthreaded(swapper, node::config(500)).unwrap();
    engine.create_collection(8, "unused").unwrap();
}

struct RecordSwapper {
    store: MemoryStore,
    records: Vec<(u64, Vec<u8>)>,
}

impl Store for RecordSwapper {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.store.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.store.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.store.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        self.store.view(partition)
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.store.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.store.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        Ok(Box::new(self))
    }
}

impl Writer for &RecordSwapper {
    fn commit(&mut self, updates: &[Update<'_>]) -> Result<(), BoxError> {
        let mut update = updates[0].clone();
        let records = self.records.iter().cloned();
        update.records = Vec::from_iter(records.map(|(key, bytes)| (key, Some(bytes))));
        self.store.writer()?.commit(&[update])
    }

    fn rewind(&mut self, partition: PartitionId, bound: Seqno) -> Result<(), BoxError> {
        self.store.writer()?.rewind(partition, bound)
    }
}
