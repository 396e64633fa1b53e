//! Bounds the engine's peak memory while subscribers stall, the host writes 100 times the budget,
//! and the subscribers catch up.
//!
//! The engine is stepped on the test's thread, so each count is exact and the same in every run.
//! `--nocapture` shows them.

mod allocations;
mod meter;
mod store;

use std::sync::Arc;
use std::time::Instant;

use seqfeed::{
    Batch, Config, Engine, Event, PartitionId, Request, Stepper, Subscription, TryRecvError,
};

use meter::Meter;
use store::{ComputedStore, VALUE_BYTES};

const PARTITIONS: u16 = 1024;
const SUBSCRIBERS: usize = 100;
const BUDGETS_WRITTEN: usize = 100;

/// The memory that a stream may take, beside the budget.
const STREAM_BYTES: usize = 256;
/// The further memory that a stream may take while it has a scan under way.
const SCAN_BYTES: usize = 2048;

#[test]
fn subscribers_that_stall_with_a_batch_from_memory() {
    let scenario = Scenario {
        budget_bytes: 64 << 20,
        subscribers: SUBSCRIBERS,
        keys_in: |_| 2,
        stall: Stall::InMemory,
    };
    scenario.assert_within(STREAM_BYTES);
}

#[test]
fn subscribers_that_stall_in_a_backfill() {
    let scenario = Scenario {
        budget_bytes: 64 << 20,
        subscribers: SUBSCRIBERS,
        // 400 keys fill every chunk that a subscription asks for, at the largest size.
        keys_in: |partition| if partition < 2 { 400 } else { 2 },
        stall: Stall::InBackfill { batches: 1 },
    };
    scenario.assert_within(STREAM_BYTES);
}

#[test]
fn subscribers_that_stall_with_a_scan_under_way_in_every_partition() {
    let scenario = Scenario {
        budget_bytes: 8 << 20,
        subscribers: 10,
        keys_in: |_| 10,
        stall: Stall::InBackfill {
            batches: PARTITIONS.into(),
        },
    };
    scenario.assert_within(STREAM_BYTES + SCAN_BYTES);
}

struct Scenario {
    budget_bytes: usize,
    subscribers: usize,
    keys_in: fn(PartitionId) -> u64,
    stall: Stall,
}

#[derive(Clone, Copy, Debug)]
enum Stall {
    /// Each subscriber holds a batch in a different segment, so that they pin as much as they can.
    InMemory,
    /// Each subscriber stops after this many batches, inside a snapshot, with more chunks waiting.
    InBackfill { batches: usize },
}

impl Scenario {
    fn assert_within(&self, stream_bytes: usize) {
        let store = Arc::new(ComputedStore::new(PARTITIONS, self.keys_in));
        let mut readers = Vec::from_iter((0..self.subscribers).map(|_| Reader::new(&store)));
        let mut stalled = Vec::with_capacity(self.subscribers);

        let meter = Meter::start();
        let config = Config::new()
            .partitions(PARTITIONS)
            .memory_budget_bytes(self.budget_bytes);
        let (engine, mut background) = Engine::open_unthreaded(store.clone(), config).unwrap();
        let mut stepper = background.stepper();
        let open_bytes = meter.live_bytes();
        if let Stall::InBackfill { .. } = self.stall {
            for id in 0..PARTITIONS {
                let partition = engine.partition(id).unwrap();
                (0..(self.keys_in)(id)).for_each(|_| store.write_next(&partition));
            }
            self.write(&engine, &store, 2);
        }
        for (index, reader) in (0..).zip(&mut readers) {
            stalled.push(self.stall(index, &engine, &mut stepper, reader));
        }
        self.write(&engine, &store, BUDGETS_WRITTEN);
        let (stalled_bytes, stats) = (meter.live_bytes(), engine.stats());
        assert_eq!(stats.log_bytes, self.budget_bytes as u64);
        assert_eq!(stats.holes, 0);

        for ((mut feed, batch), reader) in stalled.drain(..).zip(&mut readers) {
            reader.apply(&batch);
            drop(batch);
            while let Some(batch) = next_batch(&mut feed, &mut stepper) {
                reader.apply(&batch);
            }
            reader.assert_caught_up();
        }

        let peak_bytes = meter.peak_bytes();
        let streams = self.subscribers * usize::from(PARTITIONS);
        println!(
            "{:?}: budget {}, {streams} streams; {open_bytes} B at open, {stalled_bytes} stalled, \
             {peak_bytes} at the peak, which is the budget and {} a stream",
            self.stall,
            self.budget_bytes,
            (peak_bytes - self.budget_bytes) / streams
        );
        let bound_bytes = self.budget_bytes * 5 / 4 + streams * stream_bytes;
        assert!(peak_bytes <= bound_bytes, "{peak_bytes} > {bound_bytes}");
    }

