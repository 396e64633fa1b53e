//! Recovery, deletion, creation and a new role of a partition, against its readers.

use std::time::Duration;

use seqfeed_loom::{EndReason, Event, Request, Role, Seqno};

use crate::support::Bound::Preemptions;
use crate::support::{CHUNK_BYTES, Host, Race, SMALL_BYTES, config, model};

#[test]
fn dropped_transaction_recovers() {
    model(Preemptions(3), |race| {
        let (host, background) = Host::open(&[]);
        race.background(background);
        race.role(move || {
            host.drop_transaction();
            host.partition.wait_for_recovery(Duration::MAX).unwrap();
            let txn = host.partition.begin().unwrap();
            assert_eq!(txn.last_seqno(), Seqno(1));
            txn.abort();
            host.engine.close();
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
        race.background(background);
        race.role(move || {
            reader.read(1);
            assert_eq!(host.backfills(), 1);
            host.engine.close();
        });
    });
}

/// The stream of an absent partition sets no mark, so only the table of listeners leads to it.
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

/// The new partition's seqno 2 must not pass for the change after the old one's seqno 1.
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

/// A stalled reader's scan holds a view, which must go when `end_epoch` has made it useless.
fn view_is_let_go(race: &mut Race, end_epoch: fn(&Host)) {
    let (host, background) = Host::open(&[CHUNK_BYTES; 5]);
    let mut stalled = host.subscribe(Request::from_start());
    stalled.start_backfill();
    race.background(background);
    race.role(move || {
        end_epoch(&host);
        host.store.wait_for_views_to_close();
        host.engine.close();
    });
    race.afterwards(move || drop(stalled));
}

#[test]
fn delete_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_let_go(race, |host| host.engine.delete_partition(0).unwrap());
    });
}

#[test]
fn recovery_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_let_go(race, Host::drop_transaction)
    });
}

#[test]
fn role_change_vs_backfill() {
    model(Preemptions(2), |race| {
        view_is_let_go(race, |host| host.engine.set_role(0, Role::Dead).unwrap());
    });
}

#[test]
fn pause_vs_backfill() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[CHUNK_BYTES; 2]);
        let mut reader = host.subscribe(Request::from_start());
        reader.start_backfill();
        race.background(background);
        race.role(move || {
            host.engine.without_views(|| ());
            reader.read(2);
            host.engine.close();
        });
    });
}

/// The transaction stays open, so the engine's thread cannot get the lease.
#[test]
fn failure_vs_transaction() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[]);
        host.publish_as(seqfeed_loom::Durability::Buffered, &[CHUNK_BYTES]);
        let mut feed = host.engine.subscribe(Request::from_start()).unwrap();
        race.background(background);
        race.role(move || {
            let txn = host.partition.begin().unwrap();
            host.partition.sync_point().mark_failed("the sync failed");
            feed.recv().unwrap_err();
            txn.abort();
            host.engine.close();
        });
    });
}
