//! Reads a stream's next batch from the log or from its scan, for [`Stream::step`].
//!
//! A read never moves the stream's position or changes its phase. It returns a [`ReadOutcome`],
//! which `step` discards if the partition's epoch was replaced in the meantime.

use super::{BackfillState, BatchMode, Stream, StreamPhase, SubscriptionState, update_branch};
use crate::backfill::{ScanFailure, ScanReply, ScanStatus, ViewSummary};
use crate::batch::Batch;
use crate::change::Seqno;
use crate::cluster::PartitionState;
use crate::event::EndReason;
use crate::history::Position;
use crate::log::{Cursor, LogRead, ReadLimits, Records};
use crate::partition::Visibility;

pub(super) enum ReadOutcome {
    /// A batch from memory comes with the cursor after it.
    Batch(Batch, Option<Cursor>),
    /// The store lacks the versions from the stream's position through this seqno.
    MissingVersions(Seqno),
    /// The stream must move to this phase.
    Enter(StreamPhase),
    /// The stream must read again.
    Again,
    /// There is nothing to read until more is visible. The stream must ask to be notified of that.
    CaughtUp,
    /// There is nothing to read, and whatever changes that notifies the stream without being asked.
    Nothing,
}

impl Stream {
    pub(super) fn read(&mut self, shared: &SubscriptionState) -> ReadOutcome {
        if self.named.is_some()
            && matches!(
                self.phase,
                StreamPhase::Memory(_) | StreamPhase::Backfill(_)
            )
            && let Err(cause) = self.follow_majority(shared)
        {
            return ReadOutcome::Enter(StreamPhase::Ending(Err(cause)));
        }
        match self.phase {
            StreamPhase::Memory(cursor) => self.read_log(shared, cursor),
            StreamPhase::Backfill(_) => self.read_scan(shared),
            StreamPhase::AheadOfReplica => self.check_replica(shared),
            _ => ReadOutcome::Nothing,
        }
    }

    /// Checks whether the replica has caught up with the reader.
    fn check_replica(&self, shared: &SubscriptionState) -> ReadOutcome {
        let has_history = self.epoch.state.whole_at != PartitionState::UNKNOWN;
        if !has_history {
            ReadOutcome::Nothing
        } else if self.position.is_consistent() && self.position.seqno() >= self.options.end {
            ReadOutcome::Enter(StreamPhase::Ending(Ok(EndReason::Reached)))
        } else if self.visible(shared) >= self.position.reader_state().snapshot_end {
            ReadOutcome::Enter(StreamPhase::Memory(Cursor::default()))
        } else {
            ReadOutcome::CaughtUp
        }
    }

    fn read_log(&self, shared: &SubscriptionState, cursor: Cursor) -> ReadOutcome {
        // An unfinished snapshot is finished from the store. The log may hold versions that were
        // deleted since, and a reader that started from zero does not insist on their tombstones.
        if !self.position.is_consistent() {
            // A replica may be behind the copy that the snapshot came from.
            let high = shared.table().head(self.partition()).high();
            return match self.position.reader_state().snapshot_end <= high {
                true => ReadOutcome::Enter(StreamPhase::Backfill(BackfillState::default())),
                false => ReadOutcome::CaughtUp,
            };
        }
        if self.position.seqno() >= self.options.end {
            return ReadOutcome::Enter(StreamPhase::Ending(Ok(EndReason::Reached)));
        }
        if self.has_seen_its_collections_dropped(shared) {
            return ReadOutcome::Enter(StreamPhase::Ending(Ok(EndReason::FilterEmpty)));
        }
        if self.needs_retained_versions() {
            return match self.is_behind(shared) {
                true => ReadOutcome::Enter(StreamPhase::Backfill(BackfillState::default())),
                false => ReadOutcome::CaughtUp,
            };
        }
        let limits = ReadLimits {
            after: self.position.seqno(),
            visible: || self.visible(shared).min(self.majority_limit()),
            stop: self.options.end,
            // The longer a batch is, the more superseded versions can be dropped from it.
            wanted_bytes: match shared.batch_mode {
                BatchMode::Filtered => 0,
                _ => shared.table().log.pin_limit_bytes() / 2,
            },
        };
        match cursor.read(&shared.pins, self.partition(), &limits) {
            LogRead::Records(records, seqno, cursor) => {
                let mut position = self.position.clone();
                position.complete(seqno);
                ReadOutcome::Batch(self.batch(records, position, None), Some(cursor))
            }
            LogRead::Nothing => ReadOutcome::CaughtUp,
            LogRead::Missing => ReadOutcome::Enter(StreamPhase::Backfill(BackfillState::default())),
        }
    }

