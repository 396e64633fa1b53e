//! A change with its place in a transaction, and the value that it replaced.
//!
//! `Batch::versions` makes these. In a batch's records an old value is an entry of its own, just
//! before its change, so the log's records and a reader of plain changes pay nothing for it.

use std::fmt;

use super::{Change, Edit, Entry, EntryKind, Op};
use crate::debug::Hidden;

/// What a key held before a change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldValue<'a> {
    /// The key had this value.
    Value(&'a [u8]),
    /// The key had no value.
    Absent,
    /// The request did not ask for [old values](crate::Request::old_values), or the store does not
    /// know this one.
    Unknown,
}

impl<'a> OldValue<'a> {
    /// Returns the entry that goes before `change`. It passes the same filters.
    pub(crate) fn entry_before(self, change: &Change<'a>) -> Option<Entry<'a>> {
        let mut edit = match self {
            Self::Value(value) => Edit::put(change.key(), value),
            Self::Absent => Edit::delete(change.key()),
            Self::Unknown => return None,
        };
        edit.metadata.collection = change.metadata().collection;
        Some(Entry::new(edit.at(change.seqno), EntryKind::OldValue))
    }

    /// Reads what [`Self::entry_before`] made.
    pub(crate) fn of_entry(entry: &Entry<'a>) -> Self {
        match entry.change.op() {
            Op::Put => Self::Value(entry.change.value()),
            Op::Delete | Op::Expire => Self::Absent,
        }
    }
}

impl fmt::Debug for OldValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(value) => f.debug_tuple("Value").field(&Hidden(value)).finish(),
            Self::Absent => f.write_str("Absent"),
            Self::Unknown => f.write_str("Unknown"),
        }
    }
}

/// One version of a key, as [`Batch::versions`](crate::Batch::versions) gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version<'a> {
    pub(crate) change: Change<'a>,
    pub(crate) old_value: OldValue<'a>,
    pub(crate) ends_transaction: bool,
}

impl<'a> Version<'a> {
    /// The change that made this version.
    pub fn change(&self) -> Change<'a> {
        self.change
    }

    /// The value that the change replaced.
    pub fn old_value(&self) -> OldValue<'a> {
        self.old_value
    }

    /// Whether the subscriber gets no more of this transaction in this partition.
    ///
    /// It is always false in a [compacted](crate::Batch::is_compacted) batch, whose transactions
    /// are not whole. Synchronous writes that commit together count as one transaction, and so do
    /// transactions that reached a replica together.
    pub fn ends_transaction(&self) -> bool {
        self.ends_transaction
    }
}
