//! The part of a run in which anything can happen.

use std::time::Duration;

use seqfeed::cluster::commands::Follow;
use seqfeed::{Role, Topology};

use super::commands::Kind;
use super::node::{Folder, NODES};
use super::report::{Path, trace};
use super::transport::Request;
use super::{Dice, World};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Write,
    WriteDurably,
    /// Writes durably, and goes on just until that is acknowledged.
    AwaitAcknowledgement,
    /// Starts any node that is down, with any source.
    Start,
    StartAlone,
    StartFollowing,
    Retry,
    Watch,
    Settle,
    Promote,
    PromoteAcceptingLoss,
    Confirm,
    Follow,
    Demote,
    Move,
    SetTopology,
    DropCommand,
    /// Goes on until a command of the node gives a step, and holds that back.
    Delay,
    Release,
    AwaitActive,
    AwaitSeal,
    Crash,
    CutPower,
    Cut,
    Isolate,
    Mend,
    PassTime,
    FillDisk,
    BackUp,
    Restore,
    Wipe,
    Clone,
}

const ALWAYS: [(Action, usize); 7] = [
    (Action::Release, 2),
    (Action::Write, 5),
    (Action::WriteDurably, 10),
    (Action::Start, 6),
    (Action::Retry, 8),
    (Action::Settle, 3),
    (Action::Mend, 2),
];

/// Each is in a run's menu with the odds given, so that many runs have none of the faults that
/// excuse a rule.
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

pub(super) fn draw_menu(dice: &mut Dice<'_>) -> Vec<Action> {
    let sometimes = SOMETIMES
        .map(|(action, weight, in_six)| (action, weight * usize::from(dice.below(6) < in_six)));
    let weighted = ALWAYS.into_iter().chain(sometimes);
    weighted
        .flat_map(|(action, weight)| std::iter::repeat_n(action, weight))
        .collect()
}

