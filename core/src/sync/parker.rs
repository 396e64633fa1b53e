//! Blocks a thread until its waker is called, for `block_on`.
//!
//! A thread has one park token, which every wait on that thread shares. So a wait inside a poll, such
//! as a store's wait on a channel, can take the token that was meant for the wait around it. The
//! count of wakes shows when that may have happened.

use std::task::{Wake, Waker};
use std::time::Instant;

use super::{Arc, Counter, ParkToken, per_thread};

/// The waker of one thread, and the means to wait for it. Waking takes no lock.
#[derive(Clone, Debug)]
pub(crate) struct Parker {
    state: Arc<ParkerState>,
    waker: Waker,
}

#[derive(Debug)]
struct ParkerState {
    token: ParkToken,
    /// This rises before the token is set, so whoever takes the token sees the rise.
    wakes: Counter,
}

impl Wake for ParkerState {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wakes.add(1);
        self.token.set();
    }
}

impl Parker {
    /// Returns the parker of the calling thread.
    pub(crate) fn current() -> Self {
        per_thread!(static CURRENT: Parker = Parker::new());
        CURRENT
            .try_with(Self::clone)
            .unwrap_or_else(|_| Self::new())
    }

    fn new() -> Self {
        let state = Arc::new(ParkerState {
            token: ParkToken::new(),
            wakes: Counter::default(),
        });
        let waker = Arc::clone(&state).into();
        Self { state, waker }
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// How many times the waker has been called.
    pub(crate) fn wakes(&self) -> u64 {
        self.state.wakes.get()
    }

    /// Blocks until the waker is called or `deadline` passes. It may also return spuriously.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        self.state.token.take(deadline);
    }
}
