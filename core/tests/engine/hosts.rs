//! The engine does not harm its host: its views, its limits, its partitions and its failed syncs.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use seqfeed::stores::memory::{MemoryStore, WriteError};
use seqfeed::{
    Config, Durability, DurabilityLevel, Edit, Engine, Limits, OpenError, RecvError, Request, Role,
    Seqno, Topology, Unavailable,
};

use crate::support::*;

#[test]
fn a_stalled_readers_view_is_closed_within_a_second() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 50, 250));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let (mut feed, mut checker) = (host.subscribe(Request::from_start()), Checker::default());
    feed.try_recv().unwrap_err();
    while stepper.step(now) {}
    assert_eq!(host.store.seen().open_views, 1);

    let deadline = stepper.deadline().unwrap();
    assert!(deadline < now + Duration::from_secs(1));
    stepper.step(deadline);
    assert_eq!(host.store.seen().open_views, 0);
    checker.drain(&mut feed, &mut stepper);
    assert_eq!(checker.state, host.state());
}

#[test]
fn few_views_are_open_however_many_readers_there_are() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 50, 250));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let mut feeds = Vec::from_iter((0..40).map(|_| host.subscribe(Request::from_start())));
    (feeds.iter_mut()).for_each(|feed| drop(feed.try_recv()));
    while stepper.step(now) {}
    assert_eq!(host.store.seen().open_views, 7);
    for mut feed in feeds.into_iter().rev() {
        let mut checker = Checker::default();
        checker.drain(&mut feed, &mut stepper);
        assert_eq!((checker.changes, checker.state), (50, host.state()));
    }
}

#[test]
fn stalled_readers_of_large_values_are_read_no_more_than_one_chunk_ahead() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 8, 2 << 20));
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let mut feeds = [(); 3].map(|()| host.subscribe(Request::from_start()));
    (feeds.iter_mut()).for_each(|feed| drop(feed.try_recv().unwrap_err()));
    while stepper.step(now) {}
    assert_eq!(host.store.seen().scans.len(), 3);

    // Each reader can read on, though the chunks of the other two fill the chunk budget.
    for feed in &mut feeds {
        let mut checker = Checker::default();
        checker.drain(feed, &mut stepper);
        assert_eq!((checker.changes, checker.state), (8, host.state()));
    }
}

#[test]
fn no_view_is_open_while_a_host_asks_for_none() {
    let (host, mut background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 50, 250));
    let (mut stepper, mut checker) = (background.stepper(), Checker::default());
    let mut feed = host.subscribe(Request::from_start());
    checker.apply(&next_batch(&mut feed, &mut stepper));
    assert_eq!(host.store.seen().open_views, 1);

    let ((entered, has_entered), (leave, may_leave)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let work = move || (entered.send(()).unwrap(), may_leave.recv());
        scope.spawn(|| host.engine.without_views(work));
        let deadline = Instant::now() + DEADLINE;
        while has_entered.try_recv().is_err() {
            assert!(Instant::now() < deadline);
            stepper.step(still_time());
        }
        let views = host.store.calls(Call::View);
        checker.drain(&mut feed, &mut stepper);
        assert!(checker.changes < 50);
        assert_eq!(host.store.calls(Call::View), views);
        assert_eq!(host.store.seen().open_views, 0);
        drop(leave);
    });
    checker.drain(&mut feed, &mut stepper);
    assert_eq!(checker.changes, 50);
    host.engine.close();
    host.engine.without_views(|| ());
}

fn limited(store: SpyStore) -> SpyStore {
    store.seen().limits = Limits::default().key_bytes(511).value_bytes(1000);
    store
}

#[test]
fn a_change_that_the_store_cannot_hold_is_refused_before_anything_is_written() {
    let host = TestHost::threaded_on(limited(SpyStore::default()), Config::new());
    host.engine
        .set_topology(0, Topology::new(["a"]).unwrap())
        .unwrap();
    let (partition, bytes) = (host.partition(0), [b'x'; 1001]);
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
        let prepared = host.engine.prepare(0, edit, DurabilityLevel::Majority);
        assert_eq!(prepared.unwrap_err().to_string(), refusal);
    }
    let longest = Edit::put(&bytes[..511], &bytes[..1000]);
    let write = host.engine.prepare(0, longest, DurabilityLevel::Majority);
    assert_eq!(write.unwrap().wait(), Ok(Seqno(2)));
}

