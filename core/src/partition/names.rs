//! The names under which replicas stream from an engine.
//!
//! Acknowledgements count by name. So one name belongs to one process at a time, or a copy of a
//! replica's files could acknowledge writes that the replica itself never gets.

use std::collections::BTreeMap;

use super::table::PartitionTable;
use crate::sync::Arc;

/// How many connections claim each name, by their engine's instance and whether they were refused.
#[derive(Debug, Default)]
pub(super) struct Names(BTreeMap<Key, usize>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    name: String,
    instance: u64,
    is_refused: bool,
}

/// One connection's claim to a name. Dropping it gives the name up.
#[derive(Debug)]
pub(crate) struct NameClaim {
    table: Arc<PartitionTable>,
    key: Key,
}

impl NameClaim {
    /// `instance` is zero for a stock DCP peer. A claim that is refused is still listed, so that
    /// the node can report it.
    pub(crate) fn new(table: &Arc<PartitionTable>, name: &str, instance: u64) -> Self {
        let Names(claims) = &mut *table.names.lock();
        let is_rival = |it: &Key| it.name == name && it.instance != instance && !it.is_refused;
        let key = Key {
            name: name.to_owned(),
            instance,
            is_refused: claims.keys().any(is_rival),
        };
        *claims.entry(key.clone()).or_default() += 1;
        let table = Arc::clone(table);
        Self { table, key }
    }

    pub(crate) fn is_for(&self, name: &str) -> bool {
        self.key.name == name
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.key.is_refused
    }
}

impl Drop for NameClaim {
    fn drop(&mut self) {
        let Names(claims) = &mut *self.table.names.lock();
        match claims.get_mut(&self.key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(claims.remove(&self.key)),
        }
    }
}

#[cfg(feature = "net")]
impl PartitionTable {
    /// The names that a second process is trying to stream under.
    pub(crate) fn contested_names(&self) -> Vec<String> {
        let Names(claims) = &*self.names.lock();
        let refused = claims.keys().filter(|key| key.is_refused);
        let mut names = Vec::from_iter(refused.map(|key| key.name.clone()));
        names.dedup();
        names
    }
}
