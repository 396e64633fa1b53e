//! Rows that do not belong in a replica's table: written around its feed, or meant for another table.

use redb::{Database, TableDefinition};
use seqfeed::dcp::{Disconnect, StreamFailure};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{Config, Role, Seqno};

use crate::link::Link;
use crate::node::*;

const THREE_KINDS: [(u32, Option<&str>); 3] = [(1, Some("changed")), (2, None), (900, Some("new"))];

/// Runs until the replica has the source's rows again.
fn mend<'a>(source: &'a Node, replica: &'a Node, is_stock: bool) -> Link<'a> {
    let (mut link, expected) = (Link::new(&source.feed, &replica.feed), source.read());
    link.is_stock = is_stock;
    link.run_until(|link| !link.rollbacks.is_empty() && replica.read() == expected);
    link.converge();
    replica.assert_equals(source);
    link
}

#[test]
fn rows_changed_between_two_attaches_are_fetched_again() {
    for has_new_write in [false, true] {
        let [source, replica] = pair(500);
        let replica = replica.reattach(THREE_KINDS);
        if has_new_write {
            put(&source.feed, [2, 3], "later");
        }
        let link = mend(&source, &replica, false);
        assert!(!link.has_started_over() && link.received_bytes < 4096);
    }
}

#[test]
fn with_a_stock_source_the_partition_is_copied_again() {
    let [source, replica] = pair(500);
    let replica = replica.reattach(THREE_KINDS);
    let link = mend(&source, &replica, true);
    assert!(link.has_started_over() && link.repair_requests == 0);
}

#[test]
fn with_too_many_keys_the_partition_is_copied_again() {
    let [source, replica] = pair(5000);
    let replica = replica.reattach((0..4500).map(|number| (number, Some("changed"))));
    let link = mend(&source, &replica, false);
    assert!(link.has_started_over() && link.repair_requests == 0);
}

#[test]
fn more_new_rows_than_the_engine_remembers_are_all_removed() {
    let [source, replica] = pair(100);
    let replica = replica.reattach((1000..6000).map(|number| (number, Some("new"))));
    assert!(mend(&source, &replica, false).has_started_over());
}

#[test]
fn a_new_row_is_removed_from_a_collection_whose_id_is_not_from_its_name() {
    let [source, replica] = pair(100);
    source.feed.engine().create_collection(8, "notes").unwrap();
    put_with_metadata(&source, NOTES, 1, "note");
    Link::new(&source.feed, &replica.feed).converge();
    assert_eq!(replica.feed.collection("notes"), Some(8));
    let replica = replica.reattach_in(NOTES, [(900, Some("new"))]);
    let mut link = Link::new(&source.feed, &replica.feed);
    link.is_stock = true;
    link.run_until(Link::has_started_over);
    link.converge();
    assert_eq!(replica.read_in(NOTES), source.read_in(NOTES));
}

#[test]
fn a_promoted_replica_feeds_its_stale_rows_and_does_not_fetch_them_later() {
    let [source, replica] = pair(500);
    let replica = replica.reattach(THREE_KINDS);
    Link::new(&source.feed, &replica.feed).run_until(|link| link.repair_requests == 1);
    let rows = replica.read();
    fail_over(&source.feed, &replica.feed);
    until(|| info(&replica.feed).high_seqno == Seqno(503));
    Link::new(&replica.feed, &source.feed).converge();
    assert!(source.read() == rows && replica.read() == rows);

    fail_over(&replica.feed, &source.feed);
    let mut link = Link::new(&source.feed, &replica.feed);
    link.converge();
    assert!(link.repair_requests == 0 && link.rollbacks.is_empty());
    replica.assert_equals(&source);
}

#[test]
fn a_first_table_that_the_source_creates_later_is_compared_too() {
    for name in ["users", "orders"] {
        let (folder, replica) = (tempfile::tempdir().unwrap(), Node::new(Role::Replica));
        let database = Database::create(folder.path().join("db")).unwrap();
        let source = RedbFeed::attach(database, Options::new(Config::new().partitions(1))).unwrap();
        let mut link = Link::new(&source, &replica.feed);
        link.converge();
        let table = TableDefinition::<&[u8], &[u8]>::new(name);
        assert_eq!(source.create_table(table).unwrap(), 0);
        let txn = source.begin_write().unwrap();
        txn.open_table(table).unwrap().insert(b"k", b"v").unwrap();
        txn.commit().unwrap();
        if name == "users" {
            link.converge();
            assert_eq!(replica.read().0.len(), 1);
        } else {
            let before = link.received_bytes;
            assert_eq!(link.run_to_disconnect(), Disconnect::OtherDefaultCollection);
            assert_eq!(link.received_bytes, before);
        }
    }
}

#[test]
fn a_source_with_another_first_table_is_refused() {
    let source = Node::new(Role::Active);
    put(&source.feed, 0..10, "user");
    let (folder, orders) = (tempfile::tempdir().unwrap(), TableDefinition::new("orders"));
    let replica = Node::open(folder, Role::Replica, orders);
    let mut link = Link::new(&source.feed, &replica.feed);
    link.run_until(|link| {
        !link.failures.is_empty() || info(&replica.feed).high_seqno > Seqno::ZERO
    });
    let strays = replica.read_in(orders).0.len();
    assert_eq!(strays, 0, "rows of users are in orders");
    let StreamFailure::OtherDefaultCollection { ours, theirs, .. } = &link.failures[0] else {
        panic!("{:?}", link.failures);
    };
    assert_eq!((&**ours, &**theirs), ("orders", "users"));
    assert!(link.starts.is_empty());
    assert_eq!(info(&replica.feed).high_seqno, Seqno::ZERO);
}
