//! The memory budget: a fixed ring of slots, recycled oldest first, as in a CLOCK cache.
//!
//! A writer that needs a segment (see `rollover`) advances the clock hand until it can claim a
//! slot, whichever partition used that slot last. There is no free list for a stalled thread to
//! hold up. The buffers in the slots never add up to more than the budget.

use std::mem::ManuallyDrop;

use super::buffer::Buffer;
use super::head::LogHead;
use super::segment::{ClaimedSlot, MAX_SLOTS, Segment, SegmentId, SegmentPin};
use crate::change::PartitionId;
use crate::sync::{Arc, Counter};

const MIN_SEGMENT_BYTES: usize = 1 << 10;
const MAX_SEGMENT_BYTES: usize = 256 << 10;

pub(crate) const MIN_BUDGET_BYTES_PER_PARTITION: usize = 2 * MIN_SEGMENT_BYTES;
pub(crate) const MAX_BUDGET_BYTES: u64 = MAX_SLOTS as u64 * MAX_SEGMENT_BYTES as u64;

/// A claim may need one lap to unpin idle partitions' segments, one to age them, and one to evict.
const LAPS: usize = 3;

#[derive(Debug)]
pub(super) struct SegmentPool {
    segments: Box<[Segment]>,
    pub(super) segment_bytes: usize,
    /// Counts ticks, one for each slot that a claim has visited.
    hand: Counter,
    pub(super) allocated_bytes: Counter,
}

impl SegmentPool {
    /// Buffers are allocated on first use.
    pub(super) fn new(partitions: u16, budget_bytes: usize) -> Self {
        // Segments are small enough that half-filled open segments waste little of the budget.
        let share = budget_bytes / (4 * usize::from(partitions)).max(64);
        let segment_bytes = 1 << share.clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES).ilog2();
        let slots = budget_bytes / segment_bytes;
        assert!((1..=MAX_SLOTS).contains(&slots), "open checks the budget");
        Self {
            segments: (0..slots).map(|_| Segment::default()).collect(),
            segment_bytes,
            hand: Counter::default(),
            allocated_bytes: Counter::default(),
        }
    }

    pub(super) fn budget_bytes(&self) -> usize {
        self.segments.len() * self.segment_bytes
    }

    #[inline]
    pub(super) fn segment(&self, slot: usize) -> &Segment {
        &self.segments[slot]
    }

    pub(super) fn pin(&self, id: SegmentId) -> Option<SegmentPin<'_>> {
        self.segment(id.slot()).pin(id)
    }

    /// Returns the segment size for a record. A record that fits no ordinary segment gets its own.
    pub(super) fn capacity_for(&self, record_bytes: usize) -> usize {
        record_bytes.next_multiple_of(self.segment_bytes)
    }

    /// Claims a slot with a buffer of `capacity` bytes. Fails at once if too much is pinned.
    pub(super) fn claim(&self, capacity: usize, heads: &[Arc<LogHead>]) -> Option<ClaimedSlot<'_>> {
        for _ in 0..LAPS * self.segments.len() {
            let tick = self.hand.add(1);
            let slot = (tick % self.segments.len() as u64) as usize;
            let segment = self.segment(slot);
            if segment.is_pinned() {
                if heads[usize::from(segment.owner())].take_idle_pin(slot) {
                    // SAFETY: rule 7: `take_idle_pin` moved the lease word's pin to us.
                    self.retire(ManuallyDrop::into_inner(unsafe { segment.assume_pinned() }));
                }
            } else if !segment.is_kept_at(tick)
                && let Some(mut claimed) = segment.claim(slot)
                && (claimed.capacity() == capacity || self.reallocate(&mut claimed, capacity))
            {
                return Some(claimed);
            }
        }
        None
    }

    /// Unpins a segment that was being written. However long ago it was started, its last
    /// records may be new, so readers get half a lap to fetch them.
    pub(super) fn retire(&self, pin: SegmentPin<'_>) {
        pin.keep_until(self.hand.get() + self.segments.len() as u64 / 2);
    }

    /// Frees the unpinned segments of `partition`. The hand evicts the others later.
    pub(super) fn free_partition(&self, partition: PartitionId) {
        for (slot, segment) in self.segments.iter().enumerate() {
            if segment.owner() == partition
                && let Some(mut claimed) = segment.claim(slot)
            {
                self.free(&mut claimed);
            }
        }
    }

    /// On failure the slot is left empty, so a large request makes its room as the hand goes on.
    fn reallocate(&self, claimed: &mut ClaimedSlot<'_>, capacity: usize) -> bool {
        self.free(claimed);
        if !(self.allocated_bytes).add_within(capacity as u64, self.budget_bytes() as u64) {
            return false;
        }
        let Some(buffer) = Buffer::allocate(capacity) else {
            self.allocated_bytes.sub(capacity as u64);
            return false;
        };
        claimed.set_buffer(buffer);
        true
    }

    fn free(&self, claimed: &mut ClaimedSlot<'_>) {
        let capacity = claimed.capacity();
        claimed.set_buffer(Buffer::default());
        self.allocated_bytes.sub(capacity as u64);
    }
}
