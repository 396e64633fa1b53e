//! The random phase of a run: writes, the operator's requests and injected faults. Each step is one
//! action from the run's mix or a whole scenario, and the scheduler runs after each action.

use std::time::Duration;

use seqfeed::Role;
use seqfeed::cluster::coordinator::MemberState;

use super::jobs::JobKind;
use super::schedule::Part;
use super::tracer::trace;
use super::transport::RequestKind;
use super::{SimRng, World};
use crate::common::disk::Disk;

/// Some starts are reserved for the convergence phase.
const RESERVED_STARTS: usize = 32;
/// Faults can keep a cluster busy for ever, so the random phase waits for no more tasks than this.
const PATIENCE: usize = 1500;

/// Something that a scenario waits for, of one node's copy of partition 0.
#[derive(Clone, Copy, Debug)]
pub(super) enum Until {
    /// The timers no longer change anything.
    Quiet,
    Is(Role),
    NewTerm,
    Streaming,
    /// The copy has more than one change that it has yet to sync.
    Unsynced,
    /// The copy has discarded some writes.
    Rewound,
    /// The map has a next chain, or has none.
    Changing(bool),
    Moving,
    Appointed,
    Delayed,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Write,
    WriteDurably,
    /// Writes durably, and runs only until the write is acknowledged.
    Acknowledge,
    Await(Until),
    FireTimers,
    /// Lets writes time out, and the leases expire that nobody renews.
    PassTime,
    /// Starts the node if it is down, or has yet to join.
    Start,
    /// Starts any node that has crashed or stopped.
    Recover,
    /// Heals every fault of the node but a crash.
    Heal,
    Crash,
    /// Crashes the node, and ends its lease.
    Kill,
    CutPower,
    Wipe,
    Lose,
    BackUp,
    Restore,
    Freeze,
    Stall(Part),
    /// Makes some parts of the node slow.
    Slow,
    Cut,
    /// Cuts the node off from every other node.
    Isolate,
    CutFromEtcd,
    /// Cuts the node off from etcd, and ends its lease.
    Depose,
    EndLease,
    EndLeaseEarly,
    LoseCalls,
    /// Takes etcd down, or brings it back.
    Outage,
    LoseEtcd,
    /// Holds back the node's next request of that kind.
    Delay(RequestKind),
    /// Fails the node's takeovers and delayed requests. They may still take effect.
    TimeOut,
    Release,
    DropJob,
    Stop,
    /// Asks the other node to set the state of this one.
    Set(MemberState),
    AcceptLoss,
    Adopt,
}

/// Each row is an action, its weight, and its chance in twelve of being in a run's mix. Many runs
/// therefore have none of the faults that exempt them from a rule.
const MIX: &[(Action, usize, usize)] = &[
    (Action::Write, 4, 12),
    (Action::WriteDurably, 8, 12),
    (Action::Acknowledge, 4, 12),
    (Action::Await(Until::Quiet), 2, 12),
    (Action::FireTimers, 2, 12),
    (Action::PassTime, 3, 12),
    (Action::Recover, 6, 12),
    (Action::Heal, 5, 12),
    (Action::Release, 2, 12),
    (Action::Adopt, 2, 12),
    (Action::Start, 3, 8),
    (Action::Slow, 3, 8),
    (Action::Crash, 2, 6),
    (Action::Kill, 4, 8),
    (Action::CutPower, 2, 4),
    (Action::Wipe, 1, 3),
    (Action::Lose, 1, 2),
    (Action::BackUp, 2, 6),
    (Action::Restore, 2, 2),
    (Action::Freeze, 2, 4),
    (Action::Stall(Part::Watch), 2, 4),
    (Action::Stall(Part::Links), 2, 3),
    (Action::Stall(Part::Engine), 1, 3),
    (Action::Stall(Part::Duties), 1, 3),
    (Action::Cut, 3, 4),
    (Action::Isolate, 2, 4),
    (Action::CutFromEtcd, 1, 4),
    (Action::Depose, 3, 6),
    (Action::EndLease, 3, 6),
    (Action::EndLeaseEarly, 2, 4),
    (Action::LoseCalls, 3, 4),
    (Action::Outage, 2, 2),
    (Action::LoseEtcd, 1, 2),
    (Action::Delay(RequestKind::Reports), 1, 4),
    (Action::Delay(RequestKind::Steps), 3, 4),
    (Action::Delay(RequestKind::TakeOver), 2, 4),
    (Action::Delay(RequestKind::Swap), 3, 4),
    (Action::TimeOut, 3, 8),
    (Action::DropJob, 4, 6),
    (Action::Stop, 2, 4),
    (Action::Set(MemberState::Draining), 3, 6),
    (Action::Set(MemberState::Serving), 3, 8),
    (Action::Set(MemberState::Retired), 2, 3),
    (Action::AcceptLoss, 2, 3),
];

