//! One partition of the flawed store, and a view of it. The flaws of scans and purges are here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use seqfeed::{
    BoxError, Change, Chunk, CollectionChange, Edit, Metadata, Op, Scanned, Seqno, Update, View,
};

use super::{Flaw, KEY_BYTES, VALUE_BYTES};

pub struct Version {
    op: Op,
    key: Vec<u8>,
    value: Vec<u8>,
    metadata: Metadata,
}

#[derive(Clone, Default)]
pub struct Data {
    pub versions: BTreeMap<Seqno, Arc<Version>>,
    /// The host's own table, which no view reads.
    pub rows: BTreeMap<(u32, Vec<u8>), Arc<[u8]>>,
    pub known_keys: BTreeSet<Vec<u8>>,
    pub records: BTreeMap<u64, Arc<[u8]>>,
    pub high: Seqno,
    pub purged: Seqno,
}

impl Data {
    pub fn apply(&mut self, changes: &[Change<'_>], flaw: Flaw) {
        for change in changes {
            self.high = change.seqno();
            let mut new = Version {
                op: change.op(),
                key: change.key().to_vec(),
                value: change.value().to_vec(),
                metadata: change.metadata(),
            };
            let row = (new.metadata.collection, new.key.clone());
            // Searching for every key's older version would make a long case slow.
            let is_known = !self.known_keys.insert(new.key.clone());
            match new.op.is_tombstone() {
                true if flaw == Flaw::CommitKeepsDeletedRows => None,
                true => self.rows.remove(&row),
                false => self.rows.insert(row, change.value().into()),
            };
            if is_known {
                self.versions.retain(|_, old| match flaw {
                    Flaw::KeepsOldVersions => true,
                    Flaw::MergesCollections => old.key != new.key,
                    _ => old.key != new.key || old.metadata.collection != new.metadata.collection,
                });
            }
            match flaw {
                Flaw::DeletesWithoutTombstones if new.op.is_tombstone() => continue,
                Flaw::SkipsTheEmptyKey if new.key.is_empty() => continue,
                Flaw::ExpiresAsDeletions if new.op == Op::Expire => new.op = Op::Delete,
                Flaw::CutsLongKeys => new.key.truncate(KEY_BYTES - 1),
                Flaw::CutsLongValues => new.value.truncate(VALUE_BYTES - 1),
                Flaw::DropsTheCas => new.metadata.cas = 0,
                _ => {}
            }
            self.versions.insert(change.seqno(), Arc::new(new));
        }
    }

    pub fn forget(&mut self, keys: &[(u32, Vec<u8>)]) {
        (self.versions)
            .retain(|_, old| !keys.contains(&(old.metadata.collection, old.key.clone())));
        self.rows.retain(|row, _| !keys.contains(row));
    }

    /// Applies all of an update but its changes.
    pub fn finish(&mut self, update: &Update<'_>, flaw: Flaw) {
        for change in &update.collection_changes {
            if let &CollectionChange::Dropped { id } = change {
                self.versions.retain(|_, old| {
                    let is_missed = flaw == Flaw::DropKeepsTombstones && old.op.is_tombstone();
                    old.metadata.collection != id || is_missed
                });
                (self.rows).retain(|row, _| row.0 != id || flaw == Flaw::DropKeepsRows);
            }
        }
        for (key, record) in &update.records {
            match record {
                Some(record) => self.records.insert(*key, record[..].into()),
                None if flaw == Flaw::NeverRemovesRecords => None,
                None => self.records.remove(key),
            };
        }
        if flaw != Flaw::IgnoresTheUpdatesHighSeqno {
            self.high = update.high_seqno;
        }
    }

    pub fn purge(&mut self, through: Seqno, flaw: Flaw) -> Seqno {
        let through = Seqno(through.0 + u64::from(flaw == Flaw::PurgesOneTooFar));
        self.versions.retain(|&seqno, old| {
            let goes = seqno <= through && old.op.is_tombstone();
            if goes && flaw != Flaw::PurgesSilently {
                self.purged = self.purged.max(seqno);
            }
            !goes
        });
        if flaw == Flaw::PurgeLowersTheHighSeqno {
            self.high = self.versions.keys().last().copied().unwrap_or_default();
        }
        self.purged
    }
}

pub struct DataView<'a> {
    pub data: Data,
    pub current: Box<dyn Fn() -> Data + 'a>,
    pub last_pushed: Seqno,
    pub flaw: Flaw,
}

impl View for DataView<'_> {
    fn high_seqno(&self) -> Seqno {
        self.data.high
    }

    fn purge_seqno(&self) -> Seqno {
        self.data.purged
    }

    fn scan(&mut self, mut after: Seqno, chunk: &mut Chunk) -> Result<Scanned, BoxError> {
        match self.flaw {
            Flaw::ReadsLiveData => self.data.versions = (self.current)().versions,
            Flaw::OnlyScansForwards => after = after.max(self.last_pushed),
            Flaw::ScansFromTheSeqnoItself => after = Seqno(after.0.saturating_sub(1)),
            _ => {}
        }
        let is_wanted = |(seqno, _): &(&Seqno, _)| after < **seqno && **seqno <= self.data.high;
        let mut wanted = Vec::from_iter(self.data.versions.iter().filter(is_wanted));
        if self.flaw == Flaw::ScansInKeyOrder {
            wanted.sort_by_key(|(_, version)| &version.key);
        }
        if self.flaw == Flaw::EndsAfterAPage {
            wanted.truncate(1000);
        }
        for (&seqno, version) in wanted {
            if chunk.is_full() && self.flaw != Flaw::IgnoresAFullChunk {
                return Ok(Scanned::Part);
            }
            let mut value = version.value.clone();
            if self.flaw == Flaw::ReadsLargeValuesLive
                && value.len() > 1024
                && let Some(live) = (self.current)()
                    .versions
                    .values()
                    .find(|live| live.key == version.key)
            {
                value.clone_from(&live.value);
            }
            let edit = Edit::new(version.op, &version.key, &value);
            chunk.push(edit.with_metadata(version.metadata).at(seqno));
            self.last_pushed = seqno;
        }
        Ok(Scanned::All)
    }

    fn records(&mut self) -> Result<Vec<(u64, Vec<u8>)>, BoxError> {
        let records = self.data.records.iter();
        Ok(records.map(|(&key, bytes)| (key, bytes.to_vec())).collect())
    }
}
