//! A fjall replica, over DCP.

use seqfeed::Durability::Synced;
use seqfeed::dcp::{ConsumerEvent, StreamFailure};
use seqfeed::stores::fjall::{Conflict, FjallFeed};
use seqfeed::{DurabilityLevel, Edit, Seqno, StoreError, Topology, Unavailable};

use crate::link::Link;
use crate::support::*;

fn assert_same_rows(active: &FjallFeed, replica: &FjallFeed, tables: &[&str]) {
    for table in tables {
        let rows = plain_rows(active.database(), table);
        assert!(plain_rows(replica.database(), table) == rows, "{table}");
    }
}

/// Runs until the replica's store has failed a stream, and returns its reason.
fn refusal(active: &impl Feed, replica: &FjallFeed) -> Conflict {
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
fn a_table_that_is_dropped_and_created_again_keeps_only_its_new_rows() {
    let active = fresh(options(2).table(ORDERS).table(NOTES));
    let replica = fresh(replica_options(2));
    for table in [ORDERS, NOTES] {
        put_in(&active, table, &numbered(0..50, b"old"), Synced);
    }
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[ORDERS, NOTES]);

    active.drop_table(NOTES).unwrap();
    active.drop_table(ORDERS).unwrap();
    active.create_table(ORDERS).unwrap();
    put_in(&active, ORDERS, &numbered(40..60, b"new"), Synced);
    Link::new(&active, &replica).converge();
    assert!(!replica.database().keyspace_exists(NOTES));
    assert_eq!(replica.collection(ORDERS), Some(10));
    assert_same_rows(&active, &replica, &[ORDERS]);
}

