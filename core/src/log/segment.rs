//! One slot of the pool, and the pins (reference counts) that keep it from eviction. Each reuse of
//! a slot is a new *generation*. Writers and readers reach its bytes only through this file.
//!
//! # Safety rules
//!
//! 1. A slot is *claimed* by moving it from no pins to one pin and the next generation. Only the
//!    claimer then knows its id, and may change `contents` until [`ClaimedSlot::start`] returns.
//! 2. A pin can be taken only on the current generation, and a pinned slot cannot be claimed.
//!    So `contents` is fixed for whoever holds a pin.
//! 3. Bytes below `boundary`, or below `len` once `next` is set, are *published*. They are never
//!    written again in this generation, and whoever holds a pin may read them.
//! 4. Only the holder of the partition's lease, with a pin, touches the unpublished bytes.
//! 5. A new segment's id reaches readers only when its transaction is published.
//! 6. Only the holder of the partition's lease touches its `AppendState`.
//! 7. A leaked pin has one owner, which alone may use or drop it: the holder of the lease, the
//!    lease word between transactions, or a reader's `PinnedList`.
//!
//! Links between segments are ids, not pins. If they were pins, a stalled reader would keep every
//! segment after its own.

use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};

use super::buffer::Buffer;
use super::{prefetch, record};
use crate::change::{Entry, PartitionId, Seqno};
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release, UnsafeCell};

/// The low bits of an id are its slot, and those of `state` count pins. The rest is a generation.
const LOW_BITS: u32 = 20;
const LOW_MASK: u64 = (1 << LOW_BITS) - 1;
pub(super) const MAX_SLOTS: usize = 1 << LOW_BITS;

/// A weak reference to one generation of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SegmentId(u64);

impl SegmentId {
    #[inline]
    pub(super) fn slot(self) -> usize {
        (self.0 & LOW_MASK) as usize
    }

    /// Generations start at one, which leaves zero to mean "none".
    #[inline]
    pub(super) fn pack(id: Option<Self>) -> u64 {
        id.map_or(0, |id| id.0)
    }

    #[inline]
    pub(super) fn unpack(bits: u64) -> Option<Self> {
        (bits != 0).then_some(Self(bits))
    }
}

/// These fields are on a cache line that readers never write, so a writer finds its buffer at once.
#[derive(Debug, Default)]
#[repr(align(64))]
struct SegmentContents {
    buffer: Buffer,
    /// The seqno of the change just before this segment's first.
    base: Seqno,
    previous: Option<SegmentId>,
}

/// What a reader may use of a segment.
pub(super) struct Extent {
    /// Where the last whole transaction ends, and its last seqno.
    pub(super) boundary: Option<(usize, Seqno)>,
    /// Where the published bytes end. Any past `boundary` begin a transaction that `next` ends.
    pub(super) len: usize,
    pub(super) next: Option<SegmentId>,
}

#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Segment {
    /// The generation and the number of pins.
    state: AtomicU64,
    /// The start (high half) and the end (low half) of the last record that ends a transaction.
    boundary: AtomicU64,
    contents: UnsafeCell<SegmentContents>,
    /// The id of the next segment and the final length of this one, once the writer has moved on.
    next: AtomicU64,
    len: AtomicU32,
    /// Hints for eviction: the partition, and the tick before which the segment must be kept.
    owner: AtomicU32,
    keep_until: AtomicU64,
}

// SAFETY: rules 1 to 5 give each byte, and `contents`, either one writer or only readers.
unsafe impl Sync for Segment {}

impl Segment {
    pub(super) fn is_pinned(&self) -> bool {
        self.state.load(Relaxed) & LOW_MASK != 0
    }

    pub(super) fn owner(&self) -> PartitionId {
        self.owner.load(Relaxed) as PartitionId
    }

    pub(super) fn is_kept_at(&self, tick: u64) -> bool {
        tick < self.keep_until.load(Relaxed)
    }

