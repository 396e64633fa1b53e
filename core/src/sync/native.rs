//! The facade as it ships: `std`, crossbeam and arc-swap. Each item has a twin in `model.rs`.

use std::ops::Range;
use std::time::Instant;

use super::thread;

pub(crate) use arc_swap::{ArcSwap, ArcSwapOption};
pub(crate) use crossbeam_queue::{ArrayQueue, SegQueue};
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
pub(crate) use std::sync::{Mutex as PoisonMutex, MutexGuard};
pub(crate) use std::thread as engine_thread;
pub(super) use std::thread_local as per_thread;

/// `std`'s cell with loom's interface.
#[derive(Debug, Default)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Does nothing here. Its twin reports accesses to a raw buffer, so that loom can find races.
#[derive(Debug)]
pub(crate) struct ByteAccess;

impl ByteAccess {
    pub(crate) fn new(_len: usize) -> Self {
        Self
    }

    #[inline]
    pub(crate) fn read(&self, _bytes: Range<usize>) {}

    #[inline]
    pub(crate) fn write(&self, _bytes: Range<usize>) {}
}

/// The park token of the thread that made this.
#[derive(Debug)]
pub(super) struct ParkToken(thread::Thread);

impl ParkToken {
    pub(super) fn new() -> Self {
        Self(thread::current())
    }

    pub(super) fn set(&self) {
        self.0.unpark();
    }

    /// Blocks until the token is set, and clears it, or until `deadline`.
    pub(super) fn take(&self, deadline: Option<Instant>) {
        match deadline {
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// Does nothing here. Its twin records a step, for the report of a failing schedule.
#[inline(always)]
pub(crate) fn note<T>(_step: impl FnOnce() -> T) {}

/// Does nothing here. Its twin lets loom switch threads before the host's code goes on.
#[inline(always)]
pub(crate) fn switch_point() {}

/// Waits for a few microseconds, or until `is_done`, without entering the kernel.
pub(crate) fn spin_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        std::hint::spin_loop();
    }
}
