//! A ready queue of partition ids.

use super::{ItemsReady, Raised, WakerSlot};
use crate::change::PartitionId;
use crate::sync::ArrayQueue;

/// Which partitions have work for one consumer.
///
/// An id is queued at most once and there is a slot for each, so a pusher never comes round to a
/// slot that a stalled thread still holds, which is the one case where `ArrayQueue::push` spins.
#[derive(Debug)]
pub(crate) struct ReadySet {
    flags: Box<[ItemsReady]>,
    queue: ArrayQueue<PartitionId>,
    pub(crate) waker_slot: WakerSlot,
}

impl ReadySet {
    pub(crate) fn new(partitions: u16) -> Self {
        Self {
            flags: (0..partitions).map(|_| ItemsReady::new()).collect(),
            queue: ArrayQueue::new(partitions.into()),
            waker_slot: WakerSlot::new(),
        }
    }

    /// Call after publishing the work. Lock-free, but for the consumer's waker.
    pub(crate) fn notify(&self, partition: PartitionId) {
        if self.flags[usize::from(partition)].raise() == Raised::MustQueue {
            let pushed = self.queue.push(partition);
            debug_assert!(pushed.is_ok(), "there is a slot for every id");
            // WAKE: the consumer may be parked. Models: `publish_vs_sleep`.
            self.waker_slot.wake();
        }
    }

    /// The next partition to look at. Its flag is already clear, so no later work is missed.
    pub(crate) fn pop(&self) -> Option<PartitionId> {
        let partition = self.queue.pop()?;
        self.flags[usize::from(partition)].clear();
        Some(partition)
    }
}
