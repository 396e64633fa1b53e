//! The memory budget: a fixed ring of slots, recycled oldest first.
//!
//! A hand goes round the ring. A writer that needs a segment advances it until it can claim a
//! slot, whichever partition's that was. There is no free list for a stalled thread to hold up.

use super::buffer::Buffer;
use super::head::LogHead;
use super::segment::{Claimed, MAX_SLOTS, Pin, Segment, SegmentId};
use crate::change::PartitionId;
use crate::sync::{Arc, Counter};

const MIN_SEGMENT_BYTES: usize = 1 << 10;
const MAX_SEGMENT_BYTES: usize = 256 << 10;

pub(crate) const MIN_BUDGET_BYTES_PER_PARTITION: usize = 2 * MIN_SEGMENT_BYTES;
pub(crate) const MAX_BUDGET_BYTES: u64 = MAX_SLOTS as u64 * MAX_SEGMENT_BYTES as u64;

/// One lap to take open segments from idle partitions, one to age them, one to claim.
const LAPS: usize = 3;

#[derive(Debug)]
pub(super) struct Pool {
    segments: Box<[Segment]>,
    segment_bytes: usize,
    hand: Counter,
    allocated_bytes: Counter,
}

impl Pool {
    /// Buffers are allocated on first use.
    pub(super) fn new(partitions: u16, budget_bytes: usize) -> Self {
        // Small enough that half-filled open segments waste little of the budget.
        let share = budget_bytes / (4 * usize::from(partitions)).max(64);
        let segment_bytes = 1 << share.clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES).ilog2();
        let slots = budget_bytes / segment_bytes;
        assert!((1..=MAX_SLOTS).contains(&slots), "open checks the budget");
        Self {
            segments: (0..slots).map(|_| Segment::new()).collect(),
            segment_bytes,
            hand: Counter::default(),
            allocated_bytes: Counter::default(),
        }
    }

    pub(super) fn segment_bytes(&self) -> usize {
        self.segment_bytes
    }

    pub(super) fn budget_bytes(&self) -> usize {
        self.segments.len() * self.segment_bytes
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        self.allocated_bytes.get()
    }

    #[inline]
    pub(super) fn segment(&self, slot: usize) -> &Segment {
        &self.segments[slot]
    }

    pub(super) fn pin(&self, id: SegmentId) -> Option<Pin<'_>> {
        self.segment(id.slot()).pin(id)
    }

    /// The size of the segment for a record. One that fits no ordinary segment gets its own.
    pub(super) fn capacity_for(&self, record_bytes: usize) -> usize {
        record_bytes.next_multiple_of(self.segment_bytes)
    }

    /// A slot with a buffer of `capacity` bytes, or `None` if too much is pinned. Never waits.
    pub(super) fn claim(&self, capacity: usize, heads: &[Arc<LogHead>]) -> Option<Claimed<'_>> {
        (0..LAPS * self.segments.len()).find_map(|_| {
            let tick = self.hand.add(1);
            let slot = (tick % self.segments.len() as u64) as usize;
            let segment = self.segment(slot);
            if segment.is_pinned() {
                self.retire(heads[usize::from(segment.owner())].surrender(self, slot)?);
                return None;
            }
            if segment.is_kept_at(tick) {
                return None;
            }
            let mut claimed = segment.claim(slot)?;
            (claimed.capacity() == capacity || self.reallocate(&mut claimed, capacity))
                .then_some(claimed)
        })
    }

    /// Lets go of a segment that was being written. However long ago it was started, its last
    /// records may be new, so readers get half a lap to fetch them.
    pub(super) fn retire(&self, pin: Pin<'_>) {
        pin.keep_until(self.hand.get() + self.segments.len() as u64 / 2);
    }

    /// Frees the unpinned segments of `partition`. The hand finds the others in time.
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
    fn reallocate(&self, claimed: &mut Claimed<'_>, capacity: usize) -> bool {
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

    fn free(&self, claimed: &mut Claimed<'_>) {
        let capacity = claimed.capacity();
        claimed.set_buffer(Buffer::empty());
        self.allocated_bytes.sub(capacity as u64);
    }
}
