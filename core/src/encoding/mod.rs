//! Reading and writing bytes: the cursor that every decoder uses, and the envelope around all that
//! the engine saves.
//!
//! Nothing here panics or allocates because of a length that it has read.

pub(crate) mod envelope;
mod fields;

pub(crate) use fields::{FieldError, Fields, put_bytes, put_varint};

/// The format that is written. Every earlier one is still read.
const VERSION: u8 = 2;

/// Saved bytes could not be read back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes are not as seqfeed wrote them.
    #[error("the saved bytes are damaged: {0}")]
    Damaged(&'static str),
    /// A later release wrote the bytes, in this format version.
    #[error(
        "the saved bytes have format {0}, and this release reads up to {VERSION}; upgrade seqfeed"
    )]
    NewerFormat(u8),
}

impl FieldError for DecodeError {
    const TOO_SHORT: Self = Self::Damaged("they are too short");
    const TOO_LONG: Self = Self::Damaged("they are too long");
}
