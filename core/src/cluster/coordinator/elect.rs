//! The duty that fills a vacant partition. Each member reads the others' reports once all are
//! sealed, and the one that finds itself the best copy records its own appointment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::context::{Coordinator, MapView, Progress};
use super::error::RequestError;
use super::map::{Assignment, ClusterMap, NodeId};
use super::membership::LiveNodes;
use super::problem::ClusterProblem;
use super::registry::Registry;
use crate::change::PartitionId;
use crate::cluster::commands::Transport;
use crate::cluster::compare::{are_related, held_through, lacks_changes};
use crate::cluster::election::keeps_names;
use crate::cluster::{BranchOrigin, Report};

/// Returns the nodes that may be appointed, with the preferred one first.
pub(super) fn candidates(assignment: &Assignment) -> Vec<NodeId> {
    let mut nodes = vec![assignment.active()];
    for &node in assignment.target.iter().chain(&assignment.chain) {
        let is_eligible = assignment.is_new || assignment.chain.contains(&node);
        nodes.extend((is_eligible && !nodes.contains(&node)).then_some(node));
    }
    nodes
}

/// Whether `holder` has every write that `copy` knows to be committed, or that loss is accepted.
pub(super) fn has_commits_of(holder: &Report, copy: &Report, assignment: &Assignment) -> bool {
    copy.committed <= held_through(holder, copy) || copy.state.history_term < assignment.loss_term
}

/// The reports of a vacant partition's candidates.
pub(super) struct Election<'a> {
    pub(super) map: &'a ClusterMap,
    pub(super) live: &'a LiveNodes,
    pub(super) assignment: &'a Assignment,
    pub(super) reports: Vec<(NodeId, &'a Report)>,
}

impl<'a> Election<'a> {
    /// Returns the assignment with the best copy appointed, or why there is none.
    pub(super) fn decide(&self) -> Result<Assignment, ClusterProblem> {
        let mut nodes = candidates(self.assignment);
        // A node with a lease may be serving reads, and may have what a restored copy has lost.
        let is_due = |&node: &NodeId| {
            let is_out_of_service = self.report(node).is_some_and(|copy| !copy.is_open);
            let is_live = self.map.registration(node, self.live).is_some();
            is_live && !is_out_of_service && self.sealed(node).is_none()
        };
        let due = Vec::from_iter(nodes.iter().copied().filter(is_due));
        if !due.is_empty() {
            return Err(ClusterProblem::Unsealed(self.map.names(&due)));
        }
        let is_stopping = |node| self.map.is_stopping(node, self.live);
        let names = |node| self.sealed(node).map(|copy| copy.membership.names.held);
        nodes.sort_by_key(|&node| (Reverse(names(node)), is_stopping(node)));
        let first = |qualifies: fn(&Self, &Report) -> bool| {
            let mut nodes = nodes.iter().copied();
            nodes.find(|&node| self.sealed(node).is_some_and(|copy| qualifies(self, copy)))
        };
        let mut assignment = self.assignment.clone();
        if assignment.is_new {
            assignment.appoint_accepting_loss(first(|_, _| true).ok_or(ClusterProblem::New)?);
            return Ok(assignment);
        }
        let winner = first(Self::covers_a_quorum).or_else(|| first(Self::covers_the_last_active));
        nodes.retain(|&node| self.informed(node).is_none());
        assignment.appoint(winner.ok_or_else(|| match nodes.is_empty() {
            true => ClusterProblem::NoneQualifies,
            false => ClusterProblem::WaitingFor(self.map.names(&nodes)),
        })?);
        Ok(assignment)
    }

    /// Whether named subscribers may resume on `winner`. A new partition has given them nothing.
    fn keeps_names(&self, winner: NodeId) -> bool {
        let may_resume = |copy| keeps_names(copy, self.related(copy));
        self.assignment.is_new || self.sealed(winner).is_some_and(may_resume)
    }

