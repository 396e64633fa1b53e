//! [`Feed`], which owns a map and its engine: attaching, beginning transactions, and changing which
//! tables are fed.

use std::cell::RefCell;
use std::fmt;

use super::attach::{self, AdapterFiles};
use super::error::{AttachError, FileError, TableError, WriteError};
use super::interface::{Map, MapSnapshot};
use super::options::{FeedOptions, Options};
use super::recorder::Recorder;
use super::rows::RowReader;
use super::store::MapStore;
use super::syncs::SyncStats;
use super::tables::{AdoptionAttempt, TableChanges};
use super::transaction::WriteTransaction;
use super::view::PartitionView;
use crate::change::{Metadata, PartitionId, Seqno};
use crate::engine::{Background, Config, Engine, OpenError};
use crate::partition::EngineLock;
use crate::store_api::{Maintenance, Store};
use crate::sync::{Arc, Mutex};

/// A change feed over some tables of a [`Map`].
///
/// Share it by reference or in an `Arc`. Dropping it closes the engine and lets go of the map;
/// [`close`](Self::close) syncs first.
///
/// # Examples
///
/// `MyMap` is the example of [`Map`].
///
/// ```
/// use seqfeed::stores::map::{Feed, Options};
/// use seqfeed::{Config, Request};
///
/// # mod my {
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
/// # }
/// # use my::MyMap;
/// let feed = Feed::attach(MyMap::default(), Options::new(Config::new()).table("users"))?;
///
/// let txn = feed.begin_write()?;
/// txn.open_table("users")?.insert(b"ada", b"1815")?;
/// txn.commit()?;
///
/// let mut keys = Vec::new();
/// for batch in feed.engine().subscribe(Request::from_start().until_now())?.batches() {
///     keys.extend(batch?.changes().map(|change| change.key().to_vec()));
/// }
/// assert_eq!(keys, [b"ada"]);
/// feed.close()?;
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Feed {
    engine: Engine,
    store: Arc<MapStore>,
    /// This lock orders the changes to the set of tables.
    last_adoption: Mutex<AdoptionAttempt>,
}

impl Feed {
    /// Opens the feed of `map`, or starts one, and adopts the rows of each table that is new to it.
    ///
    /// Blocks on the map. Adopting and verifying read every row.
    ///
    /// # Errors
    ///
    /// If the options are wrong or do not suit the map, an existing row is too large, or the history
    /// is damaged or of a newer format: nothing has been written then. Also if a new table has rows
    /// in a partition that is not active, the map fails, or the engine cannot start.
    pub fn attach(map: impl Map, options: Options) -> Result<Self, AttachError> {
        Self::attach_adapter(Arc::new(map), &options, None)
    }

    /// As [`attach`](Self::attach), but starts no thread. The caller does the engine's background
    /// work, compaction included, as with [`Engine::open_unthreaded`].
    ///
    /// # Errors
    ///
    /// As [`attach`](Self::attach).
    pub fn attach_unthreaded(
        map: impl Map,
        options: Options,
    ) -> Result<(Self, Background), AttachError> {
        Self::open(
            attach::open_store(Arc::new(map), &options, None)?,
            &options,
            Engine::open_unthreaded,
        )
    }

    pub(crate) fn attach_adapter<A>(
        map: Arc<dyn Map>,
        options: &FeedOptions<A>,
        files: Option<&dyn AdapterFiles>,
    ) -> Result<Self, AttachError> {
        let open = |store, config| Ok((Engine::open(store, config)?, ()));
        Ok(Self::open(attach::open_store(map, options, files)?, options, open)?.0)
    }

    fn open<A, T>(
        store: MapStore,
        options: &FeedOptions<A>,
        open_engine: impl FnOnce(Arc<MapStore>, Config) -> Result<(Engine, T), OpenError>,
    ) -> Result<(Self, T), AttachError> {
        let store = Arc::new(store);
        // Adding partitions is safe, since `open_store` has checked their count against the
        // history's.
        let (engine, background) = open_engine(
            Arc::clone(&store),
            options.config.clone().add_partitions(true),
        )?;
        (engine.internals.table.schema).get_or_init(|| Arc::clone(&store.committer.schema));
        let feed = Self {
            engine,
            store,
            last_adoption: Mutex::default(),
        };
        let (committer, mut maintenance) = (&feed.store.committer, feed.store.maintenance.lock());
        let partition = |id| {
            feed.engine
                .partition(id)
                .expect("the id is below the count")
        };
        (committer.history.handles)
            .get_or_init(|| (0..feed.engine.partition_count()).map(partition).collect());
        // This comes before the new tables, which need no second comparison.
        feed.store.restart_verifier(&mut maintenance.verifier)?;
        if options.verify {
            feed.compact().map_err(TableError::from)?;
            while maintenance.verifier.is_running()
                && matches!(maintenance.verifier.step(committer)?, Maintenance::Worked)
            {
            }
        }
        drop(maintenance);
        committer.waker_slot.wake();
        feed.table_changes().add_at_attach(&options.tables)?;
        feed.sync().map_err(TableError::from)?;
        Ok((feed, background))
    }

