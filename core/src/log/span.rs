//! A run of published records that stays readable for as long as it is held.

use std::mem::ManuallyDrop;

use super::Log;
use super::segment::{Pin, SegmentId};
use crate::sync::{Arc, Counter};

/// What one subscription's batches have pinned.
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

    /// Fails if the subscription would pass its share, or all of them half of the budget.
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
pub(super) struct Place {
    pub(super) segment: SegmentId,
    pub(super) offset: usize,
}

/// Owns a pin on each segment of a chain, from `first` to `last`.
#[derive(Debug)]
pub(super) struct Chain {
    account: Arc<PinAccount>,
    first: SegmentId,
    last: SegmentId,
}

impl Chain {
    pub(super) fn pin(account: &Arc<PinAccount>, id: SegmentId) -> Option<Self> {
        account.log.pool.pin(id)?.leak();
        Some(Self {
            account: Arc::clone(account),
            first: id,
            last: id,
        })
    }

    fn segment(&self, id: SegmentId) -> ManuallyDrop<Pin<'_>> {
        // SAFETY: this file passes only ids in the chain, and drops one only in removing it.
        unsafe { self.account.log.pool.segment(id.slot()).assume_pinned() }
    }

    fn link_from(&self, id: SegmentId) -> (SegmentId, usize) {
        let link = self.segment(id).link();
        link.expect("every segment of a chain but the last is linked")
    }

    fn ids(&self) -> impl Iterator<Item = SegmentId> {
        let next = |&id: &SegmentId| (id != self.last).then(|| self.link_from(id).0);
        std::iter::successors(Some(self.first), next)
    }

    pub(super) fn last_id(&self) -> SegmentId {
        self.last
    }

    pub(super) fn with_last<R>(&self, read: impl FnOnce(&Pin<'_>) -> R) -> R {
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

    /// Lets go of all but the last segment.
    pub(super) fn keep_last(&mut self) {
        while self.first != self.last {
            let (next, _) = self.link_from(self.first);
            drop(ManuallyDrop::into_inner(self.segment(self.first)));
            self.first = next;
        }
    }

    /// Lets go of the segments after `last`, which must be in the chain.
    fn truncate(&mut self, last: SegmentId) {
        if last != self.last {
            drop(Self {
                account: Arc::clone(&self.account),
                first: self.link_from(last).0,
                last: std::mem::replace(&mut self.last, last),
            });
        }
    }

    /// The records from offset `start` of the first segment, up to `end`.
    ///
    /// # Safety
    ///
    /// `end` must be in the chain, and the bytes before it must be published.
    pub(super) unsafe fn into_records(mut self, start: usize, end: Place) -> Records {
        self.truncate(end.segment);
        let bytes = self
            .ids()
            .map(|id| self.segment(id).capacity() as u64)
            .sum();
        let charged = self.account.charge(bytes);
        let span = Span {
            chain: self,
            start,
            end: end.offset,
            charged_bytes: if charged { bytes } else { 0 },
        };
        let records = Records(Storage::Pinned(span));
        // A reader that hoards batches pays with its own memory, not with everyone's log.
        if charged { records } else { records.copied() }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        self.keep_last();
        drop(ManuallyDrop::into_inner(self.segment(self.last)));
    }
}

#[derive(Debug)]
struct Span {
    chain: Chain,
    start: usize,
    end: usize,
    charged_bytes: u64,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.chain.account.refund(self.charged_bytes);
    }
}

/// Encoded records, in the log or in memory of their own.
pub(crate) struct Records(Storage);

enum Storage {
    Pinned(Span),
    Owned(Vec<u8>),
}

impl Records {
    pub(crate) fn owned(bytes: Vec<u8>) -> Self {
        Self(Storage::Owned(bytes))
    }

    fn copied(&self) -> Self {
        let mut bytes = Vec::with_capacity(self.pieces().map(<[u8]>::len).sum());
        self.pieces()
            .for_each(|piece| bytes.extend_from_slice(piece));
        Self::owned(bytes)
    }

    #[inline]
    pub(crate) fn pieces(&self) -> Pieces<'_> {
        Pieces(match &self.0 {
            Storage::Owned(bytes) => Remaining::Owned(bytes),
            Storage::Pinned(span) => Remaining::Pinned(span, span.chain.first, span.start),
        })
    }
}

/// The bytes of some [`Records`], in runs of whole records.
#[derive(Clone)]
pub(crate) struct Pieces<'a>(Remaining<'a>);

#[derive(Clone)]
enum Remaining<'a> {
    Nothing,
    Owned(&'a [u8]),
    Pinned(&'a Span, SegmentId, usize),
}

impl<'a> Iterator for Pieces<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        match std::mem::replace(&mut self.0, Remaining::Nothing) {
            Remaining::Nothing => None,
            Remaining::Owned(bytes) => Some(bytes),
            Remaining::Pinned(span, id, start) => {
                let mut end = span.end;
                if id != span.chain.last {
                    let (next, len) = span.chain.link_from(id);
                    (self.0, end) = (Remaining::Pinned(span, next, 0), len);
                }
                // SAFETY: rule 3: the bytes are below a link's length or the span's end, and the
                // span keeps its pins while it is borrowed.
                Some(unsafe { span.chain.segment(id).bytes(start..end) })
            }
        }
    }
}
