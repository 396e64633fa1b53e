//! The registry: the changes to the map, and the maps that a node may still take to be the latest.

use super::copy::{CopyRef, name};
use super::shared::{Shared, cached};
use crate::cluster::coordinator::membership::{LiveNodes, sample_nodes};
use crate::cluster::coordinator::{Assignment, ClusterMap, NodeId};

pub(super) type MapRef = Shared<ClusterMap>;

/// A set of nodes, with a bit for each.
pub(super) type NodeSet = u8;

pub(super) fn has(set: NodeSet, node: NodeId) -> bool {
    (set >> node) & 1 == 1
}

impl MapRef {
    pub(super) fn assignment(&self) -> &Assignment {
        &self.assignments[0]
    }

    pub(super) fn with(self, assignment: Assignment) -> Self {
        Shared::new(ClusterMap {
            assignments: vec![assignment],
            ..ClusterMap::clone(&self)
        })
    }

    /// Returns a lease for each process that the map knows.
    pub(super) fn leases(self) -> LiveNodes {
        let mut live = sample_nodes(self.members.len() as u8, self.layout);
        for (node, member) in live.values_mut().zip(self.members.values()) {
            node.instance = member.instance;
        }
        live
    }
}

cached! {
    /// Whether the map has the process that holds `copy`. If not, that process takes no part.
    pub(super) fn knows(map: MapRef, copy: CopyRef) -> bool {
        map.members[&copy.node].instance == copy.report.instance
    }
}

/// A change to the map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum MapEdit {
    /// A lease is lost, or a copy resigns.
    Vacate,
    /// As `Vacate`, but the next chain replaces the chain. Only a weakened rule does this.
    VacateOnNextChain,
    /// A node registers the process of that instance.
    Register(NodeId, u64),
    Retarget(&'static [NodeId]),
    /// A duty has read the first map, and wants the assignment of the second.
    Swap(MapRef, MapRef),
}

cached! {
    /// Returns the map after `edit`, or `None` if the edit is refused.
    pub(super) fn edited_map(map: MapRef, edit: MapEdit) -> Option<MapRef> {
        let mut new = ClusterMap::clone(&map);
        let assignment = &mut new.assignments[0];
        match edit {
            MapEdit::Vacate => assignment.vacate(),
            MapEdit::VacateOnNextChain => {
                if !assignment.next.is_empty() {
                    assignment.chain.clone_from(&assignment.next);
                }
                assignment.vacate();
            }
            MapEdit::Register(node, instance) => {
                let mut live = map.leases();
                live.get_mut(&name(node))?.instance = instance;
                new.update_members(&live);
            }
            MapEdit::Retarget(target) => assignment.target = target.to_vec(),
            MapEdit::Swap(read, wanted) => {
                let is_same = |node| read.members[node].instance == map.members[node].instance;
                let has_restarted = !wanted.assignment().chain.iter().all(is_same);
                if assignment != read.assignment() || has_restarted {
                    return None;
                }
                assignment.clone_from(wanted.assignment());
            }
        }
        Some(Shared::new(new))
    }
}

/// The last map that a node has acted on, and each later one. The node may act on any of them, and
/// never again on an earlier one.
#[derive(Debug)]
pub(super) struct Views {
    pub(super) map: MapRef,
    pub(super) later: Option<Shared<Views>>,
}

cached! {
    /// Returns `views` with `map` at their end.
    pub(super) fn with_view(views: Option<Shared<Views>>, map: MapRef) -> Shared<Views> {
        Shared::new(match views {
            None => Views { map, later: None },
            Some(views) => Views { map: views.map, later: Some(with_view(views.later, map)) },
        })
    }
}

cached! {
    /// Drops the oldest views for as long as the node of `copy` would refuse to act on them.
    pub(super) fn usable_views(views: Shared<Views>, copy: CopyRef) -> Shared<Views> {
        match views.later {
            Some(later) if !is_usable(views.map, copy) => usable_views(later, copy),
            _ => views,
        }
    }
}

/// A node does not act on a map that lacks its process, or the term of its copy.
pub(super) fn is_usable(map: MapRef, copy: CopyRef) -> bool {
    knows(map, copy) && !(copy.report.has_data() && copy.report.state.term > map.assignment().term)
}
