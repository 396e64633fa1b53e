//! Checks each step that a command applies to a copy, against the reports that the command had
//! received. The transport calls these checks, and the rule numbers are those of `rules`.

use seqfeed::cluster::RoleStep;
use seqfeed::cluster::commands::FollowMode;
use seqfeed::{PartitionId, PartitionInfo, Role};

use super::World;
use super::commands::CommandKind;
use super::rules::{are_related, branches, members};
use super::transport::{CommandContext, SeenCopy};

/// A node and one of its partitions.
type CopyId = (usize, PartitionId);

impl World<'_> {
    /// Checks an applied step, before `observe`. `is_sure` is false if the power failed during it.
    pub(super) fn check_step(
        &mut self,
        context: &CommandContext,
        copy @ (node, partition): CopyId,
        step: &RoleStep,
        is_sure: bool,
    ) {
        let before = self.info(node, partition).unwrap().clone();
        let seen = context.seen.borrow();
        let others = (seen.iter()).filter(|c| c.partition == partition && c.node != node);
        let others = Vec::from_iter(others);
        match (step, &context.kind) {
            (
                RoleStep::Follow {
                    consent: Some(_), ..
                },
                &CommandKind::Follow(source, FollowMode::AcceptingLoss),
            ) => self.record_consent(copy, others.iter().find(|c| c.node == source).unwrap()),
            (RoleStep::Activate { .. }, CommandKind::ForcePromote) => {
                self.exemptions.has_accepted_loss = true;
                self.nodes[node].dir.initial_copies.remove(&partition);
            }
            _ if !is_sure => {}
            (&RoleStep::Seal(term), _) => self.check_seal(context, copy, term, &others),
            (RoleStep::Follow { .. }, _) => self.check_step_down(copy, &before, &others),
            (RoleStep::Activate { .. }, _) => {
                self.check_not_behind(copy, &before, &others);
                self.check_enough_answered(copy, &before, &others);
            }
            (RoleStep::SetRole { role, .. }, _) if *role == Role::Active => {
                self.check_not_behind(copy, &before, &others);
            }
            _ => {}
        }
    }

    fn record_consent(&mut self, (node, partition): CopyId, source: &SeenCopy) {
        let process = self.nodes[node].process.as_mut().unwrap();
        process.granted.retain(|&(granted, _)| granted != partition);
        let dir = &mut self.nodes[node].dir;
        let lost = &dir.disk.held(partition).all() - &source.held;
        let branch = source.info.failover_log[0].uuid;
        (dir.accepted).extend(lost.into_iter().map(|id| (id, branch)));
        self.exemptions.has_accepted_loss = true;
    }

    fn check_seal(
        &mut self,
        context: &CommandContext,
        copy: CopyId,
        term: u64,
        others: &[&SeenCopy],
    ) {
        let (node, partition) = copy;
        let held = self.held(node, partition).all();
        let process = self.nodes[node].process.as_mut().unwrap();
        let is_first = process.granted.insert((partition, term));
        assert!(is_first, "rule 3: n{node} grants term {term} twice");
        let handle = process.engine.partition(partition).unwrap();
        let refuses = handle.begin().is_err();
        assert!(refuses, "rule 3: n{node} takes writes after its seal");

        let before = &process.infos[usize::from(partition)];
        let is_working = before.role == Some(Role::Active)
            && others.iter().all(|c| c.held.is_subset(&held))
            && (others.iter()).all(|c| c.info.role != before.role && c.info.term <= before.term);
        let is_unforced = matches!(context.kind, CommandKind::Promote(_));
        assert!(
            !(is_working && is_unforced)
                || self.exemptions.allow_divergence()
                || self.exemptions.has_changed_chain,
            "rule 3: a promotion stops n{node}, which works"
        );
    }

    /// A copy with its own writes becomes a replica only of one that has their branch.
    fn check_step_down(
        &self,
        (node, partition): CopyId,
        before: &PartitionInfo,
        others: &[&SeenCopy],
    ) {
        let dir = &self.nodes[node].dir;
        let own = &dir.disk.held(partition).values & &dir.authored;
        let is_replaced = |&id: &usize| {
            (others.iter()).any(|c| branches(&c.info).contains(&self.writes[id].branch))
        };
        assert!(
            matches!(before.role, Some(Role::Replica | Role::Pending))
                || own.last().is_none_or(is_replaced),
            "rule 1: n{node} steps down, and nothing has taken its place"
        );
    }

    fn check_not_behind(
        &self,
        (node, partition): CopyId,
        before: &PartitionInfo,
        others: &[&SeenCopy],
    ) {
        let held = self.held(node, partition).all();
        for other in others.iter().filter(|c| self.has_counted(c)) {
            let is_ahead = other.info.failover_log[0] == before.failover_log[0]
                && other.info.high_seqno > before.high_seqno
                && !other.held.is_subset(&held);
            let is_later = other.info.term > before.term && are_related(&other.info, before);
            assert!(
                !(is_ahead || is_later) || self.exemptions.has_accepted_loss,
                "rule 5: n{node} becomes active behind n{}",
                other.node
            );
        }
    }

    /// Returns whether the command must have used this report. It skips a node that stops
    /// answering.
    fn has_counted(&self, seen: &SeenCopy) -> bool {
        self.nodes[seen.node].process.is_some() && self.cuts.is_empty()
    }

    /// The members of the chain that sent no usable report must not be a majority of it.
    fn check_enough_answered(
        &self,
        (node, _): CopyId,
        before: &PartitionInfo,
        others: &[&SeenCopy],
    ) {
        let chain = members(before);
        let has_reported = |name: &str| {
            name == self.nodes[node].dir.name
                || (others.iter()).any(|c| c.name == name && are_related(&c.info, before))
        };
        let silent = chain.iter().filter(|name| !has_reported(name)).count();
        assert!(
            silent <= chain.len() / 2,
            "rule 1: n{node} is promoted, and {silent} of {chain:?} may have more"
        );
    }

    /// Checks a move's takeover request: no third copy may have shown that the source is stale.
    pub(super) fn check_takeover(&self, context: &CommandContext, partition: PartitionId) {
        let CommandKind::MoveFrom(source) = context.kind else {
            return;
        };
        let seen = context.seen.borrow();
        let copies = || seen.iter().filter(|c| c.partition == partition);
        let from = copies().find(|c| c.node == source).unwrap();
        for other in copies().filter(|c| c.node != source && self.has_counted(c)) {
            let has_moved_on = other.info.term > from.info.term
                || (from.info.role == Some(Role::Dead)
                    && !branches(&other.info).is_subset(&branches(&from.info))
                    && other.info.term == from.info.term);
            assert!(
                !(has_moved_on && are_related(&other.info, &from.info))
                    || self.exemptions.has_accepted_loss,
                "rule 3: p{partition} moves from n{source}, which is behind n{}",
                other.node
            );
        }
    }
}
