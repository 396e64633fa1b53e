//! One stream's messages: checked, and gathered into what the store is to apply.
//!
//! Whole snapshots from memory go to the store together, and on to the replica's own log. One from
//! disk goes by itself, and so does each part of one that is too large to wait for.

use super::entries::{advance, document_entry, event_entry};
use crate::change::{Entry, EntryKind, Op, Seqno};
use crate::dcp::error::require;
use crate::dcp::features::Features;
use crate::dcp::wire::{Body, Marker, MarkerFlags, MarkerVersion, Status};
use crate::engine_records::{EngineRecords, PartitionProgress, UpdateEnd};
use crate::history::ReaderState;
use crate::log::record;
use crate::partition::replica::ReplicaAction;
use crate::store_api::Limits;

/// Markers that one snapshot may leave unanswered. A producer extends a snapshot once a minute.
const MAX_ANSWERS: u32 = 4096;

/// A message that cannot be applied. Nothing after it may be, either.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub(super) status: Status,
    /// The seqno of a prepare that the replica should have had.
    pub(super) missing_prepare: Option<Seqno>,
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self {
            status,
            missing_prepare: None,
        }
    }
}

/// For the engine's thread, with the credit that is due once it is done.
#[derive(Debug)]
pub(super) struct Sealed {
    pub(super) action: ReplicaAction,
    pub(super) credit: u64,
    /// How many markers to answer then.
    pub(super) answers: u32,
}

#[derive(Debug)]
struct Snapshot {
    marker: Marker,
    /// It may leave out the steps of synchronous writes.
    from_disk: bool,
    answers: u32,
}

/// A place in `records`.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    len: usize,
    seqno: Seqno,
    credit: u64,
}

#[derive(Debug, Default)]
pub(super) struct Intake {
    /// As it will be once the store has all that has been accepted.
    engine_records: EngineRecords,
    features: Features,
    limits: Limits,
    snapshot: Option<Snapshot>,
    /// Where the snapshot that the stream resumed inside must end, at the earliest.
    resumed_end: Seqno,
    /// The last consistent seqno that has been accepted.
    consistent: Seqno,
    /// The store has part of the snapshot after that.
    is_split: bool,
    /// The last seqno that has been sealed.
    sealed_through: Seqno,
    records: Vec<u8>,
    /// The end of the whole snapshots in `records`, and the end of all of it.
    whole: Mark,
    all: Mark,
    pub(super) sealed: Vec<Sealed>,
}

