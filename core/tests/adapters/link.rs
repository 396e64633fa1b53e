//! A DCP connection between two feeds, driven by the test's own thread.

use std::error::Error;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use seqfeed::StoreError;
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Producer, ProducerConfig, SchemaMismatch,
    StreamFailure,
};

use super::feeds::{Feed, until};

pub struct Link<'a> {
    feeds: [&'a dyn Feed; 2],
    producer: Producer,
    pub consumer: Consumer,
    partitions: Vec<u16>,
    /// How many more bytes may reach the consumer. The rest are lost.
    pub allowance: usize,
    events: Vec<ConsumerEvent>,
}

impl<'a> Link<'a> {
    /// Streams every partition of `active`. The replica's node is "b".
    pub fn new(active: &'a impl Feed, replica: &'a impl Feed) -> Self {
        Self::of(0..active.engine().partition_count(), active, replica)
    }

    pub fn of(
        partitions: impl IntoIterator<Item = u16>,
        active: &'a impl Feed,
        replica: &'a impl Feed,
    ) -> Self {
        let partitions = Vec::from_iter(partitions);
        let config = ConsumerConfig::new("b").batch_bytes(32 << 10);
        let mut consumer = Consumer::connect(replica.engine(), config).unwrap();
        for &partition in &partitions {
            consumer.add_stream(partition).unwrap();
        }
        Self {
            feeds: [active, replica],
            producer: Producer::new(active.engine(), ProducerConfig::new()).unwrap(),
            consumer,
            partitions,
            allowance: usize::MAX,
            events: Vec::new(),
        }
    }

    pub fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        until(|| {
            self.exchange().unwrap();
            is_done(self)
        });
    }

    /// Runs until the producer closes the connection.
    #[allow(dead_code, reason = "only redb has typed tables")]
    pub fn disconnect(mut self) -> Disconnect {
        let mut cause = None;
        until(|| {
            cause = self.exchange().err();
            cause.is_some()
        });
        cause.unwrap()
    }

    /// Runs until a stream has failed because the two feeds are not declared alike.
    pub fn mismatch(mut self) -> SchemaMismatch {
        let mismatch = |event: &ConsumerEvent| match event {
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Schema(mismatch),
                ..
            } => Some(mismatch.clone()),
            _ => None,
        };
        self.run_until(|link| link.events.iter().find_map(mismatch).is_some());
        self.events.iter().find_map(mismatch).unwrap()
    }

    /// Runs until the replica durably has all that the active has.
    pub fn converge(&mut self) {
        self.run_until(|link| {
            link.partitions.iter().all(|&id| {
                let [active, replica] = link.feeds.map(|feed| feed.engine().partition(id).unwrap());
                active.info().failover_log == replica.info().failover_log
                    && active.high_seqno() == replica.durable_seqno()
            })
        });
    }

    /// Runs until the replica's store has failed a stream with an `E`.
    pub fn refusal<E: Error + Clone + 'static>(mut self) -> E {
        let reason = |event: &ConsumerEvent| match event {
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Store(StoreError::Failed(cause)),
                ..
            } => cause.downcast_ref::<E>().cloned(),
            _ => None,
        };
        self.run_until(|link| link.events.iter().find_map(reason).is_some());
        self.events.iter().find_map(reason).unwrap()
    }

    fn exchange(&mut self) -> Result<(), Disconnect> {
        let (mut context, now) = (Context::from_waker(Waker::noop()), Instant::now());
        let mut bytes = Vec::new();
        if let Poll::Ready(sent) = self.consumer.poll_transmit(&mut context, now, &mut bytes) {
            sent.unwrap();
            self.producer.receive(&bytes, now).unwrap();
        }
        bytes.clear();
        if let Poll::Ready(sent) = self.producer.poll_transmit(&mut context, now, &mut bytes) {
            sent?;
            bytes.truncate(self.allowance);
            self.allowance -= bytes.len();
            self.consumer.receive(&bytes, now).unwrap();
        }
        while let Some(event) = self.consumer.next_event() {
            if let ConsumerEvent::StreamFailed {
                partition, cause, ..
            } = &event
            {
                match cause {
                    StreamFailure::Guard(cause) => {
                        panic!("the replica refused its source: {cause}")
                    }
                    // The store's comparison runs in the background, and may end after a stream began.
                    StreamFailure::StaleKeys => self.consumer.add_stream(*partition).unwrap(),
                    _ => {}
                }
            }
            self.events.push(event);
        }
        Ok(())
    }
}
