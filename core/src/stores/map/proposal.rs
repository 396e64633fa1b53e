//! What a host's transaction keeps in case it ends in a synchronous commit, with `commit_with`: the
//! engine's write lock, and a copy of its edits. `recorder` calls it.
//!
//! Such a commit discards what the transaction has written to the map, and hands the edits to the
//! engine as prepares. No lock is released in between, so all that it has read is still true. The
//! edits are copied only while such a commit is possible, which needs them all in one partition
//! whose topology allows a majority.

use super::commit::WriteLock;
use super::updates::EngineWriter;
use crate::change::{Change, Entry, EntryKind, PartitionId};
use crate::durability::{Requirement, SyncWrite};
use crate::engine_records::MAX_OPEN_PREPARE_BYTES;
use crate::log::record::{self, RecordReader};
use crate::partition::{EngineLock, PrepareError};

/// This leaves room for the headers of the most edits that the engine takes.
const MAX_COPIED_BYTES: usize = MAX_OPEN_PREPARE_BYTES + (1 << 20);

/// A transaction could not be committed synchronously. It has been aborted, and none of it is
/// written, unless the [store failed](PrepareError::Store).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyncCommitError {
    /// The transaction has written to more than one partition.
    #[error(
        "a synchronous transaction has one partition, and this has keys in {first} and {second}; \
         keep them together with `partition_by`"
    )]
    #[non_exhaustive]
    ManyPartitions {
        /// The partition that it wrote to first.
        first: PartitionId,
        /// Another that it wrote to.
        second: PartitionId,
    },
    /// The transaction has written to this table, which no replica gets. On redb, opening it counts.
    #[error("table {0:?} is not fed, so a synchronous transaction cannot write to it")]
    Unfed(String),
    /// An earlier failure left the transaction half done.
    #[error("an earlier operation in the transaction failed; begin another")]
    Poisoned,
    /// The engine has refused the transaction, or the store has failed.
    #[error(transparent)]
    Prepare(#[from] PrepareError),
}

pub(super) struct Proposal<'a> {
    partition: Option<PartitionId>,
    /// The edits as log records, or why they cannot be committed synchronously.
    edits: Result<Vec<u8>, SyncCommitError>,
    pub(super) engine_lock: EngineLock<'a>,
}

impl<'a> Proposal<'a> {
    pub(super) fn new(engine_lock: EngineLock<'a>) -> Self {
        Self {
            partition: None,
            edits: Ok(Vec::new()),
            engine_lock,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, partition: PartitionId, change: Change<'_>) {
        match self.partition.replace(partition) {
            None if self.edits.is_ok() && !self.engine_lock.allows_a_majority(partition) => {
                self.edits = Err(PrepareError::Impossible.into());
            }
            // The transaction's own faults are reported first, since no topology would mend them.
            Some(first) if first != partition && !self.has_own_fault() => {
                let second = partition;
                self.edits = Err(SyncCommitError::ManyPartitions { first, second });
            }
            _ => {}
        }
        if let Ok(records) = &mut self.edits {
            let entry = Entry::new(change, EntryKind::Plain);
            match records.len() + record::encoded_len(&entry) <= MAX_COPIED_BYTES {
                true => record::append(&entry, records),
                false => self.edits = Err(PrepareError::TransactionTooLarge.into()),
            }
        }
    }

    pub(super) fn note_unfed(&mut self, table: &str) {
        if !self.has_own_fault() {
            self.edits = Err(SyncCommitError::Unfed(table.to_owned()));
        }
    }

    #[inline]
    fn has_own_fault(&self) -> bool {
        !matches!(self.edits, Ok(_) | Err(SyncCommitError::Prepare(_)))
    }

    /// Stores the prepares. The transaction must have been aborted in the map and in the engine.
    pub(super) fn prepare(
        self,
        lock: WriteLock<'a>,
        requirement: Requirement,
    ) -> Result<SyncWrite, SyncCommitError> {
        let records = self.edits?;
        let Some(partition) = self.partition else {
            return Ok(SyncWrite::empty());
        };
        let edits = Vec::from_iter(RecordReader(&records).map(|entry| entry.change.edit));
        let mut prepares = (self.engine_lock).into_prepares(Box::new(EngineWriter(lock)));
        let write = prepares.add_transaction(partition, &edits, requirement)?;
        prepares.commit().map_err(PrepareError::Store)?;
        Ok(write)
    }
}
