//! One stored change, the same in the journal and in a block.
//!
//! ```text
//! seqno:u64  kind:u8  flags:u8  key_len:u16  value_len:u32  [metadata]  name  (value | crc:u32)
//! ```

use super::codec::Fields;
use crate::change::{Change, Edit, Metadata, Op, Seqno};
use crate::stores::redb::error::Damage;

/// A longer value is not copied: a view gives only a key's newest version, and the user's table
/// holds that. Up to here, the copy costs less than a lookup for each change would.
const MAX_INLINE_BYTES: usize = 1024;
const COLLECTION_BYTES: usize = 4;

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
    pub(crate) metadata: Metadata,
}

impl<'a> Entry<'a> {
    #[inline]
    pub(crate) fn key(&self) -> &'a [u8] {
        &self.name[COLLECTION_BYTES..]
    }

    #[inline]
    pub(crate) fn with_value<'v>(&'v self, value: &'v [u8]) -> Change<'v> {
        let edit = Edit::new(self.op, self.key(), value);
        edit.with_metadata(self.metadata).at(self.seqno)
    }

    #[inline(always)]
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let seqno = Seqno(fields.u64().filter(|&seqno| seqno != Seqno::MAX.0)?);
        let op = match fields.u8()? {
            PUT => Op::Put,
            DELETE => Op::Delete,
            EXPIRE => Op::Expire,
            _ => return None,
        };
        let flags = fields.u8()?;
        let (key_len, len) = (usize::from(fields.u16()?), fields.u32()? as usize);
        let mut metadata = Metadata::default();
        if flags & HAS_METADATA != 0 {
            metadata.cas = fields.u64()?;
            metadata.revision = fields.u64()?;
            metadata.flags = fields.u32()?;
            metadata.expiry = fields.u32()?;
            metadata.datatype = fields.u8()?;
        }
        let name = fields.bytes(COLLECTION_BYTES + key_len)?;
        metadata.collection = u32::from_be_bytes(*name.first_chunk()?);
        let value = match flags & !HAS_METADATA {
            0 => Value::Inline(fields.bytes(len)?),
            VALUE_IN_TABLE => fields.u32().map(|crc| Value::InTable { len, crc })?,
            _ => return None,
        };
        Some(Self {
            bytes: &bytes[..bytes.len() - fields.0.len()],
            seqno,
            op,
            name,
            value,
            metadata,
        })
    }
}

/// Appends `change`, which must have passed its size check.
pub(super) fn encode(change: &Change<'_>, out: &mut Vec<u8>) {
    let (key, value, metadata) = (change.key(), change.value(), change.metadata());
    let kind = match change.op() {
        Op::Put => PUT,
        Op::Delete => DELETE,
        Op::Expire => EXPIRE,
    };
    let plain = Metadata {
        collection: metadata.collection,
        ..Metadata::default()
    };
    let has_metadata = metadata != plain;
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
}

impl<'a> Entries<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Result<Entry<'a>, Damage>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let rest = std::mem::take(&mut self.rest);
        if rest.is_empty() {
            return None;
        }
        let Some(entry) = Entry::decode(rest) else {
            return Some(Err(Damage::Entry));
        };
        self.rest = &rest[entry.bytes.len()..];
        Some(Ok(entry))
    }
}
