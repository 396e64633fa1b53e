//! The criterion benchmarks, on mimalloc. Each fails unless the work that it timed was done.

mod shared;

use std::cell::LazyCell;
use std::hint::black_box;

use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use seqfeed::Seqno;
use seqfeed::dcp::wire::{Body, DcpDocument, DcpRequest, Decoder};
use seqfeed_bench::feed::Feed;
use seqfeed_bench::hosts::{CommitRound, Host};
use seqfeed_bench::wake::{self, once_parked};
use seqfeed_bench::workload::{Size, Tally, Workload};

use shared::{bench_backfills, bench_fan_out, bench_rounds, group_of_rounds, scaled};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
            assert_eq!(feed.published(), first);
        });
    }
}

fn fan_out(criterion: &mut Criterion) {
    let mut group = group_of_rounds(criterion, "fan_out");
    for subscribers in [1, 8, 64] {
        bench_fan_out(
            &mut group,
            BenchmarkId::new("subscribers", subscribers),
            subscribers,
        );
    }
}

/// Threads that each write to a partition of their own, and so share only the memory budget and
/// the subscriber. They divide one round's changes among them.
fn writers(criterion: &mut Criterion) {
    let mut group = group_of_rounds(criterion, "writers");
    for (name, subscribers) in [("alone", 0), ("subscribed", 1)] {
        for writers in [1, 2, 4, 8] {
            let feed = LazyCell::new(|| Feed::open(writers).unwrap());
            let mut work = Workload::new(Size::Small);
            (work.changes, work.subscribers) = (scaled(1 << 20) / u64::from(writers), subscribers);
            let (id, changes) = (
                BenchmarkId::new(name, writers),
                work.changes * u64::from(writers),
            );
            bench_rounds(&mut group, id, changes, || feed.round_of_writers(&work));
        }
    }
}

/// From a publish until a parked reader has the change. A sample is the median of its wakes, since
/// one pause of the machine would outweigh all the others in a mean.
fn wake(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("wake");
    group
        .sampling_mode(SamplingMode::Flat)
        .throughput(Throughput::Elements(1));
    let (feed, mut work) = (Feed::open(1).unwrap(), Workload::new(Size::Small));
    for (name, is_ours) in [("seqfeed", true), ("crossbeam", false)] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|wakes| {
                work.changes = wakes;
                let delays = match is_ours {
                    true => wake::of_feed(&feed, &work, once_parked),
                    false => wake::of_crossbeam(&work, once_parked),
                };
                delays.unwrap().at(500).mul_f64(wakes as f64)
            });
        });
    }
}

/// Replaces `bytes` with a DCP mutation for each change.
fn encode(work: &Workload, bytes: &mut Vec<u8>) {
    bytes.clear();
    for index in 0..work.changes {
        let ((key, value), seqno) = (work.change(index), Seqno(index + 1));
        let body = Body::Mutation(DcpDocument {
            seqno,
            key,
            value,
            ..DcpDocument::default()
        });
        let request = DcpRequest {
            vbucket: 0,
            opaque: 1,
            stream_id: None,
            body,
        };
        request.encode(true, bytes).unwrap();
    }
}

/// Parses and checksums mutations that arrive `read_bytes` at a time.
fn decode(bytes: &[u8], read_bytes: usize) -> Tally {
    let (mut decoder, mut tally) = (Decoder::new(), Tally::default());
    for mut input in bytes.chunks(read_bytes) {
        while let Some(frame) = decoder.next(&mut input).unwrap() {
            let Body::Mutation(document) = DcpRequest::parse(&frame, true).unwrap().body else {
                panic!("the frame is not a mutation");
            };
            tally.add(document.key, document.value);
            assert_eq!(document.seqno, Seqno(tally.changes));
        }
    }
    tally
}

/// DCP's wire format, with collections on. The decoder copies only a frame that spans two reads.
fn codec(criterion: &mut Criterion) {
    const TCP_SEGMENT_BYTES: usize = 1460;
    let mut group = criterion.benchmark_group("codec");
    for size in [Size::Small, Size::Large] {
        let (mut work, mut encoded) = (Workload::new(size), Vec::new());
        work.changes = size.scale(1024);
        encode(&work, &mut encoded);
        let (elements, bytes) = (work.changes, encoded.len() as u64);
        group.throughput(Throughput::ElementsAndBytes { elements, bytes });
        let (id, expected) = (
            |name| BenchmarkId::new(name, size.value_bytes()),
            work.expected(),
        );
        group.bench_function(id("encode"), |bencher| {
            let mut bytes = Vec::with_capacity(encoded.len());
            bencher.iter(|| encode(&work, black_box(&mut bytes)));
            assert_eq!(decode(&bytes, usize::MAX), expected);
        });
        for (name, read_bytes) in [("decode", usize::MAX), ("decode_split", TCP_SEGMENT_BYTES)] {
            group.bench_function(id(name), |bencher| {
                bencher.iter(|| assert_eq!(decode(black_box(&encoded), read_bytes), expected));
            });
        }
    }
}

/// What a feed costs each store. An element is one key of a commit.
fn commit(criterion: &mut Criterion) {
    let mut group = group_of_rounds(criterion, "commit");
    for (store, host) in Host::ALL {
        for (keys_per_commit, commits) in [(1, scaled(10_000)), (100, scaled(1000))] {
            for (side, has_feed) in [("plain", false), ("feed", true)] {
                let round = CommitRound {
                    host,
                    has_feed,
                    commits,
                    keys_per_commit,
                };
                let id = BenchmarkId::new(format!("{store}_{side}"), keys_per_commit);
                bench_rounds(&mut group, id, round.changes(), || round.run());
            }
        }
    }
}

fn backfill(criterion: &mut Criterion) {
    let mut group = group_of_rounds(criterion, "backfill");
    bench_backfills(&mut group, |store| BenchmarkId::from_parameter(store));
}

fn allocator(criterion: &mut Criterion) {
    shared::compare_allocator(criterion, "mimalloc");
}

criterion_group! {
    name = benches;
    config = shared::settings();
    targets = publish, fan_out, writers, wake, codec, commit, backfill, allocator
}
criterion_main!(benches);
