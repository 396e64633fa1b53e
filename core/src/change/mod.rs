//! The plain values that a host writes and a subscriber reads: seqnos, edits and changes.
//!
//! An [`Edit`] becomes a [`Change`] when it gets a seqno. Inside the engine a change travels as an
//! [`Entry`], as do prepares and collection events. Nothing here does I/O or takes a lock.

mod entry;
mod key_set;
mod part;
mod superseded;
mod version;

pub use entry::{CollectionChange, DurabilityLevel};
pub(crate) use entry::{Entry, EntryKind, FIRST_COLLECTION, OwnedEntry};
pub(crate) use key_set::KeySet;
pub(crate) use part::Part;
pub(crate) use superseded::SupersededChanges;
pub use version::{OldValue, Version};

use std::fmt;

use crate::debug::debug_fields;

/// The most partitions that an engine can have.
pub const MAX_PARTITIONS: u16 = 1024;
/// The longest key, in bytes. A key may be empty.
pub const MAX_KEY_BYTES: usize = 16 << 10;
/// The longest value, in bytes. A value may be empty.
pub const MAX_VALUE_BYTES: usize = 20 << 20;

/// The number of a partition, counted from zero.
pub type PartitionId = u16;

/// Returns the partition, out of `count`, in which Couchbase's clients expect `key`.
///
/// The engine does not care how a host divides its keys, as long as each key stays in one
/// partition. A `count` of zero is taken as one.
pub fn partition_of(key: &[u8], count: u16) -> PartitionId {
    if count <= 1 {
        return 0;
    }
    (crc32fast::hash(key) >> 16) as u16 % 0x8000 % count
}

/// The place of a change in its partition's history. Seqnos rise, and may have gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
pub struct Seqno(pub u64);

impl Seqno {
    /// The place before the first change.
    pub const ZERO: Self = Self(0);
    /// The place after every change. No change has this seqno.
    pub const MAX: Self = Self(u64::MAX);
}

impl fmt::Display for Seqno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What happened to a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The key has a new value.
    Put,
    /// The key was deleted.
    Delete,
    /// The key was deleted because its time ran out.
    Expire,
}

impl Op {
    /// Whether the key is gone afterwards.
    pub fn is_tombstone(self) -> bool {
        matches!(self, Self::Delete | Self::Expire)
    }
}

/// Optional facts about a change. Apart from `collection`, the engine only carries them.
///
/// Start from [`Metadata::default`], which is all zeros and costs no space, and set the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Metadata {
    /// The key's namespace, such as its table. Equal keys in different collections are unrelated.
    /// Zero is the default collection, and 1 to 7 are reserved.
    pub collection: u32,
    /// The host's compare-and-swap token.
    pub cas: u64,
    /// How many times the key has changed.
    pub revision: u64,
    /// Opaque application flags.
    pub flags: u32,
    /// Unix seconds: when a value expires, or when a tombstone was made. Zero for neither.
    pub expiry: u32,
    /// How the value is encoded, in DCP's datatype bits.
    pub datatype: u8,
}

/// A change that has no seqno yet.
///
/// # Examples
///
/// ```
/// use seqfeed::{Edit, Metadata, Op};
///
/// let mut metadata = Metadata::default();
/// metadata.flags = 7;
/// let edit = Edit::put(b"tea", b"2").with_metadata(metadata);
/// assert_eq!((edit.op(), edit.metadata().flags), (Op::Put, 7));
///
/// assert!(Edit::delete(b"tea").op().is_tombstone());
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Edit<'a> {
    pub(crate) op: Op,
    pub(crate) key: &'a [u8],
    pub(crate) value: &'a [u8],
    pub(crate) metadata: Metadata,
}

impl<'a> Edit<'a> {
    /// Makes an edit of any kind. A tombstone's value is usually empty.
    #[inline]
    pub fn new(op: Op, key: &'a [u8], value: &'a [u8]) -> Self {
        Self {
            op,
            key,
            value,
            metadata: Metadata::default(),
        }
    }

    /// Sets `key` to `value`.
    #[inline]
    pub fn put(key: &'a [u8], value: &'a [u8]) -> Self {
        Self::new(Op::Put, key, value)
    }

    /// Deletes `key`.
    #[inline]
    pub fn delete(key: &'a [u8]) -> Self {
        Self::new(Op::Delete, key, &[])
    }

    /// Deletes `key` because its time ran out.
    #[inline]
    pub fn expire(key: &'a [u8]) -> Self {
        Self::new(Op::Expire, key, &[])
    }

