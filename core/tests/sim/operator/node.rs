//! The nodes: their folders, and every way to start and stop them.

use std::collections::{BTreeMap, BTreeSet};

use seqfeed::cluster::Finding;
use seqfeed::cluster::commands::Follow;
use seqfeed::{Config, Engine, PartitionId, PartitionInfo, Role, Stepper};

use super::World;
use super::commands::Kind;
use super::disk::{Disk, Ids};
use super::report::{Path, trace};
use super::writes::{Id, id_in};

/// Up to four are in the cluster. The last is only for clones.
pub(super) const NODES: usize = 5;
pub(super) const ADDRESSES: [&str; NODES] = ["h:0", "h:1", "h:2", "h:3", "h:4"];
const NAMES: [&str; NODES] = ["n0", "n1", "n2", "n3", "n4"];

pub(super) fn node_at(address: &str) -> usize {
    ADDRESSES.iter().position(|&it| it == address).unwrap()
}

/// A node's files, and what the simulation knows of their past.
#[derive(Clone, Default)]
pub(super) struct Folder {
    pub name: &'static str,
    pub disk: Disk,
    /// It has been put back from an old copy, or is a clone.
    pub is_a_copy: bool,
    /// The writes whose loss the operator has accepted for it, each to a source with that branch.
    pub accepted: BTreeSet<(Id, u64)>,
    /// The writes that it took itself, since it last followed a source.
    pub authored: Ids,
    /// The partitions that were created as replicas, by a node that has yet to answer anyone.
    pub never_used: BTreeSet<PartitionId>,
    /// For each partition in its first copy, the writes that it must get. `None` until its source
    /// has answered.
    pub first_copies: BTreeMap<PartitionId, Option<Ids>>,
}

impl Folder {
    pub fn copy(&self) -> Self {
        Self {
            disk: self.disk.synced_copy(),
            is_a_copy: true,
            ..self.clone()
        }
    }
}

pub(super) struct Node<'a> {
    pub folder: Folder,
    /// Whether it has ever been started. A node that has not is no part of the run.
    pub exists: bool,
    pub backup: Option<Folder>,
    /// Its last `--replica-of`.
    pub replica_of: Option<usize>,
    pub process: Option<Process<'a>>,
}

/// All that a crash takes away.
pub(super) struct Process<'a> {
    pub engine: Engine,
    stepper: Stepper<'a>,
    pub is_idle: bool,
    /// As of the last look.
    pub infos: Vec<PartitionInfo>,
    pub answers_peers: bool,
    pub has_started: bool,
    pub findings: BTreeMap<PartitionId, Finding>,
    /// The sources whose orders its engine may still be carrying out.
    pub recent_sources: Vec<Source>,
    pub granted: BTreeSet<(PartitionId, u64)>,
}

/// A node that a replica has connected to.
pub(super) struct Source {
    pub node: usize,
    pub disk: Disk,
    /// The branches that it has had since.
    pub branches: BTreeSet<u64>,
    /// The values that it had then and still has, if it was active.
    pub at_first: Ids,
}

impl Node<'_> {
    pub fn new(id: usize) -> Self {
        Self {
            folder: Folder {
                name: NAMES[id],
                ..Folder::default()
            },
            exists: false,
            backup: None,
            replica_of: None,
            process: None,
        }
    }

    /// From now on it can be given orders, so a new replica must know that it is not whole.
    pub fn begin_to_answer(&mut self) {
        self.process.as_mut().unwrap().answers_peers = true;
        let new = std::mem::take(&mut self.folder.never_used);
        (self.folder.first_copies).extend(new.into_iter().map(|partition| (partition, None)));
    }
}

