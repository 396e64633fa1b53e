//! Tests of creating and deleting partitions while the engine runs.

use seqfeed::{AdminError, Config, EndReason, Request, Store, SubscribeError, Unavailable};

use crate::support::*;

#[test]
fn a_deleted_partition_stays_deleted_until_it_is_created() {
    let (host, _background) = TestHost::on_disk(tiny(2), |host| {
        host.fill(1, 3, 1);
        host.engine.delete_partition(1).unwrap();
    });
    let partition = host.partition(1);
    assert!(host.state().is_empty() && partition.info().failover_log.is_empty());
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::Absent { partition: 1, .. })
    ));
    assert!(matches!(
        host.engine.delete_partition(1),
        Err(AdminError::Unavailable(Unavailable::Absent { .. }))
    ));
    let chosen = host.engine.subscribe(Request::from_start().partitions([1]));
    assert!(matches!(
        chosen,
        Err(SubscribeError::Unavailable(Unavailable::Absent {
            partition: 1,
            ..
        }))
    ));

    host.engine.create_partition(1).unwrap();
    assert!(matches!(
        host.engine.create_partition(1),
        Err(AdminError::Exists(1))
    ));
    assert_eq!((host.put_in(1, "k", "v"), partition.high_seqno().0), (1, 1));
}

#[test]
fn a_subscription_to_everything_follows_partitions_as_they_come_and_go() {
    let (host, mut background) = TestHost::stepped(tiny(2).create_partitions(false));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_now());
    assert_eq!(transcript(&mut feed, &mut stepper), "");
    for _ in 0..2 {
        host.engine.create_partition(1).unwrap();
        host.fill(1, 2, 1);
        assert_eq!(transcript(&mut feed, &mut stepper), "1 2");
        host.engine.delete_partition(1).unwrap();
        assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
    }
    host.engine.close();
    assert!(matches!(feed.try_recv(), Ok(None)));
}

#[test]
fn a_reader_that_slept_through_a_deletion_learns_of_it() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    let mut stepper = background.stepper();
    host.fill(0, 2, 1);
    let (saved, mut live) = (host.now(), host.subscribe(Request::from_now()));
    let mut bounded = host.subscribe(Request::from_start().until_now());
    host.engine.delete_partition(0).unwrap();
    for request in [
        Request::from(saved.clone()),
        Request::from(saved.clone()).partitions([0]).until_now(),
    ] {
        let events = transcript(&mut host.subscribe(request), &mut stepper);
        assert_eq!(events, "end Deleted");
    }
    host.engine.create_partition(0).unwrap();
    host.fill(0, 5, 1);
    let events = transcript(&mut live, &mut stepper);
    assert_eq!(events, "end Deleted | 1 2 3 4 5");
    assert_eq!(transcript(&mut bounded, &mut stepper), "end Deleted");
    let events = transcript(&mut host.subscribe(saved), &mut stepper);
    assert_eq!(events, "rollback 0");
}

#[test]
fn a_deletion_does_not_wait_for_a_transaction_or_a_batch() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.put("k", "held");
    let batch = next_batch(
        &mut host.subscribe(Request::from_start()),
        &mut background.stepper(),
    );
    let partition = host.partition(0);
    let transaction = partition.begin().unwrap();
    assert!(matches!(
        host.engine.delete_partition(0),
        Err(AdminError::Unavailable(Unavailable::Busy { .. }))
    ));
    transaction.abort();
    host.engine.delete_partition(0).unwrap();
    host.engine.create_partition(0).unwrap();
    host.fill(0, 20, 500);
    drop(host);
    assert_eq!(batch.changes().next().unwrap().value(), b"held");
}

#[test]
fn a_deletion_that_is_cut_short_is_finished_later() {
    for restart in [false, true] {
        let (host, _background) = TestHost::stepped(tiny(1));
        host.fill(0, 3, 1);
        host.store.inject(Call::Clear, Fault::Error);
        assert!(matches!(
            host.engine.delete_partition(0),
            Err(AdminError::Store(_))
        ));
        assert!(matches!(
            host.partition(0).begin(),
            Err(Unavailable::Fenced { .. })
        ));
        host.store.heal();
        let host = match restart {
            true => TestHost::stepped_on(host.store.after_crash(), tiny(1)).0,
            false => host.engine.reopen_partition(0).map(|()| host).unwrap(),
        };
        assert!(matches!(
            host.partition(0).begin(),
            Err(Unavailable::Absent { .. })
        ));
        assert!(host.state().is_empty());
    }
}

#[test]
fn a_partition_that_cannot_be_cleared_keeps_no_other_from_opening() {
    let (host, _background) = TestHost::stepped(tiny(2));
    host.fill(0, 3, 1);
    host.store.inject(Call::Clear, Fault::Error);
    host.engine.delete_partition(0).unwrap_err();
    let store = host.store.after_crash();
    store.inject(Call::Clear, Fault::Error);

    let (host, _background) = TestHost::stepped_on(store, tiny(2));
    host.partition(1).begin().unwrap().abort();
    assert!(matches!(
        host.partition(0).begin(),
        Err(Unavailable::Fenced { .. })
    ));
    assert!(matches!(
        host.engine.create_partition(0),
        Err(AdminError::Exists(0))
    ));
    host.store.heal();
    host.engine.reopen_partition(0).unwrap();
    assert!(matches!(
        host.partition(0).begin(),
        Err(Unavailable::Absent { .. })
    ));
    assert!(host.state().is_empty());
}

#[test]
fn one_subscription_covers_1024_partitions() {
    let config = Config::new().partitions(1024);
    let (host, _background) = TestHost::on_disk(config.clone(), |host| {
        (0..1024).for_each(|id| host.fill(id, 2, 8))
    });
    let host = TestHost::threaded_on(host.store.clone(), config);
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    checker.follow(&mut feed, |checker| checker.changes == 2048);
    (0..1024).for_each(|id| host.fill(id, 3, 8));
    host.engine.close();
    checker.follow(&mut feed, |_| false);
    assert_eq!((checker.changes, &checker.state), (3072, &host.state()));
    assert_eq!(
        checker
            .ends
            .iter()
            .filter(|end| end.1 == EndReason::Closed)
            .count(),
        1024
    );
}

#[test]
fn no_stream_reads_a_partition_while_it_is_being_cleared() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 3, 1));
    let mut stepper = background.stepper();
    let mut feed = host.subscribe(Request::from_start().partitions([0]));
    host.store.inject(Call::Clear, Fault::Hang);
    std::thread::scope(|scope| {
        scope.spawn(|| host.engine.delete_partition(0).unwrap());
        host.store.wait_until(|seen| seen.hanging == 1);
        host.store.data.clear(0).unwrap();
        let meanwhile = transcript(&mut feed, &mut stepper);
        host.store.heal();
        assert_eq!(meanwhile, "");
    });
    assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
}
