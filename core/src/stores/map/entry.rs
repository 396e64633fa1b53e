//! One stored change, as the journal and the segments both hold it.
//!
//! ```text
//! flags:u8 seqno:var key_len:var value_len:var [collection:var] [metadata] key (value | crc:u32)
//! old_value: 0 if it is unknown | 1 if there was none | len+2:var value
//! ```

use crate::change::{Change, Edit, MAX_KEY_BYTES, MAX_VALUE_BYTES, Metadata, OldValue, Op, Seqno};
use crate::encoding::{Fields, put_varint};

pub(super) const METADATA_BYTES: usize = 25;

// The two lowest bits of the flags are the operation.
const PUT: u8 = 1;
const DELETE: u8 = 2;
const EXPIRE: u8 = 3;
const HAS_COLLECTION: u8 = 4;
const HAS_METADATA: u8 = 8;
const VALUE_IN_TABLE: u8 = 16;

/// A change's value, or enough to recognise it in the user's table.
#[derive(Clone, Copy)]
pub(crate) enum StoredValue<'a> {
    Inline(&'a [u8]),
    InTable { len: usize, crc: u32 },
}

impl<'a> StoredValue<'a> {
    /// Keeps `value` if it has at most `inline_bytes`. A tombstone has no row that could hold it.
    #[inline]
    pub(super) fn of(op: Op, value: &'a [u8], inline_bytes: usize) -> Self {
        if value.len() <= inline_bytes || op.is_tombstone() {
            return Self::Inline(value);
        }
        let (len, crc) = (value.len(), crc32fast::hash(value));
        Self::InTable { len, crc }
    }

