//! A database with its engine.

use std::fmt;

use fjall::{Database, Snapshot};

use super::error::{AttachError, FileError, TableError, WriteError};
use super::files::Files;
use super::group::SyncStats;
use super::options::Options;
use super::store::FjallStore;
use super::transaction::WriteTransaction;
use super::{attach, view};
use crate::change::{MAX_KEY_BYTES, Metadata, PartitionId, Seqno, partition_of};
use crate::engine::Engine;
use crate::stores::adapter::claim::Claim;
use crate::stores::adapter::feed::Feed;

/// A change feed over some keyspaces of a fjall database.
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the
/// database; [`close`](Self::close) syncs first.
pub struct FjallFeed {
    feed: Feed<FjallStore>,
    /// Last, so that it outlasts the engine's threads.
    _claim: Claim<Database>,
}

impl FjallFeed {
    /// Opens the feed of `db`, or starts one, and adopts the rows of each table that is new to it.
    ///
    /// Blocks on fjall. Adopting and verifying read every row.
    ///
    /// # Errors
    ///
    /// If `db` has a feed already, the options are wrong or do not suit the database, an existing
    /// row is too large, or the feed's records are damaged or of a newer format: nothing has been
    /// written then. Also if a new table has rows in a partition that is not active,
    /// fjall fails, or the engine cannot start.
    pub fn attach(db: Database, options: Options) -> Result<Self, AttachError> {
        let _claim = Claim::new(db.clone()).ok_or(AttachError::AlreadyAttached)?;
        let feed = Feed::open(attach::prepare(db, &options)?, options.config)?;
        let attached = Self { feed, _claim };
        attached.feed.add_tables(&options.tables)?;
        attached.files().sync().map_err(FileError::from)?;
        Ok(attached)
    }

    fn files(&self) -> &Files {
        &self.feed.store.files
    }

    /// Feeds a keyspace from now on, as [`Options::table`] does at attach, and returns its
    /// collection. A table that is fed already keeps the one that it has.
    ///
    /// Blocks while a transaction is under way, while it adopts the table's rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the name is reserved, empty or over 251 bytes, the table has too large a row, no
    /// partition is active or that of a row is not, there are too many tables, or fjall fails.
    pub fn create_table(&self, name: &str) -> Result<u32, TableError> {
        let collection = self.feed.create_table(name)?;
        self.sync()?;
        Ok(collection)
    }

    /// Drops a fed table's collection, and its rows, in each active partition. Subscribers get
    /// one event and no tombstones. The keyspace is deleted once no partition holds it.
    ///
    /// Blocks while a transaction is under way, while it removes the rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the table is not fed or is the first, no partition is active, one of its keys has a
    /// synchronous write open, its adoption is unfinished and cannot be finished, or fjall fails.
    pub fn drop_table(&self, name: &str) -> Result<(), TableError> {
        self.feed.drop_table(name)?;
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
    pub fn database(&self) -> &Database {
        &self.files().db
    }

    /// A snapshot that has all of each transaction or none of it. One from the database itself can
    /// have part of a batch that is being committed. Blocks while one is.
    pub fn snapshot(&self) -> Snapshot {
        self.files().snapshot().0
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

    /// The seqno and metadata of the row that a [snapshot](Self::snapshot) of this feed has for
    /// `key`, if it has one. Blocks on fjall's files.
    ///
    /// # Errors
    ///
    /// If the feed's records are damaged, or fjall fails.
    pub fn metadata(
        &self,
        snapshot: &Snapshot,
        collection: u32,
        key: &[u8],
    ) -> Result<Option<(Seqno, Metadata)>, FileError> {
        if key.len() > MAX_KEY_BYTES {
            return Ok(None);
        }
        let partition = partition_of(key, self.engine().partition_count());
        view::newest(self.files(), snapshot, partition, collection, key)
    }

    /// Whether the rows that a [snapshot](Self::snapshot) of this feed has of `partition` are a
    /// state that the partition has had. It is false while a replica has only part of its source's
    /// snapshot, or is otherwise not [whole](crate::PartitionInfo::is_whole), and while the rows of
    /// a drop or a rollback are being removed. Blocks on fjall's files.
    ///
    /// # Errors
    ///
    /// If the partition's records are damaged, or fjall fails.
    pub fn is_consistent(
        &self,
        snapshot: &Snapshot,
        partition: PartitionId,
    ) -> Result<bool, FileError> {
        view::is_consistent(self.files(), snapshot, partition)
    }

    /// Starts a transaction. Blocks while another is under way, or the engine is writing.
    ///
    /// A partition that has become active since the last one first hears of the tables it lacks,
    /// and an adoption that was cut short goes on. That blocks while it reads the table's rows.
    ///
    /// # Errors
    ///
    /// If a drop or a rollback failed to remove its rows, and that fails again.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>, WriteError> {
        Ok(WriteTransaction::begin(self.feed.lock())?)
    }

    /// Makes every buffered commit durable, and releases them to the subscribers. Callers at the
    /// same time share a sync. Blocks on the disk, and on no transaction.
    ///
    /// # Errors
    ///
    /// If fjall fails. The partitions with buffered commits are then fenced.
    pub fn sync(&self) -> Result<(), WriteError> {
        Ok(self.files().sync().map_err(FileError::from)?)
    }

    /// The figures for choosing a [group window](Options::group_window). Takes a lock that is only
    /// ever held briefly.
    pub fn sync_stats(&self) -> SyncStats {
        self.files().group.stats()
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

impl AsRef<Engine> for FjallFeed {
    fn as_ref(&self) -> &Engine {
        self.engine()
    }
}

impl fmt::Debug for FjallFeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.feed.debug("FjallFeed", f)
    }
}
