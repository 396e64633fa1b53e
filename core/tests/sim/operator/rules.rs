//! The safety rules of the operator's simulation, checked as nodes change. The checks use the
//! writes that each store really holds, never what the code under test reports.
//!
//! 1. No copy discards an acknowledged write that its source lacks, unless that loss was accepted
//!    for this copy. It discards plain writes only for a source that has replaced it.
//! 2. Whatever a copy discards is first handed to the host.
//! 3. Two copies are active at once only if they could not reach or did not know of each other, and
//!    a copy grants a term once.
//! 4. Rules 1 and 2 are checked at every rewind, whatever led to it.
//! 5. A copy that is not whole, or is behind one that answered, is not promoted, healthy or read to
//!    its end.
//!
//! [`decisions`](super::decisions) checks single steps of commands, and
//! [`convergence`](super::convergence) checks rule 6: commands end, and finish their work.

use std::collections::BTreeSet;

use seqfeed::cluster::problem;
use seqfeed::{PartitionId, PartitionInfo, Request, Role};

use super::World;
use super::commands::CommandKind;
use super::node::{NODES, Node, RecentSource};
use super::tracer::RarePath;
use super::writes::ClientWrite;
use crate::common::disk::Rewind;
use crate::common::links::Route;
use crate::common::writes::WriteId;

/// Events of this run that no software can make up for. Each relaxes some of the checks.
#[derive(Default)]
pub(super) struct Exemptions {
    pub has_cut: bool,
    /// A node has been restored, wiped or cloned.
    pub has_replaced_dir: bool,
    /// A node has joined late, so some of the others may not know of it.
    pub has_late_joiner: bool,
    /// The operator has changed a topology, and some copy may not have received it.
    pub has_changed_chain: bool,
    pub has_accepted_loss: bool,
    /// A copy has become active without a branch on which another was active, or without a prepare
    /// that a replica holds.
    pub has_diverged: bool,
    /// A crash has taken changes that other copies may have, or know of.
    pub has_lost_tail: bool,
}

impl Exemptions {
    fn allow_two_active(&self) -> bool {
        self.has_cut || self.allow_unknown_nodes()
    }

    pub fn allow_unknown_nodes(&self) -> bool {
        self.has_replaced_dir || self.has_late_joiner || self.has_accepted_loss
    }

    pub fn allow_divergence(&self) -> bool {
        self.has_diverged || self.has_replaced_dir || self.has_accepted_loss || self.has_lost_tail
    }

    fn allow_a_missing_write(&self) -> bool {
        self.has_replaced_dir || self.has_changed_chain || self.has_accepted_loss
    }
}

pub(super) fn are_related(one: &PartitionInfo, other: &PartitionInfo) -> bool {
    !branches(one).is_disjoint(&branches(other))
}

/// Returns the names in all chains of the copy's topology, in order.
pub(super) fn members(info: &PartitionInfo) -> Vec<&str> {
    let chains = info.topology.iter().flat_map(|topology| topology.chains());
    chains.flatten().flatten().map(String::as_str).collect()
}

pub(super) fn branches(info: &PartitionInfo) -> BTreeSet<u64> {
    info.failover_log.iter().map(|branch| branch.uuid).collect()
}

