//! What a producer tells its host.

use crate::change::PartitionId;
use crate::dcp::wire::StreamEndReason;

/// Something that a [`Producer`](super::Producer) has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProducerEvent {
    /// It has accepted a stream request.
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
        /// The true reason, which the peer may be given in an older form.
        reason: StreamEndReason,
    },
    /// A takeover has reached a step. The last one says how far a takeover got that was cut.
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
    /// The destination has caught up, and has been told to become pending.
    PendingSent,
    /// The source is dead, durably. It is sending the last of its changes.
    SourceFenced,
    /// The destination has them all, and has been told to become active.
    ActiveSent,
    /// It has answered. [`MoveStep::of`](crate::dcp::MoveStep::of) says whether it really is.
    ActiveAnswered,
}
