//! Synchronous writes that share a commit.

use seqfeed::DurabilityLevel::Majority;
use seqfeed::{Ambiguous, Edit, PrepareError, Seqno, StageError};

use crate::harness::*;

#[test]
fn each_write_of_a_group_gets_its_own_outcome() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    let mut prepares = source.engine.begin_prepares().unwrap();
    let mut add = |key: &str| prepares.add(0, Edit::put(key.as_bytes(), b"v"), Majority);
    let mut writes = ["x", "y"].map(|key| add(key).unwrap());
    assert!(matches!(
        add("x"),
        Err(PrepareError::Stage(StageError::SyncWriteInProgress))
    ));
    prepares.commit().unwrap();
    assert_eq!(source.info().open_prepares, 2);
    relay.settle();
    assert_eq!(
        writes.each_mut().map(|write| write.outcome()),
        [Some(Ok(Seqno(3))), Some(Ok(Seqno(4)))]
    );
    assert_eq!(
        [replica.get("x"), replica.get("y")],
        [Some("v".into()), Some("v".into())]
    );
}

#[test]
fn a_group_that_is_dropped_writes_nothing() {
    let node = Node::leading(["a"]);
    let mut prepares = node.engine.begin_prepares().unwrap();
    let mut write = prepares.add(0, Edit::put(b"k", b"v"), Majority).unwrap();
    drop(prepares);
    node.work();
    assert_eq!(write.outcome(), Some(Err(Ambiguous::Interrupted)));
    assert_eq!((node.high(), node.info().open_prepares), (0, 0));
    node.put("k", "plain");
    assert_eq!(node.high(), 1);
}

#[test]
fn the_limit_on_open_prepares_counts_those_in_the_group() {
    let node = Node::leading(["a", "b"]);
    let _open = node.prepare("first", "v", Majority);
    let mut prepares = node.engine.begin_prepares().unwrap();
    let mut add = |n: u32| prepares.add(0, Edit::put(&n.to_be_bytes(), b""), Majority);
    assert!((1..4096).all(|n| add(n).is_ok()));
    assert!(matches!(add(4096), Err(PrepareError::TooMany)));
    prepares.commit().unwrap();
    assert_eq!(node.info().open_prepares, 4096);
}

#[test]
fn inherited_prepares_can_be_committed_without_letting_a_new_write_through() {
    let (source, replica) = (Node::leading(["a", "b"]), Node::replica());
    let mut relay = Relay::following(&source, &replica);
    relay.up.held = true;
    let _write = source.prepare("k", "v", Majority);
    relay.settle();
    source.engine.commit_inherited(0).unwrap();
    assert_eq!(source.get("k"), None);
    assert!(replica.engine.commit_inherited(0).is_err());

    replica.engine.set_role(0, seqfeed::Role::Active).unwrap();
    replica.engine.commit_inherited(0).unwrap();
    assert_eq!(
        (replica.get("k"), replica.info().durable_seqno),
        (Some("v".into()), Seqno(2))
    );
    let refused = replica.engine.prepare(0, Edit::put(b"k", b"w"), Majority);
    assert!(matches!(refused, Err(PrepareError::Impossible)));
}
