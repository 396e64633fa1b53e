//! Rows that were there before the feed, or were written around it.

use seqfeed::Durability::Synced;
use seqfeed::stores::fjall::{AttachError, Damage, FileError, FjallFeed, TableError};
use seqfeed::{RecvError, RecvTimeoutError, Request, Role, Seqno, StoreError};

use crate::support::*;

#[test]
fn existing_rows_become_changes_once() {
    let (folder, users, orders) = (
        Folder::default(),
        numbered(0..2500, b"u"),
        numbered(0..9, &[1; 4000]),
    );
    let db = folder.open();
    plain_put(&db, USERS, &users);
    plain_put(&db, ORDERS, &orders);
    let feed = FjallFeed::attach(db, options(4)).unwrap();
    assert_eq!(feed.create_table(ORDERS).unwrap(), 8);
    let (seen, positions) = read(&feed, Request::from_start());
    assert_eq!(seen.len(), 2509);
    assert!(applied(&seen, 0) == users && applied(&seen, 8) == orders);
    feed.close().unwrap();

    let feed = folder.attach(options(4).verify(true));
    assert!(read(&feed, positions.into()).0.is_empty());
}

#[test]
fn verify_finds_each_kind_of_write_around_the_feed() {
    let bypasses: [fn(&fjall::Keyspace) -> fjall::Result<()>; 3] = [
        |users| users.insert(key(99), "added"),
        |users| users.insert(key(1), "changed"),
        |users| users.remove(key(2)),
    ];
    let folder = Folder::default();
    let mut feed = folder.attach(options(1));
    put(&feed, &numbered(0..9, b"v"), Synced);
    put(
        &feed,
        &Rows::from([(Vec::new(), b"empty".to_vec())]),
        Synced,
    );
    for bypass in bypasses {
        let (_, positions) = read(&feed, Request::from_start());
        bypass(&keyspace(feed.database(), USERS)).unwrap();
        feed.close().unwrap();
        folder.attach(options(1).verify(true)).close().unwrap();

        feed = folder.attach(options(1));
        assert_eq!(rollback_bound(&feed, positions), Seqno::ZERO);
        let mut rows = plain_rows(feed.database(), USERS);
        rows.insert(Vec::new(), b"empty".to_vec());
        assert_eq!(applied(&read_all(&feed), 0), rows);
    }
}

#[test]
fn a_large_value_that_was_replaced_around_the_feed_fails_the_stream() {
    let folder = Folder::default();
    let feed = folder.attach(options(1));
    put(&feed, &numbered([0], &[1; 4000]), Synced);
    plain_put(feed.database(), USERS, &numbered([0], &[2; 4000]));
    feed.close().unwrap();

    let feed = folder.attach(options(1));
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
}

#[test]
fn a_replica_adopts_nothing() {
    let folder = Folder::default();
    let feed = folder.attach(options(2));
    feed.engine().set_role(1, Role::Replica).unwrap();
    plain_put(feed.database(), NOTES, &numbered(0..20, b"v"));
    let refused = feed.create_table(NOTES);
    assert!(matches!(refused, Err(TableError::NotActive { .. })));
    assert_eq!(feed.collection(NOTES), None);

    plain_put(feed.database(), USERS, &numbered(0..20, b"v"));
    feed.close().unwrap();
    let refused = FjallFeed::attach(folder.open(), options(2).verify(true));
    assert!(matches!(refused, Err(AttachError::Diverged(1))));
}
