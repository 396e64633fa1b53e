//! The writing side: one transaction's records, staged in place and published together.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::head::{LeaseRefused, LogHead, WaitFlags};
use super::pool::Pool;
use super::segment::{Pin, Segment, SegmentId};
use super::{Log, record};
use crate::change::{Entry, KeySet, PartitionId, Seqno};
use crate::sync::{Arc, UnsafeCell};

/// A pin without a guard, so that it can outlast a transaction. It is not `Copy`.
///
/// It points straight at its slot. No load can pass the atomic operations of a transaction, so
/// each step of a lookup through the pool would be paid for in full.
#[derive(Debug)]
struct Held(SegmentId, NonNull<Segment>);

// SAFETY: the pointer stands for a `&Segment`, which is `Send`.
unsafe impl Send for Held {}

impl Held {
    fn new(pin: Pin<'_>, id: SegmentId) -> Self {
        let segment = NonNull::from(&*pin);
        pin.leak();
        Self(id, segment)
    }

    #[inline(always)]
    fn pin(&self) -> ManuallyDrop<Pin<'_>> {
        // SAFETY: a `Held` is only ever inside the log that owns its slot, which never moves.
        // It stands for a leaked pin, and the result is not dropped.
        unsafe { self.1.as_ref().assume_pinned() }
    }

    fn retire(self, pool: &Pool) {
        pool.retire(ManuallyDrop::into_inner(self.pin()));
    }
}

/// Where a partition's next record goes. It belongs to the holder of the lease.
///
/// It lives in the partition and not in the transaction, so that `begin` has nothing to set up and
/// the transaction is a few pointers that stay in registers.
#[derive(Debug, Default)]
struct Writer {
    /// The segment being written. If there is none, `offset` and `capacity` are zero.
    /// Between transactions its pin is the word's, and `begin` checks that it is still there.
    current: Option<Held>,
    offset: usize,
    capacity: usize,
    last_record: usize,
    /// That record's, so that ending the transaction need not read back what was just written.
    last_flags: u8,
    staged: Seqno,
    published: Seqno,
    /// Keys with an open prepare, which the host may not write to.
    locked_keys: KeySet,
    /// Only during a transaction that has needed another segment.
    detour: Option<Detour>,
}

#[derive(Debug)]
struct Detour {
    /// The slot that the partition's word names.
    leased_slot: Option<usize>,
    origin: Option<Origin>,
    /// Whether `current` is new in this transaction, and so unknown to readers.
    rolled: bool,
    claimed_bytes: usize,
    hole: bool,
}

/// The segment in which a transaction began, once it has moved on to another.
///
/// It stays pinned and unlinked, so that an abort can go on from where the transaction began.
#[derive(Debug)]
struct Origin {
    segment: Held,
    len: usize,
    next: SegmentId,
}

/// On cache lines of its own, which readers never touch.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct WriterCell(UnsafeCell<Writer>);

// SAFETY: only the holder of the lease touches it.
unsafe impl Sync for WriterCell {}

impl WriterCell {
    pub(super) fn new() -> Self {
        Self(UnsafeCell::new(Writer::default()))
    }

    /// # Safety
    ///
    /// The caller must hold the lease.
    pub(super) unsafe fn set_locked_keys(&self, keys: KeySet) {
        // SAFETY: by the contract.
        self.0
            .with_mut(|writer| unsafe { (*writer).locked_keys = keys });
    }
}

/// A partition's lease. It must end with `publish`, `abort` or `abandon`.
#[derive(Debug)]
#[must_use]
pub(crate) struct Appender<'a> {
    log: &'a Log,
    head: &'a LogHead,
}

/// The log, and a short way to one of its partitions.
#[derive(Clone, Debug)]
pub(crate) struct PartitionLog {
    log: Arc<Log>,
    head: Arc<LogHead>,
}

impl PartitionLog {
    pub(crate) fn new(log: &Arc<Log>, partition: PartitionId) -> Self {
        let head = Arc::clone(&log.heads[usize::from(partition)]);
        Self {
            log: Arc::clone(log),
            head,
        }
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// Begins a transaction of the host's. Lock-free.
    #[inline(always)]
    pub(crate) fn begin(&self) -> Result<Appender<'_>, LeaseRefused> {
        Appender::begin(&self.log, &self.head, true)
    }
}

impl Log {
    /// Begins a transaction of the engine's own, which the fence does not keep out.
    pub(crate) fn begin_own(&self, partition: PartitionId) -> Result<Appender<'_>, LeaseRefused> {
        Appender::begin(self, self.head(partition), false)
    }
}

