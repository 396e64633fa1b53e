//! One frame of any opcode: a header, then framing extras, extras, key and value.
//!
//! DCP's messages are parsed from frames and encoded through them. `net` also uses frames directly,
//! for logins and key-value requests.

use super::codes::{Opcode, Status};
use super::error::{EncodeError, Invalid};
use super::flags::Datatype;
use super::framing::FrameInfos;
use super::header::{FrameKind, Header};
use super::key;
use super::limits::HEADER_BYTES;
use crate::debug::debug_fields;

/// A request or a response, cut into its sections but not interpreted.
///
/// The magic byte is a flexible one if the frame has framing extras, and otherwise a classic one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: FrameKind,
    pub opcode: Opcode,
    /// How the value is encoded. Unknown bits are kept.
    pub datatype: Datatype,
    /// An id that the requester chooses, and the response echoes.
    pub opaque: u32,
    /// A document's compare-and-swap token.
    pub cas: u64,
    /// The framing extras. See [`infos`](Self::infos).
    pub framing: &'a [u8],
    /// The command's fixed fields.
    pub extras: &'a [u8],
    /// The key, with its collection prefix if it has one.
    pub key: &'a [u8],
    /// The rest of the body.
    pub value: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Makes a request with an empty body.
    #[inline]
    pub fn request(opcode: Opcode, vbucket: u16, opaque: u32) -> Self {
        Self::empty(FrameKind::Request { vbucket }, opcode, opaque)
    }

    /// Makes a response with an empty body.
    #[inline]
    pub fn response(opcode: Opcode, status: Status, opaque: u32) -> Self {
        Self::empty(FrameKind::Response { status }, opcode, opaque)
    }

    #[inline]
    fn empty(kind: FrameKind, opcode: Opcode, opaque: u32) -> Self {
        Self {
            kind,
            opcode,
            datatype: Datatype::empty(),
            opaque,
            cas: 0,
            framing: &[],
            extras: &[],
            key: &[],
            value: &[],
        }
    }

    /// The entries of the framing extras.
    #[inline]
    pub fn infos(&self) -> FrameInfos<'a> {
        FrameInfos::new(self.framing)
    }

    /// Splits a document's key into its collection and the key proper. With `collections` off,
    /// every key is in collection 0.
    pub fn split_key(&self, collections: bool) -> Result<(u32, &'a [u8]), Invalid> {
        key::split(self.key, collections)
    }

    /// Returns the frame's encoded length, header included.
    #[inline]
    pub fn wire_len(&self) -> usize {
        self.header().wire_len()
    }

    /// Returns how much of the flow-control window the frame takes, even if it is invalid.
    #[inline]
    pub fn credit(&self) -> u32 {
        match self.kind {
            FrameKind::Request { .. } => self.opcode.credit(self.wire_len()),
            FrameKind::Response { .. } => 0,
        }
    }

    /// Appends the frame to `out` and returns its length. On an error, `out` is unchanged.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        self.encode_with_key_prefix(&[], out)
    }

    /// As [`encode`](Self::encode), with `collection` before the key.
    pub fn encode_in(&self, collection: u32, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        self.encode_in_collection(collection, true, out)
    }

    #[inline(always)]
    pub(super) fn encode_in_collection(
        &self,
        collection: u32,
        collections: bool,
        out: &mut Vec<u8>,
    ) -> Result<usize, EncodeError> {
        let mut buffer = [0; key::MAX_PREFIX_BYTES];
        self.encode_with_key_prefix(key::prefix(collection, collections, &mut buffer)?, out)
    }

    #[inline(always)]
    fn encode_with_key_prefix(
        &self,
        prefix: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<usize, EncodeError> {
        let header = Header {
            key_bytes: prefix.len() + self.key.len(),
            ..self.header()
        };
        let wire_len = header.begin_frame(out)?;
        // Framing and prefix are a few bytes, for which a loop is cheaper than calling `memcpy`.
        self.framing.iter().for_each(|&byte| out.push(byte));
        out.extend_from_slice(self.extras);
        prefix.iter().for_each(|&byte| out.push(byte));
        out.extend_from_slice(self.key);
        out.extend_from_slice(self.value);
        Ok(wire_len)
    }

    #[inline]
    pub(super) fn header(&self) -> Header {
        Header {
            kind: self.kind,
            opcode: self.opcode,
            datatype: self.datatype,
            opaque: self.opaque,
            cas: self.cas,
            framing_bytes: self.framing.len(),
            extras_bytes: self.extras.len(),
            key_bytes: self.key.len(),
            value_bytes: self.value.len(),
        }
    }

    /// Cuts `bytes`, which must be exactly the frame that starts with `header`, into its sections.
    #[inline]
    pub(super) fn from_bytes(header: &Header, bytes: &'a [u8]) -> Self {
        let (framing, rest) = bytes[HEADER_BYTES..].split_at(header.framing_bytes);
        let (extras, rest) = rest.split_at(header.extras_bytes);
        let (key, value) = rest.split_at(header.key_bytes);
        Self {
            kind: header.kind,
            opcode: header.opcode,
            datatype: header.datatype,
            opaque: header.opaque,
            cas: header.cas,
            framing,
            extras,
            key,
            value,
        }
    }
}

debug_fields!(Frame<'_> {
    kind, opcode, datatype, opaque, cas, framing, extras, key: Escaped, value: Hidden
});
