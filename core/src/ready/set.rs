//! A ready queue of partition ids, with their flags and the worker's waker. A subscription, a DCP
//! consumer and the writer thread each wait on one. The parent module explains the protocol.

use super::{ItemsReady, Raised, WakerSlot};
use crate::change::PartitionId;
use crate::sync::ArrayQueue;

/// The partitions that may have work for one worker.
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

    /// Queues `partition`, after its work is published. It is lock-free, but for the waker.
    pub(crate) fn notify(&self, partition: PartitionId) {
        if self.flags[usize::from(partition)].raise() == Raised::MustQueue {
            let pushed = self.queue.push(partition);
            debug_assert!(pushed.is_ok(), "there is a slot for every id");
            // WAKE: this wakes the worker, which may be parked. Models: `publish_vs_sleep`.
            self.waker_slot.wake();
        }
    }

    /// This is only a hint, for a worker that spins.
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Returns the next partition to check. Its flag is already clear, so no later work is missed.
    pub(crate) fn pop(&self) -> Option<PartitionId> {
        let partition = self.queue.pop()?;
        self.flags[usize::from(partition)].clear();
        Some(partition)
    }
}
