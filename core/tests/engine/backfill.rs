//! Tests of backfill: a stream switches between the store and memory with no gap and no repeat.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use seqfeed::{Config, Durability, Edit, Event, Request, Seqno, TryRecvError};

use crate::support::*;

const LONG_AFTER: Duration = Duration::from_secs(3600);

#[test]
fn the_store_and_then_memory_give_each_change_once() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 4, 150));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.fill(0, 5, 1);
    assert_eq!(seqnos(&next_batch(&mut feed, &mut stepper)), [1, 2]);
    host.fill(0, 7, 1);
    assert_eq!(transcript(&mut feed, &mut stepper), "3 4 | 5 | 6 7");
    assert_eq!(host.engine.stats().backfills, 1);
}

#[test]
fn a_slow_reader_goes_to_the_store_and_returns_by_itself() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    for round in 1..=3 {
        host.fill(0, round * 100 - 1, 100);
        checker.drain(&mut feed, &mut stepper);
        host.fill(0, round * 100, 100);
        checker.drain(&mut feed, &mut stepper);
        assert_eq!(checker.changes as u64, round * 100);
        assert_eq!(host.engine.stats().backfills, round);
    }
    assert_eq!(checker.state, host.state());
}

#[test]
fn a_view_ahead_of_the_log_repeats_nothing() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 2, 1));
    let mut stepper = background.stepper();
    let partition = host.partition(0);
    let mut transaction = partition.begin().unwrap();
    let seqno = transaction.put(b"k", b"v").unwrap();
    host.store
        .data
        .commit(0, &[Edit::put(b"k", b"v").at(seqno)], Durability::Synced);

    let mut feed = host.subscribe(Request::from_start().include_buffered());
    assert_eq!(
        transcript(&mut feed, &mut stepper),
        "",
        "3 is committed, and not yet published"
    );
    transaction.publish(Durability::Synced);
    host.fill(0, 4, 1);
    assert_eq!(transcript(&mut feed, &mut stepper), "1 2 3 | 4");
}

/// k@60 becomes k@150 after the first view, which ended at 100, has been closed.
#[test]
fn a_new_view_extends_the_snapshot_to_where_a_key_has_moved() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.fill(0, 59, 250);
        host.put("k", "old");
        host.fill(0, 100, 250);
    });
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(until(Request::from_start(), 100));
    let mut checker = Checker::default();
    checker.apply(&next_batch(&mut feed, &mut stepper));
    while stepper.step(still_time()) {}
    assert!(stepper.step(Instant::now() + LONG_AFTER));
    assert_eq!(
        (host.store.seen().open_views, stepper.deadline()),
        (0, None)
    );

    host.fill(0, 149, 250);
    assert_eq!(host.put("k", "new"), 150);
    while checker.seqno(0) < 150 {
        let batch = next_batch(&mut feed, &mut stepper);
        assert_eq!(
            batch.is_consistent(),
            batch.position().seqno() == Seqno(150)
        );
        checker.apply(&batch);
    }
    assert_eq!(transcript(&mut feed, &mut stepper), "end Reached");
    assert_eq!(checker.get("k"), Some("new"));
    assert_eq!(checker.state, host.state());
}

#[test]
fn the_backfill_thread_closes_a_stalled_readers_view() {
    let (host, _background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 50, 250));
    let host = TestHost::threaded_on(
        host.store.clone(),
        tiny(1).view_timeout(Duration::from_millis(1)),
    );
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    checker.follow(&mut feed, |checker| checker.changes > 0);
    host.store.wait_until(|seen| seen.open_views == 0);
    checker.follow(&mut feed, |checker| checker.seqno(0) == 50);
    assert_eq!((checker.changes, &checker.state), (50, &host.state()));
    assert_eq!(
        Vec::from_iter(&host.store.seen().scanning_threads),
        ["seqfeed-fill-0"]
    );
}

#[test]
fn a_reader_resumes_from_every_position_in_a_snapshot() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 8, 250));
    let mut stepper = background.stepper();
    let mut checker = Checker::default();
    for cut in 1..=8 {
        let mut feed = host.subscribe(checker.positions.clone());
        checker.apply(&next_batch(&mut feed, &mut stepper));
        assert_eq!(checker.seqno(0), cut);
        assert_eq!(checker.positions.get(0).unwrap().is_consistent(), cut == 8);
    }
    assert_eq!(checker.state, host.state());
}

#[test]
fn a_stalled_reader_parks_its_scan_and_not_the_thread() {
    let (host, mut background) =
        TestHost::on_disk(tiny(4), |host| (0..4).for_each(|id| host.fill(id, 50, 250)));
    let mut stepper = background.stepper();
    let mut stalled = host.subscribe(Request::from_start());
    assert!(matches!(stalled.try_recv(), Err(TryRecvError::Empty)));
    while stepper.step(still_time()) {}
    assert_eq!(
        host.store.calls(Call::Scan),
        4,
        "a subscription is sent four chunks ahead"
    );

    let mut checker = Checker::default();
    checker.drain(&mut host.subscribe(Request::from_start()), &mut stepper);
    assert_eq!(checker.state, host.state());
    drop(stalled);
    while stepper.step(still_time()) {}
    assert_eq!(host.store.seen().open_views, 0);
}

#[test]
fn partitions_in_backfill_take_turns() {
    let (host, mut background) = TestHost::on_disk(tiny(16), |host| {
        (0..16).for_each(|id| host.fill(id, 40, 250))
    });
    let mut stepper = background.stepper();
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    while let Some(Event::Batch(batch)) = next(&mut feed, &mut stepper) {
        checker.apply(&batch);
        let progress = (0..16).map(|id| checker.seqno(id));
        assert!(
            progress.clone().max().unwrap() - progress.min().unwrap() <= 6,
            "{checker:?}"
        );
    }
    assert_eq!(checker.changes, 16 * 40);
}

/// The reader is asleep before each step of the backfill, so any step that lets it go on must
/// wake it.
#[test]
fn every_step_of_a_backfill_wakes_its_reader() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 6, 250));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start().until_now());
    let (wakes, waker) = WakeCounter::new();
    let mut checker = Checker::default();
    loop {
        match feed.poll_recv(&mut Context::from_waker(&waker)) {
            Poll::Ready(Ok(None)) => break,
            Poll::Ready(event) => checker.handle(&mut feed, event.unwrap().unwrap()),
            Poll::Pending => {
                let before = wakes.count();
                while wakes.count() == before {
                    assert!(stepper.step(still_time()), "the reader was left asleep");
                }
            }
        }
    }
    assert_eq!((checker.changes, checker.ends.len()), (6, 1));
}

#[test]
fn memory_serves_a_late_reader_if_it_has_everything() {
    let (host, mut background) = TestHost::stepped(Config::new().memory_budget_bytes(1 << 20));
    host.fill(0, 500, 100);
    let middle = host.now();
    host.fill(0, 1000, 100);
    for (request, changes) in [(Request::from_start(), 1000), (middle.into(), 500)] {
        let mut checker = Checker::default();
        checker.drain(&mut host.subscribe(request), &mut background.stepper());
        assert_eq!((checker.changes, checker.seqno(0)), (changes, 1000));
    }
    assert_eq!(host.engine.stats().backfills, 0);
}
