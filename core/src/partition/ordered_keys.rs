//! Finding a locked key by its table's order, for prepares and for the redb adapter.
//!
//! The engine locks a key's bytes, in one partition. But a typed table may treat different bytes as
//! the same key, and those may belong to any partition.

use std::cmp::Ordering;

use super::engine_write::WriteState;

/// Compares two keys of one table. Both must be of its type.
pub(crate) type KeyOrder = fn(&[u8], &[u8]) -> Ordering;

/// Keys of one collection, no two of which are equal.
pub(crate) struct OrderedKeys {
    order: KeyOrder,
    keys: Vec<Box<[u8]>>,
}

impl OrderedKeys {
    /// The keys that have an open prepare.
    pub(super) fn prepared(states: &[WriteState], collection: u32, order: KeyOrder) -> Self {
        let sets = states
            .iter()
            .map(|state| state.engine_records.prepared_keys());
        let keys = sets.flat_map(|keys| keys.in_collection(collection));
        let mut keys: Vec<Box<[u8]>> = keys.map(Into::into).collect();
        keys.sort_unstable_by(|left, right| order(left, right));
        keys.dedup_by(|left, right| order(left, right).is_eq());
        Self { order, keys }
    }

    fn search(&self, key: &[u8]) -> Result<usize, usize> {
        self.keys.binary_search_by(|other| (self.order)(other, key))
    }

    /// The key that equals `key`.
    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        Some(&self.keys[self.search(key).ok()?])
    }

    pub(super) fn insert(&mut self, key: &[u8]) {
        if let Err(index) = self.search(key) {
            self.keys.insert(index, key.into());
        }
    }
}
