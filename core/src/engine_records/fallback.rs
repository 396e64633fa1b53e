//! The synchronous writes that a replica commits if it is promoted with part of a snapshot from disk.
//!
//! Such a snapshot completes prepares without saying how they ended, and their rows may be in the
//! part that never arrives. The replica may have acknowledged them, so it keeps each as a *fallback
//! commit* until the snapshot is whole, or shows that the write is not needed.
//!
//! A fallback commit has its prepare's seqno, and its kind names the last prepare of its
//! transaction. Only transactions that were open at the last consistent point are kept, so they
//! are within the limits on open prepares.

use std::collections::BTreeMap;

use super::RecordDelta;
use crate::change::{Entry, EntryKind, KeySet, OwnedEntry, Seqno};
use crate::sync::Arc;

#[derive(Clone, Debug, Default)]
pub(super) struct FallbackCommits {
    commits: BTreeMap<Seqno, Arc<OwnedEntry>>,
    keys: KeySet,
}

/// Returns the seqno of the last prepare in the transaction of a fallback commit.
fn transaction_of(commit: &OwnedEntry) -> Option<Seqno> {
    match commit.kind() {
        EntryKind::Commit(last, _) => Some(last),
        _ => None,
    }
}

impl FallbackCommits {
    pub(super) fn is_empty(&self) -> bool {
        self.commits.is_empty()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<OwnedEntry>> {
        self.commits.values()
    }

    pub(super) fn transactions(&self) -> Vec<Vec<Arc<OwnedEntry>>> {
        let all = Vec::from_iter(self.all().cloned());
        let transactions = all.chunk_by(|a, b| transaction_of(a) == transaction_of(b));
        transactions.map(<[_]>::to_vec).collect()
    }

    pub(super) fn insert(&mut self, commit: Arc<OwnedEntry>) {
        let entry = commit.entry();
        self.keys.insert(entry.collection(), entry.key());
        self.commits.insert(commit.seqno(), commit);
    }

    /// Removes the commits that `entry`, a later entry of the snapshot, rules out.
    #[cold]
    pub(super) fn apply(&mut self, entry: &Entry<'_>, deltas: &mut Vec<RecordDelta>) {
        let (collection, key) = (entry.collection(), entry.key());
        if let EntryKind::Dropped(_) = entry.kind {
            return self.remove_if(|commit| commit.entry().collection() == collection, deltas);
        }
        let has_a_key = entry.kind.is_change() || entry.kind.is_synchronous();
        if !has_a_key || !self.keys.contains(collection, key) {
            return;
        }
        let is_for_key = |commit: &&Arc<OwnedEntry>| {
            commit.entry().collection() == collection && commit.entry().key() == key
        };
        let Some(found) = self.all().find(is_for_key).cloned() else {
            return;
        };
        if entry.kind.is_change() {
            // The row is that of the commit, or a newer one.
            self.remove(found.seqno(), deltas);
        } else {
            // A commit's row would have come before the key's next prepare, so this was aborted.
            let aborted = transaction_of(&found);
            self.remove_if(|commit| transaction_of(commit) == aborted, deltas);
        }
    }

    pub(super) fn remove_if(
        &mut self,
        is_over: impl Fn(&OwnedEntry) -> bool,
        deltas: &mut Vec<RecordDelta>,
    ) {
        let over = self.all().filter(|commit| is_over(commit));
        for seqno in Vec::from_iter(over.map(|commit| commit.seqno())) {
            self.remove(seqno, deltas);
        }
    }

    fn remove(&mut self, seqno: Seqno, deltas: &mut Vec<RecordDelta>) {
        if let Some(commit) = self.commits.remove(&seqno) {
            let entry = commit.entry();
            self.keys.remove(entry.collection(), entry.key());
            deltas.push(RecordDelta::Removed(commit));
        }
    }
}
