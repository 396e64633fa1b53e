//! The coordinator that the engine leaves to its host. It goes only by what the engines report.

use seqfeed::dcp::{MoveStep, finish_move, undo_move};
use seqfeed::{AdminError, PartitionId, Role, RoleError, Seqno, Topology, Unavailable};

use super::World;
use super::audit::Cause;
use super::link::Purpose;
use super::model::branch_at;
use super::network::Route;
use super::node::{NAMES, NODES, NodeId};
use super::report::{Path, trace};

/// How the coordinator means one partition to be.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Plan {
    pub active: NodeId,
    pub moving_to: Option<NodeId>,
    /// The replica, if any, that follows the other replica.
    pub chained: Option<NodeId>,
}

impl Plan {
    pub fn may_be_active(self, node: NodeId) -> bool {
        self.active == node || self.moving_to == Some(node)
    }

    fn source_of(self, replica: NodeId) -> NodeId {
        let other = (0..NODES).find(|&node| node != replica && node != self.active);
        other
            .filter(|_| self.chained == Some(replica))
            .unwrap_or(self.active)
    }
}

impl World<'_, '_> {
    pub(super) fn plan(&mut self, partition: PartitionId) -> &mut Plan {
        &mut self.plans[usize::from(partition)]
    }

    /// Takes the partition a step nearer to its plan. Returns false if there was nothing to do.
    pub(super) fn repair(&mut self, partition: PartitionId) -> bool {
        let mut has_acted = false;
        for id in 0..NODES {
            has_acted |= self.revive(id, partition);
        }
        has_acted |= match self.plan(partition).moving_to {
            Some(destination) => self.tend_move(partition, destination),
            None => self.tend_active(partition),
        };
        let plan = *self.plan(partition);
        for replica in (0..NODES).filter(|&id| !plan.may_be_active(id)) {
            if self.nodes[replica]
                .role(partition)
                .is_some_and(|role| role != Role::Replica)
            {
                self.demote(replica, partition);
                has_acted = true;
            }
            let source = plan.source_of(replica);
            has_acted |= self.ensure_stream(Route { source, replica }, partition, Purpose::Follow);
        }
        has_acted
    }

    fn revive(&mut self, id: NodeId, partition: PartitionId) -> bool {
        let node = &self.nodes[id];
        if node.process.is_none() || node.role(partition).is_some() {
            return false;
        }
        trace!(self.report, "n{id} p{partition} is revived");
        self.call(id, Cause::Admin, |engine| {
            match engine.reopen_partition(partition) {
                Err(AdminError::Unavailable(Unavailable::Absent { .. })) => {
                    engine.create_partition(partition).map(drop)
                }
                reopened => reopened,
            }
        });
        true
    }

    fn tend_active(&mut self, partition: PartitionId) -> bool {
        let id = self.plan(partition).active;
        match self.nodes[id].info(partition) {
            Some(info) if info.role == Some(Role::Active) && info.topology.is_none() => {
                self.set_topology(partition, id, false);
            }
            Some(info) if info.role.is_some_and(|role| role != Role::Active) => {
                match self.dice.one_in(2) {
                    true => self.fail_over(partition),
                    false => self.promote(id, partition),
                }
            }
            _ => return false,
        }
        true
    }

    /// All three nodes, unless it `varies`.
    pub(super) fn set_topology(&mut self, partition: PartitionId, active: NodeId, varies: bool) {
        let [a, b, c] = [0, 1, 2].map(|offset| Some(NAMES[(active + offset) % NODES]));
        let topology = match if varies { self.dice.below(6) } else { 0 } {
            0 => Topology::new([a, b, c]),
            1 => Topology::new([a]),
            2 => Topology::new([a, b]),
            3 => Topology::new([a, None, c]),
            4 => Topology::new([a, None]),
            _ => Topology::new([a, b]).and_then(|first| first.with_second_chain([a, c])),
        };
        let topology = topology.expect("the chains are valid");
        trace!(self.report, "n{active} p{partition} gets {topology:?}");
        self.call(active, Cause::Admin, |engine| {
            engine.set_topology(partition, topology)
        });
    }

    /// A node that cannot say that it has stood down is switched off.
    fn demote(&mut self, id: NodeId, partition: PartitionId) {
        trace!(self.report, "n{id} p{partition} is demoted");
        let demoted = self.call(id, Cause::Admin, |engine| {
            engine.set_role(partition, Role::Replica)
        });
        if matches!(demoted, Some(Err(_))) {
            self.crash(id);
        }
    }