    /// Returns a stalled subscription, and the batch that its reader has yet to apply.
    fn stall(
        &self,
        index: PartitionId,
        engine: &Engine,
        stepper: &mut Stepper<'_>,
        reader: &mut Reader<'_>,
    ) -> (Subscription, Batch) {
        match self.stall {
            Stall::InMemory => {
                let mut feed = engine.subscribe(Request::from_now()).unwrap();
                assert!(next_batch(&mut feed, stepper).is_none());
                reader.store.write_next(&engine.partition(index).unwrap());
                let pinned_before = engine.stats().pinned_bytes;
                let batch = next_batch(&mut feed, stepper).unwrap();
                assert!(engine.stats().pinned_bytes > pinned_before);
                (feed, batch)
            }
            Stall::InBackfill { batches } => {
                let mut feed = engine.subscribe(Request::from_start()).unwrap();
                let mut next = || next_batch(&mut feed, stepper).unwrap();
                (1..batches).for_each(|_| reader.apply(&next()));
                let batch = next();
                assert!(!batch.is_consistent());
                while stepper.step(Instant::now()) {}
                (feed, batch)
            }
        }
    }

    fn write(&self, engine: &Engine, store: &ComputedStore, budgets: usize) {
        let changes = (budgets * self.budget_bytes).div_ceil(VALUE_BYTES);
        for id in (0..PARTITIONS).cycle().take(changes) {
            store.write_next(&engine.partition(id).unwrap());
        }
    }
}

fn next_batch(feed: &mut Subscription, stepper: &mut Stepper<'_>) -> Option<Batch> {
    loop {
        match feed.try_recv() {
            Ok(Some(Event::Batch(batch))) => return Some(batch),
            Err(TryRecvError::Empty) if stepper.step(Instant::now()) => {}
            Err(TryRecvError::Empty) => return None,
            other => panic!("{other:?}"),
        }
    }
}

/// A subscriber that checks each change, and allocates nothing after it is created.
struct Reader<'a> {
    store: &'a ComputedStore,
    /// Each partition's last seqno, and the length of the run of consecutive seqnos that ends
    /// there.
    runs: Vec<(u64, u64)>,
}

impl<'a> Reader<'a> {
    fn new(store: &'a ComputedStore) -> Self {
        let runs = vec![(0, 0); PARTITIONS.into()];
        Self { store, runs }
    }

    fn apply(&mut self, batch: &Batch) {
        let contents = self.store.contents(batch.partition());
        let (last, run) = &mut self.runs[usize::from(batch.partition())];
        for change in batch {
            let seqno = change.seqno().0;
            assert!(seqno > *last && change.key() == contents.key(seqno));
            assert!(change.value() == store::value(seqno), "{change:?}");
            (*last, *run) = (seqno, if seqno == *last + 1 { *run + 1 } else { 1 });
        }
    }

    /// The keys are written in turn, so a run as long as there are keys has the newest of each.
    fn assert_caught_up(&self) {
        for (partition, &(last, run)) in (0..).zip(&self.runs) {
            let contents = self.store.contents(partition);
            assert_eq!(last, contents.high, "partition {partition}");
            assert!(run >= contents.keys, "partition {partition} has {run} keys");
        }
    }
}
