//! Models of writers against readers, and against each other, in the in-memory log.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use seqfeed_loom::{Background, Durability, Request, Seqno, Unavailable};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{Host, Race, Roles, SEGMENT_BYTES, SMALL_BYTES, config, model};

/// Races one read of a new subscription, and then has it catch up. `check` receives the number
/// of changes that the one read returned.
fn read_once(
    race: &mut Race,
    host: &Host,
    mut background: Background,
    check: impl FnOnce(&Host, usize) + 'static,
) {
    let reader = Rc::new(RefCell::new(host.subscribe(Request::from_start())));
    let (racer, host) = (Rc::clone(&reader), host.clone());
    race.role(move || _ = racer.borrow_mut().try_read());
    race.afterwards(move || {
        let raced = reader.borrow().count();
        reader.borrow_mut().catch_up(&mut background);
        check(&host, raced);
    });
}

/// Races a read against a second transaction of two records, which it must see whole or not at all.
fn read_vs_transaction(race: &mut Race, record_bytes: [usize; 2]) {
    let (host, background) = Host::open(&[]);
    host.publish(&[SMALL_BYTES]);
    read_once(race, &host, background, |host, raced| {
        assert!(matches!(raced, 1 | 3), "{raced} is not whole transactions");
        assert_eq!(host.backfills(), 0);
    });
    race.role(move || host.publish(&record_bytes));
}

/// The reader may find a segment boundary that is newer than the high seqno that it read.
#[test]
fn append_vs_read() {
    model(Exhaustive, |race| {
        read_vs_transaction(race, [SMALL_BYTES; 2])
    });
}

/// A transaction starts in one segment and ends in the next, while a reader seeks its position.
#[test]
fn roll_vs_seek() {
    model(Exhaustive, |race| {
        read_vs_transaction(race, [SMALL_BYTES, SEGMENT_BYTES])
    });
}

/// The writer and the reader want the same segment. If the writer wins, the reader backfills.
/// If the reader holds it for long, the writer publishes a hole. Or each gets it in turn.
#[test]
fn eviction_vs_reader() {
    model(Exhaustive, |race| {
        let (host, background) = Host::open(&[]);
        (0..2).for_each(|_| host.publish(&[SEGMENT_BYTES]));
        read_once(race, &host, background, |host, raced| {
            let stats = host.engine.stats();
            assert_eq!(stats.backfills, u64::from(raced == 0 || stats.holes == 1));
            assert_eq!(stats.pinned_bytes, 0);
        });
        race.role(move || host.publish(&[SEGMENT_BYTES]));
    });
}

/// A record larger than the log ends the list of segments, and the next record starts another.
#[test]
fn hole_vs_reader() {
    model(Exhaustive, |race| {
        let (host, background) = Host::open(&[]);
        host.publish(&[SMALL_BYTES]);
        read_once(race, &host, background, |host, raced| {
            assert!(raced <= 1, "read {raced} changes across a hole");
            assert_eq!((host.engine.stats().holes, host.backfills()), (1, 1));
        });
        race.role(move || {
            host.publish(&[3 * SEGMENT_BYTES]);
            host.publish(&[SMALL_BYTES]);
        });
    });
}

/// The host has failed to lock out a second writer. One is refused, or continues from the other.
#[test]
fn writers_take_turns() {
    model(Exhaustive, |race| {
        let (host, mut background) = Host::open(&[]);
        host.publish(&[SMALL_BYTES]);
        let published = Rc::new(Cell::new(1));
        for _ in 0..2 {
            let (host, published) = (host.clone(), Rc::clone(&published));
            race.role(move || match host.partition.begin() {
                Ok(mut txn) => {
                    host.commit(&mut txn, &[SMALL_BYTES]);
                    txn.publish(Durability::Synced);
                    published.set(published.get() + 1);
                }
                Err(refusal) => assert!(matches!(refusal, Unavailable::Busy { .. })),
            });
        }
        race.afterwards(move || {
            assert!(published.get() > 1, "both writers were refused");
            assert_eq!(host.partition.high_seqno(), Seqno(published.get()));
            host.subscribe(Request::from_start())
                .catch_up(&mut background);
            assert_eq!(host.backfills(), 0);
        });
    });
}

/// A busy partition finds no segment but the open one of a partition that writes seldom.
#[test]
fn idle_partition_is_evicted() {
    model(Preemptions(1), |race| {
        let config = config()
            .partitions(2)
            .memory_budget_bytes(4 * SEGMENT_BYTES);
        let (idle, mut background) = Host::open_with(config, &[]);
        let busy = Host {
            partition: idle.engine.partition(1).unwrap(),
            ..idle.clone()
        };
        idle.publish(&[SMALL_BYTES]);
        let pin_a_segment = |_| {
            let mut feed = busy.engine.subscribe(Request::from_now()).unwrap();
            busy.publish(&[SEGMENT_BYTES]);
            feed.recv().unwrap()
        };
        let batches: Vec<_> = (0..2).map(pin_a_segment).collect();
        busy.publish(&[SEGMENT_BYTES]);

        let hosts = [idle.clone(), busy.clone()];
        race.role(move || idle.publish(&[SMALL_BYTES]));
        race.role(move || busy.publish(&[SEGMENT_BYTES]));
        race.afterwards(move || {
            drop(batches);
            for host in hosts {
                let request = Request::from_start().partitions([host.partition.id()]);
                host.subscribe(request).catch_up(&mut background);
            }
        });
    });
}
