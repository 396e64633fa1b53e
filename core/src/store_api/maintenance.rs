//! What a store that keeps its own tables tells the engine: its collections, and its background work.

use std::time::Duration;

use crate::change::PartitionId;

/// What one call of [`Store::maintain`](super::Store::maintain) has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Maintenance {
    /// Some work, and there may be more.
    Worked,
    /// Nothing. The store will call the waker when there is more. With a time, call it again by then.
    Idle(Option<Duration>),
    /// It has found that these keys of a replica, each with its collection, are not as their source
    /// sent them. The engine fetches them again, and [repairs](super::Writer::repair) the partition.
    Refetch(PartitionId, Vec<(u32, Vec<u8>)>),
}

/// A collection that a store has a table for. See [`Store::collections`](super::Store::collections).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreCollection {
    pub(crate) id: u32,
    pub(crate) name: String,
    pub(crate) is_dropped: bool,
}

impl StoreCollection {
    /// `is_dropped` says that some partition has dropped it, so that the others must too.
    pub fn new(id: u32, name: impl Into<String>, is_dropped: bool) -> Self {
        let name = name.into();
        Self {
            id,
            name,
            is_dropped,
        }
    }
}
