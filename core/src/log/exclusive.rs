//! A partition's lease, held for an operation on the whole partition rather than for a transaction.
//! `partition` takes it for recovery, deletion, a rewind or a change of role. The holder may reset
//! the log, and may set or lift the fence, which keeps the host's transactions out.

use std::mem::ManuallyDrop;

use super::head::{LeaseRefused, LogHead};
use super::shared::Log;
use crate::change::{KeySet, PartitionId, Seqno};

/// Dropping this ends the lease.
#[derive(Debug)]
pub(crate) struct ExclusiveLease<'a> {
    log: &'a Log,
    head: &'a LogHead,
    fenced: bool,
    /// The slot on which the lease word had a pin when the lease was taken.
    slot: Option<usize>,
    was_reset: bool,
    reopen: bool,
}

impl Log {
    /// Takes the lease of a partition, fenced or not.
    pub(crate) fn lease_exclusively(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, LeaseRefused> {
        ExclusiveLease::new(self, self.head(partition), false)
    }

    /// Takes over the lease of a transaction that was dropped unresolved.
    pub(crate) fn take_abandoned_lease(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, LeaseRefused> {
        ExclusiveLease::new(self, self.head(partition), true)
    }
}

impl<'a> ExclusiveLease<'a> {
    fn new(log: &'a Log, head: &'a LogHead, abandoned: bool) -> Result<Self, LeaseRefused> {
        let (fenced, slot) = head.lease_exclusively(abandoned)?;
        Ok(Self {
            log,
            head,
            fenced,
            slot,
            was_reset: false,
            reopen: false,
        })
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// Keeps the host's transactions out after the lease ends.
    pub(crate) fn fence(&mut self) {
        self.head.fence();
        self.fenced = true;
    }

    /// Forgets every record, and restarts the log at `high`, which must be durable.
    pub(crate) fn reset_log(&mut self, high: Seqno) {
        if let Some(slot) = self.slot.filter(|_| !self.was_reset) {
            // SAFETY: rule 7: the pin came with the lease, and `was_reset` records that it is gone.
            let pin = unsafe { self.log.pool.segment(slot).assume_pinned() };
            drop(ManuallyDrop::into_inner(pin));
        }
        self.was_reset = true;
        self.head.set_tail(None);
        self.head.set_high(high, true);
    }

    /// Records that everything published is durable.
    pub(crate) fn mark_synced(&mut self) {
        self.head.set_high(self.head.high(), true);
    }

    pub(crate) fn set_locked_keys(&mut self, keys: KeySet) {
        // SAFETY: rule 6: we hold the lease.
        (self.head.state.0).with_mut(|state| unsafe { (*state).locked_keys = keys });
    }

    /// Frees the memory of the records that a reset has forgotten.
    pub(crate) fn free_segments(&self) {
        self.log.pool.free_partition(self.partition());
    }

    /// Ends the lease, and lets the host's transactions begin.
    pub(crate) fn unfence(mut self) {
        self.reopen = true;
    }
}

impl Drop for ExclusiveLease<'_> {
    fn drop(&mut self) {
        let unpinned_slot = self.slot.filter(|_| self.was_reset);
        (self.head).release_exclusive(self.fenced && self.reopen, unpinned_slot);
    }
}
