//! Criterion benchmarks of your own [`Map`] or [`Store`], from what you wrote for the
//! [conformance suite](super::conformance).
//!
//! ```no_run
//! # use seqfeed::{BoxError, stores::map::Map};
//! use seqfeed::stores::bench::{bench_map, criterion::Criterion};
//!
//! # fn main() {}
//! # fn run<MyMap: Map>(open_my_map: fn(&std::path::Path) -> Result<MyMap, BoxError>) -> Result<(), BoxError> {
//! let mut criterion = Criterion::default().configure_from_args();
//! bench_map(&mut criterion, "my-map", open_my_map)
//! # }
//! ```
//!
//! An iteration that writes starts from an empty store and makes the same writes as every other, so
//! that all sides are compared at like sizes, however many iterations criterion gives each.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::task::Waker;
use std::time::{Duration, Instant};

/// The version that the functions here take.
pub use criterion;
use criterion::{Criterion, SamplingMode, Throughput};
use tempfile::TempDir;

use super::conformance::source::{STUCK_TIMEOUT, fixed_source, replicate};
use super::conformance::{Harness, PARTITIONS};
use super::map::{Feed, FileError, Map, Options, WriteBatch};
use crate::change::{Edit, Seqno, partition_of};
use crate::cluster::Role;
use crate::engine::{Config, Engine};
use crate::event::Event;
use crate::partition::Durability;
use crate::store_api::{BoxError, Maintenance, Store};
use crate::subscription::{Request, Subscription};
use crate::sync::{Arc, thread};

/// A debug build measures nothing of use, so it only shows that the benchmarks run.
const COMMITS: usize = if cfg!(debug_assertions) { 20 } else { 4000 };
const KEYS_PER_COMMIT: usize = 100;
const VALUE_BYTES: usize = 100;
const TABLE: &str = "bench";

type BenchKey = [u8; 16];

/// Benchmarks a map, in the group `name`: `commit/plain`, `commit/feed`, `backfill` and `replica`.
/// `open` is as for [`check_map`](super::conformance::check_map). Blocks until they have run.
///
/// # Errors
///
/// If the map fails. The benchmarks that remain are not run.
pub fn bench_map<M: Map>(
    criterion: &mut Criterion,
    name: &str,
    mut open: impl FnMut(&Path) -> Result<M, BoxError>,
) -> Result<(), BoxError> {
    let workload = BenchWorkload::new();
    let plain = || {
        let folder = TempDir::new()?;
        let map = open(folder.path())?;
        time(|| {
            for edits in workload.commits() {
                let mut batch = WriteBatch::default();
                edits.for_each(|edit| batch.set_row(TABLE, edit.key, Some(edit.value)));
                map.apply(&batch).map_err(FileError::from)?;
            }
            Ok(())
        })
    };
    measure(
        criterion,
        (name, "commit/plain"),
        workload.writes.len(),
        plain,
    )?;
    let mut subject = MapSubject { open, folder: None };
    bench_feed(criterion, name, &workload, &mut subject)?;
    bench_replica(criterion, name, &workload, &mut subject)
}

/// Benchmarks a store and its host's commit path, in the group `name`: `commit/feed`, `backfill`
/// and, if the store has a [`writer`](Store::writer), `replica`. Blocks until they have run.
///
/// # Errors
///
/// If the store or the harness fails. The benchmarks that remain are not run.
pub fn bench_store<H: Harness>(
    criterion: &mut Criterion,
    name: &str,
    harness: &mut H,
) -> Result<(), BoxError> {
    let (workload, has_writer) = (BenchWorkload::new(), harness.create()?.writer().is_ok());
    let mut subject = StoreSubject {
        harness,
        store: None,
    };
    bench_feed(criterion, name, &workload, &mut subject)?;
    match has_writer {
        true => bench_replica(criterion, name, &workload, &mut subject),
        false => Ok(()),
    }
}

/// Random keys of partition 0. Every second write is to a key that has been written before.
struct BenchWorkload {
    keys: Vec<BenchKey>,
    /// Each key, with where its value starts in `noise`.
    writes: Vec<(BenchKey, u16)>,
    /// Values are cut from this, so that they differ and do not compress.
    noise: Vec<u8>,
}

