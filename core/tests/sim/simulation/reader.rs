//! Subscribers, which come and go, stall, and move from node to node with their positions.

use std::collections::BTreeSet;
use std::task::Poll;

use seqfeed::{
    Batch, EndReason, Event, PartitionId, Position, Positions, RecvError, Request, Rollback, Seqno,
    StoreError, StreamEnd, Subscription,
};

use super::bell::Bell;
use super::invariant::{broken, check};
use super::mirror::{Filter, Mirror};
use super::model::end_of_branch;
use super::node::NodeId;
use super::report::{Path, trace};
use super::state::Version;
use super::{Dice, World};

pub(super) struct Reader {
    pub filter: Filter,
    pub mirrors: Vec<Mirror>,
    /// How many batches it keeps in its hands, where they pin the log.
    hoards: usize,
    pub feed: Option<Feed>,
}

pub(super) struct Feed {
    pub node: NodeId,
    subscription: Subscription,
    pub bell: Bell,
    sees_buffered: bool,
    is_latest_only: bool,
    /// Where every stream was asked to end.
    pub until: Option<Seqno>,
    /// The partitions whose streams have ended.
    pub ended: Vec<PartitionId>,
    /// Every fault had been healed when it was made.
    pub began_healed: bool,
    /// A rollback that is answered at its next turn.
    owed: Option<Rollback>,
    held: Vec<(Batch, Vec<Version>)>,
}

impl Reader {
    pub fn draw(partitions: u16, dice: &mut Dice<'_>) -> Self {
        Self {
            filter: Filter::draw(dice),
            mirrors: (0..partitions).map(Mirror::new).collect(),
            hoards: dice.pick(&[0, 0, 1, 4]),
            feed: None,
        }
    }

    pub fn node(&self) -> Option<NodeId> {
        Some(self.feed.as_ref()?.node)
    }

