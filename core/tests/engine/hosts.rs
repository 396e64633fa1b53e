//! The engine does not harm its host: its views, its limits, its partitions and its failed syncs.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use seqfeed::{
    Config, Durability, DurabilityLevel, Edit, Engine, Limits, OpenError, RecvError, Request, Role,
    Seqno, Topology, Unavailable,
};

use crate::support::*;

#[test]
fn a_stalled_readers_view_is_closed_within_a_second() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 50, 250));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let (mut feed, mut mirror) = (rig.subscribe(Request::from_start()), Mirror::default());
    feed.try_recv().unwrap_err();
    while stepper.step(now) {}
    assert_eq!(rig.store.seen().open_views, 1);

    let deadline = stepper.deadline().unwrap();
    assert!(deadline < now + Duration::from_secs(1));
    stepper.step(deadline);
    assert_eq!(rig.store.seen().open_views, 0);
    mirror.drain(&mut feed, &mut stepper);
    assert_eq!(mirror.state, rig.state());
}

#[test]
fn few_views_are_open_however_many_readers_there_are() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 50, 250));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let mut feeds = Vec::from_iter((0..40).map(|_| rig.subscribe(Request::from_start())));
    (feeds.iter_mut()).for_each(|feed| drop(feed.try_recv()));
    while stepper.step(now) {}
    assert_eq!(rig.store.seen().open_views, 7);
    for mut feed in feeds.into_iter().rev() {
        let mut mirror = Mirror::default();
        mirror.drain(&mut feed, &mut stepper);
        assert_eq!((mirror.changes, mirror.state), (50, rig.state()));
    }
}

#[test]
fn stalled_readers_of_large_values_are_read_no_more_than_one_chunk_ahead() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 8, 2 << 20));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let mut feeds = [(); 3].map(|()| rig.subscribe(Request::from_start()));
    (feeds.iter_mut()).for_each(|feed| drop(feed.try_recv().unwrap_err()));
    while stepper.step(now) {}
    assert_eq!(rig.store.seen().scans.len(), 3);

    // Each reader can read on, though the chunks of the other two fill the chunk budget.
    for feed in &mut feeds {
        let mut mirror = Mirror::default();
        mirror.drain(feed, &mut stepper);
        assert_eq!((mirror.changes, mirror.state), (8, rig.state()));
    }
}

#[test]
fn no_view_is_open_while_a_host_asks_for_none() {
    let (rig, mut background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 50, 250));
    let (mut stepper, mut mirror) = (background.stepper(), Mirror::default());
    let mut feed = rig.subscribe(Request::from_start());
    mirror.apply(&next_batch(&mut feed, &mut stepper));
    assert_eq!(rig.store.seen().open_views, 1);

    let ((entered, has_entered), (leave, may_leave)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let work = move || (entered.send(()).unwrap(), may_leave.recv());
        scope.spawn(|| rig.engine.without_views(work));
        let deadline = Instant::now() + DEADLINE;
        while has_entered.try_recv().is_err() {
            assert!(Instant::now() < deadline);
            stepper.step(still_time());
        }
        let views = rig.store.calls(Call::View);
        mirror.drain(&mut feed, &mut stepper);
        assert!(mirror.changes < 50);
        assert_eq!(rig.store.calls(Call::View), views);
        assert_eq!(rig.store.seen().open_views, 0);
        drop(leave);
    });
    mirror.drain(&mut feed, &mut stepper);
    assert_eq!(mirror.changes, 50);
    rig.engine.close();
    rig.engine.without_views(|| ());
}

fn limited(store: Probe) -> Probe {
    store.seen().limits = Limits::default().key_bytes(511).value_bytes(1000);
    store
}

#[test]
fn a_change_that_the_store_cannot_hold_is_refused_before_anything_is_written() {
    let rig = Rig::threaded_on(limited(Probe::default()), Config::new());
    rig.engine
        .set_topology(0, Topology::new(["a"]).unwrap())
        .unwrap();
    let (partition, bytes) = (rig.partition(0), [b'x'; 1001]);
    for (edit, refusal) in [
        (
            Edit::put(&bytes[..512], b""),
            "the key has 512 bytes; the store's limit is 511",
        ),
        (
            Edit::put(b"k", &bytes),
            "the value has 1001 bytes; the store's limit is 1000",
        ),
    ] {
        let staged = partition.begin().unwrap().stage(edit);
        assert_eq!(staged.unwrap_err().to_string(), refusal);
        let prepared = rig.engine.prepare(0, edit, DurabilityLevel::Majority);
        assert_eq!(prepared.unwrap_err().to_string(), refusal);
    }
    let longest = Edit::put(&bytes[..511], &bytes[..1000]);
    let write = rig.engine.prepare(0, longest, DurabilityLevel::Majority);
    assert_eq!(write.unwrap().wait(), Ok(Seqno(2)));
}

