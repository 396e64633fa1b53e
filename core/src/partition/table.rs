//! All the partitions of an engine, and the readers that listen to each.

use std::collections::VecDeque;

use super::discarded::Handler;
use super::epoch::{Epoch, EpochStatus, Visibility};
use super::error::{Unavailable, UnknownPartition};
use super::names::Names;
use super::replication_state::{ReplicationState, WriteState};
use crate::change::{PartitionId, Seqno};
use crate::engine_records::Manifest;
use crate::history::{HistoryBounds, ReaderState, rollback_bound};
use crate::log::{LeaseRefused, Log, LogHead, WaitFlags};
use crate::ready::ReadySet;
use crate::store_api::{Limits, Store};
use crate::sync::{
    Acquire, Arc, ArcSwap, AtomicBool, Counter, Mutex, MutexGuard, Relaxed, Release,
};

/// The part of a subscription that writers touch.
#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) ready: ReadySet,
    pub(crate) visibility: Visibility,
    /// For each partition, whether this reader has caught up and wants to hear of more. A stalled
    /// reader is not armed, so it costs a writer nothing. The partition's marks order these.
    armed: Box<[AtomicBool]>,
}

impl Listener {
    pub(crate) fn new(partitions: u16, visibility: Visibility) -> Arc<Self> {
        Arc::new(Self {
            ready: ReadySet::new(partitions),
            visibility,
            armed: (0..partitions).map(|_| AtomicBool::new(false)).collect(),
        })
    }
}

type Work = dyn FnOnce(&PartitionTable, &dyn Store) + Send;

pub(super) struct Job(pub(super) Box<Work>);

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Job")
    }
}

#[derive(Debug)]
struct Entry {
    epoch: ArcSwap<Epoch>,
    listeners: ArcSwap<Vec<Arc<Listener>>>,
    manifest: ArcSwap<Manifest>,
    replication: Mutex<ReplicationState>,
}

/// It holds no store, so that handles and batches cannot keep the host's files open.
#[derive(Debug)]
pub(crate) struct PartitionTable {
    pub(crate) log: Arc<Log>,
    entries: Box<[Entry]>,
    pub(super) write_lock: Mutex<Vec<WriteState>>,
    /// Partitions for the engine's writing thread to look at.
    pub(crate) due_partitions: ReadySet,
    /// Connections' work for that thread. `None` once the engine has closed.
    pub(super) jobs: Mutex<Option<VecDeque<Job>>>,
    closed: AtomicBool,
    /// Tells this engine from every other, and from itself before a restart.
    pub(crate) instance: u64,
    /// See [`Config::syncs_before_acknowledging`](crate::Config::syncs_before_acknowledging).
    pub(crate) syncs_before_acknowledging: bool,
    pub(crate) limits: Limits,
    pub(super) names: Mutex<Names>,
    pub(super) on_discard: Mutex<Option<Handler>>,
    seed: u64,
    draws: Counter,
    /// How many epochs have been installed, in all the partitions.
    pub(crate) epochs: Counter,
}

impl PartitionTable {
    /// Every partition starts absent.
    pub(crate) fn new(partitions: u16, budget_bytes: usize, seed: u64) -> Self {
        let entry = |_| Entry {
            epoch: ArcSwap::new(Arc::new(Epoch::absent())),
            listeners: ArcSwap::new(Arc::default()),
            manifest: ArcSwap::new(Arc::default()),
            replication: Mutex::default(),
        };
        Self {
            log: Arc::new(Log::new(partitions, budget_bytes)),
            entries: (0..partitions).map(entry).collect(),
            write_lock: Mutex::new((0..partitions).map(|_| WriteState::default()).collect()),
            due_partitions: ReadySet::new(partitions),
            jobs: Mutex::new(Some(VecDeque::new())),
            closed: AtomicBool::new(false),
            instance: fastrand::Rng::with_seed(!seed).u64(1..),
            syncs_before_acknowledging: false,
            limits: Limits::default(),
            names: Mutex::default(),
            on_discard: Mutex::default(),
            seed,
            draws: Counter::default(),
            epochs: Counter::default(),
        }
    }

    pub(crate) fn count(&self) -> u16 {
        self.entries.len() as u16
    }