    fn promote(&mut self, id: NodeId, partition: PartitionId) {
        trace!(self.report, "n{id} p{partition} is promoted");
        self.plan(partition).active = id;
        let promoted = self.call(id, Cause::Admin, |engine| {
            engine.set_role(partition, Role::Active)
        });
        let is_superseded = matches!(
            promoted,
            Some(Err(AdminError::Refused {
                cause: RoleError::Superseded,
                ..
            }))
        );
        self.report.count_if(Path::Superseded, is_superseded);
        if is_superseded || matches!(promoted, Some(Err(AdminError::WouldLose(_)))) {
            self.call(id, Cause::Promotion, |engine| {
                engine.promote_accepting_loss(partition)
            });
        }
    }

    /// A node that has just started may think that it is still active.
    pub(super) fn readmit(&mut self, id: NodeId) {
        for partition in 0..self.partitions {
            let is_active = self.nodes[id].role(partition) == Some(Role::Active);
            if is_active && !self.plan(partition).may_be_active(id) {
                self.demote(id, partition);
            }
        }
    }

    /// Shuts out whichever copy may be active, and promotes one. That is usually the right one.
    pub(super) fn fail_over(&mut self, partition: PartitionId) {
        let Plan {
            active, moving_to, ..
        } = *self.plan(partition);
        trace!(self.report, "p{partition} fails over");
        self.demote(active, partition);
        if let Some(replica) = moving_to {
            self.cut(Route {
                source: active,
                replica,
            });
            self.demote(replica, partition);
            self.plan(partition).moving_to = None;
        }
        let may_stay = self.dice.one_in(4);
        let candidates = (0..NODES)
            .filter(|&id| may_stay || id != active)
            .filter_map(|id| {
                let info = self.nodes[id].info(partition)?;
                (info.role == Some(Role::Replica)).then_some((id, info))
            });
        let candidates = Vec::from_iter(candidates);
        let lost = &self.active_logs[usize::from(partition)];
        let Some(&(best, info)) = candidates
            .iter()
            .max_by_key(|(_, info)| info.high_prepared_on(lost))
        else {
            return;
        };
        let winner = if self.dice.one_in(4) {
            self.dice.pick(&candidates).0
        } else {
            best
        };
        if winner == best {
            let lost = (partition, branch_at(lost, Seqno::MAX));
            for &(rival, _) in &candidates {
                let has_kept = self
                    .sync_writes
                    .audit_election(&self.model, lost, info, rival);
                self.report.count_if(Path::SurvivedFailover, has_kept);
            }
        }
        self.report.count(Path::Failover);
        self.promote(winner, partition);
    }

    pub(super) fn start_move(&mut self, partition: PartitionId, destination: NodeId) {
        let plan = *self.plan(partition);
        let roles = [plan.active, destination].map(|id| self.nodes[id].role(partition));
        if plan.moving_to.is_none() && roles == [Some(Role::Active), Some(Role::Replica)] {
            trace!(self.report, "p{partition} moves to n{destination}");
            self.plan(partition).moving_to = Some(destination);
            self.tend_move(partition, destination);
        }
    }

    fn tend_move(&mut self, partition: PartitionId, replica: NodeId) -> bool {
        let source = self.plan(partition).active;
        let infos = [source, replica].map(|id| self.nodes[id].info(partition));
        let [Some(from), Some(to)] = infos.map(|info| info.filter(|info| info.role.is_some()))
        else {
            return false;
        };
        match MoveStep::of(from, to, NAMES[replica]) {
            MoveStep::NotStarted | MoveStep::DestinationPending | MoveStep::SourceFenced => {
                return self.ensure_stream(Route { source, replica }, partition, Purpose::TakeOver);
            }
            MoveStep::Arrived | MoveStep::Finished => self.end_move(partition, true),
            _ => self.fail_over(partition),
        }
        true
    }

    /// Finishes or undoes a move, if the engines agree to that.
    pub(super) fn end_move(&mut self, partition: PartitionId, finishes: bool) {
        let Plan {
            active,
            moving_to: Some(destination),
            ..
        } = *self.plan(partition)
        else {
            return;
        };
        let [Some(from), Some(to)] = [active, destination].map(|id| self.nodes[id].engine()) else {
            return;
        };
        let end = if finishes { finish_move } else { undo_move };
        let ended = end(from, to, NAMES[destination], partition);
        trace!(
            self.report,
            "p{partition} ends its move, finishing: {finishes}: {ended:?}"
        );
        if ended.is_ok() {
            self.report.count(if finishes {
                Path::MoveFinished
            } else {
                Path::MoveUndone
            });
            let plan = self.plan(partition);
            (plan.active, plan.moving_to) = (if finishes { destination } else { active }, None);
        }
        self.audit(active, Cause::Admin);
        self.audit(destination, Cause::Admin);
    }

    /// An old copy knows nothing of how far a move had got, so the move cannot go on from it.
    pub(super) fn abandon_moves_of(&mut self, id: NodeId) {
        for partition in 0..self.partitions {
            let plan = *self.plan(partition);
            if plan.moving_to.is_some() && plan.may_be_active(id) {
                self.fail_over(partition);
            }
        }
    }
}
