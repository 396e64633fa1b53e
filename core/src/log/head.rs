//! The atomic state of one partition: its lease, its waiter marks and its newest seqnos.
//!
//! The lease and the marks share a word, so that the one atomic operation that ends a transaction
//! also tells the writer whether anyone is waiting. A reader that has caught up sets a mark and
//! then looks once more. Either it sets the mark first and the writer sees that, or the writer
//! ends its transaction first and the reader sees the changes.
//!
//! Between transactions the word also owns a pin on the segment being written, which the pool may
//! take away. That is how an idle partition gives its memory back.

use std::mem::ManuallyDrop;

use super::Log;
use super::append::WriterCell;
use super::pool::Pool;
use super::segment::{Pin, SegmentId};
use crate::change::{KeySet, PartitionId, Seqno};
use crate::sync::{AcqRel, Acquire, AtomicU64, Counter, Relaxed, Release};

/// A transaction, or an operation on the whole partition, is under way.
const LEASED: u64 = 1;
/// The host may begin no transaction.
const FENCED: u64 = 1 << 1;
/// A transaction was dropped unresolved, and its lease is waiting for recovery to take it over.
const ABANDONED: u64 = 1 << 2;
/// The engine has closed. Never cleared.
const CLOSED: u64 = 1 << 3;
/// The high half is one more than the slot on which the word owns a pin, or zero.
const SLOT_SHIFT: u32 = 32;

/// What readers are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WaitFlags(u64);

impl WaitFlags {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const PUBLISHED: Self = Self(1 << 4);
    pub(crate) const DURABLE: Self = Self(1 << 5);
    pub(crate) const BOTH: Self = Self(Self::PUBLISHED.0 | Self::DURABLE.0);

    #[inline]
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseRefused {
    Busy,
    Fenced,
    Closed,
}

#[inline]
fn refusal(word: u64) -> Option<LeaseRefused> {
    match word & (CLOSED | FENCED | LEASED) {
        0 => None,
        LEASED => Some(LeaseRefused::Busy),
        bits if bits & CLOSED != 0 => Some(LeaseRefused::Closed),
        _ => Some(LeaseRefused::Fenced),
    }
}

#[inline]
fn slot_of(word: u64) -> Option<usize> {
    ((word >> SLOT_SHIFT) as usize).checked_sub(1)
}

#[inline]
fn slot_bits(slot: Option<usize>) -> u64 {
    slot.map_or(0, |slot| (slot as u64 + 1) << SLOT_SHIFT)
}

/// Aligned so that writers of different partitions share no cache line.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct LogHead {
    word: AtomicU64,
    /// The word as the last lease found it, which the next one is likely to find too. Loading the
    /// word itself just after the operation that ended a transaction stalls for a sixth of a publish.
    last_taken: Counter,
    high: AtomicU64,
    /// The last seqno that was durable when it was published.
    synced: AtomicU64,
    /// Where the durable watermark stops, after a sync has failed.
    durable_limit: Counter,
    /// The segment that ends at `high`, unless that transaction was a hole.
    tail: AtomicU64,
    pub(super) partition: PartitionId,
    pub(super) writer: WriterCell,
}

impl LogHead {
    pub(super) fn new(partition: PartitionId) -> Self {
        let durable_limit = Counter::default();
        durable_limit.set(Seqno::MAX.0);
        Self {
            durable_limit,
            word: AtomicU64::new(FENCED),
            last_taken: Counter::default(),
            high: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            tail: AtomicU64::new(0),
            partition,
            writer: WriterCell::new(),
        }
    }

    #[inline]
    pub(crate) fn high(&self) -> Seqno {
        // ORDERING: pairs with `set_high`. Models: `buffered_publish_vs_sleep`.
        Seqno(self.high.load(Acquire))
    }

    pub(crate) fn synced(&self) -> Seqno {
        // ORDERING: pairs with `set_high`. Models: `publish_vs_sleep`.
        Seqno(self.synced.load(Acquire))
    }

    /// Read it after the seqno that it limits: whoever set it before a publish has then been seen.
    pub(crate) fn durable_limit(&self) -> Seqno {
        Seqno(self.durable_limit.get())
    }

    pub(crate) fn set_durable_limit(&self, limit: Seqno) {
        self.durable_limit.set(limit.0);
    }