impl BenchWorkload {
    fn new() -> Self {
        let (mut random, mut keys, mut writes) = (fastrand::Rng::with_seed(1), vec![], vec![]);
        while writes.len() < COMMITS * KEYS_PER_COMMIT {
            let key = random.u128(..).to_le_bytes();
            if partition_of(&key, PARTITIONS) == 0 {
                keys.push(key);
                let pair = [key, keys[random.usize(..keys.len())]];
                writes.extend(pair.map(|key| (key, random.u16(..))));
            }
        }
        let mut noise = vec![0; usize::from(u16::MAX) + VALUE_BYTES];
        random.fill(&mut noise);
        Self {
            keys,
            writes,
            noise,
        }
    }

    fn commits(&self) -> impl Iterator<Item = impl Iterator<Item = Edit<'_>>> {
        let commits = self.writes.chunks(KEYS_PER_COMMIT);
        commits.map(|writes| writes.iter().map(|(key, start)| self.put(key, *start)))
    }

    fn put<'a>(&'a self, key: &'a BenchKey, start: u16) -> Edit<'a> {
        Edit::put(key, &self.noise[start.into()..][..VALUE_BYTES])
    }
}

/// A map or a store, as the benchmarks use it.
trait BenchSubject {
    type Opened: AsRef<Engine>;

    /// Opens an engine on an empty store, or else on the last one, which has no engine by then.
    fn open(&mut self, is_new: bool, config: Config) -> Result<Self::Opened, BoxError>;

