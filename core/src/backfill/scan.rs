//! One scan: the state that a stream shares with a backfill thread.

use super::chunk_budget::{Charge, ChunkBudget};
use super::{Inbox, Job, ViewSummary};
use crate::change::{PartitionId, Seqno};
use crate::history::{Position, ReaderState};
use crate::partition::{Epoch, Listener};
use crate::ready::ItemsReady;
use crate::store_api::StoreError;
use crate::sync::{
    Acquire, Arc, AtomicBool, AtomicU64, Counter, OnceLock, Relaxed, Release, SegQueue,
};

/// How many chunks one subscription may have asked for and not yet taken, over all its streams.
pub(crate) const CHUNKS_IN_FLIGHT: usize = 4;

#[derive(Debug)]
pub(crate) struct ScanRequest {
    pub(crate) from: Position,
    pub(crate) epoch: Arc<Epoch>,
    pub(crate) listener: Arc<Listener>,
    pub(crate) options: ScanOptions,
}

/// All but the first are only for DCP streams.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ScanOptions {
    /// Sync the store at once if a view is not durable, since the reader is not to wait for the host.
    pub(crate) syncs: bool,
    pub(crate) prepares: bool,
    pub(crate) ignore_purge: bool,
    /// Find each view's last entry for the reader, since it cannot be sent a bare seqno.
    pub(crate) find_last: bool,
}

impl ScanOptions {
    /// What a reader at `position` holds, and which tombstones it can do without.
    pub(crate) fn claim(self, position: &Position) -> ReaderState {
        let mut claim = position.reader_state();
        if self.ignore_purge {
            claim.purge_waived_through = Seqno::MAX;
        }
        claim
    }
}

#[derive(Debug)]
pub(crate) enum Reply {
    /// Encoded records, and the position after them.
    Chunk(Vec<u8>, Position, ViewSummary),
    /// The view ends at this seqno, which the reader may not see yet. Ask again once it may.
    NotVisible(Seqno),
    /// The request was for reading ahead, and too much waits for readers already.
    Declined,
}

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// A tombstone that the reader needs is gone.
    Purged,
    Store(StoreError),
}

pub(crate) enum Progress {
    Reply(Reply),
    /// The stream will be notified of the next reply that it has asked for.
    Waiting,
    /// Every reply has been taken, and there will be no more.
    Complete(Option<Failure>),
}

#[derive(Debug)]
pub(super) struct Scan {
    pub(super) id: u64,
    pub(super) request: ScanRequest,
    /// Whether the scan is in its thread's inbox. Its swaps order `asked` and `cancelled`.
    pub(super) scheduled: ItemsReady,
    asked: AtomicU64,
    /// The number of the last request that must not be declined. If the thread reads an old value,
    /// it declines that request, and the stream asks again.
    needed: Counter,
    cancelled: AtomicBool,
    /// One for each request, so no more than [`CHUNKS_IN_FLIGHT`].
    /// Boxed, because the queue allocates room for 31 at a time, and every stream can have a scan.
    replies: SegQueue<Box<(Reply, Charge)>>,
    chunk_budget: Arc<ChunkBudget>,
    failure: OnceLock<Failure>,
    complete: AtomicBool,
}

/// The backfill thread's side.
impl Scan {
    pub(super) fn partition(&self) -> PartitionId {
        self.request.from.partition()
    }

    pub(super) fn asked(&self) -> u64 {
        self.asked.load(Relaxed)
    }

    /// Whether to read a chunk for the request with this number. The first is number 1.
    pub(super) fn may_read(&self, request: u64) -> bool {
        request == self.needed.get() || self.chunk_budget.allows_read_ahead()
    }

    pub(super) fn is_over(&self) -> bool {
        self.cancelled.load(Relaxed) || self.complete.load(Relaxed)
    }

    pub(super) fn reply(&self, reply: Reply) {
        let charge = self.chunk_budget.charge(match &reply {
            Reply::Chunk(records, ..) => records.capacity(),
            Reply::NotVisible(_) | Reply::Declined => 0,
        });
        self.replies.push(Box::new((reply, charge)));
        // WAKE: the stream waits for this reply. Models: `backfill_in_chunks`.
        self.request.listener.ready.notify(self.partition());
    }

    /// Always notifies, whatever the stream's flag may seem to say: a stream that has just found
    /// its queue empty would otherwise never learn that it can end, or go on to memory.
    pub(super) fn complete_backfill(&self, failure: Option<Failure>) {
        if let Some(failure) = failure {
            let _ = self.failure.set(failure);
        }
        // ORDERING: pairs with `ScanHandle::poll`, so that a stream that sees the scan complete
        // sees all its replies. Models: `last_chunk_vs_complete`.
        self.complete.store(true, Release);
        // WAKE: the `complete_backfill` race.
        // Models: `backfill_race_bounded`, `backfill_race_endless`.
        self.request.listener.ready.notify(self.partition());
    }

    pub(super) fn schedule(self: &Arc<Self>, inbox: &Inbox) {
        inbox.post(&self.scheduled, || Job::Turn(Arc::clone(self)));
    }
}

/// The stream's side. Dropping it cancels the scan, without waiting.
#[derive(Debug)]
pub(crate) struct ScanHandle {
    scan: Arc<Scan>,
    inbox: Arc<Inbox>,
    asked: u64,
    in_flight: usize,
}

impl ScanHandle {
    pub(super) fn new(id: u64, request: ScanRequest, inbox: Arc<Inbox>) -> Self {
        let scan = Arc::new(Scan {
            id,
            request,
            scheduled: ItemsReady::new(),
            asked: AtomicU64::new(0),
            needed: Counter::default(),
            cancelled: AtomicBool::new(false),
            replies: SegQueue::new(),
            chunk_budget: Arc::clone(&inbox.chunk_budget),
            failure: OnceLock::new(),
            complete: AtomicBool::new(false),
        });
        Self {
            scan,
            inbox,
            asked: 0,
            in_flight: 0,
        }
    }

    /// Requests whose replies have not been taken.
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Asks for one chunk. The thread may decline, unless the reader needs it to go on.
    pub(crate) fn ask(&mut self, is_needed: bool) {
        debug_assert!(self.in_flight < CHUNKS_IN_FLIGHT);
        self.asked += 1;
        if is_needed {
            self.scan.needed.set(self.asked);
        }
        self.in_flight += 1;
        self.scan.asked.fetch_add(1, Relaxed);
        // WAKE: the backfill thread. Models: `request_vs_idle_thread`.
        self.scan.schedule(&self.inbox);
    }

    pub(crate) fn poll(&mut self) -> Progress {
        // ORDERING: pairs with `complete_backfill`. Read before the queue: the other way round,
        // the last reply could arrive in between. Models: `last_chunk_vs_complete`.
        let complete = self.scan.complete.load(Acquire);
        match self.scan.replies.pop() {
            Some(charged) => {
                let (reply, _refunded) = *charged;
                self.in_flight -= 1;
                Progress::Reply(reply)
            }
            None if complete => Progress::Complete(self.scan.failure.get().cloned()),
            None => Progress::Waiting,
        }
    }
}

impl Drop for ScanHandle {
    fn drop(&mut self) {
        if !self.scan.is_over() {
            self.scan.cancelled.store(true, Relaxed);
            // WAKE: the backfill thread holds a view. Models: `unsubscribe_vs_backfill`.
            self.scan.schedule(&self.inbox);
        }
    }
}
