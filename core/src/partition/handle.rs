//! The host's handles on one partition: [`Partition`] begins transactions, and [`SyncPoint`]
//! reports the host's syncs. Neither holds the store or calls it.

use std::fmt;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::epoch::{Epoch, EpochStatus, Visibility};
use super::error::{Unavailable, UnknownPartition};
use super::info::PartitionInfo;
use super::lifecycle;
use super::listeners::Listener;
use super::subscribers::Subscribers;
use super::table::PartitionTable;
use super::transaction::{Durability, Transaction};
use crate::change::{PartitionId, Seqno};
use crate::log::{LeaseRefused, PartitionLog};
use crate::ready::block_on;
use crate::store_api::{BoxError, StoreError};
use crate::sync::{Arc, note};

/// A host's handle for writing to one partition.
///
/// The handle is cheap to clone, and stays valid across recovery, deletion and creation.
///
/// # Examples
///
/// A host stages an edit to learn its seqno, and commits both to its store.
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{BoxError, Durability, Edit, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// let partition = engine.partition(0)?;
/// let edit = Edit::put(b"tea", b"2");
/// partition.transact::<_, BoxError>(
///     |txn| Ok(edit.at(txn.stage(edit)?)),
///     |change| {
///         store.commit(partition.id(), &[change], Durability::Synced);
///         Ok(Durability::Synced)
///     },
/// )?;
/// assert_eq!(partition.high_seqno(), Seqno(1));
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Partition {
    table: Arc<PartitionTable>,
    log: PartitionLog,
    id: PartitionId,
}

impl Partition {
    pub(crate) fn new(
        table: &Arc<PartitionTable>,
        id: PartitionId,
    ) -> Result<Self, UnknownPartition> {
        table.check(id)?;
        let (log, table) = (PartitionLog::new(&table.log, id), Arc::clone(table));
        Ok(Self { table, log, id })
    }

    /// The partition's number.
    pub fn id(&self) -> PartitionId {
        self.id
    }

    /// Starts a transaction. Lock-free.
    ///
    /// The engine adds no lock: the host must order the writers of a partition, from this call
    /// until the transaction is resolved.
    ///
    /// # Errors
    ///
    /// If another transaction is under way, or the partition is not active.
    #[inline(always)]
    pub fn begin(&self) -> Result<Transaction<'_>, Unavailable> {
        Transaction::begin(&self.table, &self.log)
    }

    /// Runs a transaction in two steps, so that an error in either needs no care. Lock-free, but
    /// for what the two do.
    ///
    /// `stage` stages the changes, and gets the store's own transaction ready. If it fails or
    /// panics, the transaction is aborted. `commit` is given what `stage` returned, commits that to
    /// the store, and returns how durable it is. If that fails, it may have happened all the same,
    /// so the partition is fenced while the engine asks the store what it holds.
    ///
    /// # Errors
    ///
    /// As [`begin`](Self::begin), or as either step.
    pub fn transact<T, E: From<Unavailable>>(
        &self,
        stage: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
        commit: impl FnOnce(T) -> Result<Durability, E>,
    ) -> Result<(), E> {
        struct AbortOnDrop<'a>(Option<Transaction<'a>>);

        impl Drop for AbortOnDrop<'_> {
            fn drop(&mut self) {
                self.0.take().into_iter().for_each(Transaction::abort);
            }
        }

        let mut staging = AbortOnDrop(None);
        let staged = stage(staging.0.insert(self.begin()?))?;
        let transaction = staging.0.take().expect("it was put there above");
        transaction.publish(commit(staged)?);
        Ok(())
    }

    /// The last seqno published. Wait-free.
    pub fn high_seqno(&self) -> Seqno {
        self.table.head(self.id).high()
    }

    /// The durable watermark: the last seqno that will survive a crash. Lock-free.
    pub fn durable_seqno(&self) -> Seqno {
        self.table.watermark(self.id).1
    }

    /// Records how far the partition has been published. Take a sync point, sync the store, and
    /// then [report](SyncPoint::mark_durable) it. Lock-free, and safe during a transaction.
    pub fn sync_point(&self) -> SyncPoint {
        let (epoch, seqno) = self.table.within_epoch(self.id, |_, head| head.high());
        note(|| format!("takes a sync point at seqno {seqno}"));
        SyncPoint {
            partition: self.clone(),
            epoch,
            seqno,
        }
    }

    /// The role in which it acts, or `None` if it is out of service. Lock-free.
    pub(crate) fn role(&self) -> Option<crate::cluster::Role> {
        self.table.epoch(self.id).role()
    }

    pub(crate) fn subscribers(&self) -> &Subscribers {
        &self.table.subscribers
    }

    /// Returns the role, seqnos, topology and collections. Takes a lock that is only held briefly.
    pub fn info(&self) -> PartitionInfo {
        PartitionInfo::read(&self.table, self.id)
    }

    /// Whether a key has a prepare that was open at a restart or a promotion. Another copy may
    /// have committed that already, so the host should not serve reads of the key until this one
    /// has. Takes a lock that is only ever held briefly.
    pub fn has_inherited_prepare(&self, collection: u32, key: &[u8]) -> bool {
        let replication = self.table.replication(self.id).lock();
        replication.quorum.is_inherited(collection, key)
    }

    /// Blocks while the partition recovers from a dropped transaction. Release the host's write
    /// lock first: the thread that recovers may be waiting for it.
    ///
    /// # Errors
    ///
    /// [`Unavailable::Recovering`] if `timeout` passes first, or else why it is not active.
    pub fn wait_for_recovery(&self, timeout: Duration) -> Result<(), Unavailable> {
        let listener = Listener::new(self.table.count(), Visibility::Published);
        self.table.listeners.add(self.id, &listener);
        let outcome = block_on(Instant::now().checked_add(timeout), |waker| {
            // WAKE: the end of the recovery must wake us. Models: `dropped_transaction_recovers`.
            listener.ready.waker_slot.prepare_to_sleep(waker);
            while listener.ready.pop().is_some() {}
            match self.table.head(self.id).refusal() {
                None | Some(LeaseRefused::Busy) => Poll::Ready(Ok(())),
                Some(refused) => match self.table.unavailable(self.id, refused) {
                    Unavailable::Recovering { .. } => Poll::Pending,
                    other => Poll::Ready(Err(other)),
                },
            }
        });
        self.table.listeners.remove(self.id, &listener);
        outcome.unwrap_or(Err(Unavailable::Recovering { partition: self.id }))
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition")
            .field("id", &self.id)
            .field("high_seqno", &self.high_seqno())
            .finish_non_exhaustive()
    }
}