impl Intake {
    pub(super) fn new(
        claim: &ReaderState,
        engine_records: EngineRecords,
        features: Features,
        limits: Limits,
    ) -> Self {
        let start = Mark {
            seqno: claim.seqno,
            ..Mark::default()
        };
        Self {
            is_split: engine_records.progress.partial.is_some(),
            engine_records,
            features,
            limits,
            // Without collections, a marker ends at the last change that the stream can carry.
            resumed_end: if features.collections {
                claim.snapshot_end
            } else {
                Seqno::ZERO
            },
            consistent: claim.snapshot_start,
            sealed_through: claim.seqno,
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

    /// The credit of what waits for the end of its snapshot.
    pub(super) fn unfinished_bytes(&self) -> u64 {
        self.all.credit - self.whole.credit
    }

    pub(super) fn accept(
        &mut self,
        body: &Body<'_>,
        credit: u64,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let allowed = (self.features, self.limits);
        let mut document =
            |document, op, kind| document_entry(document, op, kind, allowed, scratch);
        let prepare;
        let entry = match *body {
            Body::Marker(marker) => return Ok(self.marker(marker, credit)?),
            Body::Mutation(mutation) => document(mutation, Op::Put, EntryKind::Plain)?,
            Body::Deletion {
                document: deletion, ..
            } => document(deletion, Op::Delete, EntryKind::Plain)?,
            Body::Expiration(expiration) => document(expiration, Op::Expire, EntryKind::Plain)?,
            Body::Prepare {
                document: prepared,
                deleted,
                level,
            } => document(
                prepared,
                if deleted { Op::Delete } else { Op::Put },
                EntryKind::Prepare(level),
            )?,
            Body::Commit(step) | Body::Abort(step) => {
                self.check_range(step.seqno)?;
                prepare = self
                    .engine_records
                    .prepare(step.prepared, step.collection, step.key)
                    .cloned();
                let lacking = |status| Refusal {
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
        self.check_against_ledger(&entry)?;
        self.add(entry, credit);
        Ok(())
    }

    fn is_from_disk(&self) -> bool {
        self.snapshot
            .as_ref()
            .is_some_and(|snapshot| snapshot.from_disk)
    }

    /// A marker that comes before the last one's end extends that snapshot.
    fn marker(&mut self, marker: Marker, credit: u64) -> Result<(), Status> {
        require(
            self.last_seqno() < marker.end && marker.end < Seqno::MAX,
            Status::ERANGE,
        )?;
        require(marker.end >= self.resumed_end, Status::ERANGE)?;
        if let Some(Snapshot {
            marker: earlier,
            answers,
            ..
        }) = &self.snapshot
        {
            require(*answers < MAX_ANSWERS, Status::ENOMEM)?;
            let skips_its_end = marker.start > earlier.start.max(self.last_seqno());
            require(!skips_its_end && marker.end >= earlier.end, Status::ERANGE)?;
        }
        let earlier = self.snapshot.take();
        self.snapshot = Some(Snapshot {
            marker,
            from_disk: marker.flags.contains(MarkerFlags::DISK)
                || earlier.as_ref().is_some_and(|s| s.from_disk),
            answers: earlier.map_or(0, |s| s.answers)
                + u32::from(marker.flags.contains(MarkerFlags::ACK)),
        });
        self.engine_records.complete_through(completed_by(&marker));
        self.engine_records.take_deltas();
        self.all.credit += credit;
        Ok(())
    }

    fn check_range(&self, seqno: Seqno) -> Result<(), Status> {
        let is_marked =
            |Snapshot { marker, .. }: &Snapshot| (marker.start..=marker.end).contains(&seqno);
        require(
            seqno > self.last_seqno() && self.snapshot.as_ref().is_some_and(is_marked),
            Status::ERANGE,
        )
    }

    fn check_against_ledger(&self, entry: &Entry<'_>) -> Result<(), Status> {
        if matches!(entry.kind, EntryKind::Plain | EntryKind::Prepare(_))
            && !self.engine_records.prepared_keys().is_empty()
        {
            let is_prepared = self
                .engine_records
                .prepared_keys()
                .contains(entry.collection(), entry.key());
            require(
                !is_prepared || self.is_from_disk(),
                Status::SYNC_WRITE_IN_PROGRESS,
            )?;
        }
        let has_room = match entry.kind {
            // Twice our own limit, since another kind of source may have a higher one.
            EntryKind::Prepare(_) => self.engine_records.has_room_for_prepares(
                1,
                entry.key().len() + entry.change.value().len(),
                2,
            ),
            EntryKind::Created(_) | EntryKind::Dropped(_) => self
                .engine_records
                .manifest()
                .has_room_for(entry.collection()),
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
        self.all = Mark {
            len: self.records.len(),
            seqno: entry.seqno(),
            credit: self.all.credit + credit,
        };
        let Some(snapshot) = finished else {
            return;
        };
        if snapshot.from_disk || self.is_split {
            let ending = UpdateEnd::Deduplicated(self.summary(&snapshot));
            self.engine_records.end(ending);
            self.seal_whole();
            self.seal(self.all, ending);
        } else {
            self.whole = self.all;
        }
        (self.consistent, self.is_split) = (entry.seqno(), false);
        if snapshot.answers > 0 {
            self.seal_whole();
            self.sealed.push(Sealed {
                action: ReplicaAction::Confirm,
                credit: 0,
                answers: snapshot.answers,
            });
        }
    }

    /// What a snapshot from disk stands for. An older marker says less, so more must be assumed.
    fn summary(
        &self,
        Snapshot {
            marker, from_disk, ..
        }: &Snapshot,
    ) -> PartitionProgress {
        if !from_disk {
            return PartitionProgress::default();
        }
        let is_full = marker.version == MarkerVersion::V2_2;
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

    /// A purge below where the snapshot starts has taken nothing from this replica.
    fn purged(&self, marker: &Marker) -> Seqno {
        Some(marker.purge.min(marker.end))
            .filter(|&purged| purged > self.consistent)
            .unwrap_or_default()
    }

    pub(super) fn seal_whole(&mut self) {
        if self.whole.len > 0 {
            self.seal(self.whole, UpdateEnd::Complete);
        }
    }

    /// Seals the part of a snapshot that has come so far, too.
    pub(super) fn seal_all(&mut self) {
        self.seal_whole();
        match self.snapshot.as_ref().map(|snapshot| snapshot.marker) {
            Some(marker) if self.all.len > 0 => {
                let ending = UpdateEnd::MidSnapshot {
                    start: self.consistent,
                    end: marker.end,
                    purged: self.purged(&marker),
                    completed: completed_by(&marker),
                };
                self.seal(self.all, ending);
                self.is_split = true;
            }
            // Only a marker, which the store need not hear of.
            _ if self.all.credit > 0 => {
                let credit = std::mem::take(&mut self.all.credit);
                self.sealed.push(Sealed {
                    action: ReplicaAction::Confirm,
                    credit,
                    answers: 0,
                });
            }
            _ => {}
        }
    }

    /// Seals the whole snapshots and drops the rest. Returns the credit of that rest.
    pub(super) fn stop(&mut self) -> u64 {
        self.seal_whole();
        self.records = Vec::new();
        std::mem::replace(&mut self.all, self.whole).credit
    }

    fn seal(&mut self, through: Mark, ending: UpdateEnd) {
        let rest = self.records.split_off(through.len);
        let records = std::mem::replace(&mut self.records, rest);
        let after = std::mem::replace(&mut self.sealed_through, through.seqno);
        let action = ReplicaAction::Apply {
            records,
            after,
            high: through.seqno,
            ending,
        };
        self.sealed.push(Sealed {
            action,
            credit: through.credit,
            answers: 0,
        });
        self.whole = Mark {
            seqno: through.seqno,
            ..Mark::default()
        };
        (self.all.len, self.all.credit) =
            (self.all.len - through.len, self.all.credit - through.credit);
    }
}

/// Every prepare through here is over, and the snapshot may say no more about it.
fn completed_by(marker: &Marker) -> Seqno {
    match marker.flags.contains(MarkerFlags::DISK) {
        true => marker.high_completed.min(marker.end),
        false => Seqno::ZERO,
    }
}
