//! Little-endian fields, and the checksum that ends a row.

pub(crate) const SEAL_BYTES: usize = 4;

/// Appends the CRC-32 of `row` to it.
pub(crate) fn seal(row: &mut Vec<u8>) {
    row.extend(crc32fast::hash(row).to_le_bytes());
}

/// A copy of `body`, sealed.
pub(crate) fn sealed(body: &[u8]) -> Vec<u8> {
    [body, &crc32fast::hash(body).to_le_bytes()].concat()
}

/// What was sealed, unless it has changed since.
pub(crate) fn unseal(row: &[u8]) -> Option<&[u8]> {
    let (body, crc) = row.split_last_chunk::<SEAL_BYTES>()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*crc)).then_some(body)
}

/// Takes fields off the front of some bytes. Each method gives `None` if too few are left.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }
}
