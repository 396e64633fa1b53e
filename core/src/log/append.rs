//! The writing side: one transaction's records, staged in place and published together.

use std::mem::ManuallyDrop;

use super::head::{Head, LeaseRefused, Marks};
use super::segment::{Pin, SegmentId};
use super::{Log, record};
use crate::change::{Change, PartitionId, Seqno};

/// The segment in which a transaction began, once it has moved on to another.
///
/// It stays pinned and unlinked, so that an abort can go on from where the transaction began.
#[derive(Debug)]
struct Origin<'a> {
    pin: Pin<'a>,
    len: usize,
    next: SegmentId,
}

/// A partition's lease and what has been staged under it.
///
/// Exactly one of `publish`, `abort` and `abandon` must be called, and nothing after it. They take
/// `&mut self` so that the state is never copied on the writer's path.
#[derive(Debug)]
pub(crate) struct Appender<'a> {
    log: &'a Log,
    head: &'a Head,
    /// The slot that the partition's word names.
    leased_slot: Option<usize>,
    /// The segment being written. If there is none, `offset` and `capacity` are zero.
    current: Option<Pin<'a>>,
    offset: usize,
    capacity: usize,
    last_record: usize,
    published: Seqno,
    staged: Seqno,
    /// Only for a transaction that has needed another segment.
    detour: Option<Detour<'a>>,
}

#[derive(Debug)]
struct Detour<'a> {
    origin: Option<Origin<'a>>,
    current_id: Option<SegmentId>,
    /// Whether `current` is new in this transaction, and so unknown to readers.
    rolled: bool,
    claimed_bytes: usize,
    hole: bool,
}

impl Log {
    /// Lock-free.
    #[inline]
    pub(crate) fn begin(&self, partition: PartitionId) -> Result<Appender<'_>, LeaseRefused> {
        let head = self.head(partition);
        let leased_slot = head.lease()?;
        let current = leased_slot.map(|slot| {
            // SAFETY: the word's pin comes with the lease, and `release` gives it back.
            ManuallyDrop::into_inner(unsafe { self.pool.segment(slot).assume_pinned() })
        });
        let published = head.high();
        Ok(Appender {
            log: self,
            head,
            leased_slot,
            offset: current.as_ref().map_or(0, Pin::append_offset),
            capacity: current.as_ref().map_or(0, Pin::capacity),
            current,
            last_record: 0,
            published,
            staged: published,
            detour: None,
        })
    }
}

impl<'a> Appender<'a> {
    /// The last seqno staged, or failing that, published.
    #[inline]
    pub(crate) fn last_seqno(&self) -> Seqno {
        self.staged
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.staged == self.published
    }

    /// Stages `change`, which must pass its size check and be above [`Self::last_seqno`].
    /// If there is no room for it, the whole transaction becomes a hole.
    #[inline(always)]
    pub(crate) fn push(&mut self, change: &Change<'_>) {
        let len = record::encoded_len(&change.edit);
        if len > self.capacity - self.offset {
            self.make_room(len);
        }
        if let Some(segment) = &self.current {
            let record = self.offset..self.offset + len;
            (self.last_record, self.offset) = (record.start, record.end);
            // SAFETY: we hold the lease, and `offset` only ever rises from the segment's boundary.
            unsafe { segment.write(record, |bytes| record::encode_into(change, bytes)) };
        }
        self.staged = change.seqno;
    }

    /// Leaves either room for `len` bytes in `current`, or no `current`.
    #[cold]
    fn make_room(&mut self, len: usize) {
        let mut detour = self.detour.take().unwrap_or_else(|| self.start_detour());
        if !detour.hole && len > self.capacity - self.offset && !self.roll(&mut detour, len) {
            detour.hole = true;
            self.leave_segment();
        }
        self.detour = Some(detour);
    }

