//! The memory store passes the conformance suite.

use seqfeed::stores::conformance::{Harness, check_replica, check_store};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{BoxError, Change, Durability, PartitionId};

struct InMemory;

impl Harness for InMemory {
    type Store = MemoryStore;

    fn create(&mut self) -> Result<MemoryStore, BoxError> {
        Ok(MemoryStore::new())
    }

    fn commit(
        &mut self,
        store: &MemoryStore,
        partition: PartitionId,
        changes: &[Change<'_>],
    ) -> Result<(), BoxError> {
        store.commit(partition, changes, Durability::Buffered);
        Ok(())
    }

    fn reopen(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
        Ok(store)
    }

    fn crash(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
        Ok(store.after_crash())
    }
}

#[test]
fn the_memory_store_is_a_store() {
    check_store(&mut InMemory).unwrap();
}

#[test]
fn the_memory_store_is_a_replica() {
    check_replica(&mut InMemory).unwrap();
}