#[test]
fn an_open_prepare_that_the_store_cannot_hold_is_aborted_once_it_declares_its_limits() {
    for topology in [None, Some(Topology::new(["a"]).unwrap())] {
        let (rig, _background) = Rig::stepped(Config::new());
        rig.engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        for key in [&[b'x'; 600][..], b"short"] {
            let write = rig
                .engine
                .prepare(0, Edit::put(key, b"v"), DurabilityLevel::Majority);
            drop(write.unwrap());
        }
        let (rig, mut background) = Rig::stepped_on(limited(rig.store.clone()), Config::new());
        rig.engine.set_role(0, Role::Active).unwrap();
        rig.engine.set_topology(0, topology).unwrap();
        rig.engine.commit_inherited(0).unwrap();
        let mut stepper = background.stepper();
        while stepper.step(still_time()) {}
        assert_eq!(rig.partition(0).info().open_prepares, 0);
        assert_eq!(rig.state().len(), 1);
    }
}

#[test]
fn a_store_with_data_gains_partitions_only_if_the_host_asks() {
    // A first open may have been interrupted, so a store with no data may gain them.
    let store = Rig::threaded(tiny(1)).store;
    let rig = Rig::threaded_on(store, tiny(2));
    rig.put_in(1, "k", "v");
    rig.engine.close();
    let saves = rig.store.calls(Call::Save);
    let refusal = Engine::open(rig.store.clone(), tiny(4)).unwrap_err();
    assert!(matches!(
        refusal,
        OpenError::TooManyPartitions {
            stored: 2,
            configured: 4,
            ..
        }
    ));
    assert_eq!(rig.store.calls(Call::Save), saves);

    drop(Engine::open(rig.store.clone(), tiny(4).add_partitions(true)).unwrap());
    Rig::threaded_on(rig.store.clone(), tiny(4)).put_in(3, "k", "v");
}

#[test]
fn a_failed_sync_fences_a_partition_in_a_transaction_on_a_store_with_no_writer() {
    let endings = ["publish", "abort", "drop"].into_iter();
    for (ending, fences_first) in endings.flat_map(|ending| [(ending, true), (ending, false)]) {
        let (rig, mut background) = Rig::stepped(Config::new());
        let (mut stepper, partition) = (background.stepper(), rig.partition(0));
        rig.store.inject(Call::Writer, Fault::Error);
        let mut feed = rig.subscribe(Request::from_start());
        rig.write(0, &[Edit::put(b"unsynced", b"v")], Durability::Buffered);
        let mut txn = partition.begin().unwrap();
        let change = Edit::put(b"k", b"v").at(txn.put(b"k", b"v").unwrap());
        partition.sync_point().mark_failed("the disk has failed");
        while fences_first && stepper.step(still_time()) {}
        match ending {
            "publish" => {
                rig.store.data.commit(0, &[change], Durability::Synced);
                txn.publish(Durability::Synced);
            }
            "abort" => txn.abort(),
            _ => drop(txn),
        }
        partition.sync_point().mark_durable();
        assert_eq!(partition.durable_seqno(), Seqno::ZERO);
        while stepper.step(still_time()) {}
        assert!(matches!(feed.recv(), Err(RecvError::Store { .. })));
        assert!(matches!(partition.begin(), Err(Unavailable::Fenced { .. })));

        rig.engine.reopen_partition(0).unwrap();
        rig.put("after", "v");
    }
}

#[test]
fn a_fence_during_a_transaction_ends_the_wait_of_a_synchronous_write() {
    let (rig, mut background) = Rig::stepped(Config::new());
    let (mut stepper, partition) = (background.stepper(), rig.partition(0));
    let topology = Topology::new(["a", "b"]).unwrap();
    rig.engine.set_topology(0, topology).unwrap();
    let write = (rig.engine).prepare(0, Edit::put(b"k", b"v"), DurabilityLevel::Majority);
    let mut write = write.unwrap();
    rig.write(0, &[Edit::put(b"unsynced", b"v")], Durability::Buffered);
    rig.store.inject(Call::Writer, Fault::Error);
    let txn = partition.begin().unwrap();
    partition.sync_point().mark_failed("the disk has failed");
    while stepper.step(still_time()) {}
    assert!(matches!(write.outcome(), Some(Err(_))));
    txn.abort();
}
