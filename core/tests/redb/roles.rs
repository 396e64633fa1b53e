//! Partitions that are not active take nothing from the host.

use std::sync::Arc;

use seqfeed::Durability::Synced;
use seqfeed::stores::redb::{AttachError, RedbFeed, TableError, WriteError};
use seqfeed::{Role, Unavailable, partition_of};

use crate::disk::Disk;
use crate::support::*;

#[test]
fn a_write_to_a_replica_is_refused_and_the_transaction_goes_on() {
    let feed = RedbFeed::attach(Disk::default().open(), options(2)).unwrap();
    feed.engine().set_role(1, Role::Replica).unwrap();
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(USERS).unwrap();
    let mut written = Rows::new();
    for (key, value) in numbered(0..20, b"value") {
        if partition_of(&key, 2) == 0 {
            table.insert(&key, &value).unwrap();
            written.insert(key, value);
            continue;
        }
        for refused in [table.insert(&key, &value).err(), table.remove(&key).err()] {
            assert!(matches!(
                refused,
                Some(WriteError::Unavailable(Unavailable::NotActive { .. }))
            ));
        }
    }
    drop(table);
    txn.commit().unwrap();
    assert_eq!(plain_rows(feed.database(), USERS), written);
}

#[test]
fn rows_are_never_adopted_into_a_replica() {
    let (db, rows) = (Arc::new(Disk::default().open()), numbered(0..20, b"value"));
    plain_put(&db, ORDERS, &rows);
    let refused = RedbFeed::attach(Arc::clone(&db), replica_options(2).table(ORDERS));
    assert!(matches!(
        refused,
        Err(AttachError::Table(TableError::NotActive { .. }))
    ));

    let feed = RedbFeed::attach(db, replica_options(2)).unwrap();
    feed.engine().set_role(0, Role::Active).unwrap();
    let refused = feed.create_table(ORDERS);
    assert!(matches!(refused, Err(TableError::NotActive { .. })));
    assert_eq!((feed.collection("orders"), read_all(&feed)), (None, vec![]));

    feed.engine().set_role(1, Role::Active).unwrap();
    let collection = feed.create_table(ORDERS).unwrap();
    assert_eq!(applied(&read_all(&feed), collection), rows);
}

#[test]
fn a_replica_numbers_its_tables_only_once_it_is_promoted() {
    let feed = RedbFeed::attach(Disk::default().open(), replica_options(2).table(ORDERS)).unwrap();
    assert_eq!(feed.collection("orders"), None);
    let refused = feed.begin_write().unwrap().open_table(ORDERS).err();
    assert!(matches!(refused, Some(WriteError::Unannounced(_))));
    for refused in [
        feed.create_table(NOTES).err(),
        feed.drop_table(ORDERS).err(),
    ] {
        assert!(matches!(refused, Some(TableError::NotActive { .. })));
    }

    put_in_role(&feed, Role::Active);
    put_in(&feed, ORDERS, &numbered(0..20, b"order"), Synced);
    assert_eq!(applied(&read_all(&feed), 8), numbered(0..20, b"order"));
}

#[test]
fn a_partition_that_missed_a_drop_hears_of_it_when_it_is_active_again() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(2).table(ORDERS)).unwrap();
    let mut rows = numbered(0..20, b"old");
    put_in(&feed, ORDERS, &rows, Synced);
    feed.engine().set_role(1, Role::Replica).unwrap();
    feed.drop_table(ORDERS).unwrap();
    assert_eq!(feed.create_table(ORDERS).unwrap(), 9);
    rows.retain(|key, _| partition_of(key, 2) == 1);
    assert_eq!(plain_rows(feed.database(), ORDERS), rows);

    let feed = RedbFeed::attach(disk.after_crash().open(), options(2).verify(true)).unwrap();
    feed.engine().set_role(1, Role::Active).unwrap();
    put_in(&feed, ORDERS, &numbered(30..40, b"new"), Synced);
    assert_eq!(
        plain_rows(feed.database(), ORDERS),
        numbered(30..40, b"new")
    );
    let collections = feed.engine().partition(1).unwrap().info().collections;
    assert_eq!(collections, [(9, "orders".to_owned())]);
}

#[test]
fn verify_does_not_adopt_a_replica_afresh() {
    let db = Arc::new(Disk::default().open());
    let feed = RedbFeed::attach(Arc::clone(&db), options(2)).unwrap();
    put(&feed, &numbered(0..20, b"value"), Synced);
    feed.engine().set_role(1, Role::Replica).unwrap();
    drop(feed);
    plain_put(&db, USERS, &numbered([0], b"around the feed"));

    let refused = RedbFeed::attach(Arc::clone(&db), options(2).verify(true));
    assert!(matches!(refused, Err(AttachError::Diverged(1))));
    let feed = RedbFeed::attach(db, options(2)).unwrap();
    let role = feed.engine().partition(1).unwrap().info().role;
    assert_eq!(role, Some(Role::Replica));
}
