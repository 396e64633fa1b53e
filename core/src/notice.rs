//! Detects that a subscriber has ignored the drop of a collection, or the deletion of a partition.
//!
//! Neither leaves tombstones, so a subscriber that ignores one keeps keys that are gone. The event
//! that reports one carries a [`DiscardNotice`]. A notice that is dropped unread records that in
//! the subscription's [`UnreadNotice`], and the next read fails. The check waits for the drop,
//! because the event may have been sent to another thread, which can read it at any time.

use crate::change::PartitionId;
use crate::sync::{Arc, Counter};

/// This bit makes a report nonzero. The partition is at bit 32, and the collection at bit 0.
const REPORTED: u64 = 1 << 63;

/// The last of one subscription's notices that was dropped unread.
#[derive(Clone, Debug, Default)]
pub(crate) struct UnreadNotice(Arc<Counter>);

impl UnreadNotice {
    /// Takes the notice's partition and collection, if a notice was dropped unread.
    #[inline]
    pub(crate) fn take(&self) -> Option<(PartitionId, Option<u32>)> {
        let report = self.0.get();
        if report == 0 {
            return None;
        }
        self.0.set(0);
        // The default collection, whose id is zero, is never dropped.
        let collection = Some(report as u32).filter(|&id| id != 0);
        Some(((report >> 32) as PartitionId, collection))
    }
}

/// A notice that the subscriber must discard keys, because their collection or partition is gone.
#[derive(Debug)]
pub(crate) struct DiscardNotice {
    partition: PartitionId,
    /// This is `None` if the whole partition is gone.
    pub(crate) collection: Option<u32>,
    reads: Counter,
    unread: Option<UnreadNotice>,
}

impl DiscardNotice {
    pub(crate) fn new(partition: PartitionId, collection: Option<u32>) -> Self {
        Self {
            partition,
            collection,
            reads: Counter::default(),
            unread: None,
        }
    }

    pub(crate) fn report_to(&mut self, unread: &UnreadNotice) {
        self.unread = Some(unread.clone());
    }

    pub(crate) fn mark_read(&self) {
        self.reads.set(1);
    }
}

impl Drop for DiscardNotice {
    fn drop(&mut self) {
        if let (Some(unread), 0) = (&self.unread, self.reads.get()) {
            let collection = u64::from(self.collection.unwrap_or(0));
            (unread.0).set(REPORTED | u64::from(self.partition) << 32 | collection);
        }
    }
}
