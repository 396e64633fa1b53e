//! The store of the `producer` target: a memory store that also retains versions, for change streams.
//!
//! It retains what the host tells it of, so it lacks the seqnos that the engine takes for itself, such
//! as those of synchronous writes. That gives a history with many missing ranges.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    BoxError, Chunk, Edit, KeptHistory, Metadata, OldValue, Op, PartitionId, Scanned,
    ScannedVersions, Seqno, Store, VersionChunk, View, Writer,
};

use crate::node::PARTITIONS;

#[derive(Clone)]
struct Version {
    op: Op,
    key: Vec<u8>,
    value: Vec<u8>,
    metadata: Metadata,
    /// The last seqno of its transaction.
    transaction: u64,
}

type Versions = BTreeMap<u64, Version>;

/// Clones share their data.
#[derive(Clone, Default)]
pub struct RetainingStore {
    pub data: MemoryStore,
    versions: Arc<Mutex<[Versions; PARTITIONS as usize]>>,
}

impl RetainingStore {
    /// Retains a transaction that ends at `last`.
    pub fn retain(&self, partition: PartitionId, edits: &[Edit<'_>], last: Seqno) {
        let versions = &mut self.versions.lock().unwrap()[usize::from(partition)];
        for (seqno, edit) in (0..=last.0).rev().zip(edits.iter().rev()) {
            let change = edit.at(Seqno(seqno));
            let version = Version {
                op: change.op(),
                key: change.key().into(),
                value: change.value().into(),
                metadata: change.metadata(),
                transaction: last.0,
            };
            versions.insert(seqno, version);
        }
    }

    /// Deletes the retained versions, as retention would.
    pub fn forget(&self, partition: PartitionId) {
        self.versions.lock().unwrap()[usize::from(partition)].clear();
    }
}

impl Store for RetainingStore {
    fn load_state(&self) -> Result<Vec<(PartitionId, Vec<u8>)>, BoxError> {
        self.data.load_state()
    }

    fn save_state(&self, states: &[(PartitionId, Vec<u8>)]) -> Result<(), BoxError> {
        self.data.save_state(states)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.data.sync()
    }

    fn view(&self, partition: PartitionId) -> Result<Box<dyn View + '_>, BoxError> {
        Ok(Box::new(RetainingView {
            view: self.data.view(partition)?,
            versions: self.versions.lock().unwrap()[usize::from(partition)].clone(),
        }))
    }

    fn purge(&self, partition: PartitionId, through: Seqno) -> Result<Seqno, BoxError> {
        self.data.purge(partition, through)
    }

    fn clear(&self, partition: PartitionId) -> Result<(), BoxError> {
        self.forget(partition);
        self.data.clear(partition)
    }

    fn writer(&self) -> Result<Box<dyn Writer + '_>, BoxError> {
        self.data.writer()
    }

    fn load_subscribers(&self) -> Result<Vec<(u16, Vec<u8>)>, BoxError> {
        self.data.load_subscribers()
    }

    fn save_subscribers(&self, records: &[(u16, Option<Vec<u8>>)]) -> Result<(), BoxError> {
        self.data.save_subscribers(records)
    }

    fn kept_history(&self) -> KeptHistory {
        KeptHistory::Versions
    }
}

struct RetainingView<'a> {
    view: Box<dyn View + 'a>,
    versions: Versions,
}

impl View for RetainingView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.view.high_seqno()
    }

    fn purge_seqno(&self) -> Seqno {
        self.view.purge_seqno()
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        self.view.scan(after, chunk)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        self.view.records()
    }

    fn scan_versions(
        &mut self,
        after: Seqno,
        chunk: &mut VersionChunk<'_>,
    ) -> Result<ScannedVersions, BoxError> {
        let mut through = after.0;
        while let Some(version) = self.versions.get(&(through + 1)) {
            through += 1;
            let edit = Edit::new(version.op, &version.key, &version.value);
            let change = edit.with_metadata(version.metadata).at(Seqno(through));
            if !chunk.push(change, OldValue::Unknown, version.transaction) {
                break;
            }
        }
        Ok(match self.versions.range(through + 1..).next() {
            _ if through > after.0 => ScannedVersions::Through(Seqno(through)),
            Some((next, _)) => ScannedVersions::MissingThrough(Seqno(next - 1)),
            None => ScannedVersions::MissingThrough(self.high_seqno()),
        })
    }
}