    /// Returns the same edit with `metadata`.
    #[inline]
    #[must_use]
    pub fn with_metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    /// What happens to the key.
    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The key.
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        self.key
    }

    /// The new value.
    #[inline]
    pub fn value(&self) -> &'a [u8] {
        self.value
    }

    /// The metadata, which is all zeros unless it was set.
    #[inline]
    pub fn metadata(&self) -> Metadata {
        self.metadata
    }

    /// Returns the value that the key's row has after this edit. A tombstone leaves no row.
    #[inline]
    pub(crate) fn row_value(&self) -> Option<&'a [u8]> {
        Some(self.value).filter(|_| !self.op.is_tombstone())
    }

    /// Returns the change that this edit becomes at `seqno`.
    #[inline]
    pub fn at(self, seqno: Seqno) -> Change<'a> {
        Change { seqno, edit: self }
    }

    #[inline]
    pub(crate) fn check_size(&self) -> Result<(), TooLarge> {
        if self.key.len() > MAX_KEY_BYTES {
            return Err(TooLarge::Key(self.key.len()));
        }
        if self.value.len() > MAX_VALUE_BYTES {
            return Err(TooLarge::Value(self.value.len()));
        }
        Ok(())
    }
}

// Values are left out: they can be huge, and are often private.
debug_fields!(Edit<'_> { op, key: Escaped, value: Hidden, metadata });

/// One change to one key. Make one with [`Edit::at`].
///
/// # Examples
///
/// ```
/// use seqfeed::{Edit, Op, Seqno};
///
/// let emptied = Edit::put(b"tea", b"").at(Seqno(1));
/// let deleted = Edit::delete(b"tea").at(Seqno(2));
/// assert!(emptied.seqno() < deleted.seqno());
///
/// // Only the op tells an empty value from a deletion.
/// assert_eq!(emptied.value(), deleted.value());
/// assert_eq!((emptied.op(), deleted.op()), (Op::Put, Op::Delete));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub(crate) seqno: Seqno,
    pub(crate) edit: Edit<'a>,
}

impl<'a> Change<'a> {
    /// The change's place in its partition's history.
    #[inline]
    pub fn seqno(&self) -> Seqno {
        self.seqno
    }

    /// What happened to the key.
    #[inline]
    pub fn op(&self) -> Op {
        self.edit.op
    }

    /// The key.
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        self.edit.key
    }

    /// The new value. Use [`op`](Self::op) to tell an empty value from a tombstone.
    #[inline]
    pub fn value(&self) -> &'a [u8] {
        self.edit.value
    }

    /// The metadata, which is all zeros if the host set none.
    #[inline]
    pub fn metadata(&self) -> Metadata {
        self.edit.metadata
    }

    /// The change without its seqno.
    #[inline]
    pub fn edit(&self) -> Edit<'a> {
        self.edit
    }
}

/// A key or a value is outside its limits. Lengths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TooLarge {
    /// The key is longer than [`MAX_KEY_BYTES`].
    #[error("the key has {0} bytes; the limit is {MAX_KEY_BYTES}")]
    Key(usize),
    /// The value is longer than [`MAX_VALUE_BYTES`].
    #[error("the value has {0} bytes; the limit is {MAX_VALUE_BYTES}")]
    Value(usize),
    /// The key is longer than the store's [limit](crate::Store::limits).
    #[error("the key has {bytes} bytes; the store's limit is {limit_bytes}")]
    #[non_exhaustive]
    KeyForStore {
        /// The key's length.
        bytes: u32,
        /// The limit.
        limit_bytes: u32,
    },
    /// The value is longer than the store's [limit](crate::Store::limits).
    #[error("the value has {bytes} bytes; the store's limit is {limit_bytes}")]
    #[non_exhaustive]
    ValueForStore {
        /// The value's length.
        bytes: u32,
        /// The limit.
        limit_bytes: u32,
    },
    /// The key is empty, and the store [has no such key](crate::Limits::no_empty_key).
    #[error("the key is empty, and the store has no such key")]
    EmptyKey,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_fall_where_couchbase_clients_put_them() {
        assert_eq!(partition_of(b"hello", 1024), 528);
        assert_eq!(partition_of(b"d", 1024), 221);
        // The top bit of the CRC is dropped, which shows only when the count is no power of two.
        assert_eq!(partition_of(b"d", 1000), 0x18dd % 1000);
        assert_eq!(partition_of(b"d", 0), 0);
    }

    #[test]
    fn debug_escapes_the_key_and_hides_the_value() {
        let text = format!("{:?}", Edit::put(b"a\x1b\n", b"secret"));
        assert!(text.contains(r#""a\x1b\n""#), "{text}");
        assert!(!text.contains("secret"), "{text}");
    }
}
