//! The simulated nodes: how they start, step, stop and crash. Every change to a node is followed by
//! `World::observe`, which runs the checks in `rules`.

use std::collections::BTreeSet;
use std::rc::Rc;

use seqfeed::cluster::coordinator::{Coordinator, Progress};
use seqfeed::{Config, Engine, PartitionId, PartitionInfo, Role, Stepper, Store};

use super::World;
use super::jobs::{DutyState, JobKind};
use super::lease::Lease;
use super::schedule::Part;
use super::tracer::{RarePath, describe, trace};
use super::transport::{Caller, Shared};
use crate::common::disk::{Disk, WriteIds};
use crate::common::links::Network;
use crate::common::nodes::{infos_of, name_of, open_engine};

#[derive(Default)]
pub(super) struct Node<'a> {
    pub disk: Disk,
    pub backup: Option<Disk>,
    /// The writes that its stores have held, and have then rewound or lost with the whole store.
    pub removed: WriteIds,
    /// The node has started, and has not left or been lost for good.
    pub exists: bool,
    /// The node has only ever run without a coordinator.
    pub is_manual: bool,
    /// The node has been retired and removed, or was down when its cluster was adopted.
    pub was_left_out: bool,
    pub is_cut_from_etcd: bool,
    /// Half of its calls to etcd fail.
    pub has_lossy_etcd: bool,
    /// The parts that do not run at all, and those that seldom do, as sets of `Part::bit`.
    pub stalled: u8,
    pub slow: u8,
    pub process: Option<Process<'a>>,
}

/// The part of a node that a crash destroys.
pub(super) struct Process<'a> {
    pub engine: Engine,
    stepper: Stepper<'a>,
    pub is_idle: bool,
    /// Each partition's info, as of the last `observe`.
    pub infos: Vec<PartitionInfo>,
    pub has_started: bool,
    pub shared: Rc<Shared>,
    pub duties: [DutyState; 4],
    pub lease: Option<Lease>,
    pub is_stopping: bool,
    /// The partitions that a step has told to follow.
    pub followed: BTreeSet<PartitionId>,
    pub wants_streams: bool,
    /// The sources whose replica commands the engine may still be applying.
    pub sources: Vec<(usize, Disk)>,
}

impl Node<'_> {
    pub fn is_stalled(&self, part: Part) -> bool {
        self.stalled & part.bit() != 0
    }
}