impl<'a> Appender<'a> {
    #[inline(always)]
    fn begin(log: &'a Log, head: &'a LogHead, heed_fence: bool) -> Result<Self, LeaseRefused> {
        let has_pin = head.lease(heed_fence)?;
        let appender = Self { log, head };
        Ok(if has_pin {
            appender
        } else {
            appender.restart()
        })
    }

    /// The word has no pin: the pool took it, the log was cut, or the last transaction was a hole.
    #[cold]
    #[inline(never)]
    fn restart(mut self) -> Self {
        let high = self.head.high();
        self.with(|writer, _| {
            (writer.current, writer.offset, writer.capacity) = (None, 0, 0);
            (writer.staged, writer.published) = (high, high);
        });
        self
    }

    #[inline(always)]
    fn with<R>(&mut self, work: impl FnOnce(&mut Writer, &Pool) -> R) -> R {
        // SAFETY: we hold the lease, and are borrowed mutably.
        (self.head.writer.0).with_mut(|writer| work(unsafe { &mut *writer }, &self.log.pool))
    }

    #[inline(always)]
    fn read<R>(&self, read: impl FnOnce(&Writer) -> R) -> R {
        // SAFETY: we hold the lease, and are not borrowed mutably.
        (self.head.writer.0).with(|writer| read(unsafe { &*writer }))
    }

    #[inline(always)]
    pub(crate) fn partition(&self) -> PartitionId {
        self.head.partition
    }

    /// The last seqno staged, or failing that, published.
    #[inline(always)]
    pub(crate) fn last_seqno(&self) -> Seqno {
        self.read(|writer| writer.staged)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.read(|writer| writer.staged == writer.published)
    }

    #[inline(always)]
    pub(crate) fn is_locked(&self, collection: u32, key: &[u8]) -> bool {
        self.read(|writer| {
            !writer.locked_keys.is_empty() && writer.locked_keys.contains(collection, key)
        })
    }

    pub(crate) fn locked_keys(&mut self, change: impl FnOnce(&mut KeySet)) {
        self.with(|writer, _| change(&mut writer.locked_keys));
    }

    /// Makes the transaction a hole that ends at `seqno`.
    pub(crate) fn skip_to(&mut self, seqno: Seqno) {
        let head = self.head;
        self.with(|writer, pool| {
            if seqno > writer.staged {
                let detour = writer
                    .detour
                    .take()
                    .unwrap_or_else(|| writer.start_detour(pool, head));
                writer.leave_segment(pool);
                (writer.detour, writer.staged) = (
                    Some(Detour {
                        hole: true,
                        ..detour
                    }),
                    seqno,
                );
            }
        });
    }

    /// Stages `entry`, which must pass its size check and be above [`Self::last_seqno`].
    /// If there is no room for it, the whole transaction becomes a hole.
    #[inline(always)]
    pub(crate) fn push(&mut self, entry: &Entry<'_>) {
        let (log, head) = (self.log, self.head);
        let len = record::encoded_len(entry);
        self.with(
            #[inline(always)]
            |writer, _| {
                if len > writer.capacity - writer.offset {
                    writer.make_room(log, head, len);
                }
                (writer.staged, writer.last_flags) = (entry.seqno(), record::flags_of(entry));
                if let Some(segment) = &writer.current {
                    let record = writer.offset..writer.offset + len;
                    (writer.last_record, writer.offset) = (record.start, record.end);
                    // SAFETY: we hold the lease, and `offset` is never below the boundary.
                    unsafe { segment.pin().write(record, entry) };
                }
            },
        );
    }

    /// Shows the staged changes to readers and ends the lease. Wait-free.
    /// Returns the marks that were set; the caller must take them and wake their readers.
    #[inline(always)]
    #[must_use]
    pub(crate) fn publish(mut self, synced: bool) -> WaitFlags {
        let (log, head) = (self.log, self.head);
        let moved = self.with(
            #[inline(always)]
            |writer, _| {
                // An empty transaction wrote nothing, so it says nothing of what has been synced.
                if writer.staged == writer.published {
                    return None;
                }
                writer.published = writer.staged;
                if let Some(segment) = &writer.current {
                    let record = writer.last_record..writer.offset;
                    // SAFETY: we hold the lease and staged this record, and `offset` is past it.
                    unsafe { segment.pin().end_transaction(record, writer.last_flags) };
                }
                let moved = writer
                    .detour
                    .is_some()
                    .then(|| writer.publish_detour(log, head));
                head.set_high(writer.staged, synced);
                moved
            },
        );
        match moved {
            None => head.release(None, None),
            Some((old_slot, new_slot)) => head.release(old_slot, new_slot),
        }
    }

