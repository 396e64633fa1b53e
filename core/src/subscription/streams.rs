//! Many streams behind one ready queue, served in turns.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::request::SubscribeError;
use crate::backfill::CHUNKS_IN_FLIGHT;
use crate::change::{PartitionId, SupersededChanges};
use crate::event::{Event, RecvError};
use crate::history::Position;
use crate::log::PinAccount;
use crate::partition::{Listener, Unavailable, Visibility};
use crate::stream::{BatchMode, EngineInternals, Step, Stream, SubscriptionState};
use crate::sync::Arc;

pub(crate) type Next = Result<Option<Event>, RecvError>;

/// It outlasts its stream, so a notice meant for the last one only costs the next a look.
#[derive(Debug, Default)]
struct Slot {
    stream: Option<Stream>,
    /// Whether it is in `next_round`.
    scheduled: bool,
    /// Whether it is in `scanning`.
    in_line: bool,
}

/// In each round, every stream that may have something to say gets one step.
#[derive(Debug)]
pub(crate) struct Streams {
    reader: SubscriptionState,
    /// Indexed by partition.
    slots: Box<[Slot]>,
    this_round: VecDeque<PartitionId>,
    next_round: VecDeque<PartitionId>,
    /// Whether a stream in `next_round` is known to have more.
    backlog: bool,
    /// Streams in backfill, in the order in which they will be let ask for a chunk.
    scanning: VecDeque<PartitionId>,
    chunks_in_flight: usize,
    /// Streams that have not ended.
    open: usize,
}

impl Streams {
    pub(crate) fn new(
        internals: &Arc<EngineInternals>,
        visibility: Visibility,
        shape: BatchMode,
    ) -> Result<Self, SubscribeError> {
        let (table, limit) = (&internals.table, internals.max_subscriptions);
        if table.is_closed() {
            return Err(Unavailable::Closed.into());
        }
        if !internals.subscriptions.add_within(1, limit as u64) {
            return Err(SubscribeError::TooMany(limit));
        }
        Ok(Self {
            reader: SubscriptionState {
                internals: Arc::clone(internals),
                listener: Listener::new(table.count(), visibility),
                pins: PinAccount::new(Arc::clone(&table.log)),
                shape,
                superseded: SupersededChanges::default(),
            },
            slots: (0..table.count()).map(|_| Slot::default()).collect(),
            this_round: VecDeque::new(),
            next_round: VecDeque::new(),
            backlog: false,
            scanning: VecDeque::new(),
            chunks_in_flight: 0,
            open: 0,
        })
    }

    /// Takes the place of any stream that `partition` has.
    pub(crate) fn add(
        &mut self,
        partition: PartitionId,
        make: impl FnOnce(&SubscriptionState) -> Stream,
    ) {
        self.remove(partition);
        let listeners = &self.reader.internals.table.listeners;
        listeners.add(partition, &self.reader.listener);
        self.slots[usize::from(partition)].stream = Some(make(&self.reader));
        self.open += 1;
        self.schedule(partition, true);
    }

    /// Ends a stream without an event.
    pub(crate) fn remove(&mut self, partition: PartitionId) {
        self.update(partition, |stream, _| stream.cancel());
    }