#[test]
fn an_open_prepare_that_the_store_cannot_hold_is_aborted_once_it_declares_its_limits() {
    for topology in [None, Some(Topology::new(["a"]).unwrap())] {
        let (host, _background) = TestHost::stepped(Config::new());
        host.engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        for key in [&[b'x'; 600][..], b"short"] {
            let write = host
                .engine
                .prepare(0, Edit::put(key, b"v"), DurabilityLevel::Majority);
            drop(write.unwrap());
        }
        let (host, mut background) =
            TestHost::stepped_on(limited(host.store.clone()), Config::new());
        host.engine.set_role(0, Role::Active).unwrap();
        host.engine.set_topology(0, topology).unwrap();
        host.engine.commit_inherited(0).unwrap();
        let mut stepper = background.stepper();
        while stepper.step(still_time()) {}
        assert_eq!(host.partition(0).info().open_prepares, 0);
        assert_eq!(host.state().len(), 1);
    }
}

#[test]
fn a_store_with_data_gains_partitions_only_if_the_host_asks() {
    // A first open may have been interrupted, so a store with no data may gain them.
    let store = TestHost::threaded(tiny(1)).store;
    let host = TestHost::threaded_on(store, tiny(2));
    host.put_in(1, "k", "v");
    host.engine.close();
    let saves = host.store.calls(Call::Save);
    let refusal = Engine::open(host.store.clone(), tiny(4)).unwrap_err();
    assert!(matches!(
        refusal,
        OpenError::TooManyPartitions {
            stored: 2,
            configured: 4,
            ..
        }
    ));
    assert_eq!(host.store.calls(Call::Save), saves);

    drop(Engine::open(host.store.clone(), tiny(4).add_partitions(true)).unwrap());
    TestHost::threaded_on(host.store.clone(), tiny(4)).put_in(3, "k", "v");
}

#[test]
fn a_failed_sync_fences_a_partition_in_a_transaction_on_a_store_with_no_writer() {
    let endings = ["publish", "abort", "drop"].into_iter();
    for (ending, fences_first) in endings.flat_map(|ending| [(ending, true), (ending, false)]) {
        let (host, mut background) = TestHost::stepped(Config::new());
        let (mut stepper, partition) = (background.stepper(), host.partition(0));
        host.store.inject(Call::Writer, Fault::Error);
        let mut feed = host.subscribe(Request::from_start());
        host.write(0, &[Edit::put(b"unsynced", b"v")], Durability::Buffered);
        let mut txn = partition.begin().unwrap();
        let change = Edit::put(b"k", b"v").at(txn.put(b"k", b"v").unwrap());
        partition.sync_point().mark_failed("the disk has failed");
        while fences_first && stepper.step(still_time()) {}
        match ending {
            "publish" => {
                host.store.data.commit(0, &[change], Durability::Synced);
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

        host.engine.reopen_partition(0).unwrap();
        host.put("after", "v");
    }
}

#[test]
fn a_fence_during_a_transaction_ends_the_wait_of_a_synchronous_write() {
    let (host, mut background) = TestHost::stepped(Config::new());
    let (mut stepper, partition) = (background.stepper(), host.partition(0));
    let topology = Topology::new(["a", "b"]).unwrap();
    host.engine.set_topology(0, topology).unwrap();
    let write = (host.engine).prepare(0, Edit::put(b"k", b"v"), DurabilityLevel::Majority);
    let mut write = write.unwrap();
    host.write(0, &[Edit::put(b"unsynced", b"v")], Durability::Buffered);
    host.store.inject(Call::Writer, Fault::Error);
    let txn = partition.begin().unwrap();
    partition.sync_point().mark_failed("the disk has failed");
    while stepper.step(still_time()) {}
    assert!(matches!(write.outcome(), Some(Err(_))));
    txn.abort();
}

#[test]
fn a_second_engine_on_a_memory_store_does_not_use_a_seqno_again() {
    let store = MemoryStore::new();
    let [first, second] = [b"a", b"b"].map(|key| {
        let (engine, store) = (Engine::open(store.clone(), Config::new()).unwrap(), &store);
        move || {
            let partition = engine.partition(0).unwrap();
            store.write(&partition, [Edit::put(key, b"")], Durability::Synced)
        }
    });
    assert_eq!(first().unwrap(), Seqno(1));
    assert!(matches!(second(), Err(WriteError::NotOwner)));
    assert_eq!(store.get(0, b"b"), None);
    assert_eq!(first().unwrap(), Seqno(2));
}
