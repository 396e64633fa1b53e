//! The safety rules of the cluster's simulation, checked as nodes and the map change. The checks use
//! the writes that each store really holds, never what the code under test reports.
//!
//! 1. An acknowledged durable write is on the active copy of every later term, and no copy discards
//!    it for a source that lacks it. It is synced on a majority when it is acknowledged, and on a
//!    majority of each chain that replaces another. Only an accepted loss excuses that, or a store
//!    that was restored from a backup. A wiped store excuses nothing, unless etcd then loses its
//!    data too.
//! 2. No two copies are active in one term.
//! 3. A node that may serve, under a lease that has not ended, has no copy that is active in a term
//!    which another has replaced. No such node is retired or removed.
//!
//! [`convergence`](super::convergence) checks rules 4 and 5.

use std::collections::{BTreeMap, BTreeSet};

use seqfeed::PartitionId;
use seqfeed::cluster::coordinator::{ClusterMap, MemberState, NodeId};

use super::World;
use super::jobs::JobKind;
use super::tracer::RarePath;
use crate::common::disk::{Rewind, WriteIds};
use crate::common::nodes::node_at;
use crate::common::writes::WriteId;

/// Events of this run that no software can make up for. Each relaxes some of the checks.
#[derive(Default)]
pub(super) struct Exemptions {
    /// A store has been wiped or restored, or lost with its node.
    pub has_lost_a_store: bool,
    /// A store has been restored, so its copies deny writes that they have acknowledged.
    pub has_restored: bool,
    pub has_lost_etcd: bool,
    /// etcd has lost its data after a store was lost, so nothing may show the last terms.
    pub has_lost_terms: bool,
    /// etcd has no map, and some node has data.
    pub awaits_adoption: bool,
}

/// What has happened to one partition.
#[derive(Clone, Default)]
pub(super) struct History {
    /// The node that has been active in each term.
    active: BTreeMap<u64, usize>,
    /// The terms for which a loss is accepted. The next copy to become active may lack any write.
    accepted: BTreeSet<u64>,
    /// The last term whose active copy was allowed to lack writes.
    pub last_loss: u64,
    has_failed_over: bool,
}

impl History {
    pub fn last_term(&self) -> u64 {
        self.active.last_key_value().map_or(0, |(&term, _)| term)
    }

    pub fn has_begun(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn accept_loss(&mut self, term: u64) {
        self.accepted.insert(term);
    }

    /// Whether a loss has been accepted for a copy that then never became active.
    pub fn has_unused_acceptance(&self) -> bool {
        self.accepted.last() > Some(&self.last_term())
    }
}

pub(super) fn nodes_of(map: &ClusterMap, members: &[NodeId]) -> Vec<usize> {
    Vec::from_iter(members.iter().map(|id| node_at(&map.members[id].address)))
}

impl World<'_> {
    /// Returns the acknowledged writes that must never be lost.
    pub(super) fn durable_writes(&self, partition: PartitionId) -> impl Iterator<Item = WriteId> {
        let Exemptions {
            has_restored,
            has_lost_terms,
            ..
        } = self.exemptions;
        (0..self.writes.len()).filter(move |&id| {
            let write = &self.writes[id];
            let is_excused =
                write.is_given_up || has_lost_terms || (has_restored && write.is_left_behind);
            write.partition == partition && write.is_acknowledged && !is_excused
        })
    }

    pub(super) fn check_activation(&mut self, node: usize, partition: PartitionId) {
        let term = self.info(node, partition).unwrap().term;
        let is_rival = |other| other != node && self.is_active(other, partition);
        (self.tracer).count_if(RarePath::TwoActive, (0..self.nodes.len()).any(is_rival));
        let history = &mut self.histories[usize::from(partition)];
        let previous = history.active.range(..term).next_back();
        let accepted = history.accepted.range(..=term).next_back();
        let accepts_loss = accepted > previous.map(|(term, _)| term);
        if accepts_loss {
            history.last_loss = history.last_loss.max(term);
        }
        let other = history.active.insert(term, node).unwrap_or(node);
        assert!(
            other == node || self.exemptions.has_lost_terms,
            "rule 2: n{node} and n{other} are both active in term {term}"
        );
        let held = self.nodes[node].disk.held(partition).all();
        for (id, write) in self.writes.iter_mut().enumerate() {
            if write.partition == partition && write.term <= term && !held.contains(&id) {
                write.is_left_behind = true;
                write.is_given_up |= accepts_loss;
                (self.tracer).count_if(
                    RarePath::WriteGivenUp,
                    accepts_loss && write.is_acknowledged,
                );
            }
        }
        let is_missing = |&id: &WriteId| self.writes[id].is_left_behind;
        let missing = Vec::from_iter(self.durable_writes(partition).filter(is_missing));
        assert!(
            missing.is_empty(),
            "rule 1: n{node} becomes active without the acknowledged {missing:?}"
        );
        (0..self.nodes.len()).for_each(|node| self.check_serving(node));
    }

