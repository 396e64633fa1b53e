//! The feed's own keyspaces, and their keys. `docs/fjall.md` gives the rows.

use crate::change::{PartitionId, Seqno};

pub(super) const FORMAT: u32 = 2;

/// Holds the format and the catalog, and outlasts a fresh start.
pub(super) const META: &str = "seqfeed.meta";
/// Holds each [`Kind`] of record.
pub(super) const RECORDS: &str = "seqfeed.records";

/// In [`META`] while the records are being discarded.
pub(super) const RESETTING_KEY: &str = "resetting";
/// In [`META`], before a table's name: its row for the empty key, which no keyspace can hold.
pub(super) const EMPTY_KEY_PREFIX: &str = "empty-key:";

/// Bounds the rows in one batch of a purge, a sweep or an adoption.
pub(super) const STEP_ROWS: usize = 1024;

/// The first byte of a record's key. Each comment gives the rest of the key.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Kind {
    /// Partition and seqno: a key's newest entry.
    Change = b'c',
    /// Partition: its seqnos and counts.
    Head = b'h',
    /// Partition, collection and key: where its newest entry is.
    Index = b'i',
    /// Partition and number: one of the engine's records.
    Ledger = b'l',
    /// Collection: the partitions that hold it, and those that have dropped it.
    Members = b'm',
    /// A table's name: its keyspace is to be deleted, unless it is listed or has rows.
    Orphan = b'o',
    /// Partition: it has only part of a snapshot.
    Partial = b'p',
    /// Partition: the engine's saved state.
    State = b's',
    /// Partition and seqno: the collection and key of a tombstone, for purging.
    Tombstone = b't',
    /// Partition and collection: those keys are gone, but their rows are yet to be removed.
    Sweep = b'w',
}

impl Kind {
    pub(super) fn prefix(self) -> Key {
        Key(vec![self as u8])
    }

    pub(super) fn of(self, partition: PartitionId) -> Key {
        self.prefix().and(partition.to_be_bytes())
    }

    pub(super) fn at(self, partition: PartitionId, seqno: Seqno) -> Key {
        self.of(partition).and(seqno.0.to_be_bytes())
    }

    pub(super) fn within(self, partition: PartitionId, collection: u32) -> Key {
        self.of(partition).and(collection.to_be_bytes())
    }
}

/// A record's key, or the start of one. Numbers are big-endian, so keys sort as they do.
#[derive(Clone)]
pub(super) struct Key(Vec<u8>);

impl Key {
    pub(super) fn and(mut self, field: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(field.as_ref());
        self
    }

    /// What `key`, which starts with this prefix, has after it.
    pub(super) fn rest<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        key.get(self.0.len()..).unwrap_or_default()
    }

    /// The one field that `key` has after this prefix.
    pub(super) fn last_field<const N: usize>(&self, key: &[u8]) -> Option<[u8; N]> {
        self.rest(key).try_into().ok()
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// fjall panics on any other name.
pub(super) fn is_keyspace_name(name: &str) -> bool {
    (1..=usize::from(u8::MAX)).contains(&name.len())
}
