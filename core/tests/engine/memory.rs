//! Tests of the memory budget: pinned segments, idle partitions, and changes that do not fit.

use seqfeed::{Config, Durability::Synced, Edit, Event, Request};

use crate::support::*;

const BUDGET: u64 = 256 << 10;
const SEGMENT: u64 = BUDGET / 64;

fn config(partitions: u16) -> Config {
    Config::new()
        .partitions(partitions)
        .memory_budget_bytes(BUDGET as usize)
}

#[test]
fn a_stalled_reader_pins_only_the_batch_that_it_holds() {
    let (host, mut background) = TestHost::stepped(config(1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.put("held", "as it was");
    let batch = next_batch(&mut feed, &mut stepper);
    host.fill(0, 3000, 1000);
    let stats = host.engine.stats();
    assert_eq!(
        (stats.pinned_bytes, stats.log_bytes, stats.holes),
        (SEGMENT, BUDGET, 0)
    );
    assert_eq!(batch.changes().next().unwrap().value(), b"as it was");
    drop(batch);
    assert_eq!(host.engine.stats().pinned_bytes, 0);
}

#[test]
fn readers_that_hoard_batches_cannot_take_the_log_from_the_others() {
    for (hoarders, pinned) in [(1, BUDGET / 16), (20, BUDGET / 2)] {
        let (host, mut background) = TestHost::stepped(config(1));
        let mut stepper = background.stepper();
        let mut hoard = Vec::new();
        for _ in 0..hoarders {
            let mut feed = host.subscribe(Request::from_now());
            for _ in 0..10 {
                let seqno = host.partition(0).high_seqno().0 + 1;
                host.fill(0, seqno, 4000);
                hoard.push((seqno, next_batch(&mut feed, &mut stepper)));
            }
        }
        host.fill(0, 1000, 4000);
        let stats = host.engine.stats();
        assert_eq!(
            (stats.pinned_bytes, stats.holes, stats.backfills),
            (pinned, 0, 0)
        );
        for (seqno, batch) in hoard {
            assert_eq!(batch.changes().next().unwrap().value(), [seqno as u8; 4000]);
        }
    }
}

#[test]
fn idle_partitions_give_their_segments_back() {
    let (host, mut background) = TestHost::stepped(tiny(16));
    let mut stepper = background.stepper();
    (1..16).for_each(|id| host.fill(id, 1, 1));
    host.fill(0, 100, 1000);

    // Of the 32 segments, 15 were the idle partitions'. Partition 0 now has the use of them all.
    let mut feed = host.subscribe(Request::from_now().partitions([0]));
    let mut checker = Checker::default();
    host.fill(0, 130, 1000);
    checker.drain(&mut feed, &mut stepper);
    assert_eq!((checker.changes, host.engine.stats().backfills), (30, 0));
}

#[test]
fn a_reader_that_has_caught_up_needs_no_backfill_when_its_idle_partition_wakes() {
    // The idle partition's segment is still its own, or evicted and not yet reused, or long gone.
    for elsewhere in 0..200 {
        let (host, mut background) = TestHost::stepped(config(2));
        let mut stepper = background.stepper();
        let mut feed = host.subscribe(Request::from_start().partitions([0]));
        host.fill(0, 1, 1);
        assert_eq!(transcript(&mut feed, &mut stepper), "1");
        host.fill(1, elsewhere, 4000);
        host.fill(0, 3, 1);
        assert_eq!(transcript(&mut feed, &mut stepper), "2 3");
        assert_eq!(host.engine.stats().backfills, 0, "{elsewhere}");
    }
}

#[test]
fn values_larger_than_a_segment_are_served_from_memory_within_the_budget() {
    let (host, mut background) = TestHost::stepped(config(1));
    let mut stepper = background.stepper();
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    let mut random = fastrand::Rng::with_seed(1);
    for seqno in 1..=500 {
        let value_bytes = if random.bool() {
            random.usize(..60_000)
        } else {
            random.usize(..2000)
        };
        host.fill(0, seqno, value_bytes);
        checker.drain(&mut feed, &mut stepper);
        assert!(host.engine.stats().log_bytes <= BUDGET);
    }
    assert_eq!(host.engine.stats().holes, 0);
    assert_eq!(host.engine.stats().backfills, 0);
    assert_eq!(checker.state, host.state());
}

#[test]
fn what_does_not_fit_is_a_hole_that_readers_fill_from_the_store() {
    let huge = vec![9; BUDGET as usize];
    let one_value = vec![
        Edit::put(b"small", b"v"),
        Edit::put(b"huge", &huge),
        Edit::put(b"last", b"v"),
    ];
    let many_values = Vec::from_iter((1..100).map(|n| Edit::put(&huge[..n], &huge[..1000])));
    for edits in [one_value, many_values] {
        let (host, mut background) = TestHost::stepped(config(1));
        let mut stepper = background.stepper();
        let mut feed = host.subscribe(Request::from_start());
        host.put("before", "v");
        let end = host.write(0, &edits, Synced);
        let mut consistent_at = Vec::new();
        let mut checker = Checker::default();
        while let Some(Event::Batch(batch)) = next(&mut feed, &mut stepper) {
            checker.apply(&batch);
            consistent_at.extend(batch.is_consistent().then(|| batch.position().seqno().0));
        }
        assert!(
            consistent_at == [1, end] || consistent_at == [end],
            "{consistent_at:?}"
        );
        host.put("after", "v");
        checker.drain(&mut feed, &mut stepper);
        assert_eq!(checker.state, host.state());
        assert_eq!(host.engine.stats().holes, 1);
        assert_eq!(host.engine.stats().backfills, 1);
    }
}

#[test]
fn a_hole_is_not_taken_for_a_gap_in_the_seqnos() {
    let (host, mut background) = TestHost::stepped(config(1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.put("before", "v");
    assert_eq!(transcript(&mut feed, &mut stepper), "1");
    host.put("huge", vec![0; BUDGET as usize]);
    host.put("after", "v");
    assert_eq!(transcript(&mut feed, &mut stepper), "2 | 3");
}