    #[inline]
    pub(super) fn set_high(&self, high: Seqno, synced: bool) {
        // ORDERING: pairs with `high`. A reader that sees a seqno must find its records, or it
        // would take them for a hole. Models: `buffered_publish_vs_sleep`.
        self.high.store(high.0, Release);
        if synced {
            // ORDERING: pairs with `synced`, for the same reason. Models: `publish_vs_sleep`.
            self.synced.store(high.0, Release);
        }
    }

    pub(super) fn tail(&self) -> Option<SegmentId> {
        // ORDERING: pairs with `set_tail`. Models: `roll_vs_seek`.
        SegmentId::unpack(self.tail.load(Acquire))
    }

    pub(super) fn set_tail(&self, tail: Option<SegmentId>) {
        // ORDERING: pairs with `tail`, so that a reader sees the segment's contents.
        // Models: `roll_vs_seek`.
        self.tail.store(SegmentId::pack(tail), Release);
    }

    /// Why a transaction could not begin at this moment, if it could not.
    pub(crate) fn refusal(&self) -> Option<LeaseRefused> {
        refusal(self.word.load(Relaxed))
    }

    /// Takes the lease, and with it the word's pin. Returns whether the word had one.
    #[inline]
    pub(super) fn lease(&self, heed_fence: bool) -> Result<bool, LeaseRefused> {
        let fenced = if heed_fence { FENCED } else { 0 };
        match self.take(CLOSED | fenced | LEASED, 0) {
            Ok(word) => Ok(slot_of(word).is_some()),
            Err(word) => Err(refusal(word).unwrap_or(LeaseRefused::Busy)),
        }
    }

    /// Sets `LEASED` and clears `expected`, if the bits of `mask` are as `expected`.
    #[inline]
    fn take(&self, mask: u64, expected: u64) -> Result<u64, u64> {
        let guess = self.last_taken.get();
        if guess & mask == expected && self.take_from(guess, expected) {
            return Ok(guess);
        }
        self.take_unguessed(mask, expected)
    }

    #[cold]
    #[inline(never)]
    fn take_unguessed(&self, mask: u64, expected: u64) -> Result<u64, u64> {
        loop {
            let word = self.word.load(Relaxed);
            if word & mask != expected {
                return Err(word);
            }
            if self.take_from(word, expected) {
                self.last_taken.set(word);
                return Ok(word);
            }
        }
    }

    #[inline]
    fn take_from(&self, word: u64, cleared: u64) -> bool {
        let leased = word & !cleared | LEASED;
        // ORDERING: pairs with `give_back`, so that each holder sees the last one's work.
        // Models: `writers_take_turns`.
        let taken = self.word.compare_exchange(word, leased, Acquire, Relaxed);
        taken.is_ok()
    }

    /// Ends the lease. Unless they are equal, the word's pin moves from slot `old` to `new`.
    #[inline]
    pub(super) fn release(&self, old: Option<usize>, new: Option<usize>) -> WaitFlags {
        self.give_back(LEASED | slot_bits(old), slot_bits(new))
    }

    /// Fences the partition, and leaves its lease for [`Log::take_abandoned_lease`].
    pub(super) fn abandon(&self, old: Option<usize>) {
        self.fence();
        self.give_back(slot_bits(old), ABANDONED);
    }

    /// Only the holder of the lease changes these bits, so an addition can swap them, and unlike a
    /// compare-and-swap it cannot be made to retry by readers that are setting marks.
    #[inline]
    fn give_back(&self, cleared: u64, set: u64) -> WaitFlags {
        // ORDERING: pairs with `take` and `surrender`, and with `set_wait_flags` for a reader whose
        // mark comes too late to be seen here. Models: `writers_take_turns`, `publish_vs_sleep`.
        let word = self.word.fetch_add(set.wrapping_sub(cleared), Release);
        WaitFlags(word & WaitFlags::BOTH.0)
    }

