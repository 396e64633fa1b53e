//! In a steady state, writing, reading and encoding allocate nothing.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seqfeed::{
    Config, Durability, Edit, Engine, Event, Metadata, Partition, Request, Subscription,
    TryRecvError,
};

use crate::meter::allocations;
use crate::store::ComputedStore;

/// There are so few keys that a batch has some of them twice.
const KEYS: u64 = 7;
const PARTITIONS: u16 = 2;
/// How many changes each partition gets before the next read.
const BURSTS: [u64; 4] = [1, 1, 2, 12];
/// This many cycles of bursts fill the log twice.
const CYCLES: usize = 40;

struct Host {
    store: Arc<ComputedStore>,
    engine: Engine,
    partitions: Vec<Partition>,
}

impl Host {
    fn open() -> Self {
        let store = Arc::new(ComputedStore::new(PARTITIONS, |_| KEYS));
        let config = Config::new()
            .partitions(PARTITIONS)
            .memory_budget_bytes(2 << 20);
        let engine = Engine::open(Arc::clone(&store), config).unwrap();
        let partitions = (0..PARTITIONS)
            .map(|id| engine.partition(id).unwrap())
            .collect();
        Self {
            store,
            engine,
            partitions,
        }
    }

    /// Returns the seqno that every partition has reached.
    fn write(&self, burst: u64) -> u64 {
        for partition in &self.partitions {
            (0..burst).for_each(|_| self.store.write_next(partition));
        }
        self.store.contents(0).high
    }

    /// Runs `burst` until all memory has been used once, and then as often again. Returns how many
    /// allocations it reported in that second half.
    fn once_steady(&self, mut burst: impl FnMut(u64) -> u64) -> u64 {
        let mut run = || BURSTS.repeat(CYCLES).into_iter().map(&mut burst).sum();
        assert!(run() > 0, "the log's first lap allocates");
        let allocated = run();
        assert_eq!(self.engine.stats().backfills, 0);
        allocated
    }
}

fn allocations_in(work: impl FnOnce()) -> u64 {
    let before = allocations();
    work();
    allocations() - before
}

/// Reads until there is nothing, which sets the reader's wait flag, so that the next write has to
/// notify it.
fn drain(feed: &mut Subscription, through: u64) {
    loop {
        match feed.try_recv() {
            Ok(Some(Event::Batch(batch))) => {
                batch.changes().for_each(|change| _ = black_box(change))
            }
            Err(TryRecvError::Empty) => break,
            other => panic!("{other:?}"),
        }
    }
    assert!((0..PARTITIONS).all(|id| feed.position(id).unwrap().seqno().0 == through));
}

#[test]
fn writing_and_reading() {
    let host = Host::open();
    let mut feeds = [(); 3].map(|()| host.engine.subscribe(Request::from_now()).unwrap());
    let allocated = host.once_steady(|burst| {
        allocations_in(|| {
            let through = host.write(burst);
            feeds.iter_mut().for_each(|feed| drain(feed, through));
            assert!(feeds[0].recv_timeout(Duration::from_nanos(1)).is_err());
        })
    });
    assert_eq!(allocated, 0);
}

#[test]
fn transactions_of_many_changes_with_metadata() {
    let (host, mut metadata) = (Host::open(), Metadata::default());
    (metadata.collection, metadata.cas) = (8, 1);
    let allocated = host.once_steady(|burst| {
        allocations_in(|| {
            let mut transaction = host.partitions[0].begin().unwrap();
            for _ in 0..burst {
                transaction
                    .stage(Edit::put(b"key", &[0; 8000]).with_metadata(metadata))
                    .unwrap();
                transaction.delete(b"key").unwrap();
            }
            transaction.publish(Durability::Buffered);
            host.partitions[0].sync_point().mark_durable();
        })
    });
    assert_eq!(allocated, 0);
}

/// A batch that loses a change is a copy, allocated and then shrunk. Only the longest burst has any
/// to lose.
#[test]
fn reading_only_the_latest() {
    let host = Host::open();
    let request = Request::from_now().latest_only();
    let mut feed = host.engine.subscribe(request).unwrap();
    let allocated = host.once_steady(|burst| {
        let allocated = allocations_in(|| drain(&mut feed, host.write(burst)));
        let copies = if burst > KEYS { PARTITIONS } else { 0 };
        allocated.saturating_sub(2 * u64::from(copies))
    });
    assert_eq!(allocated, 0);
}