pub(super) fn draw_mix(rng: &mut SimRng<'_>) -> Vec<Action> {
    let drawn = MIX
        .iter()
        .filter(|(.., in_twelve)| rng.below(12) < *in_twelve);
    (drawn.flat_map(|&(action, weight, _)| std::iter::repeat_n(action, weight))).collect()
}

impl World<'_> {
    pub(super) fn run_actions(&mut self, mix: &[Action], actions: usize) {
        let max_tasks = self.rng.pick(&[10, 40, 150]);
        let uses_scenarios = actions < 10 || self.rng.one_in(2);
        for round in 0..actions {
            if uses_scenarios && self.rng.one_in(1 + 3 * round) {
                let max_tasks = self.rng.pick(&[1, 1, 4, 20]);
                for (action, node, other) in self.draw_scenario() {
                    self.act(action, (node, other), 0, max_tasks);
                }
            } else {
                let nodes = [(); 2].map(|()| self.rng.below(self.nodes.len()));
                let partition = self.rng.below(self.layout.partitions.into()) as u16;
                let action = self.rng.pick(mix);
                self.act(action, nodes.into(), partition, max_tasks);
            }
        }
    }

    /// Performs an action, and then runs fewer than `max_tasks` tasks.
    fn act(
        &mut self,
        action: Action,
        (node, other): (usize, usize),
        partition: u16,
        max_tasks: usize,
    ) {
        trace!(self.tracer, "-- {action:?} n{node} n{other}");
        match action {
            Action::Write => self.write(partition, false),
            Action::WriteDurably => self.write(partition, true),
            Action::Acknowledge => {
                let first = self.writes.len();
                self.write(partition, true);
                self.run_until(PATIENCE, |it| {
                    it.writes[first..].iter().any(|it| it.is_acknowledged)
                });
            }
            Action::Await(until) => self.wait(until, node),
            Action::FireTimers => (0..self.nodes.len()).for_each(|id| self.fire_timers(id, false)),
            Action::PassTime => self.pass_time(),
            Action::Start => self.start_if_down(node),
            Action::Recover => {
                let down = self
                    .nodes_where(|id| self.nodes[id].exists && self.nodes[id].process.is_none());
                if !down.is_empty() {
                    let id = self.rng.pick(&down);
                    self.start_if_down(id);
                }
            }
            Action::Heal => self.heal(node),
            Action::Crash => self.crash(node),
            Action::Kill => {
                self.crash(node);
                self.end_lease(node, false);
            }
            Action::CutPower if self.nodes[node].process.is_some() => {
                self.nodes[node].disk.monitor().calls_left = Some(1 + self.rng.below(5));
            }
            Action::Wipe => _ = self.wipe(node, Disk::default()),
            Action::Lose => self.lose(node),
            Action::BackUp => self.nodes[node].backup = Some(self.nodes[node].disk.synced_copy()),
            Action::Restore => {
                if let Some(backup) = self.nodes[node].backup.as_ref().map(Disk::synced_copy) {
                    self.wipe(node, backup);
                }
            }
            Action::Freeze => self.nodes[node].stalled = Part::FROZEN,
            Action::Stall(part) => self.nodes[node].stalled |= part.bit(),
            Action::Slow => {
                self.nodes[node].slow = (self.rng.below(128) & self.rng.below(128)) as u8
            }
            Action::Cut if node != other => {
                let both_ways = self.rng.one_in(2).then_some((other, node));
                self.cut([(node, other)].into_iter().chain(both_ways));
            }
            Action::Isolate => {
                let others = (0..self.nodes.len()).filter(|&id| id != node);
                self.cut(others.flat_map(|id| [(id, node), (node, id)]));
            }
            Action::CutFromEtcd => self.nodes[node].is_cut_from_etcd = true,
            Action::Depose => {
                self.nodes[node].is_cut_from_etcd = true;
                self.end_lease(node, false);
            }
            Action::EndLease => self.end_lease(node, false),
            Action::EndLeaseEarly => self.end_lease(node, true),
            Action::LoseCalls => self.nodes[node].has_lossy_etcd = true,
            Action::Outage => self.etcd.is_down ^= true,
            Action::LoseEtcd => self.lose_etcd(),
            Action::Delay(kind) => self.delays.push((node, kind)),
            Action::TimeOut => {
                let remote = self.delayed.iter_mut().filter(|it| !it.is_local());
                (remote.filter(|it| it.caller.node == node)).for_each(|it| it.time_out());
                self.time_out_takeovers(node);
            }
            Action::Release => self.requests.append(&mut self.delayed),
            Action::DropJob => self.drop_job(node),
            Action::Stop => {
                (self.nodes[node].process.iter_mut()).for_each(|it| it.is_stopping = true)
            }
            Action::Set(state) => self.request(other, JobKind::SetState(node, state)),
            Action::AcceptLoss => self.request(node, JobKind::AcceptLoss),
            Action::Adopt => self.adopt(node, false),
            Action::CutPower | Action::Cut => {}
        }
        let tasks = self.rng.below(max_tasks);
        self.run_until(tasks, |_| false);
    }

    fn wait(&mut self, until: Until, node: usize) {
        let term = |world: &Self| world.info(node, 0).map(|info| info.term);
        let (first_term, removed) = (term(self), self.nodes[node].removed.len());
        self.run_until(PATIENCE, |world| {
            let assignment = world.etcd.map().map(|map| &map.assignments[0]);
            match until {
                Until::Quiet => false,
                Until::Is(role) => world.info(node, 0).is_some_and(|it| it.role == Some(role)),
                Until::NewTerm => term(world) != first_term,
                Until::Streaming => world.is_streaming(node, 0),
                Until::Unsynced => world
                    .info(node, 0)
                    .is_some_and(|it| it.high_seqno.0 > it.durable_seqno.0 + 1),
                Until::Rewound => world.nodes[node].removed.len() > removed,
                Until::Changing(is_so) => assignment.is_some_and(|it| it.next.is_empty() != is_so),
                Until::Moving => assignment.is_some_and(|it| it.destination.is_some()),
                Until::Appointed => {
                    assignment.is_some_and(|it| !it.is_vacant && Some(it.term) > first_term)
                }
                Until::Delayed => world.delayed.iter().any(|it| it.caller.node == node),
            }
        });
    }

    pub(super) fn pass_time(&mut self) {
        self.now += Duration::from_secs(2);
        self.expire_leases();
        for node in 0..self.nodes.len() {
            (self.nodes[node].process.iter_mut()).for_each(|it| it.is_idle = false);
            self.fire_timers(node, true);
        }
        (self.links.values())
            .for_each(|link| [false, true].into_iter().for_each(|end| link.wake(end)));
    }

    pub(super) fn heal(&mut self, id: usize) {
        self.cuts.retain(|&(from, to)| from != id && to != id);
        self.delays.retain(|&(node, _)| node != id);
        let node = &mut self.nodes[id];
        (node.is_cut_from_etcd, node.has_lossy_etcd, node.stalled) = (false, false, 0);
        node.disk.monitor().calls_left = None;
    }

    fn start_if_down(&mut self, id: usize) {
        if self.nodes[id].process.is_none() && self.backgrounds.len() > RESERVED_STARTS {
            self.start(id);
        }
    }
}
