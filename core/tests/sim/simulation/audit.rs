//! After anything that may have changed a node: what it authored goes into the model, and all that
//! it holds is compared with the model.

use seqfeed::{PartitionId, PartitionInfo, Role, Seqno};

use super::World;
use super::disk::Entry;
use super::invariant::{broken, check};
use super::model::branch_at;
use super::node::NodeId;
use super::report::{Path, trace};
use super::state::{Commit, Version};
use super::sync_writes::Proposal;

/// What was asked of the node, which says what its commits may be.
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
                Entry::WentBack => self.sync_writes.on_going_back(id, partition),
                Entry::Committed { after, commit } => {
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
            self.report,
            "  n{id} p{partition} commits {after}..{high} {changes:?}"
        );
        let seqnos = changes.iter().map(|version| version.seqno);
        let rises = [after].into_iter().chain(seqnos).is_sorted_by(|a, b| a < b);
        check!(Snapshots, rises, "n{id} stored {changes:?} after {after}");

        let uuid = branch_at(&before.failover_log, Seqno::MAX);
        match (before.role, cause) {
            (Some(Role::Active), Cause::Write) => {}
            (Some(Role::Active), Cause::Prepares(proposals)) => {
                let ours = proposals
                    .iter()
                    .filter(|proposal| proposal.partition == partition);
                self.sync_writes.on_prepares(id, ours, after, &commit);
            }
            (Some(Role::Active), Cause::Background) => {
                self.audit_resolutions((id, partition), before, &commit);
            }
            (Some(Role::Replica | Role::Pending), Cause::Background) => return,
            (Some(_), Cause::Promotion) if !before.consistent => {
                self.report.count(Path::LossAccepted);
                let node = &self.nodes[id];
                let log = &node.info(partition).expect("it is up").failover_log;
                self.model.learn(log);
                let image = node.store.image(partition);
                return self.model.adopt(log[0].uuid, &image.state);
            }
            (role, _) => broken!(Roles, "n{id} p{partition} wrote for {cause:?} as {role:?}"),
        }
        self.model.append(uuid, after, commit);
    }

    fn audit_copy(&mut self, id: NodeId, partition: PartitionId) {
        let node = &self.nodes[id];
        let info = node.info(partition).expect("it is up");
        trace!(self.report, "  n{id} p{partition} is {}", describe(info));
        self.model.learn(&info.failover_log);
        let Some(role) = info.role else {
            return;
        };
        let (image, high) = (node.store.image(partition), info.high_seqno);
        let uuid = branch_at(&info.failover_log, high);
        let truth = &self.model.point(uuid, high).state;
        check!(
            Snapshots,
            info.consistent != image.is_partial,
            "n{id} p{partition} and its store differ on whether it is whole"
        );
        self.report
            .count_if(Path::PartialSnapshot, image.is_partial);
        check!(
            Completeness,
            image.is_partial || (image.state.high == high && image.state.matches(truth)),
            "n{id} p{partition} holds {:?}, not {truth:?}",
            image.state
        );
        let is_lacking =
            |version: &&Version| image.state.versions.get(&version.write.key) != Some(version);
        let lacking = truth
            .versions
            .values()
            .filter(is_lacking)
            .map(|version| version.seqno)
            .max();
        check!(
            Completeness,
            image.is_partial || lacking <= Some(image.admitted_purge()),
            "n{id} p{partition} lacks the tombstone at {lacking:?}, and does not know it"
        );
        let synced = node.store.device().disk.slot(partition).synced_high();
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
        self.sync_writes.audit_copy(id, partition, info, truth);
        if role == Role::Active && self.plans[usize::from(partition)].may_be_active(id) {
            self.active_logs[usize::from(partition)].clone_from(&info.failover_log);
        }
    }

    /// Apart from the audit of one node, since one that has just started is shut out first.
    pub(super) fn audit_roles(&self) {
        for partition in 0..self.partitions {
            let roles = self.nodes.iter().map(|node| node.role(partition));
            let active = roles.filter(|&role| role == Some(Role::Active)).count();
            check!(
                Roles,
                active <= 1,
                "p{partition} has {active} active copies"
            );
        }
    }
}

fn describe(info: &PartitionInfo) -> String {
    let branches = info.failover_log.iter();
    let branches = branches.map(|branch| format!("{:x}@{}", branch.uuid, branch.start));
    format!(
        "{:?} in term {} at {}, durable {}, prepared {}, whole {}, behind {}, on {}",
        info.role,
        info.term,
        info.high_seqno,
        info.durable_seqno,
        info.high_prepared_seqno,
        info.consistent,
        info.behind_itself,
        Vec::from_iter(branches).join(" ")
    )
}
