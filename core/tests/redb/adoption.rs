//! Rows that did not come through the feed.

use std::sync::Arc;

use redb::Database;
use seqfeed::Durability::Synced;
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, RecvTimeoutError, Request, Seqno};

use crate::disk::Disk;
use crate::support::*;

#[test]
fn existing_rows_are_adopted_once_and_stay_plain() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Database::create(directory.path().join("app.redb")).unwrap();
    // More than the journal holds.
    let mut rows = numbered(0..6000, &[1; 900]);
    rows.extend([(key(1), Vec::new()), (key(2), vec![2; 100_000])]);
    plain_put(&open(), USERS, &rows);

    let feed = RedbFeed::attach(open(), options(1024)).unwrap();
    let (seen, positions) = read(&feed, Request::from_start());
    assert_eq!(seen.len(), rows.len());
    assert!(applied(&seen, 0) == rows);

    // redb refuses to open a file twice, so this shows that a drop lets go of it.
    let _held = feed.engine().subscribe(Request::from_start()).unwrap();
    drop(feed);
    assert!(plain_rows(&open(), USERS) == rows);
    let feed = RedbFeed::attach(open(), options(1024)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
}

#[test]
fn a_table_added_later_arrives_as_new_changes() {
    let disk = Disk::default();
    plain_put(&disk.open(), ORDERS, &numbered(0..50, b"order"));
    let feed = RedbFeed::attach(disk.open(), options(4)).unwrap();
    put(&feed, &numbered(0..20, b"user"), Synced);
    let (_, positions) = read(&feed, Request::from_start());
    assert_eq!(feed.collection("orders"), None);
    feed.close().unwrap();

    let later = Options::new(Config::new().partitions(4));
    let later = later.table(ORDERS).table(NOTES).table(ORDERS);
    let feed = RedbFeed::attach(disk.open(), later).unwrap();
    let collections = ["users", "orders", "notes"].map(|name| feed.collection(name));
    assert_eq!(collections, [Some(0), Some(8), Some(9)]);
    let (seen, _) = read(&feed, positions.into());
    assert_eq!(seen.len(), 50);
    assert_eq!(applied(&seen, 8), numbered(0..50, b"order"));
}

#[test]
fn adoption_does_not_hide_that_the_file_is_an_older_copy() {
    let disk = Disk::default();
    plain_put(&disk.open(), ORDERS, &numbered(0..50, b"order"));
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered(0..10, b"kept"), Synced);
    let copy = disk.after_crash();
    put(&feed, &numbered(10..20, b"lost"), Synced);
    let (_, positions) = read(&feed, Request::from_start());

    let feed = RedbFeed::attach(copy.open(), options(1).table(ORDERS)).unwrap();
    assert_eq!(rollback_bound(&feed, positions), Seqno(10));
}

fn filled(db: &Arc<Database>) -> RedbFeed {
    let feed = RedbFeed::attach(Arc::clone(db), options(2)).unwrap();
    put(&feed, &numbered(0..20, b"small"), Synced);
    put(&feed, &numbered([20], &[1; 5000]), Synced);
    remove(&feed, [0], Synced);
    feed
}

#[test]
fn verify_leaves_an_honest_file_alone() {
    let db = Arc::new(Disk::default().open());
    let (_, positions) = read(&filled(&db), Request::from_start());
    let feed = RedbFeed::attach(db, options(2).verify(true)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
}

#[test]
fn verify_sends_readers_to_zero_after_any_write_around_the_feed() {
    let writes: [(u32, Option<&[u8]>); 5] = [
        (0, Some(b"revived")),
        (1, Some(b"SMALL")),
        (2, None),
        (20, Some(&[2; 5000])),
        (99, Some(b"new")),
    ];
    for (number, value) in writes {
        let db = Arc::new(Disk::default().open());
        let (_, positions) = read(&filled(&db), Request::from_start());
        plain_write(&db, |txn| {
            let mut table = txn.open_table(USERS).unwrap();
            match value {
                Some(value) => table.insert(&*key(number), value).unwrap(),
                None => table.remove(&*key(number)).unwrap(),
            };
        });

        let feed = RedbFeed::attach(Arc::clone(&db), options(2).verify(true)).unwrap();
        assert_eq!(rollback_bound(&feed, positions), Seqno::ZERO);
        assert_eq!(applied(&read_all(&feed), 0), plain_rows(&db, USERS));
    }
}

#[test]
fn a_large_value_changed_around_the_feed_fails_the_stream() {
    let db = Arc::new(Disk::default().open());
    drop(filled(&db));
    plain_put(&db, USERS, &numbered([20], &[2; 5000]));

    let feed = RedbFeed::attach(db, options(2)).unwrap();
    let mut subscription = feed.engine().subscribe(Request::from_start()).unwrap();
    let error = std::iter::repeat_with(|| subscription.recv_timeout(DEADLINE))
        .find_map(Result::err)
        .unwrap();
    assert!(matches!(error, RecvTimeoutError::Recv(_)));
    assert!(error.to_string().contains("around the feed"), "{error}");
}
