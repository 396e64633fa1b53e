//! Parses a frame into a request, with every check that needs no state of the connection.

use super::{ANY_LIVE_STATE, Body, DcpRequest, OSO_END, OSO_START};
use crate::dcp::wire::error::{Invalid, require};
use crate::dcp::wire::{
    Control, Datatype, DcpDocument, Frame, FrameInfo, FrameKind, Marker, Opcode, OpenRequest,
    Resolution, Status, StreamEndReason, StreamRequest, SystemEvent, VbucketState,
};
use crate::encoding::Fields;

const UNKNOWN_OPCODE: Invalid = Invalid::new(Status::UNKNOWN_COMMAND, "the opcode is not DCP's");
const RETIRED_OPCODE: Invalid = Invalid::new(Status::NOT_SUPPORTED, "the opcode is retired");
const UNKNOWN_FRAME_INFO: Invalid =
    Invalid::new(Status::UNKNOWN_FRAME_INFO, "unknown framing info");

impl<'a> DcpRequest<'a> {
    /// Reads a request. With `collections`, the keys of documents start with their collection.
    ///
    /// Keys and values may have any length, zero included. A value's JSON, Snappy and extended
    /// attributes are not checked.
    pub fn parse(frame: &Frame<'a>, collections: bool) -> Result<Self, Invalid> {
        let FrameKind::Request { vbucket } = frame.kind else {
            return Err(Invalid::einval("the frame is a response"));
        };
        let allowed = AllowedSections::of(frame.opcode)?;
        let stream_id = parse_framing(frame)?;
        allowed.check(frame)?;
        Ok(Self {
            vbucket,
            opaque: frame.opaque,
            stream_id,
            body: parse_body(frame, collections)?,
        })
    }
}

/// What a request of one opcode may have besides its extras.
#[derive(Default)]
struct AllowedSections {
    key: bool,
    value: bool,
    datatype: Datatype,
    /// Whether the CAS must be zero. Otherwise it belongs to a document, or is ignored.
    refuses_cas: bool,
}

impl AllowedSections {
    fn of(opcode: Opcode) -> Result<Self, Invalid> {
        let bare = Self::default();
        let key_and_value = |datatype| Self {
            key: true,
            value: true,
            datatype,
            ..bare
        };
        Ok(match opcode {
            Opcode::MUTATION
            | Opcode::DELETION
            | Opcode::EXPIRATION
            | Opcode::PREPARE
            | Opcode::SYSTEM_EVENT => key_and_value(Datatype::all()),
            Opcode::OPEN => key_and_value(Datatype::JSON),
            Opcode::CONTROL | Opcode::REPORT => key_and_value(Datatype::empty()),
            Opcode::STREAM_REQUEST
            | Opcode::SNAPSHOT_MARKER
            | Opcode::REPAIR
            | Opcode::SUBSCRIBERS => Self {
                value: true,
                ..bare
            },
            Opcode::COMMIT | Opcode::ABORT => Self {
                key: true,
                refuses_cas: true,
                ..bare
            },
            Opcode::GET_ALL_SEQNOS | Opcode::SEQNO_ACK => Self {
                refuses_cas: true,
                ..bare
            },
            Opcode::ADD_STREAM
            | Opcode::CLOSE_STREAM
            | Opcode::FAILOVER_LOG
            | Opcode::STREAM_END
            | Opcode::SET_VBUCKET_STATE
            | Opcode::NOOP
            | Opcode::BUFFER_ACK
            | Opcode::SEQNO_ADVANCED
            | Opcode::OSO_SNAPSHOT => bare,
            Opcode::FLUSH => return Err(RETIRED_OPCODE),
            _ => return Err(UNKNOWN_OPCODE),
        })
    }

    fn check(&self, frame: &Frame<'_>) -> Result<(), Invalid> {
        require(self.key || frame.key.is_empty(), "the message takes no key")?;
        require(
            self.value || frame.value.is_empty(),
            "the message takes no value",
        )?;
        require(
            self.datatype.contains(frame.datatype),
            "the message takes no such datatype",
        )?;
        require(
            !self.refuses_cas || frame.cas == 0,
            "the message takes no CAS",
        )
    }
}