    pub(super) fn check_acknowledgement(&mut self, node: usize, id: WriteId) {
        let partition = self.writes[id].partition;
        let has_failed_over = self.histories[usize::from(partition)].has_failed_over;
        (self.tracer).count_if(RarePath::AcknowledgedAfterFailover, has_failed_over);
        if self.is_manual || !self.durable_writes(partition).any(|it| it == id) {
            return;
        }
        assert!(
            !self.writes[id].is_left_behind,
            "rule 1: n{node} acknowledges #{id}, which a later active copy lacks"
        );
        let synced =
            Vec::from_iter((0..self.nodes.len()).map(|node| self.synced_on(node, partition)));
        let count = synced.iter().filter(|held| held.contains(&id)).count();
        assert!(
            count > usize::from(self.layout.copies) / 2,
            "rule 1: n{node} acknowledges #{id}, which only {count} have synced"
        );
        let Some(map) = self.etcd.map() else { return };
        let assignment = &map.assignments[usize::from(partition)];
        (self.tracer).count_if(RarePath::AcknowledgedInChange, !assignment.next.is_empty());
        // An acceptance or an adoption may have given the partition to another copy since.
        let accepted = self.histories[usize::from(partition)].accepted.last();
        if accepted <= Some(&self.writes[id].term) && !self.exemptions.has_restored {
            self.check_chain_holds(map, partition, [id].into_iter());
        }
    }

    /// Returns what the node has synced, or has had and removed. Other checks cover the removal.
    fn synced_on(&self, node: usize, partition: PartitionId) -> WriteIds {
        let node = &self.nodes[node];
        &node.disk.synced_copy().held(partition).all() | &node.removed
    }

    /// Every election must hear from a copy that has each of `writes`.
    fn check_chain_holds(
        &self,
        map: &ClusterMap,
        partition: PartitionId,
        writes: impl Iterator<Item = WriteId>,
    ) {
        let chain = nodes_of(map, &map.assignments[usize::from(partition)].chain);
        let synced = Vec::from_iter(chain.iter().map(|&node| self.synced_on(node, partition)));
        let places = chain.len().max(self.layout.copies.into());
        for id in writes {
            let count = synced.iter().filter(|held| held.contains(&id)).count();
            assert!(
                count == chain.len() || count > places / 2,
                "rule 1: only {count} of the chain {chain:?} have synced the acknowledged #{id}"
            );
        }
    }

    pub(super) fn check_serving(&self, node: usize) {
        let Some(process) = self.nodes[node].process.as_ref() else {
            return;
        };
        let is_serving = process.lease.is_some_and(|lease| {
            lease.is_current
                && self.etcd.leases.contains_key(&lease.id)
                && process.shared.coordinator.may_serve(lease.id)
        });
        for partition in (0..self.layout.partitions).filter(|_| is_serving) {
            let term = process.infos[usize::from(partition)].term;
            let last = self.histories[usize::from(partition)].last_term();
            assert!(
                !self.is_active(node, partition) || term >= last || self.exemptions.has_lost_terms,
                "rule 3: n{node} serves p{partition} in term {term}, after term {last} has begun"
            );
        }
    }

    /// Returns the acknowledged writes that a rewind has removed, with no loss accepted.
    fn record_rewind(&mut self, node: usize, rewind: &Rewind) -> Vec<WriteId> {
        let lost = &rewind.before.all() - &self.nodes[node].disk.held(rewind.partition).all();
        self.nodes[node].removed.extend(&lost);
        let must_stay = |&id: &WriteId| {
            let write = &self.writes[id];
            // After a restore, only a copy that has the commit can know of the acknowledgement.
            let is_unknown = self.exemptions.has_restored
                && write.is_left_behind
                && !rewind.before.values.contains(&id);
            write.is_acknowledged
                && !write.is_given_up
                && !is_unknown
                && !self.exemptions.has_lost_terms
        };
        lost.into_iter().filter(must_stay).collect()
    }

