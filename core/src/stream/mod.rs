//! One partition's stream. It reads from the log while it can, and otherwise from the store.
//!
//! A `StreamSet` owns the streams of a subscription or a DCP producer, and calls [`Stream::step`].
//! This file moves a stream between its phases, and `read` fetches its batches.
//!
//! - A stream's position moves only with a batch that it returns, and both sources are read from
//!   that position. So no switch between them can leave a gap or a repeat.
//! - A partition's epoch is replaced before its seqnos can change meaning, as in a recovery or a
//!   deletion. So a stream checks its epoch after every read, and discards the read if it is stale.

mod catch_up;
mod named;
mod read;
mod shared;

#[cfg(feature = "sqlite")]
pub(crate) use catch_up::CatchUpRequest;
pub(crate) use catch_up::{AwaitedEnds, CatchUp};
pub(crate) use shared::{BatchMode, EngineInternals, SubscriptionState};

use crate::backfill::{ScanHandle, ScanOptions, ScanRequest};
use crate::batch::Batch;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
use crate::event::{EndReason, Event, MissingVersions, RecvError, Rollback, StreamEnd};
use crate::history::Position;
use crate::log::Cursor;
use crate::partition::{Epoch, EpochStatus};
use crate::store_api::StoreError;
use crate::sync::Arc;
use named::NamedStream;
use read::ReadOutcome;

/// When a stream ends, and how it scans the store.
#[derive(Clone, Debug)]
pub(crate) struct StreamOptions {
    /// The stream ends at the first consistent point at or above this seqno.
    pub(crate) end: Seqno,
    /// The stream starts again from zero if its partition is deleted and created again.
    pub(crate) outlives_partition: bool,
    /// The stream ends as soon as the partition no longer [continues](Epoch::continues) this epoch.
    pub(crate) origin: Option<Arc<Epoch>>,
    pub(crate) scan: ScanOptions,
}

#[derive(Debug)]
enum StreamPhase {
    /// The stream waits for its partition to be created, or to recover.
    Dormant,
    /// The reader is ahead of this replica, and waits for it to catch up.
    AheadOfReplica,
    Memory(Cursor),
    Backfill(BackfillState),
    /// The stream's next event is a rollback with this bound.
    MustRollBack(Seqno),
    /// The stream has returned a rollback, and waits for the subscriber to resume.
    AwaitingResume,
    /// The stream's next event is its end, or this error.
    Ending(Result<EndReason, StoreError>),
    Ended,
}

#[derive(Debug, Default)]
struct BackfillState {
    /// The first request starts the scan, so that a stream that waits for its turn holds nothing.
    scan: Option<ScanHandle>,
    /// The scan cannot go on until this seqno is visible to the reader.
    awaited_seqno: Option<Seqno>,
    /// A chunk that a named reader cannot have until a majority does. It counts as in flight.
    held: Option<Box<Batch>>,
    /// The scan was given up for want of a majority, so that other partitions can have its chunks.
    is_paused: bool,
}

pub(crate) enum StreamStep {
    /// The caller must step the stream again. If it has `caught_up`, that is not urgent.
    Yield {
        event: Result<Event, RecvError>,
        caught_up: bool,
    },
    /// The stream has nothing to do until its listener is notified, or it may ask for a chunk.
    Idle,
}

#[derive(Debug)]
pub(crate) struct Stream {
    position: Position,
    options: StreamOptions,
    epoch: Arc<Epoch>,
    /// The partition's high seqno when the stream joined `epoch`.
    joined_at: Seqno,
    phase: StreamPhase,
    named: Option<Box<NamedStream>>,
}

impl Stream {
    /// The subscription's listener must be listening to the partition already.
    pub(crate) fn new(shared: &SubscriptionState, from: Position, options: StreamOptions) -> Self {
        let mut stream = Self {
            epoch: shared.table().epoch(from.partition()),
            position: from,
            options,
            joined_at: Seqno::ZERO,
            phase: StreamPhase::Dormant,
            named: None,
        };
        stream.join_epoch(shared);
        stream
    }

