//! What a coordinator needs of etcd: the map, the nodes that hold a lease, and a compare-and-swap.

use std::collections::BTreeMap;

use super::map::{ClusterMap, Layout};
use crate::cluster::Report;
use crate::encoding::DecodeError;
use crate::sync::Arc;

/// What a node says of itself, for as long as its lease lasts. One name has one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Registration {
    /// The id of its lease. A node that has lost its registration takes a new one.
    pub lease: u64,
    /// Where the others reach it.
    pub address: String,
    /// Where its host answers HTTP, or zero.
    pub http_port: u16,
    /// Its process, as in its reports.
    pub instance: u64,
    /// The layout that it was started with.
    pub layout: Layout,
    /// Whether any of its copies has a history, or it has been a member since it started.
    pub has_data: bool,
    /// Whether it is handing its partitions over, in order to stop.
    pub is_stopping: bool,
}

impl Report {
    /// Whether the copy counts for [`Registration::has_data`].
    pub fn has_data(&self) -> bool {
        self.is_partial || !(self.is_new() || self.is_unused())
    }
}

/// All that the registry held at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Rises with each change to the registry, unless that loses its data.
    pub revision: u64,
    /// The revision at which the map was last written, or zero if there is none.
    pub map_revision: u64,
    /// The map, once the cluster has formed.
    pub map: Result<Option<ClusterMap>, DecodeError>,
    /// The nodes that hold a lease, by name.
    pub live: BTreeMap<String, Registration>,
}

impl Default for Snapshot {
    fn default() -> Self {
        Self {
            revision: 0,
            map_revision: 0,
            map: Ok(None),
            live: BTreeMap::new(),
        }
    }
}

/// The registry did not answer, for this reason. A swap may happen all the same, even later.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RegistryError(pub String);

/// A linearizable store for one cluster. Whoever implements it also keeps this node's lease.
pub trait Registry {
    /// Returns the snapshot from the last call that succeeded. It never goes back to an earlier one.
    fn latest(&self) -> Arc<Snapshot>;

    /// Takes a new snapshot.
    fn refresh(&self) -> impl Future<Output = Result<(), RegistryError>>;

    /// Stores `map`, unless the map has changed or a node has registered since `read`. Returns
    /// whether it did. Either way, it then takes a new snapshot.
    fn swap(
        &self,
        read: &Snapshot,
        map: &ClusterMap,
    ) -> impl Future<Output = Result<bool, RegistryError>>;
}
