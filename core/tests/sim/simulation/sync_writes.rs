//! Tracks each synchronous write from its prepare to its commit or abort. The audit and the
//! coordinator call these checks: a commit needs a majority of disks, a failover keeps what was
//! committed, and each writer gets the true outcome.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use seqfeed::DurabilityLevel::{self, Majority, PersistOnMajority};
use seqfeed::{Ambiguous, PartitionId, PartitionInfo, Role, Seqno, SyncWrite};

use super::World;
use super::invariant::{broken, check};
use super::model::{CommitPoint, Model, branch_at};
use super::node::{NAMES, NODES, NodeId};
use super::state::{Commit, KvState, Record, SimKey, SimWrite};
use super::tracer::{RarePath, trace};
use super::waker::SimWaker;

/// A synchronous write as the host submitted it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Proposal {
    pub partition: PartitionId,
    pub write: SimWrite,
    pub level: DurabilityLevel,
    pub timeout: Option<Duration>,
    /// The ids of the first and the last write of its transaction. Those between are in it too.
    pub transaction: (u32, u32),
}

/// A writer that is waiting for the outcome of its write.
pub(super) struct Waiter {
    pub node: NodeId,
    pub write_id: u32,
    pub future: SyncWrite,
    pub waker: SimWaker,
}

struct CommittedWrite {
    partition: PartitionId,
    prepared: Seqno,
    /// The end of the transaction that holds its prepare.
    point: Rc<CommitPoint>,
    level: DurabilityLevel,
    /// The replicas that acknowledged it, less any that have since had a fault that its level does
    /// not cover.
    holders: Vec<NodeId>,
}

#[derive(Default)]
pub(super) struct SyncWrites {
    /// Every prepare so far, and the node that made it.
    proposals: BTreeMap<Record, (Proposal, NodeId)>,
    /// Maps a write id and a node to the seqno of the commit, or to `None` for an abort.
    resolutions: BTreeMap<(u32, NodeId), Option<Seqno>>,
    committed: Vec<CommittedWrite>,
    pub waiters: Vec<Waiter>,
}

