//! The keys and changes that the conformance cases write, and how a finding displays them.

use std::fmt;

use super::harness::PARTITIONS;
use crate::change::{Change, Edit, Metadata, Op, PartitionId, Seqno, partition_of};
use crate::store_api::Update;

/// How much of a key or a value a finding shows.
const EXCERPT_BYTES: usize = 24;

/// A change that owns its bytes.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct OwnedChange {
    pub(super) seqno: Seqno,
    pub(super) op: Op,
    pub(super) key: Vec<u8>,
    pub(super) value: Vec<u8>,
    pub(super) metadata: Metadata,
}

impl OwnedChange {
    pub(super) fn of(change: Change<'_>) -> Self {
        Self {
            seqno: change.seqno(),
            op: change.op(),
            key: change.key().to_vec(),
            value: change.value().to_vec(),
            metadata: change.metadata(),
        }
    }

    pub(super) fn borrowed(&self) -> Change<'_> {
        let edit = Edit::new(self.op, &self.key, &self.value);
        edit.with_metadata(self.metadata).at(self.seqno)
    }

    pub(super) fn in_collection(mut self, collection: u32) -> Self {
        self.metadata.collection = collection;
        self
    }

    pub(super) fn with_value(self, value: impl Into<Vec<u8>>) -> Self {
        let value = value.into();
        Self { value, ..self }
    }
}

impl fmt::Display for OwnedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, value) = (Excerpt(&self.key), Excerpt(&self.value));
        write!(f, "{:?} {key} = {value} at seqno {}", self.op, self.seqno)?;
        match self.metadata == Metadata::default() {
            true => Ok(()),
            false => write!(f, " with {:?}", self.metadata),
        }
    }
}

/// Displays bytes escaped, and cut to [`EXCERPT_BYTES`].
pub(super) struct Excerpt<'a>(pub(super) &'a [u8]);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(EXCERPT_BYTES) {
            Some((start, [_, ..])) => {
                let (start, len) = (start.escape_ascii(), self.0.len());
                write!(f, "\"{start}...\" ({len} bytes)")
            }
            _ => write!(f, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

/// Returns a key that belongs in `partition`. A higher number sorts lower, so key order is never
/// mistaken for seqno order.
pub(super) fn key(partition: PartitionId, number: u32) -> Vec<u8> {
    belonging_in(partition, format!("key-{:04}-", 9999 - number).as_bytes())
}

/// Returns `start`, followed by two bytes that put the key in `partition`.
pub(super) fn belonging_in(partition: PartitionId, start: &[u8]) -> Vec<u8> {
    let endings = (b'a'..=b'z').flat_map(|a| (b'a'..=b'z').map(move |b| [a, b]));
    let mut keys = endings.map(|ending| [start, &ending].concat());
    let found = keys.find(|key| partition_of(key, PARTITIONS) == partition);
    found.expect("the endings reach every partition")
}

/// Returns `len` bytes that go through every value.
pub(super) fn filled(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..=u8::MAX).repeat(len.div_ceil(256));
    bytes.truncate(len);
    bytes
}

/// Returns a put whose value is unique to its seqno.
pub(super) fn put(key: &[u8], seqno: u64) -> OwnedChange {
    let value = format!("value-{seqno}");
    OwnedChange::of(Edit::put(key, value.as_bytes()).at(Seqno(seqno)))
}

pub(super) fn delete(key: &[u8], seqno: u64) -> OwnedChange {
    OwnedChange::of(Edit::delete(key).at(Seqno(seqno)))
}

/// Returns changes at `seqnos` that cycle over `keys` keys of `partition`. Every fifth deletes.
pub(super) fn churn(
    partition: PartitionId,
    keys: u64,
    seqnos: impl IntoIterator<Item = u64>,
) -> Vec<OwnedChange> {
    let change = |seqno| {
        let make = if seqno % 5 == 0 { delete } else { put };
        make(&key(partition, (seqno % keys) as u32), seqno)
    };
    seqnos.into_iter().map(change).collect()
}

/// Returns a consistent update that has only `changes`, and ends with them.
pub(super) fn update(partition: PartitionId, changes: &[OwnedChange]) -> Update<'_> {
    let changes = Vec::from_iter(changes.iter().map(OwnedChange::borrowed));
    Update::new(partition, &changes)
}
