//! The events that a host reads from `Producer::next_event`.

use crate::change::PartitionId;
use crate::dcp::wire::StreamEndReason;

/// Something that a [`Producer`](super::Producer) has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProducerEvent {
    /// The producer has accepted a stream request.
    #[non_exhaustive]
    StreamStarted {
        /// The partition.
        partition: PartitionId,
    },
    /// A stream is over.
    #[non_exhaustive]
    StreamEnded {
        /// The partition.
        partition: PartitionId,
        /// The true reason. The peer is sent `STATE_CHANGED` in place of `ROLLBACK`.
        reason: StreamEndReason,
    },
    /// A takeover has reached a step. The last such event shows how far an interrupted one got.
    #[non_exhaustive]
    Takeover {
        /// The partition.
        partition: PartitionId,
        /// The step.
        step: TakeoverStep,
    },
}

/// How far the source of a takeover has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum TakeoverStep {
    /// The destination has caught up, and has been asked to become pending.
    PendingSent,
    /// The source is dead, durably. It is sending the last of its changes.
    SourceFenced,
    /// The destination has every change, and has been asked to become active.
    ActiveSent,
    /// The destination has replied. [`MoveStep::of`](crate::dcp::MoveStep::of) shows if it is
    /// active.
    ActiveAnswered,
}
