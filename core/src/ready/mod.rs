//! Waking: `items_ready` flags, the ready queue, and the waker behind them.
//!
//! The worst race is between a consumer that finds no work and a producer that finishes at that
//! instant. If the consumer cleared its flag after looking, the producer would see the flag still
//! set and tell no one, and the consumer would sleep on finished work. So:
//!
//! ```text
//! notify:  publish the work
//!          if !items_ready.swap(true) { queue.push(id); if asleep.swap(false) { wake } }
//! step:    id = queue.pop(); items_ready.swap(false); only then look for work
//! idle:    asleep.swap(true); pop once more; only then park
//! ```
//!
//! Both sides of each flag use a swap. Swaps on one atomic are totally ordered, so whichever comes
//! second sees all that the other side did before its own. A plain load or store has no such
//! order, and stalls on real x86.

mod oneshot;
mod set;
mod waker_slot;

pub(crate) use oneshot::{OneshotReceiver, OneshotSender, oneshot};
pub(crate) use set::ReadySet;
pub(crate) use waker_slot::{WakerSlot, block_on};

use crate::sync::{AcqRel, AtomicBool};

/// Says that an item is in a ready queue, so that it is never there twice.
#[derive(Debug)]
pub(crate) struct ItemsReady(AtomicBool);

#[must_use]
#[derive(PartialEq, Eq)]
pub(crate) enum Raised {
    /// The caller must push the item and wake the consumer.
    MustQueue,
    /// The consumer has yet to clear the flag, and will see the new work when it does.
    AlreadyQueued,
}

impl ItemsReady {
    pub(crate) fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Call after publishing the work.
    pub(crate) fn raise(&self) -> Raised {
        // ORDERING: pairs with `clear`. Release shows it the work. Acquire puts our push after the
        // pop that made room for it. Models: `backfill_race_bounded`.
        match self.0.swap(true, AcqRel) {
            false => Raised::MustQueue,
            true => Raised::AlreadyQueued,
        }
    }

    /// Call after popping the item, and before looking for its work.
    pub(crate) fn clear(&self) {
        // ORDERING: pairs with `raise`, in both directions. Models: `backfill_race_bounded`.
        self.0.swap(false, AcqRel);
    }
}
