//! Values with [`Datatype::SNAPPY`](super::Datatype::SNAPPY): Snappy's raw format, unframed.

use super::error::ValueError;

/// Snappy's densest element makes 64 bytes out of 3, so a value that claims more than this many
/// times its own length is corrupt.
const MAX_EXPANSION: usize = 22;

/// Compresses values, reusing its tables from one to the next.
#[derive(Debug)]
pub struct Compressor(snap::raw::Encoder);

impl Compressor {
    pub fn new() -> Self {
        Self(snap::raw::Encoder::new())
    }

    /// Compresses `value` into `scratch`, replacing what was there. The result can be longer than
    /// `value`. Fails only for a value of several gigabytes.
    pub fn compress<'s>(
        &mut self,
        value: &[u8],
        scratch: &'s mut Vec<u8>,
    ) -> Result<&'s [u8], ValueError> {
        scratch.resize(snap::raw::max_compress_len(value.len()), 0);
        let len = self
            .0
            .compress(value, scratch)
            .map_err(|_| ValueError::TooLarge(value.len()))?;
        scratch.truncate(len);
        Ok(scratch)
    }
}

impl Default for Compressor {
    fn default() -> Self {
        Self::new()
    }
}

/// Decompresses `value` into `scratch`, replacing what was there.
///
/// A value that claims more than `limit_bytes`, or more than it could hold, is refused before any
/// memory is reserved.
pub fn decompress<'s>(
    value: &[u8],
    limit_bytes: usize,
    scratch: &'s mut Vec<u8>,
) -> Result<&'s [u8], ValueError> {
    let stated = snap::raw::decompress_len(value).map_err(|_| ValueError::Snappy)?;
    if stated > limit_bytes {
        return Err(ValueError::TooLarge(stated));
    }
    if stated > value.len().saturating_mul(MAX_EXPANSION) {
        return Err(ValueError::Snappy);
    }
    scratch.resize(stated, 0);
    snap::raw::Decoder::new()
        .decompress(value, scratch)
        .map_err(|_| ValueError::Snappy)?;
    Ok(scratch)
}