impl World<'_> {
    pub(super) fn info(&self, node: usize, partition: PartitionId) -> Option<&PartitionInfo> {
        Some(&self.nodes[node].process.as_ref()?.infos[usize::from(partition)])
    }

    /// `None` until the node serves its clients.
    pub(super) fn role(&self, node: usize, partition: PartitionId) -> Option<Role> {
        (self.info(node, partition)?.role).filter(|_| self.is_serving(node))
    }

    pub(super) fn is_serving(&self, node: usize) -> bool {
        (self.nodes[node].process.as_ref()).is_some_and(|process| process.has_started)
    }

    pub(super) fn can_reach(&self, from: usize, to: usize) -> bool {
        let process = self.nodes[to].process.as_ref();
        !self.cuts.contains(&(from, to)) && process.is_some_and(|it| it.answers_peers)
    }

    /// Starts a node as `seqfeed serve` does. A source that it has not had before is an instruction.
    pub(super) fn start(&mut self, id: usize, replica_of: Option<usize>) {
        trace!(self.report, "n{id} starts, as a replica of {replica_of:?}");
        self.starts += 1;
        let config = Config::new()
            .partitions(self.partitions)
            .role(replica_of.map_or(Role::Active, |_| Role::Replica))
            .memory_budget_bytes(usize::from(self.partitions) * self.dice.pick(&[2048, 8192]))
            .syncs_before_acknowledging(self.syncs_first)
            // Not from the dice, which could give two histories one name.
            .seed(self.starts << 32);
        let node = &mut self.nodes[id];
        let disk = node.folder.disk.clone();
        if disk.is_new() && replica_of.is_some() {
            node.folder.never_used = (0..self.partitions).collect();
        }
        let (engine, background) = Engine::open_unthreaded(disk.clone(), config).unwrap();
        for partition in 0..self.partitions {
            let held = disk.held(partition).all();
            disk.notes().ever_held.extend(held);
        }
        engine.on_discard(move |discarded| {
            if disk.notes().is_full {
                return Err("the disk is full".into());
            }
            discarded.for_each(|change| {
                disk.notes().handed_over.extend(id_in(change.key()));
                Ok(())
            })
        });
        let place = self.backgrounds.next().expect("starts are rationed");
        node.exists = true;
        node.process = Some(Process {
            infos: Vec::from_iter(
                (0..self.partitions).map(|id| engine.partition(id).unwrap().info()),
            ),
            engine,
            stepper: place.insert(background).stepper(),
            is_idle: false,
            answers_peers: false,
            has_started: false,
            findings: BTreeMap::new(),
            recent_sources: Vec::new(),
            granted: BTreeSet::new(),
        });
        let is_new = replica_of != node.replica_of;
        let mode = if is_new {
            Follow::Rejoin
        } else {
            Follow::ByDefault
        };
        self.launch(
            id,
            Kind::Start(replica_of.map(|source| (source, mode))),
            None,
        );
    }

    /// Gives the engine's threads one turn. Returns whether they had anything to do.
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

    /// Call after anything that may have changed a node. `by` is the command that did.
    pub(super) fn observe(&mut self, id: usize, by: Option<&Kind>) {
        let Some(process) = &mut self.nodes[id].process else {
            return;
        };
        process.is_idle = false;
        let infos = (0..self.partitions).map(|it| process.engine.partition(it).unwrap().info());
        let infos = infos.collect();
        let before = std::mem::replace(&mut process.infos, infos);
        self.acknowledge(id);
        let rewinds = std::mem::take(&mut self.nodes[id].folder.disk.notes().rewinds);
        for rewind in rewinds {
            self.check_rewind(id, &before[usize::from(rewind.partition)], &rewind);
        }
        for (partition, before) in (0..).zip(&before) {
            let info = self.info(id, partition).unwrap().clone();
            if info == *before {
                continue;
            }
            trace!(self.report, "  n{id} p{partition} is {}", describe(&info));
            match (before.role, info.role) {
                (Some(Role::Active), Some(Role::Active)) => {}
                (_, Some(Role::Active)) => self.check_activation(id, partition, before, by),
                (Some(Role::Active | Role::Dead), Some(Role::Replica)) => {
                    self.report.count(Path::Rejoined)
                }
                _ => {}
            }
            self.note_history(id, partition, before, &info);
        }
        if self.nodes[id].folder.disk.has_no_power() {
            self.crash(id);
        }
    }

    pub(super) fn crash(&mut self, id: usize) {
        if self.nodes[id].process.is_none() {
            return;
        }
        trace!(self.report, "n{id} crashes");
        self.drop_links(|(replica, source)| replica == id || source == id);
        self.drop_commands_of(id);
        self.waiters.retain(|waiter| waiter.node != id);
        self.writes
            .iter_mut()
            .for_each(|write| write.has_met_a_crash = true);
        let node = &mut self.nodes[id];
        let (before, after) = (&node.folder.disk, node.folder.disk.synced_copy());
        let has_lost = |partition| {
            let [before, after] = [before, &after].map(|disk| disk.held(partition));
            (before.values, before.prepares) != (after.values, after.prepares)
        };
        self.excuses.has_lost_a_tail |= (0..self.partitions).any(has_lost);
        // Such a host may have acknowledged an open prepare, and have lost its commit.
        let has_prepares = |partition| !after.held(partition).prepares.is_empty();
        self.excuses.has_lost_a_tail |= !self.syncs_first && (0..self.partitions).any(has_prepares);
        if before.has_no_power() {
            // There is no telling whether a stream had started.
            node.folder.first_copies.clear();
            node.folder.never_used.clear();
        }
        node.process = None;
        node.folder.disk = after;
    }

    /// Puts `folder` in the place of the node's own.
    pub(super) fn replace_folder(&mut self, id: usize, folder: Folder) {
        self.crash(id);
        trace!(self.report, "n{id} gets another folder, of {}", folder.name);
        (self.nodes[id].folder, self.nodes[id].exists) = (folder, true);
        self.excuses.has_replaced_a_folder = true;
    }
}

fn describe(info: &PartitionInfo) -> String {
    let branches = info.failover_log.iter();
    let branches = branches.map(|branch| format!("{:x}@{}", branch.uuid >> 48, branch.start));
    format!(
        "{:?}{} in term {} at {}, {} open, whole {}, on {}, {:?}",
        info.role,
        if info.unconfirmed {
            " (unconfirmed)"
        } else {
            ""
        },
        info.term,
        info.high_seqno,
        info.open_prepares,
        info.is_whole(),
        Vec::from_iter(branches).join(" "),
        (info.topology.as_ref()).map(|it| Vec::from_iter(it.chains().flatten().flatten()))
    )
}
