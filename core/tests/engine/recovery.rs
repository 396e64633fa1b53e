//! Tests of recovery from a transaction that is dropped, and neither published nor aborted.

use std::time::Duration;

use seqfeed::{AdminError, Durability, Edit, RecvError, Request, Seqno, TryRecvError, Unavailable};

use crate::support::*;

fn drop_transaction(host: &TestHost, committed: bool) {
    let partition = host.partition(0);
    let mut transaction = partition.begin().unwrap();
    let seqno = transaction.put(b"doubtful", b"v").unwrap();
    if committed {
        host.store.data.commit(
            0,
            &[Edit::put(b"doubtful", b"v").at(seqno)],
            Durability::Buffered,
        );
    }
}

#[test]
fn subscribers_get_the_change_if_and_only_if_the_store_has_it() {
    for committed in [true, false] {
        let host = TestHost::threaded(tiny(1));
        let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
        host.put("before", "v");
        checker.follow(&mut feed, |checker| checker.changes == 1);
        drop_transaction(&host, committed);

        let (partition, high) = (host.partition(0), 1 + u64::from(committed));
        partition.wait_for_recovery(DEADLINE).unwrap();
        assert_eq!(
            [
                partition.durable_seqno(),
                partition.info().failover_log[0].start
            ],
            [Seqno(high); 2]
        );
        assert_eq!(
            host.store.after_crash().state(&host.engine),
            host.state(),
            "recovery syncs"
        );
        assert_eq!(host.put("after", "v"), high + 1);
        checker.follow(&mut feed, |checker| checker.seqno(0) == high + 1);
        assert_eq!(checker.get("doubtful").is_some(), committed);
        assert_eq!(checker.rollbacks.len(), 0);
        assert_eq!(checker.state, host.state());
    }
}

#[test]
fn the_partition_is_fenced_until_recovery_has_run() {
    let (host, mut background) = TestHost::stepped(tiny(2));
    let mut stepper = background.stepper();
    drop_transaction(&host, true);
    let partition = host.partition(0);
    let mut feed = host.subscribe(Request::from_now());
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::Recovering { partition: 0, .. })
    ));
    assert!(matches!(
        partition.wait_for_recovery(Duration::ZERO),
        Err(Unavailable::Recovering { .. })
    ));
    assert!(matches!(
        host.engine.delete_partition(0),
        Err(AdminError::Unavailable(_))
    ));
    assert!(host.partition(1).begin().is_ok());
    while stepper.step(still_time()) {}
    assert!(partition.begin().is_ok());
    assert_eq!(transcript(&mut feed, &mut stepper), "1");
}

#[test]
fn if_the_store_cannot_say_the_streams_end_and_the_partition_stays_fenced() {
    for (call, fault) in [
        (Call::Sync, Fault::Error),
        (Call::View, Fault::Panic),
        (Call::Save, Fault::Error),
    ] {
        let (host, mut background) = TestHost::stepped(tiny(1));
        let mut stepper = background.stepper();
        let mut feed = host.subscribe(Request::from_start());
        host.store.inject(call, fault);
        drop_transaction(&host, true);
        while stepper.step(still_time()) {}

        let Err(TryRecvError::Recv(RecvError::Store {
            partition: 0,
            cause,
            ..
        })) = feed.try_recv()
        else {
            panic!("the stream must end with the cause");
        };
        let cause = causes::with_causes(&cause);
        assert!(cause.contains(&format!("{call:?}")), "{cause}");
        assert!(matches!(feed.try_recv(), Ok(None)));
        assert!(matches!(
            host.partition(0).begin(),
            Err(Unavailable::Fenced { .. })
        ));
        assert!(matches!(
            host.engine.reopen_partition(0),
            Err(AdminError::Store(_))
        ));

        host.store.heal();
        host.engine.reopen_partition(0).unwrap();
        host.put("after", "v");
        let events = transcript(&mut host.subscribe(feed.positions()), &mut stepper);
        assert_eq!(events, "1 2");
    }
}

#[test]
fn a_writers_panic_is_a_drop_like_any_other() {
    let host = TestHost::threaded(tiny(1));
    let partition = host.partition(0);
    let writer = std::thread::spawn(move || {
        let mut transaction = partition.begin().unwrap();
        transaction.put(b"k", &[0; 1500]).unwrap();
        panic!("the host's commit blew up");
    });
    assert!(writer.join().is_err());
    host.partition(0).wait_for_recovery(DEADLINE).unwrap();
    assert_eq!(host.put("k", [0; 1500]), 1);
    assert_eq!(
        host.engine.stats().holes,
        0,
        "the dropped transaction's memory is free again"
    );
}
