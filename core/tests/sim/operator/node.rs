//! The simulated nodes and their data directories: how they start, step and crash. Every change to
//! a node is followed by `World::observe`, which runs the checks in `rules`.

use std::collections::{BTreeMap, BTreeSet};

use seqfeed::cluster::PeerSummary;
use seqfeed::cluster::commands::FollowMode;
use seqfeed::{Config, Engine, PartitionId, PartitionInfo, Role, Stepper};

use super::World;
use super::commands::CommandKind;
use super::tracer::{RarePath, describe, trace};
use crate::common::disk::{Disk, HeldWrites, WriteIds};
use crate::common::links::Network;
use crate::common::nodes::{infos_of, name_of, open_engine};
use crate::common::writes::WriteId;

/// Up to four nodes are in the cluster. The last is only for clones.
pub(super) const NODES: usize = 5;

/// A node's files, and what the simulation knows of their past.
#[derive(Clone, Default)]
pub(super) struct DataDir {
    pub name: &'static str,
    pub disk: Disk,
    /// The directory was restored from a backup, or is a clone.
    pub is_a_copy: bool,
    /// The writes that the operator has allowed it to lose, each with the source's branch.
    pub accepted: BTreeSet<(WriteId, u64)>,
    /// The writes that it accepted as the active copy, since it last followed a source.
    pub authored: WriteIds,
    /// The partitions that were created as replicas, by a node that has yet to answer anyone.
    pub never_used: BTreeSet<PartitionId>,
    /// The writes that each new replica needs to be whole, or `None` until its source has answered.
    pub initial_copies: BTreeMap<PartitionId, Option<WriteIds>>,
}

impl DataDir {
    pub fn empty(name: &'static str) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    pub fn copy(&self) -> Self {
        Self {
            disk: self.disk.synced_copy(),
            is_a_copy: true,
            ..self.clone()
        }
    }
}

pub(super) struct Node<'a> {
    pub dir: DataDir,
    /// Whether the node takes part in this run.
    pub exists: bool,
    pub backup: Option<DataDir>,
    /// The node's last `--replica-of` argument.
    pub replica_of: Option<usize>,
    pub process: Option<Process<'a>>,
}

/// The part of a node that a crash destroys.
pub(super) struct Process<'a> {
    pub engine: Engine,
    stepper: Stepper<'a>,
    pub is_idle: bool,
    /// Each partition's info, as of the last `observe`.
    pub infos: Vec<PartitionInfo>,
    pub answers_peers: bool,
    pub has_started: bool,
    pub findings: BTreeMap<PartitionId, PeerSummary>,
    /// The sources whose replica commands the engine may still be applying.
    pub recent_sources: Vec<RecentSource>,
    /// The terms that each partition has granted by a seal.
    pub granted: BTreeSet<(PartitionId, u64)>,
}

/// A node that a replica has connected to.
pub(super) struct RecentSource {
    pub node: usize,
    pub disk: Disk,
    /// The branches that the source has had since the connection.
    pub branches: BTreeSet<u64>,
    /// The values that the source had at the connection, as long as it stays active.
    pub initial_values: WriteIds,
}

impl Node<'_> {
    pub fn new(id: usize) -> Self {
        Self {
            dir: DataDir::empty(name_of(id)),
            exists: false,
            backup: None,
            replica_of: None,
            process: None,
        }
    }

    /// Starts to answer peers. From now on, a new replica must know that it is not whole.
    pub fn begin_to_answer(&mut self) {
        self.process.as_mut().unwrap().answers_peers = true;
        let new = std::mem::take(&mut self.dir.never_used);
        (self.dir.initial_copies).extend(new.into_iter().map(|partition| (partition, None)));
    }
}