    pub(super) fn keep_until(&self, tick: u64) {
        self.keep_until.store(tick, Relaxed);
    }

    /// Evicts whatever the slot holds, unless it is pinned.
    pub(super) fn claim(&self, slot: usize) -> Option<ClaimedSlot<'_>> {
        let idle = self.state.load(Relaxed) & !LOW_MASK;
        let generation = idle.wrapping_add(1 << LOW_BITS).max(1 << LOW_BITS);
        // ORDERING: this pairs with the drop of every earlier `SegmentPin`, so that their reads
        // come before our writes. Models: `eviction_vs_reader`.
        let claimed = self
            .state
            .compare_exchange(idle, generation | 1, Acquire, Relaxed);
        claimed.ok().map(|_| ClaimedSlot {
            pin: SegmentPin(self),
            id: SegmentId(generation | slot as u64),
        })
    }

    /// Returns `None` if that generation has been evicted, or its count of pins is full.
    pub(super) fn pin(&self, id: SegmentId) -> Option<SegmentPin<'_>> {
        // Relaxed is enough, because the caller acquired the contents along with the id.
        let pinned = self.state.fetch_update(Relaxed, Relaxed, |state| {
            let current = (state ^ id.0) & !LOW_MASK == 0;
            (current && state & LOW_MASK != LOW_MASK).then(|| state + 1)
        });
        pinned.ok().map(|_| SegmentPin(self))
    }

    /// Takes back a pin that was kept with [`SegmentPin::leak`].
    ///
    /// # Safety
    ///
    /// The caller must own such a pin, and may drop the result only to release it (rule 7).
    #[inline]
    pub(super) unsafe fn assume_pinned(&self) -> ManuallyDrop<SegmentPin<'_>> {
        ManuallyDrop::new(SegmentPin(self))
    }
}

/// A slot that nobody else can reach.
pub(super) struct ClaimedSlot<'a> {
    pin: SegmentPin<'a>,
    id: SegmentId,
}

impl<'a> ClaimedSlot<'a> {
    pub(super) fn capacity(&self) -> usize {
        self.pin.capacity()
    }

    pub(super) fn set_buffer(&mut self, buffer: Buffer) {
        // SAFETY: rule 1.
        (self.pin.contents).with_mut(|contents| unsafe { (*contents).buffer = buffer });
    }

    /// Makes the slot an empty segment that follows seqno `base`.
    pub(super) fn start(
        self,
        owner: PartitionId,
        base: Seqno,
        previous: Option<SegmentId>,
    ) -> (SegmentPin<'a>, SegmentId) {
        self.pin.contents.with_mut(|contents| {
            // SAFETY: rule 1.
            let contents = unsafe { &mut *contents };
            (contents.base, contents.previous) = (base, previous);
        });
        self.pin.boundary.store(0, Relaxed);
        self.pin.next.store(0, Relaxed);
        self.pin.owner.store(owner.into(), Relaxed);
        (self.pin, self.id)
    }
}

/// Keeps one generation of a slot from eviction.
#[derive(Debug)]
pub(super) struct SegmentPin<'a>(&'a Segment);