    fn table_changes(&self) -> TableChanges<'_> {
        TableChanges {
            engine: &self.engine,
            store: &self.store,
            last_attempt: self.last_adoption.lock(),
        }
    }

    /// Feeds the table `name` from now on, as [`Options::table`] does at attach, and returns its
    /// collection. A table that is fed already keeps the one that it has.
    ///
    /// Blocks while a transaction is under way, while it adopts the table's rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the name is reserved, empty or over 251 bytes, the table has too large a row, no
    /// partition is active or that of a row is not, there are too many tables, or the map fails.
    ///
    /// # Examples
    ///
    /// ```
    /// # use seqfeed::Config;
    /// use seqfeed::{CollectionChange, Request};
    ///
    /// # mod my {
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stores/map/doc_example.rs"));
    /// # }
    /// # use my::MyMap;
    /// # use seqfeed::stores::map::{Feed, Options};
    /// # let feed = Feed::attach(MyMap::default(), Options::new(Config::new()).table("users"))?;
    /// let orders = feed.create_table("orders")?;
    /// assert_eq!(feed.table_name(orders).as_deref(), Some("orders"));
    ///
    /// let mut changes = feed.engine().subscribe(Request::from_now())?;
    /// feed.drop_table("orders")?;
    /// feed.sync()?;
    /// let batch = changes.batches().next().unwrap()?;
    /// let dropped = CollectionChange::Dropped { id: orders };
    /// assert_eq!(batch.collection_changes().next(), Some(dropped));
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn create_table(&self, name: &str) -> Result<u32, TableError> {
        let collection = self.table_changes().create(name)?;
        self.sync()?;
        Ok(collection)
    }

    /// As [`create_table`](Self::create_table). `declare` tells the map the table's `types`, and
    /// returns what undoes that.
    #[cfg(feature = "redb")]
    pub(crate) fn create_typed_table<U: FnOnce()>(
        &self,
        name: &str,
        types: Option<&str>,
        declare: impl FnOnce() -> U,
    ) -> Result<u32, TableError> {
        let collection = self.table_changes().create_typed(name, types, declare)?;
        self.sync()?;
        Ok(collection)
    }

    /// The collection of a table that must have these types.
    #[cfg(feature = "redb")]
    pub(crate) fn typed_collection(
        &self,
        name: &str,
        types: Option<&str>,
    ) -> Result<u32, TableError> {
        let catalog = self.store.committer.history.catalog.load();
        let (id, table) =
            (catalog.by_name(name)).ok_or_else(|| WriteError::NotFed(name.to_owned()))?;
        super::typed::check_types(name, table.types.as_deref(), types)?;
        (catalog.is_announced(id).then_some(id))
            .ok_or_else(|| WriteError::Unannounced(name.to_owned()).into())
    }

    /// Drops a fed table's collection, and its rows, in each active partition. Subscribers get one
    /// event and no tombstones. The table is deleted once no partition holds it.
    ///
    /// Blocks while a transaction is under way, while it removes the rows, and on the disk.
    ///
    /// # Errors
    ///
    /// If the table is not fed or is the first, no partition is active, one of its keys has a
    /// synchronous write open, its adoption is unfinished and cannot be finished, or the map fails.
    pub fn drop_table(&self, name: &str) -> Result<(), TableError> {
        self.table_changes().remove(name)?;
        Ok(self.sync()?)
    }

    /// The engine: for subscribing, replication, synchronous writes, and managing partitions.
    /// Wait-free.
    ///
    /// Begin transactions with `begin_write`, never on its partitions.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The [collection](crate::Metadata::collection) of a table's changes, if it is fed and has been
    /// announced. Lock-free.
    pub fn collection(&self, table_name: &str) -> Option<u32> {
        let catalog = self.store.committer.history.catalog.load();
        Some(catalog.by_name(table_name)?.0).filter(|&id| catalog.is_announced(id))
    }

    /// The name of the table that holds a collection. Lock-free.
    pub fn table_name(&self, collection: u32) -> Option<String> {
        let catalog = self.store.committer.history.catalog.load();
        let table = catalog
            .get(collection)
            .filter(|_| catalog.is_announced(collection))?;
        Some(table.name.to_string())
    }

    /// The map's tables as they are now, for reading. Blocks as [`Map::snapshot`] does.
    ///
    /// # Errors
    ///
    /// If the map fails.
    pub fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, FileError> {
        let map = &self.store.committer.history.map;
        map.snapshot().map_err(FileError::database)
    }

    /// The seqno and metadata of the row that `snapshot` has for `key`, if it has one. Blocks on the
    /// map. The first call after a flush reads the rest of the journal.
    ///
    /// # Errors
    ///
    /// If the snapshot is of another map, the history is damaged, or the map fails.
    pub fn metadata(
        &self,
        snapshot: &dyn MapSnapshot,
        collection: u32,
        key: &[u8],
    ) -> Result<Option<(Seqno, Metadata)>, FileError> {
        let (history, reader) = (&self.store.committer.history, RowReader(snapshot));
        let view = PartitionView::open(history, reader, history.partitioner().of(key))?;
        view.metadata(history, reader, (collection, key))
    }

    /// Whether the rows that `snapshot` has of `partition` are a state that the partition has had.
    /// Blocks on the map.
    ///
    /// It is false while a replica has only part of its source's snapshot, or is otherwise not
    /// [whole](crate::PartitionInfo::is_whole), and while the rows of a drop or a rollback are being
    /// removed. A partition that does not exist, or has never been told to follow, is consistent.
    ///
    /// # Errors
    ///
    /// If the snapshot is of another map, the history is damaged, or the map fails.
    pub fn is_consistent(
        &self,
        snapshot: &dyn MapSnapshot,
        partition: PartitionId,
    ) -> Result<bool, FileError> {
        let (history, reader) = (&self.store.committer.history, RowReader(snapshot));
        Ok(partition >= history.partitions
            || PartitionView::open(history, reader, partition)?.is_consistent(reader)?)
    }

    /// Starts a transaction. Blocks while another is under way, or the engine is writing. It takes
    /// the engine's write lock, so the closure of [`Engine::without_views`] must not call it.
    ///
    /// An adoption that was cut short first goes on if it can, which reads the table's rows.
    ///
    /// # Errors
    ///
    /// If the map has failed and fails again, or the feed no longer owns it.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>, WriteError> {
        let map = &*self.store.committer.history.map;
        Ok(WriteTransaction {
            map,
            batch: RefCell::default(),
            recorder: self.begin_recording()?,
        })
    }

    pub(crate) fn begin_recording(&self) -> Result<Recorder<'_>, WriteError> {
        let committer = &self.store.committer;
        if committer
            .history
            .catalog
            .load()
            .unadopted()
            .next()
            .is_some()
        {
            self.table_changes().resume_adoptions();
        }
        let in_line = committer.syncs.get_in_line();
        // The locks are taken in the engine's order. Models: `commit_with_vs_writer_thread`.
        let engine_lock = EngineLock::take(&self.engine.internals.table, &*self.store);
        let mut lock = committer.lock(Some(in_line));
        lock.ensure_ready()?;
        Ok(Recorder::for_host(engine_lock, lock))
    }

    /// Makes every buffered commit durable, and releases them to the subscribers. Callers at the same
    /// time share a sync. Blocks on the disk.
    ///
    /// # Errors
    ///
    /// If the map fails. The partitions with buffered commits are then fenced.
    pub fn sync(&self) -> Result<(), WriteError> {
        Ok(Store::sync(&*self.store).map_err(FileError::database)?)
    }

    /// The counts for choosing a [group window](Options::group_window). Takes a lock that is only
    /// ever held briefly.
    pub fn sync_stats(&self) -> SyncStats {
        self.store.committer.syncs.stats()
    }

    /// Does now all the compaction that is outstanding, which otherwise runs in the background.
    /// Blocks until that is done, and writers wait meanwhile.
    ///
    /// # Errors
    ///
    /// If the map fails, or the history is damaged.
    pub fn compact(&self) -> Result<(), WriteError> {
        let mut lock = self.store.committer.lock(None);
        Ok(lock.ensure_ready().and_then(|()| lock.compact())?)
    }

    /// Runs `work` while the feed neither reads nor writes the map.
    #[cfg(feature = "redb")]
    pub(crate) fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        let _maintenance = self.store.maintenance.lock();
        self.engine.without_views(|| {
            let _lock = self.store.committer.lock(None);
            work()
        })
    }

    /// Syncs, [closes the engine](Engine::close) and lets go of the map. Blocks on all three.
    ///
    /// # Errors
    ///
    /// If the sync fails. The feed is closed all the same.
    pub fn close(self) -> Result<(), WriteError> {
        self.sync()
    }
}

impl AsRef<Engine> for Feed {
    fn as_ref(&self) -> &Engine {
        &self.engine
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let catalog = self.store.committer.history.catalog.load();
        let tables = Vec::from_iter(catalog.iter().map(|(id, table)| (id, &*table.name)));
        f.debug_struct("Feed")
            .field("tables", &tables)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }
}
