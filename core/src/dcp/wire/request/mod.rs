//! DCP's requests, which are most of its messages: a producer's changes are requests too.
//!
//! Both ends parse a frame into a request, and then match on its [`Body`].

mod encode;
mod parse;

use super::codes::{Opcode, StreamEndReason};
use super::document::{DcpDocument, DeletionVersion, Resolution};
use super::flags::StreamFlags;
use super::marker::Marker;
use super::setup::{Control, OpenRequest, StreamRequest};
use super::state::VbucketState;
use super::system_event::SystemEvent;
use crate::change::{DurabilityLevel, Seqno};

/// The two values of an out-of-order snapshot's flags.
const OSO_START: u32 = 1;
const OSO_END: u32 = 2;
/// In a request for all seqnos, this code selects every state but dead.
const ANY_LIVE_STATE: u32 = 0;

/// A request from either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DcpRequest<'a> {
    /// The partition, where the message concerns one.
    pub vbucket: u16,
    /// An id that the response echoes. A stream's messages all have its stream request's opaque.
    pub opaque: u32,
    /// Which of the vbucket's streams is meant, where stream ids were negotiated. Only on close
    /// stream, stream end, markers, mutations, deletions, expirations, system events, seqno
    /// advanced and out-of-order snapshots.
    pub stream_id: Option<u16>,
    pub body: Body<'a>,
}

/// A request's type, and the fields that are specific to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// Asks for the high seqno of every vbucket.
    GetAllSeqnos {
        /// Only vbuckets in this state. Without it, all but the dead.
        state: Option<VbucketState>,
        /// The high seqno of this collection alone.
        collection: Option<u32>,
    },
    /// Makes the receiver a producer or a consumer.
    Open(OpenRequest<'a>),
    /// Tells a consumer to request a stream.
    AddStream(StreamFlags),
    /// Stops a stream, at either end.
    CloseStream,
    /// Starts a stream.
    StreamRequest(StreamRequest<'a>),
    /// Asks for the vbucket's failover log.
    FailoverLog,
    /// A stream's last message.
    StreamEnd(StreamEndReason),
    /// Starts a snapshot.
    Marker(Marker),
    /// A key has a new value.
    Mutation(DcpDocument<'a>),
    /// A key was deleted.
    Deletion {
        document: DcpDocument<'a>,
        version: DeletionVersion,
    },
    /// A key's time ran out.
    Expiration(DcpDocument<'a>),
    /// Changes the role of the consumer's copy, during a takeover.
    SetVbucketState(VbucketState),
    /// Checks that the connection is alive.
    Noop,
    /// Returns flow-control credit.
    BufferAck { bytes: u32 },
    /// Changes a setting of the connection.
    Control(Control<'a>),
    /// A scope or a collection changed.
    SystemEvent(SystemEvent<'a>),
    /// Proposes a synchronous write.
    Prepare {
        document: DcpDocument<'a>,
        /// Whether the write is a deletion.
        deleted: bool,
        level: DurabilityLevel,
    },
    /// The consumer has satisfied every prepare up to this seqno, which is never zero.
    SeqnoAck(Seqno),
    /// A prepare took effect.
    Commit(Resolution<'a>),
    /// A prepare was withdrawn.
    Abort(Resolution<'a>),
    /// The stream has nothing more to send up to this seqno, which is never zero.
    SeqnoAdvanced(Seqno),
    /// The changes that follow are not in seqno order.
    OsoStart,
    /// The changes out of seqno order are over.
    OsoEnd,
    /// The sender's report on its copy. This extension is sent only after a control has enabled it.
    Report {
        /// Where a replica's node can be reached, or nothing.
        address: &'a [u8],
        report: &'a [u8],
    },
    /// Asks for the entries of some keys. This extension is sent only to a peer that sends reports.
    Repair(&'a [u8]),
    /// A partition's named subscribers. This extension is sent only to a peer that sends reports.
    Subscribers(&'a [u8]),
}

impl Body<'_> {
    /// The opcode that it is sent with.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::GetAllSeqnos { .. } => Opcode::GET_ALL_SEQNOS,
            Self::Open(_) => Opcode::OPEN,
            Self::AddStream(_) => Opcode::ADD_STREAM,
            Self::CloseStream => Opcode::CLOSE_STREAM,
            Self::StreamRequest(_) => Opcode::STREAM_REQUEST,
            Self::FailoverLog => Opcode::FAILOVER_LOG,
            Self::StreamEnd(_) => Opcode::STREAM_END,
            Self::Marker(_) => Opcode::SNAPSHOT_MARKER,
            Self::Mutation(_) => Opcode::MUTATION,
            Self::Deletion { .. } => Opcode::DELETION,
            Self::Expiration(_) => Opcode::EXPIRATION,
            Self::SetVbucketState(_) => Opcode::SET_VBUCKET_STATE,
            Self::Noop => Opcode::NOOP,
            Self::BufferAck { .. } => Opcode::BUFFER_ACK,
            Self::Control(_) => Opcode::CONTROL,
            Self::SystemEvent(_) => Opcode::SYSTEM_EVENT,
            Self::Prepare { .. } => Opcode::PREPARE,
            Self::SeqnoAck(_) => Opcode::SEQNO_ACK,
            Self::Commit(_) => Opcode::COMMIT,
            Self::Abort(_) => Opcode::ABORT,
            Self::SeqnoAdvanced(_) => Opcode::SEQNO_ADVANCED,
            Self::OsoStart | Self::OsoEnd => Opcode::OSO_SNAPSHOT,
            Self::Report { .. } => Opcode::REPORT,
            Self::Repair(_) => Opcode::REPAIR,
            Self::Subscribers(_) => Opcode::SUBSCRIBERS,
        }
    }
}
