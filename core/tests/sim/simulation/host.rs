//! The workload of a simulated host: transactions, syncs, synchronous writes, collection changes
//! and purges. The `actions` module calls these, and each ends with an audit of the node.

use std::time::Duration;

use seqfeed::DurabilityLevel::{Majority, MajorityAndPersistOnActive, PersistOnMajority};
use seqfeed::{Durability, Op, PartitionId, Requirement, Role, Seqno, StageError, Store};

use super::World;
use super::audit::Cause;
use super::invariant::{broken, check};
use super::node::{NODES, NodeId};
use super::state::{COLLECTIONS, Commit, SimWrite, Version};
use super::sync_writes::{Proposal, Waiter};
use super::tracer::{RarePath, trace};
use super::waker::SimWaker;

/// How a host's transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TxnOutcome {
    Publish,
    /// Subscribers and backfills run between the commit and the publish.
    PublishLate,
    Abort,
    /// The commit may or may not have happened, so the transaction is dropped.
    Unknown,
}

impl World<'_, '_> {
    fn draw_write(&mut self) -> SimWrite {
        self.last_write_id += 1;
        SimWrite::draw(self.last_write_id, self.rng)
    }

    /// Picks the node to write to, nearly always the active one. Any other must refuse the write.
    fn draw_target(&mut self, partition: PartitionId) -> NodeId {
        let active = (0..NODES).find(|&id| self.nodes[id].role(partition) == Some(Role::Active));
        let active = active.filter(|_| !self.rng.one_in(16));
        active.unwrap_or_else(|| self.rng.below(NODES))
    }

    pub(super) fn transact(&mut self, partition: PartitionId, outcome: TxnOutcome) {
        let id = self.draw_target(partition);
        if outcome == TxnOutcome::PublishLate {
            // The engine's own writes would wait for the host's write lock, so they are finished
            // first.
            while self.step(id) {}
        }
        let Some(process) = &self.nodes[id].process else {
            return;
        };
        let handle = process.partitions[usize::from(partition)].clone();
        let (begun, role) = (handle.begin(), self.nodes[id].role(partition));
        check!(
            Roles,
            begun.is_ok() == (role == Some(Role::Active)),
            "n{id} p{partition} is {role:?}, and a transaction gets {begun:?}"
        );
        let Ok(mut transaction) = begun else {
            return;
        };

        let (store, mut commit) = (self.nodes[id].store.clone(), Commit::default());
        let before = store.image(partition);
        for _ in 0..self.rng.pick(&[1, 1, 1, 2, 3, 8]) {
            let write = self.draw_write();
            let seqno = Seqno(transaction.last_seqno().0 + self.rng.pick(&[1, 1, 1, 1, 1, 3]));
            let staged = self.nodes[id].without_store(|| transaction.stage_at(seqno, write.edit()));
            let is_locked = self.sync_writes.is_locked(&before.state, write.key);
            let is_dropped = before.state.dropped.contains(&write.key.collection);
            match staged {
                Ok(()) if !is_locked && !is_dropped => {
                    commit.changes.push(Version { seqno, write })
                }
                Err(StageError::SyncWriteInProgress) if is_locked => {}
                Err(StageError::CollectionDropped(_)) if is_dropped => {}
                _ => broken!(SyncWrites, "{write:?} got {staged:?} in {:?}", before.state),
            }
        }
        if outcome == TxnOutcome::Abort || commit.changes.is_empty() {
            return transaction.abort();
        }

        let durability = self.rng.pick(&[Durability::Synced, Durability::Buffered]);
        trace!(
            self.tracer,
            "n{id} p{partition} writes, {durability:?}, {outcome:?}"
        );
        commit.high = transaction.last_seqno();
        if outcome != TxnOutcome::Unknown || self.rng.one_in(2) {
            let disk = &mut store.device().disk;
            disk.commit(partition, commit, false);
            if durability == Durability::Synced {
                disk.sync(partition);
            }
        }
        if outcome == TxnOutcome::Unknown {
            self.tracer.count(RarePath::CommitAmbiguous);
            drop(transaction);
            return self.audit(id, Cause::Write);
        }
        if outcome == TxnOutcome::PublishLate {
            self.read_during_a_commit(id);
        }
        let process = self.nodes[id].process.as_mut().expect("it is up");
        if durability == Durability::Buffered {
            process.buffered.push(partition);
        }
        let holes = process.engine.stats().holes;
        self.nodes[id].without_store(|| transaction.publish(durability));
        let engine = self.nodes[id].engine().expect("it is up");
        self.tracer
            .count_if(RarePath::Hole, engine.stats().holes > holes);
        self.audit(id, Cause::Write);
    }