    pub(super) fn check_rollback(&mut self, node: usize, rewind: &Rewind) {
        let mut lost = self.record_rewind(node, rewind);
        let sources = &self.nodes[node].process.as_ref().unwrap().sources;
        let is_lacking = |id: &WriteId| {
            sources
                .iter()
                .all(|(_, it)| !it.monitor().ever_held.contains(id))
        };
        (self.tracer).count_if(
            RarePath::RolledBack,
            rewind.before.all().iter().any(is_lacking),
        );
        lost.retain(is_lacking);
        assert!(
            lost.is_empty(),
            "rule 1: n{node} discards the acknowledged {lost:?}, which its source lacks"
        );
    }

    pub(super) fn check_clearing(&mut self, node: usize, rewind: &Rewind) {
        self.tracer.count(RarePath::Cleared);
        let partition = rewind.partition;
        let is_in_chain = |map: &ClusterMap| {
            nodes_of(map, &map.assignments[usize::from(partition)].chain).contains(&node)
        };
        let is_in_chain = self.etcd.map().is_some_and(is_in_chain);
        for id in self.record_rewind(node, rewind) {
            assert!(
                !is_in_chain,
                "rule 1: n{node} clears #{id}, and is in the chain"
            );
            let write = &self.writes[id];
            let is_elsewhere =
                (self.nodes.iter()).any(|it| it.disk.held(partition).all().contains(&id));
            // The active copy may have been wiped since it showed that it had the write.
            assert!(
                is_elsewhere || (write.was_wiped && !write.is_left_behind),
                "rule 1: n{node} clears the last copy of the acknowledged #{id}"
            );
        }
    }

    /// Checks a map that etcd has just stored, for a job of that `kind`.
    pub(super) fn check_swap(
        &mut self,
        kind: JobKind,
        before: Option<&ClusterMap>,
        map: &ClusterMap,
    ) {
        let Some(before) = before else {
            return self.check_first_map(kind, map);
        };
        for (id, member) in &before.members {
            let state = map.members.get(id).map(|it| it.state);
            let is_retired =
                state == Some(MemberState::Retired) && member.state != MemberState::Retired;
            assert!(
                !(is_retired || state.is_none()) || !self.etcd.now.live.contains_key(&member.name),
                "rule 3: {} is retired or removed while it holds a lease",
                member.name
            );
            self.tracer.count_if(RarePath::Retired, state.is_none());
            self.nodes[node_at(&member.address)].was_left_out |= state.is_none();
        }
        for (partition, (old, new)) in (0..).zip(before.assignments.iter().zip(&map.assignments)) {
            let history = &mut self.histories[usize::from(partition)];
            let is_elected = old.is_vacant && !old.is_new && !new.is_vacant;
            let is_accepted = is_elected && kind == JobKind::AcceptLoss;
            if is_accepted {
                history.accept_loss(new.term);
            }
            history.has_failed_over |= is_elected;
            let is_finished = !old.next.is_empty() && old.next == new.chain;
            let is_cancelled = !old.next.is_empty() && new.next.is_empty() && !is_finished;
            let has_failed = old.destination.is_some() && !old.is_vacant && new.is_vacant;
            self.tracer.count_if(RarePath::LossAccepted, is_accepted);
            self.tracer.count_if(
                RarePath::Elected,
                is_elected && !is_accepted && old.active() != new.active(),
            );
            self.tracer
                .count_if(RarePath::ChainReplaced, is_finished && !old.is_new);
            self.tracer
                .count_if(RarePath::ChangeCancelled, is_cancelled);
            self.tracer.count_if(RarePath::MoveFailed, has_failed);
            if is_finished {
                self.check_chain_holds(map, partition, self.durable_writes(partition));
            }
        }
    }

    fn check_first_map(&mut self, kind: JobKind, map: &ClusterMap) {
        let JobKind::Adopt { accepts_loss } = kind else {
            let has_data = self.etcd.now.live.values().any(|node| node.has_data);
            return assert!(
                !has_data,
                "rule 1: an empty cluster forms beside a node with data"
            );
        };
        let exemptions = &mut self.exemptions;
        self.tracer.count(if exemptions.has_lost_etcd {
            RarePath::Readopted
        } else {
            RarePath::Adopted
        });
        exemptions.awaits_adoption = false;
        for node in self.nodes_where(|node| self.nodes[node].exists && !self.is_registered(node)) {
            self.nodes[node].was_left_out = true;
        }
        for (history, assignment) in self.histories.iter_mut().zip(&map.assignments) {
            if accepts_loss {
                history.accept_loss(assignment.term);
            }
        }
    }
}
