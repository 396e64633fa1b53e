//! A redb replica of a redb active, over DCP.

use redb::ReadableTableMetadata;
use seqfeed::Durability::Synced;
use seqfeed::stores::redb::RedbFeed;
use seqfeed::{DurabilityLevel, Edit, Op, Role, Seqno, Topology};

use crate::adapters::link::Link;
use crate::adapters::replicas::assert_same_rows;
use crate::disk::Disk;
use crate::support::*;

fn is_consistent(feed: &RedbFeed) -> bool {
    let txn = feed.database().begin_read().unwrap();
    feed.is_consistent(&txn, 0).unwrap()
}

fn user_count(feed: &RedbFeed) -> u64 {
    let txn = feed.database().begin_read().unwrap();
    txn.open_table(USERS).unwrap().len().unwrap()
}

#[test]
fn a_replica_converges_under_its_sources_ids_and_plain_redb_reads_it() {
    let directory = tempfile::tempdir().unwrap();
    let open = || redb::Database::create(directory.path().join("replica.redb")).unwrap();
    let active = fresh(options(4).table(ORDERS).table(NOTES));
    put(&active, &numbered(0..100, b"user"), Synced);
    put_in(&active, ORDERS, &numbered(0..50, &[1; 3000]), Synced);

    let replica = RedbFeed::attach(open(), replica_options(4).table(NOTES)).unwrap();
    let mut link = Link::new(&active, &replica);
    link.converge();
    remove(&active, 0..10, Synced);
    put_in(&active, NOTES, &numbered(0..30, b"note"), Synced);
    link.converge();
    let ids = ["orders", "notes"].map(|name| replica.collection(name));
    assert_eq!(
        ids,
        [ORDERS, NOTES].map(|table| Some(id_of(&active, table)))
    );
    drop(link);
    replica.close().unwrap();

    let db = open();
    for table in [USERS, ORDERS, NOTES] {
        assert!(plain_rows(&db, table) == plain_rows(active.database(), table));
    }
    let replica = RedbFeed::attach(db, replica_options(4).verify(true)).unwrap();
    assert!(
        applied(&read_all(&replica), id_of(&active, ORDERS))
            == plain_rows(active.database(), ORDERS)
    );
}

#[test]
fn a_crash_in_mid_snapshot_shows_as_such_and_the_replica_resumes() {
    let source = Disk::default();
    let active = RedbFeed::attach(source.open(), options(1)).unwrap();
    put(&active, &numbered(10_000..17_000, b""), Synced);
    remove(&active, 10_000..17_000, Synced);
    put(&active, &numbered(0..6000, &[1; 900]), Synced);
    // Reopened, it sends one snapshot, which starts with tombstones.
    active.close().unwrap();
    let active = RedbFeed::attach(source.open(), options(1)).unwrap();

    let disk = Disk::default();
    let replica = RedbFeed::attach(disk.open(), replica_options(1).keep_tombstones(0)).unwrap();
    assert!(is_consistent(&replica));
    let mut link = Link::new(&active, &replica);
    link.allowance = 5_700_000;
    // Enough for a flush, which finds more tombstones than keys, and none of them durable.
    link.run_until(|_| user_count(&replica) >= 5000);
    drop(link);
    replica.sync().unwrap();

    let options = replica_options(1).verify(true);
    let replica = RedbFeed::attach(disk.after_crash().open(), options).unwrap();
    let partial = replica.database().begin_read().unwrap();
    assert!(user_count(&replica) >= 5000);
    let mut link = Link::new(&active, &replica);
    // Too little to start again.
    link.allowance = 1_500_000;
    link.converge();
    assert!(is_consistent(&replica));
    assert!(!replica.is_consistent(&partial, 0).unwrap());
    assert_same_rows(&active, &replica, &[USERS]);
    let seen = read_all(&replica);
    let tombstones = seen.iter().filter(|change| change.op == Op::Delete);
    assert_eq!(tombstones.count(), 7000);
}

#[test]
fn a_persisted_synchronous_write_survives_the_active_and_a_crash_of_the_replica() {
    let (active, disk) = (fresh(options(1)), Disk::default());
    let replica = RedbFeed::attach(disk.open(), replica_options(1)).unwrap();
    let topology = Topology::new(["a", "b"]).unwrap();
    active.engine().set_topology(0, topology).unwrap();
    let (edit, level) = (Edit::put(b"k", b"v"), DurabilityLevel::PersistOnMajority);
    let mut write = active.engine().prepare(0, edit, level).unwrap();
    let mut link = Link::new(&active, &replica);
    link.run_until(|_| write.outcome().is_some());
    let crashed = disk.after_crash();
    assert_eq!(write.wait(), Ok(Seqno(2)));
    link.converge();
    assert_eq!(user_count(&replica), 1);

    let heir = RedbFeed::attach(crashed.open(), replica_options(1).verify(true)).unwrap();
    put_in_role(&heir, Role::Active);
    let alone = Topology::new(["b"]).unwrap();
    heir.engine().set_topology(0, alone).unwrap();
    until(|| user_count(&heir) == 1);
    assert_same_rows(&active, &heir, &[USERS]);
}

#[cfg(feature = "memory")]
#[test]
fn an_unannounced_collection_has_a_table_named_after_its_id_until_it_is_announced() {
    use seqfeed::stores::memory::MemoryStore;
    use seqfeed::{Config, Engine, Metadata};

    let (store, replica) = (MemoryStore::new(), fresh(replica_options(1)));
    let active = Engine::open(store.clone(), Config::new()).unwrap();
    let (stand_in, rows) = (table("collection-30"), numbered([0], b"value"));
    let (mut metadata, key) = (Metadata::default(), key(0));
    metadata.collection = 30;
    let edit = Edit::put(&key, b"value").with_metadata(metadata);
    store
        .write(&active.partition(0).unwrap(), [edit], Synced)
        .unwrap();
    Link::new(&active, &replica).converge();
    assert_eq!(plain_rows(replica.database(), stand_in), rows);

    active.create_collection(30, "notes").unwrap();
    Link::new(&active, &replica).converge();
    assert_eq!(plain_rows(replica.database(), NOTES), rows);
    assert!(!has_table(replica.database(), stand_in));
    assert_eq!(replica.collection("notes"), Some(30));
}
