//! A party's waker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

struct Rung(AtomicBool);

impl Wake for Rung {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A party is polled only once its bell has rung, so a lost wake-up leaves it asleep for good.
pub(super) struct Bell {
    rung: Arc<Rung>,
    waker: Waker,
}

impl Bell {
    /// Rung, for the first poll.
    pub fn new() -> Self {
        let rung = Arc::new(Rung(AtomicBool::new(true)));
        Self {
            waker: Arc::clone(&rung).into(),
            rung,
        }
    }

    /// For when the party's contract has its caller poll it unasked.
    pub fn ring(&self) {
        self.rung.0.store(true, Relaxed);
    }

    pub fn has_rung(&self) -> bool {
        self.rung.0.load(Relaxed)
    }

    /// Silences it, for one poll.
    pub fn answer(&self) -> Context<'_> {
        self.rung.0.store(false, Relaxed);
        Context::from_waker(&self.waker)
    }
}
