//! The collection id that starts a document's key, as minimal unsigned LEB128. Keys have this
//! prefix only on a connection that has negotiated collections, which `collections` stands for.

use std::ops::Range;

use super::error::{EncodeError, Invalid, require};
use crate::change::FIRST_COLLECTION;

const RESERVED_COLLECTIONS: Range<u32> = 1..FIRST_COLLECTION;
pub(super) const MAX_PREFIX_BYTES: usize = 5;
/// This bit is set in every byte of a prefix but its last.
const MORE: u8 = 0x80;

/// Returns the collection and the key proper. With `collections` off, the collection is 0.
#[inline]
pub(super) fn split(key: &[u8], collections: bool) -> Result<(u32, &[u8]), Invalid> {
    if !collections {
        return Ok((0, key));
    }
    let last = key
        .iter()
        .take(MAX_PREFIX_BYTES)
        .position(|byte| byte & MORE == 0)
        .ok_or(Invalid::einval("the collection id has no last byte"))?;
    let (prefix, key) = key.split_at(last + 1);
    require(
        last == 0 || prefix[last] != 0,
        "the collection id is padded",
    )?;
    let id = prefix
        .iter()
        .rfold(0, |id, byte| id << 7 | u64::from(byte & !MORE));
    let id = u32::try_from(id).map_err(|_| Invalid::einval("the collection id is too large"))?;
    require(
        !RESERVED_COLLECTIONS.contains(&id),
        "the collection id is reserved",
    )?;
    Ok((id, key))
}

/// Returns the bytes that go before a key of `collection`.
#[inline(always)]
pub(super) fn prefix(
    collection: u32,
    collections: bool,
    buffer: &mut [u8; MAX_PREFIX_BYTES],
) -> Result<&[u8], EncodeError> {
    match (collections, collection) {
        (false, 0) => Ok(&[]),
        (false, id) => Err(EncodeError::CollectionsOff(id)),
        (true, id) if RESERVED_COLLECTIONS.contains(&id) => {
            Err(EncodeError::ReservedCollection(id))
        }
        (true, id) => Ok(write_prefix(id, buffer)),
    }
}

#[inline]
fn write_prefix(mut id: u32, buffer: &mut [u8; MAX_PREFIX_BYTES]) -> &[u8] {
    let mut last = 0;
    while id >= u32::from(MORE) {
        buffer[last] = id as u8 | MORE;
        id >>= 7;
        last += 1;
    }
    buffer[last] = id as u8;
    &buffer[..=last]
}
