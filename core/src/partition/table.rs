//! The state of all an engine's partitions, which the host, the streams and the threads share.
//!
//! The methods here read and replace what is lock-free: each partition's log head, epoch, durable
//! watermark (the last seqno that survives a crash) and manifest of collections. Only `close` takes
//! a lock. A method that takes a partition panics unless [`PartitionTable::check`] would accept it.

use super::discarded::DiscardHandler;
use super::engine_write::WriteState;
use super::epoch::{Epoch, EpochStatus, Visibility};
use super::error::{StageError, Unavailable, UnknownPartition};
use super::listeners::Listeners;
use super::names::NameRegistry;
use super::replication::{ReplicationHandle, ReplicationState};
use super::schema::{PartitionRule, Partitioner, Schema};
use super::subscribers::Subscribers;
use super::writer_thread::WriterQueue;
use crate::change::{Edit, FIRST_COLLECTION, PartitionId, Seqno};
use crate::cluster::Role;
use crate::engine_records::Manifest;
use crate::history::{ReaderState, rollback_bound};
use crate::log::{LeaseRefused, Log, LogHead, WaitFlags};
use crate::store_api::{Limits, StoreCollection, StoreError};
use crate::sync::{Acquire, Arc, ArcSwap, AtomicBool, Counter, Mutex, OnceLock, Release};

#[derive(Debug)]
struct TableEntry {
    epoch: ArcSwap<Epoch>,
    manifest: ArcSwap<Manifest>,
    replication: Mutex<ReplicationState>,
}

/// The table holds no store, so that handles and batches cannot keep the host's files open.
#[derive(Debug)]
pub(crate) struct PartitionTable {
    pub(crate) log: Arc<Log>,
    entries: Box<[TableEntry]>,
    pub(crate) listeners: Listeners,
    /// The engine's write lock. It guards one `WriteState` for each partition.
    pub(crate) write_lock: Mutex<Vec<WriteState>>,
    pub(crate) writer_queue: WriterQueue,
    closed: AtomicBool,
    /// Distinguishes this engine from every other, and from itself before a restart.
    pub(crate) instance: u64,
    /// See [`Config::syncs_before_acknowledging`](crate::Config::syncs_before_acknowledging).
    pub(crate) syncs_before_acknowledging: bool,
    /// Set once a coordinator decides the roles, and never cleared.
    coordinated: OnceLock<()>,
    pub(crate) limits: Limits,
    /// The store's list as it was last announced, or `None` if the store keeps none. It is locked
    /// only under the engine's write lock.
    pub(crate) listed_collections: Option<Mutex<Vec<StoreCollection>>>,
    /// Only a feed on a map has one.
    pub(crate) schema: OnceLock<Arc<Schema>>,
    pub(crate) names: Arc<NameRegistry>,
    pub(crate) subscribers: Subscribers,
    pub(crate) discard_handler: DiscardHandler,
    seed: u64,
    random_draws: Counter,
    /// How many epochs have been installed, in all the partitions.
    pub(crate) epochs: Counter,
    /// How many manifests have been installed. It changes only under the engine's write lock.
    pub(super) manifests: Counter,
}

impl PartitionTable {
    /// Every partition starts absent.
    pub(crate) fn new(partitions: u16, budget_bytes: usize, seed: u64) -> Self {
        let entry = |_| TableEntry {
            epoch: ArcSwap::new(Arc::new(Epoch::absent())),
            manifest: ArcSwap::new(Arc::default()),
            replication: Mutex::default(),
        };
        let log = Arc::new(Log::new(partitions, budget_bytes));
        Self {
            entries: (0..partitions).map(entry).collect(),
            listeners: Listeners::new(partitions, Arc::clone(&log)),
            log,
            write_lock: Mutex::new((0..partitions).map(|_| WriteState::default()).collect()),
            writer_queue: WriterQueue::new(partitions),
            closed: AtomicBool::new(false),
            instance: fastrand::Rng::with_seed(!seed).u64(1..),
            syncs_before_acknowledging: false,
            coordinated: OnceLock::new(),
            limits: Limits::default(),
            listed_collections: None,
            schema: OnceLock::new(),
            names: Arc::default(),
            subscribers: Subscribers::default(),
            discard_handler: DiscardHandler::default(),
            seed,
            random_draws: Counter::default(),
            epochs: Counter::default(),
            manifests: Counter::default(),
        }
    }

