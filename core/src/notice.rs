//! Finding out that a subscriber has ignored the drop of a collection, or the deletion of a partition.
//!
//! Neither gives tombstones, so a subscriber that ignores one keeps keys that are gone. The event
//! that reports one carries a [`Notice`]. If the event is dropped and was never read, the notice
//! tells the subscription, whose next read fails. That happens only at the drop, because the event
//! may have been sent to another thread, which can read it at any time.

use crate::change::PartitionId;
use crate::sync::{Arc, Counter};

/// This bit tells a report from none. The partition is below it, and the collection below that.
const REPORTED: u64 = 1 << 63;

/// The last of one subscription's notices that was dropped unread.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unread(Arc<Counter>);

impl Unread {
    /// Takes its partition and its collection.
    #[inline]
    pub(crate) fn take(&self) -> Option<(PartitionId, Option<u32>)> {
        let report = Some(self.0.get()).filter(|&report| report != 0)?;
        self.0.set(0);
        // The default collection, whose id is zero, is never dropped.
        let collection = Some(report as u32).filter(|&id| id != 0);
        Some(((report >> 32) as PartitionId, collection))
    }
}

/// Says that keys which the subscriber may hold are gone.
#[derive(Debug)]
pub(crate) struct Notice {
    partition: PartitionId,
    /// `None` if the whole partition is gone.
    pub(crate) collection: Option<u32>,
    reads: Counter,
    unread: Option<Unread>,
}

impl Notice {
    pub(crate) fn new(partition: PartitionId, collection: Option<u32>) -> Self {
        Self {
            partition,
            collection,
            reads: Counter::default(),
            unread: None,
        }
    }

    pub(crate) fn report_to(&mut self, unread: &Unread) {
        self.unread = Some(unread.clone());
    }

    pub(crate) fn mark_read(&self) {
        self.reads.set(1);
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        if let (Some(unread), 0) = (&self.unread, self.reads.get()) {
            let collection = u64::from(self.collection.unwrap_or(0));
            (unread.0).set(REPORTED | u64::from(self.partition) << 32 | collection);
        }
    }
}
