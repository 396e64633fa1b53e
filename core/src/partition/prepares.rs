//! Synchronous writes on the active copy: a prepare, and later its commit or its abort.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;
use std::fmt;
use std::time::Instant;

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::{PrepareError, StageError};
use super::table::PartitionTable;
use crate::change::{Edit, Entry, KeySet, Kind, Op, PartitionId, Seqno};
use crate::cluster::Role;
use crate::durability::{Ambiguous, Requirement, SyncWrite, Waiter};
use crate::ready::oneshot;
use crate::store_api::{Store, StoreError};

/// Synchronous writes that start with one commit of the store.
///
/// It holds the host's write ordering, so nothing else writes meanwhile: a key that the host reads
/// from its store now, to check a condition, is still so when [`add`](Self::add) accepts it.
/// Dropping it starts none of the writes.
///
/// Until it is committed or dropped, its thread must not begin a transaction, wait for a
/// [`SyncWrite`], or call a method of the engine that blocks on the store: that deadlocks.
#[must_use = "the writes start at `commit`"]
pub struct Prepares<'a> {
    /// First, so that the leases end before the ordering does.
    staged: BTreeMap<PartitionId, Staged<'a>>,
    write: EngineWrite<'a>,
    table: &'a PartitionTable,
}

struct Staged<'a> {
    draft: PendingUpdate<'a>,
    keys: KeySet,
    bytes: usize,
}

impl Prepares<'_> {
    /// Stages a write. Takes a lock that is only ever held briefly. What it returns makes progress
    /// only after the commit.
    ///
    /// An edit with no CAS gets the prepare's seqno as one, and an expiry becomes a deletion.
    ///
    /// # Errors
    ///
    /// If the partition is not active, its topology allows no majority, it has too many writes
    /// open, or the edit is refused. The other writes are as they were.
    pub fn add(
        &mut self,
        partition: PartitionId,
        mut edit: Edit<'_>,
        requirement: impl Into<Requirement>,
    ) -> Result<SyncWrite, PrepareError> {
        let Requirement { level, timeout } = requirement.into();
        self.table.check(partition)?;
        self.table.active_epoch(partition)?;
        self.table.check_edit(partition, &edit)?;
        if !self.table.replication(partition).quorum.allows_a_majority() {
            return Err(PrepareError::Impossible);
        }
        let staged = match self.staged.entry(partition) {
            Slot::Occupied(staged) => staged.into_mut(),
            Slot::Vacant(slot) => slot.insert(Staged {
                draft: self.write.draft(partition)?,
                keys: KeySet::default(),
                bytes: 0,
            }),
        };
        let (engine_records, collection) = (
            &self.write.write_state(partition).engine_records,
            edit.metadata.collection,
        );
        if [engine_records.prepared_keys(), &staged.keys]
            .iter()
            .any(|keys| keys.contains(collection, edit.key))
        {
            return Err(StageError::SyncWriteInProgress.into());
        }
        let bytes = staged.bytes + edit.key.len() + edit.value.len();
        if !engine_records.has_room_for_prepares(staged.draft.waiters.len() + 1, bytes, 1) {
            return Err(PrepareError::TooMany);
        }

        let last = staged.draft.high;
        let prepared = staged.draft.add(|seqno| {
            // The wire has no prepare without a CAS, and none that expires a key.
            if edit.metadata.cas == 0 {
                edit.metadata.cas = seqno.0;
            }
            if edit.op == Op::Expire {
                edit.op = Op::Delete;
            }
            Entry::new(edit.at(seqno), Kind::Prepare(level))
        });
        let prepared = prepared.ok_or(StageError::SeqnoOutOfOrder {
            seqno: Seqno::MAX,
            last,
        })?;
        let (sender, receiver) = oneshot();
        staged.draft.waiters.push_back(Waiter { sender, timeout });
        staged.keys.insert(collection, edit.key);
        staged.bytes = bytes;
        Ok(SyncWrite::new(prepared, receiver))
    }

    /// Starts the writes. Blocks while the store commits their prepares, but not for any replica.
    ///
    /// # Errors
    ///
    /// If the store fails. The writes may still take effect.
    pub fn commit(mut self) -> Result<(), StoreError> {
        let drafts = self.staged.into_values().map(|staged| staged.draft);
        let drafts = drafts.filter(|draft| !draft.records.is_empty()).collect();
        self.write.commit(drafts).map(drop)
    }
}

impl fmt::Debug for Prepares<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepares")
            .field("partitions", &self.staged.len())
            .finish_non_exhaustive()
    }
}

impl PartitionTable {
    pub(crate) fn begin_prepares<'a>(
        &'a self,
        store: &'a dyn Store,
    ) -> Result<Prepares<'a>, StoreError> {
        Ok(Prepares {
            staged: BTreeMap::new(),
            write: self.begin_engine_write(store)?,
            table: self,
        })
    }

    /// Whether a prepare can be completed now, and when the next one times out.
    pub(super) fn prepares_due(
        &self,
        partition: PartitionId,
        now: Instant,
    ) -> (bool, Option<Instant>) {
        let (epoch, durable) = self.watermark(partition);
        if epoch.role() != Some(Role::Active) {
            return (false, None);
        }
        let (verdicts, deadline) = self.replication(partition).quorum.verdicts(durable, now);
        (!verdicts.is_empty(), deadline)
    }

    /// Completes what is due in `partitions`, in one commit.
    pub(super) fn resolve(
        &self,
        store: &dyn Store,
        partitions: &[PartitionId],
        now: Instant,
    ) -> Result<(), StoreError> {
        let mut write = self.begin_engine_write(store)?;
        let (mut drafts, mut outcomes) = (Vec::new(), Vec::new());
        for &partition in partitions
            .iter()
            .filter(|&&id| self.active_epoch(id).is_ok())
        {
            let Ok(mut draft) = write.draft(partition) else {
                tracing::error!(
                    partition,
                    "the host has a transaction outside the store's writer lock"
                );
                let waiters = self.replication(partition).quorum.disown();
                drop(waiters);
                continue;
            };
            let (_, durable) = self.watermark(partition);
            let (verdicts, _) = self.replication(partition).quorum.verdicts(durable, now);
            for (prepare, verdict) in verdicts {
                let verdict = verdict.and(
                    self.can_hold(&prepare)
                        .then_some(())
                        .ok_or(Ambiguous::Impossible),
                );
                let completed = draft.add(|seqno| match verdict {
                    Ok(()) => prepare.commit_at(seqno),
                    Err(_) => prepare.abort_at(seqno),
                });
                outcomes.extend(
                    completed.map(|seqno| ((partition, prepare.seqno()), verdict.map(|()| seqno))),
                );
            }
            drafts.extend((!draft.records.is_empty()).then_some(draft));
        }
        let waiters = write.commit(drafts)?;
        drop(write);
        // Both are in the order of the commit, but an inherited prepare has no waiter.
        let mut outcomes = outcomes.into_iter();
        for (prepare, waiter) in waiters {
            let outcome = outcomes.find(|(completed, _)| *completed == prepare);
            waiter
                .sender
                .send(outcome.map_or(Err(Ambiguous::Interrupted), |(_, outcome)| outcome));
        }
        Ok(())
    }
}
