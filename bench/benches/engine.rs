//! The criterion benchmarks: publish, fan-out and backfill. The allocator is mimalloc.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use seqfeed_bench::feed::Feed;
use seqfeed_bench::stored::FilledStore;
use seqfeed_bench::workload::{Size, Workload};

/// One thread and no subscriber: the cost of the feed to a writer.
fn publish(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("publish");
    for per_publish in [1, 64] {
        let (feed, mut work) = (Feed::open(1).unwrap(), Workload::new(Size::Small));
        work.per_publish = per_publish;
        let mut first = 0;
        group.throughput(Throughput::Elements(per_publish));
        group.bench_function(BenchmarkId::new("changes", per_publish), |bencher| {
            bencher.iter(|| {
                first += per_publish;
                feed.publish(&work, first).unwrap();
            });
        });
    }
}

/// One writer, and one thread that drains every subscriber. An element is one delivery.
fn fan_out(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fan_out");
    group.sample_size(10);
    for subscribers in [1, 8, 64] {
        let (feed, mut work) = (Feed::open(1).unwrap(), Workload::new(Size::Small));
        (work.changes, work.subscribers) = (1 << 20, subscribers);
        group.throughput(Throughput::Elements(work.changes * subscribers as u64));
        group.bench_function(BenchmarkId::new("subscribers", subscribers), |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| feed.round(&work).unwrap()).sum());
        });
    }
}

/// A new subscriber reads a whole store, none of which is in memory.
fn backfill(criterion: &mut Criterion) {
    const KEYS: u64 = 200_000;
    let mut group = criterion.benchmark_group("backfill");
    group.sample_size(20).throughput(Throughput::Elements(KEYS));
    for (name, stored) in [
        ("memory", FilledStore::in_memory(KEYS)),
        ("redb", FilledStore::in_redb(KEYS, Size::Small)),
    ] {
        let stored = stored.unwrap();
        group.bench_function(name, |bencher| bencher.iter(|| stored.backfill().unwrap()));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1));
    targets = publish, fan_out, backfill
}
criterion_main!(benches);
