//! A counting allocator for the memory tests. It counts each thread's calls and live bytes, and the
//! live bytes of the whole process.

#![allow(dead_code, reason = "each test uses its own part")]
#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static PROCESS_LIVE: AtomicUsize = AtomicUsize::new(0);
static PROCESS_PEAK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    // These are constant and have no destructor, so that accessing them never allocates or fails.
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to `System` unchanged, and counting neither allocates nor unwinds. The
// provided `realloc` calls these two, so both of its blocks count towards the peak.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.set(LIVE.get().wrapping_add_unsigned(layout.size()));
        PEAK.set(PEAK.get().max(LIVE.get()));
        CALLS.set(CALLS.get() + 1);
        let live = PROCESS_LIVE.fetch_add(layout.size(), Relaxed) + layout.size();
        PROCESS_PEAK.fetch_max(live, Relaxed);
        // SAFETY: our caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get().wrapping_sub_unsigned(layout.size()));
        PROCESS_LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `block` came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Returns how often this thread has allocated.
pub fn allocations() -> u64 {
    CALLS.get()
}

/// Returns the most memory that the whole process held during `work`, above what it had before.
pub fn process_peak_bytes(work: impl FnOnce()) -> usize {
    let baseline = PROCESS_LIVE.load(Relaxed);
    PROCESS_PEAK.store(baseline, Relaxed);
    work();
    PROCESS_PEAK.load(Relaxed) - baseline
}

/// Measures this thread's memory, above what it had at the start.
pub struct Meter {
    baseline: isize,
}

impl Meter {
    pub fn start() -> Self {
        PEAK.set(LIVE.get());
        Self {
            baseline: LIVE.get(),
        }
    }

    pub fn live_bytes(&self) -> usize {
        (LIVE.get() - self.baseline).try_into().unwrap()
    }

    pub fn peak_bytes(&self) -> usize {
        (PEAK.get() - self.baseline).try_into().unwrap()
    }
}

#[test]
fn the_peak_outlasts_what_was_freed() {
    let (meter, before) = (Meter::start(), allocations());
    let kept = std::hint::black_box(vec![0_u8; 100]);
    drop(std::hint::black_box(vec![1_u8; 1000]));
    assert_eq!((meter.live_bytes(), meter.peak_bytes()), (kept.len(), 1100));
    assert_eq!(allocations() - before, 2);
}
