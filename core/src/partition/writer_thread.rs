//! The writer thread, `seqfeed-write`, and the queue that brings it work. `engine::Stepper` runs
//! it.
//!
//! The thread recovers partitions from dropped transactions, commits and aborts prepares, runs the
//! jobs that connections submit, and syncs the store after the engine's own writes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use super::epoch::EpochStatus;
use super::resolve::ResolvedWrite;
use super::table::PartitionTable;
use super::{lifecycle, resolve};
use crate::change::PartitionId;
use crate::ready::{OneshotReceiver, ReadySet, oneshot};
use crate::store_api::{Store, call_host};
use crate::sync::Mutex;

type WriterJob = Box<dyn FnOnce(&PartitionTable, &dyn Store) + Send>;
/// Each job has the time for which the thread puts it off.
type QueuedJobs = VecDeque<(Duration, WriterJob)>;

pub(crate) struct WriterQueue {
    /// The partitions that the thread must check. Its waker slot wakes the thread for jobs too.
    pub(crate) due: ReadySet,
    /// `None` once the engine has closed.
    jobs: Mutex<Option<QueuedJobs>>,
}

impl WriterQueue {
    pub(super) fn new(partitions: u16) -> Self {
        Self {
            due: ReadySet::new(partitions),
            jobs: Mutex::new(Some(VecDeque::new())),
        }
    }

    /// Makes the thread check whether `partition` needs a recovery, a sync or a prepare resolved.
    pub(super) fn notify(&self, partition: PartitionId) {
        self.due.notify(partition);
    }

    /// Runs `job` on the thread, after all earlier jobs. The receiver yields nothing if the engine
    /// closes first. The queue has no bound, so each connection limits its own jobs.
    pub(crate) fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&PartitionTable, &dyn Store) -> T + Send + 'static,
    ) -> OneshotReceiver<T> {
        let (sender, receiver) = oneshot();
        self.submit_after(Duration::ZERO, |table, store| {
            sender.send(job(table, store))
        });
        receiver
    }

    /// Runs `job` on the thread, `delay` after its turn has come, unless the engine closes first.
    pub(super) fn submit_after(
        &self,
        delay: Duration,
        job: impl FnOnce(&PartitionTable, &dyn Store) + Send + 'static,
    ) {
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back((delay, Box::new(job)));
        }
        // WAKE: the thread may be idle. Models: `job_vs_idle_thread`.
        self.due.waker_slot.wake();
    }

    fn pop_job(&self) -> Option<(Duration, WriterJob)> {
        self.jobs.lock().as_mut()?.pop_front()
    }

    /// Refuses later jobs, and returns those that have not run. Dropping them wakes their
    /// receivers.
    pub(super) fn close(&self) -> Option<QueuedJobs> {
        self.jobs.lock().take()
    }
}

impl fmt::Debug for WriterQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriterQueue").finish_non_exhaustive()
    }
}

pub(crate) struct WriterThread<'a> {
    store: &'a dyn Store,
    table: &'a PartitionTable,
    /// When each partition's oldest prepare times out.
    deadlines: BTreeMap<PartitionId, Instant>,
    /// The jobs that have been put off, and until when.
    delayed: Vec<(Instant, WriterJob)>,
    unsynced: BTreeSet<PartitionId>,
    /// The writes whose waiters are told after the next sync. Their partitions are in `unsynced`.
    awaiting_sync: Vec<ResolvedWrite>,
    /// The kinds of work take turns, so that none can starve another.
    turn: usize,
}

