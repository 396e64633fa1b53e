//! The cluster coordinator, which the engine leaves to its host. It keeps a plan for each
//! partition, and reconciles roles, streams and moves with that plan. Its decisions use only what
//! the engines report, never the model.

use seqfeed::dcp::{MoveStep, finish_move, undo_move};
use seqfeed::{
    AdminError, PartitionId, PartitionInfo, Role, RoleError, Seqno, Topology, Unavailable,
};

use super::World;
use super::audit::Cause;
use super::link::StreamKind;
use super::model::branch_at;
use super::network::Route;
use super::node::{NAMES, NODES, NodeId};
use super::tracer::{RarePath, trace};

/// The desired placement of one partition.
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
        match (0..NODES).find(|&node| node != replica && node != self.active) {
            Some(other) if self.chained == Some(replica) => other,
            _ => self.active,
        }
    }
}

impl World<'_, '_> {
    pub(super) fn plan(&mut self, partition: PartitionId) -> &mut Plan {
        &mut self.plans[usize::from(partition)]
    }

    /// Brings the partition one step closer to its plan. Returns false if there was nothing to do.
    pub(super) fn reconcile(&mut self, partition: PartitionId) -> bool {
        let mut has_acted = false;
        for id in 0..NODES {
            has_acted |= self.reopen(id, partition);
        }
        has_acted |= match self.plan(partition).moving_to {
            Some(destination) => self.reconcile_move(partition, destination),
            None => self.reconcile_active(partition),
        };
        let plan = *self.plan(partition);
        for replica in (0..NODES).filter(|&id| !plan.may_be_active(id)) {
            let role = self.nodes[replica].role(partition);
            if role.is_some_and(|role| role != Role::Replica) {
                self.demote(replica, partition);
                has_acted = true;
            }
            let route = Route::new(plan.source_of(replica), replica);
            has_acted |= self.ensure_stream(route, partition, StreamKind::Follow);
        }
        has_acted
    }

