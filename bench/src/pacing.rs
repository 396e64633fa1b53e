//! Holding a writer to a window, and a reader to an interval.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_utils::{Backoff, CachePadded};

use crate::work::Work;

/// Does for a writer that never waits what a channel's capacity would.
#[derive(Debug, Default)]
pub struct Window {
    read_through: CachePadded<AtomicU64>,
}

impl Window {
    /// Calls `publish` with the first change of each publish, once that is within the window.
    #[inline(always)]
    pub fn write(&self, work: &Work, mut publish: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let mut allowed = 0;
        for first in work.publishes() {
            if first + work.per_publish > allowed {
                allowed = self.wait(first + work.per_publish, work.size.window());
            }
            publish(first)?;
        }
        Ok(())
    }

    #[cold]
    fn wait(&self, wanted: u64, window: u64) -> u64 {
        let backoff = Backoff::new();
        loop {
            let allowed = self.read_through.load(Relaxed).saturating_add(window);
            if wanted <= allowed {
                return allowed;
            }
            backoff.snooze();
        }
    }

    #[inline]
    pub fn mark_read(&self, changes: u64) {
        self.read_through.store(changes, Relaxed);
    }

    /// Runs `read`. However that ends, the writer no longer waits for it.
    pub fn read(&self, read: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = read();
        self.mark_read(u64::MAX);
        outcome
    }
}

/// Gives a peer's reader what seqfeed's has: it looks every 20 µs, and does not chase the writer.
#[derive(Debug)]
pub struct Pace {
    last_look: Instant,
}

impl Pace {
    pub fn start() -> Self {
        let last_look = Instant::now();
        Self { last_look }
    }

    pub fn wait(&mut self) {
        self.last_look = spin_until(self.last_look + Duration::from_micros(20));
    }
}

/// Returns the time.
pub fn spin_until(due: Instant) -> Instant {
    loop {
        let now = Instant::now();
        if now >= due {
            return now;
        }
        std::hint::spin_loop();
    }
}
