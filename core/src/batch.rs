//! A batch of changes, and its iterators.
//!
//! A stream builds a batch from the log or from a backfill chunk, and a remote subscription from a
//! message. Its encoded entries include the engine's own, which [`Batch::changes`] skips.

use std::fmt;
use std::iter::FusedIterator;

use crate::backfill::ViewSummary;
use crate::change::{
    Change, CollectionChange, Entry, EntryKind, OldValue, PartitionId, SupersededChanges, Version,
};
use crate::history::Position;
use crate::log::{Pieces, Records, record};
use crate::notice::{DiscardNotice, UnreadNotice};

/// Changes to one partition, in seqno order, and the position after them.
///
/// A batch borrows nothing, and can be sent to another thread. A batch from memory points into the
/// log, and keeps that part of the log from being reused until the batch is dropped.
///
/// A batch may be empty. It then only moves the position, past changes that no longer exist or
/// that the subscriber does not get.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// # use seqfeed::{Config, Engine};
/// use seqfeed::{Durability, Edit, Op, Request, Seqno};
///
/// # let store = seqfeed::stores::memory::MemoryStore::new();
/// # let engine = Engine::open(store.clone(), Config::new())?;
/// # let partition = engine.partition(0)?;
/// let mut feed = engine.subscribe(Request::from_now())?;
/// store.write(&partition, [Edit::put(b"tea", b"2"), Edit::delete(b"milk")], Durability::Synced)?;
///
/// let batch = feed.batches().next().unwrap()?;
/// let ops = Vec::from_iter(batch.changes().map(|change| change.op()));
/// assert_eq!(ops, [Op::Put, Op::Delete]);
/// assert_eq!(batch.position().seqno(), Seqno(2));
/// assert!(batch.is_consistent());
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Batch {
    records: Records,
    position: Position,
    /// The view of the store that the batch came from, unless it came from memory.
    pub(crate) view: Option<ViewSummary>,
    pub(crate) is_compacted: bool,
    notice: Option<Box<DiscardNotice>>,
}

impl Batch {
    pub(crate) fn new(records: Records, position: Position, view: Option<ViewSummary>) -> Self {
        Self {
            records,
            position,
            view,
            is_compacted: view.is_some(),
            notice: None,
        }
    }

    /// Records that the batch drops a collection of which the reader may hold keys.
    pub(crate) fn set_dropped(&mut self, collection: u32) {
        self.notice = Some(Box::new(DiscardNotice::new(
            self.partition(),
            Some(collection),
        )));
    }

    #[cfg(feature = "net")]
    pub(crate) fn dropped(&self) -> Option<u32> {
        self.notice.as_ref()?.collection
    }

    /// Makes the batch record in `unread` if it is freed before its collection drops have been read.
    #[inline]
    pub(crate) fn report_to(&mut self, unread: &UnreadNotice) {
        if let Some(notice) = &mut self.notice {
            notice.report_to(unread);
        }
    }

    pub(crate) fn mark_drops_read(&self) {
        self.notice.iter().for_each(|notice| notice.mark_read());
    }

    /// The partition that changed.
    pub fn partition(&self) -> PartitionId {
        self.position.partition()
    }

