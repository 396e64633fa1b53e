//! What can go wrong in writing to a partition, or in changing one.

use crate::change::{PartitionId, Seqno, TooLarge};
use crate::store::StoreError;

/// The engine was not opened with so many partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no partition {partition}: the engine has {count}, numbered from 0")]
#[non_exhaustive]
pub struct UnknownPartition {
    /// The partition asked for.
    pub partition: PartitionId,
    /// How many the engine has.
    pub count: u16,
}

/// Why a partition takes no transaction at the moment.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// Another transaction, or a change to the whole partition, is under way.
    #[error("partition {partition} is in use; the host must order its writers")]
    Busy {
        /// The partition.
        partition: PartitionId,
    },
    /// A transaction was dropped unresolved, and the engine is asking the store what happened.
    #[error("partition {partition} is recovering from a dropped transaction; wait for it")]
    Recovering {
        /// The partition.
        partition: PartitionId,
    },
    /// The store could not say what the partition holds.
    #[error("partition {partition} is fenced until it is reopened, because {cause}")]
    Fenced {
        /// The partition.
        partition: PartitionId,
        /// What the store did.
        cause: StoreError,
    },
    /// The partition was deleted, or has not been created.
    #[error("partition {partition} does not exist; create it first")]
    Absent {
        /// The partition.
        partition: PartitionId,
    },
    /// The engine has been closed.
    #[error("the engine is closed")]
    Closed,
}

/// A change was refused. The transaction is as it was, and must still be resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StageError {
    /// The key or the value is too long.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The seqno does not rise, or is [`Seqno::MAX`].
    #[error("seqno {seqno} must be above {last} and below {}", Seqno::MAX)]
    SeqnoOutOfOrder {
        /// The seqno of the refused change.
        seqno: Seqno,
        /// The seqno before it.
        last: Seqno,
    },
}

/// A seqno was called durable before it was published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("seqno {seqno} cannot be durable: the last one published is {high}")]
#[non_exhaustive]
pub struct NotPublished {
    /// The seqno given.
    pub seqno: Seqno,
    /// The partition's high seqno.
    pub high: Seqno,
}

/// A partition could not be created, deleted, reopened or purged.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// There is no such partition number.
    #[error(transparent)]
    Unknown(#[from] UnknownPartition),
    /// The partition is in no state for it. Nothing has changed.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The partition to be created is there already.
    #[error("partition {0} exists already")]
    Exists(PartitionId),
    /// The store failed. Unless this was a purge, the partition is fenced until it is reopened.
    #[error(transparent)]
    Store(#[from] StoreError),
}
