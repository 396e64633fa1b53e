//! A disk that loses writes, or fails.

use seqfeed::Durability::{Buffered, Synced};
use seqfeed::stores::redb::{RedbFeed, WriteError};
use seqfeed::{Request, Role, Seqno, TryRecvError, Unavailable};

use crate::disk::Disk;
use crate::support::*;

#[test]
fn a_crash_rolls_back_only_the_reader_that_took_buffered_changes() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered(0..10, b"synced"), Synced);
    let mut careful = feed.engine().subscribe(Request::from_start()).unwrap();
    put(&feed, &numbered(5..15, b"lost"), Buffered);
    let (eager, eager_at) = read(&feed, Request::from_start().include_buffered());
    let durable = careful.batches().next().unwrap().unwrap();
    assert_eq!((eager.len(), durable.changes().count()), (20, 10));
    assert!(matches!(careful.try_recv(), Err(TryRecvError::Empty)));
    let careful_at = careful.positions();

    let feed = RedbFeed::attach(disk.after_crash().open(), options(1)).unwrap();
    let rows = plain_rows(feed.database(), USERS);
    assert_eq!(rows, numbered(0..10, b"synced"));
    put(&feed, &numbered(20..40, b"later"), Synced);
    assert_eq!(rollback_bound(&feed, eager_at), Seqno(10));
    let (seen, _) = read(&feed, careful_at.into());
    assert_eq!(applied(&seen, 0), numbered(20..40, b"later"));
}

#[test]
fn a_sync_or_a_synced_commit_makes_every_partition_durable() {
    let ways: [fn(&RedbFeed); 2] = [
        |feed| feed.sync().unwrap(),
        |feed| put(feed, &numbered([0], b"value"), Synced),
    ];
    for make_durable in ways {
        let (disk, rows) = (Disk::default(), numbered(0..100, b"value"));
        let feed = RedbFeed::attach(disk.open(), options(8)).unwrap();
        put(&feed, &rows, Buffered);
        let durable = || (0..8).map(|id| feed.engine().partition(id).unwrap().durable_seqno().0);
        assert_eq!(durable().sum::<u64>(), 0);

        make_durable(&feed);
        assert!(durable().sum::<u64>() >= 100);
        let feed = RedbFeed::attach(disk.after_crash().open(), options(8)).unwrap();
        assert_eq!(applied(&read_all(&feed), 0), rows);
    }
}

#[test]
fn a_failed_commit_fences_all_its_partitions_and_publishes_nothing() {
    let (disk, rows) = (Disk::default(), numbered(0..40, b"before"));
    let feed = RedbFeed::attach(disk.open(), options(4)).unwrap();
    put(&feed, &rows, Synced);
    let (_, positions) = read(&feed, Request::from_start());

    let txn = feed.begin_write().unwrap();
    for key in rows.keys() {
        let mut table = txn.open_table(USERS).unwrap();
        table.insert(key, b"in doubt").unwrap();
    }
    disk.fail_syncs();
    assert!(matches!(txn.commit(), Err(WriteError::CommitInDoubt(_))));
    for position in positions.iter() {
        let partition = feed.engine().partition(position.partition()).unwrap();
        let outcome = partition.wait_for_recovery(DEADLINE);
        assert!(matches!(outcome, Err(Unavailable::Fenced { .. })));
        assert_eq!(partition.high_seqno(), position.seqno());
    }
    assert!(matches!(feed.begin_write(), Err(WriteError::File(_))));
    assert!(feed.close().is_err());

    let feed = RedbFeed::attach(disk.after_crash().open(), options(4)).unwrap();
    assert_eq!(read(&feed, positions.into()).0, []);
    assert_eq!(applied(&read_all(&feed), 0), rows);
}

#[test]
fn a_failure_in_mid_transaction_poisons_it() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open_uncached(), options(1)).unwrap();
    put(&feed, &numbered(0..1000, &[1; 100]), Synced);

    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(USERS).unwrap();
    table.insert(&key(0), b"staged").unwrap();
    disk.fail_reads();
    let failed = table.insert(&key(900), b"fails").map(drop);
    assert!(matches!(failed, Err(WriteError::File(_))), "{failed:?}");
    assert!(matches!(table.remove(&key(0)), Err(WriteError::Poisoned)));
    drop(table);
    assert!(matches!(txn.commit(), Err(WriteError::Poisoned)));

    let partition = feed.engine().partition(0).unwrap();
    partition.wait_for_recovery(DEADLINE).unwrap();
    assert_eq!(partition.high_seqno(), Seqno(1000));
}

