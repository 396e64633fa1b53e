//! A second engine that replicates over DCP, on a connection that stalls and is cut. One thread
//! drives both ends. At the end of each round, the replica must equal the source's store.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use fastrand::Rng;
use futures::executor::block_on;
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Producer, ProducerConfig, Status, StreamFailure,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Engine, Subscription};

use crate::Round;
use crate::data::PARTITIONS;
use crate::paths::RarePath;
use crate::reader::Reader;
use crate::watchdog::ThreadStatus;

pub struct Replica<'a> {
    engine: &'a Engine,
    store: &'a MemoryStore,
    /// A subscription to the replica, through which each of its states is checked.
    feed: Subscription,
    reader: Reader,
    connection: Option<Connection>,
}

struct Connection {
    producer: Producer,
    consumer: Consumer,
    /// Time stands still, so that no timer can make up for a lost wake-up.
    now: Instant,
}

impl<'a> Replica<'a> {
    pub fn new(engine: &'a Engine, store: &'a MemoryStore) -> Self {
        let reader = Reader::new(None);
        Self {
            engine,
            store,
            feed: engine.subscribe(reader.request()).unwrap(),
            reader,
            connection: None,
        }
    }

    pub fn follow(&mut self, round: &Round<'_>, mut rng: Rng, status: &ThreadStatus) {
        while !self.reader.has_all_of(round.number) {
            let connection = (self.connection)
                .get_or_insert_with(|| Connection::new(round, self.engine, &mut rng));
            status.set(format_args!("waiting for either engine, {}", self.reader));
            let event = block_on(poll_fn(|context| {
                let has_moved = connection.exchange(context, round, &mut rng);
                match self.feed.poll_recv(context) {
                    Poll::Ready(next) => Poll::Ready(next.transpose()),
                    Poll::Pending if has_moved => Poll::Ready(None),
                    Poll::Pending => Poll::Pending,
                }
            }));
            if let Some(event) = event {
                self.reader
                    .handle(&mut self.feed, event.unwrap(), round.paths);
            }
            match rng.u16(..400) {
                0 => self.connection = None,
                1..4 => {
                    status.set("stalled until the writers go on");
                    round.progress.stall(rng.usize(1..12));
                }
                _ => {}
            }
        }
        self.reader.assert_equal_to(round.store);
        self.reader.assert_equal_to(self.store);
    }
}

impl Connection {
    fn new(round: &Round<'_>, replica: &Engine, rng: &mut Rng) -> Self {
        let window_bytes = rng.choice([8 << 10, 1 << 20]).unwrap();
        let config = ConsumerConfig::new("replica").window_bytes(window_bytes);
        let mut consumer = Consumer::connect(replica, config).unwrap();
        (0..PARTITIONS).for_each(|id| consumer.add_stream(id).unwrap());
        round.paths.hit(RarePath::ReplicaConnection);
        Self {
            producer: Producer::new(round.engine, ProducerConfig::new()).unwrap(),
            consumer,
            now: Instant::now(),
        }
    }

    /// Returns whether anything happened. If not, both ends will wake the task.
    fn exchange(&mut self, context: &mut Context<'_>, round: &Round<'_>, rng: &mut Rng) -> bool {
        let (mut up, mut down) = (Vec::new(), Vec::new());
        let polled = self.consumer.poll_transmit(context, self.now, &mut up);
        assert!(!matches!(polled, Poll::Ready(Err(_))), "{polled:?}");
        self.producer.receive(&up, self.now).unwrap();
        let polled = self.producer.poll_transmit(context, self.now, &mut down);
        assert!(!matches!(polled, Poll::Ready(Err(_))), "{polled:?}");
        for piece in down.chunks(rng.usize(1..4096)) {
            self.consumer.receive(piece, self.now).unwrap();
        }

        let mut has_moved = !up.is_empty() || !down.is_empty();
        while let Some(event) = self.consumer.next_event() {
            has_moved = true;
            match event {
                ConsumerEvent::StreamStarted { .. } => {}
                ConsumerEvent::RollingBack { .. } => round.paths.hit(RarePath::ReplicaRollback),
                // A recovery ends the partition's stream, and refuses another while it lasts.
                ConsumerEvent::StreamEnded { partition, .. }
                | ConsumerEvent::StreamFailed {
                    partition,
                    cause: StreamFailure::Refused(Status::NOT_MY_VBUCKET),
                    ..
                } => self.consumer.add_stream(partition).unwrap(),
                other => panic!("{other:?}"),
            }
        }
        has_moved
    }
}
