//! Values with [`Datatype::XATTR`]: extended attributes, then the body.
//!
//! ```text
//! value     = length:u32  attribute*  body     (the length covers the attributes)
//! attribute = length:u32  name  NUL  value  NUL
//! ```

use super::error::ValueError;
use super::flags::Datatype;
use super::snappy::decompress;

/// Checks the layout of each attribute of an uncompressed value, and returns its body.
fn skip_attributes(mut value: &[u8]) -> Option<&[u8]> {
    let mut attributes = take_sized(&mut value)?;
    while !attributes.is_empty() {
        let attribute = take_sized(&mut attributes)?.strip_suffix(&[0])?;
        let mut parts = attribute.split(|&byte| byte == 0);
        let (name, _text) = (parts.next()?, parts.next()?);
        if name.is_empty() || parts.next().is_some() {
            return None;
        }
    }
    Some(value)
}

/// Returns the uncompressed value, and the part of it after any extended attributes.
///
/// A compressed value is first [decompressed](decompress) into `scratch`, up to `limit_bytes`.
pub fn value_parts<'a>(
    datatype: Datatype,
    value: &'a [u8],
    limit_bytes: usize,
    scratch: &'a mut Vec<u8>,
) -> Result<(&'a [u8], &'a [u8]), ValueError> {
    let whole = match datatype.contains(Datatype::SNAPPY) {
        true => decompress(value, limit_bytes, scratch)?,
        false => value,
    };
    let body = match datatype.contains(Datatype::XATTR) {
        true => skip_attributes(whole).ok_or(ValueError::Xattrs)?,
        false => whole,
    };
    Ok((whole, body))
}

/// Takes a length, and then that many bytes.
fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    bytes.split_off(..u32::from_be_bytes(*len) as usize)
}
