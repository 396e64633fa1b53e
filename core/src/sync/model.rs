//! The facade under `cfg(seqfeed_loom)`: loom's primitives, and stand-ins for the crates that loom
//! cannot see into.
//!
//! A stand-in promises no more ordering than the real thing. Its payload sits behind a `std`
//! mutex, which loom neither schedules around nor counts as synchronisation.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::sync::PoisonError;
use std::time::Instant;

use loom::sync::atomic;

use super::{AcqRel, Acquire, Arc, Relaxed, Release};

pub(crate) use super::schedule::{note, switch_point};
pub(crate) use loom::sync::MutexGuard;
pub(crate) use loom::thread as engine_thread;
pub(super) use loom::thread_local as per_thread;

pub(crate) type AtomicBool = Haltable<atomic::AtomicBool>;
pub(crate) type AtomicU32 = Haltable<atomic::AtomicU32>;
pub(crate) type AtomicU64 = Haltable<atomic::AtomicU64>;
type AtomicUsize = Haltable<atomic::AtomicUsize>;
pub(crate) type PoisonMutex<T> = Haltable<loom::sync::Mutex<T>>;
pub(crate) type UnsafeCell<T> = Haltable<loom::cell::UnsafeCell<T>>;

thread_local!(static IS_HALTED: Cell<bool> = const { Cell::new(false) });

/// Makes this OS thread block for ever when the engine next calls loom. After a deadlock, such a
/// call from a destructor would panic during the unwinding, and so abort the process.
pub(crate) fn halt_at_next_call() {
    IS_HALTED.set(true);
}

/// One of loom's primitives, which obeys [`halt_at_next_call`].
#[derive(Debug, Default)]
pub(crate) struct Haltable<T>(T);

impl<T> Haltable<T> {
    #[track_caller]
    pub(crate) fn new<V>(value: V) -> Self
    where
        T: From<V>,
    {
        Self(value.into())
    }
}

impl<T> Deref for Haltable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        while IS_HALTED.get() {
            std::thread::park();
        }
        &self.0
    }
}

#[derive(Debug)]
struct UntrackedMutex<T>(std::sync::Mutex<T>);

impl<T> UntrackedMutex<T> {
    fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How many values one queue carries in the whole of a model.
const MAX_PUSHES: usize = 16;

/// Stands in for crossbeam's queue: many pushers, one popper, Release and Acquire per slot.
#[derive(Debug)]
pub(crate) struct SegQueue<T> {
    tail: AtomicUsize,
    head: UntrackedMutex<usize>,
    slots: Vec<(AtomicBool, UntrackedMutex<Option<T>>)>,
}

impl<T> SegQueue<T> {
    pub(crate) fn new() -> Self {
        let slot = |_| (AtomicBool::new(false), UntrackedMutex::new(None));
        Self {
            tail: AtomicUsize::new(0),
            head: UntrackedMutex::new(0),
            slots: (0..MAX_PUSHES).map(slot).collect(),
        }
    }

    pub(crate) fn push(&self, value: T) {
        self.fill(self.tail.fetch_add(1, Relaxed), value);
    }

    fn fill(&self, index: usize, value: T) {
        let (written, slot) = &self.slots[index];
        *slot.lock() = Some(value);
        written.store(true, Release);
    }

    pub(crate) fn pop(&self) -> Option<T> {
        let head = *self.head.lock();
        let (written, slot) = &self.slots[head];
        written.load(Acquire).then(|| {
            *self.head.lock() += 1;
            slot.lock().take().expect("a queue has one popper")
        })
    }
}

/// Stands in for the bounded queue. A pusher that is not ordered after a pop may find it full.
#[derive(Debug)]
pub(crate) struct ArrayQueue<T> {
    queue: SegQueue<T>,
    popped: AtomicUsize,
    capacity: usize,
}

impl<T> ArrayQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            queue: SegQueue::new(),
            popped: AtomicUsize::new(0),
            capacity,
        }
    }

    pub(crate) fn push(&self, value: T) -> Result<(), T> {
        let index = self.queue.tail.fetch_add(1, Relaxed);
        if index >= self.capacity && index >= self.popped.load(Relaxed) + self.capacity {
            return Err(value);
        }
        self.queue.fill(index, value);
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.tail.load(Relaxed) == self.popped.load(Relaxed)
    }

    pub(crate) fn pop(&self) -> Option<T> {
        let value = self.queue.pop()?;
        let popped = *self.queue.head.lock();
        self.popped.store(popped, Relaxed);
        Some(value)
    }
}

