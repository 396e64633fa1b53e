//! Tests of the durable watermark: the seqno through which the store has synced a partition.

use std::task::Context;
use std::time::{Duration, Instant};

use seqfeed::{Durability::Buffered, Edit, Request, Seqno};

use crate::support::*;

#[test]
fn a_subscriber_sees_only_durable_changes_unless_it_opts_out() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    let mut durable = host.subscribe(Request::from_start());
    let mut eager = host.subscribe(Request::from_start().include_buffered());
    let [first, second, _] = [b"a", b"b", b"c"].map(|key| {
        host.write(0, &[Edit::put(key, b"v")], Buffered);
        host.partition(0).sync_point()
    });
    assert_eq!(transcript(&mut eager, &mut stepper), "1 2 3");
    assert_eq!(transcript(&mut durable, &mut stepper), "");

    second.mark_durable();
    first.mark_durable();
    assert_eq!(host.partition(0).durable_seqno(), Seqno(2));
    assert_eq!(transcript(&mut durable, &mut stepper), "1 2");
    host.put("d", "a synced commit makes the earlier ones durable");
    assert_eq!(transcript(&mut durable, &mut stepper), "3 4");
}

#[test]
fn a_sync_point_is_never_inside_a_transaction() {
    let (host, mut background) = TestHost::stepped(tiny(2));
    let mut stepper = background.stepper();
    let (partition, mut feed) = (host.partition(0), host.subscribe(Request::from_start()));
    host.write(0, &[Edit::put(b"a", &[0; 500])], Buffered);
    let mut transaction = partition.begin().unwrap();
    (0..3).for_each(|_| _ = transaction.put(b"k", &[0; 400]).unwrap());
    let during = partition.sync_point();
    transaction.publish(Buffered);
    for (point, expected) in [(during, "1"), (partition.sync_point(), "2 3 4")] {
        point.mark_durable();
        assert_eq!(transcript(&mut feed, &mut stepper), expected);
    }
}

#[test]
fn a_late_sync_point_does_not_reach_a_partition_that_was_created_again() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.write(0, &[Edit::put(b"old", b"v")], Buffered);
    let point = host.partition(0).sync_point();
    host.engine.delete_partition(0).unwrap();
    host.engine.create_partition(0).unwrap();
    host.write(0, &[Edit::put(b"new", b"v")], Buffered);
    point.mark_durable();
    let mut feed = host.subscribe(Request::from_start());
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "");
}

/// Each view is above the watermark when it opens, and has timed out when the reader comes back.
#[test]
fn a_reader_that_comes_seldom_is_served_though_its_views_time_out() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 2, 1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start());
    host.write(0, &[Edit::put(b"a", b"v")], Buffered);
    assert_eq!(transcript(&mut feed, &mut stepper), "");
    while stepper.step(Instant::now() + Duration::from_secs(3600)) {}
    assert_eq!(
        host.store.seen().open_views,
        0,
        "waiting for the watermark is no excuse"
    );

    host.partition(0).sync_point().mark_durable();
    host.write(0, &[Edit::put(b"b", b"v")], Buffered);
    assert_eq!(transcript(&mut feed, &mut stepper), "1 2 3 4");
    assert_eq!(
        host.store.after_crash().state(&host.engine),
        host.state(),
        "the engine synced it"
    );
}

#[test]
fn only_the_watermark_wakes_a_durable_reader() {
    let (host, _background) = TestHost::stepped(tiny(1));
    let mut feed = host.subscribe(Request::from_start());
    let (wakes, waker) = WakeCounter::new();
    let poll = feed.poll_recv(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
    host.write(0, &[Edit::put(b"a", b"v")], Buffered);
    assert_eq!(wakes.count(), 0);
    host.partition(0).sync_point().mark_durable();
    assert_eq!(wakes.count(), 1);
}

/// k@90 is durable, and hidden in the store behind k@140, which is not.
#[test]
fn a_view_is_read_only_once_all_of_it_is_durable() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.fill(0, 89, 1);
        host.put("k", "old");
        host.fill(0, 139, 1);
    });
    let mut stepper = background.stepper();
    assert_eq!(host.write(0, &[Edit::put(b"k", b"new")], Buffered), 140);
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    assert_eq!(transcript(&mut feed, &mut stepper), "");
    let (wakes, waker) = WakeCounter::new();
    let poll = feed.poll_recv(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());

    // Writes go on. Were the view opened again now, it would be above the watermark again.
    let point = host.partition(0).sync_point();
    host.write(0, &[Edit::put(b"k", b"newer")], Buffered);
    point.mark_durable();
    assert_eq!(wakes.count(), 1);
    checker.drain(&mut feed, &mut stepper);
    assert_eq!((checker.seqno(0), checker.get("k")), (140, Some("new")));
}

#[test]
fn partitions_that_wait_for_their_watermark_hold_up_no_other() {
    let (host, mut background) =
        TestHost::on_disk(tiny(9), |host| (0..9).for_each(|id| host.fill(id, 1, 1)));
    for id in 0..8 {
        host.write(id, &[Edit::put(b"k", b"v")], Buffered);
    }
    let mut checker = Checker::default();
    let mut feed = host.subscribe(Request::from_start());
    checker.drain(&mut feed, &mut background.stepper());
    assert_eq!((checker.changes, checker.seqno(8)), (1, 1));
}

#[test]
fn dropping_versions_stops_at_the_watermark() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut feed = host.subscribe(Request::from_start().latest_only());
    host.put("k", "1");
    host.put("k", "2");
    host.write(0, &[Edit::put(b"k", b"3")], Buffered);
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2");
}

#[test]
fn from_now_includes_what_is_not_yet_durable() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.put("a", "1");
    host.write(0, &[Edit::put(b"b", b"2")], Buffered);
    let mut feed = host.subscribe(Request::from_now());
    host.put("c", "3");
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2 3");
}

#[test]
fn an_empty_transaction_does_not_raise_the_watermark() {
    let (host, _background) = TestHost::stepped(tiny(1));
    host.write(0, &[Edit::put(b"a", b"1")], Buffered);
    host.partition(0)
        .begin()
        .unwrap()
        .publish(seqfeed::Durability::Synced);
    assert_eq!(host.partition(0).durable_seqno(), Seqno(0));
}
