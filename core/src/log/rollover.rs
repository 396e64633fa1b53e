//! The slow path of a transaction, which `append` calls when a record does not fit in the current
//! segment. The transaction moves on to a new segment, or else becomes a hole: it is published
//! without its records. Readers can reach no new segment until the publish (rule 5).

use std::mem::ManuallyDrop;

use super::append_state::{AppendState, FirstSegment, LeakedPin, Rollover};
use super::head::LogHead;
use super::pool::SegmentPool;
use super::segment::{SegmentId, SegmentPin};
use super::shared::Log;
use crate::change::Seqno;

impl AppendState {
    fn slot(&self) -> Option<usize> {
        self.current.as_ref().map(|leaked| leaked.id().slot())
    }

    /// Leaves either room for `len` bytes in `current`, or no `current`.
    #[cold]
    pub(super) fn make_room(&mut self, log: &Log, head: &LogHead, len: usize) {
        let mut rollover = self.take_rollover(&log.pool, head);
        let fits = len <= self.capacity - self.offset;
        if !rollover.hole && !fits && !self.roll(log, head, &mut rollover, len) {
            rollover.hole = true;
            self.leave_segment(&log.pool);
        }
        self.rollover = Some(rollover);
    }

    /// Makes the transaction a hole that ends at `seqno`, if that is above the last seqno staged.
    pub(super) fn skip_to(&mut self, pool: &SegmentPool, head: &LogHead, seqno: Seqno) {
        if seqno > self.staged {
            let mut rollover = self.take_rollover(pool, head);
            rollover.hole = true;
            self.leave_segment(pool);
            (self.rollover, self.staged) = (Some(rollover), seqno);
        }
    }

    /// Takes the transaction's rollover out of `self`, or starts one.
    fn take_rollover(&mut self, pool: &SegmentPool, head: &LogHead) -> Rollover {
        if let Some(rollover) = self.rollover.take() {
            return rollover;
        }
        let leased_slot = self.slot();
        // The pool may have taken the pin of an idle partition, and not yet evicted the segment.
        if self.current.is_none()
            && let Some(tail) = head.tail()
            && let Some(pin) = pool.pin(tail)
        {
            self.enter_segment(pin, tail);
        }
        Rollover {
            leased_slot,
            ..Rollover::default()
        }
    }

    /// Moves on to a new segment. Returns false if the transaction is too large or no slot is free.
    fn roll(&mut self, log: &Log, head: &LogHead, rollover: &mut Rollover, len: usize) -> bool {
        let pool = &log.pool;
        let capacity = pool.capacity_for(len);
        rollover.claimed_bytes += capacity;
        if rollover.claimed_bytes > log.transaction_limit_bytes() {
            return false;
        }
        let Some(claimed) = pool.claim(capacity, &log.heads) else {
            return false;
        };
        let previous = self.current.as_ref().map(LeakedPin::id);
        let (pin, next) = claimed.start(head.partition, self.staged, previous);
        let len = self.offset;
        match self.current.take() {
            Some(segment) if rollover.rolled => {
                // SAFETY: we hold the lease, and are leaving a segment that this transaction began.
                unsafe { segment.pin().link_to(next, len) };
                retire(segment, pool);
            }
            Some(segment) => rollover.first = Some(FirstSegment { segment, len, next }),
            None => {}
        }
        rollover.rolled = true;
        self.enter_segment(pin, next);
        true
    }

    fn enter_segment(&mut self, pin: SegmentPin<'_>, id: SegmentId) {
        (self.offset, self.capacity) = (pin.append_offset(), pin.capacity());
        self.current = Some(LeakedPin::new(pin, id));
    }

    fn leave_segment(&mut self, pool: &SegmentPool) {
        (self.offset, self.capacity) = (0, 0);
        if let Some(segment) = self.current.take() {
            retire(segment, pool);
        }
    }

    /// Links the new segments in. Returns the slot that the lease word names, and its replacement.
    #[cold]
    pub(super) fn publish_rollover(
        &mut self,
        log: &Log,
        head: &LogHead,
    ) -> (Option<usize>, Option<usize>) {
        let Some(rollover) = self.rollover.take() else {
            return (None, None);
        };
        if let Some(FirstSegment { segment, len, next }) = rollover.first {
            if !rollover.hole {
                // SAFETY: we hold the lease, and the tail moves past this segment just below.
                unsafe { segment.pin().link_to(next, len) };
            }
            retire(segment, &log.pool);
        }
        if rollover.hole {
            log.holes.add(1);
        }
        head.set_tail(self.current.as_ref().map(LeakedPin::id));
        (rollover.leased_slot, self.slot())
    }

    /// Drops every pin. Returns the slot that the lease word must stop naming.
    pub(super) fn unpin_all(&mut self, pool: &SegmentPool) -> Option<usize> {
        let mut leased_slot = self.slot();
        if let Some(rollover) = self.rollover.take() {
            leased_slot = rollover.leased_slot;
            if let Some(first) = rollover.first {
                retire(first.segment, pool);
            }
        }
        self.leave_segment(pool);
        leased_slot
    }
}

fn retire(segment: LeakedPin, pool: &SegmentPool) {
    pool.retire(ManuallyDrop::into_inner(segment.pin()));
}
