//! A database with its engine.

use std::fmt;

use redb::{TableDefinition, TableHandle};

use super::error::{AttachError, FileError, TableError, WriteError};
use super::options::Options;
use super::records::newest;
use super::store::RedbStore;
use super::transaction::WriteTransaction;
use super::{attach, view};
use crate::change::{Metadata, PartitionId, Seqno, partition_of};
use crate::engine::Engine;
use crate::stores::adapter::claim::Claim;
use crate::stores::adapter::feed::Feed;
use crate::stores::adapter::leases::report;
use crate::sync::Arc;

/// A change feed over some tables of a redb database.
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the
/// database; [`close`](Self::close) syncs first.
pub struct RedbFeed {
    feed: Feed<RedbStore>,
    /// Last, so that it outlasts the engine's threads.
    _claim: Claim<Arc<redb::Database>>,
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
    /// written then. Also if a new table has rows in a partition that is not active,
    /// redb fails, or the engine cannot start.
    pub fn attach(
        db: impl Into<Arc<redb::Database>>,
        options: Options,
    ) -> Result<Self, AttachError> {
        let db = db.into();
        let _claim = Claim::new(Arc::clone(&db)).ok_or(AttachError::AlreadyAttached)?;
        let feed = Feed::open(attach::prepare(db, &options)?, options.config)?;
        let attached = Self { feed, _claim };
        attached.feed.add_tables(&options.tables)?;
        attached.sync().map_err(TableError::from)?;
        Ok(attached)
    }

    /// Feeds `table` from now on, as [`Options::table`] does at attach, and returns its collection.
    /// A table that is fed already keeps the one that it has.
    ///
    /// Blocks while a transaction is under way, while it adopts the table's rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the name is reserved or over 251 bytes, the table has other types or too large a row, no
    /// partition is active or that of a row is not, there are too many tables, or redb fails.
    pub fn create_table(
        &self,
        table: TableDefinition<'_, &'static [u8], &'static [u8]>,
    ) -> Result<u32, TableError> {
        let collection = self.feed.create_table(table.name())?;
        self.sync()?;
        Ok(collection)
    }

    /// Drops a fed table's collection, and its rows, in each active partition. Subscribers get
    /// one event and no tombstones. The table is deleted once no partition holds it.
    ///
    /// Blocks while a transaction is under way, while it removes the rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the table is not fed or is the first, no partition is active, one of its keys has a
    /// synchronous write open, its adoption is unfinished and cannot be finished, or redb fails.
    pub fn drop_table(&self, table: impl TableHandle) -> Result<(), TableError> {
        self.feed.drop_table(table.name())?;
        Ok(self.sync()?)
    }

    /// The engine: for subscribing, replication, synchronous writes, and managing partitions.
    /// Wait-free.
    ///
    /// Begin transactions with [`begin_write`](Self::begin_write), never on its partitions.
    pub fn engine(&self) -> &Engine {
        &self.feed.engine
    }

    /// The database, for reading. A write to a fed table through it reaches no subscriber.
    /// Wait-free.
    pub fn database(&self) -> &redb::Database {
        &self.feed.store.db
    }

    /// The [collection](crate::Metadata::collection) of a table's changes, if it is fed and has
    /// been announced. Lock-free.
    pub fn collection(&self, table_name: &str) -> Option<u32> {
        self.feed.collection(table_name)
    }

    /// The name of the table that holds a collection. Lock-free.
    pub fn table_name(&self, collection: u32) -> Option<String> {
        self.feed.table_name(collection)
    }

    /// The seqno and metadata of the row that `txn` sees for `key`, if it sees one. Blocks on
    /// redb's file, and reads as much of the journal as is the partition's: up to 4 MiB.
    ///
    /// # Errors
    ///
    /// If `txn` is of a database with no feed, the feed's records are damaged, or redb fails.
    pub fn metadata(
        &self,
        txn: &redb::ReadTransaction,
        collection: u32,
        key: &[u8],
    ) -> Result<Option<(Seqno, Metadata)>, FileError> {
        let partition = partition_of(key, self.feed.engine.partition_count());
        newest::live(txn, partition, collection, key)
    }

    /// Whether the rows that `txn` sees of `partition` are a state that the partition has had.
    /// It is false while a replica has only part of a snapshot, or is otherwise not
    /// [whole](crate::PartitionInfo::is_whole), as in its first copy or after a rollback. A
    /// partition that does not exist, or has never been told to follow, is consistent. Blocks on
    /// redb's file.
    ///
    /// # Errors
    ///
    /// If `txn` is of a database with no feed, the partition's records are damaged, or redb fails.
    pub fn is_consistent(
        &self,
        txn: &redb::ReadTransaction,
        partition: PartitionId,
    ) -> Result<bool, FileError> {
        view::is_consistent(txn, partition)
    }

    /// Starts a transaction. Blocks while another is under way, or the engine is writing.
    ///
    /// A partition that has become active since the last one first hears of the tables it lacks,
    /// and an adoption that was cut short goes on. That blocks while it reads the table's rows.
    ///
    /// # Errors
    ///
    /// If redb fails, as it does from a failed commit until the database is opened again.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>, WriteError> {
        Ok(WriteTransaction::begin(self.feed.lock())?)
    }

    /// Makes every buffered commit durable with one sync, and releases them to the subscribers.
    /// Blocks on the disk, and while a transaction is under way.
    ///
    /// # Errors
    ///
    /// If redb fails. The partitions with buffered commits are then fenced.
    pub fn sync(&self) -> Result<(), WriteError> {
        let mut writer = self.feed.store.lock();
        // Even with no partition to release, a buffered commit may have written to unfed tables.
        let points = writer.unsynced.take(self.feed.store.roster.partitions());
        Ok(report(points, self.feed.store.fsync())?)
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

impl AsRef<Engine> for RedbFeed {
    fn as_ref(&self) -> &Engine {
        self.engine()
    }
}

impl fmt::Debug for RedbFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.feed.debug("RedbFeed", f)
    }
}
