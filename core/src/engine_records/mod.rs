//! What the engine keeps beside a partition's keys: open prepares, collections, and how far a
//! replica has got. It is stored with the keys, in one transaction, as the store's *records*.

mod manifest;
mod stored;

pub(crate) use manifest::{MAX_COLLECTION_NAME_BYTES, MAX_COLLECTIONS, Manifest};

use std::collections::BTreeMap;

use crate::change::{Entry, KeySet, Kind, OwnedEntry, Seqno};
use crate::sync::Arc;

pub(crate) const MAX_OPEN_PREPARES: usize = 4096;
pub(crate) const MAX_OPEN_PREPARE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// On a replica that has only part of a snapshot: its last consistent seqno, and its next.
    pub(crate) partial: Option<(Seqno, Seqno)>,
    /// As of the last consistent point.
    pub(crate) high_prepared: Seqno,
    pub(crate) high_completed: Seqno,
    /// The last prepare that was committed. A snapshot from disk does not say how its prepares
    /// ended, so they all count.
    pub(crate) high_committed: Seqno,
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
pub(crate) struct EngineRecords {
    pub(crate) progress: Progress,
    prepares: BTreeMap<Seqno, Arc<OwnedEntry>>,
    prepared_keys: KeySet,
    prepared_bytes: usize,
    manifest: Manifest,
    deltas: Vec<Delta>,
}

impl EngineRecords {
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
            Kind::Commit(prepared) => {
                self.note_commit(prepared);
                self.complete(prepared);
            }
            Kind::Abort(prepared) => self.complete(prepared),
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

    /// Ends the prepares that a snapshot from disk has left out.
    pub(crate) fn complete_through(&mut self, completed: Seqno) {
        if completed > self.progress.high_completed {
            self.note_commit(completed);
        }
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
        } else if let Some(earlier) = self.manifest.insert(Arc::clone(&owned)) {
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
            self.note_commit(seqno);
            self.complete(seqno);
        }
    }

    fn note_commit(&mut self, prepared: Seqno) {
        self.progress.high_committed = self.progress.high_committed.max(prepared);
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
