//! Tests of creating and deleting partitions while the engine runs.

use seqfeed::{AdminError, Config, EndReason, Request, Store, SubscribeError, Unavailable};

use crate::support::*;

#[test]
fn a_deleted_partition_stays_deleted_until_it_is_created() {
    let (rig, _background) = Rig::on_disk(tiny(2), |rig| {
        rig.fill(1, 3, 1);
        rig.engine.delete_partition(1).unwrap();
    });
    let partition = rig.partition(1);
    assert!(rig.state().is_empty() && partition.info().failover_log.is_empty());
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::Absent { partition: 1, .. })
    ));
    assert!(matches!(
        rig.engine.delete_partition(1),
        Err(AdminError::Unavailable(Unavailable::Absent { .. }))
    ));
    let chosen = rig.engine.subscribe(Request::from_start().partitions([1]));
    assert!(matches!(
        chosen,
        Err(SubscribeError::Unavailable(Unavailable::Absent {
            partition: 1,
            ..
        }))
    ));

    rig.engine.create_partition(1).unwrap();
    assert!(matches!(
        rig.engine.create_partition(1),
        Err(AdminError::Exists(1))
    ));
    assert_eq!((rig.put_in(1, "k", "v"), partition.high_seqno().0), (1, 1));
}

#[test]
fn a_subscription_to_everything_follows_partitions_as_they_come_and_go() {
    let (rig, mut background) = Rig::stepped(tiny(2).create_partitions(false));
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(Request::from_now());
    assert_eq!(transcript(&mut feed, &mut stepper), "");
    for _ in 0..2 {
        rig.engine.create_partition(1).unwrap();
        rig.fill(1, 2, 1);
        assert_eq!(transcript(&mut feed, &mut stepper), "1 2");
        rig.engine.delete_partition(1).unwrap();
        assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
    }
    rig.engine.close();
    assert!(matches!(feed.try_recv(), Ok(None)));
}

#[test]
fn a_reader_that_slept_through_a_deletion_learns_of_it() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    let mut stepper = background.stepper();
    rig.fill(0, 2, 1);
    let (saved, mut live) = (rig.now(), rig.subscribe(Request::from_now()));
    let mut bounded = rig.subscribe(Request::from_start().until_now());
    rig.engine.delete_partition(0).unwrap();
    for request in [
        Request::from(saved.clone()),
        Request::from(saved.clone()).partitions([0]).until_now(),
    ] {
        let events = transcript(&mut rig.subscribe(request), &mut stepper);
        assert_eq!(events, "end Deleted");
    }
    rig.engine.create_partition(0).unwrap();
    rig.fill(0, 5, 1);
    let events = transcript(&mut live, &mut stepper);
    assert_eq!(events, "end Deleted | 1 2 3 4 5");
    assert_eq!(transcript(&mut bounded, &mut stepper), "end Deleted");
    let events = transcript(&mut rig.subscribe(saved), &mut stepper);
    assert_eq!(events, "rollback 0");
}

#[test]
fn a_deletion_does_not_wait_for_a_transaction_or_a_batch() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    rig.put("k", "held");
    let batch = next_batch(
        &mut rig.subscribe(Request::from_start()),
        &mut background.stepper(),
    );
    let partition = rig.partition(0);
    let transaction = partition.begin().unwrap();
    assert!(matches!(
        rig.engine.delete_partition(0),
        Err(AdminError::Unavailable(Unavailable::Busy { .. }))
    ));
    transaction.abort();
    rig.engine.delete_partition(0).unwrap();
    rig.engine.create_partition(0).unwrap();
    rig.fill(0, 20, 500);
    drop(rig);
    assert_eq!(batch.changes().next().unwrap().value(), b"held");
}

#[test]
fn a_deletion_that_is_cut_short_is_finished_later() {
    for restart in [false, true] {
        let (rig, _background) = Rig::stepped(tiny(1));
        rig.fill(0, 3, 1);
        rig.store.inject(Call::Clear, Fault::Error);
        assert!(matches!(
            rig.engine.delete_partition(0),
            Err(AdminError::Store(_))
        ));
        assert!(matches!(
            rig.partition(0).begin(),
            Err(Unavailable::Fenced { .. })
        ));
        rig.store.heal();
        let rig = match restart {
            true => Rig::stepped_on(rig.store.after_crash(), tiny(1)).0,
            false => rig.engine.reopen_partition(0).map(|()| rig).unwrap(),
        };
        assert!(matches!(
            rig.partition(0).begin(),
            Err(Unavailable::Absent { .. })
        ));
        assert!(rig.state().is_empty());
    }
}

#[test]
fn a_partition_that_cannot_be_cleared_keeps_no_other_from_opening() {
    let (rig, _background) = Rig::stepped(tiny(2));
    rig.fill(0, 3, 1);
    rig.store.inject(Call::Clear, Fault::Error);
    rig.engine.delete_partition(0).unwrap_err();
    let store = rig.store.after_crash();
    store.inject(Call::Clear, Fault::Error);

    let (rig, _background) = Rig::stepped_on(store, tiny(2));
    rig.partition(1).begin().unwrap().abort();
    assert!(matches!(
        rig.partition(0).begin(),
        Err(Unavailable::Fenced { .. })
    ));
    assert!(matches!(
        rig.engine.create_partition(0),
        Err(AdminError::Exists(0))
    ));
    rig.store.heal();
    rig.engine.reopen_partition(0).unwrap();
    assert!(matches!(
        rig.partition(0).begin(),
        Err(Unavailable::Absent { .. })
    ));
    assert!(rig.state().is_empty());
}

#[test]
fn one_subscription_covers_1024_partitions() {
    let config = Config::new().partitions(1024);
    let (rig, _background) = Rig::on_disk(config.clone(), |rig| {
        (0..1024).for_each(|id| rig.fill(id, 2, 8))
    });
    let rig = Rig::threaded_on(rig.store.clone(), config);
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    mirror.follow(&mut feed, |mirror| mirror.changes == 2048);
    (0..1024).for_each(|id| rig.fill(id, 3, 8));
    rig.engine.close();
    mirror.follow(&mut feed, |_| false);
    assert_eq!((mirror.changes, &mirror.state), (3072, &rig.state()));
    assert_eq!(
        mirror
            .ends
            .iter()
            .filter(|end| end.1 == EndReason::Closed)
            .count(),
        1024
    );
}

#[test]
fn no_stream_reads_a_partition_while_it_is_being_cleared() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 3, 1));
    let mut stepper = background.stepper();
    let mut feed = rig.subscribe(Request::from_start().partitions([0]));
    rig.store.inject(Call::Clear, Fault::Hang);
    std::thread::scope(|scope| {
        scope.spawn(|| rig.engine.delete_partition(0).unwrap());
        rig.store.wait_until(|seen| seen.hanging == 1);
        rig.store.data.clear(0).unwrap();
        let meanwhile = transcript(&mut feed, &mut stepper);
        rig.store.heal();
        assert_eq!(meanwhile, "");
    });
    assert_eq!(transcript(&mut feed, &mut stepper), "end Deleted");
}