    /// Starts from zero with a backfill, even if the log has every change.
    pub(crate) fn from_store(
        shared: &SubscriptionState,
        partition: PartitionId,
        options: StreamOptions,
    ) -> Self {
        let mut stream = Self::new(shared, Position::start(partition), options);
        stream.skip_memory();
        stream
    }

    /// Has a stream that has read nothing yet begin with a backfill.
    pub(crate) fn skip_memory(&mut self) {
        if matches!(self.phase, StreamPhase::Memory(_)) && self.joined_at > Seqno::ZERO {
            self.phase = StreamPhase::Backfill(BackfillState::default());
        }
    }

    /// Has a stream that has read nothing yet begin with a rollback to zero.
    pub(crate) fn start_over(&mut self) {
        if !matches!(self.phase, StreamPhase::Ending(_)) {
            self.phase = StreamPhase::MustRollBack(Seqno::ZERO);
        }
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.position.partition()
    }

    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    pub(crate) fn cancel(&mut self) {
        self.phase = StreamPhase::Ended;
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.phase, StreamPhase::Ended)
    }

    /// Moves the end of a stream that has taken no step, or fails it unless it has failed already.
    pub(crate) fn set_end(&mut self, end: Result<Seqno, StoreError>) {
        match (end, &self.phase) {
            (Ok(end), _) => self.options.end = end,
            (Err(_), StreamPhase::Ending(Err(_))) => {}
            (Err(cause), _) => self.phase = StreamPhase::Ending(Err(cause)),
        }
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.options.end != Seqno::MAX
    }

    pub(crate) fn is_in_backfill(&self) -> bool {
        matches!(self.phase, StreamPhase::Backfill(_))
    }

    /// Whether a stream that the engine's close has ended had an end to reach, or changes left.
    pub(crate) fn is_cut_short(&self, shared: &SubscriptionState) -> bool {
        self.is_bounded() || !self.position.is_consistent() || self.is_behind(shared)
    }

    pub(crate) fn is_behind(&self, shared: &SubscriptionState) -> bool {
        self.position.seqno() < self.visible(shared)
    }

    /// Continues from `position`, which the pending rollback must allow.
    pub(crate) fn resume(&mut self, shared: &SubscriptionState, position: Position) {
        self.position = position.with_filter(self.position.filter());
        self.phase = StreamPhase::Dormant;
        self.join_epoch(shared);
    }

    pub(crate) fn chunks_in_flight(&self) -> usize {
        match &self.phase {
            StreamPhase::Backfill(state) => {
                state.scan.as_ref().map_or(0, ScanHandle::in_flight)
                    + usize::from(state.held.is_some())
            }
            _ => 0,
        }
    }

    pub(crate) fn wants_chunk(&self) -> bool {
        let is_waiting =
            |it: &BackfillState| it.awaited_seqno.is_some() || it.held.is_some() || it.is_paused;
        matches!(&self.phase, StreamPhase::Backfill(state) if !is_waiting(state))
    }

    /// Call this only if the stream [wants a chunk](Self::wants_chunk).
    pub(crate) fn ask_for_chunk(&mut self, shared: &SubscriptionState, is_needed: bool) {
        if let StreamPhase::Backfill(state) = &mut self.phase {
            let start = || {
                shared.internals.backfills.start(ScanRequest {
                    from: self.position.clone(),
                    end: self.options.end,
                    epoch: Arc::clone(&self.epoch),
                    listener: Arc::clone(&shared.listener),
                    options: self.options.scan,
                })
            };
            state.scan.get_or_insert_with(start).ask(is_needed);
        }
    }

    /// Returns the next event, without locking unless the reader has a name. The caller must
    /// have cleared `items_ready`.
    pub(crate) fn step(&mut self, shared: &mut SubscriptionState) -> StreamStep {
        let (table, partition) = (shared.table(), self.partition());
        let mut armed = false;
        loop {
            if self.named.is_some() && self.awaits_save(shared) {
                // The wait is for a majority of the current epoch.
                if table.is_current(partition, &self.epoch) {
                    return StreamStep::Idle;
                }
                self.join_epoch(shared);
                continue;
            }
            if let Some(event) = self.take_pending_event(shared) {
                return StreamStep::Yield {
                    event,
                    caught_up: false,
                };
            }
            if self.has_ended() {
                return StreamStep::Idle;
            }
            // This precedes the read, so that all that was published before a close is delivered.
            let closed = table.is_closed();
            let outcome = self.read(shared);
            if !table.is_current(partition, &self.epoch) {
                self.join_epoch(shared);
                continue;
            }
            match outcome {
                ReadOutcome::Batch(batch, cursor) => return self.deliver(shared, batch, cursor),
                ReadOutcome::MissingVersions(through) => {
                    let missing = MissingVersions {
                        partition,
                        after: self.position.seqno(),
                        through,
                    };
                    return StreamStep::Yield {
                        event: Ok(Event::MissingVersions(missing)),
                        caught_up: false,
                    };
                }
                ReadOutcome::Enter(phase) => self.phase = phase,
                ReadOutcome::Again => {}
                ReadOutcome::CaughtUp | ReadOutcome::Nothing if closed => self.close(),
                ReadOutcome::CaughtUp if !armed => {
                    // WAKE: this asks to be notified of the next change. The loop then reads once
                    // more, in case that change came first. Models: `publish_vs_sleep`.
                    table.listeners.arm(partition, &shared.listener);
                    armed = true;
                }
                ReadOutcome::CaughtUp | ReadOutcome::Nothing => return StreamStep::Idle,
            }
        }
    }

    /// Moves to the partition's current epoch, and chooses the phase that suits the position there.
    fn join_epoch(&mut self, shared: &SubscriptionState) {
        use StreamPhase::{AheadOfReplica, AwaitingResume, Dormant, Ending, Memory, MustRollBack};

        let reader = self.options.scan.reader_state(&self.position);
        let (epoch, bound) = shared.table().rollback_for(self.partition(), &reader);
        let was_deleted = epoch.deletions != self.epoch.deletions
            && !matches!(self.epoch.status, EpochStatus::Absent);
        let awaits_creation = self.options.outlives_partition && reader.seqno == Seqno::ZERO;
        let origin = self.options.origin.as_ref();
        let state_changed = origin.is_some_and(|origin| !epoch.continues(origin));
        self.joined_at = shared.table().head(self.partition()).high();
        // A DCP peer does not wait for a replica. The producer has it ask again instead.
        let may_wait = shared.batch_mode != BatchMode::Raw && epoch.may_yet_reach(&reader);
        // A stream that was not polled meanwhile may find its copy active again, in a later term.
        let is_elsewhere = self.named.is_some()
            && (epoch.role().is_some_and(|it| it != Role::Active)
                || epoch.state.history_term > self.epoch.state.history_term);
        if let Some(named) = &mut self.named {
            named.majority = Default::default();
        }
        self.phase = match (&epoch.status, &self.phase, bound) {
            _ if is_elsewhere => Ending(Err(named::interruption(&epoch, self.partition()))),
            _ if was_deleted => Ending(Ok(EndReason::Deleted)),
            (_, Ending(Ok(EndReason::Deleted)), _) => Ending(Ok(EndReason::Deleted)),
            (EpochStatus::Absent, ..) if awaits_creation => Dormant,
            (EpochStatus::Absent, ..) => Ending(Ok(EndReason::Deleted)),
            (EpochStatus::Fenced(cause), ..) => Ending(Err(cause.clone())),
            // The subscriber may be partway through a rollback. `resume` checks it again.
            (_, &MustRollBack(bound), _) => MustRollBack(bound),
            (_, AwaitingResume, _) => AwaitingResume,
            (EpochStatus::Recovering, ..) => Dormant,
            (EpochStatus::Open, ..) if state_changed => Ending(Ok(EndReason::StateChanged)),
            (EpochStatus::Open, _, Some(_)) if may_wait => AheadOfReplica,
            (EpochStatus::Open, _, Some(bound)) => MustRollBack(bound),
            (EpochStatus::Open, _, None) => {
                update_branch(&mut self.position, &epoch, self.joined_at);
                Memory(Cursor::default())
            }
        };
        self.epoch = epoch;
    }

    fn take_pending_event(
        &mut self,
        shared: &SubscriptionState,
    ) -> Option<Result<Event, RecvError>> {
        let partition = self.partition();
        match &self.phase {
            &StreamPhase::MustRollBack(bound) => {
                self.phase = StreamPhase::AwaitingResume;
                shared.internals.rollbacks.add(1);
                tracing::info!(partition, bound = bound.0, "a subscriber must roll back");
                Some(Ok(Event::Rollback(Rollback { partition, bound })))
            }
            StreamPhase::Ending(outcome) => {
                let (outcome, position) = (outcome.clone(), self.position.clone());
                self.phase = StreamPhase::Ended;
                if matches!(outcome, Ok(EndReason::Deleted)) {
                    self.position = Position::start(partition).with_filter(position.filter());
                    if self.options.outlives_partition {
                        self.join_epoch(shared);
                    }
                }
                Some(match outcome {
                    Ok(reason) => Ok(Event::End(StreamEnd::new(reason, position))),
                    Err(cause) => Err(RecvError::Store { partition, cause }),
                })
            }
            _ => None,
        }
    }

    /// Ends the stream because the engine has closed. An absent partition's stream gets no event.
    fn close(&mut self) {
        self.phase = match self.epoch.status {
            EpochStatus::Absent => StreamPhase::Ended,
            _ => StreamPhase::Ending(Ok(EndReason::Closed)),
        };
    }

    /// Returns the highest seqno that the reader may see.
    fn visible(&self, shared: &SubscriptionState) -> Seqno {
        let head = shared.table().head(self.partition());
        self.epoch.visible(head, shared.listener.visibility)
    }

    /// Returns a collection that `batch` drops, unless the reader can hold none of its keys.
    fn dropped_collection(&self, shared: &SubscriptionState, batch: &Batch) -> Option<u32> {
        let (position, reader) = (&self.position, self.position.reader_state());
        // A reader that started from zero has no key of a collection that its first view had
        // dropped.
        let after = match batch.view {
            Some(view) if position.seqno() == Seqno::ZERO => {
                self.needs_tombstones_after().unwrap_or(view.high)
            }
            Some(_) => position.seqno().max(reader.purge_waived_through),
            None => position.seqno(),
        };
        shared.table().with_manifest(self.partition(), |manifest| {
            let mut drops = manifest.drops_after(after).map(|event| event.entry());
            let dropped = drops.find(|entry| {
                entry.seqno() <= batch.position().seqno()
                    && position.filter().is_none_or(|filter| filter.passes(entry))
            });
            dropped.map(|entry| entry.collection())
        })
    }

    /// Moves the position past `batch`, and applies the subscription's [`BatchMode`] to it.
    fn deliver(
        &mut self,
        shared: &mut SubscriptionState,
        mut batch: Batch,
        cursor: Option<Cursor>,
    ) -> StreamStep {
        if shared.batch_mode != BatchMode::Raw {
            batch.is_compacted |=
                cursor.is_some() && self.epoch.may_be_replicated_after(self.position.seqno());
            if let Some(collection) = self.dropped_collection(shared, &batch) {
                batch.set_dropped(collection);
            }
        }
        self.position = batch.position().clone();
        if let Some(filter) = self.position.filter()
            && shared.batch_mode != BatchMode::Raw
        {
            batch = batch.retain(|entry| filter.passes(entry));
        }
        let mut caught_up = false;
        if let Some(cursor) = cursor {
            self.phase = StreamPhase::Memory(cursor);
            caught_up = cursor.reached_the_tail() && self.position.seqno() < self.options.end;
            if shared.batch_mode == BatchMode::FilteredLatestOnly {
                batch = batch.into_latest_only(&mut shared.superseded);
            }
        }
        let event = Ok(Event::Batch(batch));
        StreamStep::Yield { event, caught_up }
    }
}

/// Puts `position` on the newest branch that the partition is known to have reached.
fn update_branch(position: &mut Position, epoch: &Epoch, joined_at: Seqno) {
    let reached = joined_at.max(position.reader_state().snapshot_end);
    position.move_to_branch(epoch.state.failover.newest_uuid_by(reached));
}
