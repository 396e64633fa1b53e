//! A segment's raw bytes, which one thread appends to while others read what came before.
//! The buffer checks only bounds. Its caller, `segment`, keeps readers and the writer apart.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use super::prefetch::{self, CACHE_LINE_BYTES};
use crate::sync::ByteAccess;

/// At this distance, a cache line has arrived from memory by the time that the writer reaches it.
const MAX_PREFETCH_DISTANCE_BYTES: usize = 4096;
const SHORT_RECORD_LINES: usize = 3;

/// This is not a `Box<[u8]>`, because no reference to the whole may exist while parts are shared.
#[derive(Debug)]
pub(super) struct Buffer {
    start: NonNull<u8>,
    len: usize,
    /// This is shorter in a small buffer, since buffers are small when many partitions compete for the cache.
    prefetch_distance: usize,
    access: ByteAccess,
}

// SAFETY: a buffer owns its allocation, as a `Box<[u8]>` would.
unsafe impl Send for Buffer {}

impl Default for Buffer {
    fn default() -> Self {
        Self {
            start: NonNull::dangling(),
            len: 0,
            prefetch_distance: 0,
            access: ByteAccess::new(0),
        }
    }
}

impl Buffer {
    /// Returns `None` if the allocator refuses, which the log treats like any other lack of room.
    pub(super) fn allocate(len: usize) -> Option<Self> {
        let layout = Self::layout(len)?;
        // SAFETY: `Self::layout` never returns a size of zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self {
            start,
            len,
            prefetch_distance: (len / 64).min(MAX_PREFETCH_DISTANCE_BYTES),
            access: ByteAccess::new(len),
        })
    }

    fn layout(len: usize) -> Option<Layout> {
        Layout::array::<u8>(len).ok().filter(|_| len > 0)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn check(&self, range: &Range<usize>) {
        // Two assertions are cheaper than one, which would have to combine both comparisons.
        assert!(range.end <= self.len);
        assert!(range.start <= range.end);
    }

    /// # Safety
    ///
    /// For `'a`, the buffer must live and nobody may write to `range`.
    #[inline]
    pub(super) unsafe fn bytes<'a>(&self, range: Range<usize>) -> &'a [u8] {
        self.check(&range);
        self.access.read(range.clone());
        // SAFETY: the range is in bounds, was zeroed at allocation, and by the contract is fixed.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(range.start), range.len()) }
    }

    /// # Safety
    ///
    /// For `'a`, the buffer must live and nobody else may touch `range`.
    #[inline]
    pub(super) unsafe fn bytes_mut<'a>(&self, range: Range<usize>) -> &'a mut [u8] {
        self.check(&range);
        self.access.write(range.clone());
        let len = range.end - range.start;
        // SAFETY: the range is in bounds, was zeroed at allocation, and by the contract is ours.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), len) }
    }

    /// Prefetches as many cache lines as `record` has, further ahead. Without this, the atomic
    /// operation that ends a publish waits for each line to leave memory or a reader's cache.
    #[inline(always)]
    pub(super) fn prefetch_after(&self, record: Range<usize>) {
        let ahead = (self.start.as_ptr()).wrapping_add(record.start + self.prefetch_distance);
        let len = record.end - record.start;
        prefetch::for_writing(ahead, 0..SHORT_RECORD_LINES);
        if len > SHORT_RECORD_LINES * CACHE_LINE_BYTES {
            self.prefetch_long_record(ahead, len);
        }
    }

    #[inline(never)]
    fn prefetch_long_record(&self, ahead: *const u8, len: usize) {
        let lines = len.min(self.prefetch_distance) / CACHE_LINE_BYTES + 1;
        prefetch::for_writing(ahead, SHORT_RECORD_LINES..lines);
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
