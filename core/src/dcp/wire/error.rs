//! The codec's errors, one type for each way to react. The parent module has a table of them.

use super::codes::{Opcode, Status};
use super::limits::MAX_FRAME_BYTES;

/// A peer's bytes are not a frame, so the start of the next frame cannot be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The first byte is that of neither a request nor a response.
    #[error(
        "a frame starts with the unknown magic {0:#04x}; the peer may be speaking another protocol"
    )]
    Magic(u8),
    /// The framing extras, extras and key are together longer than the body.
    #[error("a frame's sections are longer than its body")]
    Lengths,
    /// The frame would be longer than 30 MiB. Holds its stated length.
    #[error("a frame claims {0} bytes; the limit is {MAX_FRAME_BYTES}")]
    TooLarge(u64),
}

/// A frame is not a valid message. The frames after it can still be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason} ({status:?})")]
pub struct Invalid {
    /// The status to answer with, if the frame was a request.
    pub status: Status,
    /// The rule that the frame broke.
    pub reason: &'static str,
}

impl Invalid {
    pub(crate) const fn new(status: Status, reason: &'static str) -> Self {
        Self { status, reason }
    }

    pub(crate) const fn einval(reason: &'static str) -> Self {
        Self::new(Status::EINVAL, reason)
    }
}

/// Fails with `EINVAL` and `reason`, unless `valid`.
#[inline]
pub(super) fn require(valid: bool, reason: &'static str) -> Result<(), Invalid> {
    if valid {
        Ok(())
    } else {
        Err(Invalid::einval(reason))
    }
}

/// A message does not fit in a frame. Nothing was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// The key, with its collection prefix, is too long for the header's length field.
    #[error("the key has {bytes} bytes; the frame has room for {limit}")]
    KeyTooLong {
        bytes: usize,
        /// 255 with framing extras, such as a stream id, and otherwise 65,535.
        limit: usize,
    },
    /// The extras are too long. Holds their length.
    #[error("the extras have {0} bytes; the limit is 255")]
    ExtrasTooLong(usize),
    /// The framing extras are too long. Holds their length.
    #[error("the framing extras have {0} bytes; the limit is 255")]
    FramingTooLong(usize),
    /// The frame would be longer than [`MAX_FRAME_BYTES`]. Holds its length.
    #[error("the frame has {0} bytes; the limit is {MAX_FRAME_BYTES}")]
    FrameTooLarge(usize),
    /// Collections 1 to 7 may not appear in a key.
    #[error("collection {0} is reserved")]
    ReservedCollection(u32),
    /// With collections off, a key can only be in collection 0.
    #[error("the key is in collection {0}, but collections are off")]
    CollectionsOff(u32),
    /// Requests with this opcode have no stream id.
    #[error("{0:?} cannot have a stream id")]
    StreamId(Opcode),
}

/// A value cannot be converted from or to its datatype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// The uncompressed value is over the limit. Holds its length, stated or real.
    #[error("the uncompressed value has {0} bytes, which is over the limit")]
    TooLarge(usize),
    /// The value is not Snappy data.
    #[error("the value is not valid Snappy")]
    Snappy,
    /// The section of extended attributes is malformed.
    #[error("the extended attributes are malformed")]
    Xattrs,
}

impl ValueError {
    /// Returns the status for the response to the request that carried the value.
    pub fn status(self) -> Status {
        match self {
            Self::TooLarge(_) => Status::E2BIG,
            Self::Snappy => Status::EINVAL,
            Self::Xattrs => Status::XATTR_EINVAL,
        }
    }
}