    /// Takes the word's pin on `slot`, if it has one and no transaction is under way.
    pub(super) fn surrender<'a>(&self, pool: &'a Pool, slot: usize) -> Option<Pin<'a>> {
        let take = |word: u64| {
            let idle = word & LEASED == 0 && slot_of(word) == Some(slot);
            idle.then(|| word - slot_bits(Some(slot)))
        };
        // ORDERING: pairs with `give_back`, so that the partition's writes come before the slot
        // is reused. Models: `idle_partition_is_evicted`.
        self.word.fetch_update(Acquire, Relaxed, take).ok()?;
        // SAFETY: the update moved the word's pin to us.
        Some(ManuallyDrop::into_inner(unsafe {
            pool.segment(slot).assume_pinned()
        }))
    }

    /// Asks to be woken. The caller must look for work once more afterwards.
    pub(crate) fn set_wait_flags(&self, marks: WaitFlags) {
        // ORDERING: pairs with `give_back` and `take_wait_flags`. Acquire shows us the work of one
        // that missed the mark. Release shows who we are to one that sees it.
        // Models: `publish_vs_sleep`.
        self.word.fetch_or(marks.0, AcqRel);
    }

    /// Clears `marks`, and returns those that were set. The caller must wake their readers.
    #[must_use]
    pub(crate) fn take_wait_flags(&self, marks: WaitFlags) -> WaitFlags {
        // ORDERING: pairs with `set_wait_flags`, in both directions.
        // Models: `publish_vs_sleep`, `watermark_vs_sleep`.
        WaitFlags(self.word.fetch_and(!marks.0, AcqRel) & marks.0)
    }

    /// Keeps the host out. A transaction that is under way runs to its end.
    pub(crate) fn fence(&self) {
        self.word.fetch_or(FENCED, Relaxed);
    }

    /// Refuses all later leases. One that is held runs to its end.
    pub(crate) fn close(&self) {
        self.word.fetch_or(CLOSED, Relaxed);
    }
}

/// The lease, held for an operation on the whole partition.
#[derive(Debug)]
pub(crate) struct ExclusiveLease<'a> {
    log: &'a Log,
    head: &'a LogHead,
    fenced: bool,
    slot: Option<usize>,
    was_cut: bool,
    reopen: bool,
}

impl Log {
    /// Takes the lease of a partition, fenced or not.
    pub(crate) fn lease_exclusively(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, LeaseRefused> {
        self.seize_if(partition, CLOSED | LEASED, 0)
    }

    /// Takes over the lease of a transaction that was dropped unresolved.
    pub(crate) fn take_abandoned_lease(
        &self,
        partition: PartitionId,
    ) -> Result<ExclusiveLease<'_>, LeaseRefused> {
        self.seize_if(partition, CLOSED | ABANDONED, ABANDONED)
    }

    fn seize_if(
        &self,
        partition: PartitionId,
        mask: u64,
        expected: u64,
    ) -> Result<ExclusiveLease<'_>, LeaseRefused> {
        let head = self.head(partition);
        let word = head.take(mask, expected);
        let word = word.map_err(|word| refusal(word).unwrap_or(LeaseRefused::Busy))?;
        Ok(ExclusiveLease {
            log: self,
            head,
            fenced: word & FENCED != 0,
            slot: slot_of(word),
            was_cut: false,
            reopen: false,
        })
    }
}

impl ExclusiveLease<'_> {
    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// Keeps transactions out after the lease ends.
    pub(crate) fn fence(&mut self) {
        self.head.fence();
        self.fenced = true;
    }

    /// Forgets every record, and goes on from `high`, which must be durable.
    pub(crate) fn cut(&mut self, high: Seqno) {
        if let Some(slot) = self.slot.filter(|_| !self.was_cut) {
            // SAFETY: the word's pin came with the lease, and `was_cut` records that it is gone.
            drop(ManuallyDrop::into_inner(unsafe {
                self.log.pool.segment(slot).assume_pinned()
            }));
        }
        self.was_cut = true;
        self.head.set_tail(None);
        self.head.set_high(high, true);
    }

    /// Records that all that has been published is durable.
    pub(crate) fn mark_synced(&mut self) {
        self.head.set_high(self.head.high(), true);
    }

    pub(crate) fn set_locked_keys(&mut self, keys: KeySet) {
        // SAFETY: we hold the lease.
        unsafe { self.head.writer.set_locked_keys(keys) };
    }

    /// Returns the memory of the records that were cut.
    pub(crate) fn free_segments(&self) {
        self.log.pool.free_partition(self.partition());
    }

    /// Ends the lease, and lets transactions begin.
    pub(crate) fn unfence(mut self) {
        self.reopen = true;
    }
}

impl Drop for ExclusiveLease<'_> {
    fn drop(&mut self) {
        let fence = if self.fenced && self.reopen {
            FENCED
        } else {
            0
        };
        let slot = slot_bits(self.slot.filter(|_| self.was_cut));
        self.head.give_back(LEASED | fence | slot, 0);
    }
}