    /// The changes. Reading them takes no lock and allocates nothing.
    #[inline]
    pub fn changes(&self) -> Changes<'_> {
        Changes(self.entries())
    }

    /// The same changes, each with its [old value](crate::Request::old_values) and whether it ends
    /// its transaction. Reading them takes no lock and allocates nothing.
    pub fn versions(&self) -> Versions<'_> {
        Versions {
            entries: self.entries(),
            is_compacted: self.is_compacted,
        }
    }

    /// The collections that were created or dropped. Create before applying the changes, and drop
    /// afterwards: a dropped collection's keys get no tombstones.
    ///
    /// If a batch drops a collection whose keys the reader may hold, and the batch is freed without this
    /// call, the next read fails with [`IgnoredDrop`](crate::RecvError::IgnoredDrop).
    pub fn collection_changes(&self) -> impl Iterator<Item = CollectionChange<'_>> {
        self.mark_drops_read();
        self.entries().filter_map(|entry| entry.collection_change())
    }

    /// Where to resume once all of this batch has been applied.
    pub fn position(&self) -> &Position {
        &self.position
    }

    /// Whether the reader, having applied this batch, holds a state that the partition once had.
    /// That is never the case inside a transaction.
    pub fn is_consistent(&self) -> bool {
        self.position.is_consistent()
    }

    /// Whether the batch may lack versions that later ones have replaced. No key's newest is ever
    /// missing.
    ///
    /// That is so for a batch from the store, for one that came to this copy by replication, and
    /// under [`latest_only`](crate::Request::latest_only). Under
    /// [`every_version`](crate::Request::every_version) it is so only after an
    /// [`Event::MissingVersions`](crate::Event::MissingVersions).
    pub fn is_compacted(&self) -> bool {
        self.is_compacted
    }

    #[inline]
    pub(crate) fn entries(&self) -> Entries<'_> {
        Entries {
            piece: record::RecordReader::default(),
            later: self.records.pieces(),
        }
    }

    /// Returns the encoded records, in slices that each hold whole records.
    #[cfg(feature = "net")]
    pub(crate) fn pieces(&self) -> Pieces<'_> {
        self.records.pieces()
    }

    /// Keeps only the entries that `keep` accepts. It copies them, unless it keeps them all.
    /// The last one that it keeps of each transaction then ends that.
    pub(crate) fn retain(self, mut keep: impl FnMut(&Entry<'_>) -> bool) -> Self {
        let mut entries = self.entries();
        let Some(kept) = entries.position(|entry| !keep(&entry)) else {
            return self;
        };
        let judged = (self.entries().zip(0..=kept))
            .map(|(entry, index)| (entry, index < kept))
            .chain(entries.map(|entry| (entry, keep(&entry))));
        let max_bytes: usize = self.records.pieces().map(<[u8]>::len).sum();
        let (mut bytes, mut last) = (Vec::new(), None);
        let mut append = |entry: Entry<'_>| {
            // The allocation waits for the first survivor, since a filter often keeps nothing.
            bytes.reserve_exact(max_bytes - bytes.len());
            record::append(&entry, &mut bytes);
        };
        judged.for_each(|(entry, is_kept)| {
            if is_kept {
                last.replace(entry).into_iter().for_each(&mut append);
            } else if let Some(last) = &mut last {
                last.ends_transaction |= entry.ends_transaction;
            }
        });
        last.into_iter().for_each(append);
        bytes.shrink_to_fit();
        Self {
            records: Records::owned(bytes),
            ..self
        }
    }

    /// Drops each change that a later one in the batch supersedes.
    pub(crate) fn into_latest_only(mut self, superseded: &mut SupersededChanges) -> Self {
        self.is_compacted = true;
        superseded.search(self.changes());
        self.retain(|entry| !superseded.take(entry.seqno()))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("changes", &self.changes().count())
            .field("position", &self.position)
            .finish()
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = Change<'a>;
    type IntoIter = Changes<'a>;

    #[inline]
    fn into_iter(self) -> Changes<'a> {
        self.changes()
    }
}

#[derive(Clone)]
pub(crate) struct Entries<'a> {
    piece: record::RecordReader<'a>,
    later: Pieces<'a>,
}

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry<'a>> {
        while self.piece.0.is_empty() {
            self.piece = record::RecordReader(self.later.next()?);
        }
        self.piece.next()
    }
}

/// The changes of a [`Batch`].
#[derive(Clone)]
pub struct Changes<'a>(Entries<'a>);

impl<'a> Iterator for Changes<'a> {
    type Item = Change<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Change<'a>> {
        loop {
            let entry = self.0.next()?;
            if entry.kind.is_change() {
                return Some(entry.change);
            }
        }
    }
}

impl FusedIterator for Changes<'_> {}

impl fmt::Debug for Changes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// The [versions](Batch::versions) of a [`Batch`].
#[derive(Clone)]
pub struct Versions<'a> {
    entries: Entries<'a>,
    is_compacted: bool,
}

impl<'a> Iterator for Versions<'a> {
    type Item = Version<'a>;

    fn next(&mut self) -> Option<Version<'a>> {
        let mut old_value = OldValue::Unknown;
        let entry = self.entries.find(|entry| {
            if entry.kind == EntryKind::OldValue {
                old_value = OldValue::of_entry(entry);
            }
            entry.kind.is_change()
        })?;
        // One of the engine's own entries may be the last of the transaction.
        let mut rest = (self.entries.clone()).take_while(|later| !later.kind.is_change());
        Some(Version {
            change: entry.change,
            old_value,
            ends_transaction: !self.is_compacted
                && (entry.ends_transaction || rest.any(|later| later.ends_transaction)),
        })
    }
}

impl FusedIterator for Versions<'_> {}

impl fmt::Debug for Versions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
