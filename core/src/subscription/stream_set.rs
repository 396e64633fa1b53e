//! The streams of one subscription or DCP producer, behind one ready queue.
//!
//! Polling goes in rounds, in which each stream that may have an event gets one step, so a busy
//! partition cannot starve another. The streams share [`CHUNKS_IN_FLIGHT`] requests to the store.

use std::collections::VecDeque;
use std::task::{Poll, Waker, ready};

use super::request::SubscribeError;
use crate::backfill::CHUNKS_IN_FLIGHT;
use crate::change::{PartitionId, SupersededChanges};
use crate::event::{Event, RecvError};
use crate::history::Position;
use crate::log::PinAccount;
use crate::partition::{Listener, SubscriberError, Unavailable, Visibility};
use crate::stream::{
    AwaitedEnds, BatchMode, EngineInternals, Stream, StreamStep, SubscriptionState,
};
use crate::sync::Arc;

pub(crate) type RecvResult = Result<Option<Event>, RecvError>;

/// A slot outlives its stream. A notification for an earlier stream only costs the next one a step.
#[derive(Debug, Default)]
struct StreamSlot {
    stream: Option<Stream>,
    /// Whether the partition is in `next_round`.
    scheduled: bool,
    /// Whether the partition is in `chunk_queue`.
    in_chunk_queue: bool,
}

#[derive(Debug)]
pub(crate) struct StreamSet {
    shared: SubscriptionState,
    /// Each partition has the slot at its id.
    slots: Box<[StreamSlot]>,
    this_round: VecDeque<PartitionId>,
    next_round: VecDeque<PartitionId>,
    /// Whether a stream in `next_round` is known to have more to read.
    backlog: bool,
    /// The streams in backfill, in the order in which they may ask for a chunk.
    chunk_queue: VecDeque<PartitionId>,
    chunks_in_flight: usize,
    /// How many streams have not ended.
    open: usize,
    /// No stream takes a step until the feed has caught up, and so their ends are known.
    awaited_ends: Option<Box<AwaitedEnds>>,
}

impl StreamSet {
    pub(crate) fn new(
        internals: &Arc<EngineInternals>,
        visibility: Visibility,
        batch_mode: BatchMode,
    ) -> Result<Self, SubscribeError> {
        let (table, limit) = (&internals.table, internals.max_subscriptions);
        if table.is_closed() {
            return Err(Unavailable::Closed.into());
        }
        if !internals.subscriptions.add_within(1, limit as u64) {
            return Err(SubscribeError::TooMany(limit));
        }
        Ok(Self {
            shared: SubscriptionState {
                internals: Arc::clone(internals),
                listener: Listener::new(table.count(), visibility),
                pins: PinAccount::new(Arc::clone(&table.log)),
                batch_mode,
                superseded: SupersededChanges::default(),
            },
            slots: (0..table.count()).map(|_| StreamSlot::default()).collect(),
            this_round: VecDeque::new(),
            next_round: VecDeque::new(),
            backlog: false,
            chunk_queue: VecDeque::new(),
            chunks_in_flight: 0,
            open: 0,
            awaited_ends: None,
        })
    }

    /// Adds a stream, which replaces any that `partition` has.
    pub(crate) fn add(
        &mut self,
        partition: PartitionId,
        make: impl FnOnce(&SubscriptionState) -> Stream,
    ) {
        self.remove(partition);
        let listeners = &self.shared.internals.table.listeners;
        listeners.add(partition, &self.shared.listener);
        self.slots[usize::from(partition)].stream = Some(make(&self.shared));
        self.open += 1;
        self.schedule(partition, true);
    }

    /// If the feed lags behind its commits, moves the end of each stream that `ends_now` past them.
    pub(super) fn await_ends(&mut self, ends_now: impl Fn(PartitionId) -> bool) {
        let Some(feed) = self.shared.internals.catch_up.get() else {
            return;
        };
        let partitions = self.iter().map(Stream::partition);
        let partitions: Arc<[_]> = partitions.filter(|&id| ends_now(id)).collect();
        if !partitions.is_empty() {
            self.awaited_ends = Some(Box::new(AwaitedEnds::request(&**feed, partitions)));
        }
    }

