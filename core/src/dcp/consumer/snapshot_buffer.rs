//! Checks one stream's messages against their snapshot marker, and buffers them as log records.
//! `messages` fills the buffer. A *flush* turns buffered records into a command, which `commands`
//! submits to the writer thread.
//!
//! Whole snapshots from memory are flushed together, and go on to the replica's own log. A snapshot
//! from disk is flushed by itself, and so is each part of one that is too large to wait for.

use super::entries::{advance, document_entry, event_entry};
use crate::change::{Entry, EntryKind, Op, Part, Seqno};
use crate::dcp::error::require;
use crate::dcp::features::Features;
use crate::dcp::wire::{Body, Marker, MarkerFlags, MarkerVersion, Status};
use crate::engine_records::{EngineRecords, PartitionProgress, UpdateEnd};
use crate::history::ReaderState;
use crate::log::record;
use crate::partition::replica::ReplicaAction;
use crate::store_api::Limits;

/// The most marker acks that one snapshot may owe. A producer extends a snapshot once a minute.
const MAX_MARKER_ACKS: u32 = 4096;

/// Why a message cannot be applied. No later message of its stream may be applied either.
#[derive(Clone, Copy, Debug)]
pub(super) struct MessageRefusal {
    pub(super) status: Status,
    /// The seqno of a prepare that the replica should have had.
    pub(super) missing_prepare: Option<Seqno>,
}

impl From<Status> for MessageRefusal {
    fn from(status: Status) -> Self {
        Self {
            status,
            missing_prepare: None,
        }
    }
}

/// An action for the writer thread, with the credit to release once it has been applied.
#[derive(Debug)]
pub(super) struct FlushedAction {
    pub(super) action: ReplicaAction,
    pub(super) credit: u64,
    /// How many markers to acknowledge then.
    pub(super) marker_acks: u32,
}

/// The snapshot whose marker has arrived, and whose last entry has not.
#[derive(Debug)]
struct OpenSnapshot {
    marker: Marker,
    /// A snapshot from disk may leave out the steps of synchronous writes.
    from_disk: bool,
    marker_acks: u32,
}

/// A prefix of `records`: its length, its last seqno, and the credit of its messages.
#[derive(Clone, Copy, Debug, Default)]
struct BufferPrefix {
    len: usize,
    seqno: Seqno,
    credit: u64,
}

#[derive(Debug, Default)]
pub(super) struct SnapshotBuffer {
    /// The open prepares and collections, as they will be once the store has every accepted entry.
    engine_records: EngineRecords,
    features: Features,
    limits: Limits,
    snapshot: Option<OpenSnapshot>,
    /// Where the snapshot that the stream resumed inside must end, at the earliest.
    resumed_end: Seqno,
    /// The last consistent seqno that has been accepted.
    consistent: Seqno,
    /// Whether part of the snapshot after `consistent` has been flushed, or was already stored.
    is_split: bool,
    /// The last seqno that has been flushed.
    flushed_through: Seqno,
    records: Vec<u8>,
    /// The end of the whole snapshots in `records`, and the end of all of it.
    whole: BufferPrefix,
    all: BufferPrefix,
    pub(super) flushed: Vec<FlushedAction>,
}

impl SnapshotBuffer {
    pub(super) fn new(
        reader: &ReaderState,
        engine_records: EngineRecords,
        features: Features,
        limits: Limits,
    ) -> Self {
        let start = BufferPrefix {
            seqno: reader.seqno,
            ..BufferPrefix::default()
        };
        Self {
            is_split: engine_records.progress.partial.is_some(),
            engine_records,
            features,
            limits,
            // Without collections, a marker ends at the last change that the stream can carry.
            resumed_end: if features.collections {
                reader.snapshot_end
            } else {
                Seqno::ZERO
            },
            consistent: reader.snapshot_start,
            flushed_through: reader.seqno,
            whole: start,
            all: start,
            ..Self::default()
        }
    }

    pub(super) fn last_seqno(&self) -> Seqno {
        self.all.seqno
    }

    pub(super) fn is_consistent(&self) -> bool {
        self.snapshot.is_none() && !self.is_split
    }

    /// Returns the credit of the messages that wait for the end of their snapshot.
    pub(super) fn unfinished_bytes(&self) -> u64 {
        self.all.credit - self.whole.credit
    }