    pub(crate) fn count(&self) -> u16 {
        self.entries.len() as u16
    }

    /// Leaves terms and takeovers to `cluster::coordinator`, and has every majority persist.
    #[cfg(any(feature = "internals", feature = "etcd"))]
    pub(crate) fn set_coordinated(&self) {
        self.coordinated.get_or_init(|| ());
    }

    pub(crate) fn is_coordinated(&self) -> bool {
        self.coordinated.get().is_some()
    }

    pub(crate) fn partitioner(&self) -> Partitioner {
        let rule = (self.schema.get()).map_or(PartitionRule::WholeKey, |schema| schema.rule);
        let count = self.count();
        Partitioner { rule, count }
    }

    pub(crate) fn check(&self, partition: PartitionId) -> Result<(), UnknownPartition> {
        let count = self.count();
        if partition >= count {
            return Err(UnknownPartition { partition, count });
        }
        Ok(())
    }

    pub(super) fn random(&self) -> u64 {
        fastrand::Rng::with_seed(self.seed.wrapping_add(self.random_draws.add(1))).u64(..)
    }

    fn entry(&self, partition: PartitionId) -> &TableEntry {
        &self.entries[usize::from(partition)]
    }

    #[inline]
    pub(crate) fn head(&self, partition: PartitionId) -> &LogHead {
        self.log.head(partition)
    }

