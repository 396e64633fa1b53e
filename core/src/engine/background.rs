//! The engine's own work: backfill and recovery.

use std::fmt;
use std::task::Poll;
use std::time::Instant;

use crate::backfill::Worker;
use crate::ready::block_on;
use crate::store::Store;
use crate::stream::Sources;
use crate::sync::Arc;

/// Work that an engine from [`Engine::open_unthreaded`](super::Engine::open_unthreaded) needs
/// someone to do. Until it is done, backfills and recoveries wait.
#[must_use = "without it, no backfill ever runs"]
pub struct Background {
    pub(super) store: Arc<dyn Store>,
    pub(super) sources: Arc<Sources>,
    /// The backfill thread that this is, if any.
    pub(super) backfills: Option<usize>,
    pub(super) recovers: bool,
}

impl Background {
    /// Does the work on this thread, and returns when the engine is closed.
    pub fn run(mut self) {
        let mut stepper = self.stepper();
        let table = &stepper.background.sources.table;
        let inbox = (stepper.background.backfills)
            .map(|thread| stepper.background.sources.backfills.inbox(thread));
        while !table.is_closed() {
            if stepper.step(Instant::now()) {
                continue;
            }
            block_on(stepper.deadline(), |waker| {
                if let Some(inbox) = inbox {
                    // WAKE: asks for the next job. Models: `request_vs_idle_thread`.
                    inbox.sleeper.prepare_to_sleep(waker);
                }
                if stepper.background.recovers {
                    // WAKE: asks for the next recovery. Models: `dropped_transaction_recovers`.
                    table.abandoned.sleeper.prepare_to_sleep(waker);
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
        let Sources {
            table, backfills, ..
        } = &*self.sources;
        let worker = |thread| Worker::new(&*self.store, table, backfills, backfills.inbox(thread));
        Stepper {
            worker: self.backfills.map(worker),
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
}

impl Stepper<'_> {
    /// Recovers one partition, or gives one scan a turn. Blocks for as long as the store does.
    /// Returns false if there was nothing to do.
    pub fn step(&mut self, now: Instant) -> bool {
        let Background {
            store,
            sources,
            recovers,
            ..
        } = self.background;
        if *recovers && let Some(partition) = sources.table.abandoned.pop() {
            sources.table.recover(&**store, partition);
            // WAKE: scans of the old epoch hold views that nobody will read.
            // Models: `recovery_vs_backfill`.
            sources.backfills.sweep();
            return true;
        }
        self.worker.as_mut().is_some_and(|worker| worker.step(now))
    }

    /// When a view will next have been held too long, if any is open.
    pub fn deadline(&self) -> Option<Instant> {
        self.worker.as_ref()?.deadline()
    }
}

impl fmt::Debug for Stepper<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper").finish_non_exhaustive()
    }
}
