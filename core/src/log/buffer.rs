//! Raw bytes that one thread appends to while others read what came before.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use crate::sync::ByteAccess;

const CACHE_LINE_BYTES: usize = 64;
/// Far enough ahead that a line has arrived from memory by the time that the writer gets to it.
const PREFETCH_DISTANCE_BYTES: usize = 1024;

/// Not a `Box<[u8]>`, because no reference to the whole may exist while parts are shared.
#[derive(Debug)]
pub(super) struct Buffer {
    start: NonNull<u8>,
    len: usize,
    access: ByteAccess,
}

// SAFETY: a buffer owns its allocation, as a `Box<[u8]>` would.
unsafe impl Send for Buffer {}

impl Buffer {
    pub(super) fn empty() -> Self {
        Self {
            start: NonNull::dangling(),
            len: 0,
            access: ByteAccess::new(0),
        }
    }

    /// `None` if the allocator refuses, which the log treats like any other lack of room.
    pub(super) fn allocate(len: usize) -> Option<Self> {
        let layout = Self::layout(len)?;
        // SAFETY: `layout` gives nothing of size zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        let access = ByteAccess::new(len);
        Some(Self { start, len, access })
    }

    fn layout(len: usize) -> Option<Layout> {
        Layout::array::<u8>(len).ok().filter(|_| len > 0)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    ///
    /// For `'a`, the buffer must live and nobody may write to `range`.
    #[inline]
    pub(super) unsafe fn bytes<'a>(&self, range: Range<usize>) -> &'a [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        self.access.read(range.clone());
        // SAFETY: in bounds by the assertion, zeroed at birth, and unchanging by the contract.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) }
    }

    /// # Safety
    ///
    /// For `'a`, the buffer must live and nobody else may touch `range`.
    #[inline]
    pub(super) unsafe fn bytes_mut<'a>(&self, range: Range<usize>) -> &'a mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        self.access.write(range.clone());
        let len = range.end - range.start;
        // SAFETY: in bounds by the assertion, zeroed at birth, and exclusive by the contract.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), len) }
    }

    /// Asks for the lines that will be written some way after `offset`. Without this, the atomic
    /// operation that ends a publish waits for each line to leave memory or a reader's cache.
    #[inline]
    pub(super) fn prefetch_after(&self, offset: usize) {
        let ahead = self
            .start
            .as_ptr()
            .wrapping_add(offset + PREFETCH_DISTANCE_BYTES);
        for line in 0..3 {
            prefetch_for_write(ahead.wrapping_add(line * CACHE_LINE_BYTES));
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(layout) = Self::layout(self.len) {
            // SAFETY: `allocate` got this pointer with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

#[inline(always)]
fn prefetch_for_write(address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch is a hint. It faults on no address and changes nothing that a program can
    // see. The intrinsic is no use here: without a target feature it prefetches for reading.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    let _ = address;
}
