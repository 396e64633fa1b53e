//! Transactions that are committed synchronously, with `commit_with`.

use std::sync::mpsc;

use seqfeed::Durability::Synced;
use seqfeed::DurabilityLevel::{Majority, PersistOnMajority};
use seqfeed::{Edit, Metadata, PrepareError, Requirement, Role, Seqno, StageError, SyncWrite};

use super::link::Link;
use crate::support::adapter::PartitionRule::Delimiter;
use crate::support::adapter::{SyncCommitError, WriteError};
use crate::support::*;

/// Replaces user 0 with user 1, and writes more orders than one row of the journal holds.
fn transact(feed: &Attached) -> SyncWrite {
    let txn = feed.begin_write().unwrap();
    {
        let mut users = txn.open_table(USERS).unwrap();
        users.remove(&key(0)).unwrap();
        users.insert(&key(1), b"replaced").unwrap();
        users.insert(&key(1), b"new").unwrap();
        let mut orders = txn.open_table(ORDERS).unwrap();
        for (key, value) in new_orders() {
            orders.insert(&key, &value).unwrap();
        }
    }
    let requirement = Requirement::new(PersistOnMajority, None);
    txn.commit_with(requirement).unwrap()
}

fn new_orders() -> Rows {
    numbered(0..1000, &[7; 100])
}

fn tables(feed: &Attached) -> [Rows; 2] {
    [USERS, ORDERS].map(|table| plain_rows(feed.database(), table))
}

fn before() -> [Rows; 2] {
    [numbered([0], b"old"), Rows::new()]
}

fn after() -> [Rows; 2] {
    [numbered([1], b"new"), new_orders()]
}

fn leader() -> Attached {
    let feed = fresh(options(1).table(ORDERS));
    put(&feed, &before()[0], Synced);
    set_all_nodes(&feed, &["a", "b"]);
    feed
}

#[test]
fn it_changes_nothing_until_a_majority_has_it_and_then_every_table() {
    let (active, replica) = (leader(), fresh(replica_options(1)));
    let mut write = transact(&active);
    assert_eq!((tables(&active), write.outcome()), (before(), None));
    assert_eq!(read_all(&active).len(), 1);
    let txn = active.begin_write().unwrap();
    let refused = txn.open_table(USERS).unwrap().insert(&key(1), b"").err();
    assert!(matches!(
        refused,
        Some(WriteError::Stage(StageError::SyncWriteInProgress))
    ));
    txn.abort();

    let mut link = Link::new(&active, &replica);
    link.run_until(|_| write.outcome().is_some());
    link.converge();
    let high = active.engine().partition(0).unwrap().high_seqno();
    assert_eq!(write.wait(), Ok(high));
    for feed in [&active, &replica] {
        let seen = read_all(feed);
        let fed = [0, id_of(feed, ORDERS)].map(|collection| applied(&seen, collection));
        assert_eq!([tables(feed), fed], [after(), after()]);
    }
}

#[test]
fn a_replica_that_has_only_its_prepares_commits_them_all_after_a_restart_and_a_promotion() {
    let (active, place) = (leader(), Place::default());
    set_all_nodes(&active, &["a", "c"]);
    let replica = Attached::attach(place.open(), replica_options(1)).unwrap();
    let _write = transact(&active);
    Link::new(&active, &replica).converge();

    let options = replica_options(1).verify(true);
    let replica = Attached::attach(crash(replica, &place), options).unwrap();
    put_in_role(&replica, Role::Active);
    assert_eq!(tables(&replica), before());
    replica.engine().commit_inherited(0).unwrap();
    assert_eq!(tables(&replica), after());
}

#[test]
fn one_that_cannot_be_replicated_as_a_whole_is_refused_and_writes_nothing() {
    let feed = fresh(options(4).partition_by(Delimiter(b'/')));
    let try_commit = |keys: &[Vec<u8>], has_note: bool| {
        let txn = feed.begin_write().unwrap();
        for key in keys {
            txn.open_table(USERS).unwrap().insert(key, b"").unwrap();
        }
        if has_note {
            let mut notes = txn.open_unfed_table(NOTES).unwrap();
            notes.insert(&b"note"[..], &b""[..]).unwrap();
        }
        txn.commit_with(Majority)
    };
    let related = Vec::from_iter((0..4097).map(|item| format!("o/{item}").into_bytes()));
    assert!(matches!(
        try_commit(&related[..2], false),
        Err(SyncCommitError::Prepare(PrepareError::Impossible))
    ));
    set_all_nodes(&feed, &["a"]);
    assert!(matches!(
        try_commit(&Vec::from_iter((0..20).map(key)), false),
        Err(SyncCommitError::ManyPartitions { first, second, .. }) if first != second
    ));
    assert!(matches!(
        try_commit(&related[..2], true),
        Err(SyncCommitError::Unfed(table)) if table == "notes"
    ));
    assert!(matches!(
        try_commit(&related, false),
        Err(SyncCommitError::Prepare(PrepareError::TransactionTooLarge))
    ));
    assert_eq!(committed(try_commit(&[], false).unwrap()), Seqno::ZERO);
    assert_eq!(plain_rows(feed.database(), USERS), Rows::new());
    assert!(!has_table(feed.database(), NOTES));

    // No seqno has been used.
    let write = try_commit(&related[..20], false).unwrap();
    assert_eq!(committed(write), Seqno(40));
}

#[test]
fn its_edits_keep_their_metadata() {
    let feed = fresh(options(1));
    set_all_nodes(&feed, &["a"]);
    let mut metadata = Metadata::default();
    (metadata.cas, metadata.flags) = (77, 5);
    let txn = feed.begin_write().unwrap();
    for key in [b"x", b"y"] {
        let edit = Edit::put(key, b"v").with_metadata(metadata);
        txn.open_table(USERS).unwrap().apply(edit).unwrap();
    }
    committed(txn.commit_with(PersistOnMajority).unwrap());
    let seen = Vec::from_iter(read_all(&feed).into_iter().map(|seen| seen.metadata));
    assert_eq!(seen, [metadata; 2]);
}

#[test]
fn increments_from_several_threads_lose_no_update() {
    let feed = fresh(options(1));
    set_all_nodes(&feed, &["a"]);
    put(&feed, &numbered([0, 1], &[0]), Synced);
    let increment = || {
        let txn = feed.begin_write().unwrap();
        for key in [0, 1].map(key) {
            let mut users = txn.open_table(USERS).unwrap();
            let value = vec![value_in(&users, &key).unwrap()[0] + 1];
            match users.insert(&key, &value).err() {
                Some(WriteError::Stage(StageError::SyncWriteInProgress)) => return false,
                other => assert!(other.is_none(), "{other:?}"),
            }
        }
        committed(txn.commit_with(Majority).unwrap());
        true
    };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..10).for_each(|_| until(increment)));
        }
    });
    assert_eq!(plain_rows(feed.database(), USERS), numbered([0, 1], &[30]));
}

#[test]
fn a_transaction_waits_for_the_closure_of_without_views() {
    let feed = fresh(options(1));
    let (events, log) = mpsc::channel();
    std::thread::scope(|scope| {
        feed.engine().without_views(|| {
            scope.spawn(|| {
                events.send("asks").unwrap();
                let txn = feed.begin_write().unwrap();
                events.send("begins").unwrap();
                txn.abort();
            });
            assert_eq!(log.recv(), Ok("asks"));
            // This takes the map's own write lock, which the transaction must not hold as it waits.
            feed.compact().unwrap();
            events.send("returns").unwrap();
        });
    });
    assert_eq!(Vec::from_iter(log.try_iter()), ["returns", "begins"]);
}
