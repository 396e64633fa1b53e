//! [`Records`]: a run of published records that stays readable for as long as a batch holds it.
//!
//! `cursor` pins the segments that hold the records, and the pins are charged to the subscription.
//! Past its limit the records are copied instead, so a slow reader cannot pin the whole log.

use std::mem::ManuallyDrop;

use super::segment::{SegmentId, SegmentPin};
use super::shared::Log;
use crate::sync::{Arc, Counter};

/// Counts the bytes that one subscription's batches have pinned.
#[derive(Debug)]
pub(crate) struct PinAccount {
    pub(super) log: Arc<Log>,
    bytes: Counter,
}

impl PinAccount {
    pub(crate) fn new(log: Arc<Log>) -> Arc<Self> {
        let bytes = Counter::default();
        Arc::new(Self { log, bytes })
    }

    /// Fails if the subscription would exceed its limit, or all subscriptions half of the budget.
    fn charge(&self, bytes: u64) -> bool {
        let log = &self.log;
        if !self.bytes.add_within(bytes, log.pin_limit_bytes() as u64) {
            return false;
        }
        let charged = (log.pinned_bytes).add_within(bytes, log.budget_bytes() as u64 / 2);
        if !charged {
            self.bytes.sub(bytes);
        }
        charged
    }

    fn refund(&self, bytes: u64) {
        self.bytes.sub(bytes);
        self.log.pinned_bytes.sub(bytes);
    }
}

/// A byte offset in a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct LogOffset {
    pub(super) segment: SegmentId,
    pub(super) offset: usize,
}

/// Owns a pin on each of the linked segments from `first` to `last`.
#[derive(Debug)]
pub(super) struct PinnedList {
    account: Arc<PinAccount>,
    first: SegmentId,
    last: SegmentId,
}

impl PinnedList {
    pub(super) fn pin(account: &Arc<PinAccount>, id: SegmentId) -> Option<Self> {
        account.log.pool.pin(id)?.leak();
        Some(Self {
            account: Arc::clone(account),
            first: id,
            last: id,
        })
    }

    fn segment(&self, id: SegmentId) -> ManuallyDrop<SegmentPin<'_>> {
        // SAFETY: rule 7: this file passes only ids that `self` has pinned, and drops a pin only
        // when it removes that segment.
        unsafe { self.account.log.pool.segment(id.slot()).assume_pinned() }
    }

    fn link_from(&self, id: SegmentId) -> (SegmentId, usize) {
        let link = self.segment(id).link();
        link.expect("every pinned segment but the last is linked")
    }

    fn ids(&self) -> impl Iterator<Item = SegmentId> {
        let next = |&id: &SegmentId| (id != self.last).then(|| self.link_from(id).0);
        std::iter::successors(Some(self.first), next)
    }

    pub(super) fn last_id(&self) -> SegmentId {
        self.last
    }

    pub(super) fn with_last<R>(&self, read: impl FnOnce(&SegmentPin<'_>) -> R) -> R {
        read(&self.segment(self.last))
    }

    /// Adds the segment after the last, unless there is none or it has been evicted.
    #[must_use]
    pub(super) fn grow(&mut self) -> bool {
        let Some((next, _)) = self.segment(self.last).link() else {
            return false;
        };
        let Some(pin) = self.account.log.pool.pin(next) else {
            return false;
        };
        pin.leak();
        self.last = next;
        true
    }

    /// Unpins all but the last segment.
    pub(super) fn keep_last(&mut self) {
        while self.first != self.last {
            let (next, _) = self.link_from(self.first);
            drop(ManuallyDrop::into_inner(self.segment(self.first)));
            self.first = next;
        }
    }

    /// Unpins the segments after `last`, which must be one of those pinned.
    fn truncate(&mut self, last: SegmentId) {
        if last != self.last {
            drop(Self {
                account: Arc::clone(&self.account),
                first: self.link_from(last).0,
                last: std::mem::replace(&mut self.last, last),
            });
        }
    }

    /// Returns the records from offset `start` of the first segment, up to `end`.
    ///
    /// # Safety
    ///
    /// `end` must be in a pinned segment, and the bytes before it must be published.
    pub(super) unsafe fn into_records(mut self, start: usize, end: LogOffset) -> Records {
        self.truncate(end.segment);
        let capacity = |id| self.segment(id).capacity() as u64;
        let bytes = self.ids().map(capacity).sum();
        let charged = self.account.charge(bytes);
        let span = Span {
            pins: self,
            start,
            end: end.offset,
            charged_bytes: if charged { bytes } else { 0 },
        };
        let records = Records(RecordStorage::Pinned(span));
        // A reader that keeps many batches uses its own memory, not the shared log's.
        if charged { records } else { records.copied() }
    }
}

impl Drop for PinnedList {
    fn drop(&mut self) {
        self.keep_last();
        drop(ManuallyDrop::into_inner(self.segment(self.last)));
    }
}

/// The bytes from `start` in the first pinned segment to `end` in the last.
#[derive(Debug)]
struct Span {
    pins: PinnedList,
    start: usize,
    end: usize,
    charged_bytes: u64,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.pins.account.refund(self.charged_bytes);
    }
}

/// Encoded records, in the log or in memory of their own.
pub(crate) struct Records(RecordStorage);

enum RecordStorage {
    Pinned(Span),
    Owned(Vec<u8>),
}

impl Records {
    pub(crate) fn owned(bytes: Vec<u8>) -> Self {
        Self(RecordStorage::Owned(bytes))
    }

    fn copied(&self) -> Self {
        let mut bytes = Vec::with_capacity(self.pieces().map(<[u8]>::len).sum());
        for piece in self.pieces() {
            bytes.extend_from_slice(piece);
        }
        Self::owned(bytes)
    }

    #[inline]
    pub(crate) fn pieces(&self) -> Pieces<'_> {
        Pieces(match &self.0 {
            RecordStorage::Owned(bytes) => RemainingPieces::Owned(bytes),
            RecordStorage::Pinned(span) => {
                RemainingPieces::Pinned(span, span.pins.first, span.start)
            }
        })
    }
}

/// The bytes of some [`Records`], in runs of whole records.
#[derive(Clone)]
pub(crate) struct Pieces<'a>(RemainingPieces<'a>);

#[derive(Clone)]
enum RemainingPieces<'a> {
    Nothing,
    Owned(&'a [u8]),
    Pinned(&'a Span, SegmentId, usize),
}

impl<'a> Iterator for Pieces<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        match std::mem::replace(&mut self.0, RemainingPieces::Nothing) {
            RemainingPieces::Nothing => None,
            RemainingPieces::Owned(bytes) => Some(bytes),
            RemainingPieces::Pinned(span, id, start) => {
                let mut end = span.end;
                if id != span.pins.last {
                    let (next, len) = span.pins.link_from(id);
                    (self.0, end) = (RemainingPieces::Pinned(span, next, 0), len);
                }
                // SAFETY: rule 3: the bytes are below a link's length or the span's end, and the
                // span keeps its pins while it is borrowed.
                Some(unsafe { span.pins.segment(id).bytes(start..end) })
            }
        }
    }
}