    /// For a rollback that is given in place of a stream.
    pub(crate) fn count_rollback(&self) {
        self.reader.internals.rollbacks.add(1);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Stream> {
        self.slots.iter().filter_map(|slot| slot.stream.as_ref())
    }

    pub(crate) fn get(&self, partition: PartitionId) -> Option<&Stream> {
        self.slots.get(usize::from(partition))?.stream.as_ref()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.reader.internals.table.is_closed()
    }

    /// Whether any stream waits for the store.
    pub(super) fn is_scanning(&self) -> bool {
        self.iter().any(Stream::is_in_backfill)
    }

    /// Whether the stream of `partition`, which the close has ended, had more to give.
    pub(super) fn is_cut_short(&self, partition: PartitionId) -> bool {
        (self.get(partition)).is_some_and(|stream| stream.is_cut_short(&self.reader))
    }

    pub(super) fn resume(&mut self, position: Position) {
        let partition = position.partition();
        self.update(partition, |stream, reader| stream.resume(reader, position));
        self.schedule(partition, true);
    }

    /// Pending only once every stream is sure to be notified of its next event.
    ///
    /// `pace` is called before each round, with whether its streams had all caught up.
    pub(super) fn poll(&mut self, mut pace: impl FnMut(bool)) -> Poll<Next> {
        loop {
            while let Some(partition) = self.this_round.pop_front() {
                if let Some(Step::Yield { event, caught_up }) = self.update(partition, Stream::step)
                {
                    self.schedule(partition, !caught_up);
                    return Poll::Ready(event.map(Some));
                }
            }
            // The reader has come for more, so it gets one chunk even where none is read ahead.
            self.ask_for_chunks(1);
            self.collect_ready();
            if self.next_round.is_empty() {
                return match self.open {
                    0 => Poll::Ready(Ok(None)),
                    _ => Poll::Pending,
                };
            }
            pace(!std::mem::take(&mut self.backlog));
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
        mut pace: impl FnMut(bool),
    ) -> Poll<Next> {
        if let Poll::Ready(next) = self.poll(&mut pace) {
            return Poll::Ready(next);
        }
        // WAKE: asks for the next one. Models: `publish_vs_sleep`.
        self.reader
            .listener
            .ready
            .waker_slot
            .prepare_to_sleep(waker);
        self.poll(pace)
    }

    /// Takes no more than one id for each partition, so that busy writers cannot keep us here.
    fn collect_ready(&mut self) {
        for _ in 0..self.slots.len() {
            let Some(partition) = self.reader.listener.ready.pop() else {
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

    /// Lets `change` act on a stream, and keeps the totals in step with what it did.
    fn update<T>(
        &mut self,
        partition: PartitionId,
        change: impl FnOnce(&mut Stream, &mut SubscriptionState) -> T,
    ) -> Option<T> {
        let slot = &mut self.slots[usize::from(partition)];
        let stream = slot.stream.as_mut().filter(|stream| !stream.has_ended())?;
        self.chunks_in_flight -= stream.chunks_in_flight();
        let result = change(stream, &mut self.reader);
        self.chunks_in_flight += stream.chunks_in_flight();
        if stream.has_ended() {
            self.open -= 1;
            let listeners = &self.reader.internals.table.listeners;
            listeners.remove(partition, &self.reader.listener);
        }
        if stream.wants_chunk() && !std::mem::replace(&mut slot.in_line, true) {
            self.scanning.push_back(partition);
        }
        if !self.scanning.is_empty() && self.reader.internals.backfills.allows_read_ahead() {
            self.ask_for_chunks(CHUNKS_IN_FLIGHT);
        }
        Some(result)
    }

    /// Has the streams in backfill ask for chunks, round robin, until `limit` are in flight.
    fn ask_for_chunks(&mut self, limit: usize) {
        while self.chunks_in_flight < limit
            && let Some(partition) = self.scanning.pop_front()
        {
            let slot = &mut self.slots[usize::from(partition)];
            let stream = slot.stream.as_mut().filter(|stream| stream.wants_chunk());
            slot.in_line = stream.is_some();
            if let Some(stream) = stream {
                stream.ask_for_chunk(&self.reader, self.chunks_in_flight == 0);
                self.chunks_in_flight += 1;
                self.scanning.push_back(partition);
            }
        }
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for stream in self.iter().filter(|stream| !stream.has_ended()) {
            let listeners = &self.reader.internals.table.listeners;
            listeners.remove(stream.partition(), &self.reader.listener);
        }
        self.reader.listener.ready.waker_slot.forget_waker();
        self.reader.internals.subscriptions.sub(1);
    }
}
