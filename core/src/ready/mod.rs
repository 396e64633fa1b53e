//! Wakes a thread or task when there is work for it, with no lock and no lost wake-up.
//!
//! A *notifier*, such as a transaction or a backfill thread, makes work for a *worker*, such as a
//! subscription, a DCP consumer or one of the engine's threads. Three things lie between them:
//!
//! - The *ready queue* holds the ids of the items, such as partitions, that may have work.
//! - Each item has an [`ItemsReady`] flag, which keeps it from being in the queue twice.
//! - The worker has a [`WakerSlot`], whose `asleep` flag shows that its waker must be called.
//!
//! [`ReadySet`] joins the three for partitions. [`oneshot()`] sends one value through a waker slot.
//!
//! # The race
//!
//! Suppose that the worker cleared an item's flag *after* it had checked for work:
//!
//! 1. The worker checks the item, and finds no work.
//! 2. The notifier publishes work. It finds the flag still set, so it does not queue the item.
//! 3. The worker clears the flag and sleeps. Nothing will wake it for that work.
//!
//! # The protocol
//!
//! So the worker always changes a flag first, and checks for work second:
//!
//! ```text
//! notifier:     publish the work
//!               if !items_ready.swap(true) { queue.push(id); if asleep.swap(false) { wake } }
//! busy worker:  id = queue.pop(); items_ready.swap(false); only then check for work
//! idle worker:  asleep.swap(true); pop once more; only then park
//! ```
//!
//! The swaps on one atomic are totally ordered, and the later one sees all that came before the
//! earlier one. If the notifier swaps `items_ready` first, the worker's check finds the work. If
//! the worker swaps first, the notifier finds the flag clear and queues the item. Likewise with
//! `asleep`: either the worker's last pop finds the id, or the notifier calls the waker.
//!
//! Both sides must swap, even to clear a flag. A plain store can be reordered with the check that
//! follows it, even on x86, and the race then returns. `docs/race.md` lists the loom models.

mod oneshot;
mod set;
mod waker_slot;

pub(crate) use oneshot::{OneshotReceiver, OneshotSender, oneshot};
pub(crate) use set::ReadySet;
pub(crate) use waker_slot::{WakerSlot, block_on};

use crate::sync::{AcqRel, AtomicBool};

/// Records that an item is in a ready queue, so that it is never there twice.
#[derive(Debug)]
pub(crate) struct ItemsReady(AtomicBool);

#[must_use]
#[derive(PartialEq, Eq)]
pub(crate) enum Raised {
    /// The caller must push the item and wake the worker.
    MustQueue,
    /// The worker has yet to clear the flag, and will see the new work when it does.
    AlreadyQueued,
}

impl ItemsReady {
    pub(crate) fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Sets the flag. Call this after publishing the work.
    pub(crate) fn raise(&self) -> Raised {
        // ORDERING: this pairs with `clear`. Release shows the worker the work. Acquire puts our
        // push after the pop that made room for it. Models: `backfill_race_bounded`.
        match self.0.swap(true, AcqRel) {
            false => Raised::MustQueue,
            true => Raised::AlreadyQueued,
        }
    }

    /// Clears the flag. Call this after popping the item, and before checking for its work.
    pub(crate) fn clear(&self) {
        // ORDERING: this pairs with `raise`, in both directions. Models: `backfill_race_bounded`.
        self.0.swap(false, AcqRel);
    }
}
