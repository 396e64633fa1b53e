//! The engine's own writes. They enter through the store, so they take the host's ordering first
//! and the lease second, as the host's do.

use std::collections::VecDeque;

use super::error::Unavailable;
use super::replication_state::WriteState;
use super::table::PartitionTable;
use super::transaction::{Durability, Transaction};
use crate::change::{Entry, Kind, PartitionId, Seqno};
use crate::durability::Waiter;
use crate::engine_records::{Delta, Ending};
use crate::log::record;
use crate::store_api::{Guarded, Store, StoreError, Update, Writer, guard};
use crate::sync::{Arc, MutexGuard};

/// The writers of the prepares that a commit has completed, by partition and prepared seqno.
pub(super) type Completed = Vec<((PartitionId, Seqno), Waiter)>;

/// The books and the host's ordering.
pub(super) struct EngineWrite<'a> {
    pub(super) writer: Guarded<dyn Writer + 'a>,
    pub(super) write_states: MutexGuard<'a, Vec<WriteState>>,
    table: &'a PartitionTable,
}

/// What a session will write to one partition. Dropping it writes nothing.
pub(super) struct PendingUpdate<'a> {
    transaction: Transaction<'a>,
    partition: PartitionId,
    pub(super) records: Vec<u8>,
    pub(super) high: Seqno,
    pub(super) ending: Ending,
    /// The writer of each of its prepares, unless they come from another copy.
    pub(super) waiters: VecDeque<Waiter>,
}

impl PendingUpdate<'_> {
    /// Adds the entry that `make` gives for the next seqno. `None` if the seqnos have run out.
    pub(super) fn add<'e>(&mut self, make: impl FnOnce(Seqno) -> Entry<'e>) -> Option<Seqno> {
        self.high = Some(Seqno(self.high.0 + 1)).filter(|&next| next < Seqno::MAX)?;
        record::append(&make(self.high), &mut self.records);
        Some(self.high)
    }

    fn entries(&self) -> record::RecordReader<'_> {
        record::RecordReader(&self.records)
    }
}

impl PartitionTable {
    /// Blocks until the host's transaction, if it has one, is over.
    pub(super) fn begin_engine_write<'a>(
        &'a self,
        store: &'a dyn Store,
    ) -> Result<EngineWrite<'a>, StoreError> {
        let write_states = self.write_lock.lock();
        Ok(EngineWrite {
            writer: Guarded::new(guard(|| store.writer())?),
            write_states,
            table: self,
        })
    }
}

impl<'a> EngineWrite<'a> {
    pub(super) fn write_state(&mut self, partition: PartitionId) -> &mut WriteState {
        &mut self.write_states[usize::from(partition)]
    }

