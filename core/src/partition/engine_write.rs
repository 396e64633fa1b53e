//! The engine's own writes to the store: a replica's changes, prepares and their commits, and
//! collection events.
//!
//! The caller begins an [`EngineWrite`], fills a [`PendingUpdate`] for each partition, and commits
//! them together. The changes reach the log only after the store has committed them.

use std::collections::VecDeque;

use super::collections;
use super::error::Unavailable;
use super::table::PartitionTable;
use super::transaction::{Durability, Transaction};
use crate::change::{Entry, EntryKind, PartitionId, Seqno};
use crate::durability::PrepareWaiter;
use crate::engine_records::{EngineRecords, RecordDelta, UpdateEnd};
use crate::log::record::{self, RecordReader};
use crate::store_api::{HostBox, Store, StoreError, Update, Writer, call_host};
use crate::sync::{Arc, MutexGuard};

/// What the engine's write lock guards for one partition.
#[derive(Debug, Default)]
pub(crate) struct WriteState {
    pub(super) engine_records: EngineRecords,
    /// The store's high seqno. It is valid only while a replica holds part of a snapshot.
    pub(super) stored_high: Seqno,
    /// Rises whenever what a consumer knows of the partition may have become untrue.
    pub(super) generation: u64,
    /// The partition is being reloaded at its consumer's request, so the consumer stays attached.
    pub(super) rewinding: bool,
    /// A drop that the store lists has been put off, because its collection has an open prepare.
    pub(super) awaits_drop: bool,
}

/// The waiters of the prepares that a commit has resolved, by partition and prepared seqno.
type ResolvedWaiters = Vec<((PartitionId, Seqno), PrepareWaiter)>;

/// Holds the engine's write lock and the host's, so that nothing else writes to the store.
pub(super) struct EngineWrite<'a> {
    pub(super) writer: HostBox<dyn Writer + 'a>,
    pub(super) write_states: MutexGuard<'a, Vec<WriteState>>,
    pub(super) table: &'a PartitionTable,
    pub(super) store: &'a dyn Store,
}

/// What will be written to one partition, whose lease it holds. Dropping it writes nothing.
pub(super) struct PendingUpdate<'a> {
    transaction: Transaction<'a>,
    partition: PartitionId,
    /// The entries, encoded as log records.
    pub(super) records: Vec<u8>,
    /// The store's high seqno before the update.
    after: Seqno,
    pub(super) high: Seqno,
    pub(super) ending: UpdateEnd,
    /// One waiter for each prepare in `records`, unless those come from another copy.
    pub(super) waiters: VecDeque<PrepareWaiter>,
    /// Only the writer thread may clear this, since it must then arrange the sync itself.
    pub(super) requests_sync: bool,
}

impl PendingUpdate<'_> {
    /// Adds the entry that `make` builds for the next seqno. Returns `None` if no seqno is left.
    pub(super) fn add<'e>(&mut self, make: impl FnOnce(Seqno) -> Entry<'e>) -> Option<Seqno> {
        self.high = Some(Seqno(self.high.0 + 1)).filter(|&next| next < Seqno::MAX)?;
        record::append(&make(self.high), &mut self.records);
        Some(self.high)
    }

    fn publish(mut self) {
        match self.ending {
            UpdateEnd::Complete => {
                RecordReader(&self.records).for_each(|entry| self.transaction.push(&entry))
            }
            // This leaves a hole in the log. Readers then get the snapshot from the store, and a
            // further replica is sent it as a snapshot from disk.
            UpdateEnd::Deduplicated { .. } => self.transaction.skip_to(self.high),
            UpdateEnd::MidSnapshot { .. } => {}
        }
        self.transaction.publish(Durability::Buffered);
    }
}

impl<'a> EngineWrite<'a> {
    /// Blocks until the host's transaction, if it has one, is over.
    pub(super) fn begin(
        table: &'a PartitionTable,
        store: &'a dyn Store,
    ) -> Result<Self, StoreError> {
        let write_states = table.write_lock.lock();
        Ok(Self {
            writer: HostBox::new(call_host(|| store.writer())?),
            write_states,
            table,
            store,
        })
    }

    pub(super) fn write_state(&mut self, partition: PartitionId) -> &mut WriteState {
        &mut self.write_states[usize::from(partition)]
    }

