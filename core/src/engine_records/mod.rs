//! What the engine stores beside a partition's keys: open prepares, collections, and progress.
//!
//! Each of the engine's own writes calls `begin`, `apply` for its entries, and then `end`. The
//! resulting deltas are committed with the keys, in one transaction, so the two always agree.
//! Recovery and backfill read the records back from a view.

mod fallback;
mod manifest;
mod stored;

pub(crate) use manifest::{MAX_COLLECTION_NAME_BYTES, MAX_COLLECTIONS, Manifest};

use std::collections::BTreeMap;

use self::fallback::FallbackCommits;
use crate::change::{Entry, EntryKind, KeySet, OwnedEntry, Seqno};
use crate::sync::Arc;

pub(crate) const MAX_OPEN_PREPARES: usize = 4096;
pub(crate) const MAX_OPEN_PREPARE_BYTES: usize = 64 << 20;

/// How far a partition has come with its snapshot, its prepares and its source's purges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PartitionProgress {
    /// On a replica that has only part of a snapshot: its last consistent seqno, and its next.
    pub(crate) partial: Option<(Seqno, Seqno)>,
    /// The last prepare, as of the last consistent point.
    pub(crate) high_prepared: Seqno,
    /// The last prepare that was committed or aborted.
    pub(crate) high_completed: Seqno,
    /// The last prepare that was committed. A stock source's snapshot from disk does not say how
    /// its prepares ended, so they all count as committed.
    pub(crate) high_committed: Seqno,
    /// The source had purged tombstones through here before a replica could get them.
    pub(crate) purged: Seqno,
}

/// The state in which one update's entries leave the partition.
#[derive(Clone, Copy, Debug)]
pub(crate) enum UpdateEnd {
    /// The partition is consistent, and the update left out no prepare, commit or abort.
    Complete,
    /// The partition is consistent at the end of a snapshot that may have left out prepares,
    /// commits and aborts, as one from disk does. The source's progress stands in for them.
    /// Its high committed seqno is in `committed` instead, since a stock source sends none.
    Deduplicated {
        source: PartitionProgress,
        committed: Option<Seqno>,
    },
    /// The partition has only part of the snapshot from `start` to `end`. The other fields are the
    /// source's purge, high completed and high committed seqnos.
    MidSnapshot {
        start: Seqno,
        end: Seqno,
        purged: Seqno,
        completed: Seqno,
        committed: Option<Seqno>,
    },
}

impl UpdateEnd {
    fn committed(self) -> Option<Seqno> {
        match self {
            Self::Complete => None,
            Self::Deduplicated { committed, .. } | Self::MidSnapshot { committed, .. } => committed,
        }
    }
}