/// Stands in for arc-swap: an atomic index into every value that it has held.
#[derive(Debug)]
pub(crate) struct SwapCell<T> {
    current: AtomicUsize,
    values: UntrackedMutex<Vec<T>>,
}

pub(crate) type ArcSwap<T> = SwapCell<Arc<T>>;
pub(crate) type ArcSwapOption<T> = SwapCell<Option<Arc<T>>>;

impl<T: Clone> SwapCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            current: AtomicUsize::new(0),
            values: UntrackedMutex::new(vec![value]),
        }
    }

    pub(crate) fn load(&self) -> Box<T> {
        Box::new(self.load_full())
    }

    pub(crate) fn load_full(&self) -> T {
        self.get(self.current.load(Acquire))
    }

    pub(crate) fn store(&self, value: T) {
        self.current.swap(self.keep(value), Release);
    }

    pub(crate) fn rcu<R: Into<T>>(&self, mut update: impl FnMut(&T) -> R) {
        let replace = |index| Some(self.keep(update(&self.get(index)).into()));
        let _ = self.current.fetch_update(AcqRel, Acquire, replace);
    }

    fn get(&self, index: usize) -> T {
        self.values.lock()[index].clone()
    }

    fn keep(&self, value: T) -> usize {
        let mut values = self.values.lock();
        values.push(value);
        values.len() - 1
    }
}

/// Reports the reads and writes of a raw buffer to loom, so that it can find races.
#[derive(Debug)]
pub(crate) struct ByteAccess(UntrackedMutex<Vec<PastAccess>>);

#[derive(Debug)]
struct PastAccess {
    bytes: Range<usize>,
    is_write: bool,
    /// The access wrote to this cell, so loom fails a read of it that is not ordered after that.
    marker: UnsafeCell<()>,
}

impl ByteAccess {
    pub(crate) fn new(len: usize) -> Self {
        let this = Self(UntrackedMutex::new(Vec::new()));
        this.write(0..len);
        this
    }

    pub(crate) fn read(&self, bytes: Range<usize>) {
        self.access(bytes, false);
    }

    pub(crate) fn write(&self, bytes: Range<usize>) {
        self.access(bytes, true);
    }

    fn access(&self, bytes: Range<usize>, is_write: bool) {
        let mut accesses = self.0.lock();
        for past in accesses.iter().filter(|past| is_write || past.is_write) {
            if past.bytes.start.max(bytes.start) < past.bytes.end.min(bytes.end) {
                past.marker.with(|_| ());
            }
        }
        let marker = UnsafeCell::new(());
        marker.with_mut(|_| ());
        accesses.push(PastAccess {
            bytes,
            is_write,
            marker,
        });
    }
}

/// Stands in for a thread's park token, because loom's `unpark` synchronises even when nobody parks.
#[derive(Debug, Default)]
pub(super) struct ParkToken {
    is_set: PoisonMutex<bool>,
    changed: loom::sync::Condvar,
}

impl ParkToken {
    pub(super) fn new() -> Self {
        Self::default()
    }

    pub(super) fn set(&self) {
        *self.is_set.lock().unwrap() = true;
        self.changed.notify_one();
    }

    /// No deadline ever passes in a model, so no timer can stand in for a lost wake-up.
    pub(super) fn take(&self, _deadline: Option<Instant>) {
        let mut is_set = self.is_set.lock().unwrap();
        while !*is_set {
            is_set = self.changed.wait(is_set).unwrap();
        }
        *is_set = false;
    }
}

pub(crate) fn spin_until(_deadline: Instant, _is_done: impl Fn() -> bool) {}
