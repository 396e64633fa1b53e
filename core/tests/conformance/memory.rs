//! The memory store passes the conformance suite.

use seqfeed::stores::conformance::{
    Duty, Harness, HostRow, PARTITIONS, check_replica, check_store,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{BoxError, Durability, Edit, Partition};

struct InMemory;

impl Harness for InMemory {
    type Store = MemoryStore;

    fn create(&mut self) -> Result<MemoryStore, BoxError> {
        Ok(MemoryStore::new())
    }

    fn commit(
        &mut self,
        store: &MemoryStore,
        partition: &Partition,
        edits: &[Edit<'_>],
    ) -> Result<(), BoxError> {
        store.write(partition, edits.iter().copied(), Durability::Buffered)?;
        Ok(())
    }

    fn rows(&mut self, store: &MemoryStore) -> Result<Vec<HostRow>, BoxError> {
        let mut rows = Vec::new();
        for partition in 0..PARTITIONS {
            store.for_each(partition, |row| {
                rows.push((
                    row.metadata().collection,
                    row.key().into(),
                    row.value().into(),
                ));
            });
        }
        Ok(rows)
    }

    fn reopen(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
        Ok(store)
    }

    fn crash(&mut self, store: MemoryStore) -> Result<MemoryStore, BoxError> {
        Ok(store.after_crash())
    }

    /// A commit to memory cannot fail.
    fn waives(&self, duty: Duty) -> bool {
        duty == Duty::FailedCommit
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
