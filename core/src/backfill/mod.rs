//! Backfill: reading from the store, on dedicated threads, what is no longer in memory.
//!
//! A stream asks for chunks one at a time, and its thread answers each request with one reply.
//! A reader that stops asking therefore parks its scan, and never a thread.

mod chunk_budget;
mod reading;
mod scan;
mod worker;

pub(crate) use reading::ViewSummary;
pub(crate) use scan::{
    CHUNKS_IN_FLIGHT, Failure, Progress, Reply, ScanHandle, ScanOptions, ScanRequest,
};
pub(crate) use worker::Worker;

use std::time::Duration;

use crate::ready::{ItemsReady, OneshotSender, Raised, WakerSlot, block_on, oneshot};
use crate::sync::{Arc, Counter, Mutex, SegQueue};
use chunk_budget::ChunkBudget;
use scan::Scan;

#[derive(Debug)]
enum Job {
    /// Give this scan a turn.
    Turn(Arc<Scan>),
    /// Let go of views that are no longer needed.
    Sweep,
    /// Look at whether a host wants no view to be open.
    Pause,
}

/// The hosts' calls that want one thread to have no view open.
#[derive(Debug, Default)]
struct Pauses {
    count: usize,
    /// The calls that still wait for the thread to close its views.
    waiting: Vec<OneshotSender<()>>,
}

/// The ready queue of one thread. Flags keep it to one entry for each scan, and one of each other job.
#[derive(Debug)]
pub(crate) struct Inbox {
    jobs: SegQueue<Job>,
    sweep: ItemsReady,
    pause: ItemsReady,
    /// `None` once the thread has ended.
    pauses: Mutex<Option<Pauses>>,
    pub(crate) waker_slot: WakerSlot,
    /// Shared by all the threads.
    chunk_budget: Arc<ChunkBudget>,
}

impl Inbox {
    fn post(&self, flag: &ItemsReady, job: impl FnOnce() -> Job) {
        if flag.raise() == Raised::MustQueue {
            self.jobs.push(job());
            // WAKE: the backfill thread may be parked. Models: `request_vs_idle_thread`.
            self.waker_slot.wake();
        }
    }

    fn change_pauses(&self, change: impl FnOnce(&mut Pauses)) {
        self.pauses.lock().as_mut().map(change);
        // WAKE: the backfill thread. Models: `pause_vs_backfill`.
        self.post(&self.pause, || Job::Pause);
    }
}

/// What streams share with the backfill threads.
#[derive(Debug)]
pub(crate) struct BackfillPool {
    inboxes: Box<[Arc<Inbox>]>,
    chunk_budget: Arc<ChunkBudget>,
    view_timeout: Duration,
    started: Counter,
}

impl BackfillPool {
    pub(crate) fn new(threads: usize, budget_bytes: usize, view_timeout: Duration) -> Self {
        let chunk_budget = ChunkBudget::new(budget_bytes);
        let inbox = |_| {
            Arc::new(Inbox {
                jobs: SegQueue::new(),
                sweep: ItemsReady::new(),
                pause: ItemsReady::new(),
                pauses: Mutex::new(Some(Pauses::default())),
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

    pub(crate) fn inbox(&self, thread: usize) -> &Arc<Inbox> {
        &self.inboxes[thread]
    }

    pub(crate) fn started(&self) -> u64 {
        self.started.get()
    }

    /// Whether it is worth asking for a chunk before the reader needs it.
    pub(crate) fn allows_read_ahead(&self) -> bool {
        self.chunk_budget.allows_read_ahead()
    }

    /// The scan does nothing until it is asked for a chunk.
    pub(crate) fn start(&self, request: ScanRequest) -> ScanHandle {
        let id = self.started.add(1);
        let inbox = &self.inboxes[(id % self.inboxes.len() as u64) as usize];
        ScanHandle::new(id, request, Arc::clone(inbox))
    }

    /// Blocks until every thread has closed its views, or has ended. None opens another until the
    /// result is dropped.
    pub(crate) fn pause(&self) -> Paused<'_> {
        for inbox in &self.inboxes {
            let (sender, receiver) = oneshot();
            inbox.change_pauses(|pauses| {
                pauses.count += 1;
                pauses.waiting.push(sender);
            });
            block_on(None, |waker| receiver.poll(waker));
        }
        Paused(self)
    }

    /// Has every thread look over its views, and at whether the engine has closed.
    pub(crate) fn sweep(&self) {
        for inbox in &self.inboxes {
            // WAKE: each backfill thread. Models: `delete_vs_backfill`, `threads_stop_at_close`.
            inbox.post(&inbox.sweep, || Job::Sweep);
        }
    }
}

/// Keeps the backfill threads from opening views.
#[must_use]
pub(crate) struct Paused<'a>(&'a BackfillPool);

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        for inbox in &self.0.inboxes {
            inbox.change_pauses(|pauses| pauses.count -= 1);
        }
    }
}
