//! An engine over a tiny store, to which the models write as a host would.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use seqfeed_loom::{
    Background, Config, Durability, Engine, Partition, Request, Role, Seqno, Store, Topology,
    Transaction, Unavailable,
};

use super::Reader;
use super::store::{Row, TinyStore};

/// A record of which several fit in a chunk.
pub const SMALL_BYTES: usize = 64;
/// A record that fills a backfill chunk.
pub const CHUNK_BYTES: usize = 256;
/// A record that fills a segment of the log.
pub const SEGMENT_BYTES: usize = 1024;

/// Configures one partition, two segments, and nothing that depends on the clock or on chance.
pub fn config() -> Config {
    Config::new()
        .memory_budget_bytes(2 * SEGMENT_BYTES)
        .backfill_threads(1)
        .look_interval(Duration::ZERO)
        .view_timeout(Duration::MAX)
        .seed(1)
}

/// Does all the work that is queued for the engine's threads.
pub fn work_until_idle(background: &mut Background) {
    let mut stepper = background.stepper();
    while stepper.step(Instant::now()) {}
}

/// A handle on the engine and on one of its partitions, at first number 0.
///
/// A closure that names only `store` or `partition` captures no more, and lets the engine close.
#[derive(Clone)]
pub struct Host {
    pub engine: Rc<Engine>,
    pub store: Arc<TinyStore>,
    pub partition: Partition,
}

impl Host {
    /// Opens a store that holds a row of each size.
    pub fn open(record_bytes: &[usize]) -> (Self, Background) {
        Self::open_with(config(), record_bytes)
    }

    pub fn open_with(config: Config, record_bytes: &[usize]) -> (Self, Background) {
        let store = TinyStore::holding(record_bytes);
        let (engine, background) = Engine::open_unthreaded(Arc::clone(&store), config).unwrap();
        let host = Self {
            partition: engine.partition(0).unwrap(),
            engine: Rc::new(engine),
            store,
        };
        (host, background)
    }

    pub fn subscribe(&self, request: Request) -> Reader {
        Reader::new(self, self.engine.subscribe(request).unwrap())
    }

    /// Subscribes, and makes the stream ask for its first chunks.
    pub fn start_backfill(&self, request: Request) -> Reader {
        let mut reader = self.subscribe(request);
        assert!(!reader.try_read());
        assert_eq!(self.backfills(), 1);
        reader
    }

    pub fn set_topology(&self, nodes: &[&str]) {
        let topology = Topology::new(nodes.iter().copied()).unwrap();
        self.engine.set_topology(0, topology).unwrap();
    }

    /// Stages a record of each size, and commits them to the store.
    pub fn commit(&self, txn: &mut Transaction<'_>, record_bytes: &[usize]) {
        let stage = |&bytes| {
            let row = Row::new(txn.last_seqno().0 + 1, bytes);
            assert_eq!(txn.put(&row.key, &row.value).unwrap(), row.seqno);
            row
        };
        let rows = record_bytes.iter().map(stage).collect();
        self.store.commit(self.partition.id(), rows);
    }

    /// Publishes one synced transaction, with a record of each size.
    pub fn publish(&self, record_bytes: &[usize]) {
        self.publish_as(Durability::Synced, record_bytes);
    }

    pub fn publish_as(&self, durability: Durability, record_bytes: &[usize]) {
        let mut txn = self.partition.begin().unwrap();
        self.commit(&mut txn, record_bytes);
        txn.publish(durability);
    }

    /// Publishes one record under the store's write lock, as a host must if the engine writes too.
    /// The other methods take no lock, because a lock would hide a missing ordering in the engine.
    pub fn publish_unless_dead(&self) -> bool {
        let _lock = self.store.writer().unwrap();
        let mut txn = match self.partition.begin() {
            Ok(txn) => txn,
            Err(Unavailable::NotActive {
                role: Role::Dead, ..
            }) => return false,
            Err(other) => panic!("refused because {other}"),
        };
        self.commit(&mut txn, &[SMALL_BYTES]);
        txn.publish(Durability::Synced);
        true
    }

    /// Commits one record, and drops the transaction without a publish or an abort.
    pub fn drop_transaction(&self) {
        self.commit(&mut self.partition.begin().unwrap(), &[SMALL_BYTES]);
    }

    pub fn stored_rows(&self) -> Vec<Row> {
        self.store.rows(self.partition.id())
    }

    pub fn stored_seqno(&self) -> Seqno {
        self.store.high_seqno(self.partition.id())
    }

    pub fn synced_seqno(&self) -> Seqno {
        self.store.synced_seqno(self.partition.id())
    }

    pub fn backfills(&self) -> u64 {
        self.engine.stats().backfills
    }
}