    pub(crate) fn replication(&self, partition: PartitionId) -> ReplicationHandle<'_> {
        ReplicationHandle::new(self, partition, &self.entry(partition).replication)
    }

    pub(crate) fn epoch(&self, partition: PartitionId) -> Arc<Epoch> {
        self.entry(partition).epoch.load_full()
    }

    pub(crate) fn is_current(&self, partition: PartitionId, epoch: &Arc<Epoch>) -> bool {
        Arc::ptr_eq(&self.entry(partition).epoch.load(), epoch)
    }

    /// The caller must hold the partition's lease, and must see that its listeners are woken. To
    /// install a fenced epoch, the engine's write lock is enough.
    pub(super) fn set_epoch(&self, partition: PartitionId, mut epoch: Epoch) {
        epoch.deletions = self.epoch(partition).deletions
            + u64::from(matches!(epoch.status, EpochStatus::Absent));
        self.entry(partition).epoch.store(Arc::new(epoch));
        self.epochs.add(1);
    }

    /// Runs `read` until the epoch does not change under it. Returns that epoch, and the result.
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

    /// Returns the current epoch, if the partition is open in any role.
    pub(super) fn open_epoch(&self, partition: PartitionId) -> Result<Arc<Epoch>, Unavailable> {
        let epoch = self.epoch(partition);
        match epoch.status {
            _ if self.is_closed() => Err(Unavailable::Closed),
            EpochStatus::Open => Ok(epoch),
            _ => Err(epoch.not_active(partition)),
        }
    }

    /// Returns the current epoch, if the partition is active.
    pub(super) fn active_epoch(&self, partition: PartitionId) -> Result<Arc<Epoch>, Unavailable> {
        let epoch = self.open_epoch(partition)?;
        match epoch.role() {
            Some(Role::Active) => Ok(epoch),
            _ => Err(epoch.not_active(partition)),
        }
    }

    /// Fails with the cause for which the partition is fenced, if it is.
    pub(super) fn check_not_fenced(&self, partition: PartitionId) -> Result<(), StoreError> {
        match &self.epoch(partition).status {
            EpochStatus::Fenced(cause) => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn watermark(&self, partition: PartitionId) -> (Arc<Epoch>, Seqno) {
        self.within_epoch(partition, |epoch, head| {
            epoch.visible(head, Visibility::Durable)
        })
    }

    /// Raises the durable watermark to `seqno`, which must have been the high seqno in `epoch`.
    pub(crate) fn mark_durable(&self, partition: PartitionId, epoch: &Epoch, seqno: Seqno) {
        epoch.mark_durable(seqno);
        // WAKE: durable-only readers wait for this. Models: `watermark_vs_sleep`.
        self.listeners.wake_armed(partition, WaitFlags::DURABLE);
    }

    /// Returns which changes are sent to DCP peers.
    pub(crate) fn replica_visibility(&self) -> Visibility {
        match self.syncs_before_acknowledging {
            true => Visibility::Durable,
            false => Visibility::Published,
        }
    }

    /// Returns the current epoch, and the seqno that `reader` must roll back to in it, if any.
    pub(crate) fn rollback_for(
        &self,
        partition: PartitionId,
        reader: &ReaderState,
    ) -> (Arc<Epoch>, Option<Seqno>) {
        self.within_epoch(partition, |epoch, head| {
            rollback_bound(reader, epoch.history_through(head.high()))
        })
    }

    /// The manifest is replaced before a collection event is published, so it never lags the log.
    pub(crate) fn manifest(&self, partition: PartitionId) -> Arc<Manifest> {
        self.entry(partition).manifest.load_full()
    }

    /// Borrows the manifest, which avoids a reference count that all writers would contend on.
    pub(crate) fn with_manifest<T>(
        &self,
        partition: PartitionId,
        read: impl FnOnce(&Manifest) -> T,
    ) -> T {
        read(&self.entry(partition).manifest.load())
    }

    pub(super) fn set_manifest(&self, partition: PartitionId, manifest: &Manifest) {
        if !(manifest.is_empty() && self.manifest(partition).is_empty()) {
            let manifest = Arc::new(manifest.clone());
            self.entry(partition).manifest.store(manifest);
            self.manifests.add(1);
        }
    }

    /// Checks an edit's size and collection. The caller must hold the engine's write lock or the
    /// partition's lease, so that the collection cannot be dropped before the edit is written.
    #[inline(always)]
    pub(super) fn check_edit(
        &self,
        partition: PartitionId,
        edit: &Edit<'_>,
    ) -> Result<(), StageError> {
        self.limits.check(edit)?;
        match edit.metadata.collection {
            0 => Ok(()),
            id => self.check_collection(partition, id),
        }
    }

    fn check_collection(&self, partition: PartitionId, id: u32) -> Result<(), StageError> {
        if id < FIRST_COLLECTION {
            return Err(StageError::ReservedCollection(id));
        }
        self.with_manifest(partition, |manifest| match manifest.is_dropped(id) {
            Some(true) => Err(StageError::CollectionDropped(id)),
            None if self.listed_collections.is_some() => Err(StageError::UnknownCollection(id)),
            _ => Ok(()),
        })
    }

    /// Turns a refused lease into the error that the host sees.
    #[cold]
    pub(super) fn unavailable(&self, partition: PartitionId, refused: LeaseRefused) -> Unavailable {
        match refused {
            LeaseRefused::Closed => Unavailable::Closed,
            LeaseRefused::Busy => Unavailable::Busy { partition },
            LeaseRefused::Fenced => self.epoch(partition).not_active(partition),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        // ORDERING: this pairs with `close`. Models: `publish_then_close`.
        self.closed.load(Acquire)
    }

    pub(crate) fn close(&self) {
        (0..self.count()).for_each(|partition| self.head(partition).close());
        // ORDERING: this pairs with `is_closed`, so that a stream ends only after what was
        // published before the close. Models: `publish_then_close`.
        self.closed.store(true, Release);
        // WAKE: every stream must end. Models: `close_vs_backfill`, `subscribe_vs_close`.
        (0..self.count()).for_each(|partition| self.listeners.wake_all(partition));
        // WAKE: this wakes the consumers, and those who wait for a synchronous write.
        // Models: `prepare_vs_close`, `close_vs_consumer`.
        (0..self.count()).for_each(|partition| self.replication(partition).close());
        // The handler is the host's, and may keep its store open.
        drop((self.writer_queue.close(), self.discard_handler.take()));
    }
}
