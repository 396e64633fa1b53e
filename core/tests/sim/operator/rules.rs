//! What must hold throughout. The checks go by which writes each store holds, and never by what the
//! code under test says that it holds.
//!
//! 1. No copy discards an acknowledged write that its source lacks, unless that loss was accepted
//!    for this copy. It gives up plain writes only to a source that has taken its place.
//! 2. Whatever it does discard is first handed to the host.
//! 3. Two copies are active at once only if they could not reach or did not know of each other, and
//!    a copy grants a term once.
//! 4. Rules 1 and 2 are checked at every rewind, whatever led to it.
//! 5. A copy that is not whole, or is behind one that answered, is not promoted, healthy or read
//!    to its end.
//!
//! The checks of single steps are in [`decisions`](super::decisions). Rule 6, that commands end and finish their work, is in [`healing`](super::healing).

use std::collections::BTreeSet;

use seqfeed::cluster::problem;
use seqfeed::{PartitionId, PartitionInfo, Request, Role};

use super::World;
use super::commands::Kind;
use super::disk::Rewind;
use super::links::Route;
use super::node::{NODES, Node, Source};
use super::report::Path;
use super::writes::{Id, Write};

/// What has happened in a run that no software can make up for. Rules 1, 2, 4 and 5 need none of it.
#[derive(Default)]
pub(super) struct Excuses {
    pub has_cut: bool,
    /// A node has been restored, wiped or cloned.
    pub has_replaced_a_folder: bool,
    /// A node has joined that some of the others may never have heard of.
    pub has_a_stranger: bool,
    /// The operator has changed a topology, which some copy may not have heard.
    pub has_changed_a_chain: bool,
    pub has_accepted_loss: bool,
    /// A copy has become active without a branch on which another was active, or without a prepare
    /// that a replica holds.
    pub has_parted: bool,
    /// A crash has taken changes that other copies may have, or know of.
    pub has_lost_a_tail: bool,
}

impl Excuses {
    fn allow_two_active(&self) -> bool {
        self.has_cut || self.allow_strangers()
    }

    pub fn allow_strangers(&self) -> bool {
        self.has_replaced_a_folder || self.has_a_stranger || self.has_accepted_loss
    }

    pub fn allow_parted_histories(&self) -> bool {
        self.has_parted
            || self.has_replaced_a_folder
            || self.has_accepted_loss
            || self.has_lost_a_tail
    }

    fn allow_a_missing_write(&self) -> bool {
        self.has_replaced_a_folder || self.has_changed_a_chain || self.has_accepted_loss
    }
}

pub(super) fn are_related(one: &PartitionInfo, other: &PartitionInfo) -> bool {
    !branches(one).is_disjoint(&branches(other))
}

pub(super) fn branches(info: &PartitionInfo) -> BTreeSet<u64> {
    info.failover_log.iter().map(|branch| branch.uuid).collect()
}