/// An entry was added to the engine records, or removed from them.
#[derive(Clone, Debug)]
pub(crate) enum RecordDelta {
    Added(Arc<OwnedEntry>),
    Removed(Arc<OwnedEntry>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct EngineRecords {
    pub(crate) progress: PartitionProgress,
    prepares: BTreeMap<Seqno, Arc<OwnedEntry>>,
    prepared_keys: KeySet,
    prepared_bytes: usize,
    fallback: FallbackCommits,
    manifest: Manifest,
    deltas: Vec<RecordDelta>,
    /// Whether the source of the current update has said which prepare it last committed.
    knows_last_commit: bool,
}

impl EngineRecords {
    pub(crate) fn prepares(&self) -> impl ExactSizeIterator<Item = &Arc<OwnedEntry>> {
        self.prepares.values()
    }

    /// Returns the open prepares of each transaction, in order.
    pub(crate) fn open_transactions(&self) -> Vec<Vec<Arc<OwnedEntry>>> {
        let open = Vec::from_iter(self.prepares().cloned());
        let transactions = open.chunk_by(|earlier, next| next.continues(earlier));
        transactions.map(<[_]>::to_vec).collect()
    }

    /// Whether the prepare before `prepare` was committed. That one must be complete.
    pub(crate) fn follows_a_commit(&self, prepare: &OwnedEntry) -> bool {
        self.progress.high_committed.0 + 1 >= prepare.seqno().0
    }

    /// Returns what a promotion must still commit of each transaction that part of a snapshot from
    /// disk has completed.
    pub(crate) fn fallback_commits(&self) -> Vec<Vec<Arc<OwnedEntry>>> {
        self.fallback.transactions()
    }

    pub(crate) fn prepared_keys(&self) -> &KeySet {
        &self.prepared_keys
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Returns the open prepare at `seqno`, if it is for this key.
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

    /// Whether `count` more prepares, of `bytes` in all, fit within `times` times the limits.
    pub(crate) fn has_room_for_prepares(&self, count: usize, bytes: usize, times: usize) -> bool {
        self.prepares.len() + count <= times * MAX_OPEN_PREPARES
            && self.prepared_bytes + bytes <= times * MAX_OPEN_PREPARE_BYTES
    }

    /// Starts an update. If it is part of a snapshot from disk, the whole transactions that the
    /// snapshot completes become fallback commits.
    pub(crate) fn begin(&mut self, ending: UpdateEnd) {
        self.knows_last_commit = ending.committed().is_some();
        let UpdateEnd::MidSnapshot {
            start, completed, ..
        } = ending
        else {
            return;
        };
        if self.prepares.range(..=completed).next().is_none() {
            return;
        }
        let mut transactions = self.open_transactions();
        transactions.retain(|prepares| {
            let (first, last) = (&prepares[0], &prepares[prepares.len() - 1]);
            (first.kind().part().is_first() || self.follows_a_commit(first))
                && last.kind().part().is_last()
                && last.seqno() <= start.min(completed)
        });
        self.complete_through(completed);
        for prepares in transactions {
            let last = prepares[prepares.len() - 1].seqno();
            for prepare in prepares {
                let kind = EntryKind::Commit(last, prepare.kind().part());
                let commit = Entry::new(prepare.entry().change, kind);
                self.add(Arc::new(OwnedEntry::new(&commit)));
            }
        }
    }

    /// Applies `entry`, which the caller has checked is valid as the next one.
    #[inline]
    pub(crate) fn apply(&mut self, entry: &Entry<'_>) {
        if !self.fallback.is_empty() {
            self.fallback.apply(entry, &mut self.deltas);
        }
        match entry.kind {
            // A change or a prepare meets an open prepare of its key only in a snapshot from disk,
            // which has left out the commit or abort.
            EntryKind::Plain if self.prepared_keys.is_empty() => {}
            EntryKind::Plain => self.supersede(entry),
            EntryKind::Prepare(..) => {
                self.supersede(entry);
                self.add(Arc::new(OwnedEntry::new(entry)));
            }
            EntryKind::Commit(prepared, _) => {
                self.note_commit(prepared);
                self.complete(prepared);
            }
            EntryKind::Abort(prepared, _) => self.complete(prepared),
            EntryKind::Created(_) | EntryKind::Dropped(_) => {
                self.add(Arc::new(OwnedEntry::new(entry)))
            }
            EntryKind::Advance | EntryKind::OldValue => {}
        }
    }

    /// Updates the progress after the last entry of an update.
    pub(crate) fn end(&mut self, ending: UpdateEnd) {
        self.note_commit(ending.committed().unwrap_or_default());
        match ending {
            UpdateEnd::Complete => {}
            UpdateEnd::Deduplicated { source, .. } => {
                self.complete_through(source.high_completed);
                let progress = &mut self.progress;
                progress.high_completed = progress.high_completed.max(source.high_completed);
                progress.high_prepared = progress.high_prepared.max(source.high_prepared);
                progress.purged = progress.purged.max(source.purged);
            }
            UpdateEnd::MidSnapshot {
                start,
                end,
                purged,
                completed,
                ..
            } => {
                self.complete_through(completed);
                self.progress.partial = Some((start, end));
                self.progress.purged = self.progress.purged.max(purged);
                return;
            }
        }
        self.fallback.remove_if(|_| true, &mut self.deltas);
        let last_open = self.prepares.keys().next_back().copied();
        let progress = &mut self.progress;
        progress.partial = None;
        let last_prepare = progress.high_completed.max(last_open.unwrap_or_default());
        progress.high_prepared = progress.high_prepared.max(last_prepare);
    }

    /// Completes the prepares whose commits or aborts a snapshot from disk has left out.
    pub(crate) fn complete_through(&mut self, completed: Seqno) {
        if completed > self.progress.high_completed {
            self.assume_commit(completed);
        }
        while let Some((&seqno, _)) = self.prepares.range(..=completed).next() {
            self.complete(seqno);
        }
    }

    /// Returns a copy with no open prepare and no fallback commit, whose deltas remove them all.
    pub(crate) fn without_prepares(&self) -> Self {
        let all = self.prepares().chain(self.fallback.all());
        Self {
            progress: self.progress,
            manifest: self.manifest.clone(),
            deltas: all.cloned().map(RecordDelta::Removed).collect(),
            ..Self::default()
        }
    }

    /// Returns the deltas since the last call, in order.
    pub(crate) fn take_deltas(&mut self) -> Vec<RecordDelta> {
        std::mem::take(&mut self.deltas)
    }

    fn add(&mut self, owned: Arc<OwnedEntry>) {
        let entry = owned.entry();
        if let EntryKind::Prepare(..) = entry.kind {
            self.prepared_keys.insert(entry.collection(), entry.key());
            self.prepared_bytes += owned.bytes();
            self.prepares.insert(entry.seqno(), Arc::clone(&owned));
        } else if let EntryKind::Commit(..) = entry.kind {
            self.fallback.insert(Arc::clone(&owned));
        } else if let Some(earlier) = self.manifest.insert(Arc::clone(&owned)) {
            self.deltas.push(RecordDelta::Removed(earlier));
        }
        self.deltas.push(RecordDelta::Added(owned));
    }

    /// Completes the open prepare of the entry's key, if there is one.
    fn supersede(&mut self, entry: &Entry<'_>) {
        let (collection, key) = (entry.collection(), entry.key());
        let is_for_key = |&&seqno: &&Seqno| self.prepare(seqno, collection, key).is_some();
        if self.prepared_keys.contains(collection, key)
            && let Some(&seqno) = self.prepares.keys().find(is_for_key)
        {
            self.assume_commit(seqno);
            self.complete(seqno);
        }
    }

    /// Counts a prepare whose outcome was left out as committed, since it may have been acknowledged.
    /// That is not done if the source has named its last commit. The prepare may have been aborted,
    /// and the replica would then refuse for ever a later source that never had it.
    fn assume_commit(&mut self, prepared: Seqno) {
        if !self.knows_last_commit {
            self.note_commit(prepared);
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
            self.deltas.push(RecordDelta::Removed(prepare));
        }
    }
}
