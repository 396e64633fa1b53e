//! A cluster as one of its nodes sees it. The server encodes it as JSON, and a client decodes it.

use serde::{Deserialize, Serialize};

use crate::cluster::coordinator::{MemberState, Snapshot};

/// A cluster on etcd, as one of its nodes last saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's name.
    pub name: String,
    /// How many copies each partition should have.
    pub copies: u8,
    /// Its members, and the other nodes that hold a lease.
    pub nodes: Vec<MemberStatus>,
    /// One for each partition, or none until the cluster has formed.
    pub partitions: Vec<Placement>,
    /// What the node's health reports, for people. It may quote a peer's text.
    pub problems: Vec<String>,
}

/// One node of a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The node's name.
    pub name: String,
    /// Where the others reach it.
    pub address: String,
    /// Whether it holds a lease.
    pub is_up: bool,
    /// `None` if it is not a member.
    pub state: Option<MemberState>,
}

/// Which nodes hold one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    /// The partition's latest term.
    pub term: u64,
    /// The node that is appointed, or `None` while the partition waits.
    pub active: Option<String>,
    /// The nodes that count towards its majority, with that one.
    pub copies: Vec<String>,
}

impl ClusterStatus {
    pub(in crate::net) fn new(
        (name, copies): (&str, u8),
        snapshot: &Snapshot,
        problems: Vec<String>,
    ) -> Self {
        let (mut nodes, mut partitions) = (Vec::new(), Vec::new());
        if let Ok(Some(map)) = &snapshot.map {
            nodes.extend(map.members.iter().map(|(&id, member)| MemberStatus {
                name: member.name.clone(),
                address: member.address.clone(),
                is_up: map.registration(id, &snapshot.live).is_some(),
                state: Some(member.state),
            }));
            let name = |&node: &_| map.name(node).to_owned();
            partitions.extend(map.assignments.iter().map(|it| {
                let joining = it.next.iter().filter(|node| !it.chain.contains(node));
                Placement {
                    term: it.term,
                    active: (!it.is_vacant).then(|| name(&it.active())),
                    copies: it.chain.iter().chain(joining).map(name).collect(),
                }
            }));
        }
        for (name, node) in &snapshot.live {
            if nodes.iter().all(|known| known.name != *name) {
                nodes.push(MemberStatus {
                    name: name.clone(),
                    address: node.address.clone(),
                    is_up: true,
                    state: None,
                });
            }
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Self {
            name: name.to_owned(),
            copies,
            nodes,
            partitions,
            problems,
        }
    }
}
