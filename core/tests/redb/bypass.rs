//! Changes that the feed must not take for writes, and a file that it no longer owns.

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::redb::{FileError, RedbFeed, WriteError};
use seqfeed::{Request, Seqno};

use crate::adapters::bypass::{assert_reported, fill, next_changes};
use crate::disk::Disk;
use crate::support::*;

#[test]
fn a_difference_in_a_shared_database_is_reported_until_it_can_be_checked() {
    let disk = Disk::default();
    let (positions, db) = (fill(&disk), share(disk.open()));
    plain_put(&db, USERS, &numbered([1], b"SMALL"));
    let error = RedbFeed::attach(db.clone(), options(2).verify(true)).unwrap_err();
    assert!(with_causes(&error).contains("not shared"), "{error}");
    assert_reported(
        &RedbFeed::attach(db.clone(), options(2)).unwrap(),
        &positions,
        "not shared",
    );

    drop(db);
    let feed = RedbFeed::attach(disk.open(), options(2)).unwrap();
    assert_eq!(
        applied(&next_changes(&feed, positions), 0),
        numbered([1], b"SMALL")
    );
}

#[test]
fn a_damaged_file_is_reported_and_not_fed() {
    let (disk, value) = (Disk::default(), b"only in the table".repeat(20));
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered([0], &value), Synced);
    let (_, positions) = read(&feed, Request::from_now());
    feed.close().unwrap();
    let mut bytes = disk.bytes();
    let at = bytes
        .windows(value.len())
        .position(|found| found == value)
        .unwrap();
    bytes[at] ^= 1;

    let open = || Disk::with_bytes(bytes.clone()).open();
    let error = with_causes(&RedbFeed::attach(open(), options(1).verify(true)).unwrap_err());
    assert!(error.contains("orrupt"), "{error}");
    assert_reported(
        &RedbFeed::attach(open(), options(1)).unwrap(),
        &positions,
        "orrupt",
    );
}

#[test]
fn a_large_value_that_is_replaced_under_a_feed_fails_the_stream() {
    let disk = Disk::default();
    fill(&disk);
    let db = share(disk.open());
    let feed = RedbFeed::attach(db.clone(), options(2).verify(true)).unwrap();
    plain_put(&db, USERS, &numbered([20], &[2; 5000]));
    let request = Request::from_start().partitions([seqfeed::partition_of(&key(20), 2)]);
    let error = feed
        .engine()
        .subscribe(request)
        .unwrap()
        .recv_timeout(DEADLINE)
        .unwrap_err();
    let error = with_causes(&error);
    // The comparison that this starts may fence the partition first.
    assert!(
        error.contains("around the feed") || error.contains("not shared"),
        "{error}"
    );
}

#[test]
fn the_database_of_a_feed_takes_no_write_that_a_subscriber_would_miss() {
    /// A method of this name on the type itself would take precedence.
    trait CannotWrite {
        fn begin_write(&self) -> Result<redb::WriteTransaction, ()> {
            Err(())
        }
    }
    impl<T> CannotWrite for T {}

    let feed = fresh(options(1));
    put(&feed, &numbered([0], b"fed"), Synced);
    if let Ok(txn) = feed.database().begin_write() {
        let mut users = txn.open_table(USERS).unwrap();
        users.insert(&*key(0), &b"unseen"[..]).unwrap();
        drop(users);
        txn.commit().unwrap();
    }
    let rows = plain_rows(feed.database(), USERS);
    assert_eq!(applied(&read_all(&feed), 0), rows);
}

fn assert_refuses_writes(feed: &RedbFeed) {
    let before = plain_rows(feed.database(), USERS);
    let write = || {
        let txn = feed.begin_write()?;
        txn.open_table(USERS)?.insert(b"late", b"")?;
        txn.commit()
    };
    for refused in [write(), write()] {
        assert!(
            matches!(refused, Err(WriteError::File(FileError::NotOwner))),
            "{refused:?}"
        );
    }
    assert_eq!(plain_rows(feed.database(), USERS), before);
}

#[test]
fn a_restored_savepoint_stops_the_feed_and_the_next_attach_starts_a_branch() {
    let db = share(Disk::default().open());
    let feed = RedbFeed::attach(db.clone(), options(1)).unwrap();
    put(&feed, &numbered(0..10, b"kept"), Synced);
    let txn = db.begin_write().unwrap();
    let savepoint = txn.ephemeral_savepoint().unwrap();
    txn.commit().unwrap();
    put(&feed, &numbered(5..15, b"undone"), Synced);
    let (_, positions) = read(&feed, Request::from_start());

    let mut txn = db.begin_write().unwrap();
    txn.restore_savepoint(&savepoint).unwrap();
    txn.commit().unwrap();
    assert_refuses_writes(&feed);
    drop(feed);

    let feed = RedbFeed::attach(db.clone(), options(1)).unwrap();
    put(&feed, &numbered(20..40, b"later"), Buffered);
    feed.sync().unwrap();
    assert_eq!(rollback_bound(&feed, positions), Seqno(10));
    assert_eq!(applied(&read_all(&feed), 0), plain_rows(&db, USERS));
}

/// `attach` refuses a second feed, so this one attaches to a copy, whose history is then copied back.
#[test]
fn a_feed_writes_nothing_once_another_engine_has_taken_its_history() {
    let disk = Disk::default();
    let db = share(disk.open());
    let first = RedbFeed::attach(db.clone(), options(1)).unwrap();
    put(&first, &numbered(0..10, b"first"), Synced);
    let second = RedbFeed::attach(disk.after_crash().open(), options(1)).unwrap();
    plain_put(&db, HISTORY, &plain_rows(second.database(), HISTORY));
    assert_refuses_writes(&first);
}
