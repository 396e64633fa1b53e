//! A redb database with its feed, and the options for attaching one.

use std::collections::BTreeMap;
use std::ops::Deref;

use redb::{CompactionMode, Database, Key, ReadTransaction, TableDefinition, TableHandle, Value};

use super::codec::RowCodec;
use super::decoder::Decoder;
use super::format_1::RedbFiles;
use super::map::{DatabaseReader, RedbMap, RedbSnapshot};
use super::raw::Declaration;
use super::transaction::WriteTransaction;
use crate::change::{Metadata, PartitionId, Seqno};
use crate::engine::Engine;
use crate::store_api::BoxError;
use crate::stores::map::{self, AttachError, Feed, FileError, TableError, WriteError, check_types};
use crate::sync::Arc;

/// How to [attach](RedbFeed::attach) a feed to a database.
///
/// # Examples
///
/// ```
/// use redb::{Database, TableDefinition};
/// use seqfeed::stores::redb::{Options, RedbFeed};
/// use seqfeed::Config;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.redb");
/// const USERS: TableDefinition<&str, u32> = TableDefinition::new("users");
/// const ORDERS: TableDefinition<u64, &str> = TableDefinition::new("orders");
///
/// let options = Options::new(Config::new()).table(USERS).table(ORDERS).quick_repair(true);
/// let feed = RedbFeed::attach(Database::create(path)?, options)?;
/// assert_eq!(feed.collection("users"), Some(0));
/// assert!(feed.collection("orders").is_some());
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub type Options = map::FeedOptions<RedbOptions>;

/// The [`Options`] that only redb has.
#[derive(Clone, Debug, Default)]
pub struct RedbOptions {
    quick_repair: bool,
    declarations: Vec<Declaration>,
}

impl Options {
    /// Feeds `table`, which is created if need be. Its present rows are adopted as new changes.
    ///
    /// The first table ever attached is collection 0. Any other gets its id from its name, or on a
    /// replica from its source. The file remembers them: a table stays fed until it is
    /// [dropped](RedbFeed::drop_table), even if an attach leaves it out. Only a table of `&[u8]`
    /// keys and values can be left out, since redb opens no other without its types. For the same
    /// reason, a replica must be given each typed table of its source.
    pub fn table<K: Key + 'static, V: Value + 'static>(
        mut self,
        table: TableDefinition<'_, K, V>,
    ) -> Self {
        self.adapter.declarations.push(Declaration::of(table));
        self.tables.push(table.name().to_owned());
        self
    }

    /// Whether each sync also saves what redb needs to open at once after a crash. Otherwise that
    /// open reads the whole file. It makes every sync slower, and is off by default.
    pub fn quick_repair(mut self, is_on: bool) -> Self {
        self.adapter.quick_repair = is_on;
        self
    }
}

/// A change feed over some tables of a redb database. It has the methods of a [`Feed`] too.
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the
/// database; [`close`](Self::close) syncs first.
///
/// # Examples
///
/// A row that was written before the first attach reaches subscribers too.
///
/// ```
/// use redb::{Database, TableDefinition};
/// use seqfeed::stores::redb::{Options, RedbFeed};
/// use seqfeed::{Config, Request};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("app.redb");
/// const USERS: TableDefinition<&str, u32> = TableDefinition::new("users");
///
/// let db = Database::create(path)?;
/// let txn = db.begin_write()?;
/// txn.open_table(USERS)?.insert("ada", 1815)?;
/// txn.commit()?;
///
/// let feed = RedbFeed::attach(db, Options::new(Config::new()).table(USERS))?;
/// let (users, mut rows) = (feed.decoder(USERS)?, Vec::new());
/// for batch in feed.engine().subscribe(Request::from_start().until_now())?.batches() {
///     for row in users.changes(&batch?) {
///         let (name, born) = row?;
///         rows.push((name.to_owned(), born));
///     }
/// }
/// assert_eq!(rows, [("ada".to_owned(), Some(1815))]);
/// feed.close()?;
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct RedbFeed {
    feed: Feed,
    map: Arc<RedbMap>,
}

impl RedbFeed {
    /// Opens the feed of `db`, or starts one, and adopts the rows of each table that is new to it.
    ///
    /// Blocks on redb's file and its write lock. Adopting, verifying and migrating read every row.
    ///
    /// # Errors
    ///
    /// As [`Feed::attach`]. Also if `db` has a feed already, other processes may use it, or a fed
    /// table has types that the options do not give it.
    pub fn attach(db: impl Into<Arc<Database>>, options: Options) -> Result<Self, AttachError> {
        let map = Arc::new(RedbMap(DatabaseReader::new(
            db.into(),
            options.adapter.quick_repair,
        )?));
        let mut declared = BTreeMap::new();
        for declaration in &options.adapter.declarations {
            let (table, types) = (&declaration.table, declaration.types.name());
            let first = declared.entry(table).or_insert_with(|| types.clone());
            check_types(table, first.as_deref(), types.as_deref())?;
            map.0.declared.declare(declaration.clone());
        }
        let files = RedbFiles::read(&map.0)?;
        let feed = Feed::attach_adapter(map.clone(), &options, Some(&files))?;
        drop(files);
        Ok(Self { feed, map })
    }