    fn report(&self, node: NodeId) -> Option<&'a Report> {
        let found = self.reports.iter().find(|(from, _)| *from == node);
        found.map(|(_, report)| *report)
    }

    /// Returns the node's report, if it can acknowledge nothing more of an earlier term.
    pub(super) fn sealed(&self, node: NodeId) -> Option<&'a Report> {
        let is_sealed = |copy: &&Report| copy.state.term >= self.assignment.term;
        self.report(node)
            .filter(|copy| copy.is_open)
            .filter(is_sealed)
    }

    /// Returns the node's sealed report, if that shows all that the node has ever acknowledged.
    fn informed(&self, node: NodeId) -> Option<&'a Report> {
        self.sealed(node).filter(|copy| {
            copy.knows_whole_at()
                && copy.has_data()
                && copy.state.origin != BranchOrigin::AdoptedFromReplicas
        })
    }

    /// As `informed`, if the node also shares a history with `candidate`.
    fn witness(&self, node: NodeId, candidate: &Report) -> Option<&'a Report> {
        self.informed(node)
            .filter(|copy| are_related(candidate, copy))
    }

    /// Returns the sealed copies of the chain that share a history with `candidate`.
    fn related(&self, candidate: &'a Report) -> impl Iterator<Item = &'a Report> {
        let sealed = (self.assignment.chain.iter()).filter_map(|&node| self.sealed(node));
        sealed.filter(|copy| are_related(candidate, copy))
    }

    fn is_eligible(&self, candidate: &Report) -> bool {
        let mut others = self.related(candidate);
        candidate.is_whole()
            && candidate.has_data()
            && candidate.state.history_term >= self.assignment.loss_term
            && others.all(|copy| has_commits_of(candidate, copy, self.assignment))
    }

    /// Whether `candidate` has all that the others have, and every majority includes one of those.
    fn covers_a_quorum(&self, candidate: &Report) -> bool {
        let chain = &self.assignment.chain;
        let silent = chain
            .iter()
            .filter(|&&it| self.witness(it, candidate).is_none());
        self.is_eligible(candidate)
            && silent.count() <= self.map.places(chain) / 2
            && (self.related(candidate)).all(|copy| !lacks_changes(candidate, copy))
    }

    /// Every durable write is on the copy that acknowledged it. That copy may be a restored backup,
    /// so it alone is believed only once every other has shown that it knows no better.
    fn covers_the_last_active(&self, candidate: &Report) -> bool {
        let Assignment {
            chain, destination, ..
        } = self.assignment;
        let is_covered = |&node: &NodeId| {
            (self.witness(node, candidate)).is_some_and(|copy| !lacks_changes(candidate, copy))
        };
        self.is_eligible(candidate)
            && chain.iter().all(|&node| self.sealed(node).is_some())
            && chain[..1].iter().chain(destination).all(is_covered)
    }
}

impl MapView {
    pub(super) fn election<'a>(
        &'a self,
        partition: PartitionId,
        reports: &'a BTreeMap<(PartitionId, NodeId), Report>,
    ) -> Election<'a> {
        let reports = reports.range((partition, 0)..=(partition, NodeId::MAX));
        Election {
            map: self.map(),
            live: &self.snapshot.live,
            assignment: self.assignment(partition),
            reports: reports.map(|(&(_, node), report)| (node, report)).collect(),
        }
    }
}

impl Coordinator {
    pub(super) async fn elect(
        &self,
        transport: &impl Transport,
        registry: &impl Registry,
    ) -> Result<Progress, RequestError> {
        let view = self.view(registry)?;
        let vacant = view.partitions(|it| it.is_vacant && candidates(it).contains(&view.own));
        let wanted = vacant.iter().flat_map(|&partition| {
            let nodes = candidates(view.assignment(partition));
            nodes.into_iter().map(move |node| (partition, node))
        });
        let reports = view.reports(transport, Vec::from_iter(wanted)).await;
        let (mut won, mut awaited) = (Vec::new(), BTreeMap::new());
        for &partition in &vacant {
            let election = view.election(partition, &reports);
            let term = election.assignment.term;
            match election.decide() {
                Ok(new) if new.active() == view.own => {
                    if election.keeps_names(view.own) {
                        self.memory.lock().keeps_names.insert(partition, term);
                    }
                    won.push((partition, new));
                }
                Ok(_) => {}
                Err(why) => drop(awaited.insert(partition, (term, why))),
            }
        }
        self.memory.lock().awaited = awaited;
        let has_swapped = self.replace(registry, &view, won).await?;
        Ok(Progress::of(has_swapped, !vacant.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::coordinator::fixture::*;

    /// Returns the node that is appointed, of those that have `reports`.
    fn winner(map: ClusterMap, reports: [(NodeId, Report); 2]) -> Option<NodeId> {
        let node = Fixture::new(map, 1, reports);
        let view = node.coordinator.view(&node).unwrap();
        let reports = finish(view.reports(&node, [(0, 1), (0, 2)]));
        Some(view.election(0, &reports).decide().ok()?.active())
    }

    #[test]
    fn a_history_from_before_an_accepted_loss_is_not_eligible() {
        for (loss_term, history_terms, expected) in [
            (0, [TERM - 1, TERM - 1], Some(1)),
            (TERM, [TERM - 1, TERM - 1], None),
            (TERM, [TERM - 1, TERM], Some(2)),
        ] {
            let (mut map, mut reports) = (vacant_map(), [(1, sealed(5)), (2, sealed(5))]);
            map.assignments[0].loss_term = loss_term;
            for ((_, copy), term) in reports.iter_mut().zip(history_terms) {
                copy.state.history_term = term;
            }
            assert_eq!(winner(map, reports), expected, "{history_terms:?}");
        }
    }

    #[test]
    fn of_equal_copies_the_one_with_the_newest_names_is_appointed() {
        let mut newer = sealed(5);
        newer.membership.names.held = newer.membership.names.held.next(TERM);
        assert_eq!(winner(vacant_map(), [(1, sealed(5)), (2, newer)]), Some(2));
    }
}