#[cfg(feature = "memory")]
#[test]
fn encoding_for_a_replica() {
    use std::task::{Context, Wake, Waker};

    use seqfeed::Role;
    use seqfeed::dcp::{Consumer, ConsumerConfig, Producer, ProducerConfig};
    use seqfeed::stores::memory::MemoryStore;

    // Unlike `Waker::noop`, an executor's waker passes `will_wake`, and so is not stored again.
    struct Task(std::thread::Thread);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Task(std::thread::current())));

    let host = Host::open();
    let config = Config::new().partitions(PARTITIONS).role(Role::Replica);
    let (replica, mut background) = Engine::open_unthreaded(MemoryStore::new(), config).unwrap();
    let mut producer = Producer::new(&host.engine, ProducerConfig::new()).unwrap();
    let mut consumer = Consumer::connect(&replica, ConsumerConfig::new("replica")).unwrap();
    (0..PARTITIONS).for_each(|id| consumer.add_stream(id).unwrap());
    let (mut stepper, now) = (background.stepper(), Instant::now());
    let (context, mut up, mut down) = (&mut Context::from_waker(&waker), Vec::new(), Vec::new());

    let allocated = host.once_steady(|burst| {
        let (through, mut allocated) = (host.write(burst), 0);
        let is_behind = |id| replica.partition(id).unwrap().high_seqno().0 < through;
        while (0..PARTITIONS).any(is_behind) {
            assert!(
                now.elapsed() < Duration::from_secs(60),
                "the replica is stuck"
            );
            let _ = consumer
                .poll_transmit(context, now, &mut up)
                .map(Result::unwrap);
            allocated += allocations_in(|| {
                producer.receive(&up, now).unwrap();
                let _ = producer
                    .poll_transmit(context, now, &mut down)
                    .map(Result::unwrap);
            });
            consumer.receive(&down, now).unwrap();
            stepper.step(now);
            up.clear();
            down.clear();
        }
        allocated
    });
    assert_eq!(allocated, 0);
}

#[cfg(feature = "net")]
#[test]
fn serving_a_remote_subscriber() {
    use seqfeed::net::{ClientConfig, RemoteSubscription, Server, ServerConfig};
    use tokio::runtime::{Builder, Runtime};

    // The server runs on this thread, which is the one that is counted, and the client on another.
    let host = Host::open();
    let here = Builder::new_current_thread().enable_all().build().unwrap();
    let listener = here
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = Server::new(&host.engine, ServerConfig::new("a")).unwrap();
    here.spawn(server.serve(listener));
    let (elsewhere, (report, mut reached)) =
        (Runtime::new().unwrap(), tokio::sync::watch::channel(0));
    elsewhere.spawn(async move {
        let (client, request) = (ClientConfig::new(), Request::from_start());
        let mut feed = RemoteSubscription::connect(&address, &client, request)
            .await
            .unwrap();
        while let Ok(Some(Event::Batch(_))) = feed.recv().await {
            let lowest = feed.positions().iter().map(|at| at.seqno().0).min();
            report.send_replace(lowest.unwrap());
        }
    });

    let allocated = host.once_steady(|burst| {
        allocations_in(|| {
            let through = host.write(burst);
            let arrival = reached.wait_for(|&seqno| seqno == through);
            let arrived = here
                .block_on(async { tokio::time::timeout(Duration::from_secs(60), arrival).await });
            arrived.unwrap().unwrap();
        })
    });
    assert_eq!(allocated, 0);
}

/// A chunk takes two allocations, for its bytes and its boxed reply, and the queues add a few.
#[test]
fn a_backfill_allocates_by_the_chunk() {
    const ROWS: u64 = 20_000;
    let store = Arc::new(ComputedStore::new(1, |_| ROWS));
    let (engine, _) = Engine::open_unthreaded(Arc::clone(&store), Config::new()).unwrap();
    (0..ROWS).for_each(|_| store.write_next(&engine.partition(0).unwrap()));
    drop(engine);

    let (engine, mut background) = Engine::open_unthreaded(store, Config::new()).unwrap();
    let mut feed = engine.subscribe(Request::from_start().until_now()).unwrap();
    let (mut stepper, mut chunks, mut changes) = (background.stepper(), 0, 0);
    let allocated = allocations_in(|| {
        loop {
            match feed.try_recv() {
                Ok(Some(Event::Batch(batch))) => {
                    (chunks, changes) = (chunks + 1, changes + batch.changes().count() as u64)
                }
                Ok(Some(Event::End(_))) => break,
                Err(TryRecvError::Empty) => assert!(stepper.step(Instant::now())),
                other => panic!("{other:?}"),
            }
        }
    });
    assert_eq!(changes, ROWS);
    assert!(
        chunks < ROWS / 50 && allocated < 3 * chunks,
        "{allocated} for {chunks} chunks"
    );
}
