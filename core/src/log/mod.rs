//! The in-memory log: recent changes of every partition, under one byte budget.
//!
//! The log is only a cache of the store, so any part of it may be missing. A partition's records
//! lie in a chain of segments with no change left out between its ends. Where a change could not
//! be kept, the chain breaks and a new one starts. A [`Cursor`] that cannot get from its place to
//! the next change says so, and its stream goes to the store.
//!
//! This is the engine's only `unsafe` code. The rules are in [`segment`].

#![allow(unsafe_code)]

mod append;
mod buffer;
mod cursor;
mod head;
mod pool;
mod prefetch;
pub(crate) mod record;
mod segment;
mod span;

pub(crate) use append::{Appender, PartitionLog};
pub(crate) use cursor::{Cursor, Read, ReadLimits};
pub(crate) use head::{ExclusiveLease, LeaseRefused, LogHead, WaitFlags};
pub(crate) use pool::{MAX_BUDGET_BYTES, MIN_BUDGET_BYTES_PER_PARTITION};
pub(crate) use span::{Pieces, PinAccount, Records};

use crate::change::PartitionId;
use crate::sync::{Arc, Counter};
use pool::Pool;

#[derive(Debug)]
pub(crate) struct Log {
    heads: Box<[Arc<LogHead>]>,
    pool: Pool,
    /// Bytes of segments that subscribers' batches keep from eviction, counted once per batch.
    pinned_bytes: Counter,
    /// Transactions that were published without their records.
    holes: Counter,
}

impl Log {
    /// Every partition starts empty and fenced.
    pub(crate) fn new(partitions: u16, budget_bytes: usize) -> Self {
        Self {
            heads: (0..partitions).map(LogHead::new).map(Arc::new).collect(),
            pool: Pool::new(partitions, budget_bytes),
            pinned_bytes: Counter::default(),
            holes: Counter::default(),
        }
    }

    #[inline]
    pub(crate) fn head(&self, partition: PartitionId) -> &LogHead {
        &self.heads[usize::from(partition)]
    }

    pub(crate) fn budget_bytes(&self) -> usize {
        self.pool.budget_bytes()
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.pool.allocated_bytes()
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes.get()
    }

    pub(crate) fn holes(&self) -> u64 {
        self.holes.get()
    }

    /// The most that one transaction may take, so that it cannot flush every other partition.
    fn transaction_limit_bytes(&self) -> usize {
        (self.budget_bytes() / 4).max(2 * self.pool.segment_bytes())
    }

    /// The most that one subscription's batches may pin.
    pub(crate) fn pin_limit_bytes(&self) -> usize {
        (self.budget_bytes() / 16).max(self.pool.segment_bytes())
    }
}