    /// Whether the stream must read from the store even if the log has its changes. The log has no
    /// old values, and only the store knows whether a source has left versions out.
    fn needs_retained_versions(&self) -> bool {
        self.options.scan.versions.is_some_and(|versions| {
            versions.old_values || self.epoch.may_be_replicated_after(self.position.seqno())
        })
    }

    fn has_seen_its_collections_dropped(&self, shared: &SubscriptionState) -> bool {
        let filter = self.position.filter();
        let Some(ids) = filter.and_then(|filter| filter.collections.as_ref()) else {
            return false;
        };
        let manifest = shared.table().manifest(self.partition());
        let seen = self.position.seqno();
        ids.iter()
            .all(|&id| manifest.dropped_at(id).is_some_and(|at| at <= seen))
    }

    fn read_scan(&mut self, shared: &SubscriptionState) -> ReadOutcome {
        let (table, partition) = (shared.table(), self.partition());
        let StreamPhase::Backfill(state) = &mut self.phase else {
            return ReadOutcome::Nothing;
        };
        if let Some(named) = &self.named {
            if let Some(batch) = state.held.take_if(|batch| named.majority.covers(batch)) {
                return ReadOutcome::Batch(*batch, None);
            }
            state.is_paused = named.majority.is_absent && (state.is_paused || state.held.is_some());
            if state.is_paused {
                (state.scan, state.held, state.awaited_seqno) = (None, None, None);
            } else if state.held.is_some() {
                return ReadOutcome::CaughtUp;
            }
        }
        while let Some(scan) = &mut state.scan {
            match scan.poll() {
                ScanStatus::Reply(ScanReply::Chunk(records, position, view)) => {
                    if self.misses_tombstones() {
                        return ReadOutcome::Enter(StreamPhase::MustRollBack(Seqno::ZERO));
                    }
                    let batch = self.batch(Records::owned(records), position, Some(view));
                    return self.give_or_hold(batch);
                }
                ScanStatus::Reply(ScanReply::Versions(records, position, view)) => {
                    let mut batch = self.batch(Records::owned(records), position, view);
                    // A batch with a view counts as compacted, but this one has every version.
                    batch.is_compacted = false;
                    return self.give_or_hold(batch);
                }
                ScanStatus::Reply(ScanReply::MissingVersions(through)) => {
                    return ReadOutcome::MissingVersions(through);
                }
                ScanStatus::Reply(ScanReply::NotVisible(seqno)) => {
                    state.awaited_seqno = Some(seqno)
                }
                ScanStatus::Reply(ScanReply::Declined) => {}
                ScanStatus::Complete(failure) => {
                    return ReadOutcome::Enter(phase_after_scan(failure));
                }
                ScanStatus::Waiting => {
                    // A scan that syncs the store makes visible whatever has been published.
                    let visibility = match self.options.scan.sync_store {
                        true => Visibility::Published,
                        false => shared.listener.visibility,
                    };
                    let visible = || self.epoch.visible(table.head(partition), visibility);
                    state.awaited_seqno.take_if(|seqno| *seqno <= visible());
                    return match state.awaited_seqno {
                        Some(_) => ReadOutcome::CaughtUp,
                        None => ReadOutcome::Nothing,
                    };
                }
            }
        }
        ReadOutcome::Nothing
    }

    /// Holds a chunk that a majority lacks. Reading it again would find a later view, and so a reader
    /// might never catch up with a busy writer.
    fn give_or_hold(&mut self, batch: Batch) -> ReadOutcome {
        match (&self.named, &mut self.phase) {
            (Some(named), StreamPhase::Backfill(state)) if !named.majority.covers(&batch) => {
                state.held = Some(Box::new(batch));
                ReadOutcome::Again
            }
            _ => ReadOutcome::Batch(batch, None),
        }
    }

    fn batch(&self, records: Records, mut position: Position, view: Option<ViewSummary>) -> Batch {
        update_branch(&mut position, &self.epoch, self.joined_at);
        self.limit_waiver(&mut position);
        Batch::new(records, position, view)
    }
}

fn phase_after_scan(failure: Option<ScanFailure>) -> StreamPhase {
    match failure {
        None => StreamPhase::Memory(Cursor::default()),
        Some(ScanFailure::Purged) => StreamPhase::MustRollBack(Seqno::ZERO),
        Some(ScanFailure::Store(cause)) => StreamPhase::Ending(Err(cause)),
    }
}
