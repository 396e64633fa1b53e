//! Where a partition's next record goes. Only the holder of the lease touches it (rule 6).
//!
//! The state lives in the partition's head and not in the transaction, so that `begin` has nothing
//! to set up and the transaction is a few pointers that stay in registers. `append` and `rollover`
//! hold the logic that changes it.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::segment::{Segment, SegmentId, SegmentPin};
use crate::change::{KeySet, Seqno};
use crate::sync::UnsafeCell;

/// Keeps the state on cache lines of its own, which readers never touch.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct AppendCell(pub(super) UnsafeCell<AppendState>);

// SAFETY: rule 6.
unsafe impl Sync for AppendCell {}

#[derive(Debug, Default)]
pub(super) struct AppendState {
    /// The segment being written. If there is none, `offset` and `capacity` are zero. Between
    /// transactions the lease word owns its pin, and `begin` checks that the pin is still there.
    pub(super) current: Option<LeakedPin>,
    pub(super) offset: usize,
    pub(super) capacity: usize,
    /// Where the last record that was staged starts.
    pub(super) last_record: usize,
    pub(super) staged: Seqno,
    pub(super) published: Seqno,
    /// The keys with an open prepare, which the host may not write to.
    pub(super) locked_keys: KeySet,
    pub(super) rollover: Option<Rollover>,
}

/// The extra state of a transaction that has needed another segment, or has become a hole.
#[derive(Debug, Default)]
pub(super) struct Rollover {
    /// The slot that the lease word names.
    pub(super) leased_slot: Option<usize>,
    pub(super) first: Option<FirstSegment>,
    /// Whether `current` is new in this transaction, and so unknown to readers.
    pub(super) rolled: bool,
    pub(super) claimed_bytes: usize,
    pub(super) hole: bool,
}

/// The segment in which a transaction began, once the transaction has moved on to `next`.
/// It stays pinned and unlinked, so that after an abort the partition can go on writing in it.
#[derive(Debug)]
pub(super) struct FirstSegment {
    pub(super) segment: LeakedPin,
    pub(super) len: usize,
    pub(super) next: SegmentId,
}

/// A pin without a guard, so that it can outlast a transaction. It must not be `Copy` (rule 7).
///
/// It points straight at its slot. No load can pass the atomic operations of a transaction, so
/// each step of a lookup through the pool would cost its full latency.
#[derive(Debug)]
pub(super) struct LeakedPin(SegmentId, NonNull<Segment>);

// SAFETY: the pointer stands for a `&Segment`, which is `Send`.
unsafe impl Send for LeakedPin {}

impl LeakedPin {
    pub(super) fn new(pin: SegmentPin<'_>, id: SegmentId) -> Self {
        let segment = NonNull::from(&*pin);
        pin.leak();
        Self(id, segment)
    }

    pub(super) fn id(&self) -> SegmentId {
        self.0
    }

    #[inline(always)]
    pub(super) fn pin(&self) -> ManuallyDrop<SegmentPin<'_>> {
        // SAFETY: rule 7: `self` owns the pin, and only `rollover::retire` drops the result. A
        // `LeakedPin` is only ever inside the log that owns its slot, and slots never move.
        unsafe { self.1.as_ref().assume_pinned() }
    }
}
