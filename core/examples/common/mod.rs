//! What the examples share: a node, and a connection between two of them.

#![allow(dead_code, reason = "each example uses its own part")]

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use seqfeed::dcp::{Consumer, ConsumerConfig, ConsumerEvent, Producer, ProducerConfig};
use seqfeed::stores::memory::{MemoryStore, WriteError};
use seqfeed::{Config, Durability, Edit, Engine, Partition, Role, Seqno};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An engine of one partition.
pub struct Node {
    pub name: &'static str,
    pub store: MemoryStore,
    pub engine: Engine,
    pub partition: Partition,
}

impl Node {
    pub fn open(name: &'static str, role: Role) -> Result<Self> {
        let store = MemoryStore::new();
        let engine = Engine::open(store.clone(), Config::new().role(role))?;
        let partition = engine.partition(0)?;
        Ok(Self {
            name,
            store,
            engine,
            partition,
        })
    }

    pub fn put(&self, key: &str, value: &str) -> std::result::Result<Seqno, WriteError> {
        let edit = Edit::put(key.as_bytes(), value.as_bytes());
        self.store
            .write(&self.partition, [edit], Durability::Synced)
    }

    pub fn get(&self, key: &str) -> Option<String> {
        String::from_utf8(self.store.get(0, key.as_bytes())?).ok()
    }
}

/// Both ends of a connection, with a buffer where a socket would be.
pub struct Connection {
    producer: Producer,
    pub consumer: Consumer,
    pub events: Vec<ConsumerEvent>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Connection {
    /// Connects the two nodes, so that `replica` follows `source`.
    pub fn open(source: &Node, replica: &Node) -> Result<Self> {
        let producer = Producer::new(&source.engine, ProducerConfig::new())?;
        let mut consumer = Consumer::connect(&replica.engine, ConsumerConfig::new(replica.name))?;
        consumer.add_stream(0)?;
        Ok(Self {
            producer,
            consumer,
            events: Vec::new(),
        })
    }

    /// Carries bytes both ways until `done`, sleeping whenever neither end has any.
    pub fn run_until(&mut self, mut done: impl FnMut(&Self, &mut Context<'_>) -> bool) -> Result {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let (mut context, mut bytes) = (Context::from_waker(&waker), Vec::new());
        let give_up = Instant::now() + Duration::from_secs(60);
        loop {
            let now = Instant::now();
            let downstream = self.producer.poll_transmit(&mut context, now, &mut bytes)?;
            self.consumer.receive(&std::mem::take(&mut bytes), now)?;
            let upstream = self.consumer.poll_transmit(&mut context, now, &mut bytes)?;
            self.producer.receive(&std::mem::take(&mut bytes), now)?;
            while let Some(event) = self.consumer.next_event() {
                self.events.push(event);
            }
            if done(self, &mut context) {
                return Ok(());
            }
            if now > give_up {
                return Err("the connection did not finish within a minute".into());
            }
            if downstream.is_pending() && upstream.is_pending() {
                let deadlines = [self.producer.deadline(), self.consumer.deadline()];
                let wake_at = deadlines.into_iter().flatten().fold(give_up, Instant::min);
                thread::park_timeout(wake_at - now);
            }
        }
    }

    /// Runs until the replica has the source's high seqno and failover log.
    pub fn catch_up(&mut self, source: &Node, replica: &Node) -> Result {
        self.run_until(|_, _| {
            let (ours, theirs) = (replica.partition.info(), source.partition.info());
            (ours.high_seqno, ours.failover_log) == (theirs.high_seqno, theirs.failover_log)
        })
    }
}
