//! The atomic state of one partition: its lease, its wait flags and its newest seqnos. Writers
//! reach it through `append` and `exclusive`, and streams read it and set its wait flags.
//!
//! The lease (the right to write) and the wait flags share one atomic, the *lease word*, so the one
//! operation that ends a transaction also shows the writer whether a reader is waiting. A reader
//! that has caught up sets a flag and then checks for changes once more. Either it sets the flag
//! first and the writer sees that, or the transaction ends first and the reader sees the changes.
//!
//! Between transactions the lease word also owns a pin on the segment being written. The pool may
//! take that pin away, which is how an idle partition returns its memory.

use super::append_state::AppendCell;
use super::segment::SegmentId;
use crate::change::{PartitionId, Seqno};
use crate::sync::{AcqRel, Acquire, AtomicU64, Counter, Relaxed, Release};

/// A transaction, or an operation on the whole partition, is under way.
const LEASED: u64 = 1;
/// The host may begin no transaction.
const FENCED: u64 = 1 << 1;
/// A transaction was dropped unresolved, and its lease is waiting for recovery to take it over.
const ABANDONED: u64 = 1 << 2;
/// The engine has closed. This bit is never cleared.
const CLOSED: u64 = 1 << 3;
/// The word's high half is one more than the slot on which the word owns a pin, or zero for no pin.
const SLOT_SHIFT: u32 = 32;

/// What readers are waiting for: a publish, a rise of the durable watermark, or either.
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

/// The head is aligned so that writers of different partitions share no cache line.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct LogHead {
    word: AtomicU64,
    /// The last word that had a pin and let the host write, which the next lease is likely to find too. A
    /// load of the word itself, just after a transaction ends, stalls for a sixth of a publish's time.
    guess: Counter,
    high: AtomicU64,
    /// The last seqno that was durable when it was published.
    synced: AtomicU64,
    /// Where the durable watermark stops, after a sync has failed.
    durable_limit: Counter,
    /// The segment that ends at `high`, unless that transaction was a hole.
    tail: AtomicU64,
    pub(super) partition: PartitionId,
    pub(super) state: AppendCell,
}

impl LogHead {
    pub(super) fn new(partition: PartitionId) -> Self {
        let durable_limit = Counter::default();
        durable_limit.set(Seqno::MAX.0);
        // `lease_as_before` checks nothing, so even the first guess must be such a word.
        let guess = Counter::default();
        guess.set(slot_bits(Some(0)));
        Self {
            durable_limit,
            word: AtomicU64::new(FENCED),
            guess,
            high: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            tail: AtomicU64::new(0),
            partition,
            state: AppendCell::default(),
        }
    }

    #[inline]
    pub(crate) fn partition(&self) -> PartitionId {
        self.partition
    }

    #[inline]
    pub(crate) fn high(&self) -> Seqno {
        // ORDERING: this pairs with `set_high`. Models: `buffered_publish_vs_sleep`.
        Seqno(self.high.load(Acquire))
    }

    pub(crate) fn synced(&self) -> Seqno {
        // ORDERING: this pairs with `set_high`. Models: `publish_vs_sleep`.
        Seqno(self.synced.load(Acquire))
    }

    /// Call this after reading the seqno that it limits, to see a limit set before that publish.
    pub(crate) fn durable_limit(&self) -> Seqno {
        Seqno(self.durable_limit.get())
    }

    pub(crate) fn set_durable_limit(&self, limit: Seqno) {
        self.durable_limit.set(limit.0);
    }

    #[inline]
    pub(super) fn set_high(&self, high: Seqno, synced: bool) {
        // ORDERING: this pairs with `high`. A reader that sees a seqno must find its records, or
        // it would take them for a hole. Models: `buffered_publish_vs_sleep`.
        self.high.store(high.0, Release);
        if synced {
            // ORDERING: this pairs with `synced`, for the same reason. Models: `publish_vs_sleep`.
            self.synced.store(high.0, Release);
        }
    }

    pub(super) fn tail(&self) -> Option<SegmentId> {
        // ORDERING: this pairs with `set_tail`. Models: `roll_vs_seek`.
        SegmentId::unpack(self.tail.load(Acquire))
    }

    pub(super) fn set_tail(&self, tail: Option<SegmentId>) {
        // ORDERING: this pairs with `tail`, so that a reader sees the segment's contents.
        // Models: `roll_vs_seek`.
        self.tail.store(SegmentId::pack(tail), Release);
    }

    /// Returns the reason why the host could not begin a transaction at this moment, if any.
    pub(crate) fn refusal(&self) -> Option<LeaseRefused> {
        refusal(self.word.load(Relaxed))
    }

    /// Takes the lease for the host, and the word's pin, if the word equals the guess.
    #[inline(always)]
    pub(super) fn lease_as_before(&self) -> bool {
        self.try_lease_from(self.guess.get(), 0)
    }

