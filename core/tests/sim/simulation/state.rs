//! Writes, and the contents of a partition, as small plain values. The model, the simulated disks
//! and the readers all use these types, so their contents can be compared directly.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use seqfeed::dcp::wire::DcpDocument;
use seqfeed::{Batch, Change, CollectionChange, Edit, Metadata, Op, Seqno};

use super::SimRng;

/// There are few keys, so that each is often overwritten.
const NAMES: [&str; 8] = ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"];
pub(super) const COLLECTIONS: [u32; 2] = [8, 9];

/// Every value is a slice of this pattern.
static PATTERN: [u8; 4096] = {
    let (mut pattern, mut at) = ([0; 4096], 0);
    while at < pattern.len() {
        pattern[at] = (at * at / 7 + at) as u8;
        at += 1;
    }
    pattern
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SimKey {
    pub collection: u32,
    name: u8,
}

impl SimKey {
    pub fn name(self) -> &'static str {
        NAMES[usize::from(self.name)]
    }
}

impl fmt::Debug for SimKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.collection, self.name())
    }
}

/// An edit whose value and metadata are derived from its unique id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SimWrite {
    pub key: SimKey,
    pub op: Op,
    pub id: u32,
    value_bytes: usize,
}

impl SimWrite {
    /// The id of an edit that came back corrupted. It matches nothing in the model.
    const CORRUPT: u32 = 0;

    pub fn draw(id: u32, rng: &mut SimRng<'_>) -> Self {
        let key = SimKey {
            collection: rng.pick(&[0, 0, 0, 0, COLLECTIONS[0], COLLECTIONS[1]]),
            name: rng.below(NAMES.len()) as u8,
        };
        let op = rng.pick(&[Op::Put, Op::Put, Op::Put, Op::Put, Op::Delete, Op::Expire]);
        // These sizes straddle the segments of 1 KiB and the chunks of 256 bytes.
        let value_bytes = match op {
            Op::Put => rng.pick(&[0, 8, 8, 100, 100, 100, 300, 300, 700, 2500]),
            _ => 0,
        };
        Self {
            key,
            op,
            id,
            value_bytes,
        }
    }

    pub fn edit(&self) -> Edit<'static> {
        let mut metadata = Metadata::default();
        metadata.collection = self.key.collection;
        (metadata.cas, metadata.revision) = (self.id.into(), u64::from(self.id) + 1);
        // The wire has no flags for a tombstone.
        metadata.flags = if self.op == Op::Put { !self.id } else { 0 };
        let value = &PATTERN[self.id as usize % 1024..][..self.value_bytes];
        Edit::new(self.op, self.key.name().as_bytes(), value).with_metadata(metadata)
    }
}

impl fmt::Debug for SimWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?} #{}", self.op, self.key, self.id)
    }
}

/// A write with the seqno that it was given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Version {
    pub seqno: Seqno,
    pub write: SimWrite,
}

impl Version {
    pub fn of(op: Op, document: &DcpDocument<'_>) -> Self {
        let mut metadata = Metadata::default();
        (metadata.collection, metadata.flags) = (document.collection, document.flags);
        (metadata.cas, metadata.revision) = (document.cas, document.revision);
        let edit = Edit::new(op, document.key, document.value).with_metadata(metadata);
        edit.at(document.seqno).into()
    }

    pub fn change(&self) -> Change<'static> {
        self.write.edit().at(self.seqno)
    }
}

impl From<Change<'_>> for Version {
    fn from(change: Change<'_>) -> Self {
        let name = NAMES.iter().position(|n| n.as_bytes() == change.key());
        let mut write = SimWrite {
            key: SimKey {
                collection: change.metadata().collection,
                name: name.unwrap_or_default() as u8,
            },
            op: change.op(),
            id: change.metadata().cas as u32,
            value_bytes: change.value().len().min(PATTERN.len() - 1024),
        };
        if write.edit() != change.edit() {
            write.id = SimWrite::CORRUPT;
        }
        Self {
            seqno: change.seqno(),
            write,
        }
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.write, self.seqno)
    }
}

/// Returns whether the seqnos of `changes` rise strictly, starting above `after`.
pub(super) fn seqnos_rise(after: Seqno, changes: &[Version]) -> bool {
    let seqnos = changes.iter().map(|version| version.seqno);
    [after].into_iter().chain(seqnos).is_sorted_by(|a, b| a < b)
}

pub(super) fn dropped_id(change: &CollectionChange) -> Option<u32> {
    match change {
        CollectionChange::Dropped { id } => Some(*id),
        _ => None,
    }
}

/// The bytes of an engine record. A prepare's record is unique, and is the same on every copy.
pub(super) type Record = Arc<[u8]>;

/// One atomic write to a partition.
#[derive(Clone, Default)]
pub(super) struct Commit {
    pub changes: Vec<Version>,
    pub dropped: Vec<u32>,
    pub records: Vec<(u64, Option<Record>)>,
    pub high: Seqno,
}

impl From<&Batch> for Commit {
    fn from(batch: &Batch) -> Self {
        let dropped = batch.collection_changes().filter_map(|it| dropped_id(&it));
        Self {
            changes: batch.changes().map(Version::from).collect(),
            dropped: dropped.collect(),
            records: Vec::new(),
            high: batch.position().seqno(),
        }
    }
}

/// The contents of a partition at seqno `high`. `dropped` holds the ids of dropped collections.
#[derive(Clone, Default)]
pub(super) struct KvState {
    pub versions: BTreeMap<SimKey, Version>,
    pub dropped: BTreeSet<u32>,
    pub records: BTreeMap<u64, Record>,
    pub high: Seqno,
}

impl KvState {
    pub fn apply(&mut self, commit: &Commit) {
        for &version in &commit.changes {
            self.versions.insert(version.write.key, version);
        }
        for &id in &commit.dropped {
            self.dropped.insert(id);
            self.versions.retain(|key, _| key.collection != id);
        }
        for (key, record) in &commit.records {
            match record {
                Some(record) => self.records.insert(*key, Arc::clone(record)),
                None => self.records.remove(key),
            };
        }
        self.high = commit.high;
    }

    /// Returns the live values. Tombstones are left out, because each copy purges its own.
    pub fn values(&self) -> impl Iterator<Item = &Version> + Clone {
        self.versions.values().filter(|v| v.write.op == Op::Put)
    }

    /// Returns open prepares and collection events, by seqno. It skips record zero, which holds
    /// each copy's own progress.
    pub fn entries(&self) -> impl Iterator<Item = (Seqno, &Record)> {
        let records = self.records.range(1..);
        records.map(|(&seqno, record)| (Seqno(seqno), record))
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.values().eq(other.values())
            && self.entries().eq(other.entries())
            && self.dropped == other.dropped
    }
}

impl fmt::Debug for KvState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State")
            .field("high", &self.high.0)
            .field("values", &Vec::from_iter(self.values()))
            .field("entries", &Vec::from_iter(self.entries().map(|e| e.0.0)))
            .field("dropped", &self.dropped)
            .finish()
    }
}
