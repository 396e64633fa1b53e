//! Synchronous writes, which the engine itself commits to the file.

use seqfeed::Durability::Synced;
use seqfeed::stores::redb::{RedbFeed, TableError, WriteError};
use seqfeed::{
    CollectionError, DurabilityLevel, Edit, Metadata, Op, Request, Requirement, Role, Seqno,
    StageError, SyncWrite, Topology, partition_of,
};

use crate::disk::Disk;
use crate::support::*;

fn set_nodes(feed: &RedbFeed, nodes: &[&str]) {
    let topology = Topology::new(nodes.iter().copied()).unwrap();
    feed.engine().set_topology(0, topology).unwrap();
}

fn prepare(feed: &RedbFeed, collection: u32, edit: Edit<'_>) -> SyncWrite {
    let mut metadata = Metadata::default();
    metadata.collection = collection;
    let requirement = Requirement::new(DurabilityLevel::PersistOnMajority, None);
    let edit = edit.with_metadata(metadata);
    feed.engine().prepare(0, edit, requirement).unwrap()
}

#[test]
fn a_commit_goes_to_the_partition_given_whatever_the_hash_of_its_key() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(2).table(ORDERS)).unwrap();
    set_nodes(&feed, &["a"]);
    let key = (0..).map(key).find(|key| partition_of(key, 2) == 1);
    let (key, value) = (key.unwrap(), vec![7; 5000]);
    let seqno = committed(prepare(&feed, 8, Edit::put(&key, &value)));
    feed.close().unwrap();

    let feed = RedbFeed::attach(disk.open(), options(2).verify(true)).unwrap();
    let seen = read_all(&feed);
    assert_eq!(
        (seen.len(), seen[0].partition, seen[0].seqno),
        (1, 0, seqno)
    );
    assert_eq!(applied(&seen, 8), Rows::from([(key, value)]));
    assert_eq!(plain_rows(feed.database(), ORDERS), applied(&seen, 8));
}

#[test]
fn a_key_that_never_existed_gets_a_tombstone() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    set_nodes(&feed, &["a"]);
    committed(prepare(&feed, 0, Edit::delete(b"never")));
    feed.close().unwrap();

    let seen = read_all(&RedbFeed::attach(disk.open(), options(1).verify(true)).unwrap());
    assert_eq!((seen[0].op, &*seen[0].key), (Op::Delete, &b"never"[..]));
}

#[test]
fn a_prepare_stays_open_across_a_reopen_and_a_crash() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    set_nodes(&feed, &["a", "b"]);
    let prepared = prepare(&feed, 0, Edit::put(b"key", b"value")).prepared_seqno();
    feed.close().unwrap();
    let _reopened = RedbFeed::attach(disk.open(), options(1)).unwrap();

    let feed = RedbFeed::attach(disk.after_crash().open(), options(1).verify(true)).unwrap();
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
    let feed = RedbFeed::attach(Disk::default().open(), options(1).table(ORDERS)).unwrap();
    put_in(&feed, ORDERS, &numbered([0], b"old"), Synced);
    set_nodes(&feed, &["a", "b"]);
    let _open = [0, 1].map(|number| prepare(&feed, 8, Edit::put(&key(number), b"new")));

    let txn = feed.begin_write().unwrap();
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
    assert_eq!(orders.remove(&key(3)).unwrap(), None);
    assert_eq!(
        txn.open_table(USERS).unwrap().remove(&key(1)).unwrap(),
        None
    );
    drop(orders);
    txn.commit().unwrap();

    assert!(matches!(
        feed.drop_table(ORDERS),
        Err(TableError::Collection(
            CollectionError::SyncWriteInProgress(8)
        ))
    ));
    assert_eq!(
        plain_rows(feed.database(), ORDERS),
        numbered([0, 2], b"old")
    );
}

#[test]
fn deleting_a_partition_removes_its_prepares() {
    let feed = RedbFeed::attach(Disk::default().open(), options(1)).unwrap();
    set_nodes(&feed, &["a", "b"]);
    let _open = prepare(&feed, 0, Edit::put(b"key", b"value"));
    feed.engine().delete_partition(0).unwrap();
    let info = feed.engine().create_partition(0).unwrap().info();
    assert_eq!((info.open_prepares, info.high_seqno), (0, Seqno::ZERO));
}

#[test]
fn an_unannounced_collection_has_a_table_named_after_its_id_until_it_is_announced() {
    let feed = RedbFeed::attach(Disk::default().open(), options(1)).unwrap();
    let (stand_in, rows) = (Definition::new("collection-30"), numbered([0], b"value"));
    set_nodes(&feed, &["a"]);
    committed(prepare(&feed, 30, Edit::put(&key(0), b"value")));
    assert_eq!(plain_rows(feed.database(), stand_in), rows);

    feed.engine().create_collection(30, "notes").unwrap();
    assert_eq!(plain_rows(feed.database(), NOTES), rows);
    assert!(!has_table(feed.database(), stand_in));
    assert_eq!(feed.collection("notes"), Some(30));
}
