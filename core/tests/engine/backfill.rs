//! Tests of backfill: a stream switches between the store and memory with no gap and no repeat.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use seqfeed::{Config, Durability, Edit, Event, Request, Seqno, TryRecvError};

use crate::support::*;

const LONG_AFTER: Duration = Duration::from_secs(3600);

#[test]
fn the_store_and_then_memory_give_each_change_once() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 4, 150));
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(Request::from_start());
    rig.fill(0, 5, 1);
    assert_eq!(seqnos(&next_batch(&mut feed, &mut stepper)), [1, 2]);
    rig.fill(0, 7, 1);
    assert_eq!(transcript(&mut feed, &mut stepper), "3 4 | 5 | 6 7");
    assert_eq!(rig.engine.stats().backfills, 1);
}

#[test]
fn a_slow_reader_goes_to_the_store_and_returns_by_itself() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    let mut stepper = background.stepper();
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    for round in 1..=3 {
        rig.fill(0, round * 100 - 1, 100);
        mirror.drain(&mut feed, &mut stepper);
        rig.fill(0, round * 100, 100);
        mirror.drain(&mut feed, &mut stepper);
        assert_eq!(mirror.changes as u64, round * 100);
        assert_eq!(rig.engine.stats().backfills, round);
    }
    assert_eq!(mirror.state, rig.state());
}

#[test]
fn a_view_ahead_of_the_log_repeats_nothing() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 2, 1));
    let mut stepper = background.stepper();
    let partition = rig.partition(0);
    let mut transaction = partition.begin().unwrap();
    let seqno = transaction.put(b"k", b"v").unwrap();
    rig.store
        .data
        .commit(0, &[Edit::put(b"k", b"v").at(seqno)], Durability::Synced);

    let mut feed = rig.subscribe(Request::from_start().include_buffered());
    assert_eq!(
        transcript(&mut feed, &mut stepper),
        "",
        "3 is committed, and not yet published"
    );
    transaction.publish(Durability::Synced);
    rig.fill(0, 4, 1);
    assert_eq!(transcript(&mut feed, &mut stepper), "1 2 3 | 4");
}

/// k@60 becomes k@150 after the first view, which ended at 100, has been closed.
#[test]
fn a_new_view_extends_the_snapshot_to_where_a_key_has_moved() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| {
        rig.fill(0, 59, 250);
        rig.put("k", "old");
        rig.fill(0, 100, 250);
    });
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(until(Request::from_start(), 100));
    let mut mirror = Mirror::default();
    mirror.apply(&next_batch(&mut feed, &mut stepper));
    while stepper.step(still_time()) {}
    assert!(stepper.step(Instant::now() + LONG_AFTER));
    assert_eq!((rig.store.seen().open_views, stepper.deadline()), (0, None));

    rig.fill(0, 149, 250);
    assert_eq!(rig.put("k", "new"), 150);
    while mirror.seqno(0) < 150 {
        let batch = next_batch(&mut feed, &mut stepper);
        assert_eq!(
            batch.is_consistent(),
            batch.position().seqno() == Seqno(150)
        );
        mirror.apply(&batch);
    }
    assert_eq!(transcript(&mut feed, &mut stepper), "end Reached");
    assert_eq!(mirror.get("k"), Some("new"));
    assert_eq!(mirror.state, rig.state());
}

#[test]
fn the_backfill_thread_closes_a_stalled_readers_view() {
    let (rig, _background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 50, 250));
    let rig = Rig::threaded_on(
        rig.store.clone(),
        tiny(1).view_timeout(Duration::from_millis(1)),
    );
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    mirror.follow(&mut feed, |mirror| mirror.changes > 0);
    rig.store.wait_until(|seen| seen.open_views == 0);
    mirror.follow(&mut feed, |mirror| mirror.seqno(0) == 50);
    assert_eq!((mirror.changes, &mirror.state), (50, &rig.state()));
    assert_eq!(
        Vec::from_iter(&rig.store.seen().scanning_threads),
        ["seqfeed-fill-0"]
    );
}

#[test]
fn a_reader_resumes_from_every_position_in_a_snapshot() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 8, 250));
    let mut stepper = background.stepper();
    let mut mirror = Mirror::default();
    for cut in 1..=8 {
        let mut feed = rig.subscribe(mirror.positions.clone());
        mirror.apply(&next_batch(&mut feed, &mut stepper));
        assert_eq!(mirror.seqno(0), cut);
        assert_eq!(mirror.positions.get(0).unwrap().is_consistent(), cut == 8);
    }
    assert_eq!(mirror.state, rig.state());
}

#[test]
fn a_stalled_reader_parks_its_scan_and_not_the_thread() {
    let (rig, mut background) =
        Rig::on_disk(tiny(4), |rig| (0..4).for_each(|id| rig.fill(id, 50, 250)));
    let mut stepper = background.stepper();
    let mut stalled = rig.subscribe(Request::from_start());
    assert!(matches!(stalled.try_recv(), Err(TryRecvError::Empty)));
    while stepper.step(still_time()) {}
    assert_eq!(
        rig.store.calls(Call::Scan),
        4,
        "a subscription is sent four chunks ahead"
    );

    let mut mirror = Mirror::default();
    mirror.drain(&mut rig.subscribe(Request::from_start()), &mut stepper);
    assert_eq!(mirror.state, rig.state());
    drop(stalled);
    while stepper.step(still_time()) {}
    assert_eq!(rig.store.seen().open_views, 0);
}

#[test]
fn partitions_in_backfill_take_turns() {
    let (rig, mut background) =
        Rig::on_disk(tiny(16), |rig| (0..16).for_each(|id| rig.fill(id, 40, 250)));
    let mut stepper = background.stepper();
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    while let Some(Event::Batch(batch)) = next(&mut feed, &mut stepper) {
        mirror.apply(&batch);
        let progress = (0..16).map(|id| mirror.seqno(id));
        assert!(
            progress.clone().max().unwrap() - progress.min().unwrap() <= 6,
            "{mirror:?}"
        );
    }
    assert_eq!(mirror.changes, 16 * 40);
}

/// The reader is asleep before each step of the backfill, so any step that lets it go on must
/// wake it.
#[test]
fn every_step_of_a_backfill_wakes_its_reader() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 6, 250));
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(Request::from_start().until_now());
    let (bell, waker) = Bell::new();
    let mut mirror = Mirror::default();
    loop {
        match feed.poll_recv(&mut Context::from_waker(&waker)) {
            Poll::Ready(Ok(None)) => break,
            Poll::Ready(event) => mirror.handle(&mut feed, event.unwrap().unwrap()),
            Poll::Pending => {
                let rings = bell.rings();
                while bell.rings() == rings {
                    assert!(stepper.step(still_time()), "the reader was left asleep");
                }
            }
        }
    }
    assert_eq!((mirror.changes, mirror.ends.len()), (6, 1));
}

#[test]
fn memory_serves_a_late_reader_if_it_has_everything() {
    let (rig, mut background) = Rig::stepped(Config::new().memory_budget_bytes(1 << 20));
    rig.fill(0, 500, 100);
    let middle = rig.now();
    rig.fill(0, 1000, 100);
    for (request, changes) in [(Request::from_start(), 1000), (middle.into(), 500)] {
        let mut mirror = Mirror::default();
        mirror.drain(&mut rig.subscribe(request), &mut background.stepper());
        assert_eq!((mirror.changes, mirror.seqno(0)), (changes, 1000));
    }
    assert_eq!(rig.engine.stats().backfills, 0);
}
