//! The model of etcd: one linearizable store, with revisions, leases and the compare of a swap.

use std::collections::BTreeMap;
use std::sync::Arc;

use seqfeed::cluster::coordinator::{ClusterMap, Registration, Snapshot};

#[derive(Default)]
pub(super) struct Etcd {
    /// All that it holds now. A node has only the snapshot from its last call.
    pub now: Arc<Snapshot>,
    /// The revision at which each registration was last written.
    registered_at: BTreeMap<String, u64>,
    /// The leases that have not ended, each with the node that took it.
    pub leases: BTreeMap<u64, usize>,
    last_lease: u64,
    pub is_down: bool,
}

impl Etcd {
    pub fn map(&self) -> Option<&ClusterMap> {
        self.now.map.as_ref().expect("the map can be read").as_ref()
    }

    fn edit(&mut self) -> &mut Snapshot {
        let now = Arc::make_mut(&mut self.now);
        now.revision += 1;
        now
    }

    pub fn grant(&mut self, node: usize) -> u64 {
        self.last_lease += 1;
        self.leases.insert(self.last_lease, node);
        self.last_lease
    }

    /// Ends every lease of `node` but `spared`, and removes what was registered under them.
    pub fn end_leases(&mut self, node: usize, spared: Option<u64>) {
        (self.leases).retain(|&id, owner| *owner != node || Some(id) == spared);
        let mut live = self.now.live.clone();
        live.retain(|_, it| self.leases.contains_key(&it.lease));
        if live.len() < self.now.live.len() {
            self.edit().live = live;
        }
    }

    /// The name must be free, or be registered under the same lease.
    pub fn register(&mut self, name: &str, node: Registration) {
        self.edit().live.insert(name.to_owned(), node);
        (self.registered_at).insert(name.to_owned(), self.now.revision);
    }

    /// Stores `map`, unless the map has changed or a node has registered since `read`.
    pub fn swap(&mut self, read: &Snapshot, map: &ClusterMap) -> bool {
        let mut names = self.now.live.keys();
        let is_unchanged = self.now.map_revision == read.map_revision
            && self.now.map_revision <= read.revision
            && names.all(|name| self.registered_at[name] <= read.revision);
        if is_unchanged {
            let now = self.edit();
            now.map = ClusterMap::from_bytes(&map.to_bytes()).map(Some);
            now.map_revision = now.revision;
        }
        is_unchanged
    }

    /// Loses every key and lease. A new etcd also counts its revisions from the start.
    pub fn lose_data(&mut self, is_replaced: bool) {
        let revision = if is_replaced {
            0
        } else {
            self.now.revision + 1
        };
        self.now = Arc::new(Snapshot {
            revision,
            ..Snapshot::default()
        });
        self.leases.clear();
    }
}
