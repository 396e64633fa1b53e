//! Looking up the seqno and metadata of a row.

use seqfeed::Durability::Synced;
use seqfeed::{Edit, Metadata};

use crate::support::*;

fn write(feed: &Attached, table: Definition, edits: &[(Edit<'_>, u64)]) {
    let txn = feed.begin_write().unwrap();
    for &(edit, cas) in edits {
        let mut metadata = Metadata::default();
        metadata.cas = cas;
        let mut table = txn.open_table(table).unwrap();
        table.apply(edit.with_metadata(metadata)).unwrap();
    }
    txn.commit().unwrap();
}

#[test]
fn it_is_that_of_the_newest_version_before_and_after_a_flush() {
    let feed = fresh(options(1).table(ORDERS));
    let orders = feed.collection("orders").unwrap();
    assert_eq!(feed.table_name(orders).as_deref(), Some("orders"));
    let flush = || feed.compact().unwrap();
    let look = || {
        let txn = read_point(&feed);
        [(0, "a"), (0, "b"), (0, "c"), (orders, "a")].map(|(collection, key)| {
            let found = feed.metadata(&txn, collection, key.as_bytes()).unwrap();
            found.map(|(seqno, metadata)| (seqno.0, metadata.cas))
        })
    };
    let (a, b) = (Edit::put(b"a", b"small"), Edit::put(b"b", &[7; 2000]));

    // The announcement of the second table took seqno 1.
    write(&feed, USERS, &[(a, 10), (b, 20), (a, 30)]);
    write(&feed, ORDERS, &[(a, 40)]);
    let first = [Some((4, 30)), Some((3, 20)), None, Some((5, 40))];
    assert_eq!(look(), first);
    flush();
    assert_eq!(look(), first);

    write(&feed, USERS, &[(Edit::delete(b"a"), 50), (b, 60)]);
    let second = [None, Some((7, 60)), None, Some((5, 40))];
    assert_eq!(look(), second);
    flush();
    assert_eq!(look(), second);
}

/// A flush sorts keys by their first bytes, padded with zeros.
#[test]
fn a_flush_keeps_keys_apart_that_start_alike() {
    let feed = fresh(options(1));
    let keys = [
        "customers/europe/b",
        "customers/europe/a",
        "customers/europe/",
        "k\0",
        "k",
    ];
    for value in [b"old", b"new"] {
        let rows = Rows::from(keys.map(|key| (key.into(), value.to_vec())));
        put(&feed, &rows, Synced);
    }
    feed.compact().unwrap();
    let snapshot = read_point(&feed);
    let seqnos = keys.map(|key| {
        feed.metadata(&snapshot, 0, key.as_bytes())
            .unwrap()
            .unwrap()
            .0
            .0
    });
    assert_eq!(seqnos, [8, 7, 6, 10, 9]);
}

/// Both feeds have flushed the same rows, so the later rows of their journals have the same numbers.
#[test]
fn a_snapshot_of_another_database_is_refused_and_harms_no_backfill() {
    let write = |feed: &Attached, numbers: std::ops::Range<u32>, value: &[u8]| {
        numbers.for_each(|number| put(feed, &numbered([number], value), Synced));
    };
    let places = [Place::default(), Place::default()];
    // After a second attach, a read from the start is a backfill.
    let [ours, other] = places.each_ref().map(|place| {
        let feed = Attached::attach(place.open(), options(1)).unwrap();
        write(&feed, 0..2, b"ours");
        feed.close().unwrap();
        Attached::attach(place.open(), options(1).verify(true)).unwrap()
    });
    write(&other, 100..105, b"other");
    let look_up = |feed: &Attached, owner: &Attached| {
        let snapshot = read_point(owner);
        (
            feed.is_consistent(&snapshot, 0),
            feed.metadata(&snapshot, 0, &key(100)),
        )
    };
    // One snapshot has a longer journal than the feed that is asked, and one a shorter.
    let answers = [look_up(&ours, &other), look_up(&other, &ours)];

    write(&ours, 2..7, b"ours");
    assert_eq!(applied(&read_all(&ours), 0), numbered(0..7, b"ours"));
    for answer in answers {
        assert!(matches!(answer, (Err(_), Err(_))), "{answer:?}");
    }
}
