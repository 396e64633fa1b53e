//! Helpers that the messages use to read and write sections of packed big-endian integers.

use std::ops::Deref;

use bitflags::Flags;

use super::error::{Invalid, require};
use crate::change::Seqno;
use crate::encoding::{FieldError, Fields};

impl FieldError for Invalid {
    const TOO_SHORT: Self = Self::einval("a section is too short for its message");
    const TOO_LONG: Self = Self::einval("a section is too long for its message");
}

impl Fields<'_, Invalid> {
    /// Reads the seqno of a change, which unlike a position's cannot be zero.
    #[inline]
    pub(super) fn change_seqno(&mut self) -> Result<Seqno, Invalid> {
        let seqno = self.seqno()?;
        require(seqno != Seqno::ZERO, "the seqno is zero")?;
        Ok(seqno)
    }

    pub(super) fn flags<F: Flags<Bits = u32>>(&mut self) -> Result<F, Invalid> {
        F::from_bits(self.u32()?).ok_or(Invalid::einval("unknown flag bits"))
    }
}

/// The longest run of fields in any message: the value of a marker of our own version.
const MAX_PACKED_BYTES: usize = 60;

/// A section that is built on the stack. Once inlined, its offsets and length are constants.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    bytes: [u8; MAX_PACKED_BYTES],
    len: usize,
}

impl Packed {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            bytes: [0; MAX_PACKED_BYTES],
            len: 0,
        }
    }

    #[inline]
    fn put<const N: usize>(mut self, field: [u8; N]) -> Self {
        self.bytes[self.len..][..N].copy_from_slice(&field);
        self.len += N;
        self
    }

    #[inline]
    pub(super) fn u8(self, field: u8) -> Self {
        self.put([field])
    }

    #[inline]
    pub(super) fn u16(self, field: u16) -> Self {
        self.put(field.to_be_bytes())
    }

    #[inline]
    pub(super) fn u32(self, field: u32) -> Self {
        self.put(field.to_be_bytes())
    }

    #[inline]
    pub(super) fn u64(self, field: u64) -> Self {
        self.put(field.to_be_bytes())
    }

    #[inline]
    pub(super) fn seqno(self, field: Seqno) -> Self {
        self.u64(field.0)
    }
}

impl Deref for Packed {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
