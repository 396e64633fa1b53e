//! Resolving the open prepares of an active partition: writing a commit or an abort for each.
//!
//! The writer thread resolves those on which the quorum has a verdict. An administrator can commit
//! those that a promotion has inherited, when no replica is left to acknowledge them. The prepares
//! of one transaction are all resolved in the same way, by one commit of the store.

use std::time::Instant;

use super::engine_write::{EngineWrite, PendingUpdate};
use super::error::AdminError;
use super::table::PartitionTable;
use crate::change::{OwnedEntry, PartitionId, Seqno};
use crate::cluster::Role;
use crate::durability::{Ambiguous, PrepareWaiter, SyncWriteResult};
use crate::engine_records::EngineRecords;
use crate::store_api::{Store, StoreError, call_host};
use crate::sync::Arc;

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
        for (prepares, mut verdict) in verdicts {
            if verdict.is_ok() && !can_commit(table, &prepares) {
                verdict = Err(Ambiguous::Impossible);
            }
            let Some(last) = add_resolutions(&mut update, &prepares, verdict.is_ok()) else {
                break;
            };
            let outcome = verdict.map(|()| last);
            outcomes.extend(
                prepares
                    .iter()
                    .map(|open| ((partition, open.seqno()), outcome)),
            );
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
        for prepares in (write.write_state(partition).engine_records).open_transactions() {
            if add_resolutions(&mut update, &prepares, can_commit(table, &prepares)).is_none() {
                break;
            }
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

/// Resolves what its source had begun to resolve, for a replica that is promoted with part of a
/// snapshot. From disk, that part may lack some rows of a transaction that the replica had prepared.
/// From memory, it may have only some of a transaction's commits or aborts.
pub(super) fn finish_split_transactions(
    table: &PartitionTable,
    records: &EngineRecords,
    update: &mut PendingUpdate<'_>,
) {
    for commits in records.fallback_commits() {
        if are_within_limits(table, &commits) {
            add_resolutions(update, &commits, true);
        }
    }
    if let Some(rest) = records.open_transactions().first()
        && !rest[0].kind().part().is_first()
    {
        add_resolutions(update, rest, records.follows_a_commit(&rest[0]));
    }
}

/// Adds a commit or an abort for each of `prepares`, and returns the seqno of the last. If too few
/// seqnos are left, it adds nothing.
fn add_resolutions(
    update: &mut PendingUpdate<'_>,
    prepares: &[Arc<OwnedEntry>],
    commits: bool,
) -> Option<Seqno> {
    let last = seqno_after(update.high, prepares.len())?;
    for prepare in prepares {
        update.add(|seqno| match commits {
            true => prepare.commit_at(seqno),
            false => prepare.abort_at(seqno),
        });
    }
    Some(last)
}

/// Returns the last of the `count` seqnos that follow `high`, if there are so many.
pub(super) fn seqno_after(high: Seqno, count: usize) -> Option<Seqno> {
    Some(Seqno(high.0.saturating_add(count as u64))).filter(|&last| last < Seqno::MAX)
}

/// A replica that was promoted with part of a snapshot may lack a transaction's last prepares. And a
/// prepare may be older than the store's limits, so that its commit would always fail.
fn can_commit(table: &PartitionTable, prepares: &[Arc<OwnedEntry>]) -> bool {
    let part = |index: usize| prepares[index].kind().part();
    let is_whole = part(0).is_first() && part(prepares.len() - 1).is_last();
    is_whole && are_within_limits(table, prepares)
}

fn are_within_limits(table: &PartitionTable, prepares: &[Arc<OwnedEntry>]) -> bool {
    (prepares.iter()).all(|prepare| table.limits.check(&prepare.entry().change.edit).is_ok())
}
