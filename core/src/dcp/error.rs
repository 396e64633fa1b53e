//! The errors of producers and consumers: why one cannot be created, or why its connection must
//! close.

use std::time::Duration;

use super::wire::{FrameError, Opcode, Status};
use crate::subscription::SubscribeError;

/// Why a connection must be closed. A new connection can resume where this one stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Disconnect {
    /// The bytes are not frames.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The peer sent a message that this end never accepts.
    #[error("the peer sent {0:?}, which is not for this end of a connection")]
    Unexpected(Opcode),
    /// The peer broke this rule.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// The peer refused a message that the connection cannot do without.
    #[error("the peer answered {opcode:?} with {status:?}")]
    #[non_exhaustive]
    Refused {
        /// The message that the peer refused.
        opcode: Opcode,
        /// The status of the refusal.
        status: Status,
    },
    /// Nothing has arrived for this long, with noops on.
    #[error("the peer has sent nothing for {0:?}")]
    Silent(Duration),
    /// The peer keeps sending requests, and does not read the replies.
    #[error("the peer is not reading its replies")]
    NotReading,
    /// The store has named its [default collection](crate::Store::default_collection_name) since the
    /// replica connected, and the replica has another name for it.
    #[error("the peer keeps the default collection in a table of another name")]
    OtherDefaultCollection,
    /// The store has a new table, which the replica has not declared with its types. The replica
    /// hears which one when it connects again.
    #[error("the peer has not declared a new table with the types that it has here")]
    OtherTypes,
    /// The engine has been closed.
    #[error("the engine is closed")]
    EngineClosed,
}

/// A producer, a consumer, or something that drives one could not be created.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The engine is closed, or has too many subscriptions. A producer counts as one.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// A setting is out of range. The text names the setting.
    #[error("{0}")]
    Config(&'static str),
}

pub(crate) fn require<E>(condition: bool, otherwise: E) -> Result<(), E> {
    condition.then_some(()).ok_or(otherwise)
}