    /// Takes the lease, and with it the word's pin. Returns whether the word had one.
    pub(super) fn lease(&self, respect_fence: bool) -> Result<bool, LeaseRefused> {
        let fenced = if respect_fence { FENCED } else { 0 };
        let taken = self.try_lease(CLOSED | fenced | LEASED, 0);
        let word = taken.map_err(|word| refusal(word).unwrap_or(LeaseRefused::Busy))?;
        let has_pin = slot_of(word).is_some();
        if has_pin && refusal(word).is_none() {
            self.guess.set(word);
        }
        Ok(has_pin)
    }

    /// Takes the lease in spite of a fence. If `abandoned`, it takes only an abandoned lease.
    /// Returns whether the partition is fenced, and the slot of the word's pin.
    pub(super) fn lease_exclusively(
        &self,
        abandoned: bool,
    ) -> Result<(bool, Option<usize>), LeaseRefused> {
        let taken = match abandoned {
            true => self.try_lease(CLOSED | ABANDONED, ABANDONED),
            false => self.try_lease(CLOSED | LEASED, 0),
        };
        let word = taken.map_err(|word| refusal(word).unwrap_or(LeaseRefused::Busy))?;
        Ok((word & FENCED != 0, slot_of(word)))
    }

    /// Sets `LEASED` and clears `expected`, if the bits of `mask` equal `expected`.
    /// Returns the word that it found, whether it succeeds or fails.
    fn try_lease(&self, mask: u64, expected: u64) -> Result<u64, u64> {
        loop {
            let word = self.word.load(Relaxed);
            if word & mask != expected {
                return Err(word);
            }
            if self.try_lease_from(word, expected) {
                return Ok(word);
            }
        }
    }

    #[inline]
    fn try_lease_from(&self, word: u64, cleared: u64) -> bool {
        let leased = word & !cleared | LEASED;
        // ORDERING: this pairs with `release_bits`, so that a holder sees its predecessor's work.
        // Models: `writers_take_turns`.
        let taken = self.word.compare_exchange(word, leased, Acquire, Relaxed);
        taken.is_ok()
    }

    /// Ends the lease. Unless they are equal, the word's pin moves from slot `old` to `new`.
    #[inline]
    pub(super) fn release(&self, old: Option<usize>, new: Option<usize>) -> WaitFlags {
        self.release_bits(LEASED | slot_bits(old), slot_bits(new))
    }

    /// Ends an exclusive lease. `unfence` may be true only if the partition is fenced.
    pub(super) fn release_exclusive(&self, unfence: bool, unpinned_slot: Option<usize>) {
        let fence = if unfence { FENCED } else { 0 };
        self.release_bits(LEASED | fence | slot_bits(unpinned_slot), 0);
    }

    /// Fences the partition, and leaves its lease for recovery to take over.
    pub(super) fn abandon(&self, old: Option<usize>) {
        self.fence();
        self.release_bits(slot_bits(old), ABANDONED);
    }

    /// Clears and sets bits that only the holder of the lease changes. An addition can do that, and
    /// unlike a compare-and-swap it never retries because a reader is setting a wait flag.
    #[inline]
    fn release_bits(&self, cleared: u64, set: u64) -> WaitFlags {
        // ORDERING: this pairs with `try_lease_from` and `take_idle_pin`, and with `set_wait_flags`
        // for a flag that is set too late to see. Models: `writers_take_turns`, `publish_vs_sleep`.
        let word = self.word.fetch_add(set.wrapping_sub(cleared), Release);
        WaitFlags(word & WaitFlags::BOTH.0)
    }

    /// Moves the word's pin on `slot` to the caller. Fails if it has no such pin, or is leased.
    pub(super) fn take_idle_pin(&self, slot: usize) -> bool {
        let unpin = |word: u64| {
            let idle = word & LEASED == 0 && slot_of(word) == Some(slot);
            idle.then(|| word - slot_bits(Some(slot)))
        };
        // ORDERING: this pairs with `release_bits`, so that the partition's writes come before the
        // slot is reused. Models: `idle_partition_is_evicted`.
        self.word.fetch_update(Acquire, Relaxed, unpin).is_ok()
    }

    /// Asks to be woken. The caller must check for work once more afterwards.
    pub(crate) fn set_wait_flags(&self, flags: WaitFlags) {
        // ORDERING: this pairs with `release_bits` and `take_wait_flags`. Acquire shows the reader
        // the work of a writer that missed the flag. Release shows the reader's registration to a
        // writer that sees the flag. Models: `publish_vs_sleep`.
        self.word.fetch_or(flags.0, AcqRel);
    }

    /// Clears `flags`, and returns those that were set. The caller must wake their readers.
    #[must_use]
    pub(crate) fn take_wait_flags(&self, flags: WaitFlags) -> WaitFlags {
        // ORDERING: this pairs with `set_wait_flags`, in both directions.
        // Models: `publish_vs_sleep`, `watermark_vs_sleep`.
        WaitFlags(self.word.fetch_and(!flags.0, AcqRel) & flags.0)
    }

    /// Refuses the host's later transactions. A transaction that is under way runs to its end.
    pub(crate) fn fence(&self) {
        self.word.fetch_or(FENCED, Relaxed);
    }

    /// Refuses all later leases. A lease that is already held runs to its end.
    pub(crate) fn close(&self) {
        self.word.fetch_or(CLOSED, Relaxed);
    }
}
