//! Tests that run writers, readers and the engine on real threads.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;

use seqfeed::{Config, Durability, Edit, Engine, Event, Request, Store, TryRecvError};

use crate::support::*;

const PARTITIONS: u16 = 3;
const TRANSACTIONS: u64 = 4000;

/// Each transaction gives `left` and `right` the same value, around a filler of varying size.
fn write(rig: &Rig, id: u16) {
    let (partition, mut random) = (rig.partition(id), fastrand::Rng::with_seed(id.into()));
    for number in 1..=TRANSACTIONS {
        let filler = vec![
            number as u8;
            if number % 97 == 0 {
                6000
            } else {
                random.usize(..600)
            }
        ];
        let (key, value) = (random.u8(..).to_string(), number.to_string());
        let middle = match random.u8(..4) {
            0 => Edit::delete(key.as_bytes()),
            _ => Edit::put(key.as_bytes(), &filler),
        };
        let edits = [
            Edit::put(b"left", value.as_bytes()),
            middle,
            Edit::put(b"right", value.as_bytes()),
        ];
        let mut transaction = partition.begin().unwrap();
        let changes = edits.map(|edit| edit.at(transaction.stage(edit).unwrap()));
        rig.store.data.commit(id, &changes, Durability::Buffered);
        transaction.publish(Durability::Buffered);
        if number % 5 == 0 {
            let point = partition.sync_point();
            rig.store.sync().unwrap();
            point.mark_durable();
        }
    }
}

/// Reads to the end, subscribing afresh now and then, and checks that no transaction is split.
fn read(rig: &Rig, options: fn(Request) -> Request, resubscribe_every: usize) -> Mirror {
    let mut mirror = Mirror::default();
    let done = |mirror: &Mirror| (0..PARTITIONS).all(|id| mirror.seqno(id) == 3 * TRANSACTIONS);
    while !done(&mirror) {
        let mut feed = rig.subscribe(options(mirror.positions.clone().into()));
        for _ in 0..resubscribe_every {
            let Some(Event::Batch(batch)) = feed.recv_timeout(DEADLINE).unwrap() else {
                panic!("nothing but batches was due");
            };
            mirror.apply(&batch);
            let value = |key: &[u8]| mirror.state.get(&(batch.partition(), 0, key.to_vec()));
            assert!(!batch.is_consistent() || value(b"left") == value(b"right"));
            if done(&mirror) {
                break;
            }
        }
    }
    mirror
}

#[test]
fn parallel_writers_and_readers_agree_under_a_small_budget() {
    let rig = &Rig::threaded(
        Config::new()
            .partitions(PARTITIONS)
            .memory_budget_bytes(16 << 10),
    );
    let mirrors = thread::scope(|scope| {
        let readers = [
            scope.spawn(|| read(rig, |request| request, usize::MAX)),
            scope.spawn(|| read(rig, Request::include_buffered, usize::MAX)),
            scope.spawn(|| read(rig, Request::latest_only, 50)),
            scope.spawn(|| read(rig, Request::include_buffered, 7)),
        ];
        (0..PARTITIONS).for_each(|id| drop(scope.spawn(move || write(rig, id))));
        readers.map(|reader| reader.join().unwrap())
    });
    for mirror in mirrors {
        assert_eq!(mirror.state, rig.state());
    }
    assert!(rig.engine.stats().holes > 0 && rig.engine.stats().backfills > 0);
}

#[test]
fn close_waits_for_the_store_and_readers_do_not() {
    let (rig, _background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 3, 1));
    let rig = Rig::threaded_on(rig.store.clone(), tiny(1));
    let mut feed = rig.subscribe(Request::from_start());
    rig.store.inject(Call::Scan, Fault::Hang);
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    rig.store.wait_until(|seen| seen.hanging == 1);
    thread::scope(|scope| {
        let closer = scope.spawn(|| {
            rig.engine.close();
            rig.store.seen().open_views
        });
        let cut = feed.recv();
        rig.store.heal();
        assert!(matches!(cut, Err(seqfeed::RecvError::Closed { .. })));
        assert_eq!(closer.join().unwrap(), 0);
    });
}

#[test]
fn close_is_safe_on_the_engines_own_thread() {
    struct Closer(Arc<Engine>, std::sync::mpsc::Sender<Option<String>>);
    impl Wake for Closer {
        fn wake(self: Arc<Self>) {
            self.0.close();
            self.1
                .send(thread::current().name().map(String::from))
                .unwrap();
        }
    }
    let (rig, _background) = Rig::on_disk(tiny(1), |rig| rig.fill(0, 3, 1));
    let engine = Arc::new(Engine::open(rig.store.clone(), tiny(1)).unwrap());
    let mut feed = engine.subscribe(Request::from_start()).unwrap();
    let (closed, on_close) = std::sync::mpsc::channel();
    let waker = Waker::from(Arc::new(Closer(engine, closed)));
    rig.store.inject(Call::Scan, Fault::Hang);
    let poll = feed.poll_recv(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
    rig.store.heal();
    assert_eq!(
        on_close.recv_timeout(DEADLINE).unwrap().as_deref(),
        Some("seqfeed-fill-0")
    );
}

#[test]
fn dropping_the_engine_drops_the_store_whatever_else_is_held() {
    let store = Arc::new(Probe::default());
    let engine = Engine::open(Arc::clone(&store), tiny(1)).unwrap();
    let partition = engine.partition(0).unwrap();
    store
        .data
        .write(&partition, [Edit::put(b"k", b"v")], Durability::Synced)
        .unwrap();
    let mut feed = engine.subscribe(Request::from_start()).unwrap();
    let batch = feed.recv().unwrap();
    drop(engine);
    assert_eq!(Arc::strong_count(&store), 1);
    drop((partition, feed, batch));
}