    pub fn is_ready(&self) -> bool {
        self.feed.as_ref().is_some_and(|feed| feed.bell.has_rung())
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
    /// Replaces any subscription that the reader has. While healing, the new one never ends.
    pub(super) fn subscribe(&mut self, index: usize, id: NodeId) {
        let (reader, dice) = (&mut self.readers[index], &mut *self.dice);
        if let Some(old) = reader.feed.take() {
            self.nodes[old.node].without_the_store(|| drop(old));
        }
        let Some(engine) = self.nodes[id].engine() else {
            return;
        };
        for mirror in &mut reader.mirrors {
            (0..dice.pick(&[0, 0, 0, 1, 2])).for_each(|_| mirror.undo());
        }
        let positions = Positions::from_iter(reader.mirrors.iter().map(|m| m.position.clone()));
        let is_inside = positions.iter().any(|position| !position.is_consistent());
        let (from_now, sees_buffered) = (dice.one_in(16), dice.one_in(2));
        let mut request = reader.filter.narrow(match from_now {
            true => Request::from_now(),
            false => Request::from_positions(positions),
        });
        if sees_buffered {
            request = request.include_buffered();
        }
        let is_latest_only = dice.one_in(3);
        if is_latest_only {
            request = request.latest_only();
        }
        let until =
            (!self.is_healing && !from_now && dice.one_in(6)).then(|| Seqno(dice.below(60) as u64));
        if let Some(end) = until {
            request = (0..self.partitions).fold(request, |request, p| request.until(p, end));
        }
        trace!(self.report, "r{index} subscribes to n{id}: {request:x?}");
        let subscription = (engine.subscribe(request))
            .unwrap_or_else(|error| broken!(Snapshots, "r{index} cannot resume: {error}"));
        self.report
            .count_if(Path::ResumedInSnapshot, is_inside && !from_now);
        if from_now {
            let start = |position| Mirror::starting_at(position, reader.filter, &self.model);
            reader.mirrors = subscription.positions().into_iter().map(start).collect();
        }
        // A bounded subscription has no stream for a partition that does not exist.
        let positions = subscription.positions();
        let ended = (0..self.partitions).filter(|&partition| positions.get(partition).is_none());
        reader.feed = Some(Feed {
            node: id,
            subscription,
            bell: Bell::new(),
            sees_buffered,
            is_latest_only,
            until,
            ended: ended.collect(),
            began_healed: self.is_healing,
            owed: None,
            held: Vec::new(),
        });
    }

    /// Returns whether it got anything.
    pub(super) fn poll_reader(&mut self, index: usize) -> bool {
        let reader = &mut self.readers[index];
        let Some(feed) = &mut reader.feed else {
            return false;
        };
        if let Some(rollback) = feed.owed.take() {
            let position = &reader.mirrors[usize::from(rollback.partition())].position;
            let resumed = feed.subscription.resume(position.clone());
            check!(History, resumed.is_ok(), "{position:?} gets {resumed:?}");
        }
        let node = &mut self.nodes[feed.node];
        let polled =
            node.without_the_store(|| feed.subscription.poll_recv(&mut feed.bell.answer()));
        let Poll::Ready(Some(event)) = polled.map(Result::transpose) else {
            return false;
        };
        trace!(self.report, "r{index} gets {event:x?}");
        feed.bell.ring();
        match event {
            Ok(Event::Batch(batch)) => {
                let (partition, reached) = (batch.partition(), batch.position().seqno());
                let synced = node.store.device().disk.slot(partition).synced_high();
                let may_see = feed.sees_buffered || reached <= synced;
                check!(
                    History,
                    may_see,
                    "r{index} got {batch:?}, with only {synced} durable"
                );
                let mirror = &mut reader.mirrors[usize::from(partition)];
                let changes = mirror.apply(&batch, reader.filter, &self.model);
                let keys = BTreeSet::from_iter(changes.iter().map(|change| change.write.key));
                check!(
                    Snapshots,
                    !feed.is_latest_only || keys.len() == changes.len(),
                    "r{index} got a key twice in {changes:?}"
                );
                feed.hold(batch, changes, reader.hoards);
            }
            Ok(Event::Rollback(rollback)) => {
                reader.mirrors[usize::from(rollback.partition())].roll_back(rollback);
                feed.owed = Some(rollback);
                self.report.count(match rollback.bound() {
                    Seqno::ZERO => Path::ReaderRestart,
                    _ => Path::ReaderRollback,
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
                    !(feed.began_healed && self.is_healing),
                    "r{index} failed in p{partition}, with no fault"
                );
                self.report.count(Path::StoreFailure);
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
        let mirror = &mut reader.mirrors[usize::from(partition)];
        let is_due = match end.reason() {
            EndReason::Reached => {
                at.is_consistent() && feed.until.is_some_and(|end| end <= at.seqno())
            }
            EndReason::FilterEmpty => {
                self.report.count(Path::FilterEmptied);
                let dropped = &self.model.point(at.uuid(), at.seqno()).state.dropped;
                let ids = reader.filter.collections;
                ids.is_some_and(|ids| ids.iter().all(|id| dropped.contains(id)))
            }
            EndReason::Deleted | EndReason::Closed => true,
            _ => false,
        };
        check!(
            Completeness,
            is_due && at.seqno() == mirror.position.seqno(),
            "r{index} is at {:?}, and got {end:?}",
            mirror.position
        );
        if end.reason() == EndReason::Deleted {
            *mirror = Mirror::new(partition);
            // An endless subscription picks the partition up when it is created again.
            if feed.until.is_none() {
                return;
            }
        } else {
            mirror.position = at.clone();
        }
        feed.ended.push(partition);
    }

    /// The node's engine has closed.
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

    /// Offers a node a position from anywhere, and holds its answer to the exact seqno.
    pub(super) fn probe_rollback(&mut self, index: usize, id: NodeId, partition: PartitionId) {
        let (reader, node) = (&self.readers[index], &self.nodes[id]);
        let position: &Position = &reader.mirrors[usize::from(partition)].position;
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
        let told = match probe.expect("the partition exists").try_recv() {
            Ok(Some(Event::Rollback(rollback))) => Some(rollback.bound()),
            _ => None,
        };
        // A replica that is only behind, or that has no history yet, has the reader wait.
        let follows = matches!(
            info.role,
            Some(seqfeed::Role::Replica | seqfeed::Role::Pending)
        );
        let in_the_end = end_of_branch(&info.failover_log, position.uuid(), Seqno::MAX);
        let waits = follows && in_the_end >= Some(position.seqno());
        if follows && !info.is_whole() && told.is_none() {
            return;
        }
        let expected = (shared < position.seqno() && !waits).then_some(shared);
        check!(
            History,
            told == expected,
            "{position:?} was told {told:?} by {info:?}"
        );
        self.nodes[id].rouse();
    }
}
