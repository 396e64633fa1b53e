//! The cluster map: the member nodes, and for each partition its term and who holds it.

use std::collections::BTreeMap;

use crate::change::MAX_PARTITIONS;
use crate::durability::Topology;

/// Stands for a member within one map.
pub type NodeId = u8;

/// The most members that a map has.
pub(super) const MAX_MEMBERS: usize = 128;
/// The most copies that a partition has, which is the longest chain.
pub(super) const MAX_COPIES: usize = 4;

/// What every node of a cluster must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Layout {
    /// How many partitions there are.
    pub partitions: u16,
    /// The code of the partition rule.
    pub rule: u32,
    /// How many copies each partition should have.
    pub copies: u8,
}

/// Whether a node is given partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum MemberState {
    /// The node has its share, even while it is down.
    Serving,
    /// The node gives up each copy once another node has taken its place.
    Draining,
    /// The node is gone for good. It leaves the cluster once no partition names it.
    Retired,
}

/// A node that has joined the cluster, whether or not it is up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// Its name in topologies.
    pub name: String,
    /// Where the others reach it.
    pub address: String,
    /// Where its host answers HTTP, or zero.
    pub http_port: u16,
    /// The process that its appointments are for. A restart ends them all.
    pub instance: u64,
    /// Whether it is given partitions.
    pub state: MemberState,
}

/// Who holds one partition.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Assignment {
    /// No copy has a later term. During a move, this is the term of the destination.
    pub term: u64,
    /// No copy has been appointed in this term yet.
    pub is_vacant: bool,
    /// The partition has never had a full chain, so it has acknowledged no durable write.
    pub is_new: bool,
    /// The nodes whose majority has every durable write. The first is the last to be appointed.
    pub chain: Vec<NodeId>,
    /// The chain that is about to replace it, or empty. Meanwhile a write needs a majority of each.
    pub next: Vec<NodeId>,
    /// The node that the partition is moving to. If it is vacant, that move may have happened.
    pub destination: Option<NodeId>,
    /// The nodes that should hold it, in the order in which they should be active.
    pub target: Vec<NodeId>,
    /// The last term whose appointment accepted a loss. Older histories may be discarded.
    pub loss_term: u64,
}

/// All that the nodes of a cluster agree on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterMap {
    /// Differs from that of every earlier cluster of the same name.
    pub id: u64,
    /// Rises with each change.
    pub version: u64,
    /// What every member must agree on.
    pub layout: Layout,
    /// Every node that an assignment names is among these.
    pub members: BTreeMap<NodeId, Member>,
    /// One for each partition.
    pub assignments: Vec<Assignment>,
}

impl Layout {
    /// Whether a cluster can have this layout.
    pub fn is_valid(&self) -> bool {
        (1..=MAX_PARTITIONS).contains(&self.partitions)
            && (1..=MAX_COPIES).contains(&self.copies.into())
    }
}

impl Assignment {
    /// Returns an assignment that waits for its first appointment, in `term`.
    pub(super) fn vacant(term: u64, holder: NodeId) -> Self {
        Self {
            term,
            is_vacant: true,
            is_new: false,
            chain: vec![holder],
            next: Vec::new(),
            destination: None,
            target: Vec::new(),
            loss_term: 0,
        }
    }

    /// Returns the node that is active, or while the partition is vacant, was last.
    pub fn active(&self) -> NodeId {
        self.chain[0]
    }

    /// Whether `node` must have a copy.
    pub fn includes(&self, node: NodeId) -> bool {
        [&self.chain, &self.next, &self.target]
            .iter()
            .any(|nodes| nodes.contains(&node))
    }

    /// Whether `node` is appointed, or is the destination of a move that is under way.
    pub fn depends_on(&self, node: NodeId) -> bool {
        !self.is_vacant && (self.active() == node || self.destination == Some(node))
    }

    /// Whether a copy is appointed, and no move is under way.
    pub(super) fn is_steady(&self) -> bool {
        !self.is_vacant && self.destination.is_none()
    }

    /// Ends the appointment, and any move or change of chain, by starting a term.
    pub(super) fn vacate(&mut self) {
        (self.term, self.is_vacant) = (self.term.saturating_add(1), true);
        self.next.clear();
    }

    /// Makes `node`, which must be in the chain, the active copy of the current term.
    pub(super) fn appoint(&mut self, node: NodeId) {
        let place = self.chain.iter().position(|&member| member == node);
        self.chain.swap(0, place.expect("it is in the chain"));
        (self.is_vacant, self.destination) = (false, None);
    }

    /// Appoints `node` whatever it lacks. It is then the only copy that is known to have the data.
    pub(super) fn appoint_accepting_loss(&mut self, node: NodeId) {
        (self.chain, self.loss_term) = (vec![node], self.term);
        self.appoint(node);
    }
}

impl ClusterMap {
    /// Returns the member of that name.
    pub fn find(&self, name: &str) -> Option<NodeId> {
        let mut members = self.members.iter();
        members.find_map(|(&id, member)| (member.name == name).then_some(id))
    }

    /// Returns the name of a node that an assignment names.
    pub fn name(&self, node: NodeId) -> &str {
        &self.members[&node].name
    }

    /// Returns the names of `nodes`, in order of name.
    pub(super) fn names(&self, nodes: &[NodeId]) -> Vec<String> {
        let mut names = Vec::from_iter(nodes.iter().map(|&node| self.name(node).to_owned()));
        names.sort_unstable();
        names
    }

    /// Returns a number that rises with each term and each appointment.
    pub fn epoch(&self) -> u64 {
        let steps =
            |it: &Assignment| (it.term.saturating_mul(2)).saturating_add(it.is_steady().into());
        (self.assignments.iter().map(steps)).fold(0, u64::saturating_add)
    }

    /// Returns how many places a chain of `nodes` has. Vacancies keep a majority from shrinking.
    pub(super) fn places(&self, nodes: &[NodeId]) -> usize {
        nodes.len().max(self.layout.copies.into())
    }

    /// Returns the topology that the active copy of `assignment` must have.
    pub(super) fn topology(&self, assignment: &Assignment) -> Topology {
        let named = |nodes: &[NodeId], places| {
            let names = nodes.iter().map(|&node| Some(self.name(node).to_owned()));
            Vec::from_iter(names.chain(std::iter::repeat(None)).take(places))
        };
        let Assignment { chain, next, .. } = assignment;
        // A new partition's chain has one node. A vacancy beside it denies that node a majority, so
        // it acknowledges nothing.
        let places = self.places(chain).max(1 + usize::from(assignment.is_new));
        let mut chains = vec![named(chain, places)];
        chains.extend((!next.is_empty()).then(|| named(next, self.places(next))));
        Topology::try_from(chains).expect("a map has only valid names and chains")
    }
}
