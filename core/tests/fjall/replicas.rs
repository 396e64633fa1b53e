//! A fjall replica, over DCP.

use seqfeed::Durability::Synced;
use seqfeed::{DurabilityLevel, Edit, Seqno, Topology};

use crate::adapters::link::Link;
use crate::adapters::replicas::assert_same_rows;
use crate::support::*;

#[test]
fn part_of_a_snapshot_shows_as_such_and_resumes_after_a_reopen() {
    let (source, folder) = (Folder::default(), Folder::default());
    put(
        &source.attach(options(1)),
        &numbered(0..1000, &[1; 900]),
        Synced,
    );
    // Reopened, it sends one snapshot.
    let (active, replica) = (source.attach(options(1)), folder.attach(replica_options(1)));
    let is_consistent = |feed: &Attached| feed.is_consistent(&feed.snapshot(), 0).unwrap();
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

#[cfg(feature = "memory")]
#[test]
fn a_collection_that_is_named_after_its_changes_is_refused_and_keeps_its_rows() {
    use seqfeed::stores::fjall::Conflict;
    use seqfeed::stores::memory::MemoryStore;
    use seqfeed::{Config, Engine, Metadata};

    let (store, replica) = (MemoryStore::new(), fresh(replica_options(1)));
    let active = Engine::open(store.clone(), Config::new()).unwrap();
    let mut metadata = Metadata::default();
    metadata.collection = 8;
    let edit = Edit::put(b"k", b"v").with_metadata(metadata);
    store
        .write(&active.partition(0).unwrap(), [edit], Synced)
        .unwrap();
    Link::new(&active, &replica).converge();

    active.create_collection(8, ORDERS).unwrap();
    let reason: Conflict = Link::new(&active, &replica).refusal();
    assert!(matches!(reason, Conflict::IdTaken { .. }), "{reason}");
    assert_eq!(plain_rows(replica.database(), "collection-8").len(), 1);
}

#[cfg(feature = "redb")]
mod of_redb {
    use redb::{ReadableTable, TableDefinition};
    use seqfeed::stores::redb::{Options, RedbFeed};
    use seqfeed::{Config, Engine, Request, Role};

    use super::*;

    impl Feed for RedbFeed {
        fn engine(&self) -> &Engine {
            self.as_ref()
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
    fn assert_alike(redb: &RedbFeed, fjall: &Attached, tables: &[&str]) {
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
        let folder = Folder::default();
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
        fjall.create_table(NOTES).unwrap();
        put_in(&fjall, NOTES, &numbered(0..5, b"note"), Synced);
        let (seen, _) = read(&fjall, positions.into());
        assert_eq!(seen.len(), 35);
        assert_eq!(
            applied(&seen, id_of(&fjall, ORDERS)),
            numbered(30..50, b"later")
        );

        Link::new(&fjall, &redb).converge();
        assert_alike(&redb, &fjall, &[USERS, ORDERS, NOTES]);
    }
}
