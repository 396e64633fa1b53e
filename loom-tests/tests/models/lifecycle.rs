//! Models of a partition's recovery, deletion, creation and change of role, against its readers.

use std::time::Duration;

use seqfeed_loom::{Durability, EndReason, Event, Request, Role, Seqno};

use crate::support::Bound::Preemptions;
use crate::support::{
    CHUNK_BYTES, Host, Race, Roles, Row, SMALL_BYTES, config, model, work_until_idle,
};

#[test]
fn dropped_transaction_recovers() {
    model(Preemptions(3), |race| {
        let (host, background) = Host::open(&[]);
        race.against_background(host, background, move |host| {
            host.drop_transaction();
            host.partition.wait_for_recovery(Duration::MAX).unwrap();
            let txn = host.partition.begin().unwrap();
            assert_eq!(txn.last_seqno(), Seqno(1));
            txn.abort();
        });
    });
}

/// The change was committed and never published, so the reader gets it from the store.
#[test]
fn recovery_vs_reader() {
    model(Preemptions(1), |race| {
        let (host, background) = Host::open(&[]);
        let mut reader = host.subscribe(Request::from_start());
        host.drop_transaction();
        race.against_background(host, background, move |host| {
            reader.read(1);
            assert_eq!(host.backfills(), 1);
        });
    });
}

/// The stream of an absent partition sets no wait flag, so only the table of listeners can wake it.
#[test]
fn subscribe_vs_create() {
    model(Preemptions(2), |race| {
        let (host, _) = Host::open_with(config().create_partitions(false), &[]);
        let creator = host.clone();
        race.role(move || {
            creator.engine.create_partition(0).unwrap();
            creator.publish(&[SMALL_BYTES]);
        });
        race.role(move || {
            host.subscribe(Request::from_start()).read(1);
            assert_eq!(host.backfills(), 0);
        });
    });
}

/// The new partition's seqno 2 must not be read as if it followed the old one's seqno 1.
#[test]
fn recreate_vs_reader() {
    model(Preemptions(1), |race| {
        let (host, _) = Host::open(&[SMALL_BYTES]);
        let mut feed = host.engine.subscribe(Request::from_now()).unwrap();
        race.role(move || {
            host.engine.delete_partition(0).unwrap();
            host.engine.create_partition(0).unwrap();
            host.publish(&[SMALL_BYTES; 2]);
        });
        race.role(move || match feed.recv().unwrap() {
            Some(Event::End(end)) => assert_eq!(end.reason(), EndReason::Deleted),
            Some(Event::Rollback(rollback)) => assert_eq!(rollback.bound(), Seqno::ZERO),
            other => panic!("the reader was not told of the deletion: {other:?}"),
        });
    });
}

/// The reader has a seqno 2 that the store has lost. The host's next changes are a new 2 and 3, and
/// the reader must get neither before it has rolled back, and both afterwards.
#[test]
fn rollback_vs_publish() {
    model(Preemptions(1), |race| {
        let (host, mut background) = Host::open(&[]);
        let mut reader = host.subscribe(Request::from_start().include_buffered());
        host.publish(&[SMALL_BYTES]);
        reader.read(1);
        let kept = reader.feed.position(0).unwrap().clone();
        host.publish_as(Durability::Buffered, &[SMALL_BYTES]);
        reader.read(2);
        host.store.lose_last_row(0);
        let mut feed = reader.feed;
        race.role(move || {
            let mut in_doubt = host.partition.begin().unwrap();
            in_doubt.put(b"key", b"value").unwrap();
            drop(in_doubt);
            work_until_idle(&mut background);
            host.publish(&[2 * SMALL_BYTES; 2]);
        });
        race.role(move || {
            match feed.recv().unwrap() {
                Some(Event::Rollback(rollback)) => assert_eq!(rollback.bound(), Seqno(1)),
                other => panic!("the reader was not told to roll back: {other:?}"),
            }
            feed.resume(kept.clone()).unwrap();
            let batch = feed.batches().next().unwrap().unwrap();
            let rows = Vec::from_iter(batch.changes().map(Row::from));
            assert_eq!(rows, [2, 3].map(|seqno| Row::new(seqno, 2 * SMALL_BYTES)));
        });
    });
}

/// A stalled reader's scan holds a view, which must be dropped once `end_epoch` makes it useless.
fn view_is_dropped(race: &mut Race, end_epoch: fn(&Host)) {
    let (host, background) = Host::open(&[CHUNK_BYTES; 5]);
    let stalled = host.start_backfill(Request::from_start());
    race.against_background(host, background, move |host| {
        end_epoch(host);
        host.store.wait_for_views_to_close();
    });
    race.afterwards(move || drop(stalled));
}

#[test]
fn delete_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_dropped(race, |host| host.engine.delete_partition(0).unwrap());
    });
}

#[test]
fn recovery_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_dropped(race, Host::drop_transaction)
    });
}

#[test]
fn role_change_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_dropped(race, |host| host.engine.set_role(0, Role::Dead).unwrap());
    });
}

#[test]
fn pause_vs_backfill() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[CHUNK_BYTES; 2]);
        let mut reader = host.start_backfill(Request::from_start());
        race.against_background(host, background, move |host| {
            host.engine.without_views(|| ());
            reader.read(2);
        });
    });
}

/// The transaction stays open, so the writer thread cannot get the lease.
#[test]
fn failure_vs_transaction() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        host.publish_as(Durability::Buffered, &[CHUNK_BYTES]);
        let mut feed = host.engine.subscribe(Request::from_start()).unwrap();
        race.against_background(host, background, move |host| {
            let txn = host.partition.begin().unwrap();
            host.partition.sync_point().mark_failed("the sync failed");
            feed.recv().unwrap_err();
            txn.abort();
        });
    });
}
