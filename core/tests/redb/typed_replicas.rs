//! Replicas of typed tables.

use redb::{ReadableTable, ReadableTableMetadata, TableDefinition};
use seqfeed::dcp::{Disconnect, SchemaMismatch};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Role};

use crate::adapters::link::Link;
use crate::disk::Disk;
use crate::support::*;
use crate::typed::*;

fn replica_of(partitions: u16) -> Options {
    Options::new(Config::new().partitions(partitions).role(Role::Replica))
}

fn stored_names(feed: &RedbFeed) -> Names {
    names_in(&read_point(feed).open_table(NAMES).unwrap())
}

#[test]
fn a_replica_gets_typed_tables_and_rolls_them_back() {
    let (old, new) = (
        fresh(named(2)),
        fresh(replica_of(2).table(NAMES).table(ITEMS)),
    );
    put_names(&old, &names(0..600, "shared"));
    let mut link = Link::new(&old, &new);
    link.converge();
    old.create_table(ITEMS).unwrap();
    let txn = old.begin_write().unwrap();
    let mut items = txn.open_table(ITEMS).unwrap();
    for key in [("b", 1), ("b", -1), ("aa", 256), ("", 0)] {
        items.insert(key, vec![true]).unwrap();
    }
    drop(items);
    txn.commit().unwrap();
    link.converge();
    drop(link);
    let items = read_point(&new).open_table(ITEMS).unwrap();
    let numbers = items.iter().unwrap().map(|row| row.unwrap().0.value().1);
    assert_eq!(Vec::from_iter(numbers), [0, 256, -1, 1]);
    drop(items);

    put_names(&old, &names(590..610, "lost"));
    put_in_role(&old, Role::Replica);
    put_in_role(&new, Role::Active);
    put_names(&new, &names(600..605, "later"));
    new.drop_table(ITEMS).unwrap();
    Link::new(&new, &old).converge();
    let expected = Names::from_iter(
        names(0..600, "shared")
            .into_iter()
            .chain(names(600..605, "later")),
    );
    assert!(stored_names(&old) == expected && names_fed(&old) == expected);
    assert!(!has_table(old.database(), table("items")));
}

#[test]
fn a_replica_that_lacks_the_types_of_its_source_is_refused() {
    let source = fresh(options(1).table(NAMES).table(ORDERS));
    put_names(&source, &names(0..5, "name"));
    // These have the same widths, so nothing in the rows would tell.
    let signed = TableDefinition::<i64, &str>::new("names");
    let orders = TableDefinition::<&str, &str>::new("orders");
    let (bytes, base) = ("<&[u8], &[u8]>", || replica_options(1));
    for (options, expected) in [
        (base(), ["names", bytes, "<u64, &str>"]),
        (
            base().table(signed),
            ["names", "<i64, &str>", "<u64, &str>"],
        ),
        (
            base().table(NAMES).table(orders),
            ["orders", "<&str, &str>", bytes],
        ),
    ] {
        let replica = fresh(options);
        let SchemaMismatch::Types {
            table,
            ours,
            theirs,
            ..
        } = Link::new(&source, &replica).mismatch()
        else {
            panic!("the rules are the same");
        };
        assert_eq!([table, ours, theirs], expected);
        assert_eq!(replica.engine().partition(0).unwrap().high_seqno().0, 0);
    }
}

#[test]
fn a_typed_table_that_the_source_creates_later_never_reaches_a_replica_that_lacks_it() {
    let (source, replica) = (fresh(options(1)), fresh(replica_options(1)));
    let mut link = Link::new(&source, &replica);
    source.create_table(ORDERS).unwrap();
    link.converge();
    source.create_table(NAMES).unwrap();
    put_names(&source, &names(0..5, "name"));
    assert_eq!(link.disconnect(), Disconnect::OtherTypes);
    let mismatch = Link::new(&source, &replica).mismatch();
    assert!(
        mismatch.to_string().contains("table \"names\""),
        "{mismatch}"
    );
    assert!(!has_table(replica.database(), table("names")));
}