impl World<'_> {
    /// Call when a replica connects to a source.
    pub(super) fn note_source(&mut self, (replica, source): Route) {
        let known = (0..self.partitions).flat_map(|it| branches(self.info(source, it).unwrap()));
        let disk = self.nodes[source].folder.disk.clone();
        let active = (0..self.partitions).filter(|&it| self.role(source, it) == Some(Role::Active));
        let entry = Source {
            node: source,
            branches: known.collect(),
            at_first: active.flat_map(|it| disk.held(it).values).collect(),
            disk,
        };
        (self.nodes[replica].process.as_mut().unwrap().recent_sources).push(entry);
    }

    /// Call when a copy has changed.
    pub(super) fn note_history(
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
                source.at_first.clear();
            }
        }
        let Node {
            folder, process, ..
        } = &mut self.nodes[node];
        if info.role != Some(Role::Replica) || info.failover_log != before.failover_log {
            folder.never_used.remove(&partition);
        }
        let follows = matches!(info.role, Some(Role::Replica | Role::Pending));
        if follows && info.failover_log != before.failover_log {
            if !are_related(before, info) {
                // The terms that it has granted were those of another history.
                (process.as_mut().unwrap().granted).retain(|&(granted, _)| granted != partition);
            }
            folder
                .authored
                .retain(|&id| self.writes[id].partition != partition);
            // A first copy must get all that every one of the sources had when it connected.
            let sources = process.iter().flat_map(|process| &process.recent_sources);
            let needed = sources
                .map(|source| source.at_first.clone())
                .reduce(|a, b| &a & &b);
            let mut needed = needed.unwrap_or_default();
            needed.retain(|&id| self.writes[id].partition == partition);
            match folder.first_copies.get_mut(&partition) {
                Some(first_copy @ None) => *first_copy = Some(needed),
                _ => drop(folder.first_copies.remove(&partition)),
            }
        }
    }

    /// A copy never goes back on a term that it has granted.
    fn check_term(
        &self,
        node: usize,
        partition: PartitionId,
        before: &PartitionInfo,
        info: &PartitionInfo,
    ) {
        let granted = &self.nodes[node].process.as_ref().unwrap().granted;
        let later = granted.range((partition, info.term + 1)..(partition + 1, 0));
        assert!(
            later.count() == 0 || !are_related(before, info),
            "rule 3: n{node} goes back to term {}",
            info.term
        );
    }

    /// A replica with a new chain may be promoted by its rules, so it needs the writes of the old.
    fn check_new_chain(&self, node: usize, partition: PartitionId, info: &PartitionInfo) {
        let first_set = (self.chains.iter()).find(|(it, _)| Some(it) == info.topology.as_ref());
        let Some((_, earlier)) = first_set else {
            return;
        };
        let process = self.nodes[node].process.as_ref().unwrap();
        let has_written = |source: &Source, id: Id| {
            let there = self.info(source.node, partition);
            there.is_some_and(|it| it.failover_log[0].uuid == self.writes[id].branch)
                && self.nodes[source.node].folder.authored.contains(&id)
        };
        let held = self.nodes[node].folder.disk.held(partition).all();
        let is_missing = |id: &&Id| {
            (process.recent_sources.iter()).all(|it| has_written(it, **id))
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
        by: Option<&Kind>,
    ) {
        self.report.count(match by {
            Some(Kind::Promote {
                accepts_loss: true, ..
            }) => Path::PromotedAcceptingLoss,
            Some(Kind::Promote { .. }) => Path::Promoted,
            Some(_) => Path::Confirmed,
            None => Path::Moved,
        });
        let term = self.info(node, partition).unwrap().term;
        match by {
            // A sealed copy has its new term already.
            Some(Kind::Promote { .. }) => {}
            Some(_) => assert_eq!(term, before.term, "rule 3: a restart takes a new term"),
            None => assert!(
                self.active_terms.get(&before.failover_log[0].uuid) < Some(&term),
                "rule 3: a move takes no new term"
            ),
        }
        self.check_one_active(partition);
        self.note_parting(node, partition);
        let (name, held) = (
            self.nodes[node].folder.name,
            self.nodes[node].folder.disk.held(partition).all(),
        );
        let members = before
            .topology
            .iter()
            .flat_map(|it| it.chains().flatten().flatten());
        let is_outsider = before.topology.is_some() && members.into_iter().all(|it| it != name);
        self.excuses.has_changed_a_chain |= is_outsider;
        // Only the copy that wrote a prepare can tell that it had no majority.
        self.excuses.has_parted |= self.nodes.iter().any(|Node { folder, .. }| {
            !(&folder.disk.held(partition).prepares - &folder.authored).is_subset(&held)
        });
        if let Some(Kind::Promote {
            accepts_loss: true, ..
        }) = by
        {
            return;
        }
        let is_whole = before.consistent && self.has_its_first_copy(node, partition);
        assert!(is_whole, "rule 5: n{node} becomes active, and is not whole");
        // A copy that is confirmed may be stale, but then it never gets a majority.
        if self.info(node, partition).unwrap().term > before.term || !before.unconfirmed {
            self.check_holds_all(node, partition, "becomes active");
        }
    }

    /// Call when a copy becomes active, or takes a write.
    pub(super) fn note_parting(&mut self, node: usize, partition: PartitionId) {
        let known = branches(self.info(node, partition).unwrap());
        let is_unknown = |&(of, branch): &(_, _)| of == partition && !known.contains(&branch);
        self.excuses.has_parted |= self.active_branches.iter().any(is_unknown);
        let newest = self.info(node, partition).unwrap().failover_log[0].uuid;
        self.active_branches.insert((partition, newest));
        (self.active_terms).insert(newest, self.info(node, partition).unwrap().term);
    }

    pub(super) fn check_acknowledgement(&self, node: usize, id: Id) {
        let write = &self.writes[id];
        let is_current =
            (self.writes.iter()).all(|it| it.partition != write.partition || it.term <= write.term);
        let is_rival = |other: &Write| {
            other.is_acknowledged && other.partition == write.partition && other.term == write.term
        };
        let held = self.nodes[node].folder.disk.held(write.partition).all();
        let lacks_its_term = self
            .durable_writes(write.partition)
            .any(|it| is_rival(&self.writes[it]) && !held.contains(&it));
        assert!(
            !lacks_its_term || self.excuses.allow_a_missing_write(),
            "rule 3: n{node} acknowledges #{id}, and another has acknowledged in its term"
        );
        if is_current {
            self.check_holds_all(node, write.partition, "acknowledges a write");
        }
    }

    /// The acknowledged writes whose level covers all that has happened since.
    pub(super) fn durable_writes(&self, partition: PartitionId) -> impl Iterator<Item = Id> {
        (0..self.writes.len()).filter(move |&id| {
            let write = &self.writes[id];
            write.partition == partition
                && write.is_acknowledged
                && !(write.is_in_memory && write.has_met_a_crash)
        })
    }

    pub(super) fn check_holds_all(&self, node: usize, partition: PartitionId, event: &str) {
        let held = self.nodes[node].folder.disk.held(partition).all();
        let missing = Vec::from_iter(
            self.durable_writes(partition)
                .filter(|id| !held.contains(id)),
        );
        assert!(
            missing.is_empty() || self.excuses.allow_a_missing_write(),
            "rule 1: n{node} {event} without the acknowledged writes {missing:?}"
        );
    }

    pub(super) fn active_nodes(&self, partition: PartitionId) -> Vec<usize> {
        Vec::from_iter((0..NODES).filter(|&id| self.role(id, partition) == Some(Role::Active)))
    }

    pub(super) fn check_one_active(&mut self, partition: PartitionId) {
        let active = self.active_nodes(partition);
        self.report.count_if(Path::TwoActive, active.len() > 1);
        assert!(
            active.len() <= 1 || self.excuses.allow_two_active(),
            "rule 3: p{partition} is active on {active:?}"
        );
    }

    pub(super) fn check_rewind(
        &mut self,
        node: usize,
        info: &PartitionInfo,
        Rewind { partition, before }: &Rewind,
    ) {
        let (folder, process) = (
            &self.nodes[node].folder,
            self.nodes[node].process.as_ref().unwrap(),
        );
        let sources = || process.recent_sources.iter();
        let mut lost = &before.all() - &folder.disk.held(*partition).all();
        let is_kept = |id: &Id| sources().all(|it| it.at_first.contains(id));
        // A forced promotion may keep part of a snapshot, above the start of its branch.
        let must_regain = lost.iter().any(is_kept) && !self.excuses.has_accepted_loss;
        let after = self.info(node, *partition).unwrap();
        assert!(
            !(must_regain && after.role.is_some() && after.is_whole()),
            "rule 5: n{node} is whole, and has gone back too far: it has lost {lost:?}"
        );
        lost.retain(|id| sources().all(|it| !it.disk.notes().ever_held.contains(id)));
        let source_knows = |uuid: &u64| sources().any(|it| it.branches.contains(uuid));
        for id in lost {
            let (write, is_open) = (&self.writes[id], before.prepares.contains(&id));
            let is_saved = folder.disk.notes().handed_over.contains(&id);
            assert!(
                is_saved || is_open,
                "rule 2: n{node} discards #{id} without saving it"
            );
            self.report.count_if(Path::SavedDiscarded, is_saved);
            let mut consents = folder.accepted.range((id, 0)..(id + 1, 0));
            if consents.any(|(_, branch)| source_knows(branch)) {
                self.report
                    .count_if(Path::DiscardedWithConsent, write.is_acknowledged);
                continue;
            }
            // An old copy of the active node's files has the prepare and not the commit. Its report
            // and that of the promoted copy then both show that the write was not acknowledged.
            let reports_deny_it = is_open && folder.is_a_copy && folder.authored.contains(&id);
            assert!(
                !write.is_acknowledged || reports_deny_it,
                "rule 1: n{node} discards #{id}, which was acknowledged"
            );
            assert!(
                branches(info).iter().any(source_knows),
                "rule 1: n{node} discards #{id} for an unrelated source"
            );
            assert!(
                sources().any(|it| !it.branches.is_subset(&branches(info))),
                "rule 1: n{node} discards #{id} for a source that is only behind"
            );
            assert!(
                !folder.authored.contains(&id) || source_knows(&write.branch),
                "rule 1: n{node} discards its own #{id} for a source that never took its place"
            );
        }
    }

    /// Whether a new replica has all that its source had when it first answered.
    fn has_its_first_copy(&self, node: usize, partition: PartitionId) -> bool {
        let folder = &self.nodes[node].folder;
        match folder.first_copies.get(&partition) {
            Some(Some(needed)) => needed.is_subset(&folder.disk.held(partition).all()),
            Some(None) => false,
            None => true,
        }
    }

    /// A copy that is not whole must not pass for one to the health check, or to a reader.
    pub(super) fn check_wholeness(&mut self) {
        for (node, partition) in
            (0..NODES).flat_map(|node| (0..self.partitions).map(move |it| (node, it)))
        {
            let Some(process) = &self.nodes[node].process else {
                continue;
            };
            let has_first_copy = self.has_its_first_copy(node, partition);
            if has_first_copy && process.infos[usize::from(partition)].consistent {
                continue;
            }
            let report = process.engine.report(partition);
            let problem = problem(&report, process.findings.get(&partition));
            assert!(
                problem.is_some(),
                "rule 5: n{node} is healthy, and is not whole"
            );
            let request = Request::from_start().partitions([partition]).until_now();
            let is_readable = process.engine.subscribe(request).is_ok();
            assert!(
                !is_readable,
                "rule 5: n{node} is read to its end, and is not whole"
            );
        }
    }
}
