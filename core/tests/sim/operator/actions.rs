//! The random phase of a run: writes, the operator's commands and injected faults. Each step is one
//! action from the run's mix or a whole scenario, and the scheduler runs after each action.

use std::time::Duration;

use seqfeed::cluster::commands::FollowMode;
use seqfeed::{Role, Topology};

use super::commands::CommandKind;
use super::node::{DataDir, NODES};
use super::tracer::{RarePath, trace};
use super::transport::SimRequest;
use super::{SimRng, World};
use crate::common::links::Network;

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Write,
    WriteDurably,
    /// Writes durably, and runs only until the write is acknowledged.
    AwaitAcknowledgement,
    /// Starts any node that is down, with any source.
    Start,
    StartAlone,
    StartFollowing,
    /// Makes every node request the streams that it lacks.
    Retry,
    Watch,
    /// Runs every task until all are idle.
    Settle,
    Promote,
    PromoteAcceptingLoss,
    Confirm,
    Follow,
    /// Runs `follow`, accepting loss.
    Demote,
    Move,
    SetTopology,
    DropCommand,
    /// Runs until a command of the node sends a step, and holds that request back.
    Delay,
    Release,
    AwaitActive,
    AwaitSeal,
    Crash,
    CutPower,
    Cut,
    Isolate,
    Reconnect,
    PassTime,
    FillDisk,
    BackUp,
    Restore,
    Wipe,
    Clone,
}

/// The actions that are in every run's mix, with their weights.
const ALWAYS: [(Action, usize); 7] = [
    (Action::Release, 2),
    (Action::Write, 5),
    (Action::WriteDurably, 10),
    (Action::Start, 6),
    (Action::Retry, 8),
    (Action::Settle, 3),
    (Action::Reconnect, 2),
];

/// Each row is an action, its weight, and its chance in six of being in a run's mix. Many runs
/// therefore have none of the faults that exempt them from a rule.
const SOMETIMES: [(Action, usize, usize); 20] = [
    (Action::Delay, 3, 3),
    (Action::Watch, 6, 4),
    (Action::Promote, 6, 5),
    (Action::Confirm, 4, 4),
    (Action::Follow, 3, 4),
    (Action::Move, 4, 3),
    (Action::DropCommand, 2, 3),
    (Action::Crash, 4, 4),
    (Action::CutPower, 1, 2),
    (Action::PassTime, 1, 3),
    (Action::Cut, 3, 2),
    (Action::Isolate, 2, 2),
    (Action::SetTopology, 2, 2),
    (Action::PromoteAcceptingLoss, 1, 1),
    (Action::Demote, 2, 2),
    (Action::FillDisk, 1, 1),
    (Action::BackUp, 2, 6),
    (Action::Restore, 2, 2),
    (Action::Wipe, 1, 1),
    (Action::Clone, 1, 1),
];

pub(super) fn draw_mix(rng: &mut SimRng<'_>) -> Vec<Action> {
    let sometimes = SOMETIMES
        .map(|(action, weight, in_six)| (action, weight * usize::from(rng.below(6) < in_six)));
    let weighted = ALWAYS.into_iter().chain(sometimes);
    weighted
        .flat_map(|(action, weight)| std::iter::repeat_n(action, weight))
        .collect()
}