    /// Checks and buffers one message. `inflated` is a buffer in which to validate Snappy values.
    pub(super) fn accept(
        &mut self,
        body: &Body<'_>,
        credit: u64,
        has_transactions: bool,
        inflated: &mut Vec<u8>,
    ) -> Result<(), MessageRefusal> {
        let allowed = (self.features, self.limits);
        let mut to_entry =
            |document, op, kind| document_entry(document, op, kind, allowed, inflated);
        let prepare;
        let entry = match *body {
            Body::Marker(marker) => return Ok(self.open_snapshot(marker, credit)?),
            Body::Mutation(document) => to_entry(document, Op::Put, EntryKind::Plain)?,
            Body::Deletion { document, .. } => to_entry(document, Op::Delete, EntryKind::Plain)?,
            Body::Expiration(document) => to_entry(document, Op::Expire, EntryKind::Plain)?,
            Body::Prepare {
                document,
                deleted,
                level,
            } => {
                let op = if deleted { Op::Delete } else { Op::Put };
                let part = match has_transactions {
                    true => Part::from_code(document.lock_time).ok_or(Status::EINVAL)?,
                    false => Part::Only,
                };
                to_entry(document, op, EntryKind::Prepare(level, part))?
            }
            Body::Commit(step) | Body::Abort(step) => {
                self.check_range(step.seqno)?;
                prepare = self
                    .engine_records
                    .prepare(step.prepared, step.collection, step.key)
                    .cloned();
                let lacking = |status| MessageRefusal {
                    status,
                    missing_prepare: Some(step.prepared),
                };
                match (&prepare, body) {
                    (Some(prepare), Body::Commit(_)) => prepare.commit_at(step.seqno),
                    (Some(prepare), _) => prepare.abort_at(step.seqno),
                    (None, Body::Commit(_)) => return Err(lacking(Status::KEY_ENOENT)),
                    (None, _) if self.is_from_disk() => advance(step.seqno),
                    (None, _) => return Err(lacking(Status::EINVAL)),
                }
            }
            Body::SystemEvent(event) => event_entry(&event)?,
            Body::SeqnoAdvanced(seqno) => advance(seqno),
            _ => return Err(Status::NOT_SUPPORTED.into()),
        };
        self.check_range(entry.seqno())?;
        self.check_against_engine_records(&entry)?;
        self.add(entry, credit);
        Ok(())
    }

    fn is_from_disk(&self) -> bool {
        self.snapshot
            .as_ref()
            .is_some_and(|snapshot| snapshot.from_disk)
    }

    /// Opens a snapshot. A marker that comes before the open snapshot's end extends that snapshot.
    fn open_snapshot(&mut self, marker: Marker, credit: u64) -> Result<(), Status> {
        require(
            self.last_seqno() < marker.end && marker.end < Seqno::MAX,
            Status::ERANGE,
        )?;
        require(marker.end >= self.resumed_end, Status::ERANGE)?;
        if let Some(earlier) = &self.snapshot {
            require(earlier.marker_acks < MAX_MARKER_ACKS, Status::ENOMEM)?;
            let skips_its_end = marker.start > earlier.marker.start.max(self.last_seqno());
            let is_shorter = marker.end < earlier.marker.end;
            require(!skips_its_end && !is_shorter, Status::ERANGE)?;
        }
        let earlier = self.snapshot.take();
        self.snapshot = Some(OpenSnapshot {
            marker,
            from_disk: marker.flags.contains(MarkerFlags::DISK)
                || earlier.as_ref().is_some_and(|s| s.from_disk),
            marker_acks: earlier.map_or(0, |s| s.marker_acks)
                + u32::from(marker.flags.contains(MarkerFlags::ACK)),
        });
        self.engine_records.complete_through(completed_by(&marker));
        self.engine_records.take_deltas();
        self.all.credit += credit;
        Ok(())
    }

    fn check_range(&self, seqno: Seqno) -> Result<(), Status> {
        let is_marked = |OpenSnapshot { marker, .. }: &OpenSnapshot| {
            (marker.start..=marker.end).contains(&seqno)
        };
        require(
            seqno > self.last_seqno() && self.snapshot.as_ref().is_some_and(is_marked),
            Status::ERANGE,
        )
    }

    fn check_against_engine_records(&self, entry: &Entry<'_>) -> Result<(), Status> {
        let records = &self.engine_records;
        if matches!(entry.kind, EntryKind::Plain | EntryKind::Prepare(..))
            && !records.prepared_keys().is_empty()
            && records
                .prepared_keys()
                .contains(entry.collection(), entry.key())
        {
            require(self.is_from_disk(), Status::SYNC_WRITE_IN_PROGRESS)?;
        }
        let has_room = match entry.kind {
            // A replica allows twice our own limit, since another kind of source may allow more.
            EntryKind::Prepare(..) => {
                records.has_room_for_prepares(1, entry.key().len() + entry.change.value().len(), 2)
            }
            EntryKind::Created(_) | EntryKind::Dropped(_) => {
                records.manifest().has_room_for(entry.collection())
            }
            _ => true,
        };
        require(has_room, Status::ENOMEM)
    }