impl<'a> World<'a> {
    /// Returns the process of a node that must be up.
    pub(super) fn process(&self, node: usize) -> &Process<'a> {
        self.nodes[node].process.as_ref().expect("the node is up")
    }

    /// Returns the writes that the node's store holds for the partition.
    pub(super) fn held(&self, node: usize, partition: PartitionId) -> HeldWrites {
        self.nodes[node].dir.disk.held(partition)
    }

    pub(super) fn info(&self, node: usize, partition: PartitionId) -> Option<&PartitionInfo> {
        Some(&self.nodes[node].process.as_ref()?.infos[usize::from(partition)])
    }

    /// Returns `None` until the node serves its clients.
    pub(super) fn role(&self, node: usize, partition: PartitionId) -> Option<Role> {
        (self.info(node, partition)?.role).filter(|_| self.is_serving(node))
    }

    pub(super) fn is_serving(&self, node: usize) -> bool {
        (self.nodes[node].process.as_ref()).is_some_and(|process| process.has_started)
    }

    pub(super) fn can_reach(&self, from: usize, to: usize) -> bool {
        let process = self.nodes[to].process.as_ref();
        !self.cuts.contains(&(from, to)) && process.is_some_and(|p| p.answers_peers)
    }

    /// Starts a node as `seqfeed serve` does. A changed `replica_of` tells it to rejoin that
    /// source.
    pub(super) fn start(&mut self, id: usize, replica_of: Option<usize>) {
        trace!(self.tracer, "n{id} starts, as a replica of {replica_of:?}");
        self.starts += 1;
        let config = Config::new()
            .partitions(self.partitions)
            .role(replica_of.map_or(Role::Active, |_| Role::Replica))
            .memory_budget_bytes(usize::from(self.partitions) * self.rng.pick(&[2048, 8192]))
            .syncs_before_acknowledging(self.syncs_first)
            // A random seed could repeat, and give two branches the same uuid.
            .seed(self.starts << 32);
        let node = &mut self.nodes[id];
        let disk = node.dir.disk.clone();
        if disk.is_new() && replica_of.is_some() {
            node.dir.never_used = (0..self.partitions).collect();
        }
        let (engine, stepper) = open_engine(disk, config, &mut self.backgrounds);
        node.exists = true;
        node.process = Some(Process {
            infos: infos_of(&engine),
            engine,
            stepper,
            is_idle: false,
            answers_peers: false,
            has_started: false,
            findings: BTreeMap::new(),
            recent_sources: Vec::new(),
            granted: BTreeSet::new(),
        });
        let mode = match replica_of == node.replica_of {
            true => FollowMode::ByDefault,
            false => FollowMode::Rejoin,
        };
        let source = replica_of.map(|source| (source, mode));
        self.launch(id, CommandKind::Start(source), None);
    }

    /// Runs one step of the engine's background work. Returns whether there was any.
    pub(super) fn step(&mut self, id: usize) -> bool {
        let Some(process) = &mut self.nodes[id].process else {
            return false;
        };
        if process.stepper.step(self.now) {
            self.observe(id, None);
            return true;
        }
        process.is_idle = true;
        let links = &self.links;
        (process.recent_sources).retain(|source| links.contains_key(&(id, source.node)));
        false
    }

    /// Checks a node after anything that may have changed it. `by` is the command that did so.
    pub(super) fn observe(&mut self, id: usize, by: Option<&CommandKind>) {
        let Some(process) = &mut self.nodes[id].process else {
            return;
        };
        process.is_idle = false;
        let before = std::mem::replace(&mut process.infos, infos_of(&process.engine));
        self.acknowledge(id);
        let rewinds = std::mem::take(&mut self.nodes[id].dir.disk.monitor().rewinds);
        for rewind in rewinds {
            self.check_rewind(id, &before[usize::from(rewind.partition)], &rewind);
        }
        for (partition, before) in (0..).zip(&before) {
            let info = self.info(id, partition).unwrap().clone();
            if info == *before {
                continue;
            }
            trace!(self.tracer, "  n{id} p{partition} is {}", describe(&info));
            match (before.role, info.role) {
                (Some(Role::Active), Some(Role::Active)) => {}
                (_, Some(Role::Active)) => self.check_activation(id, partition, before, by),
                (Some(Role::Active | Role::Dead), Some(Role::Replica)) => {
                    self.tracer.count(RarePath::Rejoined)
                }
                _ => {}
            }
            self.record_history(id, partition, before, &info);
        }
        if self.nodes[id].dir.disk.has_no_power() {
            self.crash(id);
        }
    }

    pub(super) fn crash(&mut self, id: usize) {
        if self.nodes[id].process.is_none() {
            return;
        }
        trace!(self.tracer, "n{id} crashes");
        self.drop_links(|(replica, source)| replica == id || source == id);
        self.drop_commands_of(id);
        self.named.leave(id);
        self.waiters.retain(|waiter| waiter.node != id);
        self.writes
            .iter_mut()
            .for_each(|write| write.has_seen_crash = true);
        let node = &mut self.nodes[id];
        let (before, after) = (&node.dir.disk, node.dir.disk.synced_copy());
        let has_lost = |partition| {
            let [before, after] = [before, &after].map(|disk| disk.held(partition));
            (before.values, before.prepares) != (after.values, after.prepares)
        };
        self.exemptions.has_lost_tail |= (0..self.partitions).any(has_lost);
        // A host that does not sync first may have lost the commit of a write that it acknowledged.
        let has_prepares = |partition| !after.held(partition).prepares.is_empty();
        self.exemptions.has_lost_tail |=
            !self.syncs_first && (0..self.partitions).any(has_prepares);
        if before.has_no_power() {
            // After a power cut, it is unknown whether a stream had started.
            node.dir.initial_copies.clear();
            node.dir.never_used.clear();
        }
        node.process = None;
        node.dir.disk = after;
    }

    /// Crashes the node, and replaces its data directory.
    pub(super) fn replace_dir(&mut self, id: usize, dir: DataDir) {
        self.crash(id);
        trace!(self.tracer, "n{id} gets a directory of {}", dir.name);
        (self.nodes[id].dir, self.nodes[id].exists) = (dir, true);
        self.exemptions.has_replaced_dir = true;
    }
}