    pub(crate) fn check(&self, partition: PartitionId) -> Result<(), UnknownPartition> {
        let count = self.count();
        (partition < count)
            .then_some(())
            .ok_or(UnknownPartition { partition, count })
    }

    pub(super) fn random(&self) -> u64 {
        fastrand::Rng::with_seed(self.seed.wrapping_add(self.draws.add(1))).u64(..)
    }

    fn entry(&self, partition: PartitionId) -> &Entry {
        &self.entries[usize::from(partition)]
    }

    #[inline]
    pub(crate) fn head(&self, partition: PartitionId) -> &LogHead {
        self.log.head(partition)
    }

    pub(crate) fn epoch(&self, partition: PartitionId) -> Arc<Epoch> {
        self.entry(partition).epoch.load_full()
    }

    pub(crate) fn is_current(&self, partition: PartitionId, epoch: &Arc<Epoch>) -> bool {
        Arc::ptr_eq(&self.entry(partition).epoch.load(), epoch)
    }

    /// The caller must hold the partition's lease, or the books to fence it, and must wake its listeners in the end.
    pub(super) fn set_epoch(&self, partition: PartitionId, mut epoch: Epoch) {
        epoch.deletions = self.epoch(partition).deletions
            + u64::from(matches!(epoch.status, EpochStatus::Absent));
        self.entry(partition).epoch.store(Arc::new(epoch));
        self.epochs.add(1);
    }

    /// The current epoch, and what `read` finds within it.
    pub(crate) fn within_epoch<T>(
        &self,
        partition: PartitionId,
        read: impl Fn(&Epoch, &LogHead) -> T,
    ) -> (Arc<Epoch>, T) {
        loop {
            let epoch = self.epoch(partition);
            let found = read(&epoch, self.head(partition));
            if self.is_current(partition, &epoch) {
                return (epoch, found);
            }
        }
    }

    pub(super) fn watermark(&self, partition: PartitionId) -> (Arc<Epoch>, Seqno) {
        self.within_epoch(partition, |epoch, head| {
            epoch.visible(head, Visibility::Durable)
        })
    }

    /// `seqno` must have been the high seqno in `epoch`.
    pub(crate) fn mark_durable(&self, partition: PartitionId, epoch: &Epoch, seqno: Seqno) {
        epoch.mark(seqno);
        // WAKE: durable-only readers wait for this. Models: `watermark_vs_sleep`.
        self.wake_armed(partition, WaitFlags::DURABLE);
    }

    /// The current epoch, and how far back a reader with `claim` must go in it.
    pub(crate) fn rollback_for(
        &self,
        partition: PartitionId,
        claim: &ReaderState,
    ) -> (Arc<Epoch>, Option<Seqno>) {
        self.within_epoch(partition, |epoch, head| {
            let source = HistoryBounds {
                failover: &epoch.state.failover,
                high: head.high(),
                purged: epoch.purged(),
            };
            rollback_bound(claim, source)
        })
    }

    /// The current epoch, if the partition is open in any role.
    pub(super) fn open_epoch(&self, partition: PartitionId) -> Result<Arc<Epoch>, Unavailable> {
        let epoch = self.epoch(partition);
        match epoch.status {
            _ if self.is_closed() => Err(Unavailable::Closed),
            EpochStatus::Open => Ok(epoch),
            _ => Err(epoch.not_active(partition)),
        }
    }

    /// Runs `work` while the engine neither writes nor reads a partition from the store.
    pub(crate) fn without_own_writes<T>(&self, work: impl FnOnce() -> T) -> T {
        let _lock = self.write_lock.lock();
        work()
    }

