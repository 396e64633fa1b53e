//! Pins a round's two threads to cores, and measures the latency between those cores.
//!
//! Cores that share a cache hand over a line several times as fast as cores that do not, and a
//! hypervisor moves its vCPUs between the two cases. Every rate between threads depends on it.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_utils::{Backoff, CachePadded};

/// Runs each closure on its own core, from the same moment. Left to itself, the scheduler can keep
/// two busy threads on one core for milliseconds.
pub fn on_two_cores<A: Send, B: Send>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let arrived = AtomicU32::new(0);
    let start_on = |index: usize| {
        if let Some(&core) = cores.get(index) {
            core_affinity::set_for_current(core);
        }
        arrived.fetch_add(1, Relaxed);
        wait_for(&arrived, 2);
    };
    thread::scope(|scope| {
        let first = scope.spawn(|| {
            start_on(0);
            first()
        });
        let second = scope.spawn(|| {
            start_on(1);
            second()
        });
        (
            first.join().unwrap_or_else(|panic| resume_unwind(panic)),
            second.join().unwrap_or_else(|panic| resume_unwind(panic)),
        )
    })
}

fn wait_for(number: &AtomicU32, wanted: u32) {
    // Spin first, since a pause would be timed too. Then yield, in case the threads share a core.
    let backoff = Backoff::new();
    while !(0..10_000).any(|_| number.load(Relaxed) == wanted) {
        backoff.snooze();
    }
}

/// Returns the median time for a cache line to go to the other core and back.
pub fn round_trip() -> Duration {
    const SAMPLES: u32 = 51;
    const TRIPS: u32 = 50;
    let counter = CachePadded::new(AtomicU32::new(0));
    let increment_at = |count: u32| {
        wait_for(&counter, count);
        counter.store(count + 1, Relaxed);
    };
    let time = |sample| {
        let start = Instant::now();
        (0..TRIPS).for_each(|trip| increment_at(2 * (sample * TRIPS + trip)));
        start.elapsed() / TRIPS
    };
    let ((), mut times) = on_two_cores(
        || (0..SAMPLES * TRIPS).for_each(|trip| increment_at(2 * trip + 1)),
        || Vec::from_iter((0..SAMPLES).map(time)),
    );
    times.sort_unstable();
    times[times.len() / 2]
}
