//! One partition's stream: from the store, then from memory, and back whenever it must.
//!
//! A stream's position moves only with a batch that it hands out, and both sources are read from
//! that position. So no handover between them can leave a gap or a repeat.

use crate::backfill::{
    BackfillPool, Failure, Progress, Reply, ScanHandle, ScanOptions, ScanRequest, ViewSummary,
};
use crate::batch::Batch;
use crate::change::{PartitionId, Seqno, SupersededChanges};
use crate::cluster::PartitionState;
use crate::event::{EndReason, Event, RecvError, Rollback, StreamEnd};
use crate::history::Position;
use crate::log::{Cursor, LogRead, PinAccount, ReadLimits, Records};
use crate::partition::{Epoch, EpochStatus, Listener, PartitionTable, Visibility};
use crate::store_api::StoreError;
use crate::sync::{Arc, Counter};

/// What all the streams of an engine share.
#[derive(Debug)]
pub(crate) struct EngineInternals {
    pub(crate) table: Arc<PartitionTable>,
    pub(crate) backfills: BackfillPool,
    pub(crate) rollbacks: Counter,
    pub(crate) subscriptions: Counter,
    pub(crate) max_subscriptions: usize,
}

/// What the streams of one subscription share.
#[derive(Debug)]
pub(crate) struct SubscriptionState {
    pub(crate) internals: Arc<EngineInternals>,
    pub(crate) listener: Arc<Listener>,
    pub(crate) pins: Arc<PinAccount>,
    pub(crate) shape: BatchMode,
    pub(crate) superseded: SupersededChanges,
}

/// What is done to a batch before it is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchMode {
    Filtered,
    FilteredLatestOnly,
    /// Nothing: a DCP producer leaves things out as it encodes.
    Raw,
}

/// When a stream ends.
#[derive(Clone, Debug)]
pub(crate) struct StreamOptions {
    /// At the first consistent point at or above this.
    pub(crate) end: Seqno,
    /// Not with its partition: it starts again from zero if that is created again.
    pub(crate) follows: bool,
    /// As soon as the partition no longer [continues](Epoch::continues) this.
    pub(crate) origin: Option<Arc<Epoch>>,
    pub(crate) scan: ScanOptions,
}

impl SubscriptionState {
    fn table(&self) -> &PartitionTable {
        &self.internals.table
    }
}

#[derive(Debug)]
enum Phase {
    /// Waits for the partition to become active.
    Dormant,
    /// The reader is ahead of a replica, and waits for that to catch up.
    Ahead,
    Memory(Cursor),
    Backfill(Backfill),
    /// Waits for the subscriber to resume.
    RolledBack {
        bound: Seqno,
        told: bool,
    },
    Ending(Result<EndReason, StoreError>),
    Ended,
}

#[derive(Debug, Default)]
struct Backfill {
    /// Started with the first request, so that a stream that waits for its turn holds nothing.
    scan: Option<ScanHandle>,
    /// The scan has a view, and can go on once this seqno is visible.
    held_until: Option<Seqno>,
}

pub(crate) enum Step {
    /// Step again. `caught_up` says that there is no hurry.
    Yield {
        event: Result<Event, RecvError>,
        caught_up: bool,
    },
    /// Nothing to do until the stream's listener is notified, or it is given a chunk to ask for.
    Idle,
}

/// What a look at the log or the scan found. It counts only if the epoch is still current.
enum Found {
    /// With the cursor after it, if it is from memory.
    Batch(Batch, Option<Cursor>),
    Phase(Phase),
    /// Nothing, until more is visible.
    CaughtUp,
    /// Nothing, and whatever changes that will notify the stream unasked.
    Nothing,
}

#[derive(Debug)]
pub(crate) struct Stream {
    position: Position,
    terms: StreamOptions,
    epoch: Arc<Epoch>,
    /// The partition's high seqno when the stream joined that epoch.
    joined_at: Seqno,
    phase: Phase,
}

impl Stream {
    /// The reader's listener must be listening to the partition already.
    pub(crate) fn new(
        reader: &SubscriptionState,
        position: Position,
        terms: StreamOptions,
    ) -> Self {
        let mut stream = Self {
            epoch: reader.table().epoch(position.partition()),
            position,
            terms,
            joined_at: Seqno::ZERO,
            phase: Phase::Dormant,
        };
        stream.join(reader);
        stream
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.position.partition()
    }

    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    pub(crate) fn cancel(&mut self) {
        self.phase = Phase::Ended;
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.terms.end != Seqno::MAX
    }