    #[inline]
    fn poll_ends(&mut self, waker: Option<&Waker>) -> Poll<()> {
        if let Some(awaited) = &mut self.awaited_ends {
            let (highs, partitions) =
                (ready!(awaited.poll(waker)), Arc::clone(&awaited.partitions));
            self.awaited_ends = None;
            for &partition in &*partitions {
                let end = highs.clone().map(|highs| highs[usize::from(partition)]);
                self.update(partition, |stream, _| stream.set_end(end));
            }
        }
        Poll::Ready(())
    }

    /// Ends a stream without an event.
    pub(crate) fn remove(&mut self, partition: PartitionId) {
        self.change(partition, Stream::cancel);
    }

    pub(super) fn change(&mut self, partition: PartitionId, change: impl FnOnce(&mut Stream)) {
        self.update(partition, |stream, _| change(stream));
    }

    /// Counts a rollback with which a DCP producer has refused a stream request.
    pub(crate) fn count_rollback(&self) {
        self.shared.internals.rollbacks.add(1);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Stream> {
        self.slots.iter().filter_map(|slot| slot.stream.as_ref())
    }

    pub(crate) fn get(&self, partition: PartitionId) -> Option<&Stream> {
        self.slots.get(usize::from(partition))?.stream.as_ref()
    }

    /// Whether an acknowledgement of `position` must be passed over, since a discard is due.
    pub(super) fn is_discarding(&self, position: &Position) -> bool {
        let stream = self.get(position.partition());
        stream.is_some_and(|it| it.is_discarding(&self.shared, position.seqno()))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.shared.internals.table.is_closed()
    }

    /// Whether any stream waits for the store.
    pub(super) fn is_scanning(&self) -> bool {
        self.iter().any(Stream::is_in_backfill)
    }

    /// Whether the stream of `partition`, which the engine's close has ended, had more to deliver.
    pub(super) fn is_cut_short(&self, partition: PartitionId) -> bool {
        (self.get(partition)).is_some_and(|stream| stream.is_cut_short(&self.shared))
    }

    /// Whether a poll is likely to find something. It writes nothing, so a reader can spin on it.
    pub(super) fn may_have_more(&self) -> bool {
        let mut scheduled = self.next_round.iter().filter_map(|&id| self.get(id));
        scheduled.any(|stream| stream.is_behind(&self.shared))
            || !self.shared.listener.ready.is_empty()
    }

    pub(super) fn resume(&mut self, position: Position) {
        let partition = position.partition();
        self.update(partition, |stream, shared| stream.resume(shared, position));
        self.schedule(partition, true);
    }

    /// Returns the next event, or `Pending` once every stream is sure to be notified of its next.
    ///
    /// `pace` is called before each round, with whether its streams had all caught up.
    pub(super) fn poll(&mut self, mut pace: impl FnMut(&Self, bool)) -> Poll<RecvResult> {
        ready!(self.poll_ends(None));
        loop {
            while let Some(partition) = self.this_round.pop_front() {
                let step = self.update(partition, Stream::step);
                if let Some(StreamStep::Yield { event, caught_up }) = step {
                    self.schedule(partition, !caught_up);
                    return Poll::Ready(event.map(Some));
                }
            }
            // The reader is waiting, so it gets one chunk even if the chunk budget is full.
            self.ask_for_chunks(1);
            self.collect_ready();
            if self.next_round.is_empty() {
                return match self.open {
                    0 => Poll::Ready(Ok(None)),
                    _ => Poll::Pending,
                };
            }
            let has_caught_up = !std::mem::take(&mut self.backlog);
            pace(self, has_caught_up);
            std::mem::swap(&mut self.this_round, &mut self.next_round);
            for &partition in &self.this_round {
                self.slots[usize::from(partition)].scheduled = false;
            }
        }
    }

    /// As [`Self::poll`], and `waker` is called when there may be more.
    pub(crate) fn poll_or_sleep(
        &mut self,
        waker: &Waker,
        mut pace: impl FnMut(&Self, bool),
    ) -> Poll<RecvResult> {
        ready!(self.poll_ends(Some(waker)));
        if let Poll::Ready(next) = self.poll(&mut pace) {
            return Poll::Ready(next);
        }
        let ready = &self.shared.listener.ready;
        // WAKE: this asks to be woken by the next notification. The second poll finds any that came
        // first. Models: `publish_vs_sleep`.
        ready.waker_slot.prepare_to_sleep(waker);
        self.poll(pace)
    }

    /// Is ready once a majority has the name in each of `partitions`, and removes those that it has.
    pub(super) fn poll_majorities(
        &mut self,
        partitions: &mut Vec<PartitionId>,
        waker: &Waker,
    ) -> Poll<Result<(), SubscriberError>> {
        let ready = &self.shared.listener.ready;
        // WAKE: this asks to be woken by the next notification. Models: `new_name_vs_close`.
        ready.waker_slot.prepare_to_sleep(waker);
        self.collect_ready();
        for partition in std::mem::take(partitions) {
            let polled = self.update(partition, |stream, shared| stream.has_majority(shared));
            partitions.extend((polled.transpose()? == Some(false)).then_some(partition));
        }
        match partitions.is_empty() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// Schedules the notified streams. The loop is bounded, so that busy writers cannot prolong it.
    fn collect_ready(&mut self) {
        for _ in 0..self.slots.len() {
            let Some(partition) = self.shared.listener.ready.pop() else {
                break;
            };
            self.schedule(partition, true);
        }
    }

    fn schedule(&mut self, partition: PartitionId, urgent: bool) {
        self.backlog |= urgent;
        if !std::mem::replace(&mut self.slots[usize::from(partition)].scheduled, true) {
            self.next_round.push_back(partition);
        }
    }

    /// Calls `change` on a stream that has not ended, and updates the counts and queues to match.
    fn update<T>(
        &mut self,
        partition: PartitionId,
        change: impl FnOnce(&mut Stream, &mut SubscriptionState) -> T,
    ) -> Option<T> {
        let slot = &mut self.slots[usize::from(partition)];
        let stream = slot.stream.as_mut().filter(|stream| !stream.has_ended())?;
        self.chunks_in_flight -= stream.chunks_in_flight();
        let result = change(stream, &mut self.shared);
        self.chunks_in_flight += stream.chunks_in_flight();
        if stream.has_ended() {
            self.open -= 1;
            let listeners = &self.shared.internals.table.listeners;
            listeners.remove(partition, &self.shared.listener);
        }
        if stream.wants_chunk() && !std::mem::replace(&mut slot.in_chunk_queue, true) {
            self.chunk_queue.push_back(partition);
        }
        if !self.chunk_queue.is_empty() && self.shared.internals.backfills.allows_read_ahead() {
            self.ask_for_chunks(CHUNKS_IN_FLIGHT);
        }
        Some(result)
    }

    /// Lets the streams in backfill ask for chunks, round robin, until `limit` are in flight.
    fn ask_for_chunks(&mut self, limit: usize) {
        while self.chunks_in_flight < limit
            && let Some(partition) = self.chunk_queue.pop_front()
        {
            let slot = &mut self.slots[usize::from(partition)];
            let stream = slot.stream.as_mut().filter(|stream| stream.wants_chunk());
            slot.in_chunk_queue = stream.is_some();
            if let Some(stream) = stream {
                stream.ask_for_chunk(&self.shared, self.chunks_in_flight == 0);
                self.chunks_in_flight += 1;
                self.chunk_queue.push_back(partition);
            }
        }
    }
}

impl Drop for StreamSet {
    fn drop(&mut self) {
        for stream in self.iter().filter(|stream| !stream.has_ended()) {
            let listeners = &self.shared.internals.table.listeners;
            listeners.remove(stream.partition(), &self.shared.listener);
        }
        self.shared.listener.ready.waker_slot.forget_waker();
        self.shared.internals.subscriptions.sub(1);
    }
}
