//! An engine over a tiny store, written to as a host would.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use seqfeed_loom::{Background, Config, Durability, Engine, Partition, Request, Transaction};

use super::Reader;
use super::store::{Row, TinyStore};

/// The shortest record that shares no loom cell with its neighbours.
pub const SMALL_BYTES: usize = 64;
/// A record that fills a backfill chunk.
pub const CHUNK_BYTES: usize = 256;
/// A record that fills a segment of the log.
pub const SEGMENT_BYTES: usize = 1024;

/// One partition, two segments, and nothing that depends on the clock or on chance.
pub fn config() -> Config {
    Config::new()
        .memory_budget_bytes(2 * SEGMENT_BYTES)
        .backfill_threads(1)
        .look_interval(Duration::ZERO)
        .view_timeout(Duration::MAX)
        .seed(1)
}

/// A handle on the engine and on one of its partitions, at first number 0.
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

    /// One synced transaction, with a record of each size.
    pub fn publish(&self, record_bytes: &[usize]) {
        self.publish_as(Durability::Synced, record_bytes);
    }

    pub fn publish_as(&self, durability: Durability, record_bytes: &[usize]) {
        let mut txn = self.partition.begin().unwrap();
        self.commit(&mut txn, record_bytes);
        txn.publish(durability);
    }

    /// Commits one record, and never tells the engine whether that worked.
    pub fn drop_transaction(&self) {
        self.commit(&mut self.partition.begin().unwrap(), &[SMALL_BYTES]);
    }

    pub fn backfills(&self) -> u64 {
        self.engine.stats().backfills
    }
}
