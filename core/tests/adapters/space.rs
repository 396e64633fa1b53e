//! The history's size follows the live data, and tombstones go when they should.

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::{Op, Request, Seqno};

use super::history::bytes_of;
use crate::support::*;

/// With this, commits keep the journal under 512 KiB.
const SIZE_DIVISOR: usize = 64;

fn history_bytes(feed: &Attached) -> usize {
    bytes_of(&plain_rows(feed.database(), HISTORY))
}

#[test]
fn overwrites_do_not_grow_the_feed() {
    let feed = fresh(
        options(4)
            .inline_value_bytes(1000)
            .divide_sizes(SIZE_DIVISOR),
    );
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..100 {
        // Each round leaves a key behind that is never overwritten, to pin its segment.
        let numbers = (0..200).map(|_| rng.u32(..1000)).chain([1000 + round]);
        put(&feed, &numbered(numbers, &[0; 1000]), Synced);
        let bytes = history_bytes(&feed);
        assert!(bytes < 3 * 1300 * 1000, "{bytes} bytes in round {round}");
    }
}

#[test]
fn keys_that_come_and_go_do_not_grow_the_feed() {
    let place = Place::default();
    let feed = Attached::attach(
        place.open(),
        options(2)
            .keep_tombstones(100)
            .inline_value_bytes(1000)
            .divide_sizes(SIZE_DIVISOR),
    )
    .unwrap();
    put(&feed, &numbered([u32::MAX], b"stays"), Synced);
    let (_, early) = read(&feed, Request::from_start());
    for first in (0..=10_000).step_by(200) {
        put(&feed, &numbered(first..first + 200, &[0; 1000]), Synced);
        remove(&feed, first..first + 200, Synced);
        if first % 2000 == 0 {
            let bytes = history_bytes(&feed);
            assert!(bytes < 1_500_000, "{bytes} bytes after {first} keys");
        }
    }
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options(2)).unwrap();
    assert_eq!(rollback_bound(&feed, early), Seqno::ZERO);
    let rows = applied(&read_all(&feed), 0);
    assert_eq!(rows, numbered([u32::MAX], b"stays"));
}

#[test]
fn the_oldest_durable_tombstones_beyond_both_limits_are_purged() {
    // Of 100 keys, 80 are deleted.
    for (keep, durability, kept) in [(5, Synced, 20), (50, Synced, 50), (5, Buffered, 80)] {
        let place = Place::default();
        let feed = Attached::attach(place.open(), options(1).keep_tombstones(keep)).unwrap();
        put(&feed, &numbered(0..100, b"value"), Synced);
        remove(&feed, 0..80, durability);
        feed.compact().unwrap();
        feed.close().unwrap();

        let feed = Attached::attach(place.open(), options(1)).unwrap();
        let seen = read_all(&feed).into_iter();
        let tombstones = seen.filter(|seen| seen.op == Op::Delete);
        let keys = Vec::from_iter(tombstones.map(|seen| seen.key));
        assert_eq!(keys, Vec::from_iter((80 - kept..80).map(key)));
    }
}

#[test]
fn purging_the_last_change_keeps_the_high_seqno() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(1)).unwrap();
    put(&feed, &numbered([0], b"value"), Synced);
    remove(&feed, [0], Synced);
    assert_eq!(feed.engine().purge(0, Seqno::MAX).unwrap(), Seqno(2));
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options(1)).unwrap();
    assert_eq!(feed.engine().partition(0).unwrap().high_seqno(), Seqno(2));
    assert_eq!(read_all(&feed), []);
}
