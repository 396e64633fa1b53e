//! Simulated subscribers. Each subscribes, stalls, leaves, and resumes from its saved positions on
//! any node. Every event that it receives is checked against the model.

use std::collections::BTreeSet;
use std::task::Poll;

use seqfeed::{
    Batch, EndReason, Event, PartitionId, Position, Positions, RecvError, Request, Role, Rollback,
    Seqno, StoreError, StreamEnd, Subscription,
};

use super::cache::ReaderCache;
use super::filter::Filter;
use super::invariant::{broken, check};
use super::model::end_of_branch;
use super::node::NodeId;
use super::state::Version;
use super::tracer::{RarePath, trace};
use super::waker::SimWaker;
use super::{SimRng, World};

pub(super) struct Reader {
    pub filter: Filter,
    pub caches: Vec<ReaderCache>,
    /// How many batches the reader keeps alive, which pins their segments of the log.
    batches_to_hold: usize,
    pub feed: Option<Feed>,
}

/// A reader's current subscription, and the options that it was made with.
pub(super) struct Feed {
    pub node: NodeId,
    subscription: Subscription,
    pub waker: SimWaker,
    sees_buffered: bool,
    is_latest_only: bool,
    /// The seqno at which every stream was asked to end.
    pub until: Option<Seqno>,
    /// The partitions whose streams have ended.
    pub ended: Vec<PartitionId>,
    /// The subscription was made in this convergence phase, so no fault can have affected it.
    pub is_fault_free: bool,
    /// A rollback that the reader answers with `resume` on its next turn.
    unanswered_rollback: Option<Rollback>,
    held: Vec<(Batch, Vec<Version>)>,
}

impl Reader {
    pub fn draw(partitions: u16, rng: &mut SimRng<'_>) -> Self {
        Self {
            filter: Filter::draw(rng),
            caches: (0..partitions).map(ReaderCache::new).collect(),
            batches_to_hold: rng.pick(&[0, 0, 1, 4]),
            feed: None,
        }
    }

    pub fn node(&self) -> Option<NodeId> {
        Some(self.feed.as_ref()?.node)
    }

    pub fn is_ready(&self) -> bool {
        self.feed.as_ref().is_some_and(|feed| feed.waker.is_woken())
    }

    pub fn leave(&mut self, node: NodeId) {
        self.feed.take_if(|feed| feed.node == node);
    }
}

impl Feed {
    fn hold(&mut self, batch: Batch, changes: Vec<Version>, limit: usize) {
        self.held.push((batch, changes));
        if self.held.len() > limit {
            let (batch, changes) = self.held.remove(0);
            let is_intact = batch.changes().map(Version::from).eq(changes);
            check!(Teardown, is_intact, "{batch:?} changed while it was held");
        }
    }
}

impl World<'_, '_> {
    /// Replaces the reader's subscription. During convergence, the new one has no end seqno.
    pub(super) fn subscribe(&mut self, index: usize, id: NodeId) {
        let (reader, rng) = (&mut self.readers[index], &mut *self.rng);
        if let Some(old) = reader.feed.take() {
            self.nodes[old.node].without_store(|| drop(old));
        }
        let Some(engine) = self.nodes[id].engine() else {
            return;
        };
        for cache in &mut reader.caches {
            (0..rng.pick(&[0, 0, 0, 1, 2])).for_each(|_| cache.undo());
        }
        let positions = Positions::from_iter(reader.caches.iter().map(|m| m.position.clone()));
        let is_inside = positions.iter().any(|position| !position.is_consistent());
        let (from_now, sees_buffered) = (rng.one_in(16), rng.one_in(2));
        let mut request = reader.filter.narrow(match from_now {
            true => Request::from_now(),
            false => Request::from_positions(positions),
        });
        if sees_buffered {
            request = request.include_buffered();
        }
        let is_latest_only = rng.one_in(3);
        if is_latest_only {
            request = request.latest_only();
        }
        let until = (!self.is_converging && !from_now && rng.one_in(6))
            .then(|| Seqno(rng.below(60) as u64));
        if let Some(end) = until {
            request = (0..self.partitions).fold(request, |request, p| request.until(p, end));
        }
        trace!(self.tracer, "r{index} subscribes to n{id}: {request:x?}");
        let subscription = (engine.subscribe(request))
            .unwrap_or_else(|error| broken!(Snapshots, "r{index} cannot resume: {error}"));
        self.tracer
            .count_if(RarePath::ResumedInSnapshot, is_inside && !from_now);
        if from_now {
            let start = |position| ReaderCache::starting_at(position, reader.filter, &self.model);
            reader.caches = subscription.positions().into_iter().map(start).collect();
        }
        // A bounded subscription has no stream for a partition that does not exist.
        let positions = subscription.positions();
        let ended = (0..self.partitions).filter(|&partition| positions.get(partition).is_none());
        reader.feed = Some(Feed {
            node: id,
            subscription,
            waker: SimWaker::new(),
            sees_buffered,
            is_latest_only,
            until,
            ended: ended.collect(),
            is_fault_free: self.is_converging,
            unanswered_rollback: None,
            held: Vec::new(),
        });
    }

