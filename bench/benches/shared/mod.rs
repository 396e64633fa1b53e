//! What both benchmark programs have: their settings, the size of their rounds, and the group
//! `allocator`. Inputs are made on first use, so a filter also skips the making of the others.

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::Result;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, SamplingMode, Throughput};
use seqfeed_bench::feed::Feed;
use seqfeed_bench::hosts::{CommitRound, Host};
use seqfeed_bench::stored::FilledStore;
use seqfeed_bench::workload::{Size, Workload};

pub type Group<'a> = BenchmarkGroup<'a, WallTime>;

pub fn settings() -> Criterion {
    Criterion::default().warm_up_time(Duration::from_secs(1))
}

/// Returns `count`, or a hundredth of it when criterion only tests that each benchmark runs.
pub fn scaled(count: u64) -> u64 {
    let has = |flag| std::env::args_os().any(|argument| argument == flag);
    match has("--bench") && !has("--test") {
        true => count,
        false => count / 100,
    }
}

/// Returns a group whose iterations are whole rounds, and so are few.
pub fn group_of_rounds<'a>(criterion: &'a mut Criterion, name: &str) -> Group<'a> {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    group
}

/// Adds a benchmark of a `round` that times and verifies itself.
pub fn bench_rounds(
    group: &mut Group<'_>,
    id: BenchmarkId,
    elements: u64,
    round: impl Fn() -> Result<Duration>,
) {
    group.throughput(Throughput::Elements(elements));
    group.bench_function(id, |bencher| {
        bencher.iter_custom(|rounds| (0..rounds).map(|_| round().unwrap()).sum());
    });
}

/// One writer, and one thread that drains every subscriber. An element is one delivery.
pub fn bench_fan_out(group: &mut Group<'_>, id: BenchmarkId, subscribers: usize) {
    let (feed, mut work) = (
        LazyCell::new(|| Feed::open(1).unwrap()),
        Workload::new(Size::Small),
    );
    (work.changes, work.subscribers) = (scaled(1 << 20), subscribers);
    bench_rounds(group, id, work.changes * subscribers as u64, || {
        feed.round(&work)
    });
}

/// A new subscriber reads a whole store, none of which is in the log. `id` is given the store's name.
pub fn bench_backfills(group: &mut Group<'_>, id: impl Fn(&str) -> BenchmarkId) {
    let keys = scaled(200_000);
    let memory = LazyCell::new(|| FilledStore::in_memory(keys).unwrap());
    bench_rounds(group, id("memory"), keys, || memory.backfill());
    let redb = LazyCell::new(|| FilledStore::in_redb(keys, Size::Small).unwrap());
    bench_rounds(group, id("redb"), keys, || redb.backfill());
}

/// Work that allocates nothing in a steady state, and work that allocates in the store. A program
/// has one global allocator, so each runs this under the name of its own.
pub fn compare_allocator(criterion: &mut Criterion, allocator: &str) {
    let mut group = group_of_rounds(criterion, "allocator");
    let id = |work: &str| BenchmarkId::new(work, allocator);
    bench_fan_out(&mut group, id("fan_out"), 1);
    bench_backfills(&mut group, |store| id(&format!("backfill_{store}")));
    for (store, host) in Host::ALL {
        let round = CommitRound {
            host,
            has_feed: true,
            commits: scaled(1000),
            keys_per_commit: 100,
        };
        bench_rounds(
            &mut group,
            id(&format!("commit_{store}")),
            round.changes(),
            || round.run(),
        );
    }
}