#[test]
fn a_rollback_empties_the_replica_and_frees_its_ids() {
    let (lost, replica) = (fresh(options(1).table(NOTES)), fresh(replica_options(1)));
    put(&lost, &numbered(0..1500, b"lost"), Synced);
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
fn part_of_a_snapshot_shows_as_such_and_resumes_after_a_reopen() {
    let (source, folder) = (Folder::new(), Folder::new());
    put(
        &source.attach(options(1)),
        &numbered(0..1000, &[1; 900]),
        Synced,
    );
    // Reopened, it sends one snapshot.
    let (active, replica) = (source.attach(options(1)), folder.attach(replica_options(1)));
    let is_consistent = |feed: &FjallFeed| feed.is_consistent(&feed.snapshot(), 0).unwrap();
    let mut link = Link::new(&active, &replica);
    link.allowance = 700_000;
    link.run_until(|_| {
        keyspace(replica.database(), USERS)
            .contains_key(key(600))
            .unwrap()
    });
    drop(link);
    replica.close().unwrap();

    let replica = folder.attach(replica_options(1).verify(true));
    assert!(!is_consistent(&replica));
    let mut link = Link::new(&active, &replica);
    // Too little to start again.
    link.allowance = 500_000;
    link.converge();
    assert!(is_consistent(&replica));
    assert_same_rows(&active, &replica, &[USERS]);
}

#[test]
fn a_synchronous_write_waits_for_the_replicas_sync() {
    let (active, replica) = (fresh(options(1)), fresh(replica_options(1)));
    let topology = Topology::new(["a", "b"]).unwrap();
    active.engine().set_topology(0, topology).unwrap();
    let (edit, level) = (Edit::put(b"k", b"v"), DurabilityLevel::PersistOnMajority);
    let mut write = active.engine().prepare(0, edit, level).unwrap();
    assert!(write.outcome().is_none());
    let mut link = Link::new(&active, &replica);
    link.run_until(|_| write.outcome().is_some());
    assert!(replica.engine().partition(0).unwrap().durable_seqno() >= Seqno(1));
    assert_eq!(write.wait(), Ok(Seqno(2)));
    link.converge();
    assert_eq!(plain_rows(replica.database(), USERS).len(), 1);
}

#[test]
fn a_source_cannot_write_to_an_unfed_keyspace_of_the_replica() {
    let active = fresh(options(1).table(ORDERS).table(NOTES));
    let replica = fresh(replica_options(1));
    put_in(&active, NOTES, &numbered(0..5, b"theirs"), Synced);
    let private = numbered(0..5, b"private");
    plain_put(replica.database(), NOTES, &private);
    let reason = refusal(&active, &replica);
    assert!(matches!(reason, Conflict::NotFed { .. }), "{reason}");
    assert_eq!(plain_rows(replica.database(), NOTES), private);

    // The keyspace that the refused update had created is not then taken for the user's.
    let db = replica.database();
    db.delete_keyspace(keyspace(db, NOTES)).unwrap();
    let recovered = replica
        .engine()
        .partition(0)
        .unwrap()
        .wait_for_recovery(DEADLINE);
    assert!(matches!(recovered, Err(Unavailable::NotActive { .. })));
    Link::new(&active, &replica).converge();
    assert_same_rows(&active, &replica, &[ORDERS, NOTES]);
}

#[cfg(feature = "memory")]
#[test]
fn a_collection_that_is_named_after_its_changes_is_refused_and_keeps_its_rows() {
    use seqfeed::stores::memory::MemoryStore;
    use seqfeed::{Config, Engine, Metadata};

    struct Bare(Engine);

    impl Feed for Bare {
        fn engine(&self) -> &Engine {
            &self.0
        }
    }

    let (store, replica) = (MemoryStore::new(), fresh(replica_options(1)));
    let active = Bare(Engine::open(store.clone(), Config::new()).unwrap());
    let mut metadata = Metadata::default();
    metadata.collection = 8;
    let edit = Edit::put(b"k", b"v").with_metadata(metadata);
    store
        .write(&active.0.partition(0).unwrap(), [edit], Synced)
        .unwrap();
    Link::new(&active, &replica).converge();

    active.0.create_collection(8, ORDERS).unwrap();
    let reason = refusal(&active, &replica);
    assert!(matches!(reason, Conflict::IdTaken { .. }), "{reason}");
    assert_eq!(plain_rows(replica.database(), "collection-8").len(), 1);
}

#[cfg(feature = "redb")]
mod of_redb {
    use redb::{ReadableDatabase, ReadableTable, TableDefinition};
    use seqfeed::stores::redb::{Options, RedbFeed};
    use seqfeed::{Config, Engine, Request, Role};

    use super::*;

    impl Feed for RedbFeed {
        fn engine(&self) -> &Engine {
            self.engine()
        }
    }

    fn table(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
        TableDefinition::new(name)
    }

    fn redb_put(feed: &RedbFeed, name: &str, rows: &Rows) {
        let txn = feed.begin_write().unwrap();
        let mut table = txn.open_table(table(name)).unwrap();
        for (key, value) in rows {
            table.insert(key, value).unwrap();
        }
        drop(table);
        txn.commit().unwrap();
    }

    /// Their tables and their feeds agree, but for the empty key, which no keyspace holds.
    fn assert_alike(redb: &RedbFeed, fjall: &FjallFeed, tables: &[&str]) {
        let feeds = [read_all(redb), read_all(fjall)];
        for &name in tables {
            let stored = redb
                .database()
                .begin_read()
                .unwrap()
                .open_table(table(name))
                .unwrap();
            let rows = stored.iter().unwrap().map(Result::unwrap);
            let mut rows = Rows::from_iter(rows.map(|(k, v)| (k.value().into(), v.value().into())));
            let collection = redb.collection(name).unwrap();
            assert_eq!(fjall.collection(name), Some(collection));
            assert!(
                feeds.iter().all(|seen| applied(seen, collection) == rows),
                "{name}"
            );
            rows.remove(&Vec::new());
            assert!(plain_rows(fjall.database(), name) == rows, "{name}");
        }
    }

    #[test]
    fn a_redb_active_replicates_to_fjall_and_follows_it_after_a_promotion() {
        let folder = Folder::new();
        let db = redb::Database::create(folder.0.path().join("active.redb")).unwrap();
        let options = Options::new(Config::new().partitions(4));
        let redb = RedbFeed::attach(db, options.table(table(USERS)).table(table(ORDERS))).unwrap();
        redb_put(&redb, USERS, &numbered(0..100, b"user"));
        redb_put(&redb, ORDERS, &numbered(0..40, &[1; 3000]));
        let fjall = fresh(replica_options(4));
        let mut link = Link::new(&redb, &fjall);
        link.converge();
        redb_put(&redb, USERS, &Rows::from([(Vec::new(), b"empty".to_vec())]));
        link.converge();
        drop(link);
        assert_alike(&redb, &fjall, &[USERS, ORDERS]);

        // A reader of the old active moves to the new one, and misses nothing.
        let (_, positions) = read(&redb, Request::from_start());
        redb_put(&redb, ORDERS, &numbered(100..140, b"lost"));
        put_in_role(&redb, Role::Replica);
        put_in_role(&fjall, Role::Active);
        put_in(&fjall, ORDERS, &numbered(30..50, b"later"), Synced);
        remove(&fjall, 0..10, Synced);
        assert_eq!(fjall.create_table(NOTES).unwrap(), 9);
        put_in(&fjall, NOTES, &numbered(0..5, b"note"), Synced);
        let (seen, _) = read(&fjall, positions.into());
        assert_eq!(seen.len(), 35);
        assert_eq!(applied(&seen, 8), numbered(30..50, b"later"));

        Link::new(&fjall, &redb).converge();
        assert_alike(&redb, &fjall, &[USERS, ORDERS, NOTES]);
    }
}
