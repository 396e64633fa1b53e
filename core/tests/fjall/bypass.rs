//! Writes through another handle to the database, and damage that could pass for them.

use seqfeed::Durability::Synced;
use seqfeed::stores::fjall::{Damage, FileError, FjallFeed};
use seqfeed::{RecvError, RecvTimeoutError, Request, StoreError};

use crate::adapters::bypass::{LARGE, assert_reported, fill, next_changes};
use crate::support::*;

#[test]
fn a_large_value_that_is_replaced_under_a_feed_fails_one_stream_and_is_then_fed() {
    let folder = Folder::default();
    put(&folder.attach(options(1)), &numbered([0], LARGE), Synced);
    let feed = folder.attach(options(1).verify(true));
    let (_, positions) = read(&feed, Request::from_now());
    let rows = numbered([0], &[2; 5000]);
    plain_put(feed.database(), USERS, &rows);

    let mut reader = feed.engine().subscribe(Request::from_start()).unwrap();
    let Err(RecvTimeoutError::Recv(RecvError::Store {
        cause: StoreError::Failed(cause),
        ..
    })) = reader.recv_timeout(DEADLINE)
    else {
        panic!("the recorded value is gone");
    };
    let cause = cause.downcast_ref();
    assert!(matches!(cause, Some(FileError::Damaged(Damage::Bypassed(table))) if table == USERS));
    assert!(applied(&next_changes(&feed, positions), 0) == rows);
    assert!(applied(&read_all(&feed), 0) == rows);
}

#[test]
fn a_feed_hands_out_no_database_to_write_to_unseen() {
    /// A method of this name on the type itself would take precedence.
    trait HasNoDatabase {
        fn database(&self) -> Option<Database> {
            None
        }
    }
    impl<T> HasNoDatabase for T {}

    let folder = Folder::default();
    let db = folder.open();
    let feed = FjallFeed::attach(db.clone(), options(1)).unwrap();
    put(&feed, &numbered([0], b"fed"), Synced);
    if let Some(handed_out) = feed.database() {
        plain_put(&handed_out, USERS, &numbered([0], b"unseen"));
    }
    assert_eq!(applied(&read_all(feed.engine()), 0), plain_rows(&db, USERS));
}

#[test]
fn the_comparison_keeps_the_row_of_the_empty_key() {
    let (folder, mut rows) = (
        Folder::default(),
        Rows::from([(Vec::new(), b"empty".to_vec())]),
    );
    put(&folder.attach(options(1)), &rows, Synced);
    plain_put(&folder.open(), USERS, &numbered([0], b"added"));
    rows.extend(numbered([0], b"added"));
    assert_eq!(
        applied(&read_all(&folder.attach(options(1).verify(true))), 0),
        rows
    );
}

#[test]
fn a_damaged_file_is_reported_and_not_fed() {
    let folder = Folder::default();
    let positions = fill(&folder);
    let db = folder.open();
    let users = keyspace(&db, USERS);
    users.rotate_memtable_and_wait().unwrap();
    let mut files = std::fs::read_dir(users.path().join("tables")).unwrap();
    let file = files.next().unwrap().unwrap().path();
    let sound = std::fs::read(&file).unwrap();
    let mut damaged = sound.clone();
    damaged[sound
        .windows(5)
        .position(|bytes| bytes == b"small")
        .unwrap()] ^= 1;
    std::fs::write(&file, damaged).unwrap();

    let error = with_causes(&Attached::attach(db.clone(), options(2).verify(true)).unwrap_err());
    assert!(error.contains("Checksum"), "{error}");
    let feed = Attached::attach(db.clone(), options(2)).unwrap();
    assert_reported(&feed, &positions, "Checksum");
    drop(feed);

    std::fs::write(&file, sound).unwrap();
    let feed = Attached::attach(db, options(2).verify(true)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
}