impl SyncWrites {
    fn open_in<'a>(&'a self, state: &'a KvState) -> impl Iterator<Item = (Seqno, &'a Record)> {
        (state.entries()).filter(|(_, record)| self.proposals.contains_key(*record))
    }

    pub fn is_locked(&self, state: &KvState, key: SimKey) -> bool {
        self.open_in(state)
            .any(|(_, record)| self.proposals[record].0.write.key == key)
    }

    /// Whether the oldest open prepare is one of several in a transaction.
    pub fn waits_for_a_transaction(&self, state: &KvState) -> bool {
        self.open_in(state).next().is_some_and(|(_, record)| {
            let (first, last) = self.proposals[record].0.transaction;
            first != last
        })
    }

    pub fn on_prepares<'a>(
        &mut self,
        node: NodeId,
        proposals: impl Iterator<Item = &'a Proposal>,
        after: Seqno,
        commit: &Commit,
    ) {
        let changes = &commit.changes;
        check!(
            SyncWrites,
            changes.is_empty(),
            "a prepare wrote {changes:?}"
        );
        for (seqno, &proposal) in (after.0 + 1..).zip(proposals) {
            let Some((_, Some(record))) = commit.records.iter().find(|(key, _)| *key == seqno)
            else {
                broken!(SyncWrites, "{proposal:?} was not stored at {seqno}");
            };
            self.proposals.insert(record.clone(), (proposal, node));
        }
    }

    /// Returns the ids of the writes of `transaction` that are open in `state`.
    fn open_writes(&self, state: &KvState, transaction: (u32, u32)) -> Vec<u32> {
        let open = self
            .open_in(state)
            .map(|(_, record)| self.proposals[record].0);
        let ours = open.filter(|proposal| proposal.transaction == transaction);
        ours.map(|proposal| proposal.write.id).collect()
    }

    /// Checks a commit that an active copy has made on top of `before`.
    fn audit_all_or_none(&self, id: NodeId, before: &KvState, commit: &Commit) {
        let mut after = before.clone();
        after.apply(commit);
        for (_, record) in self.open_in(before) {
            let transaction @ (first, last) = self.proposals[record].0.transaction;
            let changes = commit.changes.iter().map(|change| change.write.id);
            let committed = Vec::from_iter(changes.filter(|id| (first..=last).contains(id)));
            let open = self.open_writes(&after, transaction);
            check!(
                AllOrNone,
                (committed.is_empty() || committed.iter().copied().eq(first..=last))
                    && (open.is_empty() || open == self.open_writes(before, transaction)),
                "of #{first} to #{last}, n{id} committed {committed:?} and left {open:?} open"
            );
        }
    }

    /// Checks that promoting part of a snapshot has left no transaction half resolved.
    pub fn audit_promotion(&self, id: NodeId, state: &KvState) {
        for (_, record) in self.open_in(state) {
            let transaction @ (first, last) = self.proposals[record].0.transaction;
            let open = self.open_writes(state, transaction);
            check!(
                AllOrNone,
                open.contains(&first),
                "of #{first} to #{last}, n{id} was promoted with only {open:?} open"
            );
        }
    }

    pub fn on_crash(&mut self, node: NodeId) {
        self.waiters.retain(|waiter| waiter.node != node);
        self.remove_holder(node, |write| write.level < PersistOnMajority);
    }

    pub fn on_rewind(&mut self, node: NodeId, partition: PartitionId) {
        self.remove_holder(node, |write| write.partition == partition);
    }

    /// Stops expecting `node` to hold the committed writes that match `from`.
    fn remove_holder(&mut self, node: NodeId, from: impl Fn(&CommittedWrite) -> bool) {
        for write in self.committed.iter_mut().filter(|write| from(write)) {
            write.holders.retain(|&holder| holder != node);
        }
        self.committed.retain(|write| !write.holders.is_empty());
    }

    fn acked_by(
        &self,
        node: NodeId,
        partition: PartitionId,
    ) -> impl Iterator<Item = &CommittedWrite> {
        (self.committed.iter())
            .filter(move |w| w.partition == partition && w.holders.contains(&node))
    }

    pub fn audit_copy(
        &self,
        id: NodeId,
        partition: PartitionId,
        info: &PartitionInfo,
        expected: &KvState,
    ) {
        let (open, prepared) = (self.open_in(expected).count(), info.high_prepared_seqno);
        check!(
            SyncWrites,
            !info.consistent || info.open_prepares == open,
            "n{id} p{partition} should have {open} open prepares: {info:?}"
        );
        let acked = self.acked_by(id, partition);
        let acked = acked.map(|write| write.prepared).max();
        check!(
            SyncWrites,
            info.role != Some(Role::Replica)
                || (acked.unwrap_or_default()..=info.high_seqno).contains(&prepared),
            "n{id} p{partition} has acknowledged {acked:?}, and reports {info:?}"
        );
    }

    /// Checks that `winner`, the best-ranked replica, has every write of the branch `lost` that
    /// `rival` acknowledged. Returns whether there was any such write.
    pub fn audit_election(
        &self,
        model: &Model,
        (partition, lost): (PartitionId, u64),
        winner: &PartitionInfo,
        rival: NodeId,
    ) -> bool {
        let won = branch_at(&winner.failover_log, winner.high_seqno);
        let mut has_any = false;
        for write in self.acked_by(rival, partition) {
            let (prepared, point) = (write.prepared, &write.point);
            if model.passes_through(lost, point) {
                has_any = true;
                let survives = prepared <= winner.high_seqno && model.passes_through(won, point);
                check!(
                    SyncWrites,
                    survives,
                    "a failover of p{partition} loses the prepare {prepared}"
                );
            }
        }
        has_any
    }
}

