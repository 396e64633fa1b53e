//! The waker of one worker, and whether it needs calling: the `asleep` half of the protocol in the
//! parent module. [`block_on`] lets a blocking call wait on the same wakers as an async task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, Waker};
use std::time::Instant;

use crate::sync::{AcqRel, Arc, ArcSwapOption, AtomicBool, Parker};

#[derive(Debug)]
pub(crate) struct WakerSlot {
    asleep: AtomicBool,
    waker: ArcSwapOption<Waker>,
}

impl Default for WakerSlot {
    fn default() -> Self {
        Self::new()
    }
}

impl WakerSlot {
    pub(crate) fn new() -> Self {
        Self {
            asleep: AtomicBool::new(false),
            waker: ArcSwapOption::new(None),
        }
    }

    /// Asks for one call of `waker`. The worker must check for work once more before it sleeps.
    pub(crate) fn prepare_to_sleep(&self, waker: &Waker) {
        let known = (*self.waker.load())
            .as_ref()
            .is_some_and(|old| old.will_wake(waker));
        if !known {
            self.waker.store(Some(Arc::new(waker.clone())));
        }
        // ORDERING: this pairs with `wake`. Release shows it the new waker. Acquire shows us the
        // work of a notifier that found us awake. Models: `publish_vs_sleep`, `waker_replaced`.
        self.asleep.swap(true, AcqRel);
    }

    /// Calls the waker, if the worker has asked for that. Call this after queueing the work.
    pub(crate) fn wake(&self) {
        // ORDERING: this pairs with `prepare_to_sleep`, in both directions.
        // Models: `publish_vs_sleep`, `waker_replaced`.
        if !self.asleep.swap(false, AcqRel) {
            return;
        }
        // A waker, and its destructor, are the subscriber's code on what may be a writer's thread.
        let called = catch_unwind(AssertUnwindSafe(|| {
            if let Some(waker) = &*self.waker.load() {
                // WAKE: this wakes the worker. Models: `publish_vs_sleep`, `waker_replaced`.
                waker.wake_by_ref();
            }
        }));
        if called.is_err() {
            tracing::error!("a subscriber's waker panicked");
        }
    }

    /// Drops the waker here, rather than on whichever thread drops `self` last.
    pub(crate) fn forget_waker(&self) {
        self.waker.store(None);
    }
}

/// Calls `poll` until it is ready, parking in between. Returns `None` once the deadline passes.
pub(crate) fn block_on<T>(
    deadline: Option<Instant>,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    let parker = Parker::current();
    loop {
        let wakes = parker.wakes();
        if let Poll::Ready(value) = poll(parker.waker()) {
            return Some(value);
        }
        if deadline.is_some_and(|at| Instant::now() >= at) {
            return None;
        }
        if parker.wakes() != wakes {
            // WAKE: a wait inside `poll` may have taken the thread's token, so this sets it again.
            // Models: `close_vs_waiting_store`.
            parker.waker().wake_by_ref();
        }
        parker.park(deadline);
    }
}
