//! Tests of purging tombstones. A "first copy" is the first snapshot of a reader that starts at
//! zero.

use std::time::{Duration, Instant};

use seqfeed::{Durability, Edit, Request, Seqno, Store};

use crate::support::*;

#[test]
fn a_purge_stops_at_the_watermark() {
    let (rig, _background) = Rig::stepped(tiny(1));
    rig.delete("a");
    rig.write(0, &[Edit::expire(b"b")], Durability::Buffered);
    assert_eq!(rig.engine.purge(0, Seqno::MAX).unwrap(), Seqno(1));
    rig.partition(0).sync_point().mark_durable();
    assert_eq!(rig.engine.purge(0, Seqno::MAX).unwrap(), Seqno(2));
}

#[test]
fn a_reader_in_memory_is_not_troubled_by_a_purge() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    rig.put("a", "1");
    let mut feed = rig.subscribe(Request::from_now());
    rig.delete("a");
    rig.engine.purge(0, Seqno::MAX).unwrap();
    assert_eq!(transcript(&mut feed, &mut background.stepper()), "2");
}

#[test]
fn a_purge_that_the_store_made_by_itself_is_found_in_the_view() {
    let (rig, mut background) = Rig::stepped(tiny(1));
    rig.put("a", "1");
    let saved = rig.now();
    rig.delete("a");
    rig.fill(0, 50, 500);
    rig.store.purge(0, Seqno(2)).unwrap();
    let events = transcript(&mut rig.subscribe(saved), &mut background.stepper());
    assert_eq!(events, "rollback 0");
}

/// Starts a first copy on a view that ends at 21, closes the view, calls `then`, purges and reads
/// on.
fn first_copy(then: impl FnOnce(&Rig), resubscribe: bool) -> Mirror {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| {
        rig.fill(0, 20, 250);
        rig.delete("fill19");
    });
    let mut stepper = background.stepper();
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    mirror.apply(&next_batch(&mut feed, &mut stepper));
    while stepper.step(still_time()) {}
    stepper.step(Instant::now() + Duration::from_secs(3600));
    then(&rig);
    rig.engine.purge(0, Seqno::MAX).unwrap();
    if resubscribe {
        feed = rig.subscribe(mirror.positions.clone());
    }
    mirror.drain(&mut feed, &mut stepper);
    assert_eq!(mirror.state, rig.state());
    mirror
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
        let mirror = first_copy(|rig| _ = rig.delete("fill1"), resubscribe);
        assert_eq!(mirror.rollbacks, [(0, 0)]);
    }
}

/// Memory still has k@3, whose tombstone is purged. A first copy that went on from there, and then
/// fell back to the store, would keep k for ever.
#[test]
fn an_unfinished_first_copy_does_not_go_on_from_memory() {
    let config = tiny(1).memory_budget_bytes(4096);
    let (rig, mut background) = Rig::on_disk(config, |rig| rig.fill(0, 1, 250));
    let mut stepper = background.stepper();
    rig.fill(0, 2, 250);
    rig.put("k", [0; 700]);
    rig.put("j", [0; 700]);
    rig.delete("k");
    rig.engine.purge(0, Seqno::MAX).unwrap();
    let mut mirror = Mirror::default();
    mirror.apply(&next_batch(
        &mut rig.subscribe(Request::from_start()),
        &mut stepper,
    ));

    let mut feed = rig.subscribe(mirror.positions.clone());
    mirror.apply(&next_batch(&mut feed, &mut stepper));
    rig.fill(0, 50, 500);
    mirror.drain(&mut feed, &mut stepper);
    assert_eq!((mirror.rollbacks.len(), &mirror.state), (0, &rig.state()));
}
