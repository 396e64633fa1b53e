//! What must hold of each step that a command gives a copy, in view of what the command has seen.

use seqfeed::cluster::Step;
use seqfeed::cluster::commands::Follow;
use seqfeed::{PartitionId, PartitionInfo, Role};

use super::World;
use super::commands::Kind;
use super::rules::{are_related, branches};
use super::transport::{Context, Seen};

/// A node and one of its partitions.
type Copy = (usize, PartitionId);

impl World<'_> {
    /// Call before the step is observed. Unless `is_sure`, the power was cut in it.
    pub(super) fn check_step(
        &mut self,
        context: &Context,
        copy @ (node, partition): Copy,
        step: &Step,
        is_sure: bool,
    ) {
        let before = self.info(node, partition).unwrap().clone();
        let seen = context.seen.borrow();
        let others = (seen.iter()).filter(|it| it.partition == partition && it.node != node);
        let others = Vec::from_iter(others);
        match (step, &context.kind) {
            (
                Step::Follow {
                    consent: Some(_), ..
                },
                &Kind::Follow(source, Follow::AcceptingLoss),
            ) => self.note_consent(copy, others.iter().find(|it| it.node == source).unwrap()),
            (
                Step::Activate { .. },
                Kind::Promote {
                    accepts_loss: true, ..
                },
            ) => {
                self.excuses.has_accepted_loss = true;
                self.nodes[node].folder.first_copies.remove(&partition);
            }
            _ if !is_sure => {}
            (&Step::Seal(term), _) => self.check_seal(context, copy, term, &others),
            (Step::Follow { .. }, _) => self.check_step_down(copy, &before, &others),
            (Step::Activate { .. }, _) => {
                self.check_not_behind(copy, &before, &others);
                self.check_enough_answered(copy, &before, &others);
            }
            (Step::SetRole { role, .. }, _) if *role == Role::Active => {
                self.check_not_behind(copy, &before, &others);
            }
            _ => {}
        }
    }

    fn note_consent(&mut self, (node, partition): Copy, source: &Seen) {
        let process = self.nodes[node].process.as_mut().unwrap();
        process.granted.retain(|&(granted, _)| granted != partition);
        let folder = &mut self.nodes[node].folder;
        let lost = &folder.disk.held(partition).all() - &source.held;
        let branch = source.info.failover_log[0].uuid;
        (folder.accepted).extend(lost.into_iter().map(|id| (id, branch)));
        self.excuses.has_accepted_loss = true;
    }

    fn check_seal(&mut self, context: &Context, copy: Copy, term: u64, others: &[&Seen]) {
        let (node, partition) = copy;
        let held = self.nodes[node].folder.disk.held(partition).all();
        let process = self.nodes[node].process.as_mut().unwrap();
        let is_first = process.granted.insert((partition, term));
        assert!(is_first, "rule 3: n{node} grants term {term} twice");
        let handle = process.engine.partition(partition).unwrap();
        assert!(
            handle.begin().is_err(),
            "rule 3: n{node} takes writes after its seal"
        );

        let before = &process.infos[usize::from(partition)];
        let is_in_charge = before.role == Some(Role::Active)
            && others.iter().all(|it| it.held.is_subset(&held))
            && (others.iter()).all(|it| it.info.role != before.role && it.info.term <= before.term);
        let is_unforced =
            matches!(context.kind, Kind::Promote { accepts_loss, .. } if !accepts_loss);
        assert!(
            !(is_in_charge && is_unforced)
                || self.excuses.allow_parted_histories()
                || self.excuses.has_changed_a_chain,
            "rule 3: a promotion stops n{node}, which works"
        );
    }

    /// A copy with writes of its own becomes a replica only of one that has replicated their branch.
    fn check_step_down(&self, (node, partition): Copy, before: &PartitionInfo, others: &[&Seen]) {
        let folder = &self.nodes[node].folder;
        let own = &folder.disk.held(partition).values & &folder.authored;
        let is_replaced = |&id: &usize| {
            (others.iter()).any(|it| branches(&it.info).contains(&self.writes[id].branch))
        };
        assert!(
            matches!(before.role, Some(Role::Replica | Role::Pending))
                || own.last().is_none_or(is_replaced),
            "rule 1: n{node} steps down, and nothing has taken its place"
        );
    }

    fn check_not_behind(&self, (node, partition): Copy, before: &PartitionInfo, others: &[&Seen]) {
        let held = self.nodes[node].folder.disk.held(partition).all();
        for other in others.iter().filter(|it| self.has_counted(it)) {
            let is_ahead = other.info.failover_log[0] == before.failover_log[0]
                && other.info.high_seqno > before.high_seqno
                && !other.held.is_subset(&held);
            let is_later = other.info.term > before.term && are_related(&other.info, before);
            assert!(
                !(is_ahead || is_later) || self.excuses.has_accepted_loss,
                "rule 5: n{node} becomes active behind n{}",
                other.node
            );
        }
    }

    /// A command passes over a node that stops answering it.
    fn has_counted(&self, seen: &Seen) -> bool {
        self.nodes[seen.node].process.is_some() && self.cuts.is_empty()
    }

    /// The members of the chain that could not tell what they have must not be a majority of it.
    fn check_enough_answered(&self, (node, _): Copy, before: &PartitionInfo, others: &[&Seen]) {
        let chain = before.topology.iter().flat_map(|it| it.chains().flatten());
        let chain = Vec::from_iter(chain.flatten());
        let tells = |name: &str| {
            name == self.nodes[node].folder.name
                || (others.iter()).any(|it| it.name == name && are_related(&it.info, before))
        };
        let silent = chain.iter().filter(|name| !tells(name)).count();
        assert!(
            silent <= chain.len() / 2,
            "rule 1: n{node} is promoted, and {silent} of {chain:?} may have more"
        );
    }

    /// Call when a move asks for a takeover. No third copy may have shown that its source is stale.
    pub(super) fn check_takeover(&self, context: &Context, partition: PartitionId) {
        let Kind::MoveFrom(source) = context.kind else {
            return;
        };
        let seen = context.seen.borrow();
        let copies = || seen.iter().filter(|it| it.partition == partition);
        let from = copies().find(|it| it.node == source).unwrap();
        for other in copies().filter(|it| it.node != source && self.has_counted(it)) {
            let has_moved_on = other.info.term > from.info.term
                || (from.info.role == Some(Role::Dead)
                    && !branches(&other.info).is_subset(&branches(&from.info))
                    && other.info.term == from.info.term);
            assert!(
                !(has_moved_on && are_related(&other.info, &from.info))
                    || self.excuses.has_accepted_loss,
                "rule 3: p{partition} moves from n{source}, which is behind n{}",
                other.node
            );
        }
    }
}
