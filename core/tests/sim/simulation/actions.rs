//! The random phase of a run: workload, administration and injected faults. Each run draws its own
//! mix of actions, and the scheduler runs a few tasks after each action.

use std::time::Duration;

use seqfeed::{Maintenance, Role};

use super::audit::Cause;
use super::host::TxnOutcome;
use super::link::LinkTask;
use super::network::Route;
use super::node::NODES;
use super::schedule::Task;
use super::state::SimWrite;
use super::store::Fault;
use super::tracer::trace;
use super::{SimRng, World};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Transact(TxnOutcome),
    WriteSynchronously,
    Sync,
    ChangeCollection,
    Purge,
    Subscribe,
    /// Takes one step of the named subscriber.
    UseName,
    ConnectClient,
    ProbeRollback,
    /// Runs the coordinator for one partition, and reconnects a reader and the client if needed.
    Reconcile,
    SetTopology,
    /// Plans for one replica to follow the other replica.
    ChainReplica,
    StartMove,
    UndoMove,
    FailOver,
    SetRole,
    DeletePartition,
    ReopenStream,
    ForgeRefusal,
    Cut,
    Stall,
    PassTime,
    BreakStore,
    /// Has a store report that a row differs from its history.
    ReportStaleRow,
    Crash,
    ShutDown,
    Start,
    BackUp,
    Restore,
}

/// The actions that are in every run's mix, with their weights.
const ALWAYS: [(Action, usize); 4] = [
    (Action::Transact(TxnOutcome::Publish), 24),
    (Action::Reconcile, 14),
    (Action::Start, 6),
    (Action::Sync, 3),
];

const SOMETIMES: [(Action, usize); 28] = [
    (Action::Transact(TxnOutcome::PublishLate), 3),
    (Action::Transact(TxnOutcome::Abort), 1),
    (Action::Transact(TxnOutcome::Unknown), 1),
    (Action::WriteSynchronously, 8),
    (Action::ChangeCollection, 2),
    (Action::Purge, 2),
    (Action::Subscribe, 4),
    (Action::UseName, 10),
    (Action::ConnectClient, 2),
    (Action::ProbeRollback, 2),
    (Action::SetTopology, 1),
    (Action::ChainReplica, 1),
    (Action::StartMove, 3),
    (Action::UndoMove, 1),
    (Action::FailOver, 1),
    (Action::SetRole, 1),
    (Action::DeletePartition, 1),
    (Action::ReopenStream, 3),
    (Action::ForgeRefusal, 1),
    (Action::Cut, 2),
    (Action::Stall, 4),
    (Action::PassTime, 4),
    (Action::BreakStore, 2),
    (Action::ReportStaleRow, 1),
    (Action::Crash, 1),
    (Action::ShutDown, 1),
    (Action::BackUp, 1),
    (Action::Restore, 1),
];

/// Returns one run's actions, each repeated by its weight. A run omits some and favours others,
/// because a fault that is always present hides the bugs that need a quiet spell to appear.
pub(super) fn draw_mix(rng: &mut SimRng<'_>) -> Vec<Action> {
    let sometimes = SOMETIMES.map(|(action, weight)| (action, weight * rng.pick(&[0, 1, 1, 3])));
    let weighted = ALWAYS.into_iter().chain(sometimes);
    weighted
        .flat_map(|(action, weight)| std::iter::repeat_n(action, weight))
        .collect()
}

impl World<'_, '_> {
    pub(super) fn run_actions(&mut self, mix: &[Action], actions: usize) {
        let max_turns = self.rng.pick(&[4, 10, 24]);
        for _ in 0..actions {
            if self.rng.is_spent() {
                return;
            }
            let action = self.rng.pick(mix);
            self.act(action);
            self.read_during_moves();
            self.check_names();
            self.audit_roles();
            self.stalls.retain_mut(|(_, actions_left)| {
                *actions_left -= 1;
                *actions_left > 0
            });
            for _ in 0..self.rng.below(max_turns) {
                self.run_one_task();
            }
        }
    }