    /// Discards the staged changes and ends the lease.
    pub(crate) fn abort(mut self) {
        let old_slot = self.with(|writer, pool| {
            if writer.detour.is_some() {
                // The tail has not moved, and the next writer pins it again.
                return writer.let_go(pool);
            }
            writer.staged = writer.published;
            writer.offset = (writer.current.as_ref()).map_or(0, |held| held.pin().append_offset());
            None
        });
        self.head.release(old_slot, None);
    }

    /// Discards the staged changes, fences the partition, and leaves the lease to recovery.
    pub(crate) fn abandon(mut self) {
        let old_slot = self.with(Writer::let_go);
        self.head.abandon(old_slot);
    }
}

impl Writer {
    fn slot(&self) -> Option<usize> {
        self.current.as_ref().map(|held| held.0.slot())
    }

    /// Leaves either room for `len` bytes in `current`, or no `current`.
    #[cold]
    fn make_room(&mut self, log: &Log, head: &LogHead, len: usize) {
        let mut detour = self
            .detour
            .take()
            .unwrap_or_else(|| self.start_detour(&log.pool, head));
        let fits = len <= self.capacity - self.offset;
        if !detour.hole && !fits && !self.roll(log, head, &mut detour, len) {
            detour.hole = true;
            self.leave_segment(&log.pool);
        }
        self.detour = Some(detour);
    }

    fn start_detour(&mut self, pool: &Pool, head: &LogHead) -> Detour {
        let leased_slot = self.slot();
        // The pool took our pin while we were idle, but may not have evicted the segment yet.
        if self.current.is_none()
            && let Some(tail) = head.tail()
            && let Some(pin) = pool.pin(tail)
        {
            self.enter_segment(pin, tail);
        }
        Detour {
            leased_slot,
            origin: None,
            rolled: false,
            claimed_bytes: 0,
            hole: false,
        }
    }

    /// Moves on to a new segment, if there is one to be had.
    fn roll(&mut self, log: &Log, head: &LogHead, detour: &mut Detour, len: usize) -> bool {
        let pool = &log.pool;
        let capacity = pool.capacity_for(len);
        detour.claimed_bytes += capacity;
        if detour.claimed_bytes > log.transaction_limit_bytes() {
            return false;
        }
        let Some(claimed) = pool.claim(capacity, &log.heads) else {
            return false;
        };
        let previous = self.current.as_ref().map(|held| held.0);
        let (pin, next) = claimed.start(head.partition, self.staged, previous);
        let len = self.offset;
        match self.current.take() {
            Some(segment) if detour.rolled => {
                // SAFETY: we hold the lease, and are leaving a segment that we started.
                unsafe { segment.pin().link_to(next, len) };
                segment.retire(pool);
            }
            Some(segment) => detour.origin = Some(Origin { segment, len, next }),
            None => {}
        }
        detour.rolled = true;
        self.enter_segment(pin, next);
        true
    }

    fn enter_segment(&mut self, pin: Pin<'_>, id: SegmentId) {
        (self.offset, self.capacity) = (pin.append_offset(), pin.capacity());
        self.current = Some(Held::new(pin, id));
    }

    fn leave_segment(&mut self, pool: &Pool) {
        (self.offset, self.capacity) = (0, 0);
        if let Some(segment) = self.current.take() {
            segment.retire(pool);
        }
    }

    /// Returns the slot that the word names, and the one that it must name instead.
    #[cold]
    fn publish_detour(&mut self, log: &Log, head: &LogHead) -> (Option<usize>, Option<usize>) {
        let Some(detour) = self.detour.take() else {
            return (None, None);
        };
        if let Some(Origin { segment, len, next }) = detour.origin {
            if !detour.hole {
                // SAFETY: we hold the lease, and the tail moves past this segment just below.
                unsafe { segment.pin().link_to(next, len) };
            }
            segment.retire(&log.pool);
        }
        if detour.hole {
            log.holes.add(1);
        }
        head.set_tail(self.current.as_ref().map(|held| held.0));
        (detour.leased_slot, self.slot())
    }

    /// Gives up every pin. Returns the slot that the word must stop naming.
    fn let_go(&mut self, pool: &Pool) -> Option<usize> {
        let detour = self.detour.take();
        let leased_slot = detour
            .as_ref()
            .map_or(self.slot(), |detour| detour.leased_slot);
        if let Some(origin) = detour.and_then(|detour| detour.origin) {
            origin.segment.retire(pool);
        }
        self.leave_segment(pool);
        leased_slot
    }
}