impl World<'_, '_> {
    /// Each seqno that an active copy commits by itself must resolve its oldest open prepare.
    pub(super) fn audit_resolutions(
        &mut self,
        (id, partition): (NodeId, PartitionId),
        info: &PartitionInfo,
        commit: &Commit,
    ) {
        let uuid = info.failover_log[0].uuid;
        let before = &self.model.tip(uuid).state;
        self.sync_writes.audit_all_or_none(id, before, commit);
        let open = self.sync_writes.open_in(before);
        let mut open = Vec::from_iter(open.map(|(at, record)| (at, record.clone()))).into_iter();
        for seqno in (before.high.0 + 1..=commit.high.0).map(Seqno) {
            let Some((prepared, record)) = open.next() else {
                broken!(SyncWrites, "n{id} p{partition} resolved nothing at {seqno}");
            };
            let (proposal, author) = self.sync_writes.proposals[&record];
            let (first, last) = proposal.transaction;
            let is_closed = commit.records.contains(&(prepared.0, None));
            check!(SyncWrites, is_closed, "resolved {proposal:?} stays open");
            let change = commit.changes.iter().find(|change| change.seqno == seqno);
            let resolutions = &mut self.sync_writes.resolutions;
            resolutions.insert((proposal.write.id, id), change.map(|_| seqno));
            let Some(change) = change else {
                let open = self.sync_writes.open_writes(before, proposal.transaction);
                let may_abort =
                    (proposal.timeout.is_some() && author == id) || !open.contains(&last);
                self.tracer
                    .count_if(RarePath::TransactionAborted, first < last);
                check!(SyncWrites, may_abort, "n{id} aborted {proposal:?}");
                continue;
            };
            check!(
                SyncWrites,
                change.write == proposal.write
                    && self.has_majority(id, info, &record, proposal.level),
                "n{id} committed {change:?} for {proposal:?}, under {:?}",
                info.topology
            );
            self.tracer.count_if(RarePath::Recommitted, author != id);
            self.tracer.count_if(
                RarePath::TransactionRecommitted,
                author != id && first < last,
            );
            let point = Rc::clone(&self.model.points_from(uuid, prepared)[0]);
            let has_acked = |info: &PartitionInfo| {
                let branch = branch_at(&info.failover_log, info.high_seqno);
                let is_open =
                    |at: &Rc<CommitPoint>| at.state.records.get(&prepared.0) == Some(&record);
                let at_high = || self.model.find(branch, info.high_seqno);
                info.high_prepared_seqno >= prepared
                    && self.model.passes_through(branch, &point)
                    && at_high().is_some_and(is_open)
            };
            let is_holder = |&node: &NodeId| {
                node != id && self.nodes[node].info(partition).is_some_and(has_acked)
            };
            let holders = (0..NODES).filter(is_holder).collect();
            self.sync_writes.committed.push(CommittedWrite {
                partition,
                prepared,
                point,
                level: proposal.level,
                holders,
            });
        }
    }

    /// Judges by what each disk has really held, and not by acknowledgements.
    fn has_majority(
        &self,
        active: NodeId,
        info: &PartitionInfo,
        record: &Record,
        level: DurabilityLevel,
    ) -> bool {
        let has_it = |node: NodeId| {
            let disk = &self.nodes[node].store.device().disk;
            match level == PersistOnMajority || (level > Majority && node == active) {
                true => disk.ever_synced.contains(record),
                false => disk.ever_held.contains(record),
            }
        };
        let is_satisfied = |chain: &[Option<String>]| {
            let members =
                (0..NODES).filter(|&node| chain.iter().flatten().any(|n| n == NAMES[node]));
            members.filter(|&node| has_it(node)).count() > chain.len() / 2
        };
        let topology = info.topology.as_ref();
        has_it(active) && topology.is_some_and(|topology| topology.chains().all(is_satisfied))
    }

    pub(super) fn poll_waiter(&mut self, index: usize) {
        let waiter = &mut self.sync_writes.waiters[index];
        let Poll::Ready(outcome) =
            Pin::new(&mut waiter.future).poll(&mut waiter.waker.begin_poll())
        else {
            return;
        };
        let Waiter { node, write_id, .. } = self.sync_writes.waiters.remove(index);
        trace!(self.tracer, "write #{write_id} gets {outcome:?}");
        let resolution = self.sync_writes.resolutions.get(&(write_id, node));
        let is_right = match outcome {
            Ok(seqno) => resolution == Some(&Some(seqno)),
            Err(Ambiguous::Interrupted) => true,
            Err(_) => resolution == Some(&None),
        };
        check!(
            SyncWrites,
            is_right,
            "#{write_id} got {outcome:?} for {resolution:?}"
        );
        self.tracer.count(match outcome {
            Ok(_) => RarePath::SyncWriteCommitted,
            Err(_) => RarePath::SyncWriteAmbiguous,
        });
    }

    /// Checks that no writer still waits for a node whose engine has closed.
    pub(super) fn drain_sync_writes_of(&mut self, id: NodeId) {
        for index in (0..self.sync_writes.waiters.len()).rev() {
            let waiter = &self.sync_writes.waiters[index];
            if waiter.node == id && waiter.waker.is_woken() {
                self.poll_waiter(index);
            }
        }
        let waits = self.sync_writes.waiters.iter().any(|w| w.node == id);
        check!(Teardown, !waits, "a writer waits for the closed n{id}");
    }
}
