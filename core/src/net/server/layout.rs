//! Works out which nodes Couchbase's clients are told of, and which of them hold each partition.
//! `cluster` writes the result as JSON.
//!
//! Clients connect to every node that is listed, and some hold a change back until every listed
//! replica has stored it. So a node that is known to be down is left out, unless a partition has
//! no other active node to name: the Java client fails on a partition with none. The price is that
//! a client cannot find a node that was left out, and is promoted once all the listed ones are gone.

use std::collections::{BTreeMap, BTreeSet};

use super::config::ServerConfig;
use crate::cluster::coordinator::{ClusterMap, NodeId, Snapshot};
use crate::cluster::{Membership, Peer, Role};
use crate::net::connection::is_loopback;
use crate::net::follower::Follower;
use crate::partition::PartitionTable;

/// The indexes of a partition's active node and of its replicas.
type Chain = [i16; MAX_COPIES];
/// Clients allow three replicas.
const MAX_COPIES: usize = 4;
const NOWHERE: i16 = -1;
/// The index of this node, in a manual cluster.
const HERE: i16 = 0;
/// What one term adds to an epoch. It is more than the roles of all partitions add, at 2 each.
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
    /// How many places of each chain are sent. A replica that is down still counts, because go-dcp
    /// exits if a chain gets shorter.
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
    /// Returns the layout of a node with no coordinator, which knows only what its own copies do.
    ///
    /// Such nodes may disagree, so the epoch ranks what each knows. It rises with any partition's
    /// term. Within the same terms, an active copy adds 2, and a replica that streams from an active
    /// copy adds 1. Any other copy adds nothing, since it can only guess which node is active.
    pub(super) fn of_node(table: &PartitionTable, server: &ServerConfig) -> Self {
        let missing = missing_replicas(table, &server.name);
        let follower = server.follower.as_ref();
        // A replica on another machine may listen only on its own loopback, which no client reaches.
        let is_on_loopback = follower
            .and_then(Follower::own_address)
            .is_some_and(is_loopback);
        let is_reachable =
            |address: &str| !missing.contains(address) && (is_on_loopback || !is_loopback(address));
        let here = ListedNode {
            address: None,
            http_port: server.http_port,
            is_here: true,
        };
        let mut layout = Self {
            nodes: vec![here],
            ..Self::default()
        };
        for partition in 0..table.count() {
            let (epoch, replication) = (table.epoch(partition), table.replication(partition));
            let follows = follower.is_some() && epoch.state.role.follows();
            let streams_from_active = replication.with_copies(|membership, stream, _| {
                let source = membership.source.as_deref().filter(|_| follows);
                let active = source.map_or(HERE, |source| layout.index_of(source));
                let own = (source.is_some() && is_member(membership, &server.name)).then_some(HERE);
                let others =
                    || other_members(membership, &server.name).filter(|&it| Some(it) != source);
                let copies = 1 + own.iter().len() + others().count();
                layout.copies = layout.copies.max(copies.min(MAX_COPIES));
                let others = others().filter(|&address| is_reachable(address));
                let others = others.map(|address| layout.index_of(address));
                let chain = chain_of([active].into_iter().chain(own).chain(others));
                layout.chains.push(chain);
                source.is_some() && stream.is_some_and(|stream| stream.is_active)
            });
            let certainty = match epoch.role() {
                Some(Role::Active) => 2,
                _ => streams_from_active.into(),
            };
            let rank = epoch.state.history_term.saturating_mul(TERM_WEIGHT);
            layout.epoch = layout.epoch.saturating_add(rank).saturating_add(certainty);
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

/// With a topology, the operator decides which replicas clients must reach and wait for.
fn is_member(membership: &Membership, name: &str) -> bool {
    membership.topology.is_none() || membership.is_in_chain(name)
}

/// Returns the addresses of a partition's copies, except that of the node `name`.
fn other_members<'a>(membership: &'a Membership, name: &'a str) -> impl Iterator<Item = &'a str> {
    let is_other = move |peer: &&Peer| peer.name != name && is_member(membership, &peer.name);
    (membership.peers.iter().filter(is_other)).map(|peer| peer.address.as_str())
}

/// Returns the addresses of the nodes that should replicate an active copy of the node `name`, but
/// have no stream to or from that node.
fn missing_replicas(table: &PartitionTable, name: &str) -> BTreeSet<String> {
    let (mut expected, mut streaming) = (BTreeSet::new(), BTreeSet::new());
    let add = |set: &mut BTreeSet<String>, address: &str| {
        if !set.contains(address) {
            set.insert(address.to_owned());
        }
    };
    for partition in 0..table.count() {
        let is_active = table.epoch(partition).role() == Some(Role::Active);
        let replication = table.replication(partition);
        replication.with_copies(|membership, stream, replicas| {
            let replicas = replicas.iter().filter(|replica| replica.streams > 0);
            let replicas = replicas.filter_map(|replica| membership.address_of(&replica.name));
            let source = membership.source.as_deref().filter(|_| stream.is_some());
            for address in replicas.chain(source) {
                add(&mut streaming, address);
            }
            if is_active {
                other_members(membership, name).for_each(|address| add(&mut expected, address));
            }
        });
    }
    &expected - &streaming
}