impl<'a> World<'a> {
    /// Returns the process of a node that must have one.
    pub(super) fn process(&self, node: usize) -> &Process<'a> {
        self.nodes[node].process.as_ref().expect("the node runs")
    }

    /// Whether the node answers the others.
    pub(super) fn is_up(&self, node: usize) -> bool {
        (self.nodes[node].process.as_ref()).is_some_and(|process| process.has_started)
    }

    pub(super) fn nodes_where(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        Vec::from_iter((0..self.nodes.len()).filter(|&node| is_wanted(node)))
    }

    pub(super) fn info(&self, node: usize, partition: PartitionId) -> Option<&PartitionInfo> {
        Some(&self.nodes[node].process.as_ref()?.infos[usize::from(partition)])
    }

    pub(super) fn is_active(&self, node: usize, partition: PartitionId) -> bool {
        (self.info(node, partition)).is_some_and(|info| info.role == Some(Role::Active))
    }

    pub(super) fn has_data(&self, node: usize) -> bool {
        let mut partitions = 0..self.layout.partitions;
        self.is_up(node) && partitions.any(|id| self.process(node).engine.report(id).has_data())
    }

    /// Returns the registry through which the node's host asks its coordinator.
    pub(super) fn registry(&self, node: usize) -> Rc<Caller> {
        Caller::new(node, JobKind::Start, &self.process(node).shared)
    }

    pub(super) fn start(&mut self, id: usize) {
        trace!(self.tracer, "n{id} starts");
        self.starts += 1;
        let is_first = self.is_manual && id == 0;
        let config = Config::new()
            .partitions(self.layout.partitions)
            .role(if is_first {
                Role::Active
            } else {
                Role::Replica
            })
            .memory_budget_bytes(usize::from(self.layout.partitions) * self.rng.pick(&[2048, 8192]))
            .syncs_before_acknowledging(self.syncs_first)
            // A random seed could repeat, and give two branches the same uuid.
            .seed(self.starts << 32);
        let node = &mut self.nodes[id];
        node.disk.monitor().rewinds_to_zero = self.rewinds_to_zero;
        let (engine, stepper) = open_engine(node.disk.clone(), config, &mut self.backgrounds);
        if !self.is_manual {
            engine.set_coordinated();
        }
        let coordinator = Coordinator::new(name_of(id), &engine.report(0), self.layout);
        (node.exists, node.is_manual, node.stalled) = (true, self.is_manual, 0);
        node.process = Some(Process {
            infos: infos_of(&engine),
            engine,
            stepper,
            is_idle: false,
            has_started: false,
            shared: Rc::new(Shared {
                coordinator,
                latest: Default::default(),
            }),
            duties: [DutyState {
                is_due: false,
                is_running: false,
                last: Progress::Settled,
            }; 4],
            lease: None,
            is_stopping: false,
            followed: BTreeSet::new(),
            wants_streams: true,
            sources: Vec::new(),
        });
        for partition in 0..self.layout.partitions {
            if self.is_active(id, partition) {
                self.check_activation(id, partition);
            }
        }
        self.launch(
            id,
            if self.is_manual {
                JobKind::StartManually
            } else {
                JobKind::Start
            },
        );
    }

    /// Runs one step of the engine's background work.
    pub(super) fn step(&mut self, id: usize) {
        let process = self.nodes[id].process.as_mut().unwrap();
        if process.stepper.step(self.now) {
            return self.observe(id);
        }
        process.is_idle = true;
        (process.sources).retain(|&(source, _)| self.links.contains_key(&(id, source)));
    }

    /// Checks a node after anything that may have changed it.
    pub(super) fn observe(&mut self, id: usize) {
        let process = self.nodes[id].process.as_mut().unwrap();
        process.is_idle = false;
        let before = std::mem::replace(&mut process.infos, infos_of(&process.engine));
        let rewinds = std::mem::take(&mut self.nodes[id].disk.monitor().rewinds);
        rewinds.iter().for_each(|it| self.check_rollback(id, it));
        for (partition, before) in (0..).zip(&before) {
            let process = self.nodes[id].process.as_mut().unwrap();
            let info = &process.infos[usize::from(partition)];
            if info == before {
                continue;
            }
            self.changes += 1;
            trace!(self.tracer, "  n{id} p{partition} is {}", describe(info));
            if (info.role, info.term) != (before.role, before.term) {
                process.wants_streams = true;
                if info.role == Some(Role::Active) {
                    (self.tracer).count_if(RarePath::Moved, before.role == Some(Role::Pending));
                    self.check_activation(id, partition);
                }
            }
        }
        self.acknowledge(id);
        if self.nodes[id].disk.has_no_power() {
            self.tracer.count(RarePath::PowerCut);
            self.crash(id);
        }
    }

    /// Ends the node's process. Its lease lasts until it expires.
    pub(super) fn crash(&mut self, id: usize) {
        if self.nodes[id].process.is_none() {
            return;
        }
        trace!(self.tracer, "n{id} is down");
        self.drop_links(|(replica, source)| replica == id || source == id);
        self.drop_jobs_of(id);
        self.waiters.retain(|waiter| waiter.node != id);
        let node = &mut self.nodes[id];
        let after = node.disk.synced_copy();
        let has_lost = |partition| node.disk.held(partition).all() != after.held(partition).all();
        (self.tracer).count_if(
            RarePath::CrashLostWrites,
            (0..self.layout.partitions).any(has_lost),
        );
        (node.process, node.disk) = (None, after);
    }

    /// Ends the node's process with nothing lost, and gives up its lease.
    pub(super) fn stop(&mut self, id: usize) {
        self.nodes[id].disk.store.sync().unwrap();
        self.crash(id);
        if self.reaches_etcd(id) {
            self.end_lease(id, false);
        }
    }

    /// Whether the node is stopping, and its coordinator lets it.
    pub(super) fn may_stop(&self, id: usize) -> bool {
        let process = self.process(id);
        process.is_stopping && (process.shared.coordinator).has_handed_over(&*self.registry(id))
    }

    /// Crashes the node, and gives it another store.
    pub(super) fn replace_disk(&mut self, id: usize, disk: Disk) {
        self.crash(id);
        trace!(
            self.tracer,
            "n{id} gets another store, empty: {}",
            disk.is_new()
        );
        self.exemptions.has_lost_a_store = true;
        self.exemptions.has_restored |= !disk.is_new();
        let node = &mut self.nodes[id];
        for partition in 0..self.layout.partitions {
            for write in &node.disk.held(partition).all() - &disk.held(partition).all() {
                self.writes[write].was_wiped = true;
                node.removed.insert(write);
            }
        }
        node.disk = disk;
    }
}
