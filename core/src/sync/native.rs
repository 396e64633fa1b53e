//! The facade as it ships: `std`, crossbeam and arc-swap. Each item has a twin in `model.rs`.

use std::ops::Range;
use std::task::{Wake, Waker};
use std::time::Instant;

use super::Arc;

pub(crate) use arc_swap::{ArcSwap, ArcSwapOption};
pub(crate) use crossbeam_queue::{ArrayQueue, SegQueue};
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
pub(crate) use std::sync::{Mutex as PoisonMutex, MutexGuard};
pub(crate) use std::thread;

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

/// Blocks one thread until its waker is called. Waking takes no lock.
#[derive(Clone, Debug)]
pub(crate) struct Parker(Waker);

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

impl Parker {
    /// Returns the parker of the calling thread.
    pub(crate) fn current() -> Self {
        thread_local!(static CURRENT: Parker = Parker::new());
        CURRENT
            .try_with(Self::clone)
            .unwrap_or_else(|_| Self::new())
    }

    fn new() -> Self {
        Self(Arc::new(Unpark(thread::current())).into())
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.0
    }

    /// Blocks until the waker is called or `deadline` passes. It may also return spuriously.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        match deadline {
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// Waits for a few microseconds without touching shared memory or entering the kernel.
pub(crate) fn spin_until(deadline: Instant) {
    while Instant::now() < deadline {
        std::hint::spin_loop();
    }
}