impl World<'_> {
    /// Starts two to four nodes, of which the first is active, and usually gives them a topology.
    pub(super) fn set_up(&mut self) {
        let count = self.rng.pick(&[2, 2, 3, 3, 3, 4]);
        // Sometimes the last node joins only during the random phase.
        let joined = count - usize::from(self.rng.one_in(4));
        self.start(0, None);
        self.settle();
        for _ in 0..self.rng.below(6) {
            self.write(0, false);
        }
        for id in 1..count {
            (self.nodes[id].exists, self.nodes[id].replica_of) = (true, Some(0));
        }
        (1..joined).for_each(|id| self.start(id, Some(0)));
        self.settle();
        self.exemptions.has_late_joiner = joined < count;
        let chain = self.rng.pick(&[0, 2, count, count, count, count]);
        if chain > 0 {
            self.set_topology(0, &Vec::from_iter(1..chain));
            self.settle();
        }
    }

    pub(super) fn run_actions(&mut self, mix: &[Action], actions: usize) {
        let max_turns = self.rng.pick(&[6, 20, 60]);
        let uses_scenarios = self.rng.one_in(2);
        for round in 0..actions {
            let existing = Vec::from_iter((0..NODES).filter(|&id| self.nodes[id].exists));
            let (node, other) = (self.rng.pick(&existing), self.rng.pick(&existing));
            let steps = match uses_scenarios && self.rng.one_in(2 + round) {
                true => self.draw_scenario(),
                false => vec![(self.rng.pick(mix), node, other)],
            };
            for (action, node, other) in steps {
                self.act(action, node, other);
                self.poll_commands();
                for _ in 0..self.rng.below(max_turns) {
                    self.run_one_task();
                }
                self.check_partial_copies();
                self.use_names();
            }
        }
    }

    fn act(&mut self, action: Action, node: usize, other: usize) {
        let partition = self.rng.below(self.partitions.into()) as u16;
        let only = self.rng.one_in(4).then_some(partition);
        let kind = match action {
            Action::Promote => {
                let names_all = self.rng.one_in(2);
                let others =
                    (0..NODES).filter(|&id| names_all && id != node && self.is_serving(id));
                CommandKind::Promote(others.collect())
            }
            Action::PromoteAcceptingLoss => CommandKind::ForcePromote,
            Action::Confirm => CommandKind::Confirm,
            Action::Follow => {
                let mode = self
                    .rng
                    .pick(&[FollowMode::Replicas, FollowMode::WhereActive]);
                CommandKind::Follow(other, mode)
            }
            Action::Demote => CommandKind::Follow(other, FollowMode::AcceptingLoss),
            Action::Move => CommandKind::MoveFrom(other),
            _ => return self.perform(action, partition, node, other),
        };
        for _ in 0..self.rng.pick(&[1, 1, 1, 2]) {
            if self.is_serving(node) {
                self.launch(node, kind.clone(), only);
            }
        }
    }

    /// Performs any action that is not an operator's command.
    fn perform(&mut self, action: Action, partition: u16, node: usize, other: usize) {
        match action {
            Action::Write => self.write(partition, false),
            Action::WriteDurably => self.write(partition, true),
            Action::AwaitAcknowledgement => {
                self.write(partition, true);
                self.run_until(|world| world.waiters.is_empty());
            }
            Action::AwaitActive => {
                self.run_until(|world| world.role(node, 0) == Some(Role::Active));
            }
            Action::AwaitSeal => {
                let term = |world: &Self| world.info(node, 0).map(|info| info.term);
                let before = term(self);
                self.run_until(|world| term(world) != before);
            }
            Action::Delay => {
                let is_due =
                    |request: &SimRequest| request.context.node == node && request.has_steps();
                self.run_until(|world| world.requests.iter().any(is_due));
                (self.delayed).extend(self.requests.extract_if(.., |r| is_due(r)));
            }
            Action::Release => self.requests.append(&mut self.delayed),
            Action::Start => {
                let is_down =
                    |&id: &usize| self.nodes[id].exists && self.nodes[id].process.is_none();
                let down = Vec::from_iter((0..NODES).filter(is_down));
                if !down.is_empty() {
                    let id = self.rng.pick(&down);
                    let old = self.nodes[id].replica_of;
                    let other = Some(other).filter(|&other| other != id).or(old);
                    let source = self.rng.pick(&[old, old, old, other, None]);
                    self.start_if_down(id, source);
                }
            }
            Action::StartAlone => self.start_if_down(node, None),
            Action::StartFollowing => self.start_if_down(node, Some(other)),
            Action::Retry => (0..NODES).for_each(|id| self.retry(id)),
            Action::Watch => self.watch(node),
            Action::Settle => self.settle(),
            Action::SetTopology => {
                let members = (0..NODES).filter(|&id| self.nodes[id].exists && self.rng.one_in(2));
                let members = Vec::from_iter(members);
                self.exemptions.has_changed_chain |= self.set_topology(node, &members);
            }
            Action::DropCommand => {
                let running = Vec::from_iter(self.operator_commands());
                if !running.is_empty() {
                    let dropped = self.commands.remove(self.rng.pick(&running)).context;
                    trace!(self.tracer, "n{} drops {:?}", dropped.node, dropped.kind);
                    self.tracer.count(RarePath::CommandDropped);
                }
            }
            Action::Crash => self.crash(node),
            Action::CutPower if self.nodes[node].process.is_some() => {
                self.nodes[node].dir.disk.monitor().calls_left = Some(1 + self.rng.below(5));
            }
            Action::Cut if node != other => {
                let both_ways = self.rng.one_in(2).then_some((other, node));
                self.cut([(node, other)].into_iter().chain(both_ways));
            }
            Action::Isolate => {
                let others = (0..NODES).filter(|&id| id != node);
                self.cut(others.flat_map(|id| [(id, node), (node, id)]));
            }
            Action::Reconnect => self.cuts.retain(|&(from, to)| from != node && to != node),
            Action::PassTime => {
                self.now += Duration::from_secs(2);
                for process in self.nodes.iter_mut().flat_map(|node| &mut node.process) {
                    process.is_idle = false;
                }
            }
            Action::FillDisk => self.nodes[node].dir.disk.monitor().is_full ^= true,
            Action::BackUp => self.nodes[node].backup = Some(self.nodes[node].dir.copy()),
            Action::Restore => {
                if let Some(backup) = self.nodes[node].backup.as_ref().map(DataDir::copy) {
                    self.replace_dir(node, backup);
                }
            }
            Action::Wipe => {
                self.replace_dir(node, DataDir::empty(self.nodes[node].dir.name));
            }
            Action::Clone => {
                self.replace_dir(NODES - 1, self.nodes[node].dir.copy());
                self.nodes[NODES - 1].replica_of = self.nodes[node].replica_of;
            }
            _ => {}
        }
    }

    fn start_if_down(&mut self, id: usize, source: Option<usize>) {
        // Some starts are reserved for the convergence phase.
        if self.nodes[id].process.is_none() && self.backgrounds.len() > 4 * NODES {
            // A new node that is given no source starts a cluster of its own.
            let is_new = self.nodes[id].dir.disk.is_new();
            self.exemptions.has_replaced_dir |= source.is_none() && is_new;
            self.start(id, source);
        }
    }

    pub(super) fn retry(&mut self, id: usize) {
        if self.is_serving(id) {
            self.ask_for_streams(id);
        }
    }

    fn cut(&mut self, pairs: impl Iterator<Item = (usize, usize)>) {
        self.cuts.extend(pairs);
        trace!(self.tracer, "cut: {:?}", self.cuts);
        self.exemptions.has_cut = true;
        let cuts = self.cuts.clone();
        self.drop_links(|route| cuts.contains(&route));
    }

    /// Sets a chain of `node` and `members`. Returns whether any partition may have saved it.
    pub(super) fn set_topology(&mut self, node: usize, members: &[usize]) -> bool {
        let mut names = vec![self.nodes[node].dir.name];
        for name in members.iter().map(|&id| self.nodes[id].dir.name) {
            names.extend((!names.contains(&name) && names.len() < 4).then_some(name));
        }
        if !self.is_serving(node) {
            return false;
        }
        trace!(self.tracer, "n{node} is given the topology {names:?}");
        let topology = Topology::new(names).unwrap();
        let earlier = (0..self.partitions).flat_map(|id| self.durable_writes(id));
        self.chains.push((topology.clone(), earlier.collect()));
        let is_active = |&id: &u16| self.role(node, id) == Some(Role::Active);
        let active = Vec::from_iter((0..self.partitions).filter(is_active));
        // The power may be cut before it is saved, or after.
        let engine = &self.process(node).engine;
        for &partition in &active {
            _ = engine.set_topology(partition, topology.clone());
        }
        self.observe(node, None);
        !active.is_empty()
    }
}
