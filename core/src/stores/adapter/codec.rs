//! The checksum that ends a row.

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
