//! Faults that other change-stream engines had, each named after its report.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use seqfeed::{Config, Durability, Edit, EndReason, Event, Request, Seqno, TryRecvError};

use crate::support::*;

/// Each write races with a reader that has just taken the last one. `loom-tests` tries every
/// schedule of that race; this tries it on the real processor.
#[test]
fn mb_54591_a_write_needs_no_later_one_to_push_it_out() {
    const WRITES: u64 = 20_000;
    let host = TestHost::threaded(Config::new().look_interval(Duration::ZERO));
    let mut feed = host.subscribe(Request::from_start());
    let (taken, takings) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut checker = Checker::default();
            for seqno in 1..=WRITES {
                checker.follow(&mut feed, |checker| checker.seqno(0) == seqno);
                taken.send(seqno).unwrap();
            }
        });
        for seqno in 1..=WRITES {
            host.put("k", "v");
            assert_eq!(takings.recv_timeout(DEADLINE), Ok(seqno));
        }
    });
}

#[test]
fn mb_20751_close_races_with_readers_that_leave() {
    within_deadline(|| {
        for _ in 0..200 {
            let (host, start) = (TestHost::threaded(Config::new()), Barrier::new(5));
            thread::scope(|scope| {
                for leaves in [true, true, false, false] {
                    let (mut feed, start) = (host.subscribe(Request::from_now()), &start);
                    scope.spawn(move || {
                        assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
                        start.wait();
                        if !leaves {
                            let mut checker = Checker::default();
                            checker.follow(&mut feed, |_| false);
                            assert_eq!(checker.ends, [(0, EndReason::Closed)]);
                        }
                    });
                }
                start.wait();
                host.engine.close();
            });
            assert_eq!(host.engine.stats().subscriptions, 0);
        }
    });
}

#[test]
fn badger_1749_a_reader_that_stops_and_leaves_holds_up_nobody() {
    within_deadline(|| {
        let host = TestHost::threaded(tiny(1));
        let mut stopped = host.subscribe(Request::from_start());
        let mut second = host.subscribe(Request::from_start());
        host.put("first", "v");
        let held = stopped.recv().unwrap();
        let reader = thread::spawn(move || {
            let mut checker = Checker::default();
            checker.follow(&mut second, |checker| checker.seqno(0) == 2002);
            checker
        });
        host.fill(0, 2001, 100);
        drop((stopped, held));
        host.put("last", "v");
        let checker = reader.join().unwrap();
        assert_eq!((checker.changes, &checker.state), (2002, &host.state()));
        assert_eq!(host.engine.stats().pinned_bytes, 0);
    });
}

#[test]
fn mb_24151_a_partition_is_deleted_under_a_backfill() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 4, 150));
    let mut stepper = background.stepper();
    host.fill(0, 5, 150);
    let mut feed = host.subscribe(Request::from_start().partitions([0]));
    assert_eq!(seqnos(&next_batch(&mut feed, &mut stepper)), [1, 2]);
    assert_eq!(host.store.seen().open_views, 1);
    assert_eq!(host.engine.stats().log_bytes, 1024);

    host.engine.delete_partition(0).unwrap();
    while stepper.step(still_time()) {}
    assert_eq!(host.store.seen().open_views, 0);
    assert_eq!(host.engine.stats().log_bytes, 0);
    assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
    assert!(matches!(feed.try_recv(), Ok(None)));
}

#[test]
fn mb_37150_memory_is_freed_between_a_backfill_and_the_return_to_it() {
    let (host, mut background) = TestHost::on_disk(tiny(2), |host| host.fill(0, 3, 10));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start().partitions([0]));
    assert_eq!(seqnos(&next_batch(&mut feed, &mut stepper)), [1, 2, 3]);
    host.fill(0, 5, 10);
    host.fill(1, 100, 500);
    host.fill(0, 6, 10);
    assert_eq!(transcript(&mut feed, &mut stepper), "4 5 6");
    assert_eq!(host.engine.stats().backfills, 2);
}

#[test]
fn mb_29480_a_purge_between_the_request_and_the_scan() {
    let mut at_two = None;
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.put("a", "1");
        host.put("b", "2");
        at_two = Some(host.now());
        host.delete("a");
        host.put("c", "4");
    });
    let mut feed = host.subscribe(at_two.unwrap());
    assert!(
        matches!(feed.try_recv(), Err(TryRecvError::Empty)),
        "accepted"
    );
    assert_eq!(host.engine.purge(0, Seqno(3)).unwrap(), Seqno(3));
    let events = transcript(&mut feed, &mut background.stepper());
    assert_eq!(events, "rollback 0");
}

#[test]
fn mb_29480_a_purge_while_a_reader_is_falling_behind() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.put("a", "1");
    host.put("b", "2");
    assert_eq!(transcript(&mut feed, &mut stepper), "1 2");
    host.delete("a");
    host.fill(0, 50, 500);
    host.engine.purge(0, Seqno(3)).unwrap();
    assert_eq!(transcript(&mut feed, &mut stepper), "rollback 0");
}

#[test]
fn mb_13386_a_stream_ends_at_a_seqno_that_was_purged() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.put("a", "1");
        host.put("b", "2");
        host.delete("b");
        host.engine.purge(0, Seqno::MAX).unwrap();
    });
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(until(Request::from_start(), 3));
    let batch = next_batch(&mut feed, &mut stepper);
    assert_eq!(
        (seqnos(&batch), batch.position().seqno()),
        (vec![1], Seqno(3))
    );
    assert_eq!(transcript(&mut feed, &mut stepper), "end Reached");
}