    fn commit(&mut self, opened: &Self::Opened, edits: &[Edit<'_>]) -> Result<(), BoxError>;

    /// Does the background work that is outstanding. The engine may be closed afterwards.
    fn compact(&mut self, opened: &Self::Opened) -> Result<(), BoxError>;

    /// Closes the engine, so that the next open finds every commit.
    fn close(&mut self, opened: Self::Opened) -> Result<(), BoxError>;
}

struct MapSubject<F> {
    open: F,
    folder: Option<TempDir>,
}

impl<M: Map, F: FnMut(&Path) -> Result<M, BoxError>> BenchSubject for MapSubject<F> {
    type Opened = Feed;

    fn open(&mut self, is_new: bool, config: Config) -> Result<Feed, BoxError> {
        let folder = match self.folder.take().filter(|_| !is_new) {
            Some(folder) => folder,
            None => TempDir::new()?,
        };
        let map = (self.open)(self.folder.insert(folder).path())?;
        // Otherwise the comparison with the history would run beside a backfill.
        Ok(Feed::attach(
            map,
            Options::new(config).table(TABLE).verify(true),
        )?)
    }

    fn commit(&mut self, feed: &Feed, edits: &[Edit<'_>]) -> Result<(), BoxError> {
        let mut transaction = feed.begin_write()?;
        transaction.set_durability(Durability::Buffered);
        let mut table = transaction.open_table(TABLE)?;
        edits
            .iter()
            .try_for_each(|&edit| table.apply(edit).map(drop))?;
        Ok(transaction.commit()?)
    }

    fn compact(&mut self, feed: &Feed) -> Result<(), BoxError> {
        Ok(feed.compact()?)
    }

    fn close(&mut self, feed: Feed) -> Result<(), BoxError> {
        Ok(feed.close()?)
    }
}

struct StoreSubject<'a, H: Harness> {
    harness: &'a mut H,
    store: Option<Arc<H::Store>>,
}

impl<H: Harness> BenchSubject for StoreSubject<'_, H> {
    type Opened = Engine;

    fn open(&mut self, is_new: bool, config: Config) -> Result<Engine, BoxError> {
        let store = match self.store.take().filter(|_| !is_new) {
            Some(store) => store,
            None => Arc::new(self.harness.create()?),
        };
        Ok(Engine::open(Arc::clone(self.store.insert(store)), config)?)
    }

    fn commit(&mut self, engine: &Engine, edits: &[Edit<'_>]) -> Result<(), BoxError> {
        let store = self.store.as_ref().ok_or("no store is open")?;
        self.harness.commit(store, &engine.partition(0)?, edits)
    }

    fn compact(&mut self, engine: &Engine) -> Result<(), BoxError> {
        let store = self.store.as_ref().ok_or("no store is open")?;
        if store.needs_maintenance() {
            // Only one thread at a time may maintain a store.
            engine.close();
            while store.maintain(Waker::noop(), Instant::now())? == Maintenance::Worked {}
        }
        Ok(())
    }

    fn close(&mut self, _: Engine) -> Result<(), BoxError> {
        Ok(())
    }
}

fn config(role: Role) -> Config {
    Config::new().partitions(PARTITIONS).role(role)
}

fn bench_feed<S: BenchSubject>(
    criterion: &mut Criterion,
    name: &str,
    workload: &BenchWorkload,
    subject: &mut S,
) -> Result<(), BoxError> {
    let (writes, keys) = (workload.writes.len(), workload.keys.len());
    measure(criterion, (name, "commit/feed"), writes, || {
        let opened = subject.open(true, config(Role::Active))?;
        time(|| commit_all(workload, subject, &opened))
    })?;

    // The store is filled at the first iteration, since criterion may leave this benchmark out.
    let mut filled = None;
    measure(criterion, (name, "backfill"), keys, || {
        let opened = match filled.take() {
            Some(opened) => opened,
            None => {
                let opened = subject.open(true, config(Role::Active))?;
                commit_all(workload, subject, &opened)?;
                subject.close(opened)?;
                // A new engine has nothing in memory.
                subject.open(false, config(Role::Active))?
            }
        };
        let engine = S::Opened::as_ref(filled.insert(opened));
        time(|| match receive(engine.subscribe(from_start())?, writes)? {
            received if received == keys => Ok(()),
            received => Err(format!("a backfill gave {received} keys, not {keys}").into()),
        })
    })
}

fn from_start() -> Request {
    Request::from_start().partitions([0]).include_buffered()
}

/// Makes every commit, and waits for a live subscriber and for compaction.
fn commit_all<S: BenchSubject>(
    workload: &BenchWorkload,
    subject: &mut S,
    opened: &S::Opened,
) -> Result<(), BoxError> {
    let (engine, mut edits) = (opened.as_ref(), Vec::new());
    let subscription = engine.subscribe(from_start())?;
    thread::scope(|scope| {
        let receive = || receive(subscription, workload.writes.len());
        let subscriber = thread::Builder::new().spawn_scoped(scope, receive)?;
        for commit in workload.commits() {
            edits.clear();
            edits.extend(commit);
            // After a failure, closing the engine ends the subscriber.
            subject
                .commit(opened, &edits)
                .inspect_err(|_| engine.close())?;
        }
        subscriber
            .join()
            .unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    subject.compact(opened)
}

/// Reads up to the seqno `last`, and returns how many changes there were.
fn receive(mut subscription: Subscription, last: usize) -> Result<usize, BoxError> {
    let (mut received, mut seqno) = (0, Seqno::ZERO);
    while seqno.0 < last as u64 {
        let batch = match subscription.recv_timeout(STUCK_TIMEOUT)? {
            Some(Event::Batch(batch)) => batch,
            other => return Err(format!("a subscriber got {other:?}").into()),
        };
        for change in batch.changes() {
            (received, seqno) = (received + 1, std::hint::black_box(change).seqno());
        }
    }
    Ok(received)
}

fn bench_replica<S: BenchSubject>(
    criterion: &mut Criterion,
    name: &str,
    workload: &BenchWorkload,
    subject: &mut S,
) -> Result<(), BoxError> {
    let put = |(key, seqno)| workload.put(key, seqno as u16).at(Seqno(seqno));
    let source = fixed_source(workload.keys.iter().zip(1..).map(put), &[1])?;
    measure(criterion, (name, "replica"), workload.keys.len(), || {
        let opened = subject.open(true, config(Role::Replica))?;
        time(|| {
            replicate(&source, opened.as_ref(), 1, None)?;
            subject.compact(&opened)
        })
    })
}

fn time(work: impl FnOnce() -> Result<(), BoxError>) -> Result<Duration, BoxError> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// Runs one benchmark, whose iteration handles `keys` keys and returns the time that counts.
fn measure(
    criterion: &mut Criterion,
    (group, name): (&str, &str),
    keys: usize,
    mut iteration: impl FnMut() -> Result<Duration, BoxError>,
) -> Result<(), BoxError> {
    let mut group = criterion.benchmark_group(group);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.throughput(Throughput::Elements(keys as u64));
    // Criterion has no way to give a benchmark up, so an error unwinds through it.
    let mut iteration = || iteration().unwrap_or_else(|error| resume_unwind(Box::new(error)));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| (0..count).map(|_| iteration()).sum());
        });
    }));
    outcome.map_err(|payload| {
        *payload
            .downcast()
            .unwrap_or_else(|panic| resume_unwind(panic))
    })
}
