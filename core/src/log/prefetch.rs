//! Hints to the processor's caches, for the writers and readers of records. A hint never faults,
//! whatever the address, and changes nothing that a program can see. Only x86-64 gets them.

use std::ops::Range;

pub(super) const CACHE_LINE_BYTES: usize = 64;

/// Prefetches the cache lines numbered `lines`, counting from `start`.
#[inline(always)]
pub(super) fn for_writing(start: *const u8, lines: Range<usize>) {
    for _address in lines.map(|line| start.wrapping_add(line * CACHE_LINE_BYTES)) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch is only a hint. This is assembly because, without a target feature,
        // the intrinsic prefetches for reading.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }
}

#[inline(always)]
pub(super) fn for_reading(bytes: &[u8]) {
    read_lines(bytes.chunks(CACHE_LINE_BYTES).map(<[u8]>::as_ptr));
}

/// Prefetches a short record for reading.
#[inline(always)]
pub(super) fn record_at(address: usize) {
    let start = std::ptr::without_provenance::<u8>(address);
    read_lines((0..3).map(|line| start.wrapping_add(line * CACHE_LINE_BYTES)));
}

#[inline(always)]
fn read_lines(addresses: impl Iterator<Item = *const u8>) {
    for _address in addresses {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch is only a hint.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_address.cast());
        }
    }
}
