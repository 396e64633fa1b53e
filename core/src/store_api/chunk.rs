//! The buffer that a scan fills.

use std::fmt;

use super::{Scanned, StoreError};
use crate::change::{Change, Entry, Kind, OwnedEntry, Seqno};
use crate::log::record;
use crate::sync::Arc;

/// Takes the changes of one call of [`View::scan`](super::View::scan).
///
/// It checks them as they come. A change out of order, outside the view, over the size limits or
/// pushed into a full chunk fails the stream, so a faulty store cannot corrupt a subscriber.
pub struct Chunk {
    bytes: Vec<u8>,
    full_at_bytes: usize,
    last: Seqno,
    view_high: Seqno,
    fault: Option<String>,
    /// The engine's own entries, to go in among the store's changes. The next is the last.
    own: Vec<Arc<OwnedEntry>>,
}

impl Chunk {
    /// `own` is in seqno order.
    pub(crate) fn new(
        after: Seqno,
        view_high: Seqno,
        full_at_bytes: usize,
        own: &[Arc<OwnedEntry>],
    ) -> Self {
        Self {
            bytes: Vec::new(),
            full_at_bytes,
            last: after,
            view_high,
            fault: None,
            own: own
                .iter()
                .rev()
                .take_while(|entry| entry.seqno() > after)
                .cloned()
                .collect(),
        }
    }

    /// Copies `change` in. A chunk that is not full has room for any one change. It may allocate.
    #[inline]
    pub fn push(&mut self, change: Change<'_>) {
        let in_order = self.last < change.seqno && change.seqno <= self.view_high;
        if !in_order || self.is_full() || change.edit.check_size().is_err() {
            return self.refuse(&change);
        }
        if !self.own.is_empty() {
            self.add_own(change.seqno);
        }
        let entry = Entry::new(change, Kind::Plain);
        let len = record::encoded_len(&entry);
        if len > self.bytes.capacity() - self.bytes.len() {
            self.grow(len, change.seqno);
        }
        record::append(&entry, &mut self.bytes);
        self.last = change.seqno;
    }

    /// Whether the scan must return now.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= self.full_at_bytes || self.fault.is_some()
    }

    /// Reserves for the rest of the view at this record's size, but no more than a full chunk.
    #[cold]
    fn grow(&mut self, record_bytes: usize, seqno: Seqno) {
        let records_left = usize::try_from(self.view_high.0 - seqno.0).unwrap_or(usize::MAX);
        let guess = record_bytes
            .saturating_mul(records_left)
            .max(self.bytes.len());
        let room = self.full_at_bytes.saturating_sub(self.bytes.len());
        self.bytes.reserve_exact(record_bytes + guess.min(room));
    }

    #[cold]
    fn add_own(&mut self, before: Seqno) {
        while let Some(own) = self.own.pop_if(|own| own.seqno() < before) {
            record::append(&own.entry(), &mut self.bytes);
        }
    }

    #[cold]
    fn refuse(&mut self, change: &Change<'_>) {
        let (seqno, last, high) = (change.seqno, self.last, self.view_high);
        let fault = match change.edit.check_size() {
            Err(too_large) => format!("at seqno {seqno}, {too_large}"),
            Ok(()) if seqno <= last => format!("a scan gave seqno {seqno} after {last}"),
            Ok(()) if seqno > high => format!("a view that ends at {high} gave seqno {seqno}"),
            Ok(()) => format!("a scan pushed seqno {seqno} into a full chunk"),
        };
        self.fault.get_or_insert(fault);
    }

    /// The records, and the seqno through which they cover the view.
    pub(crate) fn finish(mut self, scanned: Scanned) -> Result<(Vec<u8>, Seqno), StoreError> {
        if scanned == Scanned::All {
            self.add_own(Seqno::MAX);
        }
        match (self.fault, scanned) {
            (Some(fault), _) => Err(StoreError::BrokeContract(fault)),
            (None, Scanned::All) => Ok((self.bytes, self.view_high)),
            (None, Scanned::Part) if self.bytes.is_empty() => {
                Err(StoreError::BrokeContract(format!(
                    "a scan after seqno {} neither ended nor gave a change",
                    self.last
                )))
            }
            (None, Scanned::Part) => Ok((self.bytes, self.last)),
        }
    }
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chunk")
            .field("bytes", &self.bytes.len())
            .field("last", &self.last)
            .finish_non_exhaustive()
    }
}
