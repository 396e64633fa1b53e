//! A set of keys, each in its collection. The engine tracks the keys of open prepares in one.

use foldhash::{HashMap, HashSet};

/// The map is nested so that a borrowed key can be looked up. No inner set is ever empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeySet(HashMap<u32, HashSet<Box<[u8]>>>);

impl KeySet {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, collection: u32, key: &[u8]) -> bool {
        matches!(self.0.get(&collection), Some(keys) if keys.contains(key))
    }

    pub(crate) fn in_collection(&self, collection: u32) -> impl Iterator<Item = &[u8]> {
        self.0
            .get(&collection)
            .into_iter()
            .flatten()
            .map(|key| &**key)
    }

    pub(crate) fn insert(&mut self, collection: u32, key: &[u8]) {
        self.0.entry(collection).or_default().insert(key.into());
    }

    pub(crate) fn remove(&mut self, collection: u32, key: &[u8]) {
        if let Some(keys) = self.0.get_mut(&collection)
            && keys.remove(key)
            && keys.is_empty()
        {
            self.0.remove(&collection);
        }
    }
}
