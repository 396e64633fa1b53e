//! Deduplication: finds the changes in a run that a later change to the same key supersedes.
//!
//! Batches and the DCP producer call `search` on a run, and then `take` for each of its changes.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::{Change, Seqno};

/// How much capacity is kept between runs. This memory is outside the budget, so a longer run frees
/// the excess. Its few allocations are then spread over at least this many changes.
const KEPT_KEYS: usize = 512;
const KEPT_KEY_BYTES: usize = 16 << 10;

/// The newest change so far to one key. `key` is a range of `SupersededChanges::keys`.
#[derive(Debug)]
struct NewestChange {
    hash: u64,
    collection: u32,
    key: Range<usize>,
    seqno: Seqno,
}

/// The superseded changes of one run. The keys are copied, so one value can serve run after run.
#[derive(Debug, Default)]
pub(crate) struct SupersededChanges {
    hasher: RandomState,
    keys: Vec<u8>,
    newest: HashTable<NewestChange>,
    /// The superseded seqnos, highest first, so that `take` pops them in rising order.
    found: Vec<Seqno>,
}

impl SupersededChanges {
    /// Finds the superseded changes of a new run, which must be in seqno order.
    pub(crate) fn search<'a>(&mut self, changes: impl Iterator<Item = Change<'a>>) {
        self.found.clear();
        self.found.shrink_to(KEPT_KEYS);
        let mut changes = changes.peekable();
        let Some(first) = changes.next().filter(|_| changes.peek().is_some()) else {
            return;
        };
        self.note(first);
        changes.for_each(|change| self.note(change));
        self.found.sort_unstable_by(|a, b| b.cmp(a));
        self.keys.clear();
        self.keys.shrink_to(KEPT_KEY_BYTES);
        self.newest.clear();
        self.newest.shrink_to(KEPT_KEYS, |newest| newest.hash);
    }

    /// Whether the change at `seqno` is superseded. Call it for each change of the run, in order.
    #[inline]
    pub(crate) fn take(&mut self, seqno: Seqno) -> bool {
        self.found.pop_if(|next| *next == seqno).is_some()
    }

    #[inline]
    fn note(&mut self, change: Change<'_>) {
        let (collection, key, seqno) = (change.metadata().collection, change.key(), change.seqno);
        let hash = self.hasher.hash_one((collection, key));
        let is_same = |known: &NewestChange| {
            known.collection == collection && self.keys[known.key.clone()] == *key
        };
        match self.newest.entry(hash, is_same, |known| known.hash) {
            Entry::Occupied(known) => self
                .found
                .push(std::mem::replace(&mut known.into_mut().seqno, seqno)),
            Entry::Vacant(new) => {
                let start = self.keys.len();
                self.keys.extend_from_slice(key);
                new.insert(NewestChange {
                    hash,
                    collection,
                    key: start..self.keys.len(),
                    seqno,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Edit, Metadata};

    fn dropped(superseded: &mut SupersededChanges, keys: &[(u32, &str)]) -> Vec<u64> {
        let changes = keys.iter().zip(1..).map(|(&(collection, key), seqno)| {
            let metadata = Metadata {
                collection,
                ..Metadata::default()
            };
            Edit::put(key.as_bytes(), b"")
                .with_metadata(metadata)
                .at(Seqno(seqno))
        });
        superseded.search(changes);
        Vec::from_iter((1..=keys.len() as u64).filter(|&seqno| superseded.take(Seqno(seqno))))
    }

    #[test]
    fn only_a_later_change_of_the_same_run_and_collection_supersedes() {
        let superseded = &mut SupersededChanges::default();
        let run = [
            (0, "a"),
            (0, "b"),
            (8, "a"),
            (0, "b"),
            (0, "a"),
            (0, "a"),
            (0, ""),
        ];
        assert_eq!(dropped(superseded, &run), [1, 2, 5]);
        assert_eq!(dropped(superseded, &[(0, "b"), (0, "a"), (0, "")]), [0; 0]);
        assert_eq!(dropped(superseded, &[(0, "a")]), [0; 0]);
    }

    #[test]
    fn a_long_run_gives_its_memory_back() {
        let (superseded, keys) = (&mut SupersededChanges::default(), 0..40_000);
        let keys = Vec::from_iter(keys.map(|index| format!("key {}", index / 2)));
        let run = Vec::from_iter(keys.iter().map(|key| (0, key.as_str())));
        assert_eq!(dropped(superseded, &run).len(), 20_000);
        dropped(superseded, &[(0, "a")]);
        let kept = superseded.keys.capacity()
            + superseded.newest.allocation_size()
            + superseded.found.capacity() * 8;
        assert!(kept <= 64 << 10, "{kept} bytes");
    }
}
