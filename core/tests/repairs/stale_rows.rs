//! Rows that do not belong in a replica's table: written around its feed, or meant for another table.

use redb::TableDefinition;
use seqfeed::dcp::StreamFailure;
use seqfeed::{Role, Seqno};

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
fn a_source_with_another_first_table_is_refused() {
    let source = Node::new(Role::Active);
    put(&source.feed, 0..10, "user");
    let (folder, orders) = (tempfile::tempdir().unwrap(), TableDefinition::new("orders"));
    let replica = Node::open(folder, Role::Replica, orders);
    let mut link = Link::new(&source.feed, &replica.feed);
    link.run_until(|link| !link.failures.is_empty());
    let StreamFailure::OtherDefaultCollection { ours, theirs, .. } = &link.failures[0] else {
        panic!("{:?}", link.failures);
    };
    assert_eq!((&**ours, &**theirs), ("orders", "users"));
    assert!(link.starts.is_empty());
    assert_eq!(info(&replica.feed).high_seqno, Seqno::ZERO);
}
