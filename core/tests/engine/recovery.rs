//! Tests of recovery from a transaction that is dropped, and neither published nor aborted.

use std::time::Duration;

use seqfeed::{AdminError, Durability, Edit, RecvError, Request, Seqno, TryRecvError, Unavailable};

use crate::support::*;

fn drop_transaction(rig: &Rig, committed: bool) {
    let partition = rig.partition(0);
    let mut transaction = partition.begin().unwrap();
    let seqno = transaction.put(b"doubtful", b"v").unwrap();
    if committed {
        rig.store.data.commit(
            0,
            &[Edit::put(b"doubtful", b"v").at(seqno)],
            Durability::Buffered,
        );
    }
}

#[test]
fn subscribers_get_the_change_if_and_only_if_the_store_has_it() {
    for committed in [true, false] {
        let rig = Rig::threaded(tiny(1));
        let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
        rig.put("before", "v");
        mirror.follow(&mut feed, |mirror| mirror.changes == 1);
        drop_transaction(&rig, committed);

        let (partition, high) = (rig.partition(0), 1 + u64::from(committed));
        partition.wait_for_recovery(DEADLINE).unwrap();
        assert_eq!(
            [
                partition.durable_seqno(),
                partition.info().failover_log[0].start
            ],
            [Seqno(high); 2]
        );
        assert_eq!(
            rig.store.after_crash().state(&rig.engine),
            rig.state(),
            "recovery syncs"
        );
        assert_eq!(rig.put("after", "v"), high + 1);
        mirror.follow(&mut feed, |mirror| mirror.seqno(0) == high + 1);
        assert_eq!(mirror.get("doubtful").is_some(), committed);
        assert_eq!(mirror.rollbacks.len(), 0);
        assert_eq!(mirror.state, rig.state());
    }
}

#[test]
fn the_partition_is_fenced_until_recovery_has_run() {
    let (rig, mut background) = Rig::stepped(tiny(2));
    let mut stepper = background.stepper();
    drop_transaction(&rig, true);
    let partition = rig.partition(0);
    let mut feed = rig.subscribe(Request::from_now());
    assert!(matches!(
        partition.begin(),
        Err(Unavailable::Recovering { partition: 0, .. })
    ));
    assert!(matches!(
        partition.wait_for_recovery(Duration::ZERO),
        Err(Unavailable::Recovering { .. })
    ));
    assert!(matches!(
        rig.engine.delete_partition(0),
        Err(AdminError::Unavailable(_))
    ));
    assert!(rig.partition(1).begin().is_ok());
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
        let (rig, mut background) = Rig::stepped(tiny(1));
        let mut stepper = background.stepper();
        let mut feed = rig.subscribe(Request::from_start());
        rig.store.inject(call, fault);
        drop_transaction(&rig, true);
        while stepper.step(still_time()) {}

        let Err(TryRecvError::Recv(RecvError::Store {
            partition: 0,
            cause,
            ..
        })) = feed.try_recv()
        else {
            panic!("the stream must end with the cause");
        };
        assert!(cause.to_string().contains(&format!("{call:?}")), "{cause}");
        assert!(matches!(feed.try_recv(), Ok(None)));
        assert!(matches!(
            rig.partition(0).begin(),
            Err(Unavailable::Fenced { .. })
        ));
        assert!(matches!(
            rig.engine.reopen_partition(0),
            Err(AdminError::Store(_))
        ));

        rig.store.heal();
        rig.engine.reopen_partition(0).unwrap();
        rig.put("after", "v");
        let events = transcript(&mut rig.subscribe(feed.positions()), &mut stepper);
        assert_eq!(events, "1 2");
    }
}

#[test]
fn a_writers_panic_is_a_drop_like_any_other() {
    let rig = Rig::threaded(tiny(1));
    let partition = rig.partition(0);
    let writer = std::thread::spawn(move || {
        let mut transaction = partition.begin().unwrap();
        transaction.put(b"k", &[0; 1500]).unwrap();
        panic!("the host's commit blew up");
    });
    assert!(writer.join().is_err());
    rig.partition(0).wait_for_recovery(DEADLINE).unwrap();
    assert_eq!(rig.put("k", [0; 1500]), 1);
    assert_eq!(
        rig.engine.stats().holes,
        0,
        "the dropped transaction's memory is free again"
    );
}
