//! The buffer that a store's scan fills during a backfill.
//!
//! A chunk holds records in the log's format, in seqno order. It merges the engine's open prepares
//! and collection events in among the store's changes. If those fill it, it ends early, and the
//! next scan starts from there.

use super::{Scanned, StoreError};
use crate::change::{Change, Entry, EntryKind, OwnedEntry, Seqno};
use crate::debug::debug_fields;
use crate::log::record;
use crate::sync::Arc;

/// Takes the changes of one call of [`View::scan`](super::View::scan).
///
/// The chunk checks each change. One that is out of order, outside the view, over the size limits
/// or pushed into a full chunk fails the stream, so a faulty store cannot corrupt a subscriber.
pub struct Chunk {
    bytes: Vec<u8>,
    full_at_bytes: usize,
    last: Seqno,
    view_high: Seqno,
    fault: Option<String>,
    /// The engine's entries that are still to be merged in, highest seqno first.
    engine_entries: Vec<Arc<OwnedEntry>>,
    /// The chunk ends at `last`, whatever the scan has pushed since or returns.
    is_cut: bool,
}

impl Chunk {
    /// `engine_entries` must be in seqno order.
    pub(crate) fn new(
        after: Seqno,
        view_high: Seqno,
        full_at_bytes: usize,
        engine_entries: &[Arc<OwnedEntry>],
    ) -> Self {
        let count = engine_entries.partition_point(|entry| entry.seqno() <= view_high);
        let highest_first = engine_entries[..count].iter().rev();
        let above = highest_first.take_while(|entry| entry.seqno() > after);
        Self {
            bytes: Vec::new(),
            full_at_bytes,
            last: after,
            view_high,
            fault: None,
            engine_entries: above.cloned().collect(),
            is_cut: false,
        }
    }

    /// Copies `change` in, and may allocate. A chunk that is not full has room for any one change.
    #[inline]
    pub fn push(&mut self, change: Change<'_>) {
        let in_order = self.last < change.seqno && change.seqno <= self.view_high;
        if !in_order || self.is_full() || change.edit.check_size().is_err() {
            return self.refuse(&change);
        }
        if !self.engine_entries.is_empty() {
            self.merge_engine_entries(change.seqno);
            if self.is_full() {
                self.is_cut = true;
                return;
            }
        }
        let entry = Entry::new(change, EntryKind::Plain);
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

    /// The last seqno that the chunk takes. It is the view's high seqno, unless the chunk stands in
    /// for missing versions.
    #[doc(hidden)]
    pub fn through(&self) -> Seqno {
        self.view_high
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
    fn merge_engine_entries(&mut self, before: Seqno) {
        while !self.is_full()
            && let Some(entry) = self.engine_entries.pop_if(|entry| entry.seqno() < before)
        {
            record::append(&entry.entry(), &mut self.bytes);
            self.last = entry.seqno();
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

    /// Returns the records, and the seqno through which they cover the view.
    pub(crate) fn finish(mut self, scanned: Scanned) -> Result<(Vec<u8>, Seqno), StoreError> {
        if scanned == Scanned::All && !self.is_cut {
            self.merge_engine_entries(Seqno::MAX);
            self.is_cut = !self.engine_entries.is_empty();
        }
        match (self.fault, scanned) {
            (Some(fault), _) => Err(StoreError::BrokeContract(fault)),
            (None, _) if self.is_cut => Ok((self.bytes, self.last)),
            (None, Scanned::All) => Ok((self.bytes, self.view_high)),
            (None, Scanned::Part) if self.bytes.is_empty() => {
                let last = self.last;
                let fault = format!("a scan after seqno {last} neither ended nor gave a change");
                Err(StoreError::BrokeContract(fault))
            }
            (None, Scanned::Part) => Ok((self.bytes, self.last)),
        }
    }
}

debug_fields!(Chunk {
    bytes: Hidden,
    last
});
