//! The unflushed journal, in memory, sorted out by partition and indexed by key.
//!
//! This is only a cache for readers, and no commit touches it. A reader adds the rows that its own
//! snapshot has and the cache lacks. Each version records its row, so a reader with an older
//! snapshot can leave out what came later. A flush starts a new tail.

use std::hash::BuildHasher;
use std::ops::ControlFlow;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::entry::{StoredEntry, StoredVersion};
use super::error::FileError;
use super::journal::{self, JournalItem, PartitionSeqnos};
use super::rows::{GO_ON, RowReader};
use super::versions::VersionReader;
use crate::change::{PartitionId, Seqno};
use crate::encoding::Fields;
use crate::sync::{Mutex, MutexGuard};

pub(super) struct Tail {
    pub(super) first_row: u64,
    /// The first row that has not been added. This lock is taken before a partition's.
    next_row: Mutex<u64>,
    partitions: Box<[Mutex<PartitionTail>]>,
}

impl Tail {
    pub(super) fn new(first_row: u64, partitions: u16) -> Self {
        Self {
            first_row,
            next_row: Mutex::new(first_row),
            partitions: (0..partitions).map(|_| Mutex::default()).collect(),
        }
    }

    /// Adds the rows below `end_row` that it lacks.
    pub(super) fn catch_up(&self, reader: RowReader<'_>, end_row: u64) -> Result<(), FileError> {
        let (mut next_row, count) = (self.next_row.lock(), self.partitions.len() as u16);
        journal::scan(reader, *next_row..end_row, |key, row| {
            // The first pass makes sure that a malformed row adds nothing.
            row.for_each(count, |_, _| ())?;
            row.for_each(count, |partition, item| {
                (self.partitions[usize::from(partition)].lock()).push(
                    key.number(),
                    row.transaction,
                    item,
                )
            })?;
            *next_row += 1;
            GO_ON
        })
    }

    /// Only a partition that is read gets indexed, so one lookup does not pay for them all.
    pub(super) fn partition(&self, partition: PartitionId) -> MutexGuard<'_, PartitionTail> {
        let mut tail = self.partitions[usize::from(partition)].lock();
        while tail.indexed < tail.versions.len() {
            tail.index_next();
        }
        tail
    }
}

/// One change in the tail.
struct TailVersion {
    row: u64,
    seqno: Seqno,
    /// Where its entry starts. That of a retained change is the start of a [`StoredVersion`].
    offset: usize,
    /// The row of the key's next version, or `u64::MAX`.
    superseded_in: u64,
    /// The index of the key's previous version.
    previous: Option<u32>,
}

/// A method that takes `end_row` leaves out that row and all later ones. Seqnos only rise in a tail,
/// since a rollback flushes the journal first.
#[derive(Default)]
pub(super) struct PartitionTail {
    entries: Vec<u8>,
    versions: Vec<TailVersion>,
    /// The seqnos that the engine's updates have set, each with its row.
    seqnos: Vec<(u64, PartitionSeqnos)>,
    /// The seqno of the last item.
    high: Seqno,
    /// Each pair is a range of seqnos that is not retained: above the first, and up to the second.
    missing: Vec<(Seqno, Seqno)>,
    /// The hash of each key, and the index of its newest version.
    newest: HashTable<(u64, u32)>,
    /// How many of the versions are in `newest`, and linked to their keys' earlier ones.
    indexed: usize,
    hasher: foldhash::fast::RandomState,
}

fn entry_at<'a>(entries: &'a [u8], version: &TailVersion) -> StoredEntry<'a> {
    StoredEntry::decode(&mut Fields::new(&entries[version.offset..]))
        .expect("it was decoded before")
}

fn between(
    versions: &[TailVersion],
    after: Seqno,
    through: Seqno,
) -> impl Iterator<Item = &TailVersion> {
    versions[versions.partition_point(|version| version.seqno <= after)..]
        .iter()
        .take_while(move |version| version.seqno <= through)
}