/// Returns the stream id, the only framing info that changes what a request means.
fn parse_framing(frame: &Frame<'_>) -> Result<Option<u16>, Invalid> {
    let mut stream_id = None;
    for info in frame.infos() {
        let FrameInfo { id, data } = info?;
        match id {
            // DCP's requests are never reordered, so a barrier holds without any work.
            FrameInfo::BARRIER => require(data.is_empty(), "a barrier has data")?,
            FrameInfo::DURABILITY => {
                return Err(Invalid::einval("the message takes no durability"));
            }
            FrameInfo::STREAM_ID => {
                require(
                    frame.opcode.takes_stream_id(),
                    "the message takes no stream id",
                )?;
                require(stream_id.is_none(), "the message has two stream ids")?;
                stream_id = Some(Fields::read_all(data, Fields::u16)?);
            }
            _ => return Err(UNKNOWN_FRAME_INFO),
        }
    }
    Ok(stream_id)
}

fn parse_body<'a>(frame: &Frame<'a>, collections: bool) -> Result<Body<'a>, Invalid> {
    Ok(match frame.opcode {
        Opcode::MUTATION => Body::Mutation(DcpDocument::parse_mutation(frame, collections)?),
        Opcode::DELETION => {
            let (document, version) = DcpDocument::parse_deletion(frame, collections)?;
            Body::Deletion { document, version }
        }
        Opcode::EXPIRATION => Body::Expiration(DcpDocument::parse_expiration(frame, collections)?),
        Opcode::PREPARE => {
            let (document, deleted, level) = DcpDocument::parse_prepare(frame, collections)?;
            Body::Prepare {
                document,
                deleted,
                level,
            }
        }
        Opcode::COMMIT => Body::Commit(Resolution::parse(frame, collections)?),
        Opcode::ABORT => Body::Abort(Resolution::parse(frame, collections)?),
        Opcode::SNAPSHOT_MARKER => Body::Marker(Marker::parse(frame)?),
        Opcode::SYSTEM_EVENT => Body::SystemEvent(SystemEvent::parse(frame)?),
        Opcode::OPEN => Body::Open(OpenRequest::parse(frame)?),
        Opcode::STREAM_REQUEST => Body::StreamRequest(StreamRequest::parse(frame, collections)?),
        _ => Fields::read_all(frame.extras, |extras| parse_small_body(frame, extras))?,
    })
}

/// Parses the messages that have two fields at most.
fn parse_small_body<'a>(
    frame: &Frame<'a>,
    extras: &mut Fields<'_, Invalid>,
) -> Result<Body<'a>, Invalid> {
    Ok(match frame.opcode {
        Opcode::CLOSE_STREAM => Body::CloseStream,
        Opcode::FAILOVER_LOG => Body::FailoverLog,
        Opcode::NOOP => Body::Noop,
        Opcode::CONTROL => Body::Control(Control {
            name: frame.key,
            setting: frame.value,
        }),
        Opcode::REPORT => Body::Report {
            address: frame.key,
            report: frame.value,
        },
        Opcode::REPAIR => Body::Repair(frame.value),
        Opcode::SUBSCRIBERS => Body::Subscribers(frame.value),
        Opcode::ADD_STREAM => Body::AddStream(extras.flags()?),
        Opcode::STREAM_END => Body::StreamEnd(StreamEndReason(extras.u32()?)),
        Opcode::SET_VBUCKET_STATE => {
            Body::SetVbucketState(VbucketState::parse(extras.u8()?.into())?)
        }
        Opcode::BUFFER_ACK => Body::BufferAck {
            bytes: extras.u32()?,
        },
        Opcode::SEQNO_ACK => Body::SeqnoAck(extras.change_seqno()?),
        Opcode::SEQNO_ADVANCED => Body::SeqnoAdvanced(extras.change_seqno()?),
        Opcode::OSO_SNAPSHOT => match extras.u32()? {
            OSO_START => Body::OsoStart,
            OSO_END => Body::OsoEnd,
            _ => {
                return Err(Invalid::einval(
                    "an out-of-order snapshot must start or end",
                ));
            }
        },
        Opcode::GET_ALL_SEQNOS => {
            let mut optional = || (!extras.is_empty()).then(|| extras.u32()).transpose();
            let state = optional()?.filter(|&state| state != ANY_LIVE_STATE);
            Body::GetAllSeqnos {
                state: state.map(VbucketState::parse).transpose()?,
                collection: optional()?,
            }
        }
        _ => return Err(UNKNOWN_OPCODE),
    })
}
