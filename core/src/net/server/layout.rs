//! Works out which nodes Couchbase's clients are told of, and which of them hold each partition.
//! `cluster` writes the result as JSON.
//!
//! Clients connect to every node that is listed, and some hold a change back until every listed
//! replica has stored it. So a node that is known to be down is left out, unless a partition has
//! no other active node to name: the Java client fails on a partition with none.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::coordinator::{ClusterMap, NodeId, Snapshot};
use crate::cluster::{Membership, ReplicaStream, Role};
use crate::partition::PartitionTable;

/// The indexes of a partition's active node and of its replicas. Clients allow three replicas.
pub(super) type Chain = [i16; 4];
pub(super) const NOWHERE: i16 = -1;
/// The index of this node, in a manual cluster.
const HERE: i16 = 0;
/// What one term adds to an epoch. It outweighs the certainty of all partitions together.
const TERM_WEIGHT: u64 = 4096;

#[derive(Default, PartialEq, Eq)]
pub(super) struct ClientLayout {
    /// Clients keep the config with the highest epoch, from whichever node, and among those the
    /// one with the highest revision.
    pub(super) epoch: u64,
    pub(super) nodes: Vec<ListedNode>,
    /// The addresses of the members that are left out. Only our own clients read them.
    pub(super) absent: Vec<String>,
    pub(super) chains: Vec<Chain>,
    /// How many places of each chain are sent.
    pub(super) copies: usize,
}

#[derive(PartialEq, Eq)]
pub(super) struct ListedNode {
    /// `None` stands for the address that the client has connected to.
    pub(super) address: Option<String>,
    /// The port of its host's own HTTP server, if that is advertised.
    pub(super) http_port: Option<u16>,
    pub(super) is_here: bool,
}

fn chain_of(nodes: impl IntoIterator<Item = i16>) -> Chain {
    let mut nodes = nodes.into_iter();
    std::array::from_fn(|_| nodes.next().unwrap_or(NOWHERE))
}

impl ClientLayout {
    /// Returns the layout of a node with no coordinator, which knows only itself, its sources and
    /// the replicas that stream from it.
    ///
    /// Such nodes may disagree, so the epoch ranks what each knows. It rises with any partition's
    /// term. Within the same terms, an active copy counts for more than a replica of one, and that
    /// for more than a copy that can only guess.
    pub(super) fn of_node(table: &PartitionTable, follows: bool, http_port: Option<u16>) -> Self {
        let here = ListedNode {
            address: None,
            http_port,
            is_here: true,
        };
        let mut layout = Self {
            nodes: vec![here],
            ..Self::default()
        };
        for partition in 0..table.count() {
            let epoch = table.epoch(partition);
            let replication = table.replication(partition);
            let (chain, certainty) = replication.with_copies(|membership, stream, replicas| {
                if epoch.role() == Some(Role::Active) {
                    let replicas = listed_replicas(membership, replicas);
                    let replicas = replicas.map(|address| layout.index_of(address));
                    return (chain_of([HERE].into_iter().chain(replicas)), 2);
                }
                let source = membership.source.as_deref();
                let Some(source) = source.filter(|_| follows && epoch.state.role.follows()) else {
                    return (chain_of([HERE]), 0);
                };
                let is_certain = stream.is_some_and(|stream| stream.is_active);
                (chain_of([layout.index_of(source), HERE]), is_certain.into())
            });
            let rank =
                (epoch.state.history_term.saturating_mul(TERM_WEIGHT)).saturating_add(certainty);
            layout.epoch = layout.epoch.saturating_add(rank);
            let copies = chain.iter().filter(|&&node| node != NOWHERE).count();
            layout.copies = layout.copies.max(copies);
            layout.chains.push(chain);
        }
        layout
    }

    /// Returns the index of the other node at `address`, which it lists if need be.
    fn index_of(&mut self, address: &str) -> i16 {
        let is_it = |node: &ListedNode| node.address.as_deref() == Some(address);
        let index = self.nodes.iter().position(is_it).unwrap_or_else(|| {
            self.nodes.push(ListedNode {
                address: Some(address.to_owned()),
                http_port: None,
                is_here: false,
            });
            self.nodes.len() - 1
        });
        index as i16
    }

    /// Returns the layout of a cluster on etcd, as the node `name` has it in `snapshot`.
    pub(super) fn of_cluster(map: &ClusterMap, snapshot: &Snapshot, name: &str) -> Self {
        let is_up = |id: &NodeId| map.registration(*id, &snapshot.live).is_some();
        let up = BTreeSet::from_iter(map.members.keys().copied().filter(is_up));
        let active = BTreeSet::from_iter(map.assignments.iter().map(|it| it.active()));
        let mut layout = Self {
            epoch: map.epoch(),
            copies: map.layout.copies.into(),
            ..Self::default()
        };
        let mut indexes = BTreeMap::new();
        for (id, member) in &map.members {
            let is_here = member.name == name;
            if !(is_here || up.contains(id) || active.contains(id)) {
                layout.absent.push(member.address.clone());
                continue;
            }
            indexes.insert(id, layout.nodes.len() as i16);
            layout.nodes.push(ListedNode {
                address: Some(member.address.clone()),
                http_port: Some(member.http_port).filter(|&port| port != 0),
                is_here,
            });
        }
        layout
            .chains
            .extend(map.assignments.iter().map(|assignment| {
                let replicas = assignment.chain[1..].iter().filter(|id| up.contains(id));
                let nodes = assignment.chain[..1].iter().chain(replicas);
                chain_of(nodes.map(|id| indexes[id]))
            }));
        layout
    }
}

/// Returns the addresses of the replicas that have a stream. If there is a topology, the others
/// are left out, so that the operator decides which nodes clients must reach and wait for.
fn listed_replicas<'a>(
    membership: &'a Membership,
    replicas: &'a [ReplicaStream],
) -> impl Iterator<Item = &'a str> {
    let is_listed = |replica: &&ReplicaStream| {
        replica.streams > 0
            && (membership.topology.is_none() || membership.is_in_chain(&replica.name))
    };
    (replicas.iter().filter(is_listed)).filter_map(|replica| membership.address_of(&replica.name))
}