#[test]
fn a_crash_straight_after_an_attach_keeps_the_new_branch() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered(0..10, b"value"), Synced);
    feed.close().unwrap();
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    let branches = feed.engine().partition(0).unwrap().info().failover_log;

    let feed = RedbFeed::attach(disk.after_crash().open(), options(1)).unwrap();
    let after = feed.engine().partition(0).unwrap().info().failover_log;
    assert_eq!(after[1..], branches);
}

/// An attach ends with a sync of its own. Here the saved state is the last write.
#[test]
fn a_crash_straight_after_a_promotion_keeps_the_new_branch() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), replica_options(1)).unwrap();
    put_in_role(&feed, Role::Active);
    let branches = feed.engine().partition(0).unwrap().info().failover_log;

    let feed = RedbFeed::attach(disk.after_crash().open(), replica_options(1)).unwrap();
    let partition = feed.engine().partition(0).unwrap();
    assert_eq!(partition.info().role, Some(Role::Active));
    assert_eq!(partition.info().failover_log[1..], branches);
}

#[test]
fn a_failed_sync_ends_the_streams_that_wait_for_it_and_no_others() {
    let disk = Disk::default();
    let feed = RedbFeed::attach(disk.open(), options(2)).unwrap();
    let mut waiting = feed.engine().subscribe(Request::from_now()).unwrap();
    put(&feed, &numbered([1], b"buffered"), Buffered);
    disk.fail_syncs();
    assert!(feed.sync().is_err());
    let written = seqfeed::partition_of(&key(1), 2);
    let message = waiting.recv_timeout(DEADLINE).unwrap_err();
    let message = with_causes(&message);
    assert!(
        message.starts_with(&format!("the stream of partition {written} has ended"))
            && message.contains("the sync failed"),
        "{message}"
    );
    assert_eq!(
        feed.engine().partition(1 - written).unwrap().info().role,
        Some(Role::Active)
    );
}

#[test]
fn adoption_does_not_hide_that_the_file_is_an_older_copy() {
    let disk = Disk::default();
    plain_put(&disk.open(), ORDERS, &numbered(0..50, b"order"));
    let feed = RedbFeed::attach(disk.open(), options(1)).unwrap();
    put(&feed, &numbered(0..10, b"kept"), Synced);
    let copy = disk.after_crash();
    put(&feed, &numbered(10..20, b"lost"), Synced);
    let (_, positions) = read(&feed, Request::from_start());

    let feed = RedbFeed::attach(copy.open(), options(1).table(ORDERS)).unwrap();
    assert_eq!(rollback_bound(&feed, positions), Seqno(10));
}

#[test]
fn quick_repair_spares_the_repair_after_a_crash() {
    let last_syncs: [fn(&RedbFeed); 3] = [
        |feed| put(feed, &numbered([0], b"value"), Synced),
        |feed| feed.sync().unwrap(),
        |feed| put_in_role(feed, Role::Replica),
    ];
    for (is_on, last_sync) in [false, true]
        .into_iter()
        .flat_map(|is_on| last_syncs.map(|sync| (is_on, sync)))
    {
        let (disk, rows) = (Disk::default(), numbered(0..100, b"value"));
        let feed = RedbFeed::attach(disk.open(), options(1).quick_repair(is_on)).unwrap();
        put(&feed, &rows, Buffered);
        last_sync(&feed);

        let mut builder = Database::builder();
        let opened = builder
            .set_repair_callback(|repair| repair.abort())
            .create_with_backend(disk.after_crash());
        match opened {
            Ok(db) => assert!(is_on && plain_rows(&db, USERS) == rows),
            Err(error) => assert!(
                !is_on && matches!(error, redb::DatabaseError::RepairAborted),
                "{error}"
            ),
        }
    }
}
