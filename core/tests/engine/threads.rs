//! Tests that run writers, readers and the engine on real threads.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;

use seqfeed::{Config, Durability, Edit, Engine, Event, Request, Store, TryRecvError};

use crate::support::*;

const PARTITIONS: u16 = 3;
const TRANSACTIONS: u64 = 4000;

/// Each transaction gives `left` and `right` the same value, around a filler of varying size.
fn write(host: &TestHost, id: u16) {
    let (partition, mut random) = (host.partition(id), fastrand::Rng::with_seed(id.into()));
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
        host.store.data.commit(id, &changes, Durability::Buffered);
        transaction.publish(Durability::Buffered);
        if number % 5 == 0 {
            let point = partition.sync_point();
            host.store.sync().unwrap();
            point.mark_durable();
        }
    }
}

/// Reads to the end, subscribing afresh now and then, and checks that no transaction is split.
fn read(host: &TestHost, options: fn(Request) -> Request, resubscribe_every: usize) -> Checker {
    let mut checker = Checker::default();
    let done = |checker: &Checker| (0..PARTITIONS).all(|id| checker.seqno(id) == 3 * TRANSACTIONS);
    while !done(&checker) {
        let mut feed = host.subscribe(options(checker.positions.clone().into()));
        for _ in 0..resubscribe_every {
            let Some(Event::Batch(batch)) = feed.recv_timeout(DEADLINE).unwrap() else {
                panic!("nothing but batches was due");
            };
            checker.apply(&batch);
            let value = |key: &[u8]| checker.state.get(&(batch.partition(), 0, key.to_vec()));
            assert!(!batch.is_consistent() || value(b"left") == value(b"right"));
            if done(&checker) {
                break;
            }
        }
    }
    checker
}

#[test]
fn parallel_writers_and_readers_agree_under_a_small_budget() {
    let host = &TestHost::threaded(
        Config::new()
            .partitions(PARTITIONS)
            .memory_budget_bytes(16 << 10),
    );
    let mirrors = thread::scope(|scope| {
        let readers = [
            scope.spawn(|| read(host, |request| request, usize::MAX)),
            scope.spawn(|| {
                read(
                    host,
                    |request| request.include_buffered().low_latency(),
                    usize::MAX,
                )
            }),
            scope.spawn(|| read(host, Request::latest_only, 50)),
            scope.spawn(|| read(host, Request::include_buffered, 7)),
        ];
        (0..PARTITIONS).for_each(|id| drop(scope.spawn(move || write(host, id))));
        readers.map(|reader| reader.join().unwrap())
    });
    for checker in mirrors {
        assert_eq!(checker.state, host.state());
    }
    assert!(host.engine.stats().holes > 0 && host.engine.stats().backfills > 0);
}

#[test]
fn close_waits_for_the_store_and_readers_do_not() {
    let (host, _background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 3, 1));
    let host = TestHost::threaded_on(host.store.clone(), tiny(1));
    let mut feed = host.subscribe(Request::from_start());
    host.store.inject(Call::Scan, Fault::Hang);
    assert!(matches!(feed.try_recv(), Err(TryRecvError::Empty)));
    host.store.wait_until(|seen| seen.hanging == 1);
    thread::scope(|scope| {
        let closer = scope.spawn(|| {
            host.engine.close();
            host.store.seen().open_views
        });
        let cut = feed.recv();
        host.store.heal();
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
    let (host, _background) = TestHost::on_disk(tiny(1), |host| host.fill(0, 3, 1));
    let engine = Arc::new(Engine::open(host.store.clone(), tiny(1)).unwrap());
    let mut feed = engine.subscribe(Request::from_start()).unwrap();
    let (closed, on_close) = std::sync::mpsc::channel();
    let waker = Waker::from(Arc::new(Closer(engine, closed)));
    host.store.inject(Call::Scan, Fault::Hang);
    let poll = feed.poll_recv(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
    host.store.heal();
    assert_eq!(
        on_close.recv_timeout(DEADLINE).unwrap().as_deref(),
        Some("seqfeed-fill-0")
    );
}

#[test]
fn dropping_the_engine_drops_the_store_whatever_else_is_held() {
    let store = Arc::new(SpyStore::default());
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
