//! The responses to DCP's requests. A response's opcode and status decide what body it must have.

use super::codes::{Opcode, Status};
use super::error::{EncodeError, Invalid, require};
use super::fields::Packed;
use super::frame::Frame;
use super::header::{FrameKind, Header};
use super::list::ResponseList;
use crate::change::Seqno;
use crate::encoding::Fields;
use crate::history::Branch;

const BRANCH_BYTES: usize = 16;
const VBUCKET_SEQNO_BYTES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DcpResponse<'a> {
    /// The request's opcode.
    pub opcode: Opcode,
    pub status: Status,
    /// The request's opaque.
    pub opaque: u32,
    pub body: ResponseBody<'a>,
}

/// What a response carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseBody<'a> {
    /// No body. An error with an explanation is read as this too, and its text is the frame's
    /// value.
    Empty,
    /// For a successful add stream: the opaque that the consumer chose for the stream.
    StreamOpaque(u32),
    /// For a successful stream request or failover log request: at least one branch, newest
    /// first. Neither their order nor their uuids are checked.
    FailoverLog(ResponseList<'a, Branch>),
    /// For a stream request with [`Status::ROLLBACK`]: the seqno to roll back to.
    Rollback(Seqno),
    /// For a successful request for all seqnos.
    AllSeqnos(ResponseList<'a, VbucketSeqno>),
    /// For a successful repair request: what the source has found.
    Repair(&'a [u8]),
}

/// One vbucket's high seqno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VbucketSeqno {
    pub vbucket: u16,
    pub seqno: Seqno,
}

impl<'a> DcpResponse<'a> {
    /// Makes a response that has only a status.
    pub fn empty(opcode: Opcode, status: Status, opaque: u32) -> Self {
        Self {
            opcode,
            status,
            opaque,
            body: ResponseBody::Empty,
        }
    }

    /// Reads a response. Framing extras, which only report on the server, are ignored.
    pub fn parse(frame: &Frame<'a>) -> Result<Self, Invalid> {
        let FrameKind::Response { status } = frame.kind else {
            return Err(Invalid::einval("the frame is a request"));
        };
        let body = match (frame.opcode, status) {
            (Opcode::STREAM_REQUEST, Status::ROLLBACK) => {
                ResponseBody::Rollback(Fields::read_all(only_value(frame)?, Fields::seqno)?)
            }
            (_, Status::SUCCESS) => parse_success(frame)?,
            _ => ResponseBody::Empty,
        };
        Ok(Self {
            opcode: frame.opcode,
            status,
            opaque: frame.opaque,
            body,
        })
    }

    /// Appends the response to `out` and returns its length. On an error, `out` is unchanged.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let base = Frame::response(self.opcode, self.status, self.opaque);
        match self.body {
            ResponseBody::Empty => base.encode(out),
            ResponseBody::StreamOpaque(opaque) => Frame {
                extras: &opaque.to_be_bytes(),
                ..base
            }
            .encode(out),
            ResponseBody::Rollback(seqno) => Frame {
                value: &seqno.0.to_be_bytes(),
                ..base
            }
            .encode(out),
            ResponseBody::Repair(value) => Frame { value, ..base }.encode(out),
            ResponseBody::FailoverLog(log) => {
                let pack = |branch: Branch| Packed::new().u64(branch.uuid).seqno(branch.start);
                encode_list(base, log, BRANCH_BYTES, pack, out)
            }
            ResponseBody::AllSeqnos(seqnos) => {
                let pack = |high: VbucketSeqno| Packed::new().u16(high.vbucket).seqno(high.seqno);
                encode_list(base, seqnos, VBUCKET_SEQNO_BYTES, pack, out)
            }
        }
    }
}

fn parse_success<'a>(frame: &Frame<'a>) -> Result<ResponseBody<'a>, Invalid> {
    match frame.opcode {
        Opcode::ADD_STREAM => {
            require(frame.key.is_empty(), "the response takes no key")?;
            require(frame.value.is_empty(), "the response takes no value")?;
            Fields::read_all(frame.extras, Fields::u32).map(ResponseBody::StreamOpaque)
        }
        Opcode::STREAM_REQUEST | Opcode::FAILOVER_LOG => {
            let log = ResponseList::parse(only_value(frame)?, BRANCH_BYTES, |entry| {
                Ok(Branch {
                    uuid: entry.u64()?,
                    start: entry.seqno()?,
                })
            })?;
            require(!log.is_empty(), "the failover log is empty")?;
            Ok(ResponseBody::FailoverLog(log))
        }
        Opcode::REPAIR => only_value(frame).map(ResponseBody::Repair),
        Opcode::GET_ALL_SEQNOS => {
            let seqnos = ResponseList::parse(only_value(frame)?, VBUCKET_SEQNO_BYTES, |entry| {
                Ok(VbucketSeqno {
                    vbucket: entry.u16()?,
                    seqno: entry.seqno()?,
                })
            })?;
            Ok(ResponseBody::AllSeqnos(seqnos))
        }
        _ => {
            require(only_value(frame)?.is_empty(), "the response takes no value")?;
            Ok(ResponseBody::Empty)
        }
    }
}

/// Returns the value of a response that may have no other section.
fn only_value<'a>(frame: &Frame<'a>) -> Result<&'a [u8], Invalid> {
    require(frame.extras.is_empty(), "the response takes no extras")?;
    require(frame.key.is_empty(), "the response takes no key")?;
    Ok(frame.value)
}

fn encode_list<T: Copy>(
    base: Frame<'_>,
    entries: ResponseList<'_, T>,
    entry_bytes: usize,
    pack: impl Fn(T) -> Packed,
    out: &mut Vec<u8>,
) -> Result<usize, EncodeError> {
    let header = Header {
        value_bytes: entries.len() * entry_bytes,
        ..base.header()
    };
    let wire_len = header.begin_frame(out)?;
    for entry in entries.iter() {
        out.extend_from_slice(&pack(entry));
    }
    Ok(wire_len)
}
