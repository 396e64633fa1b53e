//! An allocator that counts, for each thread, the bytes that it has asked for and not given back.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    // Constant and with no destructor, so that reaching them never allocates or fails.
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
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
        // SAFETY: our caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: `block` came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// This thread's memory, above what it had at the start.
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
    let meter = Meter::start();
    let kept = std::hint::black_box(vec![0_u8; 100]);
    drop(std::hint::black_box(vec![1_u8; 1000]));
    assert_eq!((meter.live_bytes(), meter.peak_bytes()), (kept.len(), 1100));
}
