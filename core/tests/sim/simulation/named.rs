//! Simulated named subscribers: one name for each partition, and one reader that takes them in turn.
//! It reads, acknowledges some of what it has read, leaves, and drops the name. It keeps a copy
//! of the data, which must equal the partition at convergence.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use seqfeed::{
    EndReason, Event, PartitionId, Position, Request, Saving, Seqno, SubscriberError, Subscription,
    TryRecvError,
};

use super::World;
use super::audit::Cause;
use super::invariant::check;
use super::node::{NODES, NodeId};
use super::state::{Commit, KvState};
use super::tracer::{RarePath, trace};

#[derive(Default)]
pub(super) struct NamedReader {
    feed: Option<(NodeId, PartitionId, Subscription)>,
    names: BTreeMap<PartitionId, NameModel>,
    /// Whether a node has been restored from a backup since the last convergence.
    has_restored: bool,
}

#[derive(Default)]
struct NameModel {
    /// Every position that was acknowledged since the name was last dropped on every node.
    acknowledged: Vec<Position>,
    /// The last of those and its node, while no fault or failover can have lost it.
    last: Option<(Seqno, NodeId)>,
    /// A drop that every node is to confirm.
    dropping: Option<Saving>,
    copy: KvState,
    /// The name was dropped, so the next reader to take it is another one.
    is_dropped: bool,
}

impl NamedReader {
    pub fn leave(&mut self, id: NodeId) {
        self.feed.take_if(|(node, ..)| *node == id);
    }

    /// From now on a name may be at an earlier position than its last.
    pub fn allow_older(&mut self) {
        self.names.values_mut().for_each(|name| name.last = None);
    }

    /// A restored node cannot know what it had done since its backup, so its readers start over.
    pub fn note_restore(&mut self) {
        self.has_restored = true;
    }
}

fn name_of(partition: PartitionId) -> String {
    format!("s{partition}")
}

impl World<'_, '_> {
    pub(super) fn use_name(&mut self, partition: PartitionId) {
        match (self.named.feed.is_some(), self.rng.below(6)) {
            (true, 0) => self.named.feed = None,
            (true, _) => _ = self.read_by_name(true),
            (false, 0 | 1) => self.drop_name(partition),
            (false, _) => self.subscribe_by_name(partition),
        }
    }

    /// In a run that uses names, keeps acknowledging while a partition moves.
    pub(super) fn read_during_moves(&mut self) {
        let mut known = self.named.names.keys().copied();
        let moving = known.find(|&id| self.plans[usize::from(id)].moving_to.is_some());
        match (moving, self.named.feed.is_some()) {
            (Some(_), true) => _ = self.read_by_name(true),
            (Some(partition), false) => self.subscribe_by_name(partition),
            (None, _) => {}
        }
    }

    /// Returns the seqno at which a node has the partition's name, if it is up and has it.
    fn named_seqno(&self, id: NodeId, partition: PartitionId) -> Option<Seqno> {
        let subscribers = self.nodes[id].engine()?.subscribers();
        (subscribers.iter()).find_map(|named| named.acknowledged.get(&partition).copied())
    }

    fn subscribe_by_name(&mut self, partition: PartitionId) {
        let id = self.plan(partition).active;
        let name = self.named.names.entry(partition).or_default();
        name.dropping = None;
        name.acknowledged.push(Position::start(partition));
        let starts_over = name.is_dropped || self.named.has_restored;
        let start = starts_over.then(|| Position::start(partition));
        let request = Request::from_positions(seqfeed::Positions::from_iter(start));
        let request = request.partitions([partition]);
        name.last.take_if(|_| starts_over);
        let Some(Ok(feed)) = self.call(id, Cause::Admin, |engine| {
            engine.subscribe_as(&name_of(partition), request)
        }) else {
            return;
        };
        let at = feed.position(partition).expect("it has a stream").seqno();
        trace!(self.tracer, "s{partition} resumes on n{id} at {at}");
        let name = self.named.names.entry(partition).or_default();
        if starts_over {
            name.copy = KvState::default();
            name.is_dropped = false;
        }
        let last = name.last;
        check!(
            Names,
            last.is_none_or(|(last, _)| last == at),
            "s{partition} resumes on n{id} at {at}, not at {last:?}"
        );
        self.named.feed = Some((id, partition, feed));
    }

    /// Returns whether there was an event.
    fn read_by_name(&mut self, acknowledges: bool) -> bool {
        let has_faults = (self.nodes.iter())
            .any(|node| node.process.is_none() || node.store.device().fault.is_some());
        let Some((id, partition, feed)) = &mut self.named.feed else {
            return false;
        };
        let (node, name) = (&mut self.nodes[*id], self.named.names.entry(*partition));
        let name = name.or_default();
        let mut has_read = false;
        for _ in 0..1 + self.rng.below(6) {
            let next = node.without_store(|| feed.try_recv());
            trace!(self.tracer, "s{partition} gets {next:x?}");
            has_read |= matches!(next, Ok(Some(_)));
            match next {
                Ok(Some(Event::Rollback(rollback))) => {
                    name.copy = KvState::default();
                    self.tracer.count(RarePath::NameRolledBack);
                    _ = feed.resume(rollback.start_over());
                }
                Ok(Some(Event::End(end))) if end.reason() == EndReason::Deleted => {
                    name.copy = KvState::default();
                }
                Err(TryRecvError::Recv(_)) => {
                    self.named.feed = None;
                    break;
                }
                Ok(Some(Event::Batch(batch))) => {
                    let at = batch.position().clone();
                    name.copy.apply(&Commit::from(&batch));
                    if !acknowledges || self.rng.one_in(4) {
                        continue;
                    }
                    trace!(self.tracer, "s{partition} acknowledges {at:x?} on n{id}");
                    let outcome = node.without_store(|| feed.acknowledge(at.clone()));
                    if let Err(SubscriberError::Unavailable(_)) = outcome {
                        continue;
                    }
                    name.last = (outcome.is_ok() && !has_faults).then_some((at.seqno(), *id));
                    name.acknowledged.push(at);
                }
                _ => {}
            }
        }
        has_read
    }