    /// Returns whether the reader received an event.
    pub(super) fn poll_reader(&mut self, index: usize) -> bool {
        let reader = &mut self.readers[index];
        let Some(feed) = &mut reader.feed else {
            return false;
        };
        if let Some(rollback) = feed.unanswered_rollback.take() {
            let position = &reader.caches[usize::from(rollback.partition())].position;
            let resumed = feed.subscription.resume(position.clone());
            check!(History, resumed.is_ok(), "{position:?} gets {resumed:?}");
        }
        let node = &mut self.nodes[feed.node];
        let polled =
            node.without_store(|| feed.subscription.poll_recv(&mut feed.waker.begin_poll()));
        let Poll::Ready(Some(event)) = polled.map(Result::transpose) else {
            return false;
        };
        trace!(self.tracer, "r{index} gets {event:x?}");
        feed.waker.wake();
        match event {
            Ok(Event::Batch(batch)) => {
                let (partition, reached) = (batch.partition(), batch.position().seqno());
                let synced = node.store.device().disk.file(partition).synced_high();
                let may_see = feed.sees_buffered || reached <= synced;
                check!(
                    History,
                    may_see,
                    "r{index} got {batch:?}, with only {synced} durable"
                );
                let cache = &mut reader.caches[usize::from(partition)];
                let changes = cache.apply(&batch, reader.filter, &self.model);
                let keys = BTreeSet::from_iter(changes.iter().map(|change| change.write.key));
                check!(
                    Snapshots,
                    !feed.is_latest_only || keys.len() == changes.len(),
                    "r{index} got a key twice in {changes:?}"
                );
                feed.hold(batch, changes, reader.batches_to_hold);
            }
            Ok(Event::Rollback(rollback)) => {
                reader.caches[usize::from(rollback.partition())].roll_back(rollback);
                feed.unanswered_rollback = Some(rollback);
                self.tracer.count(match rollback.bound() {
                    Seqno::ZERO => RarePath::ReaderRestart,
                    _ => RarePath::ReaderRollback,
                });
            }
            Ok(Event::End(end)) => self.on_reader_end(index, &end),
            Err(RecvError::Store {
                partition,
                cause: StoreError::Failed(_),
                ..
            }) => {
                check!(
                    Completeness,
                    !(feed.is_fault_free && self.is_converging),
                    "r{index} failed in p{partition}, with no fault"
                );
                self.tracer.count(RarePath::StoreFailure);
                feed.ended.push(partition);
            }
            Err(RecvError::Closed { partition, .. }) => feed.ended.push(partition),
            other => broken!(Completeness, "r{index} got {other:?}"),
        }
        true
    }

    fn on_reader_end(&mut self, index: usize, end: &StreamEnd) {
        let reader = &mut self.readers[index];
        let feed = reader.feed.as_mut().expect("it has just been polled");
        let (partition, at) = (end.partition(), end.position());
        let cache = &mut reader.caches[usize::from(partition)];
        let is_valid = match end.reason() {
            EndReason::Reached => {
                at.is_consistent() && feed.until.is_some_and(|end| end <= at.seqno())
            }
            EndReason::FilterEmpty => {
                self.tracer.count(RarePath::FilterEmptied);
                reader.filter.is_empty_at(at, &self.model)
            }
            EndReason::Deleted | EndReason::Closed => true,
            _ => false,
        };
        check!(
            Completeness,
            is_valid && at.seqno() == cache.position.seqno(),
            "r{index} is at {:?}, and got {end:?}",
            cache.position
        );
        if end.reason() == EndReason::Deleted {
            *cache = ReaderCache::new(partition);
            // An endless subscription picks the partition up when it is created again.
            if feed.until.is_none() {
                return;
            }
        } else {
            cache.position = at.clone();
        }
        feed.ended.push(partition);
    }

    /// Checks that the node's readers were woken by its engine's close, and reach their ends.
    pub(super) fn drain_readers_of(&mut self, id: NodeId) {
        for index in 0..self.readers.len() {
            while self.readers[index].node() == Some(id) && self.readers[index].is_ready() {
                self.poll_reader(index);
            }
            if let Some(mut feed) = self.readers[index].feed.take_if(|feed| feed.node == id) {
                let last = feed.subscription.try_recv();
                check!(
                    Teardown,
                    matches!(last, Ok(None)),
                    "r{index} slept through a close: {last:?}"
                );
            }
        }
    }

    /// Subscribes to any node from the reader's position, and checks the rollback's exact bound.
    pub(super) fn probe_rollback(&mut self, index: usize, id: NodeId, partition: PartitionId) {
        let (reader, node) = (&self.readers[index], &self.nodes[id]);
        let position: &Position = &reader.caches[usize::from(partition)].position;
        let (Some(engine), Some(info)) = (node.engine(), node.info(partition)) else {
            return;
        };
        let may_be_purged = position.seqno() < self.model.ever_purged[usize::from(partition)];
        if info.role.is_none() || !position.is_consistent() || may_be_purged {
            return;
        }
        let shared =
            end_of_branch(&info.failover_log, position.uuid(), info.high_seqno).unwrap_or_default();
        let request = Request::from_positions(position.clone()).partitions([partition]);
        let probe = engine.subscribe(reader.filter.narrow(request));
        let bound = match probe.expect("the partition exists").try_recv() {
            Ok(Some(Event::Rollback(rollback))) => Some(rollback.bound()),
            _ => None,
        };
        // A replica that is only behind, or that has no history yet, makes the reader wait.
        let follows = matches!(info.role, Some(Role::Replica | Role::Pending));
        let in_the_end = end_of_branch(&info.failover_log, position.uuid(), Seqno::MAX);
        let waits = follows && in_the_end >= Some(position.seqno());
        if follows && !info.is_whole() && bound.is_none() {
            return;
        }
        let expected = (shared < position.seqno() && !waits).then_some(shared);
        check!(
            History,
            bound == expected,
            "{position:?} got the bound {bound:?} from {info:?}"
        );
        self.nodes[id].wake();
    }
}