/// A store of the host's own has no types to compare, and sends whatever it holds.
#[cfg(feature = "memory")]
#[test]
fn bytes_of_other_types_fail_the_stream_and_leave_the_table_whole() {
    use seqfeed::stores::memory::MemoryStore;
    use seqfeed::stores::redb::Conflict;
    use seqfeed::{Durability, Edit, Engine};

    fn check<K: redb::Key + 'static, V: redb::Value + 'static>(
        table: TableDefinition<'_, K, V>,
        valid: Edit<'_>,
        invalid: Edit<'_>,
    ) {
        let store = MemoryStore::new();
        let source = Engine::open(store.clone(), Config::new().partitions(1)).unwrap();
        let write = |edit| store.write(&source.partition(0).unwrap(), [edit], Durability::Synced);
        let replica = fresh(replica_of(1).table(table));
        let mut link = Link::new(&source, &replica);
        write(valid).unwrap();
        link.converge();
        write(invalid).unwrap();
        let reason: Conflict = link.refusal();
        assert!(matches!(reason, Conflict::InvalidRow(row) if row.key == invalid.key()));
        assert_eq!(
            read_point(&replica)
                .open_table(table)
                .unwrap()
                .len()
                .unwrap(),
            1
        );
    }

    let name = Edit::put(&[1; 8], b"ada");
    check(NAMES, name, Edit::put(&[1; 9], b""));
    check(NAMES, name, Edit::put(&[1; 8], b"\xff"));
    check(NAMES, name, Edit::delete(b"1"));
    let item = Edit::put(b"\x01a\0\0\0\0", &[1, 1]);
    check(ITEMS, item, Edit::put(b"\x09a\0\0\0\0", &[0]));
    check(ITEMS, item, Edit::put(item.key(), &[0xff; 5]));
    check(WORDS, Edit::put(b"ada", b""), Edit::put(b"\xff", b""));
    check(WORDS, Edit::put(b"ada", b""), Edit::put(b"alan", b"1"));
}

#[test]
fn a_replica_that_was_refused_for_its_types_follows_once_it_is_attached_with_its_sources() {
    let signed = TableDefinition::<i64, &str>::new("names");
    let orders = TableDefinition::<&str, &str>::new("orders");
    let (first, second) = (|| replica_of(2), || replica_options(2));
    for (source, wrong, right) in [
        (named(2), first().table(signed), first().table(NAMES)),
        (
            named(2),
            first().table(table("names")),
            first().table(NAMES),
        ),
        (
            options(2).table(NAMES),
            second().table(signed),
            second().table(NAMES),
        ),
        (
            named(2).table(ORDERS),
            first().table(NAMES).table(orders),
            first().table(NAMES),
        ),
    ] {
        let (source, disk) = (fresh(source), Disk::default());
        put_names(&source, &names(0..5, "name"));
        let replica = RedbFeed::attach(disk.open(), wrong.clone()).unwrap();
        Link::new(&source, &replica).mismatch();
        replica.close().unwrap();

        let replica = RedbFeed::attach(disk.open(), right).unwrap();
        Link::new(&source, &replica).converge();
        assert_eq!(stored_names(&replica), names(0..5, "name"));
        // A table that has been used keeps its types, even with no rows left.
        let txn = source.begin_write().unwrap();
        txn.open_table(NAMES).unwrap().retain(|_, _| false).unwrap();
        txn.commit().unwrap();
        Link::new(&source, &replica).converge();
        replica.close().unwrap();
        let error = RedbFeed::attach(disk.open(), wrong).unwrap_err();
        assert!(error.to_string().contains("types"), "{error}");
    }
}

#[cfg(feature = "memory")]
#[test]
fn a_replica_on_a_store_of_its_own_takes_any_types() {
    let source = fresh(named(1));
    put_names(&source, &names(0..5, "name"));
    let config = Config::new().partitions(1).role(Role::Replica);
    let replica =
        seqfeed::Engine::open(seqfeed::stores::memory::MemoryStore::new(), config).unwrap();
    Link::new(&source, &replica).converge();
    assert_eq!(read_all(&replica).len(), 5);
}