impl World<'_> {
    /// Records the state of a source to which a replica has just connected.
    pub(super) fn record_source(&mut self, (replica, source): Route) {
        let known = (0..self.partitions).flat_map(|id| branches(self.info(source, id).unwrap()));
        let disk = self.nodes[source].dir.disk.clone();
        let active = (0..self.partitions).filter(|&id| self.role(source, id) == Some(Role::Active));
        let entry = RecentSource {
            node: source,
            branches: known.collect(),
            initial_values: active.flat_map(|id| disk.held(id).values).collect(),
            disk,
        };
        (self.nodes[replica].process.as_mut().unwrap().recent_sources).push(entry);
    }

    /// Checks a copy that has changed, and updates what the other checks know of its history.
    pub(super) fn record_history(
        &mut self,
        node: usize,
        partition: PartitionId,
        before: &PartitionInfo,
        info: &PartitionInfo,
    ) {
        self.check_term(node, partition, before, info);
        if info.role == Some(Role::Replica) && info.topology != before.topology {
            self.check_new_chain(node, partition, info);
        }
        let processes = self.nodes.iter_mut().flat_map(|node| &mut node.process);
        let sources = processes.flat_map(|process| &mut process.recent_sources);
        for source in sources.filter(|source| source.node == node) {
            source.branches.extend(branches(info));
            if info.role != Some(Role::Active) {
                source.initial_values.clear();
            }
        }
        let node = &mut self.nodes[node];
        let (dir, process) = (&mut node.dir, node.process.as_mut().unwrap());
        if info.role != Some(Role::Replica) || info.failover_log != before.failover_log {
            dir.never_used.remove(&partition);
        }
        let follows = matches!(info.role, Some(Role::Replica | Role::Pending));
        if follows && info.failover_log != before.failover_log {
            if !are_related(before, info) {
                // The terms that the copy has granted belonged to another history.
                process.granted.retain(|&(id, _)| id != partition);
            }
            dir.authored
                .retain(|&id| self.writes[id].partition != partition);
            // A new replica needs the writes that all of its sources had when it connected.
            let had = process
                .recent_sources
                .iter()
                .map(|s| s.initial_values.clone());
            let mut needed = had.reduce(|a, b| &a & &b).unwrap_or_default();
            needed.retain(|&id| self.writes[id].partition == partition);
            match dir.initial_copies.get_mut(&partition) {
                Some(initial_copy @ None) => *initial_copy = Some(needed),
                _ => drop(dir.initial_copies.remove(&partition)),
            }
        }
    }

    /// A copy's term never falls below one that it has granted.
    fn check_term(
        &self,
        node: usize,
        partition: PartitionId,
        before: &PartitionInfo,
        info: &PartitionInfo,
    ) {
        let granted = &self.process(node).granted;
        let later = granted.range((partition, info.term + 1)..(partition + 1, 0));
        assert!(
            later.count() == 0 || !are_related(before, info),
            "rule 3: n{node} goes back to term {}",
            info.term
        );
    }

    /// A replica may be promoted under its new chain, so it needs the writes of the old one.
    fn check_new_chain(&self, node: usize, partition: PartitionId, info: &PartitionInfo) {
        let first_set = (self.chains.iter()).find(|(set, _)| Some(set) == info.topology.as_ref());
        let Some((_, earlier)) = first_set else {
            return;
        };
        let process = self.process(node);
        let has_written = |source: &RecentSource, id: WriteId| {
            let there = self.info(source.node, partition);
            there.is_some_and(|info| info.failover_log[0].uuid == self.writes[id].branch)
                && self.nodes[source.node].dir.authored.contains(&id)
        };
        let held = self.held(node, partition).all();
        let is_missing = |id: &&WriteId| {
            (process.recent_sources.iter()).all(|source| has_written(source, **id))
                && self.writes[**id].partition == partition
                && !held.contains(id)
        };
        let missing = Vec::from_iter(earlier.iter().filter(is_missing));
        assert!(
            missing.is_empty() || !info.is_whole(),
            "rule 5: n{node} is whole in a new chain, without {missing:?}"
        );
    }

    pub(super) fn check_activation(
        &mut self,
        node: usize,
        partition: PartitionId,
        before: &PartitionInfo,
        by: Option<&CommandKind>,
    ) {
        self.tracer.count(match by {
            Some(CommandKind::ForcePromote) => RarePath::PromotedAcceptingLoss,
            Some(CommandKind::Promote(_)) => RarePath::Promoted,
            Some(_) => RarePath::Confirmed,
            None => RarePath::Moved,
        });
        let term = self.info(node, partition).unwrap().term;
        match by {
            // A sealed copy has its new term already.
            Some(CommandKind::Promote(_) | CommandKind::ForcePromote) => {}
            Some(_) => assert_eq!(term, before.term, "rule 3: a restart takes a new term"),
            None => assert!(
                self.active_terms.get(&before.failover_log[0].uuid) < Some(&term),
                "rule 3: a move takes no new term"
            ),
        }
        self.check_one_active(partition);
        self.record_branch(node, partition);
        let name = self.nodes[node].dir.name;
        let held = self.held(node, partition).all();
        let is_outsider = before.topology.is_some() && !members(before).contains(&name);
        self.exemptions.has_changed_chain |= is_outsider;
        // Only the copy that wrote a prepare can tell that it had no majority.
        self.exemptions.has_diverged |= self.nodes.iter().any(|Node { dir, .. }| {
            !(&dir.disk.held(partition).prepares - &dir.authored).is_subset(&held)
        });
        if let Some(CommandKind::ForcePromote) = by {
            return;
        }
        let is_whole = before.consistent && self.has_initial_copy(node, partition);
        assert!(is_whole, "rule 5: n{node} becomes active, and is not whole");
        // A copy that is confirmed may be stale, but then it never gets a majority.
        if self.info(node, partition).unwrap().term > before.term || !before.unconfirmed {
            self.check_holds_all(node, partition, "becomes active");
        }
    }

    /// Records the branch of a copy that becomes active or takes a write, and whether it diverges.
    pub(super) fn record_branch(&mut self, node: usize, partition: PartitionId) {
        let known = branches(self.info(node, partition).unwrap());
        let is_unknown = |&(of, branch): &(_, _)| of == partition && !known.contains(&branch);
        self.exemptions.has_diverged |= self.active_branches.iter().any(is_unknown);
        let newest = self.info(node, partition).unwrap().failover_log[0].uuid;
        self.active_branches.insert((partition, newest));
        (self.active_terms).insert(newest, self.info(node, partition).unwrap().term);
    }

    pub(super) fn check_acknowledgement(&self, node: usize, id: WriteId) {
        let write = &self.writes[id];
        let is_current =
            (self.writes.iter()).all(|w| w.partition != write.partition || w.term <= write.term);
        let is_rival = |other: &ClientWrite| {
            other.is_acknowledged && other.partition == write.partition && other.term == write.term
        };
        let held = self.held(node, write.partition).all();
        let lacks_its_term = self
            .durable_writes(write.partition)
            .any(|other| is_rival(&self.writes[other]) && !held.contains(&other));
        assert!(
            !lacks_its_term || self.exemptions.allow_a_missing_write(),
            "rule 3: n{node} acknowledges #{id}, and another has acknowledged in its term"
        );
        if is_current {
            self.check_holds_all(node, write.partition, "acknowledges a write");
        }
    }

    /// Returns the acknowledged writes whose durability level covers every fault since.
    pub(super) fn durable_writes(&self, partition: PartitionId) -> impl Iterator<Item = WriteId> {
        (0..self.writes.len()).filter(move |&id| {
            let write = &self.writes[id];
            write.partition == partition
                && write.is_acknowledged
                && !(write.is_in_memory && write.has_seen_crash)
        })
    }

    pub(super) fn check_holds_all(&self, node: usize, partition: PartitionId, event: &str) {
        let held = self.held(node, partition).all();
        let durable = self.durable_writes(partition);
        let missing = Vec::from_iter(durable.filter(|id| !held.contains(id)));
        assert!(
            missing.is_empty() || self.exemptions.allow_a_missing_write(),
            "rule 1: n{node} {event} without the acknowledged writes {missing:?}"
        );
    }

    pub(super) fn active_nodes(&self, partition: PartitionId) -> Vec<usize> {
        Vec::from_iter((0..NODES).filter(|&id| self.role(id, partition) == Some(Role::Active)))
    }

    pub(super) fn check_one_active(&mut self, partition: PartitionId) {
        let active = self.active_nodes(partition);
        self.tracer.count_if(RarePath::TwoActive, active.len() > 1);
        assert!(
            active.len() <= 1 || self.exemptions.allow_two_active(),
            "rule 3: p{partition} is active on {active:?}"
        );
    }

    /// Checks the writes that a rewind has discarded. `info` is from before the rewind.
    pub(super) fn check_rewind(&mut self, node: usize, info: &PartitionInfo, rewind: &Rewind) {
        let Rewind { partition, before } = rewind;
        let dir = &self.nodes[node].dir;
        let process = self.nodes[node].process.as_ref().expect("it is up");
        let sources = || process.recent_sources.iter();
        let mut lost = &before.all() - &dir.disk.held(*partition).all();
        let is_kept = |id: &WriteId| sources().all(|s| s.initial_values.contains(id));
        // A forced promotion may keep part of a snapshot, above the start of its branch.
        let must_regain = lost.iter().any(is_kept) && !self.exemptions.has_accepted_loss;
        let after = self.info(node, *partition).unwrap();
        assert!(
            !(must_regain && after.role.is_some() && after.is_whole()),
            "rule 5: n{node} is whole, and has gone back too far: it has lost {lost:?}"
        );
        lost.retain(|id| sources().all(|s| !s.disk.monitor().ever_held.contains(id)));
        let source_knows = |uuid: &u64| sources().any(|s| s.branches.contains(uuid));
        for id in lost {
            let (write, is_open) = (&self.writes[id], before.prepares.contains(&id));
            let is_saved = dir.disk.monitor().handed_over.contains(&id);
            assert!(
                is_saved || is_open,
                "rule 2: n{node} discards #{id} without saving it"
            );
            self.tracer.count_if(RarePath::SavedDiscarded, is_saved);
            let mut consents = dir.accepted.range((id, 0)..(id + 1, 0));
            if consents.any(|(_, branch)| source_knows(branch)) {
                self.tracer
                    .count_if(RarePath::DiscardedWithConsent, write.is_acknowledged);
                continue;
            }
            // An old copy of the active node's files has the prepare and not the commit. Its report
            // and that of the promoted copy then both show that the write was not acknowledged.
            let reports_deny_it = is_open && dir.is_a_copy && dir.authored.contains(&id);
            assert!(
                !write.is_acknowledged || reports_deny_it,
                "rule 1: n{node} discards #{id}, which was acknowledged"
            );
            assert!(
                branches(info).iter().any(source_knows),
                "rule 1: n{node} discards #{id} for an unrelated source"
            );
            assert!(
                sources().any(|s| !s.branches.is_subset(&branches(info))),
                "rule 1: n{node} discards #{id} for a source that is only behind"
            );
            assert!(
                !dir.authored.contains(&id) || source_knows(&write.branch),
                "rule 1: n{node} discards its own #{id} for a source that never took its place"
            );
        }
    }

    /// Returns whether a new replica has all that its source had when it first answered.
    fn has_initial_copy(&self, node: usize, partition: PartitionId) -> bool {
        let dir = &self.nodes[node].dir;
        match dir.initial_copies.get(&partition) {
            Some(Some(needed)) => needed.is_subset(&dir.disk.held(partition).all()),
            Some(None) => false,
            None => true,
        }
    }

    /// A copy that is not whole must fail the health check, and must refuse a read to its end.
    pub(super) fn check_partial_copies(&mut self) {
        for (node, partition) in
            (0..NODES).flat_map(|node| (0..self.partitions).map(move |id| (node, id)))
        {
            let Some(process) = &self.nodes[node].process else {
                continue;
            };
            let is_copied = self.has_initial_copy(node, partition);
            if is_copied && process.infos[usize::from(partition)].consistent {
                continue;
            }
            let report = process.engine.report(partition);
            let problem = problem(&report, process.findings.get(&partition));
            assert!(problem.is_some(), "rule 5: n{node} is healthy, not whole");
            let request = Request::from_start().partitions([partition]).until_now();
            let is_readable = process.engine.subscribe(request).is_ok();
            assert!(!is_readable, "rule 5: n{node} is readable, not whole");
        }
    }
}