    /// The caller has checked the partition's role.
    pub(super) fn draft(&self, partition: PartitionId) -> Result<PendingUpdate<'a>, Unavailable> {
        let transaction = Transaction::begin_own(self.table, partition)?;
        let write_state = &self.write_states[usize::from(partition)];
        Ok(PendingUpdate {
            high: write_state
                .engine_records
                .progress
                .partial
                .map_or(transaction.last_seqno(), |_| write_state.stored_high),
            transaction,
            partition,
            records: Vec::new(),
            ending: Ending::Whole,
            waiters: VecDeque::new(),
        })
    }

    /// Commits and publishes.
    /// After an error the partitions recover, which also puts their books right.
    pub(super) fn commit(
        &mut self,
        drafts: Vec<PendingUpdate<'a>>,
    ) -> Result<Completed, StoreError> {
        if drafts.is_empty() {
            return Ok(Completed::new());
        }
        let (updates, deltas): (Vec<_>, Vec<_>) =
            drafts.iter().map(|draft| self.enter(draft)).unzip();
        if let Err(error) = guard(|| self.writer.commit(&updates)) {
            drafts
                .into_iter()
                .for_each(|draft| draft.transaction.abandon());
            return Err(error);
        }
        let mut waiters = Vec::new();
        for (mut draft, deltas) in drafts.into_iter().zip(deltas) {
            self.post(&mut draft, deltas, &mut waiters);
            let partition = draft.partition;
            publish(draft);
            // Only now: a sync covers what had been published when it began.
            self.table.replication(partition).unsynced = true;
            // WAKE: the consumer, to acknowledge what needs no sync. Models: `seqno_ack_vs_apply`.
            self.table.notify_consumer(partition);
            // WAKE: the engine's thread, to sync and to time a prepare.
            // Models: `prepare_vs_idle_thread`.
            self.table.due_partitions.notify(partition);
        }
        Ok(waiters)
    }

    /// Enters a draft in its book.
    fn enter<'d>(&mut self, draft: &'d PendingUpdate<'_>) -> (Update<'d>, Vec<Delta>) {
        let write_state = self.write_state(draft.partition);
        let (before, mut changes, mut collections) =
            (write_state.engine_records.progress, Vec::new(), Vec::new());
        for entry in draft.entries() {
            write_state.engine_records.apply(&entry);
            match entry.kind.is_change() {
                true => changes.push(entry.change),
                false => collections.extend(entry.collection_change()),
            }
        }
        write_state.engine_records.end(draft.ending);
        write_state.stored_high = draft.high;
        let deltas = write_state.engine_records.take_deltas();
        let update = Update {
            partition: draft.partition,
            changes,
            collection_changes: collections,
            records: write_state.engine_records.records(&deltas, before),
            high_seqno: draft.high,
            consistent: write_state.engine_records.progress.partial.is_none(),
        };
        (update, deltas)
    }

    /// Shows what has been committed to those who do not hold the books.
    fn post(&mut self, draft: &mut PendingUpdate<'_>, deltas: Vec<Delta>, waiters: &mut Completed) {
        let (table, partition) = (self.table, draft.partition);
        let engine_records = &self.write_state(partition).engine_records;
        let (epoch, durable) = table.watermark(partition);
        epoch.note_purge(engine_records.progress.purged);
        let mut manifest_changed = false;
        let mut replication = table.replication(partition);
        if let Ending::Summarised(_) = draft.ending {
            replication
                .quorum
                .hold_back_until_durable(draft.high, durable);
        }
        for delta in deltas {
            let (Delta::Added(owned) | Delta::Removed(owned)) = &delta;
            let entry = owned.entry();
            if !matches!(entry.kind, Kind::Prepare(_)) {
                manifest_changed = true;
            } else if let Delta::Added(prepare) = &delta {
                draft
                    .transaction
                    .locked_keys(|keys| keys.insert(entry.collection(), entry.key()));
                // Checked under the lock, which `close` takes after it has set the flag.
                let waiter = (!table.is_closed()).then(|| draft.waiters.pop_front());
                replication
                    .quorum
                    .open(Arc::clone(prepare), waiter.flatten());
            } else {
                draft
                    .transaction
                    .locked_keys(|keys| keys.remove(entry.collection(), entry.key()));
                waiters.extend(
                    replication
                        .quorum
                        .close(entry.seqno())
                        .map(|waiter| ((partition, entry.seqno()), waiter)),
                );
            }
        }
        replication.quorum.set_progress(engine_records.progress);
        drop(replication);
        if manifest_changed {
            table.set_manifest(partition, engine_records.manifest());
        }
    }
}

fn publish(mut draft: PendingUpdate<'_>) {
    match draft.ending {
        Ending::Whole => {
            record::RecordReader(&draft.records).for_each(|entry| draft.transaction.push(&entry))
        }
        // Readers get it from the store, and a replica further down is told so.
        Ending::Summarised(_) => draft.transaction.skip_to(draft.high),
        Ending::Partial { .. } => {}
    }
    draft.transaction.publish(Durability::Buffered);
}