    fn start_detour(&mut self) -> Detour<'a> {
        let tail = self.head.tail();
        // The pool took our pin while we were idle, but may not have evicted the segment yet.
        if self.current.is_none()
            && let Some(pin) = tail.and_then(|id| self.log.pool.pin(id))
        {
            self.enter_segment(pin);
        }
        Detour {
            origin: None,
            current_id: tail.filter(|_| self.current.is_some()),
            rolled: false,
            claimed_bytes: 0,
            hole: false,
        }
    }

    /// Moves on to a new segment, if there is one to be had.
    fn roll(&mut self, detour: &mut Detour<'a>, len: usize) -> bool {
        let pool = &self.log.pool;
        let capacity = pool.capacity_for(len);
        detour.claimed_bytes += capacity;
        if detour.claimed_bytes > self.log.transaction_limit_bytes() {
            return false;
        }
        let Some(claimed) = pool.claim(capacity, &self.log.heads) else {
            return false;
        };
        let (pin, next) = claimed.start(self.head.partition, self.staged, detour.current_id);
        let len = self.offset;
        match self.current.take() {
            Some(pin) if detour.rolled => {
                // SAFETY: we hold the lease, and are leaving a segment that we started.
                unsafe { pin.link_to(next, len) };
                pool.retire(pin);
            }
            Some(pin) => detour.origin = Some(Origin { pin, len, next }),
            None => {}
        }
        (detour.current_id, detour.rolled) = (Some(next), true);
        self.enter_segment(pin);
        true
    }

    fn enter_segment(&mut self, pin: Pin<'a>) {
        (self.offset, self.capacity) = (pin.append_offset(), pin.capacity());
        self.current = Some(pin);
    }

    fn leave_segment(&mut self) {
        (self.offset, self.capacity) = (0, 0);
        if let Some(pin) = self.current.take() {
            self.log.pool.retire(pin);
        }
    }

    /// Shows the staged changes to readers and ends the lease. Wait-free.
    /// Returns the marks that were set; the caller must take them and wake their readers.
    #[inline(always)]
    #[must_use]
    pub(crate) fn publish(&mut self, synced: bool) -> Marks {
        if let Some(segment) = self.current.as_ref().filter(|_| !self.is_empty()) {
            // SAFETY: we hold the lease and staged this record. The next writer starts after it.
            unsafe { segment.end_transaction(self.last_record..self.offset) };
        }
        let slot = match self.detour {
            None => self.leased_slot,
            Some(_) => self.publish_detour(),
        };
        // An empty transaction wrote nothing, so it says nothing of what has been synced.
        self.head.set_high(self.staged, synced && !self.is_empty());
        self.release(slot)
    }

    #[cold]
    fn publish_detour(&mut self) -> Option<usize> {
        let detour = self.detour.take()?;
        if let Some(Origin { pin, len, next }) = detour.origin {
            if !detour.hole {
                // SAFETY: we hold the lease, and the tail moves past this segment just below.
                unsafe { pin.link_to(next, len) };
            }
            self.log.pool.retire(pin);
        }
        if detour.hole {
            self.log.holes.add(1);
        }
        let tail = detour.current_id.filter(|_| !detour.hole);
        self.head.set_tail(tail);
        tail.map(SegmentId::slot)
    }

    /// Discards the staged changes and ends the lease.
    pub(crate) fn abort(&mut self) {
        if self.detour.is_none() {
            self.release(self.leased_slot);
        } else {
            // The tail has not moved, and the next writer pins it again.
            self.let_go();
            self.release(None);
        }
    }

    /// Discards the staged changes, fences the partition, and leaves the lease to recovery.
    pub(crate) fn abandon(&mut self) {
        self.let_go();
        self.head.abandon(self.leased_slot);
    }

    fn let_go(&mut self) {
        if let Some(origin) = self.detour.take().and_then(|detour| detour.origin) {
            self.log.pool.retire(origin.pin);
        }
        self.leave_segment();
    }

    /// Ends the lease, and gives the word the pin on `current`, which is in `slot`.
    #[inline(always)]
    fn release(&mut self, slot: Option<usize>) -> Marks {
        debug_assert_eq!(slot.is_some(), self.current.is_some());
        if let Some(pin) = self.current.take() {
            pin.leak();
        }
        self.head.release(self.leased_slot, slot)
    }
}
