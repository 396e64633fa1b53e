//! A cursor that takes fields off the front of a byte slice. Saved values and DCP messages are both
//! read with it, each with its own error type.

use std::marker::PhantomData;

use super::DecodeError;
use crate::change::Seqno;

/// The errors that a [`Fields`] returns when its bytes have the wrong length.
pub(crate) trait FieldError {
    const TOO_SHORT: Self;
    const TOO_LONG: Self;
}

/// Reads fields in order. Integers are big-endian, unless a method's name ends in `le`.
pub(crate) struct Fields<'a, E = DecodeError> {
    pub(crate) rest: &'a [u8],
    error: PhantomData<E>,
}

impl<'a, E: FieldError> Fields<'a, E> {
    /// Runs `read`, which must take all of `bytes`.
    #[inline]
    pub(crate) fn read_all<T>(
        bytes: &'a [u8],
        read: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut fields = Self {
            rest: bytes,
            error: PhantomData,
        };
        let value = read(&mut fields)?;
        fields.is_empty().then_some(value).ok_or(E::TOO_LONG)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8], E> {
        self.rest.split_off(..len).ok_or(E::TOO_SHORT)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], E> {
        let (field, rest) = self.rest.split_first_chunk().ok_or(E::TOO_SHORT)?;
        self.rest = rest;
        Ok(*field)
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Result<u8, E> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> Result<u16, E> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Result<u32, E> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64, E> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub(crate) fn seqno(&mut self) -> Result<Seqno, E> {
        self.u64().map(Seqno)
    }
}

impl<'a> Fields<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            error: PhantomData,
        }
    }

    /// Reads what [`put_bytes`] wrote.
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let len = self.u32()? as usize;
        self.take(len)
    }

    /// Reads text that [`put_bytes`] wrote. Returns `None` if the text is empty.
    pub(crate) fn name(&mut self) -> Result<Option<&'a str>, DecodeError> {
        let name = str::from_utf8(self.bytes()?)
            .map_err(|_| DecodeError::Damaged("a name is not UTF-8"))?;
        Ok(Some(name).filter(|name| !name.is_empty()))
    }
}

impl Fields<'_> {
    /// Reads what [`put_varint`] wrote. Returns `None` if it is cut short, or does not fit `T`.
    #[inline(always)]
    pub(crate) fn varint<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let mut number = 0;
        for (index, &byte) in self.rest.iter().enumerate().take(10) {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.rest = &self.rest[index + 1..];
                // A tenth byte has room for one bit.
                return number.try_into().ok().filter(|_| index < 9 || byte < 2);
            }
        }
        None
    }

    #[inline]
    pub(crate) fn u16_le(&mut self) -> Option<u16> {
        self.array().ok().map(u16::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u32_le(&mut self) -> Option<u32> {
        self.array().ok().map(u32::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u64_le(&mut self) -> Option<u64> {
        self.array().ok().map(u64::from_le_bytes)
    }
}

/// Appends the length of `field` as a `u32`, and then `field`.
pub(crate) fn put_bytes(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend((field.len() as u32).to_be_bytes());
    bytes.extend_from_slice(field);
}

/// Appends `number` seven bits at a time, lowest first. Each byte but the last has its top bit set.
#[inline(always)]
pub(crate) fn put_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_of_more_than_64_bits_is_refused() {
        let mut bytes = Vec::new();
        put_varint(&mut bytes, u64::MAX);
        assert_eq!(Fields::new(&bytes).varint(), Some(u64::MAX));
        bytes[9] = 2;
        assert_eq!(Fields::new(&bytes).varint::<u64>(), None);
    }
}