    pub(super) fn checksum(self) -> u32 {
        match self {
            Self::Inline(value) => crc32fast::hash(value),
            Self::InTable { crc, .. } => crc,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct StoredEntry<'a> {
    /// The whole entry, as it is stored.
    pub(super) bytes: &'a [u8],
    pub(super) seqno: Seqno,
    pub(super) op: Op,
    pub(super) collection: u32,
    pub(super) key: &'a [u8],
    pub(super) value: StoredValue<'a>,
    /// The rest of the metadata, which is decoded only when it is wanted. Empty if it is all zeros.
    metadata: &'a [u8],
}

impl<'a> StoredEntry<'a> {
    /// Takes one entry off the front of `fields`. Returns `None` if it is malformed.
    #[inline(always)]
    pub(super) fn decode(fields: &mut Fields<'a>) -> Option<Self> {
        let (start, flags) = (fields.rest, fields.u8().ok()?);
        let op = match flags & !(HAS_COLLECTION | HAS_METADATA | VALUE_IN_TABLE) {
            PUT => Op::Put,
            DELETE => Op::Delete,
            EXPIRE => Op::Expire,
            _ => return None,
        };
        let seqno = Seqno(fields.varint().filter(|&seqno| seqno != Seqno::MAX.0)?);
        let key_len = fields.varint().filter(|&len| len <= MAX_KEY_BYTES)?;
        let len = fields.varint()?;
        let collection = if flags & HAS_COLLECTION != 0 {
            fields.varint()?
        } else {
            0
        };
        let metadata_len = usize::from(flags & HAS_METADATA != 0) * METADATA_BYTES;
        let (metadata, key) = (fields.take(metadata_len).ok()?, fields.take(key_len).ok()?);
        let value = match flags & VALUE_IN_TABLE {
            0 => StoredValue::Inline(fields.take(len).ok()?),
            _ => fields
                .u32_le()
                .map(|crc| StoredValue::InTable { len, crc })?,
        };
        let bytes = &start[..start.len() - fields.rest.len()];
        Some(Self {
            bytes,
            seqno,
            op,
            collection,
            key,
            value,
            metadata,
        })
    }

    /// As [`decode`](Self::decode), for an entry that its old value follows.
    pub(super) fn decode_with_old_value(fields: &mut Fields<'a>) -> Option<(Self, OldValue<'a>)> {
        let entry = Self::decode(fields)?;
        let old_value = match fields.varint::<usize>()? {
            0 => OldValue::Unknown,
            1 => OldValue::Absent,
            code if code - 2 > MAX_VALUE_BYTES => return None,
            code => OldValue::Value(fields.take(code - 2).ok()?),
        };
        Some((entry, old_value))
    }

    #[inline(always)]
    pub(super) fn metadata(&self) -> Metadata {
        decode_metadata(self.collection, self.metadata)
    }

    #[inline(always)]
    pub(super) fn with_value<'v>(&'v self, value: &'v [u8]) -> Change<'v> {
        let edit = Edit::new(self.op, self.key, value);
        edit.with_metadata(self.metadata()).at(self.seqno)
    }

    /// Appends the entry to `out`, without its value if that has more than `inline_bytes`.
    /// Returns how many bytes follow the key.
    #[inline]
    pub(super) fn copy_to(&self, inline_bytes: usize, out: &mut Vec<u8>) -> usize {
        let mut stored = self.value;
        match self.value {
            StoredValue::Inline(value) if value.len() > inline_bytes => {
                stored = StoredValue::of(self.op, value, inline_bytes);
                encode(&self.with_value(value), stored, out);
            }
            _ => out.extend_from_slice(self.bytes),
        }
        match stored {
            StoredValue::Inline(value) => value.len(),
            StoredValue::InTable { crc, .. } => size_of_val(&crc),
        }
    }
}

/// Reads what [`encode`] writes of the metadata, as format 1 did too. No bytes stand for zeros.
#[inline(always)]
pub(super) fn decode_metadata(collection: u32, bytes: &[u8]) -> Metadata {
    let mut fields = Fields::new(bytes);
    let mut decode = || {
        Some(Metadata {
            collection,
            cas: fields.u64_le()?,
            revision: fields.u64_le()?,
            flags: fields.u32_le()?,
            expiry: fields.u32_le()?,
            datatype: fields.u8().ok()?,
        })
    };
    decode().unwrap_or(Metadata {
        collection,
        ..Metadata::default()
    })
}

/// Appends `change`, with `value` in place of its own.
#[inline]
pub(super) fn encode(change: &Change<'_>, value: StoredValue<'_>, out: &mut Vec<u8>) {
    let (key, metadata) = (change.key(), change.metadata());
    let op = match change.op() {
        Op::Put => PUT,
        Op::Delete => DELETE,
        Op::Expire => EXPIRE,
    };
    let (in_table, len) = match value {
        StoredValue::Inline(value) => (0, value.len()),
        StoredValue::InTable { len, .. } => (VALUE_IN_TABLE, len),
    };
    let has_collection = metadata.collection != 0;
    let has_metadata = metadata != decode_metadata(metadata.collection, &[]);
    out.push(
        op | in_table
            | (u8::from(has_collection) * HAS_COLLECTION)
            | (u8::from(has_metadata) * HAS_METADATA),
    );
    put_varint(out, change.seqno().0);
    put_varint(out, key.len() as u64);
    put_varint(out, len as u64);
    if has_collection {
        put_varint(out, metadata.collection.into());
    }
    if has_metadata {
        out.extend(metadata.cas.to_le_bytes());
        out.extend(metadata.revision.to_le_bytes());
        out.extend(metadata.flags.to_le_bytes());
        out.extend(metadata.expiry.to_le_bytes());
        out.push(metadata.datatype);
    }
    out.extend_from_slice(key);
    match value {
        StoredValue::Inline(value) => out.extend_from_slice(value),
        StoredValue::InTable { crc, .. } => out.extend(crc.to_le_bytes()),
    }
}

/// Only a write around the feed can leave a row that is too long to be a change. It is not kept.
pub(super) fn encode_old_value(old_value: OldValue<'_>, out: &mut Vec<u8>) {
    match old_value {
        OldValue::Value(value) if value.len() <= MAX_VALUE_BYTES => {
            put_varint(out, value.len() as u64 + 2);
            out.extend_from_slice(value);
        }
        OldValue::Absent => out.push(1),
        OldValue::Value(_) | OldValue::Unknown => out.push(0),
    }
}

/// A retained change, as the tail and the blocks of versions hold it.
pub(super) struct StoredVersion<'a> {
    pub(super) entry: StoredEntry<'a>,
    pub(super) old_value: OldValue<'a>,
    pub(super) transaction: u64,
}

impl<'a> StoredVersion<'a> {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.entry.bytes);
        encode_old_value(self.old_value, out);
        put_varint(out, self.transaction);
    }

    pub(super) fn decode(fields: &mut Fields<'a>) -> Option<Self> {
        let (entry, old_value) = StoredEntry::decode_with_old_value(fields)?;
        Some(Self {
            entry,
            old_value,
            transaction: fields.varint()?,
        })
    }
}
