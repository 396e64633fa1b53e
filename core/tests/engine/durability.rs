//! The durable watermark.

use std::task::Context;
use std::time::{Duration, Instant};

use seqfeed::{Durability::Buffered, Edit, Request, Seqno};

use crate::support::*;

#[test]
fn a_subscriber_sees_only_durable_changes_unless_it_opts_out() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    let mut stepper = background.stepper();
    let mut durable = rig.subscribe(Request::from_start());
    let mut eager = rig.subscribe(Request::from_start().include_buffered());
    for key in [b"a", b"b", b"c"] {
        rig.write(0, &[Edit::put(key, b"v")], Buffered);
    }
    assert_eq!(transcript(&mut eager, &mut stepper), "1 2 3");
    assert_eq!(transcript(&mut durable, &mut stepper), "");

    rig.partition(0).mark_durable(Seqno(2)).unwrap();
    rig.partition(0).mark_durable(Seqno(1)).unwrap();
    assert_eq!(rig.partition(0).durable_seqno(), Seqno(2));
    assert_eq!(transcript(&mut durable, &mut stepper), "1 2");
    rig.put("d", "a synced commit makes the earlier ones durable");
    assert_eq!(transcript(&mut durable, &mut stepper), "3 4");
}

#[test]
fn a_watermark_inside_a_transaction_releases_none_of_it() {
    let (rig, mut background) = Rig::stepped(tiny(2));
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(Request::from_start());
    rig.write(0, &[Edit::put(b"a", &[0; 500])], Buffered);
    rig.write(
        0,
        &[b"b", b"c", b"d"].map(|key| Edit::put(key, &[0; 400])),
        Buffered,
    );
    for (watermark, expected) in [(2, "1"), (3, ""), (4, "2 3 4")] {
        rig.partition(0).mark_durable(Seqno(watermark)).unwrap();
        assert_eq!(transcript(&mut feed, &mut stepper), expected);
    }
    assert_eq!(rig.engine.stats().backfills, 0);
}

#[test]
fn only_the_watermark_wakes_a_durable_reader() {
    let (rig, _background) = Rig::stepped(tiny(1));
    let mut feed = rig.subscribe(Request::from_start());
    let (bell, waker) = Bell::new();
    assert!(
        feed.poll_recv(&mut Context::from_waker(&waker))
            .is_pending()
    );
    rig.write(0, &[Edit::put(b"a", b"v")], Buffered);
    assert_eq!(bell.rings(), 0);
    rig.partition(0).mark_durable(Seqno(1)).unwrap();
    assert_eq!(bell.rings(), 1);
}

/// k@90 is durable, and hidden in the store behind k@140, which is not.
#[test]
fn a_view_is_read_only_once_all_of_it_is_durable() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| {
        rig.fill(0, 89, 1);
        rig.put("k", "old");
        rig.fill(0, 139, 1);
    });
    let mut stepper = background.stepper();
    assert_eq!(rig.write(0, &[Edit::put(b"k", b"new")], Buffered), 140);
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    assert_eq!(transcript(&mut feed, &mut stepper), "");
    let (bell, waker) = Bell::new();
    assert!(
        feed.poll_recv(&mut Context::from_waker(&waker))
            .is_pending()
    );

    // Writes go on. Were the view let go and opened again, it would never be durable.
    rig.write(0, &[Edit::put(b"k", b"newer")], Buffered);
    stepper.step(Instant::now() + Duration::from_secs(3600));
    rig.partition(0).mark_durable(Seqno(140)).unwrap();
    assert_eq!(bell.rings(), 1);
    mirror.drain(&mut feed, &mut stepper);
    assert_eq!((mirror.seqno(0), mirror.get("k")), (140, Some("new")));
}

#[test]
fn partitions_that_wait_for_their_watermark_hold_up_no_other() {
    let (rig, mut background) =
        Rig::on_disk(tiny(9), |rig| (0..9).for_each(|id| rig.fill(id, 1, 1)));
    for id in 0..8 {
        rig.write(id, &[Edit::put(b"k", b"v")], Buffered);
    }
    let mut mirror = Mirror::default();
    mirror.drain(
        &mut rig.subscribe(Request::from_start()),
        &mut background.stepper(),
    );
    assert_eq!((mirror.changes, mirror.seqno(8)), (1, 1));
}

#[test]
fn dropping_versions_stops_at_the_watermark() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    let mut feed = rig.subscribe(Request::from_start().latest_only());
    rig.put("k", "1");
    rig.put("k", "2");
    rig.write(0, &[Edit::put(b"k", b"3")], Buffered);
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2");
}

#[test]
fn from_now_includes_what_is_not_yet_durable() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    rig.put("a", "1");
    rig.write(0, &[Edit::put(b"b", b"2")], Buffered);
    let mut feed = rig.subscribe(Request::from_now());
    rig.put("c", "3");
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2 3");
}

#[test]
fn an_empty_transaction_does_not_raise_the_watermark() {
    let (rig, _background) = Rig::stepped(tiny(1));
    rig.write(0, &[Edit::put(b"a", b"1")], Buffered);
    rig.partition(0)
        .begin()
        .unwrap()
        .publish(seqfeed::Durability::Synced);
    assert_eq!(rig.partition(0).durable_seqno(), Seqno(0));
}
