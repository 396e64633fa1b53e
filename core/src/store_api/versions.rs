//! How a store that retains every version gives them to a backfill. Only the history in
//! `stores::map` does, so these types are not part of the API.
//!
//! A [`VersionChunk`] holds whole transactions, unless one transaction is larger than a chunk. It
//! applies the reader's filter itself, so that the last change that the reader gets of a
//! transaction is always marked as the transaction's end, wherever the chunks are cut.

use super::StoreError;
use crate::change::{Change, Entry, EntryKind, OldValue, OwnedEntry, Seqno};
use crate::debug::debug_fields;
use crate::history::Filter;
use crate::log::record::{self, RecordReader};
use crate::sync::Arc;

/// What a store retains of the changes that it commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeptHistory {
    /// Each key's newest version.
    Newest,
    /// Every version, for some time.
    Versions,
    /// Every version and the value that it replaced, for some time.
    OldValues,
}

/// How far [`View::scan_versions`](super::View::scan_versions) got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScannedVersions {
    /// The scan pushed every version through this seqno. Unless the chunk refused the next one, the
    /// view ends there, or the next versions are missing.
    Through(Seqno),
    /// The scan pushed nothing, because the store lacks the versions through this seqno.
    MissingThrough(Seqno),
}

/// What one chunk is to hold.
pub(crate) struct VersionRange<'a> {
    pub(crate) after: Seqno,
    /// Whether the last chunk was cut at `after`, inside a transaction.
    pub(crate) starts_inside: bool,
    /// The chunk takes no transaction that starts above this seqno.
    pub(crate) stop: Seqno,
    /// The end of a transaction at or above `stop`. The reader may see nothing beyond it.
    pub(crate) limit: Seqno,
    pub(crate) full_at_bytes: usize,
    pub(crate) wants_old_values: bool,
    pub(crate) filter: Option<&'a Filter>,
}

/// The records of a chunk, which cover every seqno through `through`.
pub(crate) struct VersionRecords {
    pub(crate) records: Vec<u8>,
    pub(crate) through: Seqno,
    pub(crate) ends_inside: bool,
}

/// Takes the versions of one call of [`View::scan_versions`](super::View::scan_versions).
pub struct VersionChunk<'a> {
    range: VersionRange<'a>,
    /// The engine's entries that are still to be merged in, in seqno order.
    engine_entries: &'a [Arc<OwnedEntry>],
    bytes: Vec<u8>,
    /// The record of the last change, until the next shows whether it ends its transaction.
    held: Vec<u8>,
    /// This counts what the filter drops too, so that no scan is long.
    scanned_bytes: usize,
    last: Seqno,
    transaction: Option<u64>,
    /// The length of `bytes` and the seqno at the end of the last whole transaction.
    whole: (usize, Seqno),
    /// Where the chunk ends and whether that is inside a transaction, once it has refused a version.
    cut: Option<Result<(Seqno, bool), String>>,
}

impl<'a> VersionChunk<'a> {
    pub(crate) fn new(range: VersionRange<'a>, engine_entries: &'a [Arc<OwnedEntry>]) -> Self {
        let after = range.after;
        let passed = engine_entries.partition_point(|entry| entry.seqno() <= after);
        Self {
            range,
            engine_entries: &engine_entries[passed..],
            bytes: Vec::new(),
            held: Vec::new(),
            scanned_bytes: 0,
            last: after,
            transaction: None,
            whole: (0, after),
            cut: None,
        }
    }

    /// Copies a version in, or returns false, and the scan must then return. The versions of one
    /// transaction have the same number as `transaction`, and those of the next have another.
    #[must_use]
    pub fn push(&mut self, change: Change<'_>, old_value: OldValue<'_>, transaction: u64) -> bool {
        if self.cut.is_none() {
            self.cut = self.take(change, old_value, transaction).transpose();
        }
        self.cut.is_none()
    }

    /// Returns the cut, if the version does not belong in this chunk.
    fn take(
        &mut self,
        change: Change<'_>,
        old_value: OldValue<'_>,
        transaction: u64,
    ) -> Result<Option<(Seqno, bool)>, String> {
        let (seqno, last, full_at_bytes) = (change.seqno, self.last, self.range.full_at_bytes);
        let previous = self.transaction.replace(transaction);
        let is_same = previous.map_or(self.range.starts_inside, |id| id == transaction);
        if seqno <= last || (is_same && seqno > self.range.limit) {
            return Err(format!(
                "a scan of versions gave seqno {seqno} after {last}"
            ));
        }
        (change.edit.check_size()).map_err(|too_large| format!("at seqno {seqno}, {too_large}"))?;
        if !is_same {
            self.end_transaction(last);
            if seqno > self.range.stop {
                return Ok(Some((last.max(self.range.stop), false)));
            }
            if self.scanned_bytes >= full_at_bytes {
                return Ok(Some((last, false)));
            }
        }
        let entry = Entry::new(change, EntryKind::Plain);
        let old = (old_value.entry_before(&change)).filter(|_| self.range.wants_old_values);
        if self.range.filter.is_none_or(|filter| filter.passes(&entry)) {
            if self.bytes.len() + self.held.len() >= full_at_bytes {
                return Ok(Some(self.cut_transaction()));
            }
            self.bytes.append(&mut self.held);
            self.merge_engine_entries(seqno);
            old.inspect(|old| record::append(old, &mut self.bytes));
            record::append(&entry, &mut self.held);
        }
        self.scanned_bytes += record::encoded_len(&entry);
        self.scanned_bytes += old.as_ref().map_or(0, record::encoded_len);
        self.last = seqno;
        Ok(None)
    }

    /// Leaves the unfinished transaction to the next chunk, unless it is all that this one has.
    fn cut_transaction(&mut self) -> (Seqno, bool) {
        let (len, seqno) = self.whole;
        if seqno == self.range.after {
            self.bytes.append(&mut self.held);
            return (self.last, true);
        }
        self.bytes.truncate(len);
        self.held.clear();
        (seqno, false)
    }

    fn end_transaction(&mut self, through: Seqno) {
        if let Some(mut entry) = RecordReader(&self.held).next() {
            entry.ends_transaction = true;
            record::append(&entry, &mut self.bytes);
        }
        self.held.clear();
        self.merge_engine_entries(through);
        self.whole = (self.bytes.len(), through);
    }

    fn merge_engine_entries(&mut self, through: Seqno) {
        while let [entry, later @ ..] = self.engine_entries
            && entry.seqno() <= through
        {
            record::append(&entry.entry(), &mut self.bytes);
            self.engine_entries = later;
        }
    }

    /// `scanned` is the seqno of [`ScannedVersions::Through`].
    pub(crate) fn finish(mut self, scanned: Seqno) -> Result<VersionRecords, StoreError> {
        let cut = self.cut.take().transpose();
        let (through, ends_inside) = (cut.map_err(StoreError::BrokeContract)?)
            .unwrap_or((self.last.max(scanned.min(self.range.stop)), false));
        if through <= self.range.after {
            let fault = format!("a scan of versions after seqno {through} got no further");
            return Err(StoreError::BrokeContract(fault));
        }
        self.end_transaction(through);
        Ok(VersionRecords {
            records: self.bytes,
            through,
            ends_inside,
        })
    }
}

debug_fields!(VersionChunk<'_> { bytes: Hidden, last });
