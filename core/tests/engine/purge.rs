//! Tests of purging tombstones. A "first copy" is the first snapshot of a reader that starts at
//! zero.

use std::time::{Duration, Instant};

use seqfeed::{Durability, Edit, Request, Seqno, Store};

use crate::support::*;

#[test]
fn a_purge_stops_at_the_watermark() {
    let (host, _background) = TestHost::stepped(tiny(1));
    host.delete("a");
    host.write(0, &[Edit::expire(b"b")], Durability::Buffered);
    assert_eq!(host.engine.purge(0, Seqno::MAX).unwrap(), Seqno(1));
    host.partition(0).sync_point().mark_durable();
    assert_eq!(host.engine.purge(0, Seqno::MAX).unwrap(), Seqno(2));
}

#[test]
fn a_reader_in_memory_is_not_troubled_by_a_purge() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.put("a", "1");
    let mut feed = host.subscribe(Request::from_now());
    host.delete("a");
    host.engine.purge(0, Seqno::MAX).unwrap();
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2");
}

#[test]
fn a_purge_that_the_store_made_by_itself_is_found_in_the_view() {
    let (host, mut background) = TestHost::stepped(tiny(1));
    host.put("a", "1");
    let saved = host.now();
    host.delete("a");
    host.fill(0, 50, 500);
    host.store.purge(0, Seqno(2)).unwrap();
    let events = transcript(&mut host.subscribe(saved), &mut background.stepper());
    assert_eq!(events, "rollback 0");
}

/// Starts a first copy on a view that ends at 21, closes the view, calls `then`, purges and reads
/// on.
fn first_copy(then: impl FnOnce(&TestHost), resubscribe: bool) -> Checker {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| {
        host.fill(0, 20, 250);
        host.delete("fill19");
    });
    let mut stepper = background.stepper();
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    checker.apply(&next_batch(&mut feed, &mut stepper));
    while stepper.step(still_time()) {}
    stepper.step(Instant::now() + Duration::from_secs(3600));
    then(&host);
    host.engine.purge(0, Seqno::MAX).unwrap();
    if resubscribe {
        feed = host.subscribe(checker.positions.clone());
    }
    checker.drain(&mut feed, &mut stepper);
    assert_eq!(checker.state, host.state());
    checker
}

#[test]
fn a_first_copy_outlives_a_purge_of_what_it_never_saw() {
    for resubscribe in [false, true] {
        assert_eq!(first_copy(|_| (), resubscribe).rollbacks, []);
    }
}

#[test]
fn a_first_copy_starts_again_if_a_purge_passes_its_first_view() {
    for resubscribe in [false, true] {
        let checker = first_copy(|host| _ = host.delete("fill1"), resubscribe);
        assert_eq!(checker.rollbacks, [(0, 0)]);
    }
}

/// Memory still has k@3, whose tombstone is purged. A first copy that went on from there, and then
/// fell back to the store, would keep k for ever.
#[test]
fn an_unfinished_first_copy_does_not_go_on_from_memory() {
    let config = tiny(1).memory_budget_bytes(4096);
    let (host, mut background) = TestHost::on_disk(config, |host| host.fill(0, 1, 250));
    let mut stepper = background.stepper();
    host.fill(0, 2, 250);
    host.put("k", [0; 700]);
    host.put("j", [0; 700]);
    host.delete("k");
    host.engine.purge(0, Seqno::MAX).unwrap();
    let mut checker = Checker::default();
    checker.apply(&next_batch(
        &mut host.subscribe(Request::from_start()),
        &mut stepper,
    ));

    let mut feed = host.subscribe(checker.positions.clone());
    checker.apply(&next_batch(&mut feed, &mut stepper));
    host.fill(0, 50, 500);
    checker.drain(&mut feed, &mut stepper);
    assert_eq!(
        (checker.rollbacks.len(), &checker.state),
        (0, &host.state())
    );
}
