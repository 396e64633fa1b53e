//! What the engine keeps beside a partition's keys: open prepares, collections, and how far a
//! replica has got. It is stored with the keys, in one transaction, as the store's *records*.

mod stored;

use std::collections::BTreeMap;

use crate::change::{CollectionChange, Entry, KeySet, Kind, OwnedEntry, Seqno};
use crate::sync::Arc;

pub(crate) const MAX_OPEN_PREPARES: usize = 4096;
pub(crate) const MAX_OPEN_PREPARE_BYTES: usize = 64 << 20;
/// Dropped ones count, since a late reader must still hear of them.
pub(crate) const MAX_COLLECTIONS: usize = 4096;
pub(crate) const MAX_COLLECTION_NAME_BYTES: usize = 251;

/// Each collection's last event.
pub(crate) type Manifest = BTreeMap<u32, Arc<OwnedEntry>>;

/// The id and name of each collection that has been created, and not dropped.
pub(crate) fn live_collections(manifest: &Manifest) -> impl Iterator<Item = (u32, &str)> {
    manifest
        .values()
        .filter_map(|event| match event.entry().collection_change()? {
            CollectionChange::Created { id, name } => Some((id, name)),
            CollectionChange::Dropped { .. } => None,
        })
}

/// Rises with each event.
pub(crate) fn manifest_uid(manifest: &Manifest) -> u64 {
    let uid = |event: &Arc<OwnedEntry>| match event.kind() {
        Kind::Created(uid) | Kind::Dropped(uid) => uid,
        _ => 0,
    };
    manifest.values().map(uid).max().unwrap_or(0)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// On a replica that has only part of a snapshot: its last consistent seqno, and its next.
    pub(crate) partial: Option<(Seqno, Seqno)>,
    /// As of the last consistent point.
    pub(crate) high_prepared: Seqno,
    pub(crate) high_completed: Seqno,
    /// The source had purged tombstones through here before a replica could get them.
    pub(crate) purged: Seqno,
}

/// How a run of entries leaves the partition.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    /// Consistent, and every step on the way was in the run.
    Whole,
    /// Consistent at the end of a snapshot that may have left steps out. The source says where
    /// they led.
    Summarised(Progress),
    Partial {
        start: Seqno,
        end: Seqno,
        purged: Seqno,
        completed: Seqno,
    },
}

/// An entry has joined the ledger, or left it.
#[derive(Clone, Debug)]
pub(crate) enum Delta {
    Added(Arc<OwnedEntry>),
    Removed(Arc<OwnedEntry>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) progress: Progress,
    prepares: BTreeMap<Seqno, Arc<OwnedEntry>>,
    prepared_keys: KeySet,
    prepared_bytes: usize,
    manifest: Manifest,
    deltas: Vec<Delta>,
}

impl Ledger {
    pub(crate) fn prepares(&self) -> impl ExactSizeIterator<Item = &Arc<OwnedEntry>> {
        self.prepares.values()
    }

    pub(crate) fn prepared_keys(&self) -> &KeySet {
        &self.prepared_keys
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The open prepare at `seqno`, if it is for this key.
    pub(crate) fn prepare(
        &self,
        seqno: Seqno,
        collection: u32,
        key: &[u8],
    ) -> Option<&Arc<OwnedEntry>> {
        let prepare = self.prepares.get(&seqno)?;
        let entry = prepare.entry();
        (entry.collection() == collection && entry.key() == key).then_some(prepare)
    }

    /// Whether `count` more prepares, of `bytes` in all, are within so many times the limits.
    pub(crate) fn has_room_for_prepares(&self, count: usize, bytes: usize, times: usize) -> bool {
        self.prepares.len() + count <= times * MAX_OPEN_PREPARES
            && self.prepared_bytes + bytes <= times * MAX_OPEN_PREPARE_BYTES
    }

    pub(crate) fn has_room_for_collection(&self, id: u32) -> bool {
        self.manifest.len() < MAX_COLLECTIONS || self.manifest.contains_key(&id)
    }

    pub(crate) fn manifest_uid(&self) -> u64 {
        manifest_uid(&self.manifest)
    }

    /// The caller has checked that `entry` may come next.
    #[inline]
    pub(crate) fn apply(&mut self, entry: &Entry<'_>) {
        match entry.kind {
            // Only in a snapshot from disk can these find a prepare. Its ending was left out.
            Kind::Plain if self.prepared_keys.is_empty() => {}
            Kind::Plain => self.supersede(entry),
            Kind::Prepare(_) => {
                self.supersede(entry);
                self.add(Arc::new(OwnedEntry::new(entry)));
            }
            Kind::Commit(prepared) | Kind::Abort(prepared) => self.complete(prepared),
            Kind::Created(_) | Kind::Dropped(_) => self.add(Arc::new(OwnedEntry::new(entry))),
            Kind::Advance => {}
        }
    }

    pub(crate) fn end(&mut self, ending: Ending) {
        match ending {
            Ending::Whole => {}
            Ending::Summarised(source) => {
                self.complete_through(source.high_completed);
                let progress = &mut self.progress;
                progress.high_completed = progress.high_completed.max(source.high_completed);
                progress.high_prepared = progress.high_prepared.max(source.high_prepared);
                progress.purged = progress.purged.max(source.purged);
            }
            Ending::Partial {
                start,
                end,
                purged,
                completed,
            } => {
                self.complete_through(completed);
                self.progress.partial = Some((start, end));
                self.progress.purged = self.progress.purged.max(purged);
                return;
            }
        }
        let last_open = self
            .prepares
            .keys()
            .next_back()
            .copied()
            .unwrap_or_default();
        let progress = &mut self.progress;
        progress.partial = None;
        progress.high_prepared = progress
            .high_prepared
            .max(progress.high_completed)
            .max(last_open);
    }

    pub(crate) fn complete_through(&mut self, completed: Seqno) {
        while let Some((&seqno, _)) = self.prepares.range(..=completed).next() {
            self.complete(seqno);
        }
    }

    /// What has changed since the last call, in order.
    pub(crate) fn take_deltas(&mut self) -> Vec<Delta> {
        std::mem::take(&mut self.deltas)
    }

    fn add(&mut self, owned: Arc<OwnedEntry>) {
        let entry = owned.entry();
        if let Kind::Prepare(_) = entry.kind {
            self.prepared_keys.insert(entry.collection(), entry.key());
            self.prepared_bytes += owned.bytes();
            self.prepares.insert(entry.seqno(), Arc::clone(&owned));
        } else if let Some(earlier) = self.manifest.insert(entry.collection(), Arc::clone(&owned)) {
            self.deltas.push(Delta::Removed(earlier));
        }
        self.deltas.push(Delta::Added(owned));
    }

    fn supersede(&mut self, entry: &Entry<'_>) {
        let (collection, key) = (entry.collection(), entry.key());
        if self.prepared_keys.contains(collection, key)
            && let Some(&seqno) = self
                .prepares
                .keys()
                .find(|&&at| self.prepare(at, collection, key).is_some())
        {
            self.complete(seqno);
        }
    }

    fn complete(&mut self, prepared: Seqno) {
        self.progress.high_completed = self.progress.high_completed.max(prepared);
        if let Some(prepare) = self.prepares.remove(&prepared) {
            let entry = prepare.entry();
            self.prepared_keys.remove(entry.collection(), entry.key());
            self.prepared_bytes -= prepare.bytes();
            self.deltas.push(Delta::Removed(prepare));
        }
    }
}
