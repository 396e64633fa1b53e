//! A set of keys, each in its collection.

use foldhash::{HashMap, HashSet};

/// Nested, so that a borrowed key can be looked up.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeySet(HashMap<u32, HashSet<Box<[u8]>>>);

impl KeySet {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, collection: u32, key: &[u8]) -> bool {
        self.0
            .get(&collection)
            .is_some_and(|keys| keys.contains(key))
    }

    pub(crate) fn insert(&mut self, collection: u32, key: &[u8]) {
        self.0.entry(collection).or_default().insert(key.into());
    }

    pub(crate) fn remove(&mut self, collection: u32, key: &[u8]) {
        if self
            .0
            .get_mut(&collection)
            .is_some_and(|keys| keys.remove(key) && keys.is_empty())
        {
            self.0.remove(&collection);
        }
    }
}