    /// Runs readers before the publish. The model lacks the commit until the audit, so a reader
    /// that receives it early fails its check.
    fn read_during_a_commit(&mut self, id: NodeId) {
        let views = self.nodes[id].store.device().open_views;
        for index in 0..self.readers.len() {
            if self.readers[index].node() == Some(id) && self.readers[index].is_ready() {
                self.poll_reader(index);
            }
        }
        self.nodes[id].step_unaudited(self.now);
        let has_opened_one = self.nodes[id].store.device().open_views > views;
        self.tracer
            .count_if(RarePath::ViewAheadOfLog, has_opened_one);
    }

    /// Runs the host's group sync. With `reports_late`, the engine is notified only at the next
    /// sync.
    pub(super) fn sync(&mut self, id: NodeId, reports_late: bool) {
        let node = &mut self.nodes[id];
        let Some(process) = &mut node.process else {
            return;
        };
        trace!(self.tracer, "n{id} syncs {:?}", process.buffered);
        let sync_point = |&id: &PartitionId| process.partitions[usize::from(id)].sync_point();
        let points = Vec::from_iter(process.buffered.iter().map(sync_point));
        let mut due = std::mem::take(&mut process.unreported);
        if !points.is_empty() && node.store.sync().is_ok() {
            process.buffered.clear();
            match reports_late {
                true => process.unreported = points,
                false => due.extend(points),
            }
        }
        due.into_iter().rev().for_each(|point| point.mark_durable());
        self.audit(id, Cause::Admin);
    }

    /// Draws one write, or a transaction of a few keys.
    fn draw_proposals(&mut self, partition: PartitionId) -> Vec<Proposal> {
        let mut writes = Vec::<SimWrite>::new();
        for _ in 0..self.rng.pick(&[1, 1, 1, 2, 3, 5]) {
            let mut write = self.draw_write();
            if writes.iter().any(|earlier| earlier.key == write.key) {
                break;
            }
            if write.op == Op::Expire {
                write.op = Op::Delete;
            }
            writes.push(write);
        }
        let levels = [Majority, MajorityAndPersistOnActive, PersistOnMajority];
        let timeouts = [None, Some(1), Some(30)];
        let first = Proposal {
            partition,
            write: writes[0],
            level: self.rng.pick(&levels),
            timeout: self.rng.pick(&timeouts).map(Duration::from_secs),
            transaction: (writes[0].id, writes[writes.len() - 1].id),
        };
        let proposal = |write| Proposal { write, ..first };
        writes.into_iter().map(proposal).collect()
    }

    /// Starts one write or transaction, or a few, in one commit.
    pub(super) fn write_synchronously(&mut self, partition: PartitionId) {
        let id = self.draw_target(partition);
        let mut proposals = vec![self.draw_proposals(partition)];
        while proposals.len() < 4 && self.rng.one_in(4) {
            let partition = self.rng.below(self.partitions.into()) as PartitionId;
            proposals.push(self.draw_proposals(partition));
        }
        let Some(engine) = self.nodes[id].engine() else {
            return;
        };
        if let Ok(mut prepares) = engine.begin_prepares() {
            proposals.retain(|transaction| {
                let proposal = transaction[transaction.len() - 1];
                let requirement = Requirement::new(proposal.level, proposal.timeout);
                let edits = Vec::from_iter(transaction.iter().map(|part| part.write.edit()));
                let added = prepares.add_transaction(proposal.partition, &edits, requirement);
                let Ok(future) = added else {
                    return false;
                };
                self.sync_writes.waiters.push(Waiter {
                    node: id,
                    write_id: proposal.write.id,
                    future,
                    waker: SimWaker::new(),
                });
                true
            });
            // After an error, the writers' futures must resolve too.
            let committed = prepares.commit();
            trace!(self.tracer, "n{id} prepares {proposals:?}: {committed:?}");
        }
        self.audit(id, Cause::Prepares(&proposals.concat()));
    }

    /// Creates or drops a collection. Errors are ignored, since the model follows the store.
    pub(super) fn change_collection(&mut self, id: NodeId) {
        let (collection, drops) = (self.rng.pick(&COLLECTIONS), self.rng.one_in(3));
        trace!(self.tracer, "n{id} collection {collection}, drop: {drops}");
        self.call(id, Cause::Write, |engine| match drops {
            true => engine.drop_collection(collection),
            false => engine.create_collection(collection, "name"),
        });
    }

    pub(super) fn purge(&mut self, id: NodeId, partition: PartitionId) {
        let high = self.nodes[id].store.image(partition).state.high;
        let through = Seqno(high.0.saturating_sub(self.rng.pick(&[0, 0, 3, 10])));
        trace!(self.tracer, "n{id} p{partition} purges through {through}");
        self.call(id, Cause::Admin, |engine| engine.purge(partition, through));
        let purged = &mut self.model.ever_purged[usize::from(partition)];
        *purged = through.max(*purged);
    }
}
