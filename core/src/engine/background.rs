//! The engine's own work: backfill, and its own writes.

use std::fmt;
use std::task::Poll;
use std::time::Instant;

use crate::backfill::Worker;
use crate::partition::WriterThread;
use crate::ready::block_on;
use crate::store_api::Store;
use crate::stream::EngineInternals;
use crate::sync::Arc;

/// Work that an engine from [`Engine::open_unthreaded`](super::Engine::open_unthreaded) needs
/// someone to do. Until it is done, backfills, recoveries, replicas and synchronous
/// writes wait.
#[must_use = "without it, no backfill ever runs"]
pub struct Background {
    pub(super) store: Arc<dyn Store>,
    pub(super) internals: Arc<EngineInternals>,
    /// The backfill thread that this is, if any.
    pub(super) backfills: Option<usize>,
    pub(super) writes: bool,
}

impl Background {
    /// Does the work on this thread, and returns when the engine is closed.
    pub fn run(mut self) {
        let mut stepper = self.stepper();
        let table = &stepper.background.internals.table;
        let inbox = (stepper.background.backfills)
            .map(|thread| stepper.background.internals.backfills.inbox(thread));
        while !table.is_closed() {
            if stepper.step(Instant::now()) {
                continue;
            }
            block_on(stepper.deadline(), |waker| {
                if let Some(inbox) = inbox {
                    // WAKE: asks for the next job. Models: `request_vs_idle_thread`.
                    inbox.waker_slot.prepare_to_sleep(waker);
                }
                if stepper.background.writes {
                    // WAKE: asks for its next work. Models: `dropped_transaction_recovers`.
                    table.due_partitions.waker_slot.prepare_to_sleep(waker);
                }
                match table.is_closed() || stepper.step(Instant::now()) {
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
        let EngineInternals {
            table, backfills, ..
        } = &*self.internals;
        let worker = |thread| Worker::new(&*self.store, table, backfills, backfills.inbox(thread));
        Stepper {
            worker: self.backfills.map(worker),
            writer_thread: self.writes.then(|| WriterThread::new(&*self.store, table)),
            worker_first: false,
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
    worker: Option<Worker<'a>>,
    writer_thread: Option<WriterThread<'a>>,
    worker_first: bool,
}

impl Stepper<'_> {
    /// Gives one scan a turn, or does one round of the engine's own writing or syncing. Blocks for
    /// as long as the store does. Returns false if there was nothing to do.
    pub fn step(&mut self, now: Instant) -> bool {
        self.worker_first = !self.worker_first;
        match self.worker_first {
            true => self.scan(now) || self.write(now),
            false => self.write(now) || self.scan(now),
        }
    }

    /// When to step again even if nothing else happens: a view will have been held too long, or a
    /// synchronous write will time out.
    pub fn deadline(&self) -> Option<Instant> {
        let views = self.worker.as_ref().and_then(Worker::deadline);
        views
            .into_iter()
            .chain(self.writer_thread.as_ref().and_then(WriterThread::deadline))
            .min()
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
