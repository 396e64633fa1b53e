//! Rows that were there before the feed.

use seqfeed::Durability::Synced;
use seqfeed::{Config, Request};

use crate::support::adapter::Options;
use crate::support::*;

#[test]
fn existing_rows_are_adopted_once_and_stay_plain() {
    let directory = tempfile::tempdir().unwrap();
    let open = || open_in(directory.path());
    // These take several batches.
    let mut rows = numbered(0..6000, &[1; 900]);
    rows.extend([(key(1), Vec::new()), (key(2), vec![2; 100_000])]);
    plain_put(&open(), USERS, &rows);

    let feed = Attached::attach(open(), options(1024)).unwrap();
    let (seen, positions) = read(&feed, Request::from_start());
    assert_eq!(seen.len(), rows.len());
    assert!(applied(&seen, 0) == rows);

    // A database cannot be opened twice, so this shows that a drop lets go of it.
    let _held = feed.engine().subscribe(Request::from_start()).unwrap();
    drop(feed);
    assert!(plain_rows(&open(), USERS) == rows);
    let feed = Attached::attach(open(), options(1024)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
}

#[test]
fn a_table_added_later_arrives_as_new_changes() {
    let place = Place::default();
    plain_put(&place.open(), ORDERS, &numbered(0..50, b"order"));
    let feed = Attached::attach(place.open(), options(4)).unwrap();
    put(&feed, &numbered(0..20, b"user"), Synced);
    let (_, positions) = read(&feed, Request::from_start());
    assert_eq!(feed.collection("orders"), None);
    feed.close().unwrap();

    let later = Options::new(Config::new().partitions(4));
    let later = later.table(ORDERS).table(NOTES).table(ORDERS);
    let feed = Attached::attach(place.open(), later).unwrap();
    assert_eq!(feed.collection("users"), Some(0));
    assert!(feed.collection("notes").is_some());
    let (seen, _) = read(&feed, positions.into());
    assert_eq!(seen.len(), 50);
    assert_eq!(
        applied(&seen, id_of(&feed, ORDERS)),
        numbered(0..50, b"order")
    );
}
