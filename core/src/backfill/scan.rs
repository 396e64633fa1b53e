//! One scan: the lock-free channel between a stream and a backfill thread.
//!
//! The stream requests chunks and takes replies through a [`ScanHandle`], and the worker answers
//! through the [`Scan`]. Every reply notifies the stream, and so does the scan's completion.

use super::chunk_budget::{ChunkBudget, ChunkCharge};
use super::{BackfillInbox, BackfillJob, ViewSummary};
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
    /// A scan of versions stops at the first consistent point at or above this seqno.
    pub(crate) end: Seqno,
    pub(crate) epoch: Arc<Epoch>,
    pub(crate) listener: Arc<Listener>,
    pub(crate) options: ScanOptions,
}

/// Only DCP streams set `prepares`, `transactions`, `ignore_purge` and `find_last`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ScanOptions {
    /// The scan syncs the store if a view is not durable, so the reader does not wait for the host.
    pub(crate) sync_store: bool,
    pub(crate) prepares: bool,
    /// The prepares include those of transactions of several keys.
    pub(crate) transactions: bool,
    pub(crate) ignore_purge: bool,
    /// The scan finds each view's last entry, for a peer that cannot be sent a seqno with no entry.
    pub(crate) find_last: bool,
    /// The scan reads the versions that the store retains, and not only each key's newest.
    pub(crate) versions: Option<VersionOptions>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct VersionOptions {
    pub(crate) old_values: bool,
    /// The reader is consistent only at the end of a view, and not after each transaction. DCP needs
    /// that, since a marker states its snapshot's end before the changes are read.
    pub(crate) whole_views: bool,
}

impl ScanOptions {
    /// Returns what a reader at `position` holds, and which tombstones it can do without.
    pub(crate) fn reader_state(self, position: &Position) -> ReaderState {
        let mut reader = position.reader_state();
        // A scan of versions checks the purge seqno itself, where it finds some to be missing.
        if self.ignore_purge || self.versions.is_some() {
            reader.purge_waived_through = Seqno::MAX;
        }
        reader
    }
}

#[derive(Debug)]
pub(crate) enum ScanReply {
    /// A chunk has encoded records, the position after them, and the summary of their view.
    Chunk(Vec<u8>, Position, ViewSummary),
    /// Encoded records that lack no version, the position after them, and with `whole_views` the
    /// summary of their view.
    Versions(Vec<u8>, Position, Option<ViewSummary>),
    /// The chunks that follow have only each key's newest version, through this seqno.
    MissingVersions(Seqno),
    /// The reader may not see this seqno yet, and needs it. The stream asks again once it may.
    NotVisible(Seqno),
    /// The request was for reading ahead, and the chunk budget is full.
    Declined,
}

#[derive(Clone, Debug)]
pub(crate) enum ScanFailure {
    /// A tombstone that the reader needs is gone.
    Purged,
    Store(StoreError),
}

impl From<StoreError> for ScanFailure {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

pub(crate) enum ScanStatus {
    Reply(ScanReply),
    /// The stream will be notified of the next reply that it has asked for.
    Waiting,
    /// Every reply has been taken, and there will be no more.
    Complete(Option<ScanFailure>),
}

#[derive(Debug)]
pub(super) struct Scan {
    pub(super) id: u64,
    pub(super) request: ScanRequest,
    /// Whether the scan is in its thread's inbox. This flag's swaps order `asked` and `cancelled`.
    pub(super) scheduled: ItemsReady,
    asked: AtomicU64,
    /// The number of the last request that must not be declined. If the thread reads an old value,
    /// it declines that request, and the stream asks again.
    needed: Counter,
    cancelled: AtomicBool,
    /// Each request gets one reply, so there are at most [`CHUNKS_IN_FLIGHT`]. Replies are boxed,
    /// because the queue allocates room for 31 at a time, and every stream can have a scan.
    replies: SegQueue<Box<(ScanReply, ChunkCharge)>>,
    chunk_budget: Arc<ChunkBudget>,
    failure: OnceLock<ScanFailure>,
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

    pub(super) fn reply(&self, reply: ScanReply) {
        let charge = self.chunk_budget.charge(match &reply {
            ScanReply::Chunk(records, ..) | ScanReply::Versions(records, ..) => records.capacity(),
            ScanReply::MissingVersions(_) | ScanReply::NotVisible(_) | ScanReply::Declined => 0,
        });
        self.replies.push(Box::new((reply, charge)));
        // WAKE: the stream waits for this reply. Models: `backfill_in_chunks`.
        self.request.listener.ready.notify(self.partition());
    }

    /// Ends the scan. It notifies the stream even if the stream's flag seems to be set: a stream
    /// that has just found its queue empty would otherwise never learn that it can end, or go on to
    /// memory.
    pub(super) fn complete_backfill(&self, failure: Option<ScanFailure>) {
        if let Some(failure) = failure {
            let _ = self.failure.set(failure);
        }
        // ORDERING: this pairs with `ScanHandle::poll`, so that a stream that sees the scan
        // complete sees all its replies. Models: `last_chunk_vs_complete`.
        self.complete.store(true, Release);
        // WAKE: the stream may have taken the last reply, and be waiting for another.
        // Models: `backfill_race_bounded`, `backfill_race_endless`.
        self.request.listener.ready.notify(self.partition());
    }

    pub(super) fn schedule(self: &Arc<Self>, inbox: &BackfillInbox) {
        inbox.post(&self.scheduled, || BackfillJob::Turn(Arc::clone(self)));
    }
}

/// The stream's side. Dropping it cancels the scan, without waiting.
#[derive(Debug)]
pub(crate) struct ScanHandle {
    scan: Arc<Scan>,
    inbox: Arc<BackfillInbox>,
    asked: u64,
    in_flight: usize,
}

impl ScanHandle {
    pub(super) fn new(id: u64, request: ScanRequest, inbox: Arc<BackfillInbox>) -> Self {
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

    /// Returns the number of requests whose replies have not been taken.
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
        // WAKE: this wakes the backfill thread. Models: `request_vs_idle_thread`.
        self.scan.schedule(&self.inbox);
    }

    pub(crate) fn poll(&mut self) -> ScanStatus {
        // ORDERING: this pairs with `complete_backfill`. It comes before the pop, because otherwise
        // the last reply could arrive between the two. Models: `last_chunk_vs_complete`.
        let complete = self.scan.complete.load(Acquire);
        match self.scan.replies.pop() {
            Some(charged) => {
                let (reply, _refunded) = *charged;
                self.in_flight -= 1;
                ScanStatus::Reply(reply)
            }
            None if complete => ScanStatus::Complete(self.scan.failure.get().cloned()),
            None => ScanStatus::Waiting,
        }
    }
}

impl Drop for ScanHandle {
    fn drop(&mut self) {
        if !self.scan.is_over() {
            self.scan.cancelled.store(true, Relaxed);
            // WAKE: the backfill thread must close its view. Models: `unsubscribe_vs_backfill`.
            self.scan.schedule(&self.inbox);
        }
    }
}
