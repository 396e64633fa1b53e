//! The compactor's purge and retention wait for named subscribers, up to the limit.

use seqfeed::Durability::Synced;
use seqfeed::{Config, Event, Op, Request, Seqno};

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
