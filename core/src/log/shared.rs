//! The [`Log`] that all of an engine's writers and readers share, with its statistics and limits.
//! The partition table creates it. The later files of this module add the operations on it.

use super::head::LogHead;
use super::pool::SegmentPool;
use crate::change::PartitionId;
use crate::sync::{Arc, Counter};

#[derive(Debug)]
pub(crate) struct Log {
    pub(super) heads: Box<[Arc<LogHead>]>,
    pub(super) pool: SegmentPool,
    /// Bytes of segments that subscribers' batches keep from eviction, counted once per batch.
    pub(super) pinned_bytes: Counter,
    /// How many transactions were published without their records.
    pub(super) holes: Counter,
}

impl Log {
    /// Every partition starts empty and fenced.
    pub(crate) fn new(partitions: u16, budget_bytes: usize) -> Self {
        Self {
            heads: (0..partitions).map(LogHead::new).map(Arc::new).collect(),
            pool: SegmentPool::new(partitions, budget_bytes),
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
        self.pool.allocated_bytes.get()
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes.get()
    }

    pub(crate) fn holes(&self) -> u64 {
        self.holes.get()
    }

    /// Limits one transaction, so that it cannot evict the records of every other partition.
    pub(super) fn transaction_limit_bytes(&self) -> usize {
        (self.budget_bytes() / 4).max(2 * self.pool.segment_bytes)
    }

    /// Limits what the batches of one subscription may pin.
    pub(crate) fn pin_limit_bytes(&self) -> usize {
        (self.budget_bytes() / 16).max(self.pool.segment_bytes)
    }
}
