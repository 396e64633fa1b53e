//! A database with its engine.

use std::fmt;

use super::attach;
use super::claim::Claim;
use super::error::{AttachError, WriteError};
use super::options::Options;
use super::records::Retention;
use super::store::RedbStore;
use super::transaction::{Unsynced, WriteTransaction};
use crate::engine::Engine;
use crate::partition::Partition;
use crate::sync::{Arc, Mutex};

/// A change feed over some tables of a redb database.
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the
/// database; [`close`](Self::close) syncs first.
pub struct RedbFeed {
    engine: Engine,
    store: Arc<RedbStore>,
    partitions: Box<[Partition]>,
    tombstones_each: u64,
    writer: Mutex<Unsynced>,
    /// Last, so that it outlasts the engine's threads.
    _claim: Claim,
}

impl RedbFeed {
    /// Opens the feed of `db`, or starts one, and adopts the rows of each table that is new to it.
    ///
    /// Blocks on redb's file and its write lock. Adopting and verifying read every row.
    ///
    /// # Errors
    ///
    /// If `db` has a feed already, the options are wrong or do not suit the file, an existing row
    /// is too large, or the feed's records are damaged or of a newer format: nothing has been
    /// written then. Also if redb fails, or the engine cannot start.
    pub fn attach(
        db: impl Into<Arc<redb::Database>>,
        options: Options,
    ) -> Result<Self, AttachError> {
        let db = db.into();
        let claim = Claim::new(&db)?;
        let store = Arc::new(attach::prepare(db, &options)?);
        let engine = Engine::open(Arc::clone(&store), options.config)?;
        let count = engine.partition_count();
        let partition = |id| engine.partition(id).expect("the id is below the count");
        Ok(Self {
            partitions: (0..count).map(partition).collect(),
            tombstones_each: options.keep_tombstones.div_ceil(count.into()),
            writer: Mutex::default(),
            engine,
            store,
            _claim: claim,
        })
    }

    /// The engine: for subscribing, and for purging, deleting and creating partitions. Wait-free.
    ///
    /// Begin transactions with [`begin_write`](Self::begin_write), never on its partitions.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The database, for reading. A write to a fed table through it reaches no subscriber.
    /// Wait-free.
    pub fn database(&self) -> &redb::Database {
        &self.store.db
    }

    /// The [collection](crate::Metadata::collection) of a table's changes, if it is fed. Wait-free.
    pub fn collection(&self, table_name: &str) -> Option<u32> {
        Some(self.store.catalog.by_name(table_name)?.collection)
    }

    /// Starts a transaction. Blocks while another is under way.
    ///
    /// # Errors
    ///
    /// If redb fails, as it does from a failed commit until the database is opened again.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>, WriteError> {
        let retention = Retention {
            tombstones_each: self.tombstones_each,
            partitions: &self.partitions,
        };
        let writer = self.writer.lock();
        Ok(WriteTransaction::begin(&self.store, retention, writer)?)
    }

    /// Makes every buffered commit durable with one sync, and releases them to the subscribers.
    /// Blocks on the disk, and while a transaction is under way.
    ///
    /// # Errors
    ///
    /// If redb fails. The watermarks then stay where they were.
    pub fn sync(&self) -> Result<(), WriteError> {
        let mut unsynced = self.writer.lock();
        // Even with no partition to release, a buffered commit may have written to unfed tables.
        self.store.fsync()?;
        unsynced.raise_watermarks(&self.partitions);
        Ok(())
    }

    /// Syncs, [closes the engine](Engine::close) and lets go of the database. Blocks on all three.
    ///
    /// # Errors
    ///
    /// If the sync fails. The feed is closed all the same.
    pub fn close(self) -> Result<(), WriteError> {
        self.sync()
    }
}

impl fmt::Debug for RedbFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedbFeed")
            .field("tables", &self.store.catalog.tables)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }
}