    fn drop_name(&mut self, partition: PartitionId) {
        let id = self.plan(partition).active;
        let topology = (self.nodes[id].info(partition)).and_then(|info| info.topology.as_ref());
        let has_every_node = topology.is_some_and(|topology| {
            (topology.chains()).any(|chain| chain.iter().flatten().count() == NODES)
        });
        let had_name = self.named_seqno(id, partition).is_some();
        let dropped = self.call(id, Cause::Admin, |engine| {
            engine.drop_subscriber(&name_of(partition))
        });
        let saving = dropped.and_then(Result::ok);
        trace!(
            self.tracer,
            "n{id} drops s{partition}: {}",
            saving.is_some()
        );
        let is_gone = self.named_seqno(id, partition).is_none();
        let name = self.named.names.entry(partition).or_default();
        name.is_dropped |= is_gone;
        name.last = None;
        // A drop that is only tried again, after its save has failed, asks no replica.
        if had_name && saving.is_some() {
            name.dropping = saving.filter(|_| has_every_node);
        }
    }

    /// Purges, and checks that this does not pass a name that it had not passed before.
    pub(super) fn purge_behind_names(&mut self, id: NodeId, partition: PartitionId) {
        let purged = |world: &Self| world.nodes[id].store.image(partition).purged;
        let (before, at) = (purged(self), self.named_seqno(id, partition));
        self.purge(id, partition);
        let Some(at) = at.filter(|&at| at > Seqno::ZERO && at >= before) else {
            return;
        };
        // A reader in its first copy needs no tombstone from before that began.
        let mut positions = self.named.names[&partition].acknowledged.iter();
        if positions.all(|position| position.seqno() != at || position.is_consistent()) {
            let after = purged(self);
            check!(
                Names,
                after <= at,
                "n{id} purged to {after}, past s{partition} at {at}"
            );
            let is_held = at < self.nodes[id].store.image(partition).state.high;
            self.tracer.count_if(RarePath::PurgeHeld, is_held);
        }
    }

    /// Checks that no node has a name at a position that its reader has not acknowledged. There is no
    /// such position once every node has confirmed a drop.
    pub(super) fn check_names(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        for name in self.named.names.values_mut() {
            if let Some(saving) = &mut name.dropping
                && let Poll::Ready(outcome) = Pin::new(saving).poll(&mut context)
            {
                name.dropping = None;
                name.acknowledged.retain(|_| outcome.is_err());
                self.tracer.count_if(RarePath::NameDropped, outcome.is_ok());
            }
        }
        for (&partition, name) in &self.named.names {
            for id in 0..NODES {
                let at = self.named_seqno(id, partition);
                let is_known = |at| name.acknowledged.iter().any(|known| known.seqno() == at);
                check!(
                    Names,
                    at.is_none_or(is_known),
                    "n{id} has s{partition} at {at:?}"
                );
            }
        }
    }

    /// Once all is quiet, every copy has what the active one has, and no drop still waits.
    pub(super) fn check_names_converged(&mut self) {
        self.check_names();
        for (&partition, name) in &self.named.names {
            let copies = [0, 1, 2].map(|id| self.named_seqno(id, partition));
            let last = name.last.map(|(seqno, _)| seqno).or(copies[0]);
            check!(
                Names,
                copies == [last; NODES] && name.dropping.is_none(),
                "s{partition} is left at {copies:?}, not at {last:?}"
            );
            let active = self.plans[usize::from(partition)].active;
            let has_moved = name.last.is_some_and(|(_, node)| node != active);
            self.tracer.count_if(RarePath::NameMoved, has_moved);
        }
        for partition in Vec::from_iter(self.named.names.keys().copied()) {
            self.check_named_copy(partition);
        }
        self.named.has_restored = false;
    }

    /// Resumes by name, reads to the end, and compares the reader's data with the partition's.
    fn check_named_copy(&mut self, partition: PartitionId) {
        // The reader waits for ever under a topology that allows no majority.
        let active = self.plan(partition).active;
        self.set_topology(partition, active, false);
        self.subscribe_by_name(partition);
        // A read that finds nothing may have asked for a chunk, a save or a majority.
        let mut idle_reads = 0;
        while idle_reads < 8 {
            idle_reads = if self.read_by_name(false) {
                0
            } else {
                idle_reads + 1
            };
            self.settle();
        }
        self.named.feed = None;
        self.settle();
        let (copy, expected) = (&self.named.names[&partition].copy, self.expected(partition));
        check!(
            Names,
            copy.values().eq(expected.values()),
            "s{partition} holds {copy:?}, not {expected:?}"
        );
    }
}