    pub(super) fn replication(&self, partition: PartitionId) -> MutexGuard<'_, ReplicationState> {
        self.entry(partition).replication.lock()
    }

    /// It has each event before the log does.
    pub(crate) fn manifest(&self, partition: PartitionId) -> Arc<Manifest> {
        self.entry(partition).manifest.load_full()
    }

    /// As [`manifest`](Self::manifest), without a count that every writer would share.
    pub(crate) fn with_manifest<T>(
        &self,
        partition: PartitionId,
        read: impl FnOnce(&Manifest) -> T,
    ) -> T {
        read(&self.entry(partition).manifest.load())
    }

    pub(super) fn set_manifest(&self, partition: PartitionId, manifest: &Manifest) {
        if !(manifest.is_empty() && self.manifest(partition).is_empty()) {
            self.entry(partition)
                .manifest
                .store(Arc::new(manifest.clone()));
        }
    }

    /// `Ok` if a transaction could begin, or could but for another.
    pub(super) fn check_active(&self, partition: PartitionId) -> Result<(), Unavailable> {
        match self.head(partition).refusal() {
            None | Some(LeaseRefused::Busy) => Ok(()),
            Some(refused) => Err(self.explain(partition, refused)),
        }
    }

    #[cold]
    pub(super) fn explain(&self, partition: PartitionId, refused: LeaseRefused) -> Unavailable {
        match refused {
            LeaseRefused::Closed => Unavailable::Closed,
            LeaseRefused::Busy => Unavailable::Busy { partition },
            LeaseRefused::Fenced => self.epoch(partition).not_active(partition),
        }
    }

    /// From now on, `listener` hears of every change of epoch, and of the close.
    pub(crate) fn listen(&self, partition: PartitionId, listener: &Arc<Listener>) {
        self.entry(partition).listeners.rcu(|listeners| {
            listeners
                .iter()
                .chain([listener])
                .cloned()
                .collect::<Vec<_>>()
        });
        // WAKE: meets `wake_all` on the partition's word. Either that finds us in the table, or we
        // find what it came to tell. Models: `subscribe_vs_create`.
        self.head(partition).set_wait_flags(WaitFlags::NONE);
    }

    pub(crate) fn stop_listening(&self, partition: PartitionId, listener: &Arc<Listener>) {
        self.entry(partition).listeners.rcu(|listeners| {
            let others = listeners
                .iter()
                .filter(|other| !Arc::ptr_eq(other, listener));
            others.cloned().collect::<Vec<_>>()
        });
    }

    /// Asks to hear when more is visible. The caller must look once more afterwards.
    pub(crate) fn arm(&self, partition: PartitionId, listener: &Listener) {
        listener.armed[usize::from(partition)].swap(true, Relaxed);
        self.head(partition)
            .set_wait_flags(listener.visibility.mark());
    }

    /// Lock-free, but for the readers' wakers.
    #[cold]
    pub(super) fn wake_armed(&self, partition: PartitionId, marks: WaitFlags) {
        let marks = self.head(partition).take_wait_flags(marks);
        if marks == WaitFlags::NONE {
            return;
        }
        for listener in self.entry(partition).listeners.load().iter() {
            let armed = &listener.armed[usize::from(partition)];
            if marks.overlaps(listener.visibility.mark()) && armed.load(Relaxed) {
                armed.swap(false, Relaxed);
                // WAKE: the reader had caught up. Models: `publish_vs_sleep`.
                listener.ready.notify(partition);
            }
        }
    }

    /// Call after a change of epoch or of membership, or the close.
    pub(super) fn wake_all(&self, partition: PartitionId) {
        // WAKE: meets `listen` on the partition's word. Models: `subscribe_vs_create`.
        let _ = self.head(partition).take_wait_flags(WaitFlags::NONE);
        for listener in self.entry(partition).listeners.load().iter() {
            // WAKE: armed or not, it must hear. Models: `subscribe_vs_close`.
            listener.ready.notify(partition);
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        // ORDERING: pairs with `close`. Models: `publish_then_close`.
        self.closed.load(Acquire)
    }

    pub(crate) fn close(&self) {
        (0..self.count()).for_each(|partition| self.head(partition).close());
        // ORDERING: pairs with `is_closed`, so that a stream ends only after what was published
        // before the close. Models: `publish_then_close`.
        self.closed.store(true, Release);
        // WAKE: every stream ends. Models: `close_vs_backfill`, `subscribe_vs_close`.
        (0..self.count()).for_each(|partition| self.wake_all(partition));
        // WAKE: waiting writers and consumers. Models: `prepare_vs_close`, `close_vs_consumer`.
        (0..self.count()).for_each(|partition| self.close_replication(partition));
        let jobs = self.jobs.lock().take();
        // The handler is the host's, and may hold its store.
        drop((jobs, self.on_discard.lock().take()));
    }
}
