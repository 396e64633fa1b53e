//! One stored change.
//!
//! ```text
//! seqno:u64  kind:u8  flags:u8  key_len:u16  value_len:u32  [metadata]  name  (value | crc:u32)
//! ```

use crate::change::{Change, Edit, Metadata, Op, Seqno};
use crate::encoding::Fields;

/// A longer value is not copied: a view gives only a key's newest version, and the user's table
/// holds that. Up to here, the copy costs less than a lookup for each change would.
const MAX_INLINE_BYTES: usize = 1024;
const COLLECTION_BYTES: usize = 4;
const METADATA_BYTES: usize = 25;

// Kinds. Zero is never used.
const PUT: u8 = 1;
const DELETE: u8 = 2;
const EXPIRE: u8 = 3;

// Flags.
const HAS_METADATA: u8 = 1;
const VALUE_IN_TABLE: u8 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Inline(&'a [u8]),
    InTable { len: usize, crc: u32 },
}

impl Value<'_> {
    /// Whether `stored`, from the user's table, is the value that was recorded.
    pub(crate) fn matches(self, stored: &[u8]) -> bool {
        match self {
            Self::Inline(value) => value == stored,
            Self::InTable { len, crc } => len == stored.len() && crc == crc32fast::hash(stored),
        }
    }
}

pub(crate) struct Entry<'a> {
    /// All of it, as stored.
    pub(crate) bytes: &'a [u8],
    pub(crate) seqno: Seqno,
    pub(crate) op: Op,
    /// The collection, big-endian, and then the key: what a later version has in common with it.
    pub(crate) name: &'a [u8],
    pub(crate) value: Value<'a>,
    pub(crate) collection: u32,
    /// The rest of the metadata, decoded only when it is wanted. Empty if it is all zeros.
    metadata: &'a [u8],
}

impl<'a> Entry<'a> {
    #[inline]
    pub(crate) fn key(&self) -> &'a [u8] {
        &self.name[COLLECTION_BYTES..]
    }

    #[inline(always)]
    pub(crate) fn with_value<'v>(&'v self, value: &'v [u8]) -> Change<'v> {
        let mut fields = Fields::new(self.metadata);
        let mut decode = || {
            Some(Metadata {
                collection: self.collection,
                cas: fields.u64_le()?,
                revision: fields.u64_le()?,
                flags: fields.u32_le()?,
                expiry: fields.u32_le()?,
                datatype: fields.u8().ok()?,
            })
        };
        let metadata = decode().unwrap_or(only_collection(self.collection));
        let edit = Edit::new(self.op, self.key(), value);
        edit.with_metadata(metadata).at(self.seqno)
    }

    /// Its seqno and metadata, unless it removed its key.
    pub(crate) fn unless_removed(&self) -> Option<(Seqno, Metadata)> {
        (!self.op.is_tombstone()).then(|| (self.seqno, self.with_value(&[]).metadata()))
    }

    #[inline(always)]
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Fields::new(bytes);
        let seqno = Seqno(fields.u64_le().filter(|&seqno| seqno != Seqno::MAX.0)?);
        let op = match fields.u8().ok()? {
            PUT => Op::Put,
            DELETE => Op::Delete,
            EXPIRE => Op::Expire,
            _ => return None,
        };
        let flags = fields.u8().ok()?;
        let (key_len, len) = (usize::from(fields.u16_le()?), fields.u32_le()? as usize);
        let metadata = fields
            .take(usize::from(flags & HAS_METADATA) * METADATA_BYTES)
            .ok()?;
        let name = fields.take(COLLECTION_BYTES + key_len).ok()?;
        let collection = u32::from_be_bytes(*name.first_chunk()?);
        let value = match flags & !HAS_METADATA {
            0 => Value::Inline(fields.take(len).ok()?),
            VALUE_IN_TABLE => fields.u32_le().map(|crc| Value::InTable { len, crc })?,
            _ => return None,
        };
        Some(Self {
            bytes: &bytes[..bytes.len() - fields.rest.len()],
            seqno,
            op,
            name,
            value,
            collection,
            metadata,
        })
    }
}

#[inline]
fn only_collection(collection: u32) -> Metadata {
    Metadata {
        collection,
        ..Metadata::default()
    }
}

/// Appends `change`, which must have passed its size check.
pub(crate) fn encode(change: &Change<'_>, out: &mut Vec<u8>) {
    let (key, value, metadata) = (change.key(), change.value(), change.metadata());
    let kind = match change.op() {
        Op::Put => PUT,
        Op::Delete => DELETE,
        Op::Expire => EXPIRE,
    };
    let has_metadata = metadata != only_collection(metadata.collection);
    // A tombstone has no row in the user's table to hold its value.
    let in_table = value.len() > MAX_INLINE_BYTES && !change.op().is_tombstone();
    let flags = (u8::from(has_metadata) * HAS_METADATA) | (u8::from(in_table) * VALUE_IN_TABLE);

    out.extend(change.seqno().0.to_le_bytes());
    out.extend([kind, flags]);
    out.extend((key.len() as u16).to_le_bytes());
    out.extend((value.len() as u32).to_le_bytes());
    if has_metadata {
        out.extend(metadata.cas.to_le_bytes());
        out.extend(metadata.revision.to_le_bytes());
        out.extend(metadata.flags.to_le_bytes());
        out.extend(metadata.expiry.to_le_bytes());
        out.push(metadata.datatype);
    }
    out.extend(metadata.collection.to_be_bytes());
    out.extend_from_slice(key);
    if in_table {
        out.extend(crc32fast::hash(value).to_le_bytes());
    } else {
        out.extend_from_slice(value);
    }
}

/// Reads a run of entries. It ends after the first that is malformed.
pub(crate) struct Entries<'a> {
    rest: &'a [u8],
    skipped: &'a [Seqno],
}

impl<'a> Entries<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self::without(bytes, &[])
    }

    /// Leaves out the entries at `skipped`, which must be in order.
    pub(crate) fn without(bytes: &'a [u8], skipped: &'a [Seqno]) -> Self {
        Self {
            rest: bytes,
            skipped,
        }
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Result<Entry<'a>, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        while !self.rest.is_empty() {
            let rest = std::mem::take(&mut self.rest);
            let Some(entry) = Entry::decode(rest) else {
                return Some(Err(Malformed));
            };
            self.rest = &rest[entry.bytes.len()..];
            match self.skipped {
                [next, later @ ..] if *next == entry.seqno => self.skipped = later,
                _ => return Some(Ok(entry)),
            }
        }
        None
    }
}

/// [`Damage::Entry`](super::error::Damage::Entry), with no size to slow a scan down.
pub(crate) struct Malformed;
