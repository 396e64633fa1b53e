//! The engine's writing thread: recovery, the ends of synchronous writes, replicas, and syncs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::epoch::{Epoch, EpochStatus};
use super::table::{Job, PartitionTable};
use crate::change::{PartitionId, Seqno};
use crate::ready::{OneshotReceiver, oneshot};
use crate::store_api::{Guarded, Store, StoreError, guard};
use crate::sync::Arc;

impl PartitionTable {
    /// Has the thread do `work`, after all that was submitted before. The ticket yields nothing if
    /// the engine closes first. Each connection keeps its own jobs to a few.
    pub(crate) fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &dyn Store) -> T + Send + 'static,
    ) -> OneshotReceiver<T> {
        let (sender, receiver) = oneshot();
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back(Job(Box::new(|table, store| {
                sender.send(work(table, store))
            })));
        }
        // WAKE: the thread. Models: `job_vs_idle_thread`.
        self.due_partitions.waker_slot.wake();
        receiver
    }

    /// Has the thread sync the store, and raise the partition's watermark.
    pub(crate) fn sync_soon(&self, partition: PartitionId) {
        self.replication(partition).unsynced = true;
        // WAKE: the thread. Models: `until_now_vs_idle_thread`.
        self.due_partitions.notify(partition);
    }

    /// Records that the host could not sync `epoch` through `seqno`. The partition is fenced even
    /// if a later sync succeeds, since the system may have dropped the pages that this one had.
    pub(super) fn mark_failed(
        &self,
        partition: PartitionId,
        epoch: &Arc<Epoch>,
        seqno: Seqno,
        cause: StoreError,
    ) {
        let mut replication = self.replication(partition);
        let (current, durable) = self.watermark(partition);
        // A dropped transaction starts a new epoch before its recovery syncs the same pages again.
        let applies = match current.status {
            EpochStatus::Open => Arc::ptr_eq(&current, epoch),
            EpochStatus::Recovering => current.has_the_history_of(epoch),
            EpochStatus::Fenced(_) | EpochStatus::Absent => false,
        };
        if !applies || seqno <= durable {
            return;
        }
        self.head(partition).set_durable_limit(durable);
        replication.failed_sync = Some(cause);
        drop(replication);
        self.submit(move |table, store| {
            let cause = table.replication(partition).failed_sync.clone();
            cause.inspect(|cause| table.fail(store, partition, cause));
        });
    }

    /// Takes a partition out of service, because the store has failed it.
    pub(crate) fn fail(&self, store: &dyn Store, partition: PartitionId, cause: &StoreError) {
        let mut write_states = self.write_lock.lock();
        let _ordering = guard(|| store.writer()).map(Guarded::new);
        // Recovering from a failed commit would only lead to the same commit again.
        let abandoned = self.log.take_abandoned_lease(partition).ok();
        let open = || {
            self.open_epoch(partition)
                .and_then(|_| self.suspend(partition))
                .ok()
        };
        if let Some(lease) = abandoned.or_else(open) {
            let _ = self.finish_reload(&mut write_states, lease, Err(cause.clone()));
        } else if let Ok(epoch) = self.open_epoch(partition) {
            // The host has a transaction, and no writer to wait for. It runs to its end unseen.
            tracing::error!(partition, ?cause, "the partition is fenced");
            self.set_epoch(
                partition,
                epoch.with_status(EpochStatus::Fenced(cause.clone())),
            );
            self.head(partition).fence();
            // WAKE: its streams. Models: `failure_vs_transaction`.
            self.wake_all(partition);
            self.close_replication(partition);
        }
    }
}

pub(crate) struct WriterThread<'a> {
    store: &'a dyn Store,
    table: &'a PartitionTable,
    /// When each partition's oldest prepare times out.
    deadlines: BTreeMap<PartitionId, Instant>,
    unsynced: BTreeSet<PartitionId>,
    /// The kinds of work take turns, so that none can starve another.
    turn: usize,
}

impl<'a> WriterThread<'a> {
    pub(crate) fn new(store: &'a dyn Store, table: &'a PartitionTable) -> Self {
        Self {
            store,
            table,
            deadlines: BTreeMap::new(),
            unsynced: BTreeSet::new(),
            turn: 0,
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadlines.values().min().copied()
    }

    /// Does one kind of work. Returns false if there was none of any kind.
    pub(crate) fn step(&mut self, now: Instant) -> bool {
        let kinds = [Self::attend, Self::run_job, Self::sync];
        (0..kinds.len()).any(|_| {
            let kind = kinds[self.turn];
            self.turn = (self.turn + 1) % kinds.len();
            kind(self, now)
        })
    }

    fn attend(&mut self, now: Instant) -> bool {
        let table = self.table;
        let notified = (0..table.count()).map_while(|_| table.due_partitions.pop());
        let timed_out = self
            .deadlines
            .iter()
            .filter(|(_, at)| **at <= now)
            .map(|(&partition, _)| partition);
        let partitions = BTreeSet::from_iter(notified.chain(timed_out));
        let mut due = Vec::new();
        for &partition in &partitions {
            self.deadlines.remove(&partition);
            if let EpochStatus::Recovering = table.epoch(partition).status {
                table.recover(self.store, partition);
                continue;
            }
            if std::mem::take(&mut table.replication(partition).unsynced) {
                self.unsynced.insert(partition);
            }
            let (is_due, deadline) = table.prepares_due(partition, now);
            due.extend(is_due.then_some(partition));
            self.deadlines.extend(deadline.map(|at| (partition, at)));
        }
        if !due.is_empty() {
            self.resolve(&due, now);
        }
        !partitions.is_empty()
    }

    /// A prepare that can never be completed must not leave its writer waiting.
    fn resolve(&mut self, due: &[PartitionId], now: Instant) {
        if let Err(cause) = self.table.resolve(self.store, due, now) {
            due.iter()
                .for_each(|&partition| self.table.fail(self.store, partition, &cause));
        }
    }

    fn run_job(&mut self, _now: Instant) -> bool {
        let job = self
            .table
            .jobs
            .lock()
            .as_mut()
            .and_then(|jobs| jobs.pop_front());
        job.map(|job| job.0(self.table, self.store)).is_some()
    }

    fn sync(&mut self, _now: Instant) -> bool {
        if self.unsynced.is_empty() {
            return false;
        }
        let table = self.table;
        let high = |partition| {
            (
                partition,
                table.within_epoch(partition, |_, head| head.high()),
            )
        };
        let written = Vec::from_iter(std::mem::take(&mut self.unsynced).into_iter().map(high));
        let synced = guard(|| self.store.sync());
        for (partition, (epoch, high)) in written {
            if let Err(cause) = &synced {
                table.fail(self.store, partition, cause);
                continue;
            }
            table.mark_durable(partition, &epoch, high);
            // WAKE: the consumer, to acknowledge what is now durable. Models: `seqno_ack_vs_sync`.
            table.notify_consumer(partition);
            // WAKE: ourselves, to commit what waited for this. Models: `prepare_vs_idle_thread`.
            table.due_partitions.notify(partition);
        }
        true
    }
}
