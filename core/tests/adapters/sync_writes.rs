//! Synchronous writes, which the engine itself commits to the file.

use seqfeed::Durability::Synced;
use seqfeed::{
    CollectionError, DurabilityLevel, Edit, Metadata, Op, Request, Requirement, Role, Seqno,
    StageError, SyncWrite, Topology, partition_of,
};

use crate::support::adapter::{TableError, WriteError};
use crate::support::*;

fn set_nodes(feed: &Attached, nodes: &[&str]) {
    let topology = Topology::new(nodes.iter().copied()).unwrap();
    feed.engine().set_topology(0, topology).unwrap();
}

fn prepare(feed: &Attached, collection: u32, edit: Edit<'_>) -> SyncWrite {
    let mut metadata = Metadata::default();
    metadata.collection = collection;
    let requirement = Requirement::new(DurabilityLevel::PersistOnMajority, None);
    let edit = edit.with_metadata(metadata);
    feed.engine().prepare(0, edit, requirement).unwrap()
}

#[test]
fn a_commit_goes_to_the_partition_given_whatever_the_hash_of_its_key() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(2).table(ORDERS)).unwrap();
    set_nodes(&feed, &["a"]);
    let key = (0..).map(key).find(|key| partition_of(key, 2) == 1);
    let (key, value) = (key.unwrap(), vec![7; 5000]);
    let seqno = committed(prepare(
        &feed,
        id_of(&feed, ORDERS),
        Edit::put(&key, &value),
    ));
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options(2).verify(true)).unwrap();
    let seen = read_all(&feed);
    assert_eq!(
        (seen.len(), seen[0].partition, seen[0].seqno),
        (1, 0, seqno)
    );
    assert_eq!(
        applied(&seen, id_of(&feed, ORDERS)),
        Rows::from([(key, value)])
    );
    assert_eq!(
        plain_rows(feed.database(), ORDERS),
        applied(&seen, id_of(&feed, ORDERS))
    );
}

#[test]
fn a_key_that_never_existed_gets_a_tombstone() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(1)).unwrap();
    set_nodes(&feed, &["a"]);
    committed(prepare(&feed, 0, Edit::delete(b"never")));
    feed.close().unwrap();

    let seen = read_all(&Attached::attach(place.open(), options(1).verify(true)).unwrap());
    assert_eq!((seen[0].op, &*seen[0].key), (Op::Delete, &b"never"[..]));
}

#[test]
fn a_prepare_stays_open_across_a_reopen_and_a_crash() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(1)).unwrap();
    set_nodes(&feed, &["a", "b"]);
    let prepared = prepare(&feed, 0, Edit::put(b"key", b"value")).prepared_seqno();
    feed.close().unwrap();
    let feed = Attached::attach(place.open(), options(1)).unwrap();

    let feed = Attached::attach(crash(feed, &place), options(1).verify(true)).unwrap();
    let info = feed.engine().partition(0).unwrap().info();
    assert!(info.unconfirmed);
    assert_eq!((info.open_prepares, info.high_seqno), (1, prepared));
    assert_eq!(plain_rows(feed.database(), USERS), Rows::new());

    feed.engine().set_role(0, Role::Active).unwrap();
    set_nodes(&feed, &["a"]);
    let request = Request::from_start().until(0, Seqno(prepared.0 + 1));
    let seen = drain(&mut feed.engine().subscribe(request).unwrap());
    assert_eq!(seen.len(), 1);
    assert_eq!(plain_rows(feed.database(), USERS), applied(&seen, 0));
}

#[test]
fn a_key_with_a_prepare_takes_no_write_whether_or_not_it_exists() {
    let feed = fresh(options(1).table(ORDERS));
    put_in(&feed, ORDERS, &numbered([0], b"old"), Synced);
    set_nodes(&feed, &["a", "b"]);
    let _open =
        [0, 1].map(|number| prepare(&feed, id_of(&feed, ORDERS), Edit::put(&key(number), b"new")));

    let txn = feed.begin_write().unwrap();
    {
        let mut orders = txn.open_table(ORDERS).unwrap();
        orders.insert(&key(2), b"old").unwrap();
        for key in [0, 1].map(key) {
            for refused in [orders.insert(&key, b"").err(), orders.remove(&key).err()] {
                assert!(matches!(
                    refused,
                    Some(WriteError::Stage(StageError::SyncWriteInProgress))
                ));
            }
        }
        assert!(orders.remove(&key(3)).unwrap().is_none());
        let mut users = txn.open_table(USERS).unwrap();
        assert!(users.remove(&key(1)).unwrap().is_none());
    }
    txn.commit().unwrap();

    assert!(matches!(
        feed.drop_table(ORDERS),
        Err(TableError::Collection(
            CollectionError::SyncWriteInProgress(id))) if id == id_of(&feed, ORDERS)
    ));
    assert_eq!(
        plain_rows(feed.database(), ORDERS),
        numbered([0, 2], b"old")
    );
}

#[test]
fn deleting_a_partition_removes_its_prepares() {
    let feed = fresh(options(1));
    set_nodes(&feed, &["a", "b"]);
    let _open = prepare(&feed, 0, Edit::put(b"key", b"value"));
    feed.engine().delete_partition(0).unwrap();
    let info = feed.engine().create_partition(0).unwrap().info();
    assert_eq!((info.open_prepares, info.high_seqno), (0, Seqno::ZERO));
}

#[test]
fn a_prepare_in_an_unannounced_collection_is_refused_and_changes_nothing() {
    let feed = fresh(options(1));
    set_nodes(&feed, &["a"]);
    let mut metadata = Metadata::default();
    metadata.collection = 30;
    let edit = Edit::put(b"key", b"value").with_metadata(metadata);
    assert!(
        feed.engine()
            .prepare(0, edit, DurabilityLevel::Majority)
            .is_err()
    );
    assert!(!has_table(feed.database(), table("collection-30")));
    assert_eq!(
        committed(prepare(&feed, 0, Edit::put(b"key", b"value"))),
        Seqno(2)
    );
}
