//! The errors that the host gets from writing to a partition, or from changing one.

use std::error::Error;
use std::sync::Arc;

use crate::change::{FIRST_COLLECTION, PartitionId, Seqno, TooLarge};
use crate::cluster::{Role, RoleError};
use crate::engine_records::{MAX_COLLECTION_NAME_BYTES, MAX_COLLECTIONS};
use crate::store_api::{StoreError, with_causes};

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
    #[non_exhaustive]
    Busy {
        /// The partition.
        partition: PartitionId,
    },
    /// A transaction was dropped unresolved, and the engine is asking the store what happened.
    #[error("partition {partition} is recovering from a dropped transaction; wait for it")]
    #[non_exhaustive]
    Recovering {
        /// The partition.
        partition: PartitionId,
    },
    /// The store has failed, so the engine does not know what the partition holds.
    #[error("partition {partition} is fenced until you mend the store and reopen the partition")]
    #[non_exhaustive]
    Fenced {
        /// The partition.
        partition: PartitionId,
        /// How the store failed.
        #[source]
        cause: StoreError,
    },
    /// The partition was deleted, or has not been created.
    #[error("partition {partition} does not exist; create it first")]
    #[non_exhaustive]
    Absent {
        /// The partition.
        partition: PartitionId,
    },
    /// Another copy is the active one, or none is.
    #[error("partition {partition} is {role}, not active; write to its active copy")]
    #[non_exhaustive]
    NotActive {
        /// The partition.
        partition: PartitionId,
        /// This copy's role.
        role: Role,
    },
    /// The partition was opened with replicas, one of which may have taken its place by now.
    #[error(
        "partition {partition} has replicas, and waits for its role; check that no other copy was promoted, and then set it"
    )]
    #[non_exhaustive]
    Unconfirmed {
        /// The partition.
        partition: PartitionId,
    },
    /// The engine has been closed.
    #[error("the engine is closed")]
    Closed,
}

/// A change was refused. The transaction is unchanged, and must still be resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StageError {
    /// The key or the value is too long.
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    /// The key has a synchronous write that is neither committed nor aborted yet.
    #[error("the key has a synchronous write open; try again once that is over")]
    SyncWriteInProgress,
    /// The edit is in this collection, which has been dropped.
    #[error("collection {0} has been dropped")]
    CollectionDropped(u32),
    /// The store [lists its collections](crate::Store::collections), and the partition has not
    /// announced this one.
    #[error("collection {0} has not been announced in the partition; create it first")]
    UnknownCollection(u32),
    /// The collection is one of 1 to 7.
    #[error("collection {0} is reserved; use 0, or {FIRST_COLLECTION} and up")]
    ReservedCollection(u32),
    /// The seqno does not rise, or is [`Seqno::MAX`].
    #[error("seqno {seqno} must be above {last} and below {}", Seqno::MAX)]
    SeqnoOutOfOrder {
        /// The seqno of the refused change.
        seqno: Seqno,
        /// The seqno before it.
        last: Seqno,
    },
}

/// A synchronous write was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PrepareError {
    /// There is no such partition number.
    #[error(transparent)]
    Unknown(#[from] UnknownPartition),
    /// The partition is not active.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The edit is one that a transaction would refuse too.
    #[error(transparent)]
    Stage(#[from] StageError),
    /// The partition has no topology, or one with too many vacancies.
    #[error("no majority is possible; set a topology of 1 to 4 nodes, most of them present")]
    Impossible,
    /// The partition has 4,096 open prepares, or 64 MiB of them.
    #[error("the partition has too many synchronous writes open; wait for some of them")]
    TooMany,
    /// The transaction by itself has over 4,096 keys, or over 64 MiB of keys and values.
    #[error("a synchronous transaction has at most 4,096 keys and 64 MiB; split it")]
    TransactionTooLarge,
    /// The store's [check](crate::Writer::check_prepare) gave this error. That of an adapter or a map
    /// is a [`Conflict`](crate::stores::map::Conflict), unless it could not read.
    #[error("the store has refused the write")]
    Refused(#[source] Arc<dyn Error + Send + Sync>),
    /// The store failed. If that was in its commit, the write may still take effect.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A collection could not be created or dropped. Unless the store failed, no partition has changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CollectionError {
    /// The id is below 8.
    #[error("collection {0} is reserved; ids start at {FIRST_COLLECTION}")]
    Reserved(u32),
    /// The name is empty or too long.
    #[error("a collection's name has 1 to {MAX_COLLECTION_NAME_BYTES} bytes")]
    Name,
    /// The id has another name, or has been dropped.
    #[error("collection {0} has been used; take a new id")]
    Used(u32),
    /// A partition has had 4,096 collections.
    #[error("a partition can have {MAX_COLLECTIONS} collections, dropped ones included")]
    TooMany,
    /// One of the collection's keys has an open prepare.
    #[error("collection {0} has a synchronous write open; wait for it")]
    SyncWriteInProgress(u32),
    /// A partition was in use.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A partition could not be changed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// There is no such partition number.
    #[error(transparent)]
    Unknown(#[from] UnknownPartition),
    /// The partition is not in a state that allows the change. Nothing has changed.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The partition to be created is there already.
    #[error("partition {0} exists already")]
    Exists(PartitionId),
    /// The replica to be promoted is not [whole](super::PartitionInfo::is_whole).
    #[error("partition {0} lacks changes that it should have; promote another, or accept the loss")]
    WouldLose(PartitionId),
    /// The change would put the partition's writes at risk. Nothing has changed.
    #[error("cannot change partition {partition}")]
    #[non_exhaustive]
    Refused {
        /// The partition.
        partition: PartitionId,
        /// Why the change was refused.
        #[source]
        cause: RoleError,
    },
    /// The destination of the move to be undone is active already.
    #[error("partition {0} is active at its destination; finish the move instead")]
    Active(PartitionId),
    /// The store failed. If that has left the partition in doubt, it is fenced until it is
    /// reopened.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl AdminError {
    pub(crate) fn refused(partition: PartitionId, cause: RoleError) -> Self {
        match cause {
            RoleError::Incomplete => Self::WouldLose(partition),
            cause => Self::Refused { partition, cause },
        }
    }
}

impl From<AdminError> for RoleError {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Refused { cause, .. } => cause,
            AdminError::WouldLose(_) => Self::Incomplete,
            other => Self::Node(with_causes(&other)),
        }
    }
}
