//! The events that a host reads from `Consumer::next_event`, and the reasons why a stream fails.

use crate::change::{PartitionId, Seqno};
use crate::cluster::{Role, RoleError};
use crate::dcp::schema::SchemaMismatch;
use crate::dcp::wire::{Opcode, Status, StreamEndReason};
use crate::store_api::StoreError;

/// Something that has happened to one of a [`Consumer`](super::Consumer)'s streams.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ConsumerEvent {
    /// The producer has accepted the stream, and the replica has saved the producer's failover log.
    #[non_exhaustive]
    StreamStarted {
        /// The partition.
        partition: PartitionId,
    },
    /// The replica had changes that the producer lacks, or stale rows. It has rolled back, and
    /// requests again.
    #[non_exhaustive]
    RollingBack {
        /// The partition.
        partition: PartitionId,
        /// The highest seqno that the replica may keep.
        bound: Seqno,
    },
    /// A takeover has given the partition this role, durably.
    #[non_exhaustive]
    RoleChanged {
        /// The partition.
        partition: PartitionId,
        /// Pending, or active.
        role: Role,
    },
    /// The producer has ended the stream, and the store has every whole snapshot before the end.
    #[non_exhaustive]
    StreamEnded {
        /// The partition.
        partition: PartitionId,
        /// The reason that the producer gave.
        reason: StreamEndReason,
    },
    /// The stream applies nothing more. Add it again once the cause has passed.
    #[non_exhaustive]
    StreamFailed {
        /// The partition.
        partition: PartitionId,
        /// Why the stream failed.
        cause: StreamFailure,
    },
}

/// Why a consumer's stream could not start, or go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StreamFailure {
    /// The partition is not a replica, or has been given a role, deleted or recovered meanwhile.
    #[error("the partition is not a replica, or has changed under its stream")]
    NotAReplica,
    /// This consumer, or another, has a live stream for the partition.
    #[error("the partition has a stream already; close that first")]
    HasAStream,
    /// The consumer is [for a controller](super::Consumer::for_controller), which has not opened it.
    #[error(
        "the consumer has not been opened; wait for its controller, or use `Consumer::connect`"
    )]
    NotOpen,
    /// The producer refused the stream, or the consumer is too busy. After `ETMPFAIL`, retry later.
    #[error("the stream was refused with {0:?}")]
    Refused(Status),
    /// Following this source would put writes at risk, so the replica keeps what it has.
    #[error(transparent)]
    Guard(RoleError),
    /// The two ends keep [collection 0](crate::Store::default_collection_name) in tables of different
    /// names, so the source's rows would land in the wrong table. The replica keeps what it has.
    #[error(
        "the source's first table is {theirs:?}, and this replica's is {ours:?}; \
         start the replica again from an empty database, with the source's first table"
    )]
    #[non_exhaustive]
    OtherDefaultCollection {
        /// The replica's name for it.
        ours: String,
        /// The source's name for it.
        theirs: String,
    },
    /// The two ends have different partition rules, or different types for a table.
    #[error(transparent)]
    Schema(SchemaMismatch),
    /// The store has found rows that are not as the source sent them. The next stream fetches them.
    #[error(
        "some of the replica's rows differ from its history; add the stream again to fetch them"
    )]
    StaleKeys,
    /// The consumer had to refuse one of the producer's messages.
    #[error("{opcode:?} from the producer was refused with {status:?}")]
    #[non_exhaustive]
    BadMessage {
        /// The message.
        opcode: Opcode,
        /// The status that the consumer replied with.
        status: Status,
    },
    /// The replica's store failed.
    #[error(transparent)]
    Store(StoreError),
}
