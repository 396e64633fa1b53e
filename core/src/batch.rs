//! A run of changes, as a subscriber gets it.

use std::collections::hash_map::Entry;
use std::fmt;
use std::iter::FusedIterator;

use foldhash::{HashMap, HashMapExt};

use crate::change::{Change, PartitionId};
use crate::history::Position;
use crate::log::{Pieces, Records, record};

/// Changes to one partition, in seqno order, and the position after them.
///
/// A batch borrows nothing, and can be sent to another thread. From memory it is a view into the
/// log, which keeps that part of the log from being reused until it is dropped.
///
/// A batch may be empty. It then only moves the position, past changes that no longer exist.
pub struct Batch {
    records: Records,
    position: Position,
}

impl Batch {
    pub(crate) fn new(records: Records, position: Position) -> Self {
        Self { records, position }
    }

    /// The partition that changed.
    pub fn partition(&self) -> PartitionId {
        self.position.partition()
    }

    /// The changes. Reading them takes no lock and allocates nothing.
    #[inline]
    pub fn changes(&self) -> Changes<'_> {
        Changes {
            piece: record::Reader::default(),
            later: self.records.pieces(),
        }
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

    /// Drops each change that a later one in the batch supersedes.
    pub(crate) fn into_latest_only(self) -> Self {
        let mut newest = HashMap::new();
        let mut superseded = Vec::new();
        for change in self.changes() {
            match newest.entry((change.metadata().collection, change.key())) {
                Entry::Occupied(mut entry) => superseded.push(entry.insert(change.seqno())),
                Entry::Vacant(entry) => drop(entry.insert(change.seqno())),
            }
        }
        if superseded.is_empty() {
            return self;
        }
        superseded.sort_unstable();
        let mut superseded = superseded.into_iter().peekable();
        let mut bytes = Vec::new();
        for change in self.changes() {
            if superseded.next_if_eq(&change.seqno()).is_none() {
                record::append(&change, &mut bytes);
            }
        }
        Self::new(Records::owned(bytes), self.position)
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

/// The changes of a [`Batch`].
#[derive(Clone)]
pub struct Changes<'a> {
    piece: record::Reader<'a>,
    later: Pieces<'a>,
}

impl<'a> Iterator for Changes<'a> {
    type Item = Change<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Change<'a>> {
        while self.piece.0.is_empty() {
            self.piece = record::Reader(self.later.next()?);
        }
        self.piece.next().map(|record| record.change)
    }
}

impl FusedIterator for Changes<'_> {}

impl fmt::Debug for Changes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
