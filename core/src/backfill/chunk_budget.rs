//! Limits the memory of chunks that the backfill threads have read and no stream has taken yet.
//!
//! Chunks shrink as the chunk budget fills, and once it is full no scan reads ahead of its reader.
//! A chunk that a reader waits for is never refused, since that reader would then wait for other
//! subscribers. So each subscription can exceed the budget by one chunk.

use crate::sync::{Arc, Counter};

const MAX_CHUNK_BYTES: usize = 256 << 10;
/// A chunk shrinks no further than this, which still spreads the cost of a turn over many changes.
const SMALL_CHUNK_BYTES: usize = 8 << 10;
/// A chunk may take one of this many equal shares of the unused budget.
const SHARES: usize = 8;
/// Scans read ahead until this many bytes are waiting, however small the budget is.
const MIN_READ_AHEAD_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct ChunkBudget {
    bytes: usize,
    full_chunk_bytes: usize,
    waiting_bytes: Counter,
}

impl ChunkBudget {
    /// `budget_bytes` is the engine's whole memory budget.
    pub(super) fn new(budget_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            bytes: budget_bytes / 8,
            full_chunk_bytes: (budget_bytes / 256).clamp(256, MAX_CHUNK_BYTES),
            waiting_bytes: Counter::default(),
        })
    }

    /// Returns the size at which the next chunk is full.
    pub(super) fn chunk_bytes(&self) -> usize {
        let left = self.bytes.saturating_sub(self.waiting_bytes.get() as usize);
        (left / SHARES)
            .max(SMALL_CHUNK_BYTES)
            .min(self.full_chunk_bytes)
    }

    /// Whether a scan may read a chunk that its reader does not need yet.
    pub(super) fn allows_read_ahead(&self) -> bool {
        (self.waiting_bytes.get() as usize) < self.bytes.max(MIN_READ_AHEAD_BYTES)
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> ChunkCharge {
        self.waiting_bytes.add(bytes as u64);
        ChunkCharge {
            chunk_budget: Arc::clone(self),
            bytes,
        }
    }
}

/// One chunk's bytes, which count against the budget until this is dropped.
#[derive(Debug)]
pub(super) struct ChunkCharge {
    chunk_budget: Arc<ChunkBudget>,
    bytes: usize,
}

impl Drop for ChunkCharge {
    fn drop(&mut self) {
        self.chunk_budget.waiting_bytes.sub(self.bytes as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_shrink_while_others_wait_and_grow_again() {
        let chunk_budget = ChunkBudget::new(64 << 20);
        let waiting =
            Vec::from_iter((0..400).map(|_| chunk_budget.charge(chunk_budget.chunk_bytes())));
        assert_eq!(waiting[24].bytes, MAX_CHUNK_BYTES);
        assert_eq!(waiting[399].bytes, SMALL_CHUNK_BYTES);
        let sizes = waiting.iter().map(|charge| charge.bytes);
        let large_bytes: usize = sizes.filter(|&bytes| bytes > SMALL_CHUNK_BYTES).sum();
        assert!(large_bytes <= 8 << 20);

        drop(waiting);
        assert_eq!(chunk_budget.chunk_bytes(), MAX_CHUNK_BYTES);
    }
}