    pub(crate) fn is_in_backfill(&self) -> bool {
        matches!(self.phase, Phase::Backfill(_))
    }

    /// Whether it has yet to reach its end, or to give what it can see.
    pub(crate) fn is_cut_short(&self, reader: &SubscriptionState) -> bool {
        let position = &self.position;
        self.is_bounded() || !position.is_consistent() || position.seqno() < self.visible(reader)
    }

    /// The pending rollback must allow `position`.
    pub(crate) fn resume(&mut self, reader: &SubscriptionState, position: Position) {
        self.position = position.with_filter(self.position.filter());
        self.phase = Phase::Dormant;
        self.join(reader);
    }

    pub(crate) fn chunks_in_flight(&self) -> usize {
        match &self.phase {
            Phase::Backfill(Backfill {
                scan: Some(scan), ..
            }) => scan.in_flight(),
            _ => 0,
        }
    }

    pub(crate) fn wants_chunk(&self) -> bool {
        matches!(&self.phase, Phase::Backfill(backfill) if backfill.held_until.is_none())
    }

    /// Call only if it [wants one](Self::wants_chunk).
    pub(crate) fn ask_for_chunk(&mut self, reader: &SubscriptionState, is_needed: bool) {
        if let Phase::Backfill(backfill) = &mut self.phase {
            let start = || {
                reader.internals.backfills.start(ScanRequest {
                    from: self.position.clone(),
                    epoch: Arc::clone(&self.epoch),
                    listener: Arc::clone(&reader.listener),
                    options: self.terms.scan,
                })
            };
            backfill.scan.get_or_insert_with(start).ask(is_needed);
        }
    }

    /// Lock-free. The caller must have cleared the stream's `items_ready` flag.
    pub(crate) fn step(&mut self, reader: &mut SubscriptionState) -> Step {
        let (table, partition) = (reader.table(), self.partition());
        let mut armed = false;
        loop {
            if let Some(event) = self.take_notice(reader) {
                return Step::Yield {
                    event,
                    caught_up: false,
                };
            }
            if self.has_ended() {
                return Step::Idle;
            }
            // Read first, so that what was published before the close is still delivered.
            let closed = table.is_closed();
            let found = self.look(reader);
            if !table.is_current(partition, &self.epoch) {
                self.join(reader);
                continue;
            }
            match found {
                Found::Batch(batch, cursor) => return self.deliver(reader, batch, cursor),
                Found::Phase(phase) => self.phase = phase,
                Found::CaughtUp | Found::Nothing if closed => self.phase = self.closing_phase(),
                Found::CaughtUp if !armed => {
                    // WAKE: asks for the next one. Models: `publish_vs_sleep`.
                    table.listeners.arm(partition, &reader.listener);
                    armed = true;
                }
                Found::CaughtUp | Found::Nothing => return Step::Idle,
            }
        }
    }

    /// Checks the position against the partition's current epoch, and goes on in that epoch.
    fn join(&mut self, reader: &SubscriptionState) {
        let claim = self.terms.scan.claim(&self.position);
        let (epoch, bound) = reader.table().rollback_for(self.partition(), &claim);
        let was_deleted = epoch.deletions != self.epoch.deletions
            && !matches!(self.epoch.status, EpochStatus::Absent);
        let awaits_creation = self.terms.follows && claim.seqno == Seqno::ZERO;
        let has_moved_on = self
            .terms
            .origin
            .as_ref()
            .is_some_and(|origin| !epoch.continues(origin));
        self.joined_at = reader.table().head(self.partition()).high();
        // A DCP peer is told to ask again instead.
        let may_wait = reader.shape != BatchMode::Raw && epoch.may_yet_reach(&claim);
        self.phase = match (&epoch.status, &self.phase, bound) {
            _ if was_deleted => Phase::Ending(Ok(EndReason::Deleted)),
            (EpochStatus::Absent, ..) if awaits_creation => Phase::Dormant,
            (EpochStatus::Absent, ..) => Phase::Ending(Ok(EndReason::Deleted)),
            (EpochStatus::Fenced(cause), ..) => Phase::Ending(Err(cause.clone())),
            // The subscriber may be half way through going back. `resume` checks afresh.
            (_, &Phase::RolledBack { bound, told }, _) => Phase::RolledBack { bound, told },
            (EpochStatus::Recovering, ..) => Phase::Dormant,
            (EpochStatus::Open, ..) if has_moved_on => Phase::Ending(Ok(EndReason::StateChanged)),
            (EpochStatus::Open, _, Some(_)) if may_wait => Phase::Ahead,
            (EpochStatus::Open, _, Some(bound)) => Phase::RolledBack { bound, told: false },
            (EpochStatus::Open, _, None) => {
                name_branch(&mut self.position, &epoch, self.joined_at);
                Phase::Memory(Cursor::default())
            }
        };
        self.epoch = epoch;
    }

