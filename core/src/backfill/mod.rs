//! Backfill: dedicated threads read from the store the changes that are no longer in memory.
//!
//! A stream starts a `scan` through the [`BackfillPool`], which assigns it to one thread. That
//! thread's `worker` reads chunks from a `view`, which is a point-in-time snapshot of the store.
//! The stream asks for chunks one at a time, and the thread answers each request with one reply.
//! So a reader that stops asking suspends its own scan, and never blocks a thread.

mod chunk_budget;
mod scan;
mod versions;
mod view;
mod worker;

pub(crate) use scan::{
    CHUNKS_IN_FLIGHT, ScanFailure, ScanHandle, ScanOptions, ScanReply, ScanRequest, ScanStatus,
    VersionOptions,
};
pub(crate) use view::ViewSummary;
pub(crate) use worker::BackfillWorker;

use std::time::Duration;

use crate::ready::{ItemsReady, OneshotSender, Raised, WakerSlot, block_on, oneshot};
use crate::sync::{Arc, Counter, Mutex, SegQueue};
use chunk_budget::ChunkBudget;
use scan::Scan;

#[derive(Debug)]
enum BackfillJob {
    /// Answer this scan's next request.
    Turn(Arc<Scan>),
    /// End the scans whose partition has a new epoch, and close their views.
    Sweep,
    /// Pause or resume, as the [`PauseRequests`] require.
    Pause,
}

/// The calls of [`BackfillPool::pause`] that are in force for one thread.
#[derive(Debug, Default)]
struct PauseRequests {
    count: usize,
    /// The calls that still wait for the thread to close its views.
    waiting: Vec<OneshotSender<()>>,
}

/// The job queue of one thread. Flags limit it to one job for each scan, one sweep and one pause.
#[derive(Debug)]
pub(crate) struct BackfillInbox {
    jobs: SegQueue<BackfillJob>,
    sweep: ItemsReady,
    pause: ItemsReady,
    /// This is `None` once the thread has ended.
    pauses: Mutex<Option<PauseRequests>>,
    pub(crate) waker_slot: WakerSlot,
    /// All the threads share one budget.
    chunk_budget: Arc<ChunkBudget>,
}

impl BackfillInbox {
    /// Queues `job`, unless `flag` shows that it is queued already.
    fn post(&self, flag: &ItemsReady, job: impl FnOnce() -> BackfillJob) {
        if flag.raise() == Raised::MustQueue {
            self.jobs.push(job());
            // WAKE: the backfill thread may be parked. Models: `request_vs_idle_thread`.
            self.waker_slot.wake();
        }
    }

    fn change_pauses(&self, change: impl FnOnce(&mut PauseRequests)) {
        self.pauses.lock().as_mut().map(change);
        // WAKE: the backfill thread must pause or resume. Models: `pause_vs_backfill`.
        self.post(&self.pause, || BackfillJob::Pause);
    }
}

/// The handle through which streams and the engine reach the backfill threads.
#[derive(Debug)]
pub(crate) struct BackfillPool {
    inboxes: Box<[Arc<BackfillInbox>]>,
    chunk_budget: Arc<ChunkBudget>,
    view_timeout: Duration,
    started: Counter,
}

impl BackfillPool {
    pub(crate) fn new(threads: usize, budget_bytes: usize, view_timeout: Duration) -> Self {
        let chunk_budget = ChunkBudget::new(budget_bytes);
        let inbox = |_| {
            Arc::new(BackfillInbox {
                jobs: SegQueue::new(),
                sweep: ItemsReady::new(),
                pause: ItemsReady::new(),
                pauses: Mutex::new(Some(PauseRequests::default())),
                waker_slot: WakerSlot::new(),
                chunk_budget: Arc::clone(&chunk_budget),
            })
        };
        Self {
            inboxes: (0..threads).map(inbox).collect(),
            chunk_budget,
            view_timeout,
            started: Counter::default(),
        }
    }

    pub(crate) fn inbox(&self, thread: usize) -> &Arc<BackfillInbox> {
        &self.inboxes[thread]
    }

    pub(crate) fn started(&self) -> u64 {
        self.started.get()
    }

    /// Whether it is worth asking for a chunk before the reader needs it.
    pub(crate) fn allows_read_ahead(&self) -> bool {
        self.chunk_budget.allows_read_ahead()
    }

    /// Creates a scan, which does nothing until it is asked for a chunk.
    pub(crate) fn start(&self, request: ScanRequest) -> ScanHandle {
        let id = self.started.add(1);
        let inbox = &self.inboxes[(id % self.inboxes.len() as u64) as usize];
        ScanHandle::new(id, request, Arc::clone(inbox))
    }

    /// Blocks until every thread has closed its views, or has ended. No thread opens another view
    /// until the guard is dropped.
    pub(crate) fn pause(&self) -> PauseGuard<'_> {
        for inbox in &self.inboxes {
            let (sender, receiver) = oneshot();
            inbox.change_pauses(|pauses| {
                pauses.count += 1;
                pauses.waiting.push(sender);
            });
            block_on(None, |waker| receiver.poll(waker));
        }
        PauseGuard(self)
    }

    /// Makes every thread end its stale scans, and check whether the engine has closed.
    pub(crate) fn sweep(&self) {
        for inbox in &self.inboxes {
            // WAKE: this wakes each thread. Models: `delete_vs_backfill`, `threads_stop_at_close`.
            inbox.post(&inbox.sweep, || BackfillJob::Sweep);
        }
    }
}

/// Keeps the backfill threads from opening views.
#[must_use]
pub(crate) struct PauseGuard<'a>(&'a BackfillPool);

impl Drop for PauseGuard<'_> {
    fn drop(&mut self) {
        for inbox in &self.0.inboxes {
            inbox.change_pauses(|pauses| pauses.count -= 1);
        }
    }
}
