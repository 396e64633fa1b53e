//! The compactor's purge and retention wait for named subscribers, up to the limit.

use seqfeed::Durability::Synced;
use seqfeed::{Config, Event, Op, Request, Seqno, Subscription};

use crate::support::adapter::{Options, Retention};
use crate::support::*;

fn limited(max_held_bytes: u64) -> Options {
    Options::new(Config::new().max_held_bytes(max_held_bytes)).table(USERS)
}

fn create(feed: &Attached, name: &str) {
    drop(
        feed.engine()
            .subscribe_as(name, Request::from_now())
            .unwrap(),
    );
}

#[test]
fn tombstones_stay_for_a_name_until_it_holds_too_many() {
    let (place, options) = (Place::default(), || limited(20_000).keep_tombstones(0));
    let churn = |feed: &Attached, numbers: std::ops::Range<u32>| {
        put(feed, &numbered(numbers.clone(), b"value"), Synced);
        remove(feed, numbers, Synced);
        feed.compact().unwrap();
    };
    let resume = |feed: &Attached, name| {
        let request = Request::from_start().until_now();
        feed.engine().subscribe_as(name, request).unwrap()
    };
    let deletions = |feed: &Attached, name| {
        let seen = drain(&mut resume(feed, name));
        seen.iter().filter(|seen| seen.op == Op::Delete).count()
    };
    let feed = Attached::attach(place.open(), options()).unwrap();
    put(&feed, &numbered([u32::MAX], b"stays"), Synced);
    create(&feed, "forgotten");
    churn(&feed, 0..100);
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options()).unwrap();
    churn(&feed, 100..200);
    assert_eq!(deletions(&feed, "forgotten"), 200);
    for first in (200..1200).step_by(100) {
        // This one is never more than a hundred deletions behind.
        let _ = feed.engine().drop_subscriber("recent");
        create(&feed, "recent");
        churn(&feed, first..first + 100);
    }
    assert_eq!(feed.engine().subscribers()[0].lost_partitions, [0]);
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options()).unwrap();
    assert_eq!(deletions(&feed, "recent"), 100);
    let told = next(&mut resume(&feed, "forgotten"));
    assert!(matches!(told, Some(Event::Rollback(it)) if it.bound() == Seqno::ZERO));
    assert!(read_all(&feed).len() < 500);
}

#[test]
fn versions_stay_for_a_name_until_too_many_are_past_retention() {
    let place = Place::default();
    let options = || limited(50_000).keep_history(Retention::Bytes(1));
    let overwrite = |feed: &Attached, times| {
        for _ in 0..times {
            put(feed, &numbered([0], &[7; 10_000]), Synced);
            feed.compact().unwrap();
        }
    };
    let resume = |feed: &Attached| {
        let request = Request::from_start().every_version().until_now();
        feed.engine().subscribe_as("audit", request).unwrap()
    };
    let feed = Attached::attach(place.open(), options()).unwrap();
    create(&feed, "audit");
    overwrite(&feed, 4);
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options()).unwrap();
    feed.compact().unwrap();
    let mut audit = resume(&feed);
    assert_eq!(drain(&mut audit).len(), 4);
    audit.acknowledge(audit.positions()).unwrap();
    audit.close().wait().unwrap();
    overwrite(&feed, 8);
    feed.close().unwrap();

    // One version is within retention, and four more fit in the limit.
    let feed = Attached::attach(place.open(), options()).unwrap();
    let Some(Event::MissingVersions(missing)) = next(&mut resume(&feed)) else {
        panic!("the subscriber was not told");
    };
    assert_eq!((missing.after(), missing.through()), (Seqno(4), Seqno(7)));
}

fn keeping() -> Options {
    limited(u64::MAX).keep_history(Retention::Bytes(u64::MAX))
}

fn audit(feed: &Attached, request: Request) -> Subscription {
    (feed.engine().subscribe_as("audit", request.until_now())).unwrap()
}

fn next_past_missing_versions(subscription: &mut Subscription) -> Option<Event> {
    match next(subscription) {
        Some(Event::MissingVersions(_)) => {
            subscription.accept_missing_versions();
            next(subscription)
        }
        other => other,
    }
}

/// Leaves a name whose reader has got a compacted copy through seqno 2, and then the put and the
/// deletion of a key as versions. It may have applied only the put. Those versions are then dropped.
fn stopped_past_a_first_copy(place: &Place, purges: bool, acknowledges: bool) -> Attached {
    let attach = |options: Options| Attached::attach(place.open(), options).unwrap();
    let feed = attach(limited(u64::MAX));
    put(&feed, &numbered(0..2, b"stays"), Synced);
    feed.close().unwrap();
    let feed = attach(keeping());
    put(&feed, &numbered([2], b"goes"), Synced);
    remove(&feed, [2], Synced);
    put(&feed, &numbered([3], b"stays"), Synced);
    feed.compact().unwrap();
    if purges {
        assert_eq!(feed.engine().purge(0, Seqno::MAX).unwrap(), Seqno(4));
    }

    let mut reader = audit(&feed, Request::from_start().every_version());
    next_past_missing_versions(&mut reader);
    assert!(reader.position(0).unwrap().is_in_first_copy());
    if acknowledges {
        reader.acknowledge(reader.positions()).unwrap();
    }
    assert_eq!(drain(&mut reader).len(), 3);
    reader.close().wait().unwrap();
    feed.close().unwrap();

    let feed = attach(limited(u64::MAX).drop_history(true));
    feed.compact().unwrap();
    feed.close().unwrap();
    attach(keeping())
}

#[test]
fn a_name_that_got_versions_past_its_first_copy_rolls_back_if_a_deletion_is_purged() {
    for case in 0..8 {
        let [acknowledges, wants_versions, reconnects] = [1, 2, 4].map(|bit| case & bit != 0);
        let place = Place::default();
        let feed = stopped_past_a_first_copy(&place, true, acknowledges);
        let lost = &feed.engine().subscribers()[0].lost_partitions;
        assert_eq!(lost.contains(&0), acknowledges);
        let resume = |request: Request| match wants_versions {
            true => audit(&feed, request.every_version()),
            false => audit(&feed, request),
        };
        let mut reader = resume(Request::from_start());
        if reconnects {
            let positions = reader.positions();
            drop(reader);
            reader = resume(positions.into());
        }
        let told = next_past_missing_versions(&mut reader);
        let Some(Event::Rollback(rollback)) = told else {
            panic!("in case {case}, the reader would keep the key after {told:?}");
        };
        reader.resume(rollback.start_over()).unwrap();
        let Some(Event::Batch(copy)) = next_past_missing_versions(&mut reader) else {
            panic!("in case {case}, the copy does not start again");
        };
        assert_eq!(copy.changes().count() + drain(&mut reader).len(), 3);
    }
}

#[test]
fn a_name_that_got_versions_past_its_first_copy_holds_back_the_purge_of_their_deletions() {
    for acknowledges in [true, false] {
        let place = Place::default();
        let feed = stopped_past_a_first_copy(&place, false, acknowledges);
        assert!(feed.engine().purge(0, Seqno::MAX).unwrap() < Seqno(4));
        assert!(feed.engine().subscribers()[0].lost_partitions.is_empty());
        let seen = drain(&mut audit(&feed, Request::from_start()));
        assert_eq!(seen.iter().filter(|it| it.op == Op::Delete).count(), 1);
    }
}
