//! Values with [`Datatype::XATTR`]: extended attributes, then the body.
//!
//! ```text
//! value     = length:u32  attribute*  body     (the length covers the attributes)
//! attribute = length:u32  name  NUL  value  NUL
//! ```

use std::{fmt, iter};

use super::debug::{Escaped, Hidden};
use super::error::ValueError;
use super::flags::Datatype;
use super::snappy::decompress;

/// A well-formed section of extended attributes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Xattrs<'a> {
    attributes: &'a [u8],
}

impl<'a> Xattrs<'a> {
    /// Splits an uncompressed value into its attributes, checking the layout of each, and its body.
    pub fn split(mut value: &'a [u8]) -> Result<(Self, &'a [u8]), ValueError> {
        let attributes = take_sized(&mut value).ok_or(ValueError::Xattrs)?;
        let mut unchecked = attributes;
        while !unchecked.is_empty() {
            take_attribute(&mut unchecked).ok_or(ValueError::Xattrs)?;
        }
        Ok((Self { attributes }, value))
    }

    /// Each attribute's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let mut rest = self.attributes;
        iter::from_fn(move || take_attribute(&mut rest))
    }
}

impl fmt::Debug for Xattrs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let masked = |(name, value)| (Escaped(name), Hidden(value));
        f.debug_map().entries(self.iter().map(masked)).finish()
    }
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
        true => Xattrs::split(whole)?.1,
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

fn take_attribute<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let mut parts = take_sized(bytes)?
        .strip_suffix(&[0])?
        .split(|&byte| byte == 0);
    let (name, value) = (parts.next()?, parts.next()?);
    (!name.is_empty() && parts.next().is_none()).then_some((name, value))
}
