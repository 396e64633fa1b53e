//! The three simulated nodes: how they start, step, crash, close and are restored from a backup. A
//! node's store outlives a crash. Its engine has no threads, and the scheduler steps it.

use std::time::{Duration, Instant};

use seqfeed::{
    Config, Engine, OpenError, Partition, PartitionId, PartitionInfo, Role, Stepper, StoreError,
    SyncPoint,
};

use super::audit::Cause;
use super::disk::PartitionFile;
use super::invariant::{broken, check};
use super::store::SimStore;
use super::tracer::{RarePath, trace};
use super::{SimRng, World};

pub(super) type NodeId = usize;
pub(super) const NODES: usize = 3;
pub(super) const NAMES: [&str; NODES] = ["n0", "n1", "n2"];

pub(super) struct Node<'a> {
    pub store: SimStore,
    pub budget_bytes: usize,
    view_timeout: Duration,
    pub backup: Option<Vec<PartitionFile>>,
    pub process: Option<Process<'a>>,
}

/// The part of a node that a crash destroys.
pub(super) struct Process<'a> {
    pub engine: Engine,
    stepper: Stepper<'a>,
    pub partitions: Vec<Partition>,
    /// Each partition's info, as of the last audit.
    pub infos: Vec<PartitionInfo>,
    /// The last step found nothing to do, and nothing has touched the engine since.
    pub is_idle: bool,
    /// Partitions that the host has published to without a sync.
    pub buffered: Vec<PartitionId>,
    /// Syncs that the host has yet to report.
    pub unreported: Vec<SyncPoint>,
}

impl Node<'_> {
    pub fn draw(partitions: u16, rng: &mut SimRng<'_>) -> Self {
        Self {
            store: SimStore::new(partitions, rng.pick(&[0, 0, 2, usize::MAX]), rng.one_in(2)),
            budget_bytes: usize::from(partitions) * rng.pick(&[2048, 2048, 4096, 32 << 10]),
            view_timeout: Duration::from_millis(rng.pick(&[1, 1000, 60_000])),
            backup: None,
            process: None,
        }
    }

    pub fn info(&self, partition: PartitionId) -> Option<&PartitionInfo> {
        self.process.as_ref()?.infos.get(usize::from(partition))
    }

    /// Returns `None` if the node is down, or the partition is out of service.
    pub fn role(&self, partition: PartitionId) -> Option<Role> {
        self.info(partition)?.role
    }

    pub fn engine(&self) -> Option<&Engine> {
        Some(&self.process.as_ref()?.engine)
    }

    /// Runs `work`, and checks that it did not call the store. Then wakes the node, because `work`
    /// may have queued something for the engine's threads.
    pub fn without_store<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = self.store.device().calls;
        let result = work();
        let calls = self.store.device().calls - before;
        check!(Teardown, calls == 0, "a non-blocking call used the store");
        self.wake();
        result
    }

    pub fn step_unaudited(&mut self, now: Instant) {
        if let Some(process) = &mut self.process {
            while process.stepper.step(now) {}
        }
    }

    pub fn wake_if_due(&mut self, now: Instant) {
        let deadline = self.process.as_ref().and_then(|p| p.stepper.deadline());
        if deadline.is_some_and(|at| at <= now) {
            self.wake();
        }
    }

    pub fn wake(&mut self) {
        if let Some(process) = &mut self.process {
            process.is_idle = false;
        }
    }
}

impl World<'_, '_> {
    /// Each round's convergence phase may need to start every node.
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
            // A random seed could repeat, and give two branches the same uuid.
            .seed(self.opens << 32);
        let opened = Engine::open_unthreaded(node.store.clone(), config);
        trace!(self.tracer, "n{id} starts: {:?}", opened.as_ref().err());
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
        self.demote_stale_copies(id);
    }

    /// Runs one step of the engine's background work. Returns whether there was any.
    pub(super) fn step(&mut self, id: NodeId) -> bool {
        let Some(process) = &mut self.nodes[id].process else {
            return false;
        };
        let has_worked = process.stepper.step(self.now);
        process.is_idle = !has_worked;
        if has_worked {
            trace!(self.tracer, "n{id} steps");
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
        trace!(self.tracer, "n{id} crashes");
        self.cut_links_of(id);
        for reader in &mut self.readers {
            reader.leave(id);
        }
        self.client
            .connection
            .take_if(|connection| connection.node == id);
        self.named.leave(id);
        self.named.allow_older();
        self.sync_writes.on_crash(id);
        let node = &mut self.nodes[id];
        // A dropped engine would save its named subscribers.
        node.store.device().has_no_power = true;
        node.process = None;
        let mut device = node.store.device();
        (device.fault, device.has_no_power) = (None, false);
        let has_lost = device.disk.crash(self.rng);
        self.tracer.count_if(RarePath::CrashLostWrites, has_lost);
    }

    /// Closes the engine while it is in use, and checks that all of its users are notified.
    pub(super) fn shut_down(&mut self, id: NodeId) {
        trace!(self.tracer, "n{id} closes");
        let Some(process) = &self.nodes[id].process else {
            return;
        };
        process.engine.close();
        let refuses = process.partitions.iter().all(|p| p.begin().is_err());
        check!(Teardown, refuses, "n{id} takes writes after its close");
        self.named.leave(id);
        self.drain_readers_of(id);
        self.drain_sync_writes_of(id);
        self.drain_links_of(id);
        self.client
            .connection
            .take_if(|connection| connection.node == id);

        let process = self.nodes[id].process.as_ref().expect("it was up");
        let stats = process.engine.stats();
        check!(
            Budgets,
            stats.subscriptions == 0 && stats.pinned_bytes == 0,
            "n{id} has no readers left, but {stats:?}"
        );
        self.crash(id);
    }

    /// Replaces the node's files with its backup, if it has one.
    pub(super) fn restore(&mut self, id: NodeId) {
        let Some(backup) = self.nodes[id].backup.clone() else {
            return;
        };
        self.crash(id);
        trace!(self.tracer, "n{id} is restored");
        self.tracer.count(RarePath::Restored);
        self.named.note_restore();
        self.nodes[id].store.device().disk.restore(backup);
        self.abandon_moves_of(id);
    }
}