impl World<'_> {
    /// Starts two to four nodes, of which the first is active, and usually gives them a topology.
    pub(super) fn set_up(&mut self) {
        let count = self.dice.pick(&[2, 2, 3, 3, 3, 4]);
        // Sometimes the last joins only once the chaos has begun.
        let joined = count - usize::from(self.dice.one_in(4));
        self.start(0, None);
        self.settle();
        for _ in 0..self.dice.below(6) {
            self.write(0, false);
        }
        for id in 1..count {
            (self.nodes[id].exists, self.nodes[id].replica_of) = (true, Some(0));
        }
        (1..joined).for_each(|id| self.start(id, Some(0)));
        self.settle();
        self.excuses.has_a_stranger = joined < count;
        let chain = self.dice.pick(&[0, 2, count, count, count, count]);
        if chain > 0 {
            self.set_topology(0, &Vec::from_iter(1..chain));
            self.settle();
        }
    }

    pub(super) fn run_chaos(&mut self, menu: &[Action], actions: usize) {
        let most_turns = self.dice.pick(&[6, 20, 60]);
        let tells_stories = self.dice.one_in(2);
        for round in 0..actions {
            let existing = Vec::from_iter((0..NODES).filter(|&id| self.nodes[id].exists));
            let (node, other) = (self.dice.pick(&existing), self.dice.pick(&existing));
            let steps = match tells_stories && self.dice.one_in(2 + round) {
                true => self.draw_story(),
                false => vec![(self.dice.pick(menu), node, other)],
            };
            for (action, node, other) in steps {
                self.act(action, node, other);
                self.poll_commands();
                for _ in 0..self.dice.below(most_turns) {
                    self.run_someone();
                }
                self.check_wholeness();
            }
        }
    }

    /// It gives up after a while.
    fn run_until(&mut self, is_so: impl Fn(&Self) -> bool) {
        for _ in 0..200 {
            if !is_so(self) {
                self.run_someone();
            }
        }
    }

    /// Gives a turn to a request, an engine, or one end of a link.
    pub(super) fn run_someone(&mut self) {
        let (requests, links) = (2 * self.requests.len(), 2 * self.links.len());
        let busy = (0..NODES)
            .filter(|&id| (self.nodes[id].process.as_ref()).is_some_and(|it| !it.is_idle));
        let busy = Vec::from_iter(busy);
        match self.dice.below((requests + links + busy.len()).max(1)) {
            turn if turn < requests => {
                let request = self.requests.remove(turn / 2);
                self.serve(request);
            }
            turn if turn < requests + links => {
                let route = self.links.keys().nth((turn - requests) / 2);
                self.run_link(*route.unwrap(), turn % 2 == 0);
            }
            turn => busy
                .get(turn - requests - links)
                .into_iter()
                .for_each(|&id| _ = self.step(id)),
        }
        self.poll_commands();
    }

    fn act(&mut self, action: Action, node: usize, other: usize) {
        let partition = self.dice.below(self.partitions.into()) as u16;
        let only = self.dice.one_in(4).then_some(partition);
        let others = Vec::from_iter((0..NODES).filter(|&id| id != node));
        let kind = match action {
            Action::Promote | Action::PromoteAcceptingLoss => {
                let accepts_loss = matches!(action, Action::PromoteAcceptingLoss);
                let gives_all = !accepts_loss && self.dice.one_in(2);
                let others = others
                    .into_iter()
                    .filter(|&id| gives_all && self.is_serving(id));
                Kind::Promote {
                    others: others.collect(),
                    accepts_loss,
                }
            }
            Action::Confirm => Kind::Confirm,
            Action::Follow => Kind::Follow(
                other,
                self.dice.pick(&[Follow::Replicas, Follow::WhereActive]),
            ),
            Action::Demote => Kind::Follow(other, Follow::AcceptingLoss),
            Action::Move => Kind::MoveFrom(other),
            _ => return self.cause(action, partition, node, other),
        };
        for _ in 0..self.dice.pick(&[1, 1, 1, 2]) {
            if self.is_serving(node) {
                self.launch(node, kind.clone(), only);
            }
        }
    }

    /// Anything but a command.
    fn cause(&mut self, action: Action, partition: u16, node: usize, other: usize) {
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
                let is_due = |it: &Request| it.context.node == node && it.has_steps();
                self.run_until(|world| world.requests.iter().any(is_due));
                (self.delayed).extend(self.requests.extract_if(.., |it| is_due(it)));
            }
            Action::Release => self.requests.append(&mut self.delayed),
            Action::Start => {
                let is_down =
                    |&id: &usize| self.nodes[id].exists && self.nodes[id].process.is_none();
                let down = Vec::from_iter((0..NODES).filter(is_down));
                if !down.is_empty() {
                    let id = self.dice.pick(&down);
                    let old = self.nodes[id].replica_of;
                    let other = Some(other).filter(|&other| other != id).or(old);
                    let source = self.dice.pick(&[old, old, old, other, None]);
                    self.start_if_down(id, source);
                }
            }
            Action::StartAlone => self.start_if_down(node, None),
            Action::StartFollowing => self.start_if_down(node, Some(other)),
            Action::Retry => (0..NODES).for_each(|id| self.retry(id)),
            Action::Watch => self.watch(node),
            Action::Settle => self.settle(),
            Action::SetTopology => {
                let members = (0..NODES).filter(|&id| self.nodes[id].exists && self.dice.one_in(2));
                let members = Vec::from_iter(members);
                self.excuses.has_changed_a_chain |= self.set_topology(node, &members);
            }
            Action::DropCommand => {
                let typed = Vec::from_iter(self.operator_commands());
                if !typed.is_empty() {
                    let dropped = self.commands.remove(self.dice.pick(&typed));
                    trace!(
                        self.report,
                        "n{} drops {:?}", dropped.context.node, dropped.context.kind
                    );
                    self.report.count(Path::CommandDropped);
                }
            }
            Action::Crash => self.crash(node),
            Action::CutPower if self.nodes[node].process.is_some() => {
                self.nodes[node].folder.disk.notes().calls_left = Some(1 + self.dice.below(5));
            }
            Action::Cut if node != other => {
                let both_ways = self.dice.one_in(2).then_some((other, node));
                self.cut([(node, other)].into_iter().chain(both_ways));
            }
            Action::Isolate => {
                let others = (0..NODES).filter(|&id| id != node);
                self.cut(others.flat_map(|id| [(id, node), (node, id)]));
            }
            Action::Mend => self.cuts.retain(|&(from, to)| from != node && to != node),
            Action::PassTime => {
                self.now += Duration::from_secs(2);
                (self.nodes.iter_mut().flat_map(|it| &mut it.process))
                    .for_each(|it| it.is_idle = false);
            }
            Action::FillDisk => self.nodes[node].folder.disk.notes().is_full ^= true,
            Action::BackUp => self.nodes[node].backup = Some(self.nodes[node].folder.copy()),
            Action::Restore => {
                if let Some(backup) = self.nodes[node].backup.as_ref().map(Folder::copy) {
                    self.replace_folder(node, backup);
                }
            }
            Action::Wipe => {
                let name = self.nodes[node].folder.name;
                self.replace_folder(
                    node,
                    Folder {
                        name,
                        ..Folder::default()
                    },
                );
            }
            Action::Clone => {
                self.replace_folder(NODES - 1, self.nodes[node].folder.copy());
                self.nodes[NODES - 1].replica_of = self.nodes[node].replica_of;
            }
            _ => {}
        }
    }

    fn start_if_down(&mut self, id: usize, source: Option<usize>) {
        // Healing needs starts of its own.
        if self.nodes[id].process.is_none() && self.backgrounds.len() > 4 * NODES {
            // A new node that is given no source starts a cluster of its own.
            let is_new = self.nodes[id].folder.disk.is_new();
            self.excuses.has_replaced_a_folder |= source.is_none() && is_new;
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
        trace!(self.report, "cut: {:?}", self.cuts);
        self.excuses.has_cut = true;
        let cuts = self.cuts.clone();
        self.drop_links(|route| cuts.contains(&route));
    }

    /// Returns whether any partition may have taken it.
    pub(super) fn set_topology(&mut self, node: usize, members: &[usize]) -> bool {
        let mut names = vec![self.nodes[node].folder.name];
        for name in members.iter().map(|&id| self.nodes[id].folder.name) {
            names.extend((!names.contains(&name) && names.len() < 4).then_some(name));
        }
        let Some(process) = self.nodes[node]
            .process
            .as_ref()
            .filter(|it| it.has_started)
        else {
            return false;
        };
        trace!(self.report, "n{node} is given the topology {names:?}");
        let topology = Topology::new(names).unwrap();
        let earlier = (0..self.partitions).flat_map(|it| self.durable_writes(it));
        self.chains.push((topology.clone(), earlier.collect()));
        let is_active = |&it: &u16| self.role(node, it) == Some(Role::Active);
        let active = Vec::from_iter((0..self.partitions).filter(is_active));
        // The power may be cut before it is saved, or after.
        (active.iter()).for_each(|&it| drop(process.engine.set_topology(it, topology.clone())));
        self.observe(node, None);
        !active.is_empty()
    }
}