    fn reopen(&mut self, id: NodeId, partition: PartitionId) -> bool {
        let node = &self.nodes[id];
        if node.process.is_none() || node.role(partition).is_some() {
            return false;
        }
        trace!(self.tracer, "n{id} p{partition} is reopened");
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

    fn reconcile_active(&mut self, partition: PartitionId) -> bool {
        let id = self.plan(partition).active;
        match self.nodes[id].info(partition) {
            Some(info) if info.role == Some(Role::Active) && info.topology.is_none() => {
                self.set_topology(partition, id, false);
            }
            Some(info) if info.role.is_some_and(|role| role != Role::Active) => {
                match self.rng.one_in(2) {
                    true => self.fail_over(partition),
                    false => self.promote(id, partition),
                }
            }
            _ => return false,
        }
        true
    }

    /// Sets a random topology if `varies`, and otherwise one chain of all three nodes.
    pub(super) fn set_topology(&mut self, partition: PartitionId, active: NodeId, varies: bool) {
        let [a, b, c] = [0, 1, 2].map(|offset| Some(NAMES[(active + offset) % NODES]));
        let topology = match if varies { self.rng.below(6) } else { 0 } {
            0 => Topology::new([a, b, c]),
            1 => Topology::new([a]),
            2 => Topology::new([a, b]),
            3 => Topology::new([a, None, c]),
            4 => Topology::new([a, None]),
            _ => Topology::new([a, b]).and_then(|first| first.with_second_chain([a, c])),
        };
        let topology = topology.expect("the chains are valid");
        trace!(self.tracer, "n{active} p{partition} gets {topology:?}");
        self.call(active, Cause::Admin, |engine| {
            engine.set_topology(partition, topology)
        });
    }

    /// Makes the copy a replica. If that fails, crashes the node to stop its writes.
    fn demote(&mut self, id: NodeId, partition: PartitionId) {
        trace!(self.tracer, "n{id} p{partition} is demoted");
        let demoted = self.call(id, Cause::Admin, |engine| {
            engine.set_role(partition, Role::Replica)
        });
        if matches!(demoted, Some(Err(_))) {
            self.crash(id);
        }
    }

    fn promote(&mut self, id: NodeId, partition: PartitionId) {
        trace!(self.tracer, "n{id} p{partition} is promoted");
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
        self.tracer.count_if(RarePath::Superseded, is_superseded);
        if is_superseded || matches!(promoted, Some(Err(AdminError::WouldLose(_)))) {
            self.call(id, Cause::Promotion, |engine| {
                engine.promote_accepting_loss(partition)
            });
        }
    }

    /// A node that has just started may still be active for partitions that have failed over.
    pub(super) fn demote_stale_copies(&mut self, id: NodeId) {
        for partition in 0..self.partitions {
            let is_active = self.nodes[id].role(partition) == Some(Role::Active);
            if is_active && !self.plan(partition).may_be_active(id) {
                self.demote(id, partition);
            }
        }
    }

    /// Demotes every copy that may be active, and promotes a replica, usually the best one.
    pub(super) fn fail_over(&mut self, partition: PartitionId) {
        let plan = *self.plan(partition);
        let active = plan.active;
        trace!(self.tracer, "p{partition} fails over");
        self.named.allow_older();
        self.demote(active, partition);
        if let Some(replica) = plan.moving_to {
            self.cut(Route::new(active, replica));
            self.demote(replica, partition);
            self.plan(partition).moving_to = None;
        }
        let may_stay = self.rng.one_in(4);
        let mut candidates = Vec::new();
        for id in (0..NODES).filter(|&id| may_stay || id != active) {
            if self.nodes[id].role(partition) == Some(Role::Replica) {
                candidates.push((id, self.nodes[id].info(partition).expect("it has a role")));
            }
        }
        let lost = &self.active_logs[usize::from(partition)];
        let rank = |(_, info): &&(NodeId, &PartitionInfo)| info.high_prepared_on(lost);
        let Some(&(best, info)) = candidates.iter().max_by_key(rank) else {
            return;
        };
        let winner = match self.rng.one_in(4) {
            true => self.rng.pick(&candidates).0,
            false => best,
        };
        if winner == best {
            let lost = (partition, branch_at(lost, Seqno::MAX));
            for &(rival, _) in &candidates {
                let has_kept = self
                    .sync_writes
                    .audit_election(&self.model, lost, info, rival);
                self.tracer.count_if(RarePath::SurvivedFailover, has_kept);
            }
        }
        self.tracer.count(RarePath::Failover);
        self.promote(winner, partition);
    }

    pub(super) fn start_move(&mut self, partition: PartitionId, destination: NodeId) {
        let plan = *self.plan(partition);
        let roles = [plan.active, destination].map(|id| self.nodes[id].role(partition));
        if plan.moving_to.is_none() && roles == [Some(Role::Active), Some(Role::Replica)] {
            trace!(self.tracer, "p{partition} moves to n{destination}");
            self.plan(partition).moving_to = Some(destination);
            self.reconcile_move(partition, destination);
        }
    }

    fn reconcile_move(&mut self, partition: PartitionId, replica: NodeId) -> bool {
        let source = self.plan(partition).active;
        let infos = [source, replica].map(|id| self.nodes[id].info(partition));
        let [Some(from), Some(to)] = infos.map(|info| info.filter(|info| info.role.is_some()))
        else {
            return false;
        };
        let route = Route::new(source, replica);
        let must_wait = (self.links.get_mut(&route)).is_some_and(|link| {
            std::mem::take(&mut link.takeover_must_wait[usize::from(partition)])
        });
        match MoveStep::of(from, to, NAMES[replica]) {
            // A takeover may be refused until the source's open prepares have committed.
            MoveStep::NotStarted if from.topology.is_none() && from.open_prepares > 0 => {
                self.set_topology(partition, source, false)
            }
            // Their majority may need the destination, so it must follow again, as a `Follower` does.
            MoveStep::NotStarted | MoveStep::DestinationPending
                if must_wait && from.open_prepares > 0 =>
            {
                self.end_move(partition, false)
            }
            MoveStep::NotStarted | MoveStep::DestinationPending | MoveStep::SourceFenced => {
                return self.ensure_stream(route, partition, StreamKind::TakeOver);
            }
            MoveStep::Arrived | MoveStep::Finished => self.end_move(partition, true),
            _ => self.fail_over(partition),
        }
        true
    }

    /// Finishes or undoes a move, if the engines agree to that.
    pub(super) fn end_move(&mut self, partition: PartitionId, finishes: bool) {
        let active = self.plan(partition).active;
        let Some(destination) = self.plan(partition).moving_to else {
            return;
        };
        let [Some(from), Some(to)] = [active, destination].map(|id| self.nodes[id].engine()) else {
            return;
        };
        let name = NAMES[destination];
        let (ended, path) = match finishes {
            true => (
                finish_move(from, to, name, partition),
                RarePath::MoveFinished,
            ),
            false => (undo_move(from, to, name, partition), RarePath::MoveUndone),
        };
        trace!(self.tracer, "p{partition} {path:?}: {ended:?}");
        if ended.is_ok() {
            self.tracer.count(path);
            let plan = self.plan(partition);
            (plan.active, plan.moving_to) = (if finishes { destination } else { active }, None);
        }
        self.audit(active, Cause::Admin);
        self.audit(destination, Cause::Admin);
    }

    /// A backup does not record how far a move had got, so the node's moves are failed over.
    pub(super) fn abandon_moves_of(&mut self, id: NodeId) {
        for partition in 0..self.partitions {
            let plan = *self.plan(partition);
            if plan.moving_to.is_some() && plan.may_be_active(id) {
                self.fail_over(partition);
            }
        }
    }
}
