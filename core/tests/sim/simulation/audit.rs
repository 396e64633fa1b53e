//! The audit, which runs after anything that may have changed a node. It adds the commits of the
//! node's active copies to the model, and then compares each changed copy with the model.

use seqfeed::{PartitionId, PartitionInfo, Role, Seqno};

use super::World;
use super::disk::JournalEntry;
use super::invariant::{broken, check};
use super::model::branch_at;
use super::node::NodeId;
use super::state::{Commit, Version, seqnos_rise};
use super::sync_writes::Proposal;
use super::tracer::{RarePath, describe, trace};

/// The operation that preceded an audit, which determines what the node may have committed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause<'a> {
    /// A host's transaction, or a change of collections.
    Write,
    Prepares(&'a [Proposal]),
    Promotion,
    Background,
    /// Anything that commits nothing.
    Admin,
}

impl World<'_, '_> {
    pub(super) fn audit(&mut self, id: NodeId, cause: Cause<'_>) {
        let node = &mut self.nodes[id];
        let Some(process) = &mut node.process else {
            return;
        };
        process.is_idle = false;
        let infos = process.partitions.iter().map(|p| p.info()).collect();
        let before = std::mem::replace(&mut process.infos, infos);
        let stats = process.engine.stats();
        check!(
            Budgets,
            stats.log_bytes.max(2 * stats.pinned_bytes) <= node.budget_bytes as u64,
            "n{id} has a budget of {}, and {stats:?}",
            node.budget_bytes
        );

        let journal = std::mem::take(&mut node.store.device().disk.journal);
        let mut written = Vec::new();
        for (partition, entry) in journal {
            written.push(partition);
            match entry {
                JournalEntry::Rewound => self.sync_writes.on_rewind(id, partition),
                JournalEntry::Repaired { is_partial } => {
                    self.tracer.count(match is_partial {
                        true => RarePath::RepairedInPart,
                        false => RarePath::Repaired,
                    });
                    self.sync_writes.on_rewind(id, partition);
                }
                JournalEntry::Committed { after, commit } => {
                    let info = &before[usize::from(partition)];
                    self.audit_commit((id, partition), info, cause, after, commit);
                }
            }
        }
        for partition in 0..self.partitions {
            let info = self.nodes[id].info(partition);
            if written.contains(&partition) || info != before.get(usize::from(partition)) {
                self.audit_copy(id, partition);
            }
        }
        if self.nodes[id].store.device().has_no_power {
            self.crash(id);
        }
    }

    fn audit_commit(
        &mut self,
        (id, partition): (NodeId, PartitionId),
        before: &PartitionInfo,
        cause: Cause<'_>,
        after: Seqno,
        commit: Commit,
    ) {
        let (changes, high) = (&commit.changes, commit.high);
        trace!(
            self.tracer,
            "  n{id} p{partition} commits {after}..{high} {changes:?}"
        );
        let rises = seqnos_rise(after, changes);
        check!(Snapshots, rises, "n{id} stored {changes:?} after {after}");

        let uuid = branch_at(&before.failover_log, Seqno::MAX);
        match (before.role, cause) {
            (Some(Role::Active), Cause::Write) => {}
            (Some(Role::Active), Cause::Prepares(proposals)) => {
                let ours = proposals.iter().filter(|p| p.partition == partition);
                self.sync_writes.on_prepares(id, ours, after, &commit);
            }
            (Some(Role::Active), Cause::Background) => {
                self.audit_resolutions((id, partition), before, &commit);
            }
            (Some(Role::Replica | Role::Pending), Cause::Background) => return,
            (Some(_), Cause::Promotion) if !before.consistent => {
                self.tracer.count(RarePath::LossAccepted);
                let node = &self.nodes[id];
                let log = &node.info(partition).expect("it is up").failover_log;
                self.model.add_branches(log);
                let image = node.store.image(partition);
                self.sync_writes.audit_promotion(id, &image.state);
                return self.model.append_partial(log[0].uuid, &image.state);
            }
            (role, _) => broken!(Roles, "n{id} p{partition} wrote for {cause:?} as {role:?}"),
        }
        self.model.append(uuid, after, commit);
    }

    fn audit_copy(&mut self, id: NodeId, partition: PartitionId) {
        let node = &self.nodes[id];
        let info = node.info(partition).expect("it is up");
        trace!(self.tracer, "  n{id} p{partition} is {}", describe(info));
        self.model.add_branches(&info.failover_log);
        let Some(role) = info.role else {
            return;
        };
        let (image, high) = (node.store.image(partition), info.high_seqno);
        let uuid = branch_at(&info.failover_log, high);
        let expected = &self.model.point(uuid, high).state;
        check!(
            Snapshots,
            info.consistent != image.is_partial,
            "n{id} p{partition} and its store differ on whether it is whole"
        );
        self.tracer
            .count_if(RarePath::PartialSnapshot, image.is_partial);
        check!(
            Completeness,
            image.is_partial || (image.state.high == high && image.state.matches(expected)),
            "n{id} p{partition} holds {:?}, not {expected:?}",
            image.state
        );
        let is_lacking =
            |version: &&Version| image.state.versions.get(&version.write.key) != Some(version);
        let lacking = expected.versions.values().filter(is_lacking);
        let lacking = lacking.map(|version| version.seqno).max();
        check!(
            Completeness,
            image.is_partial || lacking <= Some(image.known_purge_seqno()),
            "n{id} p{partition} lacks the tombstone at {lacking:?}, and does not know it"
        );
        let synced = node.store.device().disk.file(partition).synced_high();
        check!(
            History,
            info.durable_seqno <= synced,
            "n{id} p{partition} has synced {synced}, and calls {} durable",
            info.durable_seqno
        );
        let tip = self.model.tip(uuid).state.high;
        check!(
            Roles,
            role != Role::Active || (high == tip && uuid == info.failover_log[0].uuid),
            "n{id} p{partition} is active at {high}, on a branch that was written to {tip}"
        );
        self.sync_writes.audit_copy(id, partition, info, expected);
        if role == Role::Active && self.plans[usize::from(partition)].may_be_active(id) {
            self.active_logs[usize::from(partition)].clone_from(&info.failover_log);
        }
    }

    /// Checks that at most one copy is active. This is separate from `audit`, because a node that
    /// has just started is audited before its stale copies are demoted.
    pub(super) fn audit_roles(&self) {
        for partition in 0..self.partitions {
            let roles = self.nodes.iter().map(|node| node.role(partition));
            let count = roles.filter(|&role| role == Some(Role::Active)).count();
            check!(Roles, count <= 1, "p{partition} has {count} active copies");
        }
    }
}
