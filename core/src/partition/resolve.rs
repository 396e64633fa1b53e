//! Resolving the open prepares of an active partition: writing a commit or an abort for each.
//!
//! The writer thread resolves those on which the quorum has a verdict. An administrator can commit
//! those that a promotion has inherited, when no replica is left to acknowledge them.

use std::time::Instant;

use super::engine_write::EngineWrite;
use super::error::AdminError;
use super::table::PartitionTable;
use crate::change::{OwnedEntry, PartitionId};
use crate::cluster::Role;
use crate::durability::{Ambiguous, PrepareWaiter, SyncWriteResult};
use crate::store_api::{Store, StoreError, call_host};

/// Returns whether a prepare can be resolved now, and when the next one times out.
pub(super) fn check_due(
    table: &PartitionTable,
    partition: PartitionId,
    now: Instant,
) -> (bool, Option<Instant>) {
    let (epoch, durable) = table.watermark(partition);
    if epoch.role() != Some(Role::Active) {
        return (false, None);
    }
    let replication = table.replication(partition);
    let (verdicts, deadline) = replication.lock().quorum.decide(durable, now);
    (!verdicts.is_empty(), deadline)
}

/// A prepare that has been committed or aborted, and whose waiter has yet to be told.
pub(super) struct ResolvedWrite {
    partition: PartitionId,
    outcome: SyncWriteResult,
    waiter: PrepareWaiter,
}

impl ResolvedWrite {
    /// Whether the host, if it heard the outcome now, would acknowledge more than its disk has.
    pub(super) fn awaits_sync(&self, table: &PartitionTable) -> bool {
        let is_unsynced = |seqno| table.watermark(self.partition).1 < seqno;
        table.syncs_before_acknowledging && self.outcome.is_ok_and(is_unsynced)
    }

    pub(super) fn tell_waiter(self) {
        self.waiter.sender.send(self.outcome);
    }
}

/// Resolves the prepares that are due in `partitions` with one commit. The caller must sync it.
pub(super) fn resolve_due(
    table: &PartitionTable,
    store: &dyn Store,
    partitions: &[PartitionId],
    now: Instant,
) -> Result<Vec<ResolvedWrite>, StoreError> {
    let mut write = EngineWrite::begin(table, store)?;
    let (mut updates, mut outcomes) = (Vec::new(), Vec::new());
    for &partition in partitions {
        // The role and the verdicts are read again, since they may have changed before the lock.
        if table.active_epoch(partition).is_err() {
            continue;
        }
        let replication = table.replication(partition);
        let Ok(mut update) = write.update(partition) else {
            tracing::error!(
                partition,
                "the host has a transaction outside the store's writer lock"
            );
            let waiters = replication.lock().quorum.step_down();
            drop(waiters);
            continue;
        };
        update.requests_sync = false;
        let (_, durable) = table.watermark(partition);
        let (verdicts, _) = replication.lock().quorum.decide(durable, now);
        for (prepare, mut verdict) in verdicts {
            if verdict.is_ok() && !fits_the_store(table, &prepare) {
                verdict = Err(Ambiguous::Impossible);
            }
            let added = update.add(|seqno| match verdict {
                Ok(()) => prepare.commit_at(seqno),
                Err(_) => prepare.abort_at(seqno),
            });
            if let Some(seqno) = added {
                outcomes.push(((partition, prepare.seqno()), verdict.map(|()| seqno)));
            }
        }
        updates.extend((!update.records.is_empty()).then_some(update));
    }
    let waiters = write.commit(updates)?;
    drop(write);
    // Both lists are in the order of the commit, but an inherited prepare has no waiter.
    let mut outcomes = outcomes.into_iter();
    let resolved = waiters.into_iter().map(|(prepare, waiter)| {
        let found = outcomes.find(|(resolved, _)| *resolved == prepare);
        let outcome = found.map_or(Err(Ambiguous::Interrupted), |(_, outcome)| outcome);
        ResolvedWrite {
            partition: prepare.0,
            outcome,
            waiter,
        }
    });
    Ok(resolved.collect())
}

/// Commits all open prepares, and syncs. Skips a partition with a topology, whose quorum decides.
pub(crate) fn commit_inherited(
    table: &PartitionTable,
    store: &dyn Store,
    partitions: &[PartitionId],
) -> Result<(), AdminError> {
    let mut write = EngineWrite::begin(table, store)?;
    let (mut updates, mut written) = (Vec::new(), Vec::new());
    for &partition in partitions {
        table.check(partition)?;
        let epoch = table.active_epoch(partition)?;
        if table.replication(partition).has_topology() {
            continue;
        }
        let mut update = write.update(partition)?;
        for prepare in write.write_state(partition).engine_records.prepares() {
            update.add(|seqno| match fits_the_store(table, prepare) {
                true => prepare.commit_at(seqno),
                false => prepare.abort_at(seqno),
            });
        }
        written.push((partition, epoch, update.high));
        updates.extend((!update.records.is_empty()).then_some(update));
    }
    // Dropping a waiter reports its write as ambiguous, which is right: no majority has it.
    let waiters = write.commit(updates)?;
    drop((write, waiters));
    if !written.is_empty() {
        call_host(|| store.sync())?;
    }
    for (partition, epoch, high) in written {
        table.mark_durable(partition, &epoch, high);
    }
    Ok(())
}

/// A prepare may be older than the store's limits. Its commit would always fail, so it is aborted.
fn fits_the_store(table: &PartitionTable, prepare: &OwnedEntry) -> bool {
    table.limits.check(&prepare.entry().change.edit).is_ok()
}
