//! The test harness: engines whose background work is stepped by hand, and endpoints that are
//! polled by hand. The test decides every interleaving, and time moves only when the test moves it.

mod frames;
mod relay;
mod scripted;

pub use frames::*;
pub use relay::{CONTROLLER, Relay};
pub use scripted::{Client, Source};

pub use crate::support::*;

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use seqfeed::cluster::{Precondition, RoleStep};
use seqfeed::dcp::wire::StreamFlags;
use seqfeed::dcp::{
    Consumer, ConsumerConfig, ConsumerEvent, Disconnect, Opcode, Producer, Status, StreamFailure,
};
use seqfeed::{
    Config, DurabilityLevel, Edit, PartitionInfo, Role, RoleError, Stepper, SyncWrite, Topology,
};

/// The tests use partition 0. The other is for [`Node::evict`].
pub fn config() -> Config {
    Config::new().partitions(2).memory_budget_bytes(256 << 10)
}

/// Sets the chain of partition 0, and has the node do the work that follows.
pub fn set_topology<const N: usize>(node: &Node, names: [Option<&str>; N]) {
    node.engine
        .set_topology(0, Topology::new(names).unwrap())
        .unwrap();
    node.work();
}

/// Returns the message that the peer refused and its status, if that closed the connection.
pub fn refusal(disconnect: &Option<Disconnect>) -> Option<(Opcode, Status)> {
    match *disconnect {
        Some(Disconnect::Refused { opcode, status, .. }) => Some((opcode, status)),
        _ => None,
    }
}

/// Returns the guard that failed a stream. Panics if there is any other event.
pub fn only_refusal(events: &[ConsumerEvent]) -> RoleError {
    match events {
        [
            ConsumerEvent::StreamFailed {
                cause: StreamFailure::Guard(cause),
                ..
            },
        ] => cause.clone(),
        other => panic!("expected one refusal, not {other:?}"),
    }
}

/// An engine, and its background work.
pub struct Node {
    host: TestHost,
    config: Config,
    pub stepper: RefCell<Stepper<'static>>,
    pub now: Cell<Instant>,
}

impl Node {
    pub fn on(store: SpyStore, config: Config) -> Self {
        let (host, background) = TestHost::stepped_on(store, config.clone());
        Self {
            host,
            config,
            stepper: RefCell::new(Box::leak(Box::new(background)).stepper()),
            now: Cell::new(still_time()),
        }
    }

    pub fn new(config: Config) -> Self {
        Self::on(SpyStore::default(), config)
    }

    /// Returns a node that runs its own threads, so that stepping it does nothing.
    pub fn threaded_on(store: SpyStore) -> Self {
        Self {
            host: TestHost::threaded_on(store, config()),
            ..Self::active()
        }
    }

    pub fn active() -> Self {
        Self::new(config())
    }

    pub fn replica() -> Self {
        Self::new(config().role(Role::Replica))
    }

    /// Returns an active node that is first in the chain `names`.
    pub fn leading<const N: usize>(names: [&str; N]) -> Self {
        let node = Self::active();
        node.engine
            .set_topology(0, Topology::new(names).unwrap())
            .unwrap();
        node
    }

    /// Returns the node as it would reopen after a crash, with only what had been synced.
    pub fn crashed(&self) -> Self {
        Self::on(self.store.after_crash(), self.config.clone())
    }

    pub fn step(&self) -> bool {
        self.stepper.borrow_mut().step(self.now.get())
    }

    pub fn work(&self) {
        assert!(!(0..1_000_000).all(|_| self.step()), "the work never ends");
    }

    pub fn pass(&self, time: Duration) {
        self.now.set(self.now.get() + time);
        self.work();
    }

    pub fn info(&self) -> PartitionInfo {
        self.partition(0).info()
    }

    pub fn high(&self) -> u64 {
        self.info().high_seqno.0
    }

    pub fn role(&self) -> Role {
        self.info().role.unwrap()
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.store
            .data
            .get(0, key.as_bytes())
            .map(|value| String::from_utf8(value).unwrap())
    }

    pub fn prepare(&self, key: &str, value: &str, level: DurabilityLevel) -> SyncWrite {
        self.engine
            .prepare(0, Edit::put(key.as_bytes(), value.as_bytes()), level)
            .unwrap()
    }

