//! Partitions that are not active take nothing from the host.

use seqfeed::Durability::Synced;
use seqfeed::{Role, Unavailable, partition_of};

use crate::support::adapter::{AttachError, TableError, WriteError};
use crate::support::*;

#[test]
fn a_write_to_a_replica_is_refused_and_the_transaction_goes_on() {
    let feed = fresh(options(2));
    feed.engine().set_role(1, Role::Replica).unwrap();
    let txn = feed.begin_write().unwrap();
    let mut written = Rows::new();
    for (key, value) in numbered(0..20, b"value") {
        let mut table = txn.open_table(USERS).unwrap();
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
    txn.commit().unwrap();
    assert_eq!(plain_rows(feed.database(), USERS), written);
}

#[test]
fn rows_are_never_adopted_into_a_replica() {
    let place = Place::default();
    let (db, rows) = (share(place.open()), numbered(0..20, b"value"));
    plain_put(&db, ORDERS, &rows);
    let refused = Attached::attach(db.clone(), replica_options(2).table(ORDERS));
    assert!(matches!(
        refused,
        Err(AttachError::Table(TableError::NotActive { .. }))
    ));

    let feed = Attached::attach(db, replica_options(2)).unwrap();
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
    let feed = fresh(replica_options(2).table(ORDERS));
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
    assert_eq!(
        applied(&read_all(&feed), id_of(&feed, ORDERS)),
        numbered(0..20, b"order")
    );
}

#[test]
fn a_partition_that_missed_a_drop_hears_of_it_when_it_is_active_again() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(2).table(ORDERS)).unwrap();
    let mut rows = numbered(0..20, b"old");
    put_in(&feed, ORDERS, &rows, Synced);
    feed.engine().set_role(1, Role::Replica).unwrap();
    let dropped = id_of(&feed, ORDERS);
    feed.drop_table(ORDERS).unwrap();
    let id = feed.create_table(ORDERS).unwrap();
    assert_ne!(id, dropped);
    rows.retain(|key, _| partition_of(key, 2) == 1);
    assert_eq!(plain_rows(feed.database(), ORDERS), rows);

    let feed = Attached::attach(crash(feed, &place), options(2).verify(true)).unwrap();
    feed.engine().set_role(1, Role::Active).unwrap();
    put_in(&feed, ORDERS, &numbered(30..40, b"new"), Synced);
    assert_eq!(
        plain_rows(feed.database(), ORDERS),
        numbered(30..40, b"new")
    );
    let collections = feed.engine().partition(1).unwrap().info().collections;
    assert_eq!(collections, [(id, "orders".to_owned())]);
}
