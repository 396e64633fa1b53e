//! Synchronous writes on the active copy: a prepare, and later its commit or its abort.

use std::time::Instant;

use super::error::{PrepareError, StageError};
use super::standing::Role;
use super::table::PartitionTable;
use crate::change::{Edit, Entry, Kind, Op, PartitionId, Seqno};
use crate::durability::{Ambiguous, Requirement, SyncWrite, Waiter};
use crate::ready::promise;
use crate::store::{Store, StoreError};

impl PartitionTable {
    pub(crate) fn prepare(
        &self,
        store: &dyn Store,
        partition: PartitionId,
        mut edit: Edit<'_>,
        Requirement { level, timeout }: Requirement,
    ) -> Result<SyncWrite, PrepareError> {
        self.check(partition)?;
        let mut session = self.session(store)?;
        self.active_epoch(partition)?;
        self.check_edit(partition, &edit)?;
        let (ledger, collection) = (&session.book(partition).ledger, edit.metadata.collection);
        if !self.board(partition).quorum.allows_a_majority() {
            return Err(PrepareError::Impossible);
        }
        if ledger.prepared_keys().contains(collection, edit.key) {
            return Err(StageError::SyncWriteInProgress.into());
        }
        if !ledger.has_room_for_prepare(edit.key.len() + edit.value.len(), 1) {
            return Err(PrepareError::TooMany);
        }

        let mut draft = session.draft(partition)?;
        let last = draft.high;
        let prepared = draft.add(|seqno| {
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
        let (promise, ticket) = promise();
        draft.waiter = Some(Waiter { promise, timeout });
        session.commit(vec![draft])?;
        Ok(SyncWrite::new(prepared, ticket))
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
        let (verdicts, deadline) = self.board(partition).quorum.verdicts(durable, now);
        (!verdicts.is_empty(), deadline)
    }

    /// Completes what is due in `partitions`, in one commit.
    pub(super) fn resolve(
        &self,
        store: &dyn Store,
        partitions: &[PartitionId],
        now: Instant,
    ) -> Result<(), StoreError> {
        let mut session = self.session(store)?;
        let (mut drafts, mut outcomes) = (Vec::new(), Vec::new());
        for &partition in partitions
            .iter()
            .filter(|&&id| self.active_epoch(id).is_ok())
        {
            let Ok(mut draft) = session.draft(partition) else {
                tracing::error!(
                    partition,
                    "the host has a transaction outside the store's writer lock"
                );
                let waiters = self.board(partition).quorum.disown();
                drop(waiters);
                continue;
            };
            let (_, durable) = self.watermark(partition);
            let (verdicts, _) = self.board(partition).quorum.verdicts(durable, now);
            for (prepare, verdict) in verdicts {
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
        let waiters = session.commit(drafts)?;
        drop(session);
        // Both are in the order of the commit, but an inherited prepare has no waiter.
        let mut outcomes = outcomes.into_iter();
        for (prepare, waiter) in waiters {
            let outcome = outcomes.find(|(completed, _)| *completed == prepare);
            waiter
                .promise
                .keep(outcome.map_or(Err(Ambiguous::Interrupted), |(_, outcome)| outcome));
        }
        Ok(())
    }
}
