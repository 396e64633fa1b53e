//! What a producer does about each response that it can get.

use crate::dcp::wire::{Opcode, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reaction {
    Ignore,
    /// It must answer the last noop.
    CheckNoop,
    /// A takeover with this opaque may go on.
    Acknowledge,
    /// A live stream with this opaque ends, since nothing may be sent past a hole.
    EndStream,
    Disconnect,
}

#[derive(Clone, Copy)]
enum Sent {
    /// A mutation, deletion, expiration, system event or seqno advanced.
    Plain,
    /// A prepare, commit or abort.
    Synchronous,
    /// A snapshot marker or a set-state.
    Acknowledged,
    StreamEnd,
    Noop,
    Never,
}

#[derive(Clone, Copy)]
enum Answer {
    Success,
    /// The peer has lost track of a synchronous write, or cannot make sense of one.
    NotFoundOrInvalid,
    /// Among them, `KEY_EEXISTS` for a stale opaque, `ETMPFAIL` and `ENOMEM`.
    Other,
}

pub(super) fn reaction(opcode: Opcode, status: Status) -> Reaction {
    let sent = match opcode {
        Opcode::MUTATION
        | Opcode::DELETION
        | Opcode::EXPIRATION
        | Opcode::SYSTEM_EVENT
        | Opcode::SEQNO_ADVANCED => Sent::Plain,
        Opcode::PREPARE | Opcode::COMMIT | Opcode::ABORT => Sent::Synchronous,
        Opcode::SNAPSHOT_MARKER | Opcode::SET_VBUCKET_STATE => Sent::Acknowledged,
        Opcode::STREAM_END => Sent::StreamEnd,
        Opcode::NOOP => Sent::Noop,
        _ => Sent::Never,
    };
    let answer = match status {
        Status::SUCCESS => Answer::Success,
        Status::KEY_ENOENT | Status::EINVAL => Answer::NotFoundOrInvalid,
        _ => Answer::Other,
    };
    use Answer::{NotFoundOrInvalid, Other, Success};
    match (sent, answer) {
        (Sent::Plain | Sent::Synchronous, Success) => Reaction::Ignore,
        (Sent::Plain, NotFoundOrInvalid | Other) => Reaction::EndStream,
        (Sent::Synchronous, NotFoundOrInvalid) => Reaction::Disconnect,
        (Sent::Synchronous, Other) => Reaction::EndStream,
        (Sent::Acknowledged, Success) => Reaction::Acknowledge,
        (Sent::Acknowledged, NotFoundOrInvalid | Other) => Reaction::EndStream,
        (Sent::StreamEnd, Success | NotFoundOrInvalid | Other) => Reaction::Ignore,
        (Sent::Noop, Success | NotFoundOrInvalid | Other) => Reaction::CheckNoop,
        (Sent::Never, Success | NotFoundOrInvalid | Other) => Reaction::Disconnect,
    }
}