    /// Applies one step of a change of role to partition 0.
    pub fn take_step(&self, step: RoleStep) {
        let expected = Precondition::of(&self.engine.report(0));
        assert_eq!(self.engine.take_steps(vec![(0, expected, step)]), [Ok(())]);
    }

    /// Catches up with `source` under `name`, and disconnects.
    pub fn copy_from(&self, source: &Self, name: &str) {
        drop(Relay::following_as(source, self, ConsumerConfig::new(name)));
    }

    /// Returns why this node refuses to follow `source`, and checks that it has lost nothing.
    pub fn refusal_of(&self, source: &Self) -> RoleError {
        let contents = |node: &Self| (node.state(), node.high(), node.info().failover_log);
        let before = contents(self);
        let mut relay = Relay::between(source, self);
        relay.add_stream(StreamFlags::empty());
        relay.settle();
        assert!(relay.is_connected());
        assert_eq!(
            [contents(self), contents(&self.crashed())],
            [before.clone(), before]
        );
        only_refusal(&relay.consumer_events())
    }

    pub fn transcript(&self, feed: &mut seqfeed::Subscription) -> String {
        transcript(feed, &mut self.stepper.borrow_mut())
    }

    /// Evicts all of the log from memory, without taking a seqno.
    pub fn evict(&self) {
        let partition = self.partition(1);
        for _ in 0..20 {
            let mut transaction = partition.begin().unwrap();
            (0..15).for_each(|_| _ = transaction.put(b"ballast", &[0; 4000]));
            transaction.abort();
        }
    }
}

impl Deref for Node {
    type Target = TestHost;

    fn deref(&self) -> &TestHost {
        &self.host
    }
}

pub trait Endpoint {
    fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect>;
    fn transmit(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Poll<Result<(), Disconnect>>;
}

macro_rules! endpoints {
    ($($end:ty),*) => {$(
        impl Endpoint for $end {
            fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<(), Disconnect> {
                <$end>::receive(self, bytes, now)
            }

            fn transmit(&mut self, context: &mut Context<'_>, now: Instant, out: &mut Vec<u8>) -> Poll<Result<(), Disconnect>> {
                self.poll_transmit(context, now, out)
            }
        }
    )*};
}

endpoints!(Producer, Consumer);

/// An endpoint that is polled only when its contract requires it, so that a lost wake-up shows.
pub struct Driven<E> {
    end: E,
    wakes: Arc<WakeCounter>,
    waker: Waker,
    wakes_seen: usize,
    must_poll: bool,
    pub now: Instant,
    pub disconnect: Option<Disconnect>,
}

impl<E: Endpoint> Driven<E> {
    pub fn new(end: E) -> Self {
        let (wakes, waker) = WakeCounter::new();
        Self {
            end,
            wakes,
            waker,
            wakes_seen: 0,
            must_poll: true,
            now: Instant::now(),
            disconnect: None,
        }
    }

    pub fn end(&mut self) -> &mut E {
        self.must_poll = true;
        &mut self.end
    }

    pub fn pass(&mut self, time: Duration) {
        (self.now, self.must_poll) = (self.now + time, true);
    }

    /// Delivers a frame in two parts, to exercise the decoder.
    pub fn feed(&mut self, frame: &[u8]) {
        let (first, second) = frame.split_at(frame.len() / 3);
        let now = self.now;
        self.disconnect = self
            .end()
            .receive(first, now)
            .and_then(|()| self.end.receive(second, now))
            .err();
    }

    pub fn output(&mut self) -> Vec<Bytes> {
        let mut out = Vec::new();
        while std::mem::take(&mut self.must_poll) || self.wakes.count() != self.wakes_seen {
            self.wakes_seen = self.wakes.count();
            let mut context = Context::from_waker(&self.waker);
            match self.end.transmit(&mut context, self.now, &mut out) {
                Poll::Ready(Ok(())) => self.must_poll = true,
                Poll::Ready(Err(reason)) => self.disconnect = Some(reason),
                Poll::Pending => {}
            }
        }
        split(&out)
    }

    pub fn wait_to_be_woken(&self) {
        self.wakes.wait_for_more_than(self.wakes_seen);
    }

    pub fn assert_no_lost_wake(&mut self) {
        self.must_poll = true;
        let missed = self.output();
        assert!(
            missed.is_empty(),
            "it was asleep on {:?}",
            describe_all(&missed)
        );
    }
}