impl SegmentPin<'_> {
    /// Keeps the pin without a guard, until [`Segment::assume_pinned`].
    #[inline]
    pub(super) fn leak(self) {
        std::mem::forget(self);
    }

    #[inline]
    fn contents<R>(&self, read: impl FnOnce(&SegmentContents) -> R) -> R {
        // SAFETY: rule 2.
        self.0.contents.with(|contents| read(unsafe { &*contents }))
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.contents(|contents| contents.buffer.len())
    }

    pub(super) fn base(&self) -> Seqno {
        self.contents(|contents| contents.base)
    }

    pub(super) fn previous(&self) -> Option<SegmentId> {
        self.contents(|contents| contents.previous)
    }

    pub(super) fn extent(&self) -> Extent {
        // The link is read first, because once it is set, the boundary is final.
        let link = self.link();
        // ORDERING: this pairs with `end_transaction`. Models: `append_vs_read`.
        let boundary = self.boundary.load(Acquire);
        let (start, end) = ((boundary >> 32) as usize, boundary as u32 as usize);
        // SAFETY: rule 3: the record is below the boundary, and we hold a pin.
        let last_seqno = || record::seqno_of(unsafe { self.bytes(start..end) });
        Extent {
            boundary: (end > 0).then(|| (end, last_seqno())),
            len: link.map_or(end, |(_, len)| len),
            next: link.map(|(next, _)| next),
        }
    }

    /// Returns the next segment and the final length of this one, once the writer has moved on.
    pub(super) fn link(&self) -> Option<(SegmentId, usize)> {
        // ORDERING: this pairs with `link_to`. Models: `roll_vs_seek`.
        let next = SegmentId::unpack(self.next.load(Acquire))?;
        Some((next, self.len.load(Relaxed) as usize))
    }

    /// # Safety
    ///
    /// `range` must be published, and the segment must stay pinned for `'b`.
    #[inline]
    pub(super) unsafe fn bytes<'b>(&self, range: Range<usize>) -> &'b [u8] {
        // SAFETY: rules 2 and 3, by the contract.
        self.contents(|contents| unsafe { contents.buffer.bytes(range) })
    }

    /// Returns where the next transaction starts. The caller must hold the partition's lease.
    #[inline]
    pub(super) fn append_offset(&self) -> usize {
        self.boundary.load(Relaxed) as u32 as usize
    }

    /// # Safety
    ///
    /// The caller must hold the partition's lease, and `range` must not be published.
    #[inline(always)]
    pub(super) unsafe fn write(&self, range: Range<usize>, entry: &Entry<'_>) {
        // A reader may have this cache line, and `end_transaction` would have to wait for it.
        prefetch::for_writing(std::ptr::from_ref(&self.boundary).cast(), 0..1);
        let record = self.contents(|contents| {
            contents.buffer.prefetch_after(range.clone());
            // SAFETY: rule 4, by the contract.
            unsafe { contents.buffer.bytes_mut(range) }
        });
        record::encode_into(entry, record);
    }

    /// Publishes every byte up to the end of `last_record`.
    ///
    /// # Safety
    ///
    /// The contract of [`write`](Self::write) applies. Later writes must be past the record.
    #[inline]
    pub(super) unsafe fn end_transaction(&self, last_record: Range<usize>) {
        let flags = last_record.start + record::FLAGS_OFFSET;
        self.contents(|contents| {
            // SAFETY: rule 4, by the contract.
            let flags = unsafe { contents.buffer.bytes_mut(flags..flags + 1) };
            flags[0] |= record::ENDS_TRANSACTION;
        });
        let boundary = (last_record.start as u64) << 32 | last_record.end as u64;
        // ORDERING: this pairs with `extent`, so that a reader sees the records below the boundary.
        // Models: `append_vs_read`.
        self.boundary.store(boundary, Release);
    }

    /// Publishes the first `len` bytes, and the segment that follows them.
    ///
    /// # Safety
    ///
    /// The caller must hold the partition's lease, link a segment only once, and write no more.
    pub(super) unsafe fn link_to(&self, next: SegmentId, len: usize) {
        self.len.store(len as u32, Relaxed);
        // ORDERING: this pairs with `link`, so that a reader sees these bytes and the next
        // segment's contents. Models: `roll_vs_seek`.
        self.next.store(next.0, Release);
    }
}

impl Deref for SegmentPin<'_> {
    type Target = Segment;

    #[inline]
    fn deref(&self) -> &Segment {
        self.0
    }
}

impl Drop for SegmentPin<'_> {
    fn drop(&mut self) {
        // ORDERING: this pairs with `claim`. Models: `eviction_vs_reader`.
        self.0.state.fetch_sub(1, Release);
    }
}
