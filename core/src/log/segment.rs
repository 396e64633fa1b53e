//! One slot of the pool, and the pins that keep its contents.
//!
//! # Rules
//!
//! 1. A slot is *claimed* by moving it from no pins to one pin and the next generation. Its id
//!    is then known to the claimer alone, who may change `contents` until it makes a [`Pin`].
//! 2. A pin can be taken only on the current generation, and a pinned slot cannot be claimed.
//!    So `contents` is fixed for whoever holds a pin.
//! 3. Bytes below `boundary`, or below `len` once `next` is set, are *published*. They are never
//!    written again in this generation, and whoever holds a pin may read them.
//! 4. Only the holder of the partition's lease, with a pin, touches the bytes above those.
//! 5. A new segment's id reaches readers only when its transaction is published.
//!
//! Links between segments are ids, not pins. Were they pins, a stalled reader would keep every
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

/// On a cache line that readers only read, so that a writer finds its buffer without waiting.
#[derive(Debug)]
#[repr(align(64))]
struct Contents {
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

#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Segment {
    state: AtomicU64,
    /// The start (high half) and the end (low half) of the last record that ends a transaction.
    boundary: AtomicU64,
    contents: UnsafeCell<Contents>,
    next: AtomicU64,
    len: AtomicU32,
    /// Hints for eviction: the partition, and the tick before which the segment is too young.
    owner: AtomicU32,
    keep_until: AtomicU64,
}

// SAFETY: rules 1 to 5 give each byte, and `contents`, either one writer or only readers.
unsafe impl Sync for Segment {}

impl Segment {
    pub(super) fn new() -> Self {
        Self {
            state: AtomicU64::new(0),
            boundary: AtomicU64::new(0),
            contents: UnsafeCell::new(Contents {
                buffer: Buffer::empty(),
                base: Seqno::ZERO,
                previous: None,
            }),
            next: AtomicU64::new(0),
            len: AtomicU32::new(0),
            owner: AtomicU32::new(0),
            keep_until: AtomicU64::new(0),
        }
    }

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
    pub(super) fn claim(&self, slot: usize) -> Option<Claimed<'_>> {
        let idle = self.state.load(Relaxed) & !LOW_MASK;
        let generation = idle.wrapping_add(1 << LOW_BITS).max(1 << LOW_BITS);
        // ORDERING: pairs with the drop of every earlier `Pin`, so that their reads come before
        // our writes. Models: `eviction_vs_reader`.
        let claimed = self
            .state
            .compare_exchange(idle, generation | 1, Acquire, Relaxed);
        claimed.ok().map(|_| Claimed {
            pin: Pin(self),
            id: SegmentId(generation | slot as u64),
        })
    }

    /// `None` if that generation has been evicted.
    pub(super) fn pin(&self, id: SegmentId) -> Option<Pin<'_>> {
        // Relaxed: the caller acquired the contents along with the id.
        let pinned = self.state.fetch_update(Relaxed, Relaxed, |state| {
            let current = (state ^ id.0) & !LOW_MASK == 0;
            (current && state & LOW_MASK != LOW_MASK).then(|| state + 1)
        });
        pinned.ok().map(|_| Pin(self))
    }

    /// Takes back a pin that was kept with [`Pin::leak`].
    ///
    /// # Safety
    ///
    /// The caller must own such a pin, and may drop the result only in giving that pin up.
    #[inline]
    pub(super) unsafe fn assume_pinned(&self) -> ManuallyDrop<Pin<'_>> {
        ManuallyDrop::new(Pin(self))
    }
}

/// A slot that nobody else can reach.
pub(super) struct Claimed<'a> {
    pin: Pin<'a>,
    id: SegmentId,
}

impl<'a> Claimed<'a> {
    pub(super) fn capacity(&self) -> usize {
        self.pin.capacity()
    }

    pub(super) fn set_buffer(&mut self, buffer: Buffer) {
        // SAFETY: rule 1.
        self.pin
            .contents
            .with_mut(|contents| unsafe { (*contents).buffer = buffer });
    }

    /// Makes it an empty segment that follows seqno `base`.
    pub(super) fn start(
        self,
        owner: PartitionId,
        base: Seqno,
        previous: Option<SegmentId>,
    ) -> (Pin<'a>, SegmentId) {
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
pub(super) struct Pin<'a>(&'a Segment);

impl Pin<'_> {
    /// Keeps the pin without a guard, until [`Segment::assume_pinned`].
    #[inline]
    pub(super) fn leak(self) {
        std::mem::forget(self);
    }

    #[inline]
    fn contents<R>(&self, read: impl FnOnce(&Contents) -> R) -> R {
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
        // The link is read first: once it is set, the boundary is final.
        let link = self.link();
        // ORDERING: pairs with `end_transaction`. Models: `append_vs_read`.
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

    /// The next segment and the final length of this one, once the writer has moved on.
    pub(super) fn link(&self) -> Option<(SegmentId, usize)> {
        // ORDERING: pairs with `link_to`. Models: `roll_vs_seek`.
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

    /// Where the next transaction starts. Meaningful only under the partition's lease.
    #[inline]
    pub(super) fn append_offset(&self) -> usize {
        self.boundary.load(Relaxed) as u32 as usize
    }

    /// # Safety
    ///
    /// The caller must hold the partition's lease, and `range` must not be published.
    #[inline(always)]
    pub(super) unsafe fn write(&self, range: Range<usize>, entry: &Entry<'_>) {
        // A reader may have this line, and the end of the transaction would wait for it.
        prefetch::for_writing(std::ptr::from_ref(&self.boundary).cast(), 0..1);
        let record = self.contents(|contents| {
            contents.buffer.prefetch_after(range.clone());
            // SAFETY: rule 4, by the contract.
            unsafe { contents.buffer.bytes_mut(range) }
        });
        record::encode_into(entry, record);
    }

    /// Publishes all up to the end of `last_record`.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write). The caller must not write below the record's end again.
    #[inline]
    pub(super) unsafe fn end_transaction(&self, last_record: Range<usize>, its_flags: u8) {
        let flags = last_record.start + record::FLAGS_OFFSET;
        self.contents(|contents| {
            // SAFETY: rule 4, by the contract.
            let flags = unsafe { contents.buffer.bytes_mut(flags..flags + 1) };
            flags[0] = its_flags | record::ENDS_TRANSACTION;
        });
        let boundary = (last_record.start as u64) << 32 | last_record.end as u64;
        // ORDERING: pairs with `extent`, so that a reader sees the records below the boundary.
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
        // ORDERING: pairs with `link`, so that a reader sees these bytes and the next segment's
        // contents. Models: `roll_vs_seek`.
        self.next.store(next.0, Release);
    }
}

impl Deref for Pin<'_> {
    type Target = Segment;

    #[inline]
    fn deref(&self) -> &Segment {
        self.0
    }
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        // ORDERING: pairs with `claim`. Models: `eviction_vs_reader`.
        self.0.state.fetch_sub(1, Release);
    }
}
