//! Fixtures and helpers for several test binaries, each of which includes this module by its path.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod causes;
mod checker;
mod spy_store;

pub use checker::{Checker, KeyValues};
pub use spy_store::{Call, Fault, SpyStore};

use std::sync::{Arc, Condvar, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use seqfeed::{
    Background, Batch, Config, Durability, Edit, Engine, Event, Partition, Position, Request,
    Seqno, Stepper, Subscription, TryRecvError,
};

/// No test should come near this deadline, which only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// A host for tests: an engine, its store, and shorthands for writing to them.
pub struct TestHost {
    pub store: SpyStore,
    pub engine: Engine,
}

impl TestHost {
    pub fn threaded(config: Config) -> Self {
        Self::threaded_on(SpyStore::default(), config)
    }

    pub fn threaded_on(store: SpyStore, config: Config) -> Self {
        let engine = Engine::open(store.clone(), config).unwrap();
        Self { store, engine }
    }

    /// Opens an engine with no threads. The test steps its work, and so decides every interleaving.
    pub fn stepped(config: Config) -> (Self, Background) {
        Self::stepped_on(SpyStore::default(), config)
    }

    pub fn stepped_on(store: SpyStore, config: Config) -> (Self, Background) {
        let (engine, background) = Engine::open_unthreaded(store.clone(), config).unwrap();
        (Self { store, engine }, background)
    }

    /// Opens a stepped engine with nothing in memory, on a store that holds what `write` wrote.
    pub fn on_disk(config: Config, write: impl FnOnce(&Self)) -> (Self, Background) {
        let (first, _background) = Self::stepped(config.clone());
        write(&first);
        Self::stepped_on(first.store.clone(), config)
    }

    pub fn partition(&self, id: u16) -> Partition {
        self.engine.partition(id).unwrap()
    }

    pub fn write(&self, id: u16, edits: &[Edit<'_>], durability: Durability) -> u64 {
        let (partition, edits) = (self.partition(id), edits.iter().copied());
        let last_seqno = self.store.data.write(&partition, edits, durability);
        last_seqno.unwrap().0
    }

    pub fn put_in(&self, id: u16, key: &str, value: impl AsRef<[u8]>) -> u64 {
        let edit = Edit::put(key.as_bytes(), value.as_ref());
        self.write(id, &[edit], Durability::Synced)
    }

    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) -> u64 {
        self.put_in(0, key, value)
    }

    pub fn delete(&self, key: &str) -> u64 {
        self.write(0, &[Edit::delete(key.as_bytes())], Durability::Synced)
    }

    /// Writes distinct keys, with values of `value_bytes`, until the high seqno is `through`.
    pub fn fill(&self, id: u16, through: u64, value_bytes: usize) {
        for seqno in self.partition(id).high_seqno().0 + 1..=through {
            self.put_in(id, &format!("fill{seqno}"), vec![seqno as u8; value_bytes]);
        }
    }

    pub fn subscribe(&self, request: impl Into<Request>) -> Subscription {
        self.engine.subscribe(request).unwrap()
    }

    /// Returns the position of a reader that has all of partition 0.
    pub fn now(&self) -> Position {
        let positions = self.subscribe(Request::from_now()).positions();
        positions.get(0).unwrap().clone()
    }

    /// Returns the keys and values that the store holds, without reading through the engine.
    pub fn state(&self) -> KeyValues {
        self.store.state(&self.engine)
    }
}

/// Returns the smallest budget: two segments of 1 KiB for each partition, and chunks of 256 bytes.
pub fn tiny(partitions: u16) -> Config {
    Config::new()
        .partitions(partitions)
        .memory_budget_bytes(2048 * usize::from(partitions))
}

/// Returns a fixed time for a stepped engine, so that no view expires unless a test makes it.
pub fn still_time() -> Instant {
    static START: std::sync::OnceLock<Instant> = std::sync::OnceLock::new();
    *START.get_or_init(Instant::now)
}

/// Returns the next event, if there is one. It steps the engine only as far as that needs.
pub fn next(feed: &mut Subscription, stepper: &mut Stepper<'_>) -> Option<Event> {
    loop {
        match feed.try_recv() {
            Ok(event) => return event,
            Err(TryRecvError::Empty) if stepper.step(still_time()) => {}
            Err(TryRecvError::Empty) => return None,
            Err(error) => panic!("{error}"),
        }
    }
}

pub fn next_batch(feed: &mut Subscription, stepper: &mut Stepper<'_>) -> Batch {
    match next(feed, stepper) {
        Some(Event::Batch(batch)) => batch,
        other => panic!("expected a batch, not {other:?}"),
    }
}

pub fn seqnos(batch: &Batch) -> Vec<u64> {
    batch.changes().map(|change| change.seqno().0).collect()
}

/// Summarises the feed's available events: `1 2 | 3 | end Reached` is two batches and an end.
pub fn transcript(feed: &mut Subscription, stepper: &mut Stepper<'_>) -> String {
    let describe = |event| match event {
        Event::Batch(batch) if seqnos(&batch).is_empty() => {
            format!("to {}", batch.position().seqno())
        }
        Event::Batch(batch) => Vec::from_iter(seqnos(&batch).iter().map(u64::to_string)).join(" "),
        Event::Rollback(rollback) => format!("rollback {}", rollback.bound()),
        Event::End(end) => format!("end {:?}", end.reason()),
        other => panic!("{other:?}"),
    };
    let mut events = Vec::new();
    while let Some(event) = next(feed, stepper) {
        let rolled_back = matches!(event, Event::Rollback(_));
        events.push(describe(event));
        if rolled_back {
            break;
        }
    }
    events.join(" | ")
}

pub fn in_collection(id: u32, edit: Edit<'_>) -> Edit<'_> {
    let mut metadata = seqfeed::Metadata::default();
    metadata.collection = id;
    edit.with_metadata(metadata)
}

pub fn until(request: impl Into<Request>, seqno: u64) -> Request {
    request.into().until(0, Seqno(seqno))
}

/// A waker that counts its wake-ups.
#[derive(Default)]
pub struct WakeCounter(Mutex<usize>, Condvar);

impl WakeCounter {
    pub fn new() -> (Arc<Self>, Waker) {
        let wakes = Arc::new(Self::default());
        (Arc::clone(&wakes), wakes.into())
    }

    pub fn count(&self) -> usize {
        *self.0.lock().unwrap()
    }

    pub fn wait_for_more_than(&self, before: usize) {
        let Self(count, woken) = self;
        let waited =
            woken.wait_timeout_while(count.lock().unwrap(), DEADLINE, |now| *now <= before);
        let timed_out = waited.unwrap().1.timed_out();
        assert!(!timed_out, "no wake-up came");
    }
}

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() += 1;
        self.1.notify_all();
    }
}

/// Fails, rather than hangs, if `work` does not return.
pub fn within_deadline<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver
        .recv_timeout(DEADLINE)
        .expect("the work panicked, or did not return")
}
