//! Partitions: transactions, the durable watermark, and who to wake.

mod epoch;
mod error;
mod lifecycle;
mod saved;
mod table;
mod transaction;

pub(crate) use epoch::{Epoch, Status, Visibility};
pub use error::{AdminError, NotPublished, StageError, Unavailable, UnknownPartition};
pub(crate) use lifecycle::LoadError;
pub(crate) use table::{Listener, PartitionTable};
pub use transaction::{Durability, Transaction};

use std::fmt;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::change::{PartitionId, Seqno};
use crate::history::Branch;
use crate::ready::block_on;
use crate::sync::Arc;

/// A host's handle for writing to one partition.
///
/// It is cheap to clone, and stays valid across recovery, deletion and creation.
#[derive(Clone)]
pub struct Partition {
    table: Arc<PartitionTable>,
    id: PartitionId,
}

impl Partition {
    pub(crate) fn new(
        table: &Arc<PartitionTable>,
        id: PartitionId,
    ) -> Result<Self, UnknownPartition> {
        table.check(id)?;
        let table = Arc::clone(table);
        Ok(Self { table, id })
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
        Transaction::begin(&self.table, self.id)
    }

    /// The last seqno published. Wait-free.
    pub fn high_seqno(&self) -> Seqno {
        self.table.head(self.id).high()
    }

    /// The durable watermark: the last seqno that will survive a crash. Lock-free.
    pub fn durable_seqno(&self) -> Seqno {
        self.table.watermark(self.id).1
    }

    /// Raises the durable watermark, and wakes the subscribers that were waiting for it.
    /// Lock-free, and safe to call from any thread while a transaction is under way.
    ///
    /// Read [`high_seqno`](Self::high_seqno), sync the store, then pass that seqno here. A seqno
    /// inside a transaction releases none of that transaction, and a lower one changes nothing.
    ///
    /// # Errors
    ///
    /// If `seqno` has not been published.
    pub fn mark_durable(&self, seqno: Seqno) -> Result<(), NotPublished> {
        self.table.mark_durable(self.id, seqno)
    }

    /// The failover log, newest branch first. Empty if the partition does not exist. Lock-free.
    pub fn failover_log(&self) -> Vec<Branch> {
        self.table.epoch(self.id).failover.branches().to_vec()
    }

    /// Blocks while the partition recovers from a dropped transaction.
    ///
    /// # Errors
    ///
    /// [`Unavailable::Recovering`] if `timeout` passes first, or else why it is not active.
    pub fn wait_for_recovery(&self, timeout: Duration) -> Result<(), Unavailable> {
        let listener = Listener::new(self.table.count(), Visibility::Published);
        self.table.listen(self.id, &listener);
        let outcome = block_on(Instant::now().checked_add(timeout), |waker| {
            // WAKE: asks to hear how it ends. Models: `dropped_transaction_recovers`.
            listener.ready.sleeper.prepare_to_sleep(waker);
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
