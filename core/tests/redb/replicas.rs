//! A redb replica of a redb active, over DCP.

use redb::{ReadableDatabase, ReadableTableMetadata};
use seqfeed::Durability::Synced;
use seqfeed::dcp::{ConsumerEvent, StreamFailure};
use seqfeed::stores::redb::{Conflict, Options, RedbFeed};
use seqfeed::{DurabilityLevel, Edit, Op, Request, Role, Seqno, StoreError, Topology};

use crate::disk::Disk;
use crate::link::Link;
use crate::support::*;

fn fresh(options: Options) -> RedbFeed {
    RedbFeed::attach(Disk::default().open(), options).unwrap()
}

fn assert_same_rows(active: &RedbFeed, replica: &RedbFeed, tables: &[Definition]) {
    for &table in tables {
        let rows = plain_rows(active.database(), table);
        assert!(plain_rows(replica.database(), table) == rows, "{table}");
    }
}

fn is_consistent(feed: &RedbFeed) -> bool {
    let txn = feed.database().begin_read().unwrap();
    feed.is_consistent(&txn, 0).unwrap()
}

fn user_count(feed: &RedbFeed) -> u64 {
    let txn = feed.database().begin_read().unwrap();
    txn.open_table(USERS).unwrap().len().unwrap()
}

/// Runs until the replica's store has failed a stream, and returns its reason.
fn refusal(active: &RedbFeed, replica: &RedbFeed) -> Conflict {
    let conflict = |event: &ConsumerEvent| match event {
        ConsumerEvent::StreamFailed {
            cause: StreamFailure::Store(StoreError::Failed(cause)),
            ..
        } => cause.downcast_ref::<Conflict>().cloned(),
        _ => None,
    };
    let mut link = Link::new(active, replica);
    link.run_until(|link| link.events.iter().find_map(conflict).is_some());
    link.events.iter().find_map(conflict).unwrap()
}

#[test]
fn a_replica_converges_under_its_sources_ids_and_plain_redb_reads_it() {
    let directory = tempfile::tempdir().unwrap();
    let open = || redb::Database::create(directory.path().join("replica.redb")).unwrap();
    let active = fresh(options(4).table(ORDERS).table(NOTES));
    put(&active, &numbered(0..100, b"user"), Synced);
    put_in(&active, ORDERS, &numbered(0..50, &[1; 3000]), Synced);

    // On its own, it would have made the notes collection 8.
    let replica = RedbFeed::attach(open(), replica_options(4).table(NOTES)).unwrap();
    let mut link = Link::new(&active, &replica);
    link.converge();
    remove(&active, 0..10, Synced);
    put_in(&active, NOTES, &numbered(0..30, b"note"), Synced);
    link.converge();
    let ids = ["orders", "notes"].map(|name| replica.collection(name));
    assert_eq!(ids, [Some(8), Some(9)]);
    drop(link);
    replica.close().unwrap();

    let db = open();
    for table in [USERS, ORDERS, NOTES] {
        assert!(plain_rows(&db, table) == plain_rows(active.database(), table));
    }
    let replica = RedbFeed::attach(db, replica_options(4).verify(true)).unwrap();
    assert!(applied(&read_all(&replica), 8) == plain_rows(active.database(), ORDERS));
}

#[test]
fn a_dropped_table_goes_from_the_replica_and_can_come_back() {
    let active = fresh(options(4).table(ORDERS).table(NOTES));
    let replica = fresh(replica_options(4));
    for table in [ORDERS, NOTES] {
        put_in(&active, table, &numbered(0..50, b"old"), Synced);
    }
    Link::new(&active, &replica).converge();

    active.drop_table(NOTES).unwrap();
    active.drop_table(ORDERS).unwrap();
    active.create_table(ORDERS).unwrap();
    put_in(&active, ORDERS, &numbered(40..60, b"new"), Synced);
    Link::new(&active, &replica).converge();
    assert!(!has_table(replica.database(), NOTES));
    assert_eq!(replica.collection("orders"), Some(10));
    assert_eq!(
        plain_rows(replica.database(), ORDERS),
        numbered(40..60, b"new")
    );
}

#[test]
fn a_rollback_empties_the_replica_and_frees_its_ids() {
    let (lost, replica) = (fresh(options(1).table(NOTES)), fresh(replica_options(1)));
    put(&lost, &numbered(0..50, b"lost"), Synced);
    put_in(&lost, NOTES, &numbered(0..50, b"lost"), Synced);
    Link::new(&lost, &replica).converge();

    let active = fresh(options(1).table(ORDERS).table(NOTES));
    put(&active, &numbered(40..60, b"user"), Synced);
    put_in(&active, ORDERS, &numbered(0..5, b"order"), Synced);
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[USERS, ORDERS, NOTES]);
    assert_eq!(read_all(&replica).len(), 25);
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
    // Enough for a fold, which finds more tombstones than keys, and none of them durable.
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

#[test]
fn a_promoted_replica_takes_writes_and_the_old_active_follows_it() {
    let (old, new) = (fresh(options(4).table(ORDERS)), fresh(replica_options(4)));
    put_in(&old, ORDERS, &numbered(0..40, b"shared"), Synced);
    Link::new(&old, &new).converge();
    put_in(&old, ORDERS, &numbered(100..140, b"lost"), Synced);

    put_in_role(&old, Role::Replica);
    put_in_role(&new, Role::Active);
    let (_, positions) = read(&new, Request::from_start());
    put_in(&new, ORDERS, &numbered(30..50, b"later"), Synced);
    assert_eq!(new.create_table(NOTES).unwrap(), 9);
    let (seen, _) = read(&new, positions.into());
    assert_eq!(applied(&seen, 8), numbered(30..50, b"later"));

    Link::new(&new, &old).converge();
    assert_same_rows(&new, &old, &[USERS, ORDERS, NOTES]);
}

#[test]
fn a_source_cannot_write_to_an_unfed_table_of_the_replica() {
    let (active, replica) = (fresh(options(1).table(NOTES)), fresh(replica_options(1)));
    put_in(&active, NOTES, &numbered(0..5, b"theirs"), Synced);
    let private = numbered(0..5, b"private");
    plain_put(replica.database(), NOTES, &private);
    let reason = refusal(&active, &replica);
    assert!(matches!(reason, Conflict::NotFed { .. }), "{reason}");
    assert_eq!(plain_rows(replica.database(), NOTES), private);
}

#[test]
fn an_id_that_an_active_partition_holds_is_not_taken_for_the_sources() {
    let (active, mixed) = (
        fresh(options(1).table(ORDERS)),
        fresh(options(2).table(NOTES)),
    );
    put_in(&active, ORDERS, &numbered(0..20, b"order"), Synced);
    mixed.engine().set_role(0, Role::Replica).unwrap();
    let reason = refusal(&active, &mixed);
    assert!(matches!(reason, Conflict::IdTaken { .. }), "{reason}");
    assert_eq!(plain_rows(mixed.database(), NOTES), Rows::new());
}
