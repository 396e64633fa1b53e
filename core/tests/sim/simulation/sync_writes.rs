//! Synchronous writes: their writers, and the checks on how each is resolved.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use seqfeed::DurabilityLevel::{self, Majority, PersistOnMajority};
use seqfeed::{Ambiguous, PartitionId, PartitionInfo, Role, Seqno, SyncWrite};

use super::World;
use super::bell::Bell;
use super::invariant::{broken, check};
use super::model::{Model, Point, branch_at};
use super::node::{NAMES, NODES, NodeId};
use super::report::{Path, trace};
use super::state::{Commit, Key, Record, State, Write};

#[derive(Clone, Copy, Debug)]
pub(super) struct Proposal {
    pub partition: PartitionId,
    pub write: Write,
    pub level: DurabilityLevel,
    pub timeout: Option<Duration>,
}

pub(super) struct Waiter {
    pub node: NodeId,
    pub write_id: u32,
    pub future: SyncWrite,
    pub bell: Bell,
}

/// A write that has been committed.
struct Promise {
    partition: PartitionId,
    prepared: Seqno,
    /// The end of the transaction with its prepare.
    point: Rc<Point>,
    level: DurabilityLevel,
    /// The replicas that vouched for it, and have met nothing since that its level does not cover.
    witnesses: Vec<NodeId>,
}

#[derive(Default)]
pub(super) struct SyncWrites {
    /// Every prepare so far, and the node that made it.
    proposals: BTreeMap<Record, (Proposal, NodeId)>,
    /// By write and node: the seqno of the commit, or `None` for an abort.
    resolutions: BTreeMap<(u32, NodeId), Option<Seqno>>,
    promises: Vec<Promise>,
    pub waiters: Vec<Waiter>,
}

impl SyncWrites {
    fn open_in<'a>(&'a self, state: &'a State) -> impl Iterator<Item = (Seqno, &'a Record)> {
        (state.entries()).filter(|(_, record)| self.proposals.contains_key(*record))
    }

    pub fn is_locked(&self, state: &State, key: Key) -> bool {
        self.open_in(state)
            .any(|(_, record)| self.proposals[record].0.write.key == key)
    }

    pub fn on_prepares<'a>(
        &mut self,
        node: NodeId,
        proposals: impl Iterator<Item = &'a Proposal>,
        after: Seqno,
        commit: &Commit,
    ) {
        check!(
            SyncWrites,
            commit.changes.is_empty(),
            "a prepare changed {:?}",
            commit.changes
        );
        for (seqno, &proposal) in (after.0 + 1..).zip(proposals) {
            let Some((_, Some(record))) = commit.records.iter().find(|(key, _)| *key == seqno)
            else {
                broken!(SyncWrites, "{proposal:?} was not stored at {seqno}");
            };
            self.proposals.insert(record.clone(), (proposal, node));
        }
    }

    pub fn on_crash(&mut self, node: NodeId) {
        self.waiters.retain(|waiter| waiter.node != node);
        self.excuse(node, |promise| promise.level < PersistOnMajority);
    }

    pub fn on_going_back(&mut self, node: NodeId, partition: PartitionId) {
        self.excuse(node, |promise| promise.partition == partition);
    }

    fn excuse(&mut self, node: NodeId, from: impl Fn(&Promise) -> bool) {
        for promise in self.promises.iter_mut().filter(|promise| from(promise)) {
            promise.witnesses.retain(|&witness| witness != node);
        }
        self.promises
            .retain(|promise| !promise.witnesses.is_empty());
    }

    fn vouched_by(&self, node: NodeId, partition: PartitionId) -> impl Iterator<Item = &Promise> {
        (self.promises.iter())
            .filter(move |p| p.partition == partition && p.witnesses.contains(&node))
    }

    pub fn audit_copy(
        &self,
        id: NodeId,
        partition: PartitionId,
        info: &PartitionInfo,
        truth: &State,
    ) {
        let (open, prepared) = (self.open_in(truth).count(), info.high_prepared_seqno);
        check!(
            SyncWrites,
            !info.consistent || info.open_prepares == open,
            "n{id} p{partition} should have {open} open prepares: {info:?}"
        );
        let vouched = self.vouched_by(id, partition);
        let vouched = vouched.map(|promise| promise.prepared).max();
        check!(
            SyncWrites,
            info.role != Some(Role::Replica)
                || (vouched.unwrap_or_default()..=info.high_seqno).contains(&prepared),
            "n{id} p{partition} has vouched for {vouched:?}, and reports {info:?}"
        );
    }

    /// `winner` has been elected by the rule, so it must have every write of the branch `lost` that
    /// `rival` vouched for. Returns whether there was any.
    pub fn audit_election(
        &self,
        model: &Model,
        (partition, lost): (PartitionId, u64),
        winner: &PartitionInfo,
        rival: NodeId,
    ) -> bool {
        let won = branch_at(&winner.failover_log, winner.high_seqno);
        let owed = self.vouched_by(rival, partition);
        let mut owed = owed
            .filter(|promise| model.passes_through(lost, &promise.point))
            .peekable();
        let has_any = owed.peek().is_some();
        for Promise {
            prepared, point, ..
        } in owed
        {
            let survives = *prepared <= winner.high_seqno && model.passes_through(won, point);
            check!(
                SyncWrites,
                survives,
                "a failover of p{partition} loses the prepare {prepared}"
            );
        }
        has_any
    }
}

