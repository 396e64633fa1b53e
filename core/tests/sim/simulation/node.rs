//! The three nodes: starting them, stepping them, and every way to stop them.

use std::time::{Duration, Instant};

use seqfeed::{
    Config, Engine, OpenError, Partition, PartitionId, PartitionInfo, Role, Stepper, StoreError,
    SyncPoint,
};

use super::audit::Cause;
use super::disk::Slot;
use super::invariant::{broken, check};
use super::report::{Path, trace};
use super::store::SimStore;
use super::{Dice, World};

pub(super) type NodeId = usize;
pub(super) const NODES: usize = 3;
pub(super) const NAMES: [&str; NODES] = ["n0", "n1", "n2"];

pub(super) struct Node<'a> {
    pub store: SimStore,
    pub budget_bytes: usize,
    view_timeout: Duration,
    pub backup: Option<Vec<Slot>>,
    pub process: Option<Process<'a>>,
}

/// All that a crash takes away.
pub(super) struct Process<'a> {
    pub engine: Engine,
    stepper: Stepper<'a>,
    pub partitions: Vec<Partition>,
    /// As of the last audit.
    pub infos: Vec<PartitionInfo>,
    /// The last step found nothing to do, and nothing has touched the engine since.
    pub is_idle: bool,
    /// Partitions that the host has published to without a sync.
    pub buffered: Vec<PartitionId>,
    /// Syncs that the host has yet to report.
    pub unreported: Vec<SyncPoint>,
}

impl Node<'_> {
    pub fn draw(partitions: u16, dice: &mut Dice<'_>) -> Self {
        Self {
            store: SimStore::new(partitions, dice.pick(&[0, 0, 2, usize::MAX])),
            budget_bytes: usize::from(partitions) * dice.pick(&[2048, 2048, 4096, 32 << 10]),
            view_timeout: Duration::from_millis(dice.pick(&[1, 1000, 60_000])),
            backup: None,
            process: None,
        }
    }

    pub fn info(&self, partition: PartitionId) -> Option<&PartitionInfo> {
        self.process.as_ref()?.infos.get(usize::from(partition))
    }

    /// `None` if the node is down, or the partition is out of service.
    pub fn role(&self, partition: PartitionId) -> Option<Role> {
        self.info(partition)?.role
    }

    pub fn engine(&self) -> Option<&Engine> {
        Some(&self.process.as_ref()?.engine)
    }

    /// Runs what must never wait for the store, and may leave work for the engine's threads.
    pub fn without_the_store<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = self.store.device().calls;
        let result = work();
        let calls = self.store.device().calls - before;
        check!(
            Teardown,
            calls == 0,
            "a call that never blocks used the store"
        );
        self.rouse();
        result
    }

    pub fn step_unaudited(&mut self, now: Instant) {
        if let Some(process) = &mut self.process {
            while process.stepper.step(now) {}
        }
    }

    pub fn rouse_if_due(&mut self, now: Instant) {
        let deadline = self
            .process
            .as_ref()
            .and_then(|process| process.stepper.deadline());
        if deadline.is_some_and(|at| at <= now) {
            self.rouse();
        }
    }

    pub fn rouse(&mut self) {
        if let Some(process) = &mut self.process {
            process.is_idle = false;
        }
    }
}

impl World<'_, '_> {
    /// Healing needs a start for each node.
    pub(super) fn has_starts_to_spare(&self) -> bool {
        self.backgrounds.len() > 2 * NODES
    }

    pub(super) fn start(&mut self, id: NodeId) {
        self.opens += 1;
        let node = &mut self.nodes[id];
        let config = Config::new()
            .partitions(self.partitions)
            .role(Role::Replica)
            .memory_budget_bytes(node.budget_bytes)
            .view_timeout(node.view_timeout)
            // Not from the dice, which could give two histories one name.
            .seed(self.opens << 32);
        let opened = Engine::open_unthreaded(node.store.clone(), config);
        trace!(self.report, "n{id} starts: {:?}", opened.as_ref().err());
        let (engine, background) = match opened {
            Ok(opened) => opened,
            Err(OpenError::Store(StoreError::Failed(_))) => return self.crash(id),
            Err(error) => broken!(Teardown, "n{id} cannot be opened again: {error}"),
        };
        let place = self.backgrounds.next().expect("starts are rationed");
        let handle = |partition| engine.partition(partition).expect("it is in range");
        node.process = Some(Process {
            partitions: (0..self.partitions).map(handle).collect(),
            engine,
            stepper: place.insert(background).stepper(),
            infos: Vec::new(),
            is_idle: false,
            buffered: Vec::new(),
            unreported: Vec::new(),
        });
        self.audit(id, Cause::Admin);
        self.readmit(id);
    }

    /// Gives the engine's threads one turn. Returns whether they had anything to do.
    pub(super) fn step(&mut self, id: NodeId) -> bool {
        let Some(process) = &mut self.nodes[id].process else {
            return false;
        };
        let has_worked = process.stepper.step(self.now);
        process.is_idle = !has_worked;
        if has_worked {
            trace!(self.report, "n{id} steps");
            self.audit(id, Cause::Background);
        }
        has_worked
    }

    /// Calls the engine, if the node is up, and audits what that did.
    pub(super) fn call<T>(
        &mut self,
        id: NodeId,
        cause: Cause<'_>,
        call: impl FnOnce(&Engine) -> T,
    ) -> Option<T> {
        let result = call(self.nodes[id].engine()?);
        self.audit(id, cause);
        Some(result)
    }

    pub(super) fn crash(&mut self, id: NodeId) {
        trace!(self.report, "n{id} crashes");
        self.cut_links_of(id);
        for reader in &mut self.readers {
            reader.leave(id);
        }
        self.client.session.take_if(|session| session.node == id);
        self.sync_writes.on_crash(id);
        let node = &mut self.nodes[id];
        node.process = None;
        let mut device = node.store.device();
        (device.fault, device.has_no_power) = (None, false);
        let has_lost = device.disk.crash(self.dice);
        self.report.count_if(Path::CrashLostWrites, has_lost);
    }

    /// Closes the engine under all that is attached to it, each of which must hear of that.
    pub(super) fn shut_down(&mut self, id: NodeId) {
        trace!(self.report, "n{id} closes");
        let Some(process) = &self.nodes[id].process else {
            return;
        };
        process.engine.close();
        let refuses = process.partitions.iter().all(|p| p.begin().is_err());
        check!(Teardown, refuses, "n{id} takes writes after its close");
        self.drain_readers_of(id);
        self.drain_sync_writes_of(id);
        self.drain_links_of(id);
        self.client.session.take_if(|session| session.node == id);

        let process = self.nodes[id].process.as_ref().expect("it was up");
        let stats = process.engine.stats();
        check!(
            Budgets,
            stats.subscriptions == 0 && stats.pinned_bytes == 0,
            "n{id} has no readers left, but {stats:?}"
        );
        self.crash(id);
    }

    /// Puts an old copy of the node's files in place of its own.
    pub(super) fn restore(&mut self, id: NodeId) {
        let Some(backup) = self.nodes[id].backup.clone() else {
            return;
        };
        self.crash(id);
        trace!(self.report, "n{id} is restored");
        self.report.count(Path::Restored);
        self.nodes[id].store.device().disk.restore(backup);
        self.abandon_moves_of(id);
    }
}
