//! The waker of a simulated task. The scheduler polls a task only once it has been woken, so a lost
//! wake-up leaves the task asleep for good, and the convergence checks then fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

struct WokenFlag(AtomicBool);

impl Wake for WokenFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub(crate) struct SimWaker {
    woken: Arc<WokenFlag>,
    waker: Waker,
}

impl SimWaker {
    /// Starts woken, so that the task gets its first poll.
    pub fn new() -> Self {
        let woken = Arc::new(WokenFlag(AtomicBool::new(true)));
        Self {
            waker: Arc::clone(&woken).into(),
            woken,
        }
    }

    /// Wakes the task by hand, where its contract requires the caller to poll it again.
    pub fn wake(&self) {
        self.woken.0.store(true, Relaxed);
    }

    pub fn is_woken(&self) -> bool {
        self.woken.0.load(Relaxed)
    }

    /// Clears the flag, and returns the context for one poll.
    pub fn begin_poll(&self) -> Context<'_> {
        self.woken.0.store(false, Relaxed);
        Context::from_waker(&self.waker)
    }
}
