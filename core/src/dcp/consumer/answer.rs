//! What a consumer does with each message of a stream, before it looks at the contents.

use crate::dcp::wire::{Opcode, Status};

/// The consumer's stream for the message's partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Situation {
    NoStream,
    /// There is one, live or not, but the message is from an earlier one.
    OtherOpaque,
    /// It has been closed, or has refused a message, and its end has not come.
    Dead,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// A marker, or anything with a seqno.
    Data,
    SetState,
    StreamEnd,
}

impl Message {
    pub(super) fn of(opcode: Opcode) -> Option<Self> {
        match opcode {
            Opcode::SNAPSHOT_MARKER
            | Opcode::MUTATION
            | Opcode::DELETION
            | Opcode::EXPIRATION
            | Opcode::SYSTEM_EVENT
            | Opcode::PREPARE
            | Opcode::COMMIT
            | Opcode::ABORT
            | Opcode::SEQNO_ADVANCED
            | Opcode::OSO_SNAPSHOT => Some(Self::Data),
            Opcode::SET_VBUCKET_STATE => Some(Self::SetState),
            Opcode::STREAM_END => Some(Self::StreamEnd),
            _ => None,
        }
    }
}

/// Whatever the answer, the message is credited to flow control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    /// Reply with this, and change nothing.
    Reply(Status),
    /// Accept it without a word, and change nothing.
    Ignore,
    Remove,
    Apply,
}

pub(super) fn no_stream(v7_statuses: bool) -> Status {
    if v7_statuses {
        Status::STREAM_NOT_FOUND
    } else {
        Status::KEY_ENOENT
    }
}

pub(super) fn answer(situation: Situation, message: Message, v7_statuses: bool) -> Answer {
    use Message::{Data, SetState, StreamEnd};
    let stale = if v7_statuses {
        Status::OPAQUE_NO_MATCH
    } else {
        Status::KEY_EEXISTS
    };
    match (situation, message) {
        (Situation::NoStream, Data | SetState | StreamEnd) => Answer::Reply(no_stream(v7_statuses)),
        // Not KEY_ENOENT, on which a producer would disconnect in the middle of a takeover.
        (Situation::OtherOpaque, Data | SetState) => Answer::Reply(stale),
        // The end of the stream that a takeover has replaced.
        (Situation::OtherOpaque, StreamEnd) => Answer::Ignore,
        // The controller closes this end first, so more can be on its way.
        (Situation::Dead, Data) => Answer::Ignore,
        (Situation::Dead, SetState) => Answer::Reply(Status::SUCCESS),
        (Situation::Dead | Situation::Live, StreamEnd) => Answer::Remove,
        (Situation::Live, Data | SetState) => Answer::Apply,
    }
}
