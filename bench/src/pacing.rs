//! Pacing that makes the comparisons fair. `Window` limits how far a writer runs ahead of its
//! reader, and `Pace` limits how often a peer's reader polls.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_utils::{Backoff, CachePadded};

use crate::workload::Workload;

/// Applies backpressure, as a channel's capacity would, to a writer that otherwise never waits.
#[derive(Debug, Default)]
pub struct Window {
    read_through: CachePadded<AtomicU64>,
}

impl Window {
    /// Calls `publish` with the first change of each publish, once that is within the window.
    #[inline(always)]
    pub fn write(&self, work: &Workload, mut publish: impl FnMut(u64) -> Result<()>) -> Result<()> {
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

/// Makes a peer's reader poll every 20 µs, as seqfeed's does, so that it does not contend for the
/// writer's cache lines.
#[derive(Debug)]
pub struct Pace {
    last_poll: Instant,
}

impl Pace {
    pub fn start() -> Self {
        let last_poll = Instant::now();
        Self { last_poll }
    }

    pub fn wait(&mut self) {
        self.last_poll = spin_until(self.last_poll + Duration::from_micros(20));
    }
}

/// Spins until `due`, and returns the current time.
pub fn spin_until(due: Instant) -> Instant {
    loop {
        let now = Instant::now();
        if now >= due {
            return now;
        }
        std::hint::spin_loop();
    }
}
