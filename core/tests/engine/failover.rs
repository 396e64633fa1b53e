//! Tests of branches, and of what a subscriber does about a rollback.

use seqfeed::{Event, Position, RecvError, Request, ResumeError, Seqno, TryRecvError};

use crate::support::*;

#[test]
fn every_open_starts_a_branch_that_costs_a_reader_nothing() {
    let (mut host, _background) = TestHost::stepped(tiny(1));
    host.fill(0, 2, 1);
    let saved = host.now();
    for high in 3..6 {
        host = TestHost::stepped_on(host.store.clone(), tiny(1)).0;
        host.fill(0, high, 1);
    }
    let (host, mut background) = TestHost::stepped_on(host.store.clone(), tiny(1));
    let log = host.partition(0).info().failover_log;
    assert_eq!(
        Vec::from_iter(log.iter().map(|branch| branch.start.0)),
        [5, 4, 3, 2, 0]
    );
    assert_eq!(saved.uuid(), log[4].uuid);

    let mut feed = host.subscribe(saved);
    assert_eq!(feed.positions().get(0).unwrap().uuid(), log[0].uuid);
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "3 4 5");
}

#[test]
fn the_branch_of_an_open_outlives_a_crash() {
    let (host, _background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 2, 1));
    let (after, _background) = TestHost::stepped_on(host.store.after_crash(), tiny(1));
    assert_eq!(
        after.partition(0).info().failover_log[1..],
        host.partition(0).info().failover_log
    );
}

#[test]
fn a_position_from_another_store_rolls_back_to_zero() {
    let [(ours, mut background), (theirs, _)] = [(); 2].map(|()| TestHost::stepped(tiny(1)));
    ours.fill(0, 5, 1);
    theirs.fill(0, 3, 1);
    let mut feed = ours.subscribe(theirs.now());
    let events = transcript(&mut feed, &mut background.stepper());
    assert_eq!(events, "rollback 0");
    assert_eq!(ours.engine.stats().rollbacks, 1);
}

/// k is written at 50 and 140, a backfill to 150 gives only k@140, and the store is then restored
/// to 100. Going on from 100 would lose k.
#[test]
fn a_rollback_is_a_bound_and_not_a_place_to_go_on_from() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut at_40 = Checker::default();
    host.fill(0, 40, 50);
    (at_40.state, at_40.positions) = (host.state(), host.now().into());
    host.fill(0, 49, 50);
    host.put("k", "at 50");
    host.fill(0, 100, 50);
    let backup = host.store.after_crash();
    host.fill(0, 139, 50);
    host.put("k", "at 140");
    host.fill(0, 150, 50);
    let (mut feed, mut stepper) = (
        host.subscribe(at_40.positions.clone()),
        background.stepper(),
    );
    let mut held = Vec::new();
    while let Some(Event::Batch(batch)) = next(&mut feed, &mut stepper) {
        assert!(!seqnos(&batch).contains(&50));
        held.push(batch.position().clone());
    }
    assert!(held.iter().any(|position| position.seqno() <= Seqno(100)));

    let (host, mut background) = TestHost::stepped_on(backup, tiny(1));
    let mut feed = host.subscribe(held.last().unwrap().clone());
    let mut stepper = background.stepper();
    let Some(Event::Rollback(rollback)) = next(&mut feed, &mut stepper) else {
        panic!("the reader is ahead of the store");
    };
    assert_eq!(rollback.bound(), Seqno(100));
    for position in held {
        assert_eq!(
            feed.resume(position),
            Err(ResumeError::NotAllowed(rollback))
        );
    }
    host.fill(0, 101, 1);
    assert!(
        matches!(feed.try_recv(), Err(TryRecvError::Recv(RecvError::MustResume(r))) if r == rollback)
    );

    feed.resume(at_40.positions.get(0).unwrap().clone())
        .unwrap();
    at_40.drain(&mut feed, &mut stepper);
    assert_eq!(at_40.get("k"), Some("at 50"));
    assert_eq!(at_40.state, host.state());
}

#[test]
fn only_the_partition_that_was_rolled_back_can_be_resumed() {
    let [(host, mut background), (other, _)] = [(); 2].map(|()| TestHost::stepped(tiny(2)));
    let mut stepper = background.stepper();
    other.fill(0, 1, 1);
    let mut feed = host.subscribe(other.now());
    assert_eq!(transcript(&mut feed, &mut stepper), "rollback 0");
    host.fill(0, 2, 1);
    host.fill(1, 1, 1);
    assert_eq!(
        feed.resume(Position::start(1)),
        Err(ResumeError::NotRolledBack(1))
    );
    assert_eq!(
        feed.resume(Position::start(9)),
        Err(ResumeError::NotRolledBack(9))
    );
    feed.resume(Position::start(0)).unwrap();
    assert_eq!(transcript(&mut feed, &mut stepper), "1 | 1 2");
}

#[test]
fn a_resumed_stream_keeps_its_end() {
    let [(host, mut background), (other, _)] = [(); 2].map(|()| TestHost::stepped(tiny(1)));
    other.fill(0, 9, 1);
    host.fill(0, 3, 1);
    let (mut feed, mut checker) = (host.subscribe(until(other.now(), 2)), Checker::default());
    checker.drain(&mut feed, &mut background.stepper());
    assert_eq!(
        (
            checker.rollbacks.len(),
            checker.seqno(0),
            checker.ends.len()
        ),
        (1, 2, 1)
    );
}

#[test]
fn a_seed_makes_the_uuids_repeat() {
    let uuid = |config| {
        TestHost::stepped(config)
            .0
            .subscribe(Request::from_now())
            .positions()
    };
    assert_eq!(uuid(tiny(2).seed(7)), uuid(tiny(2).seed(7)));
    assert_ne!(uuid(tiny(2).seed(7)), uuid(tiny(2).seed(70)));
    assert_ne!(uuid(tiny(2)), uuid(tiny(2)));
}

#[test]
fn a_position_below_the_bound_is_checked_like_any_other() {
    let [(host, mut background), (other, _)] = [(); 2].map(|()| TestHost::stepped(tiny(1)));
    other.fill(0, 2, 1);
    host.fill(0, 3, 1);
    let backup = host.store.after_crash();
    host.fill(0, 5, 1);
    let (ahead, host) = (host.now(), TestHost::stepped_on(backup, tiny(1)).0);
    let (mut feed, mut stepper) = (host.subscribe(ahead), background.stepper());
    assert_eq!(transcript(&mut feed, &mut stepper), "rollback 3");
    feed.resume(other.now()).unwrap();
    assert_eq!(transcript(&mut feed, &mut stepper), "rollback 0");
}

#[test]
fn a_rollback_is_reported_once_and_outlasts_a_recovery() {
    let [(host, mut background), (other, _)] = [(); 2].map(|()| TestHost::stepped(tiny(2)));
    let mut stepper = background.stepper();
    other.fill(0, 1, 1);
    let mut feed = host.subscribe(other.now());
    assert_eq!(transcript(&mut feed, &mut stepper), "rollback 0");
    host.partition(0)
        .begin()
        .unwrap()
        .put(b"dropped", b"v")
        .unwrap();
    while stepper.step(still_time()) {}
    host.fill(0, 1, 1);
    feed.resume(Position::start(0)).unwrap();
    assert_eq!(transcript(&mut feed, &mut stepper), "1");
}