/// The end of a transaction that has been published, and that a sync will make durable.
///
/// A sync point is tied to its history, so reporting it late, after the partition has recovered or
/// has been deleted and created again, does nothing.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::Store as _;
/// use seqfeed::{Durability, Edit, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Buffered)?;
/// assert_eq!(partition.durable_seqno(), Seqno::ZERO);
///
/// let point = partition.sync_point();
/// assert_eq!(point.seqno(), Seqno(1));
/// match store.sync() {
///     Ok(()) => point.mark_durable(),
///     Err(cause) => point.mark_failed(cause),
/// }
/// assert_eq!(partition.durable_seqno(), Seqno(1));
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct SyncPoint {
    partition: Partition,
    epoch: Arc<Epoch>,
    seqno: Seqno,
}

impl SyncPoint {
    /// The partition's high seqno when this was taken.
    pub fn seqno(&self) -> Seqno {
        self.seqno
    }

    /// Raises the durable watermark to here, and wakes the subscribers that were waiting for it.
    /// Lock-free, from any thread, in any order.
    pub fn mark_durable(self) {
        let Partition { table, id, .. } = &self.partition;
        note(|| format!("marks seqno {} durable", self.seqno));
        table.mark_durable(*id, &self.epoch, self.seqno);
    }

    /// Reports that the sync has failed, so that subscribers do not wait for ever for what it
    /// should have covered. The durable watermark stops at once. The writer thread soon fences
    /// the partition, and its streams end with `cause`, until it is
    /// [reopened](crate::Engine::reopen_partition).
    ///
    /// Does nothing if all of that is durable already. Takes a lock that is only ever held briefly.
    pub fn mark_failed(self, cause: impl Into<BoxError>) {
        let (table, partition) = (&self.partition.table, self.partition.id);
        let cause = StoreError::Failed(cause.into().into());
        let mut replication = table.replication(partition).lock();
        let (current, durable) = table.watermark(partition);
        // A dropped transaction starts a new epoch before its recovery syncs the same pages again.
        let applies = match current.status {
            EpochStatus::Open => Arc::ptr_eq(&current, &self.epoch),
            EpochStatus::Recovering => current.has_the_history_of(&self.epoch),
            EpochStatus::Fenced(_) | EpochStatus::Absent => false,
        };
        if !applies || self.seqno <= durable {
            return;
        }
        // No later sync can undo this, since the system may have dropped the unwritten pages.
        table.head(partition).set_durable_limit(durable);
        replication.failed_sync = Some(cause);
        drop(replication);
        table.writer_queue.submit(move |table, store| {
            let cause = table.replication(partition).lock().failed_sync.clone();
            cause.inspect(|cause| lifecycle::fence(table, store, partition, cause));
        });
    }
}

impl fmt::Debug for SyncPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SyncPoint")
            .field("partition", &self.partition.id)
            .field("seqno", &self.seqno)
            .finish_non_exhaustive()
    }
}