impl<'a> WriterThread<'a> {
    pub(crate) fn new(store: &'a dyn Store, table: &'a PartitionTable) -> Self {
        Self {
            store,
            table,
            deadlines: BTreeMap::new(),
            delayed: Vec::new(),
            unsynced: BTreeSet::new(),
            awaiting_sync: Vec::new(),
            turn: 0,
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let jobs = self.delayed.iter().map(|(at, _)| at);
        self.deadlines.values().chain(jobs).min().copied()
    }

    /// Does one kind of work. Returns false if there was none of any kind.
    pub(crate) fn step(&mut self, now: Instant) -> bool {
        let kinds = [Self::check_partitions, Self::run_job, Self::sync];
        (0..kinds.len()).any(|_| {
            let kind = kinds[self.turn];
            self.turn = (self.turn + 1) % kinds.len();
            kind(self, now)
        })
    }

    /// Handles the partitions that were notified, or that have a prepare that has timed out.
    fn check_partitions(&mut self, now: Instant) -> bool {
        let (table, store) = (self.table, self.store);
        let notified = (0..table.count()).map_while(|_| table.writer_queue.due.pop());
        let timed_out = self.deadlines.iter().filter(|(_, at)| **at <= now);
        let partitions = BTreeSet::from_iter(notified.chain(timed_out.map(|(&id, _)| id)));
        let mut resolvable = Vec::new();
        for &partition in &partitions {
            self.deadlines.remove(&partition);
            if let EpochStatus::Recovering = table.epoch(partition).status {
                lifecycle::recover(table, store, partition);
                continue;
            }
            if mem::take(&mut table.replication(partition).lock().unsynced) {
                self.unsynced.insert(partition);
            }
            let (is_due, deadline) = resolve::check_due(table, partition, now);
            resolvable.extend(is_due.then_some(partition));
            self.deadlines.extend(deadline.map(|at| (partition, at)));
        }
        if !resolvable.is_empty() {
            self.resolve(resolvable, now);
        }
        !partitions.is_empty()
    }

    fn resolve(&mut self, partitions: Vec<PartitionId>, now: Instant) {
        let (table, store) = (self.table, self.store);
        let resolved = match resolve::resolve_due(table, store, &partitions, now) {
            Ok(resolved) => resolved,
            Err(cause) => {
                // Fencing interrupts the waiters, whose prepares could otherwise stay open for ever.
                for partition in partitions {
                    lifecycle::fence(table, store, partition, &cause);
                }
                return;
            }
        };
        self.unsynced.extend(partitions);
        for write in resolved {
            match write.awaits_sync(table) {
                true => self.awaiting_sync.push(write),
                false => write.tell_waiter(),
            }
        }
    }

    fn run_job(&mut self, now: Instant) -> bool {
        let due = self.delayed.iter().position(|(at, _)| *at <= now);
        let due = due.map(|index| (Duration::ZERO, self.delayed.remove(index).1));
        match due.or_else(|| self.table.writer_queue.pop_job()) {
            None => return false,
            Some((Duration::ZERO, job)) => job(self.table, self.store),
            Some((delay, job)) => self.delayed.push((now + delay, job)),
        }
        true
    }

    fn sync(&mut self, _now: Instant) -> bool {
        if self.unsynced.is_empty() {
            return false;
        }
        let table = self.table;
        // The high seqnos are read first, since the sync covers only what came before it.
        let high = |id| (id, table.within_epoch(id, |_, head| head.high()));
        let written = Vec::from_iter(mem::take(&mut self.unsynced).into_iter().map(high));
        let synced = call_host(|| self.store.sync());
        for (partition, (epoch, high)) in written {
            if let Err(cause) = &synced {
                lifecycle::fence(table, self.store, partition, cause);
                continue;
            }
            table.mark_durable(partition, &epoch, high);
            // WAKE: the consumer can acknowledge what is now durable. Models: `seqno_ack_vs_sync`.
            table.replication(partition).notify_consumer();
            // WAKE: this thread must commit the prepares that waited for the sync.
            // Models: `prepare_vs_idle_thread`.
            table.writer_queue.notify(partition);
        }
        // A write that the sync has failed to cover is dropped, which reports it as ambiguous.
        let covered = self.awaiting_sync.drain(..);
        (covered.filter(|write| !write.awaits_sync(table))).for_each(ResolvedWrite::tell_waiter);
        true
    }
}