#[test]
fn etcd_18089_either_side_of_the_purge_seqno() {
    let mut positions = Vec::new();
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.put("k", "1");
        positions.push(host.now());
        host.delete("k");
        positions.push(host.now());
        host.put("j", "3");
        host.engine.purge(0, Seqno(2)).unwrap();
    });
    let mut stepper = background.stepper();
    let ask = |position| transcript(&mut host.subscribe(position), &mut stepper);
    assert_eq!(
        Vec::from_iter(positions.into_iter().map(ask)),
        ["rollback 0", "3"]
    );
}

#[test]
fn rust_rocksdb_771_no_change_is_skipped_on_the_guess_that_it_was_seen() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let at_zero = host.now();
    host.put("a", "1");
    let at_one = host.now();
    host.put("b", "2");
    let mut feed = host.subscribe(at_zero.clone());
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "1 2");

    host.put("a", "3");
    let (host, mut background) = TestHost::stepped_on(host.store.clone(), tiny(1));
    let mut stepper = background.stepper();
    assert_eq!(
        transcript(&mut host.subscribe(at_zero), &mut stepper),
        "2 3"
    );
    assert_eq!(transcript(&mut host.subscribe(at_one), &mut stepper), "2 3");
}

#[test]
fn mb_11085_seqnos_are_used_again_after_a_crash() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 3, 1));
    let mut feed = host.subscribe(Request::from_start().include_buffered());
    let mut checker = Checker::default();
    host.write(0, &[Edit::put(b"x", b"4")], Durability::Buffered);
    host.write(0, &[Edit::put(b"y", b"5")], Durability::Buffered);
    checker.drain(&mut feed, &mut background.stepper());
    assert_eq!(checker.seqno(0), 5);

    let (host, mut background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
    host.fill(0, 6, 1);
    let mut feed = host.subscribe(checker.positions);
    let events = transcript(&mut feed, &mut background.stepper());
    assert_eq!(events, "rollback 3");
}

#[test]
fn mb_9897_a_reader_stalls_in_a_snapshot_while_twenty_budgets_are_written() {
    const BUDGET: u64 = 1 << 20;
    let config = Config::new().memory_budget_bytes(BUDGET as usize);
    let (host, mut background) = TestHost::on_disk(config, |host| host.fill(0, 100, 1000));
    let mut stepper = background.stepper();
    let [mut quick, mut slow] = [(); 2].map(|()| host.subscribe(Request::from_start()));
    let (mut quick_mirror, mut slow_mirror) = (Checker::default(), Checker::default());
    quick_mirror.drain(&mut quick, &mut stepper);
    slow_mirror.apply(&next_batch(&mut slow, &mut stepper));
    assert!(!slow_mirror.positions.get(0).unwrap().is_consistent());

    for through in (200..=21_100).step_by(100) {
        host.fill(0, through, 1000);
        while stepper.step(still_time()) {}
        quick_mirror.drain(&mut quick, &mut stepper);
        assert_eq!(quick_mirror.seqno(0), through);
        assert!(host.engine.stats().log_bytes <= BUDGET);
    }
    assert_eq!(
        host.engine.stats().backfills,
        2,
        "the quick reader stayed in memory"
    );

    let mut consistent_at = Vec::new();
    while let Some(Event::Batch(batch)) = next(&mut slow, &mut stepper) {
        slow_mirror.apply(&batch);
        consistent_at.extend(batch.is_consistent().then(|| batch.position().seqno().0));
    }
    assert_eq!(consistent_at, [100, 21_100]);
    assert_eq!(slow_mirror.changes, 21_100);
    assert_eq!(slow_mirror.state, host.state());
    assert_eq!(quick_mirror.state, slow_mirror.state);
}

#[test]
fn etcd_22264_a_reader_far_behind_reads_each_change_once() {
    let (host, _background) = TestHost::on_disk(Config::new(), |host| host.fill(0, 20_000, 240));
    let host = Arc::new(TestHost::threaded_on(host.store.clone(), Config::new()));
    let mut feed = host.subscribe(Request::from_start());
    let mut checker = Checker::default();

    // With the scan stuck in the store, writes still go through.
    host.store.inject(Call::Scan, Fault::Hang);
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    host.store.wait_until(|seen| seen.hanging == 1);
    let writer = Arc::clone(&host);
    within_deadline(move || writer.fill(0, 20_100, 240));
    host.store.heal();

    while checker.seqno(0) < 20_000 {
        let so_far = checker.changes;
        checker.follow(&mut feed, |checker| checker.changes > so_far);
        assert!(
            checker.changes - so_far <= 1010,
            "a chunk is about 1,000 changes"
        );
        host.put("busy", "v");
    }
    let high = host.partition(0).high_seqno().0;
    checker.follow(&mut feed, |checker| checker.seqno(0) == high);
    assert_eq!(
        (checker.changes as u64, &checker.state),
        (high, &host.state())
    );
    let scans = host.store.seen().scans.clone();
    assert!(
        scans.is_sorted_by(|a, b| a < b) && scans.len() <= 21,
        "{scans:?}"
    );
}