    fn act(&mut self, action: Action) {
        let partition = self.rng.below(self.partitions.into()) as u16;
        let (node, reader) = (self.rng.below(NODES), self.rng.below(self.readers.len()));
        let plan = *self.plan(partition);
        let is_up = self.nodes[node].process.is_some();
        let is_moving = plan.moving_to.is_some() && plan.may_be_active(node);
        if matches!(
            action,
            Action::SetRole | Action::DeletePartition | Action::BreakStore | Action::UndoMove
        ) {
            self.named.allow_older();
        }
        match action {
            Action::Transact(outcome) => self.transact(partition, outcome),
            Action::WriteSynchronously => self.write_synchronously(partition),
            Action::ReportStaleRow => {
                let key = SimWrite::draw(0, self.rng).key;
                trace!(self.tracer, "n{node} p{partition} finds {key:?} stale");
                let keys = vec![(key.collection, key.name().into())];
                let node = &mut self.nodes[node];
                if let Some(process) = &mut node.process {
                    node.store.device().maintenance = Some(Maintenance::Refetch(partition, keys));
                    node.store.device().has_reported_stale_rows = true;
                    process.is_idle = false;
                }
            }
            Action::Sync => {
                let reports_late = self.rng.one_in(4);
                self.sync(plan.active, reports_late);
            }
            Action::ChangeCollection => self.change_collection(plan.active),
            Action::Purge => self.purge_behind_names(node, partition),
            Action::UseName => self.use_name(partition),
            Action::Subscribe => self.subscribe(reader, node),
            Action::ConnectClient => self.connect_client(node),
            Action::ProbeRollback => self.probe_rollback(reader, node, partition),
            Action::Reconcile => {
                self.reconcile(partition);
                if self.readers[reader].feed.is_none() {
                    self.subscribe(reader, node);
                }
                if self.client.connection.is_none() {
                    self.connect_client(node);
                }
            }
            Action::SetTopology => self.set_topology(partition, plan.active, true),
            Action::ChainReplica => self.plan(partition).chained = Some(node),
            Action::StartMove => self.start_move(partition, node),
            Action::UndoMove => self.end_move(partition, false),
            Action::FailOver => self.fail_over(partition),
            Action::SetRole if !is_moving => {
                let role = self.rng.pick(&[Role::Replica, Role::Pending, Role::Dead]);
                trace!(self.tracer, "n{node} p{partition} is made {role}");
                self.call(node, Cause::Admin, |engine| {
                    engine.set_role(partition, role)
                });
            }
            Action::DeletePartition if !is_moving => {
                trace!(self.tracer, "n{node} p{partition} is deleted");
                self.call(node, Cause::Admin, |engine| {
                    engine.delete_partition(partition)
                });
            }
            Action::ReopenStream => {
                let route = self.draw_route();
                self.close_stream(route, partition);
                if self.rng.one_in(2) {
                    self.reconcile(partition);
                }
            }
            Action::ForgeRefusal => {
                let route = self.draw_route();
                if let Some(link) = self.links.get_mut(&route) {
                    trace!(self.tracer, "a refusal is forged on {route:?}");
                    link.forge_refusal(self.rng);
                }
            }
            Action::Cut => {
                let route = self.draw_route();
                self.cut(route);
            }
            Action::Stall => {
                let task = match self.rng.below(6) {
                    0 => Task::Background(node),
                    1 => Task::Reader(reader),
                    2 => Task::Client,
                    _ => Task::Link(self.draw_route(), self.rng.pick(&LinkTask::ALL)),
                };
                self.stalls.push((task, 2 + self.rng.below(40)));
            }
            Action::PassTime => {
                let millis = self.rng.pick(&[2, 2, 1000, 5000, 30_000, 61_000]);
                self.advance_clock(Duration::from_millis(millis));
            }
            Action::BreakStore => {
                let fault = self
                    .rng
                    .pick(&[Fault::Refuse, Fault::LoseReply, Fault::PowerCut]);
                let calls = self.rng.below(12);
                trace!(self.tracer, "n{node} gets {fault:?} in {calls} calls");
                self.nodes[node].store.device().fault = Some((fault, calls));
            }
            Action::Crash if is_up => self.crash(node),
            Action::ShutDown => self.shut_down(node),
            Action::Start => {
                let down = (0..NODES).find(|&id| self.nodes[id].process.is_none());
                if let Some(id) = down.filter(|_| self.has_starts_to_spare()) {
                    self.start(id);
                }
            }
            Action::BackUp => {
                let backup = self.nodes[node].store.device().disk.backup();
                self.nodes[node].backup = Some(backup);
            }
            Action::Restore => self.restore(node),
            Action::SetRole | Action::DeletePartition | Action::Crash => {}
        }
    }

    /// Picks a route that has a link, if there is any.
    fn draw_route(&mut self) -> Route {
        match self.routes()[..] {
            [] => Route::new(0, 1),
            ref routes => self.rng.pick(routes),
        }
    }
}
