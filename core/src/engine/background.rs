//! The loop of the engine's threads. Each runs a backfill worker, the writer thread's work, or the
//! store's maintenance. With `Engine::open_unthreaded`, the host runs all three,
//! in this loop or a step at a time.

use std::fmt;
use std::task::{Poll, Waker};
use std::time::Instant;

use crate::backfill::BackfillWorker;
use crate::partition::{WriterThread, lifecycle};
use crate::ready::block_on;
use crate::store_api::{Maintenance, Store, call_host};
use crate::stream::EngineInternals;
use crate::sync::Arc;

/// Work that an engine from [`Engine::open_unthreaded`](super::Engine::open_unthreaded) needs
/// someone to do. Until it is done, backfills, recoveries, replicas, synchronous
/// writes and the store's compaction wait.
///
/// # Examples
///
/// The store already has a change, which a subscriber gets only once the work is done.
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Durability, Edit, Seqno};
/// use std::time::Instant;
///
/// use seqfeed::{Config, Engine, Event, Request, TryRecvError};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # store.commit(0, &[Edit::put(b"tea", b"2").at(Seqno(1))], Durability::Synced);
/// let (engine, mut background) = Engine::open_unthreaded(store, Config::new())?;
/// let mut feed = engine.subscribe(Request::from_start())?;
/// assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
///
/// let mut stepper = background.stepper();
/// while stepper.step(Instant::now()) {}
/// assert!(matches!(feed.try_recv()?, Some(Event::Batch(_))));
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[must_use = "without it, no backfill ever runs"]
pub struct Background {
    pub(crate) store: Arc<dyn Store>,
    pub(super) internals: Arc<EngineInternals>,
    /// The index of the backfill thread whose scans this runs, if any.
    pub(super) backfill_thread: Option<usize>,
    pub(crate) is_writer: bool,
    pub(crate) maintains: bool,
}

impl Background {
    /// Does the work on this thread, and returns when the engine is closed.
    pub fn run(mut self) {
        let mut stepper = self.stepper();
        let background = stepper.background;
        let (table, backfills) = (&background.internals.table, &background.internals.backfills);
        let inbox = background
            .backfill_thread
            .map(|index| backfills.inbox(index));
        while !table.is_closed() {
            if stepper.step(Instant::now()) {
                continue;
            }
            block_on(stepper.deadline(), |waker| {
                if let Some(inbox) = inbox {
                    // WAKE: the next backfill request must wake us.
                    // Models: `request_vs_idle_thread`.
                    inbox.waker_slot.prepare_to_sleep(waker);
                }
                if background.is_writer {
                    // WAKE: the writer thread's next work must wake us.
                    // Models: `dropped_transaction_recovers`.
                    table.writer_queue.due.waker_slot.prepare_to_sleep(waker);
                }
                if background.maintains {
                    // WAKE: the close must wake us. Models: `maintenance_stops_at_close`.
                    background.internals.maintenance.prepare_to_sleep(waker);
                    stepper.waker.clone_from(waker);
                }
                let deadline = stepper.deadline();
                // A step that did nothing may still have brought the deadline forward.
                let is_due = |stepper: &Stepper<'_>| {
                    stepper
                        .deadline()
                        .is_some_and(|new| deadline.is_none_or(|old| new < old))
                };
                match table.is_closed() || stepper.step(Instant::now()) || is_due(&stepper) {
                    true => Poll::Ready(()),
                    false => Poll::Pending,
                }
            });
        }
    }

    /// Does the work a step at a time, on the caller's clock, as a simulation needs.
    ///
    /// Keep the stepper for as long as the engine is open: it holds the scans under way, and
    /// dropping it fails their streams.
    pub fn stepper(&mut self) -> Stepper<'_> {
        let (table, backfills) = (&self.internals.table, &self.internals.backfills);
        let worker =
            |thread| BackfillWorker::new(&*self.store, table, backfills, backfills.inbox(thread));
        let writer = || WriterThread::new(&*self.store, table);
        Stepper {
            worker: self.backfill_thread.map(worker),
            writer_thread: self.is_writer.then(writer),
            worker_first: false,
            waker: Waker::noop().clone(),
            maintain_at: None,
            background: self,
        }
    }
}

impl fmt::Debug for Background {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Background").finish_non_exhaustive()
    }
}

/// Does an engine's [`Background`] work in steps. It holds views, so it stays on its thread.
pub struct Stepper<'a> {
    background: &'a Background,
    worker: Option<BackfillWorker<'a>>,
    writer_thread: Option<WriterThread<'a>>,
    /// Alternates, so that neither scans nor writes can starve the other.
    worker_first: bool,
    /// What the store calls when it has more maintenance to do.
    waker: Waker,
    maintain_at: Option<Instant>,
}

impl Stepper<'_> {
    /// Gives one scan a turn, or does one round of the engine's own writing or syncing, and takes one
    /// step of the store's maintenance. Blocks for as long as the store does. Returns false if there
    /// was nothing to do.
    pub fn step(&mut self, now: Instant) -> bool {
        self.worker_first = !self.worker_first;
        let has_worked = match self.worker_first {
            true => self.scan(now) || self.write(now),
            false => self.write(now) || self.scan(now),
        };
        (self.background.maintains && self.maintain(now)) || has_worked
    }

    /// When to step again even if nothing else happens: a view will have been held too long, a
    /// synchronous write will time out, or the store has asked for it.
    pub fn deadline(&self) -> Option<Instant> {
        let views = self.worker.as_ref().and_then(BackfillWorker::deadline);
        let prepares = self.writer_thread.as_ref().and_then(WriterThread::deadline);
        views
            .into_iter()
            .chain(prepares)
            .chain(self.maintain_at)
            .min()
    }

    fn maintain(&mut self, now: Instant) -> bool {
        let (store, internals) = (&*self.background.store, &self.background.internals);
        self.maintain_at = None;
        match call_host(|| store.maintain(&self.waker, now)) {
            Ok(Maintenance::Worked) => true,
            Ok(Maintenance::Idle(time)) => {
                self.maintain_at = time.and_then(|time| now.checked_add(time));
                false
            }
            Ok(Maintenance::Refetch(partition, keys)) => {
                tracing::warn!(
                    partition,
                    keys = keys.len(),
                    "a replica's rows differ from its history"
                );
                if internals.table.check(partition).is_ok() {
                    internals.table.replication(partition).add_stale_keys(keys);
                }
                true
            }
            Err(cause) => {
                let table = &internals.table;
                (0..table.count())
                    .for_each(|partition| lifecycle::fence(table, store, partition, &cause));
                // The partitions' scans hold views that nobody will read.
                internals.backfills.sweep();
                false
            }
        }
    }

    fn scan(&mut self, now: Instant) -> bool {
        self.worker.as_mut().is_some_and(|worker| worker.step(now))
    }

    fn write(&mut self, now: Instant) -> bool {
        let Some(writer_thread) = &mut self.writer_thread else {
            return false;
        };
        let epochs = &self.background.internals.table.epochs;
        let before = epochs.get();
        let stepped = writer_thread.step(now);
        if epochs.get() != before {
            // WAKE: scans of the old epoch hold views that nobody will read.
            // Models: `recovery_vs_backfill`.
            self.background.internals.backfills.sweep();
        }
        stepped
    }
}

impl fmt::Debug for Stepper<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper").finish_non_exhaustive()
    }
}
