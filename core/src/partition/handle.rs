//! A host's handles on one partition.

use std::fmt;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::epoch::{Epoch, Visibility};
use super::error::{Unavailable, UnknownPartition};
use super::info::PartitionInfo;
use super::table::{Listener, PartitionTable};
use super::transaction::{Durability, Transaction};
use crate::change::{PartitionId, Seqno};
use crate::log::PartitionLog;
use crate::ready::block_on;
use crate::store_api::{BoxError, StoreError};
use crate::sync::Arc;

/// A host's handle for writing to one partition.
///
/// It is cheap to clone, and stays valid across recovery, deletion and creation.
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

    /// Its number.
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

    /// Runs a transaction in two steps, so that an error in either needs no care. Lock-free, but for
    /// what the two do.
    ///
    /// `stage` stages the changes, and gets the store's own transaction ready. If it fails or
    /// panics, the transaction is aborted. `commit` is given what `stage` returned, commits that to
    /// the store, and says how durable it is. If that fails, it may have happened all the same, so
    /// the partition is fenced while the engine asks the store what it holds.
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

    /// Notes how far the partition has been published. Take one, sync the store, and then
    /// [report](SyncPoint::mark_durable) it. Lock-free, and safe during a transaction.
    pub fn sync_point(&self) -> SyncPoint {
        let (epoch, seqno) = self.table.within_epoch(self.id, |_, head| head.high());
        SyncPoint {
            partition: self.clone(),
            epoch,
            seqno,
        }
    }

    /// Its role, seqnos, topology and collections. Takes a lock that is only ever held briefly.
    pub fn info(&self) -> PartitionInfo {
        self.table.info(self.id)
    }

    /// Whether a key has a prepare that was open at a restart or a promotion. Another copy may
    /// have committed that already, so the host should not serve reads of the key until this one
    /// has. Takes a lock that is only ever held briefly.
    pub fn has_inherited_prepare(&self, collection: u32, key: &[u8]) -> bool {
        self.table
            .replication(self.id)
            .quorum
            .is_inherited(collection, key)
    }

    /// Blocks while the partition recovers from a dropped transaction. Let go of the host's write
    /// lock first: the thread that recovers may be waiting for it.
    ///
    /// # Errors
    ///
    /// [`Unavailable::Recovering`] if `timeout` passes first, or else why it is not active.
    pub fn wait_for_recovery(&self, timeout: Duration) -> Result<(), Unavailable> {
        let listener = Listener::new(self.table.count(), Visibility::Published);
        self.table.listen(self.id, &listener);
        let outcome = block_on(Instant::now().checked_add(timeout), |waker| {
            // WAKE: asks to hear how it ends. Models: `dropped_transaction_recovers`.
            listener.ready.waker_slot.prepare_to_sleep(waker);
            while listener.ready.pop().is_some() {}
            match self.table.check_active(self.id) {
                Err(Unavailable::Recovering { .. }) => Poll::Pending,
                settled => Poll::Ready(settled),
            }
        });
        self.table.stop_listening(self.id, &listener);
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
/// It is tied to its history, so reporting it late, after the partition has recovered or has been
/// deleted and created again, does nothing.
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
        table.mark_durable(*id, &self.epoch, self.seqno);
    }

    /// Reports that the sync has failed, so that subscribers do not wait for ever for what it
    /// should have covered. The durable watermark stops at once. The engine's thread soon fences
    /// the partition, and its streams end with `cause`, until it is
    /// [reopened](crate::Engine::reopen_partition).
    ///
    /// Does nothing if all of that is durable already. Takes a lock that is only ever held briefly.
    pub fn mark_failed(self, cause: impl Into<BoxError>) {
        let Partition { table, id, .. } = &self.partition;
        let cause = StoreError::Failed(cause.into().into());
        table.mark_failed(*id, &self.epoch, self.seqno, cause);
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
