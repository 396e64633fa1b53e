//! Finds what is wrong with a cluster, and with this node's copies, for `status` and `/health`.

use std::collections::BTreeSet;

use super::context::{Coordinator, MapView};
use super::error::Standby;
use super::map::{MemberState, NodeId};
use super::problem::ClusterProblem;
use super::registry::Registry;
use crate::change::PartitionId;
use crate::cluster::{Report, Role};

/// Whether the copy counts towards a majority, and may still lack what was written before it started.
fn is_starting(view: &MapView, partition: PartitionId, copy: &Report) -> bool {
    view.assignment(partition).chain.contains(&view.own)
        && !copy.is_active()
        && !(copy.is_witness && copy.is_whole())
}

impl Coordinator {
    /// Returns the worst problem of each partition that has one. `copies` are this node's reports of
    /// all partitions.
    ///
    /// # Errors
    ///
    /// If this node takes no part in the cluster.
    pub fn problems(
        &self,
        registry: &impl Registry,
        copies: &[Report],
    ) -> Result<Vec<(PartitionId, ClusterProblem)>, Standby> {
        let view = self.view(registry)?;
        let is_ready = |(partition, copy): (_, &Report)| !is_starting(&view, partition, copy);
        self.memory.lock().has_caught_up |= (0..).zip(copies).all(is_ready);
        let problem = |(partition, copy)| Some((partition, self.problem(&view, partition, copy)?));
        Ok((0..).zip(copies).filter_map(problem).collect())
    }

    fn problem(
        &self,
        view: &MapView,
        partition: PartitionId,
        copy: &Report,
    ) -> Option<ClusterProblem> {
        let (map, assignment) = (view.map(), view.assignment(partition));
        let (chain, is_held) = (&assignment.chain, assignment.includes(view.own));
        let down = Vec::from_iter(chain.iter().copied().filter(|&it| view.live(it).is_none()));
        let majority = map.places(chain) / 2 + 1;
        let serving = (map.members.values()).filter(|it| it.state == MemberState::Serving);
        let members = |nodes: &[NodeId]| BTreeSet::from_iter(nodes.iter().copied());
        // A drained node stays a replica for as long as no other node can take its place.
        let is_balanced = assignment.target.first() == chain.first()
            && members(chain).is_superset(&members(&assignment.target))
            && chain.len() <= map.layout.copies.into();
        Some(if !copy.is_open {
            ClusterProblem::OutOfService
        } else if assignment.is_new {
            ClusterProblem::New
        } else if assignment.is_vacant {
            match self.memory.lock().awaited.get(&partition) {
                _ if down.len() >= majority.min(chain.len()) => {
                    ClusterProblem::WaitingFor(view.map().names(&down))
                }
                Some((term, problem)) if *term == assignment.term => problem.clone(),
                _ => ClusterProblem::Electing,
            }
        } else if chain.len() < majority && serving.count() < majority {
            ClusterProblem::TooFewNodes
        } else if chain.len() < majority {
            let absent = (assignment.target.iter().copied()).filter(|node| !chain.contains(node));
            ClusterProblem::NoMajority(view.map().names(&Vec::from_iter(absent)))
        } else if chain.len() - down.len() < majority {
            ClusterProblem::NoMajority(view.map().names(&down))
        } else if is_starting(view, partition, copy) && !self.memory.lock().has_caught_up {
            ClusterProblem::Starting
        } else if let Some(&node) = down.first() {
            ClusterProblem::CopyDown(map.name(node).to_owned())
        } else if is_held && copy.role() == Some(Role::Replica) && copy.stream.is_none() {
            ClusterProblem::NoStream
        } else if is_held && !copy.is_active() && copy.high < copy.state.whole_at {
            ClusterProblem::CatchingUp
        } else if !copy.absent_replicas().is_empty() {
            ClusterProblem::ReplicaAbsent
        } else if chain.len() < map.layout.copies.into() {
            ClusterProblem::TooFewCopies
        } else if !is_balanced || !assignment.next.is_empty() || !assignment.is_steady() {
            ClusterProblem::Rebalancing
        } else if !is_held && copy.has_data() {
            ClusterProblem::NotCleared
        } else {
            return None;
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Seqno;
    use crate::cluster::SourceStream;
    use crate::cluster::coordinator::fixture::*;

    #[test]
    fn a_restarted_node_is_starting_until_it_has_caught_up_once() {
        let mut replica = copy(Role::Replica, 5);
        replica.stream = Some(SourceStream {
            instance: 1,
            is_active: true,
        });
        let node = Fixture::new(steady_map(), 1, [0, 1, 2].map(|id| (id, replica.clone())));
        for (is_witness, whole_at, expected) in [
            (false, 5, Some(ClusterProblem::Starting)),
            (true, 9, Some(ClusterProblem::Starting)),
            (true, 5, None),
            (false, 9, Some(ClusterProblem::CatchingUp)),
        ] {
            (replica.is_witness, replica.state.whole_at) = (is_witness, Seqno(whole_at));
            let problems = node
                .coordinator
                .problems(&node, std::slice::from_ref(&replica));
            assert_eq!(problems.unwrap().pop().map(|(_, it)| it), expected);
        }
    }
}
