//! The 24 bytes that start every frame, at the offsets below. A frame with a flexible magic has
//! framing extras, and so only one byte for its key's length.
//!
//! ```text
//! 0 magic   1 opcode   2 key length (flexible: framing length, then key length at 3)
//! 4 extras length      5 datatype   6 vbucket or status   8 body length   12 opaque   16 CAS
//! ```

use super::codes::{Opcode, Status};
use super::error::{EncodeError, FrameError};
use super::flags::Datatype;
use super::limits::{HEADER_BYTES, MAX_FRAME_BYTES};

const REQUEST: u8 = 0x80;
const RESPONSE: u8 = 0x81;
const FLEXIBLE_REQUEST: u8 = 0x08;
const FLEXIBLE_RESPONSE: u8 = 0x18;

/// Whether a frame is a request or a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A request, which either end may send.
    Request {
        /// The partition that the request concerns, if any.
        vbucket: u16,
    },
    /// A response. Only its opaque identifies the request that it answers.
    Response { status: Status },
}

/// A header, with the lengths of the four sections after it.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) kind: FrameKind,
    pub(super) opcode: Opcode,
    pub(super) datatype: Datatype,
    pub(super) opaque: u32,
    pub(super) cas: u64,
    pub(super) framing_bytes: usize,
    pub(super) extras_bytes: usize,
    pub(super) key_bytes: usize,
    pub(super) value_bytes: usize,
}

impl Header {
    #[inline]
    pub(super) fn wire_len(&self) -> usize {
        // The sum saturates, because a caller's sections can all be the same huge slice.
        [
            self.framing_bytes,
            self.extras_bytes,
            self.key_bytes,
            self.value_bytes,
        ]
        .into_iter()
        .fold(HEADER_BYTES, usize::saturating_add)
    }

    #[inline]
    pub(super) fn parse(bytes: &[u8; HEADER_BYTES]) -> Result<Self, FrameError> {
        let magic = bytes[0];
        let (framing_bytes, key_bytes) = match magic {
            REQUEST | RESPONSE => (0, u16::from_be_bytes(field(bytes, 2)).into()),
            FLEXIBLE_REQUEST | FLEXIBLE_RESPONSE => (bytes[2].into(), bytes[3].into()),
            _ => return Err(FrameError::Magic(magic)),
        };
        let kind = match (magic, u16::from_be_bytes(field(bytes, 6))) {
            (REQUEST | FLEXIBLE_REQUEST, vbucket) => FrameKind::Request { vbucket },
            (_, status) => FrameKind::Response {
                status: Status(status),
            },
        };
        let body_bytes = u32::from_be_bytes(field(bytes, 8));
        let wire_len = HEADER_BYTES as u64 + u64::from(body_bytes);
        if wire_len > MAX_FRAME_BYTES as u64 {
            return Err(FrameError::TooLarge(wire_len));
        }
        let extras_bytes = usize::from(bytes[4]);
        let value_bytes = (body_bytes as usize)
            .checked_sub(framing_bytes + extras_bytes + key_bytes)
            .ok_or(FrameError::Lengths)?;
        Ok(Self {
            kind,
            opcode: Opcode(bytes[1]),
            datatype: Datatype::from_bits_retain(bytes[5]),
            opaque: u32::from_be_bytes(field(bytes, 12)),
            cas: u64::from_be_bytes(field(bytes, 16)),
            framing_bytes,
            extras_bytes,
            key_bytes,
            value_bytes,
        })
    }

    /// Checks that the sections fit, reserves room for them too, and appends the header.
    /// Returns the length of the whole frame.
    #[inline(always)]
    pub(super) fn begin_frame(&self, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let framing_bytes = u8::try_from(self.framing_bytes)
            .map_err(|_| EncodeError::FramingTooLong(self.framing_bytes))?;
        let extras_bytes = u8::try_from(self.extras_bytes)
            .map_err(|_| EncodeError::ExtrasTooLong(self.extras_bytes))?;
        let flexible = framing_bytes != 0;
        let limit = if flexible { 0xff } else { 0xffff };
        if self.key_bytes > limit {
            return Err(EncodeError::KeyTooLong {
                bytes: self.key_bytes,
                limit,
            });
        }
        let wire_len = self.wire_len();
        if wire_len > MAX_FRAME_BYTES {
            return Err(EncodeError::FrameTooLarge(wire_len));
        }
        let (magic, vbucket_or_status) = match (self.kind, flexible) {
            (FrameKind::Request { vbucket }, false) => (REQUEST, vbucket),
            (FrameKind::Request { vbucket }, true) => (FLEXIBLE_REQUEST, vbucket),
            (FrameKind::Response { status }, false) => (RESPONSE, status.0),
            (FrameKind::Response { status }, true) => (FLEXIBLE_RESPONSE, status.0),
        };
        // The limit above keeps the two lengths from overlapping.
        let framing_and_key = u16::from(framing_bytes) << 8 | self.key_bytes as u16;
        let body_bytes = (wire_len - HEADER_BYTES) as u32;

        let mut bytes = [0; HEADER_BYTES];
        bytes[0] = magic;
        bytes[1] = self.opcode.0;
        bytes[2..4].copy_from_slice(&framing_and_key.to_be_bytes());
        bytes[4] = extras_bytes;
        bytes[5] = self.datatype.bits();
        bytes[6..8].copy_from_slice(&vbucket_or_status.to_be_bytes());
        bytes[8..12].copy_from_slice(&body_bytes.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.opaque.to_be_bytes());
        bytes[16..].copy_from_slice(&self.cas.to_be_bytes());
        out.reserve(wire_len);
        out.extend_from_slice(&bytes);
        Ok(wire_len)
    }
}

#[inline]
fn field<const N: usize>(header: &[u8; HEADER_BYTES], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}