    fn add(&mut self, mut entry: Entry<'_>, credit: u64) {
        let finished = self
            .snapshot
            .take_if(|snapshot| snapshot.marker.end == entry.seqno());
        entry.ends_transaction = finished.is_some();
        self.engine_records.apply(&entry);
        self.engine_records.take_deltas();
        record::append(&entry, &mut self.records);
        self.all = BufferPrefix {
            len: self.records.len(),
            seqno: entry.seqno(),
            credit: self.all.credit + credit,
        };
        let Some(snapshot) = finished else {
            return;
        };
        if snapshot.from_disk || self.is_split {
            let ending = UpdateEnd::Deduplicated {
                source: self.implied_progress(&snapshot),
                committed: committed_by(&snapshot.marker),
            };
            self.engine_records.end(ending);
            self.flush_whole();
            self.flush(self.all, ending);
        } else {
            self.whole = self.all;
        }
        (self.consistent, self.is_split) = (entry.seqno(), false);
        if snapshot.marker_acks > 0 {
            self.flush_whole();
            self.push_flushed(ReplicaAction::Confirm, 0, snapshot.marker_acks);
        }
    }

    /// Returns the progress that a snapshot from disk implies. A marker older than version 2.2
    /// lacks the high prepared and purge seqnos, so the worst is assumed.
    fn implied_progress(&self, snapshot: &OpenSnapshot) -> PartitionProgress {
        let marker = &snapshot.marker;
        if !snapshot.from_disk {
            return PartitionProgress::default();
        }
        let is_full = marker.version >= MarkerVersion::V2_2;
        let is_first_copy = self.consistent == Seqno::ZERO;
        PartitionProgress {
            high_prepared: if is_full {
                marker.high_prepared.min(marker.end)
            } else {
                marker.end
            },
            high_completed: completed_by(marker),
            purged: if !is_full && is_first_copy {
                marker.end
            } else {
                self.purged(marker)
            },
            ..PartitionProgress::default()
        }
    }

    /// Returns the marker's purge seqno, or zero if this replica had passed it, and missed nothing.
    fn purged(&self, marker: &Marker) -> Seqno {
        Some(marker.purge.min(marker.end))
            .filter(|&purged| purged > self.consistent)
            .unwrap_or_default()
    }

    pub(super) fn flush_whole(&mut self) {
        if self.whole.len > 0 {
            self.flush(self.whole, UpdateEnd::Complete);
        }
    }

    /// Flushes the whole snapshots, and also the received part of the open snapshot.
    pub(super) fn flush_all(&mut self) {
        self.flush_whole();
        match self.snapshot.as_ref().map(|snapshot| snapshot.marker) {
            Some(marker) if self.all.len > 0 => {
                let ending = UpdateEnd::MidSnapshot {
                    start: self.consistent,
                    end: marker.end,
                    purged: self.purged(&marker),
                    completed: completed_by(&marker),
                    committed: committed_by(&marker),
                };
                self.flush(self.all, ending);
                self.is_split = true;
            }
            // Only a marker is buffered, so there is credit to release and nothing to store.
            _ if self.all.credit > 0 => {
                let credit = std::mem::take(&mut self.all.credit);
                self.push_flushed(ReplicaAction::Confirm, credit, 0);
            }
            _ => {}
        }
    }

    /// Flushes the whole snapshots and drops the rest. Returns the credit of what it has dropped.
    pub(super) fn stop(&mut self) -> u64 {
        self.flush_whole();
        self.records = Vec::new();
        std::mem::replace(&mut self.all, self.whole).credit
    }

    fn flush(&mut self, through: BufferPrefix, ending: UpdateEnd) {
        let rest = self.records.split_off(through.len);
        let records = std::mem::replace(&mut self.records, rest);
        let after = std::mem::replace(&mut self.flushed_through, through.seqno);
        let action = ReplicaAction::Apply {
            records,
            after,
            high: through.seqno,
            ending,
        };
        self.push_flushed(action, through.credit, 0);
        self.whole = BufferPrefix {
            seqno: through.seqno,
            ..BufferPrefix::default()
        };
        self.all.len -= through.len;
        self.all.credit -= through.credit;
    }

    fn push_flushed(&mut self, action: ReplicaAction, credit: u64, marker_acks: u32) {
        self.flushed.push(FlushedAction {
            action,
            credit,
            marker_acks,
        });
    }
}

/// Returns the seqno through which every prepare is over, even if the snapshot omits its outcome.
fn completed_by(marker: &Marker) -> Seqno {
    match marker.flags.contains(MarkerFlags::DISK) {
        true => marker.high_completed.min(marker.end),
        false => Seqno::ZERO,
    }
}

/// Returns the last prepare that the source has committed, if the marker says.
fn committed_by(marker: &Marker) -> Option<Seqno> {
    let says = marker.version == MarkerVersion::Seqfeed && marker.flags.contains(MarkerFlags::DISK);
    says.then(|| marker.high_committed.min(marker.end))
}