impl World<'_, '_> {
    /// Each seqno that an active copy takes unasked must resolve its oldest open prepare.
    pub(super) fn audit_resolutions(
        &mut self,
        (id, partition): (NodeId, PartitionId),
        info: &PartitionInfo,
        commit: &Commit,
    ) {
        let uuid = info.failover_log[0].uuid;
        let before = &self.model.tip(uuid).state;
        let open = self.sync_writes.open_in(before);
        let mut open = Vec::from_iter(open.map(|(at, record)| (at, record.clone()))).into_iter();
        for seqno in (before.high.0 + 1..=commit.high.0).map(Seqno) {
            let Some((prepared, record)) = open.next() else {
                broken!(SyncWrites, "n{id} p{partition} resolved nothing at {seqno}");
            };
            let (proposal, author) = self.sync_writes.proposals[&record];
            let is_closed = commit.records.contains(&(prepared.0, None));
            check!(
                SyncWrites,
                is_closed,
                "{proposal:?} is resolved, and stays open"
            );
            let change = commit.changes.iter().find(|change| change.seqno == seqno);
            let resolutions = &mut self.sync_writes.resolutions;
            resolutions.insert((proposal.write.id, id), change.map(|_| seqno));
            let Some(change) = change else {
                let may_abort = proposal.timeout.is_some() && author == id;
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
            self.report.count_if(Path::Recommitted, author != id);
            let point = Rc::clone(&self.model.points_from(uuid, prepared)[0]);
            let vouches = |info: &PartitionInfo| {
                let branch = branch_at(&info.failover_log, info.high_seqno);
                let is_open = |at: &Rc<Point>| at.state.records.get(&prepared.0) == Some(&record);
                info.high_prepared_seqno >= prepared
                    && self.model.passes_through(branch, &point)
                    && self
                        .model
                        .find(branch, info.high_seqno)
                        .is_some_and(is_open)
            };
            let is_witness = |&node: &NodeId| {
                node != id && self.nodes[node].info(partition).is_some_and(vouches)
            };
            let witnesses = (0..NODES).filter(is_witness).collect();
            self.sync_writes.promises.push(Promise {
                partition,
                prepared,
                point,
                level: proposal.level,
                witnesses,
            });
        }
    }

    /// Goes by what each disk has really had, and not by any acknowledgement.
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
        let Poll::Ready(outcome) = Pin::new(&mut waiter.future).poll(&mut waiter.bell.answer())
        else {
            return;
        };
        let Waiter { node, write_id, .. } = self.sync_writes.waiters.remove(index);
        trace!(self.report, "write #{write_id} gets {outcome:?}");
        let resolution = self.sync_writes.resolutions.get(&(write_id, node));
        let is_true = match outcome {
            Ok(seqno) => resolution == Some(&Some(seqno)),
            Err(Ambiguous::Interrupted) => true,
            Err(_) => resolution == Some(&None),
        };
        check!(
            SyncWrites,
            is_true,
            "#{write_id} got {outcome:?} for {resolution:?}"
        );
        self.report.count(match outcome {
            Ok(_) => Path::SyncWriteCommitted,
            Err(_) => Path::SyncWriteAmbiguous,
        });
    }

    /// The node's engine has closed.
    pub(super) fn drain_sync_writes_of(&mut self, id: NodeId) {
        for index in (0..self.sync_writes.waiters.len()).rev() {
            let waiter = &self.sync_writes.waiters[index];
            if waiter.node == id && waiter.bell.has_rung() {
                self.poll_waiter(index);
            }
        }
        let waits = self
            .sync_writes
            .waiters
            .iter()
            .any(|waiter| waiter.node == id);
        check!(
            Teardown,
            !waits,
            "a writer still waits for n{id}, which has closed"
        );
    }
}
