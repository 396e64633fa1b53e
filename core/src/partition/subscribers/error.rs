//! The error of every operation on a named subscriber.

use super::record::MAX_FILTER_BYTES;
use super::{MAX_SUBSCRIBER_NAME_BYTES, MAX_SUBSCRIBERS};
use crate::change::PartitionId;
use crate::partition::error::Unavailable;
use crate::store_api::StoreError;

/// A name could not be taken, acknowledged, saved or dropped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SubscriberError {
    /// The name is empty, is over 128 bytes, or has a control character.
    #[error(
        "a subscriber's name has 1 to {MAX_SUBSCRIBER_NAME_BYTES} bytes, and no control character"
    )]
    InvalidName,
    /// The filter is too long to be stored with the name.
    #[error(
        "a named subscriber's filter has at most {MAX_FILTER_BYTES} bytes, of key prefix and four for each collection"
    )]
    FilterTooLong,
    /// The engine, or one of the partitions, has [the most names](crate::MAX_SUBSCRIBERS) that it can.
    #[error("there are {MAX_SUBSCRIBERS} named subscribers already; drop one")]
    TooMany,
    /// Another reader holds this name.
    #[error("another reader holds the name {0:?}")]
    InUse(String),
    /// No subscriber has this name.
    #[error("there is no subscriber named {0:?}")]
    Unknown(String),
    /// The subscription has no name, so it has nothing to acknowledge.
    #[error("the subscription has no name; make it with `subscribe_as`")]
    Unnamed,
    /// The subscription has not delivered the position that was acknowledged in this partition.
    /// Nothing was recorded.
    #[error("the subscription has not reached that position in partition {0}")]
    NotDelivered(PartitionId),
    /// A partition is not active, or the engine is closed. Nothing was recorded.
    #[error("a name can be used only where its partitions are active")]
    Unavailable(#[from] Unavailable),
    /// The name is gone from the partitions that are active here, and stays in the others.
    #[error(
        "the name is dropped in any partition that is active here, and stays in the others; drop it on their active node too"
    )]
    Elsewhere(#[source] Unavailable),
    /// This replica of the topology has no stream, so its promotion would bring the name back.
    /// Nothing was dropped.
    #[error(
        "replica {0:?} is absent, and would keep the name; start it, or take it out of the topology"
    )]
    ReplicaAbsent(String),
    /// The name is dropped here, but a replica has not confirmed that. It will drop the name when it
    /// next follows this copy.
    #[error("the name is dropped here, but a replica may keep it until it connects again")]
    Unconfirmed,
    /// A new name that starts from now must first be saved by a majority of this partition's topology.
    /// Too few replicas have a stream, or the partition has changed meanwhile. The name was not created.
    #[error(
        "a majority of partition {0}'s topology must save a name that starts from now; start its replicas, and try again"
    )]
    NoMajority(PartitionId),
    /// The store could not save the names.
    #[error(transparent)]
    Store(#[from] StoreError),
}
