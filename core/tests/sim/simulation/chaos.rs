//! The part of a run in which anything can happen.

use std::time::Duration;

use seqfeed::Role;

use super::audit::Cause;
use super::host::Ending;
use super::link::Part;
use super::network::Route;
use super::node::NODES;
use super::report::trace;
use super::schedule::Party;
use super::store::Fault;
use super::{Dice, World};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Transact(Ending),
    WriteSynchronously,
    Sync,
    ChangeCollection,
    Purge,
    Subscribe,
    ConnectClient,
    ProbeRollback,
    Repair,
    SetTopology,
    Rechain,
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
    Crash,
    ShutDown,
    Start,
    BackUp,
    Restore,
}

const ALWAYS: [(Action, usize); 4] = [
    (Action::Transact(Ending::Publish), 24),
    (Action::Repair, 14),
    (Action::Start, 6),
    (Action::Sync, 3),
];

const SOMETIMES: [(Action, usize); 26] = [
    (Action::Transact(Ending::PublishLate), 3),
    (Action::Transact(Ending::Abort), 1),
    (Action::Transact(Ending::Unknown), 1),
    (Action::WriteSynchronously, 8),
    (Action::ChangeCollection, 2),
    (Action::Purge, 2),
    (Action::Subscribe, 4),
    (Action::ConnectClient, 2),
    (Action::ProbeRollback, 2),
    (Action::SetTopology, 1),
    (Action::Rechain, 1),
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
    (Action::Crash, 1),
    (Action::ShutDown, 1),
    (Action::BackUp, 1),
    (Action::Restore, 1),
];

/// The actions of one run, each as often as its weight. A run leaves some out and makes others
/// common, since a fault that is always there hides the ones that need calm to show.
pub(super) fn draw_menu(dice: &mut Dice<'_>) -> Vec<Action> {
    let sometimes = SOMETIMES.map(|(action, weight)| (action, weight * dice.pick(&[0, 1, 1, 3])));
    let weighted = ALWAYS.into_iter().chain(sometimes);
    weighted
        .flat_map(|(action, weight)| std::iter::repeat_n(action, weight))
        .collect()
}

impl World<'_, '_> {
    pub(super) fn run_chaos(&mut self, menu: &[Action], actions: usize) {
        let most_turns = self.dice.pick(&[4, 10, 24]);
        for _ in 0..actions {
            if self.dice.is_spent() {
                return;
            }
            let action = self.dice.pick(menu);
            self.act(action);
            self.audit_roles();
            self.stalls.retain_mut(|(_, actions_left)| {
                *actions_left -= 1;
                *actions_left > 0
            });
            for _ in 0..self.dice.below(most_turns) {
                self.run_someone();
            }
        }
    }

    fn act(&mut self, action: Action) {
        let partition = self.dice.below(self.partitions.into()) as u16;
        let (node, reader) = (self.dice.below(NODES), self.dice.below(self.readers.len()));
        let plan = *self.plan(partition);
        let is_up = self.nodes[node].process.is_some();
        let is_moving = plan.moving_to.is_some() && plan.may_be_active(node);
        match action {
            Action::Transact(ending) => self.transact(partition, ending),
            Action::WriteSynchronously => self.write_synchronously(partition),
            Action::Sync => {
                let reports_late = self.dice.one_in(4);
                self.sync(plan.active, reports_late);
            }
            Action::ChangeCollection => self.change_collection(plan.active),
            Action::Purge => self.purge(node, partition),
            Action::Subscribe => self.subscribe(reader, node),
            Action::ConnectClient => self.connect_client(node),
            Action::ProbeRollback => self.probe_rollback(reader, node, partition),
            Action::Repair => {
                self.repair(partition);
                if self.readers[reader].feed.is_none() {
                    self.subscribe(reader, node);
                }
                if self.client.session.is_none() {
                    self.connect_client(node);
                }
            }
            Action::SetTopology => self.set_topology(partition, plan.active, true),
            Action::Rechain => self.plan(partition).chained = Some(node),
            Action::StartMove => self.start_move(partition, node),
            Action::UndoMove => self.end_move(partition, false),
            Action::FailOver => self.fail_over(partition),
            Action::SetRole if !is_moving => {
                let role = self.dice.pick(&[Role::Replica, Role::Pending, Role::Dead]);
                trace!(self.report, "n{node} p{partition} is made {role}");
                self.call(node, Cause::Admin, |engine| {
                    engine.set_role(partition, role)
                });
            }
            Action::DeletePartition if !is_moving => {
                trace!(self.report, "n{node} p{partition} is deleted");
                self.call(node, Cause::Admin, |engine| {
                    engine.delete_partition(partition)
                });
            }
            Action::ReopenStream => {
                let route = self.draw_route();
                self.close_stream(route, partition);
                if self.dice.one_in(2) {
                    self.repair(partition);
                }
            }
            Action::ForgeRefusal => {
                let route = self.draw_route();
                if let Some(link) = self.links.get_mut(&route) {
                    trace!(self.report, "a refusal is forged on {route:?}");
                    link.forge_refusal(self.dice);
                }
            }
            Action::Cut => {
                let route = self.draw_route();
                self.cut(route);
            }
            Action::Stall => {
                let party = match self.dice.below(6) {
                    0 => Party::Background(node),
                    1 => Party::Reader(reader),
                    2 => Party::Client,
                    _ => Party::Link(self.draw_route(), self.dice.pick(&Part::ALL)),
                };
                self.stalls.push((party, 2 + self.dice.below(40)));
            }
            Action::PassTime => {
                let millis = self.dice.pick(&[2, 2, 1000, 5000, 30_000, 61_000]);
                self.pass(Duration::from_millis(millis));
            }
            Action::BreakStore => {
                let fault = self
                    .dice
                    .pick(&[Fault::Refuse, Fault::LoseReply, Fault::PowerCut]);
                let calls = self.dice.below(12);
                trace!(
                    self.report,
                    "n{node} will meet {fault:?} after {calls} calls"
                );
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

    /// One that has a link, if any has.
    fn draw_route(&mut self) -> Route {
        match self.routes()[..] {
            [] => Route {
                source: 0,
                replica: 1,
            },
            ref routes => self.dice.pick(routes),
        }
    }
}