impl PartitionTail {
    fn push(&mut self, row: u64, transaction: u64, item: JournalItem<'_>) {
        let (after, through) = (self.high, self.high.max(item.seqno()));
        match self.missing.last_mut() {
            _ if item.is_retained() || after == through => {}
            Some(last) if last.1 == after => last.1 = through,
            _ => self.missing.push((after, through)),
        }
        self.high = through;
        let entry = match item {
            JournalItem::Change(entry, _) => entry,
            JournalItem::Seqnos(later, _) => {
                let mut seqnos = self.seqnos.last().map(|last| last.1).unwrap_or_default();
                seqnos.advance(later);
                return self.seqnos.push((row, seqnos));
            }
        };
        let (seqno, offset) = (entry.seqno, self.entries.len());
        self.versions.push(TailVersion {
            row,
            seqno,
            offset,
            superseded_in: u64::MAX,
            previous: None,
        });
        match item.version(transaction) {
            Some(version) => version.encode(&mut self.entries),
            None => self.entries.extend_from_slice(entry.bytes),
        }
    }

    fn index_next(&mut self) {
        let index = self.indexed;
        let entry = entry_at(&self.entries, &self.versions[index]);
        let name = (entry.collection, entry.key);
        let hash = self.hasher.hash_one(name);
        let is_same = |&(other_hash, other): &(u64, u32)| {
            other_hash == hash && {
                let other = entry_at(&self.entries, &self.versions[other as usize]);
                (other.collection, other.key) == name
            }
        };
        match self.newest.entry(hash, is_same, |&(hash, _)| hash) {
            Entry::Occupied(mut newest) => {
                let previous = std::mem::replace(&mut newest.get_mut().1, index as u32);
                self.versions[previous as usize].superseded_in = self.versions[index].row;
                self.versions[index].previous = Some(previous);
            }
            Entry::Vacant(new) => _ = new.insert((hash, index as u32)),
        }
        self.indexed += 1;
    }

    fn versions(&self, end_row: u64) -> &[TailVersion] {
        &self.versions[..self
            .versions
            .partition_point(|version| version.row < end_row)]
    }

    pub(super) fn has_changes(&self, end_row: u64) -> bool {
        !self.versions(end_row).is_empty()
    }

    /// Moves `seqnos` on from where the segments end.
    pub(super) fn advance(&self, seqnos: &mut PartitionSeqnos, end_row: u64) {
        if let [.., (_, later)] =
            self.seqnos[..self.seqnos.partition_point(|(row, _)| *row < end_row)]
        {
            seqnos.advance(later);
        }
        if let Some(last) = self.versions(end_row).last() {
            seqnos.high = seqnos.high.max(last.seqno);
        }
    }

    /// The newest entry of a key.
    #[inline]
    pub(super) fn find(
        &self,
        collection: u32,
        key: &[u8],
        end_row: u64,
    ) -> Option<StoredEntry<'_>> {
        let hash = self.hasher.hash_one((collection, key));
        let &(_, newest) = self.newest.find(hash, |&(other_hash, index)| {
            other_hash == hash && {
                let entry = entry_at(&self.entries, &self.versions[index as usize]);
                (entry.collection, entry.key) == (collection, key)
            }
        })?;
        let mut version = &self.versions[newest as usize];
        while version.row >= end_row {
            version = &self.versions[version.previous? as usize];
        }
        Some(entry_at(&self.entries, version))
    }

    /// The newest entry of each key that last changed above `after` and through `through`, in
    /// seqno order.
    pub(super) fn newest_between(
        &self,
        (after, through): (Seqno, Seqno),
        end_row: u64,
    ) -> impl Iterator<Item = StoredEntry<'_>> {
        between(self.versions(end_row), after, through)
            .filter(move |version| version.superseded_in >= end_row)
            .map(|version| entry_at(&self.entries, version))
    }

    /// Goes on with `reader`, which has passed the blocks, as far as the view's `high` seqno.
    pub(super) fn read_versions(
        &self,
        reader: &mut VersionReader<'_, '_>,
        high: Seqno,
    ) -> ControlFlow<()> {
        let passed = (self.missing).partition_point(|&(_, through)| through <= reader.reached);
        let missing = self.missing[passed..].iter().copied();
        for (after, through) in
            (missing.take_while(|&(after, _)| after < high)).chain([(high, high)])
        {
            for version in between(&self.versions, reader.reached, after) {
                let Some(version) =
                    StoredVersion::decode(&mut Fields::new(&self.entries[version.offset..]))
                else {
                    // Only seqnos that fall, in a damaged journal, put another item here.
                    return ControlFlow::Break(());
                };
                reader.push(&version)?;
            }
            reader.pass(after, false)?;
            reader.pass(through.min(high), true)?;
        }
        ControlFlow::Continue(())
    }
}
