//! One partition's contents at one moment. The memory store's views and rewind points are clones.

use std::ops::Bound;

use rpds::RedBlackTreeMapSync as Map;

use crate::change::{Change, CollectionChange, Edit, Metadata, Op, Seqno};
use crate::store_api::{BoxError, Chunk, Scanned, Update, View};
use crate::sync::Arc;

type CollectionAndKey = (u32, Arc<[u8]>);

struct StoredChange {
    op: Op,
    key: Arc<[u8]>,
    value: Box<[u8]>,
    metadata: Metadata,
}

impl StoredChange {
    fn at(&self, seqno: Seqno) -> Change<'_> {
        let edit = Edit::new(self.op, &self.key, &self.value);
        edit.with_metadata(self.metadata).at(seqno)
    }
}

/// The maps are persistent, so a clone takes constant time and blocks no writer.
#[derive(Clone, Default)]
pub(super) struct PartitionData {
    by_seqno: Map<Seqno, StoredChange>,
    by_key: Map<CollectionAndKey, Seqno>,
    records: Map<u64, Vec<u8>>,
    high: Seqno,
    purged: Seqno,
}

impl PartitionData {
    pub(super) fn apply(&mut self, change: Change<'_>) {
        let key: CollectionAndKey = (change.metadata().collection, change.key().into());
        if let Some(superseded) = self.by_key.get(&key) {
            self.by_seqno.remove_mut(superseded);
        }
        let stored = StoredChange {
            op: change.op(),
            key: Arc::clone(&key.1),
            value: change.value().into(),
            metadata: change.metadata(),
        };
        self.by_seqno.insert_mut(change.seqno(), stored);
        self.by_key.insert_mut(key, change.seqno());
        self.high = change.seqno();
    }

    pub(super) fn update(&mut self, update: &Update<'_>) {
        update.changes.iter().for_each(|&change| self.apply(change));
        for change in &update.collection_changes {
            if let &CollectionChange::Dropped { id } = change {
                let keys = self.by_key.clone();
                let from_first_key = keys.range((id, Arc::default())..);
                for (key, seqno) in from_first_key.take_while(|(key, _)| key.0 == id) {
                    self.by_key.remove_mut(key);
                    self.by_seqno.remove_mut(seqno);
                }
            }
        }
        for (key, record) in &update.records {
            match record {
                Some(record) => self.records.insert_mut(*key, record.clone()),
                None => _ = self.records.remove_mut(key),
            }
        }
        self.high = update.high_seqno;
    }

    /// Returns the purge seqno.
    pub(super) fn purge(&mut self, through: Seqno) -> Seqno {
        for (seqno, stored) in self.by_seqno.clone().range(..=through) {
            if stored.op.is_tombstone() {
                let key = (stored.metadata.collection, Arc::clone(&stored.key));
                self.by_key.remove_mut(&key);
                self.by_seqno.remove_mut(seqno);
                self.purged = self.purged.max(*seqno);
            }
        }
        self.purged
    }

    /// Returns the value of `key` in the default collection.
    pub(super) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let change = self.put_at(self.by_key.get(&(0, key.into()))?)?;
        Some(change.value())
    }

    /// Returns the newest change of each key that has a value, in key order.
    pub(super) fn live(&self) -> impl Iterator<Item = Change<'_>> {
        self.by_key.values().filter_map(|seqno| self.put_at(seqno))
    }

    fn put_at(&self, seqno: &Seqno) -> Option<Change<'_>> {
        let stored = self.by_seqno.get(seqno)?;
        (!stored.op.is_tombstone()).then(|| stored.at(*seqno))
    }
}

impl View for PartitionData {
    fn high_seqno(&self) -> Seqno {
        self.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.purged
    }

    fn scan(&mut self, after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        let above = (Bound::Excluded(after), Bound::Unbounded);
        for (&seqno, stored) in self.by_seqno.range(above) {
            if chunk.is_full() {
                return Ok(Scanned::Part);
            }
            chunk.push(stored.at(seqno));
        }
        Ok(Scanned::All)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        let records = self.records.iter();
        Ok(records.map(|(&key, bytes)| (key, bytes.clone())).collect())
    }
}
