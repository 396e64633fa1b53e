//! Committing the prepares that a promotion has inherited, when no replica is left to vouch for them.

use super::error::AdminError;
use super::table::PartitionTable;
use crate::change::PartitionId;
use crate::store::{Store, guard};

impl PartitionTable {
    /// Whether it has one, in any role. Takes a lock that is only ever held briefly.
    pub(crate) fn has_topology(&self, partition: PartitionId) -> bool {
        self.board(partition).quorum.topology().is_some()
    }

    /// Does nothing to a partition with a topology, which commits them itself.
    pub(crate) fn commit_inherited(
        &self,
        store: &dyn Store,
        partition: PartitionId,
    ) -> Result<(), AdminError> {
        self.check(partition)?;
        let mut session = self.session(store)?;
        let epoch = self.active_epoch(partition)?;
        if self.has_topology(partition) {
            return Ok(());
        }
        let mut draft = session.draft(partition)?;
        for prepare in session.book(partition).ledger.prepares() {
            draft.add(|seqno| prepare.commit_at(seqno));
        }
        let high = draft.high;
        // A writer that still waits is told that its write is ambiguous, since no majority has it.
        let waiters =
            session.commit(Vec::from_iter((!draft.records.is_empty()).then_some(draft)))?;
        drop((session, waiters));
        guard(|| store.sync())?;
        self.mark_durable(partition, &epoch, high);
        Ok(())
    }
}
