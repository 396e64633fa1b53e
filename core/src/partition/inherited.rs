//! Committing the prepares that a promotion has inherited, when no replica is left to vouch for them.

use super::error::AdminError;
use super::table::PartitionTable;
use crate::change::{OwnedEntry, PartitionId};
use crate::store_api::{Store, guard};

impl PartitionTable {
    /// Whether it has one, in any role. Takes a lock that is only ever held briefly.
    pub(crate) fn has_topology(&self, partition: PartitionId) -> bool {
        self.replication(partition).quorum.topology().is_some()
    }

    /// A prepare may be from before the store declared its limits. Its commit would fail for ever,
    /// so it is aborted.
    pub(super) fn can_hold(&self, prepare: &OwnedEntry) -> bool {
        self.limits.check(&prepare.entry().change.edit).is_ok()
    }

    /// Passes over a partition with a topology, which commits them itself.
    pub(crate) fn commit_inherited(
        &self,
        store: &dyn Store,
        partitions: &[PartitionId],
    ) -> Result<(), AdminError> {
        let mut write = self.begin_engine_write(store)?;
        let (mut drafts, mut ends) = (Vec::new(), Vec::new());
        for &partition in partitions {
            self.check(partition)?;
            let epoch = self.active_epoch(partition)?;
            if self.has_topology(partition) {
                continue;
            }
            let mut draft = write.draft(partition)?;
            for prepare in write.write_state(partition).engine_records.prepares() {
                draft.add(|seqno| match self.can_hold(prepare) {
                    true => prepare.commit_at(seqno),
                    false => prepare.abort_at(seqno),
                });
            }
            ends.push((partition, epoch, draft.high));
            drafts.extend((!draft.records.is_empty()).then_some(draft));
        }
        // A writer that still waits is told that its write is ambiguous, since no majority has it.
        let waiters = write.commit(drafts)?;
        drop((write, waiters));
        if !ends.is_empty() {
            guard(|| store.sync())?;
        }
        for (partition, epoch, high) in ends {
            self.mark_durable(partition, &epoch, high);
        }
        Ok(())
    }
}