    /// The event that the phase owes the subscriber, if any.
    fn take_notice(&mut self, reader: &SubscriptionState) -> Option<Result<Event, RecvError>> {
        let partition = self.partition();
        match &mut self.phase {
            Phase::RolledBack { bound, told } if !*told => {
                *told = true;
                let bound = *bound;
                reader.internals.rollbacks.add(1);
                tracing::info!(partition, bound = bound.0, "a subscriber must roll back");
                Some(Ok(Event::Rollback(Rollback { partition, bound })))
            }
            Phase::Ending(outcome) => {
                let (outcome, position) = (outcome.clone(), self.position.clone());
                self.phase = Phase::Ended;
                if matches!(outcome, Ok(EndReason::Deleted)) {
                    self.position = Position::start(partition).with_filter(position.filter());
                    if self.terms.follows {
                        self.join(reader);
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

    fn closing_phase(&self) -> Phase {
        match self.epoch.status {
            EpochStatus::Absent => Phase::Ended,
            _ => Phase::Ending(Ok(EndReason::Closed)),
        }
    }

    fn visible(&self, reader: &SubscriptionState) -> Seqno {
        let head = reader.table().head(self.partition());
        self.epoch.visible(head, reader.listener.visibility)
    }

    fn look(&mut self, reader: &SubscriptionState) -> Found {
        match self.phase {
            Phase::Memory(cursor) => self.look_in_memory(reader, cursor),
            Phase::Backfill(_) => self.look_at_scan(reader),
            Phase::Ahead => self.look_for_replica(reader),
            _ => Found::Nothing,
        }
    }

    fn look_for_replica(&self, reader: &SubscriptionState) -> Found {
        let has_history = self.epoch.state.whole_at != PartitionState::UNKNOWN;
        if !has_history {
            Found::Nothing
        } else if self.position.is_consistent() && self.position.seqno() >= self.terms.end {
            Found::Phase(Phase::Ending(Ok(EndReason::Reached)))
        } else if self.visible(reader) >= self.position.reader_state().snapshot_end {
            Found::Phase(Phase::Memory(Cursor::default()))
        } else {
            Found::CaughtUp
        }
    }

    fn look_in_memory(&self, reader: &SubscriptionState, cursor: Cursor) -> Found {
        // A snapshot is finished from the store. The log may hold versions that were deleted
        // since, and a first copy does not insist on their tombstones.
        if !self.position.is_consistent() {
            // A replica may not have got as far as the copy that the snapshot came from.
            return match self.position.reader_state().snapshot_end
                <= reader.table().head(self.partition()).high()
            {
                true => Found::Phase(Phase::Backfill(Backfill::default())),
                false => Found::CaughtUp,
            };
        }
        if self.position.seqno() >= self.terms.end {
            return Found::Phase(Phase::Ending(Ok(EndReason::Reached)));
        }
        if self.has_seen_its_collections_dropped(reader) {
            return Found::Phase(Phase::Ending(Ok(EndReason::FilterEmpty)));
        }
        let limits = ReadLimits {
            after: self.position.seqno(),
            visible: || self.visible(reader),
            stop: self.terms.end,
            // The more it takes at once, the more versions it can drop.
            wanted_bytes: usize::from(reader.shape != BatchMode::Filtered)
                * reader.table().log.pin_limit_bytes()
                / 2,
        };
        match cursor.read(&reader.pins, self.partition(), &limits) {
            LogRead::Records(records, seqno, cursor) => {
                let mut position = self.position.clone();
                position.complete(seqno);
                Found::Batch(self.batch(records, position, None), Some(cursor))
            }
            LogRead::Nothing => Found::CaughtUp,
            LogRead::Missing => Found::Phase(Phase::Backfill(Backfill::default())),
        }
    }

    fn has_seen_its_collections_dropped(&self, reader: &SubscriptionState) -> bool {
        let Some(ids) = self
            .position
            .filter()
            .and_then(|filter| filter.collections.as_ref())
        else {
            return false;
        };
        let manifest = reader.table().manifest(self.partition());
        let seen = self.position.seqno();
        ids.iter()
            .all(|&id| manifest.dropped_at(id).is_some_and(|at| at <= seen))
    }

    fn batch(&self, records: Records, mut position: Position, view: Option<ViewSummary>) -> Batch {
        name_branch(&mut position, &self.epoch, self.joined_at);
        Batch::new(records, position, view)
    }

    fn look_at_scan(&mut self, reader: &SubscriptionState) -> Found {
        let (table, partition) = (reader.table(), self.partition());
        let Phase::Backfill(Backfill {
            scan: Some(scan),
            held_until,
        }) = &mut self.phase
        else {
            return Found::Nothing;
        };
        loop {
            return match scan.poll() {
                Progress::Reply(Reply::Chunk(records, position, view)) => Found::Batch(
                    self.batch(Records::owned(records), position, Some(view)),
                    None,
                ),
                Progress::Reply(Reply::NotVisible(seqno)) => {
                    *held_until = Some(seqno);
                    continue;
                }
                Progress::Reply(Reply::Declined) => continue,
                Progress::Complete(None) => Found::Phase(Phase::Memory(Cursor::default())),
                Progress::Complete(Some(Failure::Purged)) => Found::Phase(Phase::RolledBack {
                    bound: Seqno::ZERO,
                    told: false,
                }),
                Progress::Complete(Some(Failure::Store(cause))) => {
                    Found::Phase(Phase::Ending(Err(cause)))
                }
                Progress::Waiting => {
                    // A scan that syncs the store makes visible whatever has been published.
                    let visibility = match self.terms.scan.syncs {
                        true => Visibility::Published,
                        false => reader.listener.visibility,
                    };
                    held_until.take_if(|&mut seqno| {
                        seqno <= self.epoch.visible(table.head(partition), visibility)
                    });
                    match held_until {
                        Some(_) => Found::CaughtUp,
                        None => Found::Nothing,
                    }
                }
            };
        }
    }

    /// A collection that the next batch drops, unless the reader can hold none of its keys.
    fn dropped_in(&self, reader: &SubscriptionState, batch: &Batch) -> Option<u32> {
        let position = &self.position;
        // A first copy has no key of a collection that its first view had dropped.
        let after = match batch.view.filter(|_| position.seqno() == Seqno::ZERO) {
            Some(view) => view.high,
            None => position
                .seqno()
                .max(position.reader_state().purge_waived_through),
        };
        reader.table().with_manifest(self.partition(), |manifest| {
            let mut drops = manifest.drops_after(after).map(|event| event.entry());
            let dropped = drops.find(|entry| {
                entry.seqno() <= batch.position().seqno()
                    && position.filter().is_none_or(|filter| filter.passes(entry))
            });
            dropped.map(|entry| entry.collection())
        })
    }

    fn deliver(
        &mut self,
        reader: &mut SubscriptionState,
        mut batch: Batch,
        cursor: Option<Cursor>,
    ) -> Step {
        if reader.shape != BatchMode::Raw {
            batch.is_compacted |= self.epoch.may_be_replicated_after(self.position.seqno());
            if let Some(collection) = self.dropped_in(reader, &batch) {
                batch.set_dropped(collection);
            }
        }
        self.position = batch.position().clone();
        if let Some(filter) = self
            .position
            .filter()
            .filter(|_| reader.shape != BatchMode::Raw)
        {
            batch = batch.retain(|entry| filter.passes(entry));
        }
        let mut caught_up = false;
        if let Some(cursor) = cursor {
            self.phase = Phase::Memory(cursor);
            caught_up = cursor.reached_the_tail() && self.position.seqno() < self.terms.end;
            if reader.shape == BatchMode::FilteredLatestOnly {
                batch = batch.into_latest_only(&mut reader.superseded);
            }
        }
        let event = Ok(Event::Batch(batch));
        Step::Yield { event, caught_up }
    }
}

/// Puts `position` on the newest branch that the partition is known to have reached.
fn name_branch(position: &mut Position, epoch: &Epoch, joined_at: Seqno) {
    let reached = joined_at.max(position.reader_state().snapshot_end);
    position.move_to_branch(epoch.state.failover.newest_uuid_by(reached));
}