    /// Migrates `db` as [`attach`](Self::attach) does, but starts no engine or thread.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn migrate(db: Database, options: &Options) -> Result<Arc<dyn map::Map>, AttachError> {
        let map = Arc::new(RedbMap(DatabaseReader::new(db.into(), false)?));
        map::migrate(map.clone(), options, &RedbFiles::read(&map.0)?)?;
        Ok(map)
    }

    /// As [`Feed::create_table`].
    ///
    /// # Errors
    ///
    /// As there, or if the table has other types.
    pub fn create_table<K: Key + 'static, V: Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<u32, TableError> {
        let declared = &self.map.0.declared;
        let declare = || {
            let before = declared.declare(Declaration::of(table));
            || drop(declared.declare(before))
        };
        let types = RowCodec::<K, V>::types();
        (self.feed).create_typed_table(table.name(), types.as_deref(), declare)
    }

    /// A decoder for the changes of a fed table. Lock-free.
    ///
    /// # Errors
    ///
    /// If the table is not fed, has no collection yet, or has other types.
    pub fn decoder<K: Key + 'static, V: Value + 'static>(
        &self,
        table: TableDefinition<'_, K, V>,
    ) -> Result<Decoder<K, V>, TableError> {
        let types = RowCodec::<K, V>::types();
        let collection = self.feed.typed_collection(table.name(), types.as_deref())?;
        Ok(Decoder::new(table, collection))
    }

    /// As [`Feed::drop_table`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn drop_table(&self, table: impl TableHandle) -> Result<(), TableError> {
        self.feed.drop_table(table.name())
    }

    /// The database, for reading. Wait-free.
    pub fn database(&self) -> &DatabaseReader {
        &self.map.0
    }

    /// As [`Feed::metadata`], for the row that `txn` sees. The key is as redb encodes it.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn metadata(
        &self,
        txn: &ReadTransaction,
        collection: u32,
        key: &[u8],
    ) -> Result<Option<(Seqno, Metadata)>, FileError> {
        self.feed
            .metadata(&RedbSnapshot::new(txn, self.database()), collection, key)
    }

    /// As [`Feed::is_consistent`], for the rows that `txn` sees.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn is_consistent(
        &self,
        txn: &ReadTransaction,
        partition: PartitionId,
    ) -> Result<bool, FileError> {
        self.feed
            .is_consistent(&RedbSnapshot::new(txn, self.database()), partition)
    }

    /// Starts a transaction. Blocks while another is under way, or the engine is writing.
    ///
    /// An adoption that was cut short first goes on if it can, which reads the table's rows.
    ///
    /// # Errors
    ///
    /// If redb fails, as it does from a failed commit until the database is opened again.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>, WriteError> {
        let (recorder, database) = (self.feed.begin_recording()?, self.database());
        Ok(WriteTransaction {
            txn: database.begin_write().map_err(FileError::database)?,
            database,
            recorder,
        })
    }

    /// [Compacts](Feed::compact) the history, and gives the file's free space back to the system.
    /// Blocks until that is done, and all reads and writes wait meanwhile.
    ///
    /// # Errors
    ///
    /// If the database is shared, the host has a read transaction open, or redb fails.
    pub fn shrink(&self) -> Result<(), WriteError> {
        self.feed.compact()?;
        self.feed.sync()?;
        let shrink = || {
            let shrunk = self
                .map
                .0
                .exclusively(|database| database.compact(CompactionMode::Balanced))?;
            Ok::<_, BoxError>(shrunk.ok_or(redb::CompactionError::TransactionInProgress)??)
        };
        self.feed.exclusively(shrink).map_err(FileError::database)?;
        Ok(())
    }

    /// As [`Feed::close`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn close(self) -> Result<(), WriteError> {
        self.feed.close()
    }
}

impl Deref for RedbFeed {
    type Target = Feed;

    fn deref(&self) -> &Feed {
        &self.feed
    }
}

impl AsRef<Engine> for RedbFeed {
    fn as_ref(&self) -> &Engine {
        self.engine()
    }
}

impl std::fmt::Debug for RedbFeed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RedbFeed").field(&self.feed).finish()
    }
}