    /// Takes the partition's lease, even if it is fenced. The caller must have checked its role.
    pub(super) fn update(&self, partition: PartitionId) -> Result<PendingUpdate<'a>, Unavailable> {
        let transaction = Transaction::begin_own(self.table, partition)?;
        let write_state = &self.write_states[usize::from(partition)];
        let high = match write_state.engine_records.progress.partial {
            Some(_) => write_state.stored_high,
            None => transaction.last_seqno(),
        };
        Ok(PendingUpdate {
            after: high,
            high,
            transaction,
            partition,
            records: Vec::new(),
            ending: UpdateEnd::Complete,
            waiters: VecDeque::new(),
            requests_sync: true,
        })
    }

    /// Commits the updates to the store, and publishes them. If the store fails, their partitions
    /// go into recovery, which also restores their write states.
    ///
    /// It then announces what the commit has made due: a replica's collection event in the active
    /// partitions, and a drop that waited for a prepare.
    pub(super) fn commit(
        &mut self,
        pending: Vec<PendingUpdate<'a>>,
    ) -> Result<ResolvedWaiters, StoreError> {
        let partitions = pending.iter().map(|update| update.partition);
        let awaiting = Vec::from_iter(partitions.filter(|&id| self.write_state(id).awaits_drop));
        let manifests = self.table.manifests.get();
        let resolved = self.commit_without_announcing(pending)?;
        if self.table.manifests.get() != manifests || !awaiting.is_empty() {
            collections::announce_or_log(self, &awaiting);
        }
        Ok(resolved)
    }

    pub(super) fn commit_without_announcing(
        &mut self,
        pending: Vec<PendingUpdate<'a>>,
    ) -> Result<ResolvedWaiters, StoreError> {
        let mut resolved = Vec::new();
        if pending.is_empty() {
            return Ok(resolved);
        }
        let applied = pending.iter().map(|update| self.apply(update));
        let (updates, deltas): (Vec<_>, Vec<_>) = applied.unzip();
        if let Err(error) = call_host(|| self.writer.commit(&updates)) {
            for update in pending {
                update.transaction.abandon();
            }
            return Err(error);
        }
        for (mut update, deltas) in pending.into_iter().zip(deltas) {
            self.share(&mut update, deltas, &mut resolved);
            let (partition, requests_sync) = (update.partition, update.requests_sync);
            update.publish();
            if requests_sync {
                // This must follow the publish: a sync covers only what was published when it began.
                self.table.replication(partition).lock().unsynced = true;
            }
            // WAKE: the consumer can acknowledge what needs no sync. Models: `seqno_ack_vs_apply`.
            self.table.replication(partition).notify_consumer();
            // WAKE: the writer thread must sync, and start the timeout of a new prepare.
            // Models: `prepare_vs_idle_thread`.
            self.table.writer_queue.notify(partition);
        }
        Ok(resolved)
    }

    /// Applies an update to its partition's write state. Returns what the store must commit, and
    /// how the engine records have changed.
    fn apply<'p>(&mut self, pending: &'p PendingUpdate<'_>) -> (Update<'p>, Vec<RecordDelta>) {
        let write_state = self.write_state(pending.partition);
        write_state.stored_high = pending.high;
        let engine_records = &mut write_state.engine_records;
        let progress_before = engine_records.progress;
        let (mut changes, mut collection_changes) = (Vec::new(), Vec::new());
        let mut known_seqnos = 0;
        engine_records.begin(pending.ending);
        for entry in RecordReader(&pending.records) {
            engine_records.apply(&entry);
            known_seqnos += u64::from(entry.kind != EntryKind::Advance);
            match entry.kind.is_change() {
                true => changes.push(entry.change),
                false => collection_changes.extend(entry.collection_change()),
            }
        }
        engine_records.end(pending.ending);
        let deltas = engine_records.take_deltas();
        let update = Update {
            partition: pending.partition,
            changes,
            collection_changes,
            records: engine_records.records(&deltas, progress_before),
            high_seqno: pending.high,
            consistent: engine_records.progress.partial.is_none(),
            // A source does not say what it has left out, but then some seqno has no entry.
            is_compacted: pending.after.0 + known_seqnos != pending.high.0
                || progress_before
                    .partial
                    .or(engine_records.progress.partial)
                    .is_some(),
        };
        (update, deltas)
    }

    /// Copies a committed update's effects to where threads without the write lock read them: the
    /// purge seqno, the quorum, the locked keys and the manifest.
    fn share(
        &mut self,
        update: &mut PendingUpdate<'_>,
        deltas: Vec<RecordDelta>,
        resolved: &mut ResolvedWaiters,
    ) {
        let (table, partition) = (self.table, update.partition);
        let engine_records = &self.write_state(partition).engine_records;
        let (epoch, durable) = table.watermark(partition);
        epoch.note_purge(engine_records.progress.purged);
        let mut manifest_changed = false;
        let mut replication = table.replication(partition).lock();
        let (quorum, transaction) = (&mut replication.quorum, &mut update.transaction);
        if let UpdateEnd::Deduplicated { .. } = update.ending {
            quorum.hold_back_until_durable(update.high, durable);
        }
        for delta in deltas {
            let (RecordDelta::Added(owned) | RecordDelta::Removed(owned)) = &delta;
            let entry = owned.entry();
            if !matches!(entry.kind, EntryKind::Prepare(..)) {
                manifest_changed |= entry.collection_change().is_some();
            } else if let RecordDelta::Added(prepare) = &delta {
                transaction.locked_keys(|keys| keys.insert(entry.collection(), entry.key()));
                // The close sets its flag and then takes this lock, so it cannot miss the waiter.
                let waiter = (!table.is_closed()).then(|| update.waiters.pop_front());
                quorum.open(Arc::clone(prepare), waiter.flatten());
            } else {
                transaction.locked_keys(|keys| keys.remove(entry.collection(), entry.key()));
                if let Some(waiter) = quorum.close(entry.seqno()) {
                    resolved.push(((partition, entry.seqno()), waiter));
                }
            }
        }
        quorum.set_progress(engine_records.progress);
        drop(replication);
        if manifest_changed {
            table.set_manifest(partition, engine_records.manifest());
        }
    }
}
