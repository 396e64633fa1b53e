//! Commits, aborts, and the life of a partition.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use redb::{ReadableTable, TableDefinition};
use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::redb::{RedbFeed, WriteError, WriteTransaction};
use seqfeed::{Event, Request, Seqno, Unavailable, partition_of};

use crate::disk::Disk;
use crate::support::*;

const COUNTERS: TableDefinition<&str, u64> = TableDefinition::new("counters");

#[test]
fn a_transaction_that_is_not_committed_leaves_no_trace_in_any_partition() {
    let endings: [fn(WriteTransaction<'_>); 3] = [
        |txn| txn.abort(),
        |txn| drop(txn),
        |txn| {
            // redb rolls back a transaction in which a predicate has panicked, and says so.
            let mut counters = txn.open_unfed_table(COUNTERS).unwrap();
            counters.insert("users", 40).unwrap();
            let retain = || counters.retain(|_, _| panic!("the host has a bug"));
            catch_unwind(AssertUnwindSafe(retain)).unwrap_err();
            drop(counters);
            assert!(matches!(txn.commit(), Err(WriteError::Poisoned)));
        },
    ];
    for end in endings {
        let feed = RedbFeed::attach(Disk::default().open(), options(4)).unwrap();
        let txn = feed.begin_write().unwrap();
        for number in 0..40 {
            let mut table = txn.open_table(USERS).unwrap();
            table.insert(&key(number), b"aborted").unwrap();
        }
        end(txn);

        let rows = numbered(100..140, b"committed");
        put(&feed, &rows, Synced);
        assert_eq!(applied(&read_all(&feed), 0), rows);
        assert_eq!(plain_rows(feed.database(), USERS), rows);
        let partitions = [0, 1, 2, 3].map(|id| feed.engine().partition(id).unwrap());
        assert!(partitions.iter().all(|p| p.info().failover_log.len() == 1));
        assert_eq!(partitions.iter().map(|p| p.high_seqno().0).sum::<u64>(), 40);
    }
}

#[test]
fn an_unfed_table_commits_with_the_rest_and_reaches_no_subscriber() {
    let feed = RedbFeed::attach(Disk::default().open(), options(1)).unwrap();
    let txn = feed.begin_write().unwrap();
    let mut counters = txn.open_unfed_table(COUNTERS).unwrap();
    let mut users = txn.open_table(USERS).unwrap();
    counters.insert("users", 1).unwrap();
    assert!(users.remove(&key(0)).unwrap().is_none());
    assert_eq!(users.last_seqno(), None);
    assert!(users.insert(&key(0), b"").unwrap().is_none());
    assert_eq!(users.last_seqno(), Some(Seqno(1)));
    drop((counters, users));
    txn.commit().unwrap();

    assert_eq!(read_all(&feed).len(), 1);
    let snapshot = feed.database().begin_read().unwrap();
    let counters = snapshot.open_table(COUNTERS).unwrap();
    assert_eq!(counters.get("users").unwrap().unwrap().value(), 1);
}

#[test]
fn a_live_subscriber_gets_all_that_racing_writers_commit() {
    let feed = RedbFeed::attach(Disk::default().open(), options(4)).unwrap();
    let mut subscription = feed.engine().subscribe(Request::from_start()).unwrap();
    let mut seen = Vec::new();
    thread::scope(|scope| {
        for (writer, durability) in [(0, Synced), (1, Buffered), (2, Buffered)] {
            let feed = &feed;
            scope.spawn(move || {
                for first in (writer * 1000..).step_by(5).take(200) {
                    put(feed, &numbered(first..first + 5, b"value"), durability);
                }
                feed.sync().unwrap();
            });
        }
        while seen.len() < 3000 {
            match next(&mut subscription) {
                Some(Event::Batch(batch)) => seen.extend(seen_in(&batch)),
                other => panic!("unexpected {other:?}"),
            }
        }
    });
    assert_eq!(applied(&seen, 0), numbered(0..3000, b"value"));
}

#[test]
fn a_deleted_partition_takes_its_rows_along_and_starts_again_from_zero() {
    let disk = Disk::default();
    let attach = || RedbFeed::attach(disk.open(), options(3).table(ORDERS).verify(true)).unwrap();
    plain_put(&disk.open(), ORDERS, &numbered(0..600, &[1; 100]));
    let feed = attach();
    put(&feed, &numbered(0..60, b"unflushed"), Buffered);
    let request = Request::from_start().include_buffered().partitions([1]);
    let (_, positions) = read(&feed, request);

    feed.engine().delete_partition(1).unwrap();
    feed.close().unwrap();
    let feed = attach();
    let elsewhere = |count| (0..count).filter(|&number| partition_of(&key(number), 3) != 1);
    let rows = [USERS, ORDERS].map(|table| plain_rows(feed.database(), table));
    assert_eq!(rows[0], numbered(elsewhere(60), b"unflushed"));
    assert_eq!(rows[1], numbered(elsewhere(600), &[1; 100]));
    let seen = read_all(&feed);
    assert_eq!(
        [applied(&seen, 0), applied(&seen, id_of(&feed, ORDERS))],
        rows
    );

    let inside = (0..)
        .map(key)
        .find(|key| partition_of(key, 3) == 1)
        .unwrap();
    let txn = feed.begin_write().unwrap();
    let refused = txn
        .open_table(USERS)
        .unwrap()
        .insert(&inside, b"early")
        .map(drop);
    let Err(WriteError::Unavailable(Unavailable::Absent { partition: 1, .. })) = refused else {
        panic!("unexpected {refused:?}");
    };
    txn.commit().unwrap();

    feed.engine().create_partition(1).unwrap();
    put(&feed, &[(inside.clone(), Vec::new())].into(), Synced);
    feed.close().unwrap();
    let feed = attach();
    assert_eq!(rollback_bound(&feed, positions), Seqno::ZERO);
    let (seen, _) = read(&feed, Request::from_start().partitions([1]));
    assert_eq!(seen.len(), 1);
    // The second table is announced first.
    assert_eq!((seen[0].seqno, &seen[0].key), (Seqno(2), &inside));
}
