//! The `sync` module as `loom-tests` builds it: loom's primitives, and stand-ins for the crates that loom
//! cannot see into.
//!
//! A stand-in promises no more ordering than the real thing. Its payload sits behind a `std`
//! mutex, which loom neither schedules around nor counts as synchronisation.

use std::ops::Range;
use std::sync::PoisonError;
use std::task::{Wake, Waker};
use std::time::Instant;

use super::{AcqRel, Acquire, Arc, Relaxed, Release};
use loom::sync::atomic::AtomicUsize;

pub(crate) use loom::cell::UnsafeCell;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
pub(crate) use loom::sync::{Mutex as PoisonMutex, MutexGuard};
pub(crate) use loom::thread;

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

/// A raw buffer has one loom cell for each block of this size. Records that share a block look like
/// a race, so the length of a model's record is a multiple of it.
const BLOCK_BYTES: usize = 64;

/// Reports the reads and writes of a raw buffer to loom, so that it can find races.
#[derive(Debug)]
pub(crate) struct ByteAccess(Vec<UnsafeCell<()>>);

impl ByteAccess {
    pub(crate) fn new(len: usize) -> Self {
        let blocks = len.div_ceil(BLOCK_BYTES);
        Self((0..blocks).map(|_| UnsafeCell::new(())).collect())
    }

    pub(crate) fn read(&self, bytes: Range<usize>) {
        self.cells(bytes).iter().for_each(|cell| cell.with(|_| ()));
    }

    pub(crate) fn write(&self, bytes: Range<usize>) {
        for cell in self.cells(bytes) {
            cell.with_mut(|_| ());
        }
    }

    fn cells(&self, bytes: Range<usize>) -> &[UnsafeCell<()>] {
        &self.0[bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)]
    }
}

/// Parks on a token, because loom's own `unpark` synchronises even when nobody parks.
#[derive(Clone, Debug)]
pub(crate) struct Parker {
    token: Arc<ParkToken>,
    waker: Waker,
}

#[derive(Debug, Default)]
struct ParkToken {
    available: PoisonMutex<bool>,
    changed: loom::sync::Condvar,
}

impl Wake for ParkToken {
    fn wake(self: Arc<Self>) {
        *self.available.lock().unwrap() = true;
        self.changed.notify_one();
    }
}

impl Parker {
    pub(crate) fn current() -> Self {
        let token = Arc::new(ParkToken::default());
        let waker = Arc::clone(&token).into();
        Self { token, waker }
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// No deadline ever passes in a model, so no timer can stand in for a lost wake-up.
    pub(crate) fn park(&self, _deadline: Option<Instant>) {
        let mut available = self.token.available.lock().unwrap();
        while !*available {
            available = self.token.changed.wait(available).unwrap();
        }
        *available = false;
    }
}

pub(crate) fn spin_until(_deadline: Instant) {}
