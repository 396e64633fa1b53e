//! [`Engine`], the host's entry point. It owns the store, the partition table and the threads.
//!
//! This file opens and closes it, and hands out partitions and subscriptions. `replication` has its
//! methods for roles, synchronous writes and collections, and `subscribers` those for names. Module
//! `partition` does most of the work.

mod background;
mod config;
mod error;
mod replication;
mod stats;
mod subscribers;

pub use background::{Background, Stepper};
pub use config::{Config, ConfigError};
pub use error::OpenError;
pub use stats::Stats;

use std::{fmt, io};

use crate::backfill::BackfillPool;
use crate::change::{PartitionId, Seqno};
use crate::partition::{AdminError, Partition, PartitionTable, UnknownPartition, lifecycle};
use crate::ready::WakerSlot;
use crate::store_api::{BoxError, Store, StoreError, call_host};
use crate::stream::EngineInternals;
use crate::subscription::{Request, SubscribeError, Subscription};
use crate::sync::{Arc, Counter, Mutex, engine_thread as thread};

/// A change feed over one [`Store`].
///
/// Share it by reference or in an `Arc`. Dropping it closes it and releases the store, even if
/// partitions, subscriptions and batches are still held.
///
/// A method that blocks on the store may need the host's write lock. So do not call one, or drop
/// the engine, while holding that or a [`Prepares`](crate::Prepares). A method that takes a
/// partition also fails if there is no such number, or the engine is closed.
///
/// # Examples
///
/// ```
/// # #[cfg(feature = "memory")] {
/// use seqfeed::stores::memory::MemoryStore;
/// use seqfeed::{Config, Durability, Edit, Engine, Request};
///
/// let store = MemoryStore::new();
/// let engine = Engine::open(store.clone(), Config::new().partitions(4))?;
/// let mut feed = engine.subscribe(Request::from_now())?;
///
/// let partition = engine.partition(engine.partition_of(b"tea"))?;
/// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
///
/// let batch = feed.batches().next().unwrap()?;
/// assert_eq!(batch.partition(), partition.id());
/// assert_eq!(batch.changes().next().unwrap().key(), b"tea");
/// # }
/// # Ok::<(), seqfeed::BoxError>(())
/// ```
pub struct Engine {
    store: Arc<dyn Store>,
    pub(crate) internals: Arc<EngineInternals>,
    config: Config,
    threads: Mutex<Vec<thread::JoinHandle<()>>>,
}

impl Engine {
    /// Opens the feed of `store`, and starts its threads: `seqfeed-fill-N`, `seqfeed-write`, and
    /// `seqfeed-compact` if the store [needs maintenance](Store::needs_maintenance).
    /// Blocks while it syncs the store and saves a new branch for each partition, and while it
    /// announces the [collections](Store::collections) that active partitions lack.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the store fails or holds state that cannot be read.
    pub fn open(store: impl Store, config: Config) -> Result<Self, OpenError> {
        let engine = Self::load(Arc::new(store), config)?;
        for thread in 0..engine.config.backfill_threads {
            let work = engine.background(Some(thread), false);
            engine.spawn(format!("seqfeed-fill-{thread}"), work)?;
        }
        // The writer thread runs no scans, so a slow scan cannot delay a replica or a recovery.
        engine.spawn("seqfeed-write".to_owned(), engine.background(None, true))?;
        if call_host(|| Ok(engine.store.needs_maintenance()))? {
            let work = Background {
                maintains: true,
                ..engine.background(None, false)
            };
            engine.spawn("seqfeed-compact".to_owned(), work)?;
        }
        Ok(engine)
    }

    /// As [`open`](Self::open), but starts no thread. The caller runs the [`Background`] work,
    /// and [`Config::backfill_threads`] is ignored.
    ///
    /// # Errors
    ///
    /// As `open`.
    pub fn open_unthreaded(
        store: impl Store,
        config: Config,
    ) -> Result<(Self, Background), OpenError> {
        let engine = Self::load(Arc::new(store), config.backfill_threads(1))?;
        let maintains = call_host(|| Ok(engine.store.needs_maintenance()))?;
        let background = Background {
            maintains,
            ..engine.background(Some(0), true)
        };
        Ok((engine, background))
    }

    fn load(store: Arc<dyn Store>, config: Config) -> Result<Self, OpenError> {
        config.check()?;
        let seed = config.seed.map_or_else(getrandom::u64, Ok);
        let seed = seed.map_err(|error| OpenError::System(io::Error::other(error)))?;
        let budget_bytes = config.memory_budget_bytes;
        let mut table = PartitionTable::new(config.partitions, budget_bytes, seed);
        table.syncs_before_acknowledging = config.syncs_before_acknowledging;
        table.subscribers.max_held_bytes = config.max_held_bytes;
        table.limits = call_host(|| Ok(store.limits()))?;
        table.listed_collections = call_host(|| Ok(store.collections()))?.map(|_| Mutex::default());
        let create_as = config.create_partitions.then_some(config.role);
        lifecycle::open_all(&table, &*store, create_as, config.add_partitions)
            .map_err(|error| OpenError::loading(error, config.partitions))?;
        let backfills =
            BackfillPool::new(config.backfill_threads, budget_bytes, config.view_timeout);
        let internals = Arc::new(EngineInternals {
            table: Arc::new(table),
            backfills,
            maintenance: WakerSlot::new(),
            rollbacks: Counter::default(),
            subscriptions: Counter::default(),
            max_subscriptions: config.max_subscriptions,
            kept_history: call_host(|| Ok(store.kept_history()))?,
            catch_up: Default::default(),
        });
        Ok(Self {
            store,
            internals,
            config,
            threads: Mutex::new(Vec::new()),
        })
    }

    fn table(&self) -> &Arc<PartitionTable> {
        &self.internals.table
    }

    fn background(&self, backfill_thread: Option<usize>, is_writer: bool) -> Background {
        Background {
            store: Arc::clone(&self.store),
            internals: Arc::clone(&self.internals),
            backfill_thread,
            is_writer,
            maintains: false,
        }
    }

    fn spawn(&self, name: String, work: Background) -> Result<(), OpenError> {
        let thread = thread::Builder::new().name(name).spawn(|| work.run());
        self.threads.lock().push(thread.map_err(OpenError::System)?);
        Ok(())
    }

    /// How many partitions there can be. They are numbered from zero.
    pub fn partition_count(&self) -> u16 {
        self.config.partitions
    }

    /// The partition of `key`, by the feed's [rule](crate::stores::map::PartitionRule). On a store of
    /// your own, it is what [`partition_of`](crate::partition_of) gives. Wait-free.
    pub fn partition_of(&self, key: &[u8]) -> PartitionId {
        self.table().partitioner().of(key)
    }

    /// A handle for writing to a partition, whether or not it exists at the moment. Wait-free.
    ///
    /// # Errors
    ///
    /// If `id` is not below the [count](Self::partition_count).
    pub fn partition(&self, id: PartitionId) -> Result<Partition, UnknownPartition> {
        Partition::new(self.table(), id)
    }

    /// Subscribes. Lock-free: it calls no store, and the subscription is live on return.
    ///
    /// A position that cannot be served is no error. Its stream begins with a rollback.
    ///
    /// # Errors
    ///
    /// If a partition is unknown or absent, the filter is invalid or wider than that of a position,
    /// the store does not keep the history that is asked for, there are too many subscriptions, or
    /// the engine is closed.
    pub fn subscribe(&self, request: impl Into<Request>) -> Result<Subscription, SubscribeError> {
        Subscription::new(&self.internals, &request.into(), self.config.look_interval)
    }

    /// Creates a partition in the [configured role](Config::role), with a history of its own.
    /// Blocks on the store.
    ///
    /// # Errors
    ///
    /// If it exists, or the store fails.
    pub fn create_partition(&self, id: PartitionId) -> Result<Partition, AdminError> {
        lifecycle::create(self.table(), &*self.store, id, self.config.role)?;
        Ok(self.partition(id)?)
    }

    /// Deletes a partition and all its data in the store, and ends its streams. Blocks on the
    /// store, and waits for no subscriber. The host must order it with the partition's writers.
    ///
    /// # Errors
    ///
    /// If it does not exist, a transaction is under way, or the store fails.
    pub fn delete_partition(&self, id: PartitionId) -> Result<(), AdminError> {
        let deleted = lifecycle::delete(self.table(), &*self.store, id);
        // WAKE: the partition's scans hold views that nobody will read.
        // Models: `delete_vs_backfill`.
        self.internals.backfills.sweep();
        deleted
    }

    /// Takes a partition out of service, because the host has found its store to be failing. Its
    /// streams end with `cause`, and other nodes no longer take it for active, until it is
    /// [reopened](Self::reopen_partition). Blocks on the store.
    ///
    /// # Errors
    ///
    /// If there is no such partition.
    pub fn fence_partition(
        &self,
        id: PartitionId,
        cause: impl Into<BoxError>,
    ) -> Result<(), UnknownPartition> {
        let cause = StoreError::Failed(cause.into().into());
        self.table().check(id)?;
        lifecycle::fence(self.table(), &*self.store, id, &cause);
        // The partition's scans hold views that nobody will read.
        self.internals.backfills.sweep();
        Ok(())
    }

    /// Reads a fenced partition from the store again, and puts it back in service.
    /// Does nothing to a partition that is open, in any role. Blocks on the store.
    ///
    /// # Errors
    ///
    /// If it is absent or recovering, or the store fails again.
    pub fn reopen_partition(&self, id: PartitionId) -> Result<(), AdminError> {
        lifecycle::reopen(self.table(), &*self.store, id)
    }

    /// Makes the store remove tombstones at or below `through`, but none above the durable
    /// watermark. Returns the partition's purge seqno. Blocks on the store.
    ///
    /// A subscriber that then needs one of them must roll back to zero.
    /// So the purge stops where a [named one](Self::subscribe_as) is, until that holds
    /// [too much](Config::max_held_bytes).
    ///
    /// # Errors
    ///
    /// If the partition is absent or fenced, or the store fails.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[cfg(feature = "memory")] {
    /// # use seqfeed::{Config, Engine};
    /// use seqfeed::{Durability, Edit, Event, Request, Seqno};
    ///
    /// # let store = seqfeed::stores::memory::MemoryStore::new();
    /// # let engine = Engine::open(store.clone(), Config::new())?;
    /// # let partition = engine.partition(0)?;
    /// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
    /// let early = engine.subscribe(Request::from_now())?.positions();
    /// store.write(&partition, [Edit::delete(b"tea")], Durability::Synced)?;
    /// assert_eq!(engine.purge(0, Seqno::MAX)?, Seqno(2));
    ///
    /// // This subscriber still holds the key, and can no longer be sent its deletion.
    /// assert!(matches!(engine.subscribe(early)?.recv()?, Some(Event::Rollback(_))));
    /// # }
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn purge(&self, id: PartitionId, through: Seqno) -> Result<Seqno, AdminError> {
        lifecycle::purge(self.table(), &*self.store, id, through)
    }

    /// Runs `work` while the engine has no view of the store open, and makes no write of its own,
    /// as resizing an LMDB file needs. Blocks until that is so. Backfills and replicas go on
    /// afterwards.
    ///
    /// `work` runs under the engine's write lock. It may take the write lock of a [`Store`] of your
    /// own, but must not call the engine, or wait for a backfill. On the engine of a feed in
    /// [`stores`](crate::stores), it must not call that feed either: a transaction takes the
    /// engine's write lock, and would deadlock. Those of other threads wait until `work` returns.
    pub fn without_views<T>(&self, work: impl FnOnce() -> T) -> T {
        let _paused = (!self.table().is_closed()).then(|| self.internals.backfills.pause());
        let _write_lock = self.table().write_lock.lock();
        work()
    }

    /// Returns the engine's statistics. Wait-free.
    pub fn stats(&self) -> Stats {
        Stats::read(&self.internals)
    }

    /// Refuses new transactions and subscriptions, and stops the threads. Each stream delivers
    /// what it can still see in memory, and ends.
    ///
    /// Safe from any thread, and more than once. The first call blocks until the calls that the
    /// threads are making to the store have returned, and those may wait for the host's write lock
    /// or for a [`Prepares`](crate::Prepares). It saves what named subscribers have acknowledged, and
    /// waits for no subscriber.
    pub fn close(&self) {
        self.table().close();
        // WAKE: the backfill threads must exit. Models: `threads_stop_at_close`.
        self.internals.backfills.sweep();
        // WAKE: the writer thread must exit. Models: `threads_stop_at_close`.
        self.table().writer_queue.due.waker_slot.wake();
        // WAKE: the maintenance thread must exit. Models: `maintenance_stops_at_close`.
        self.internals.maintenance.wake();
        let threads = std::mem::take(&mut *self.threads.lock());
        let this_thread = thread::current().id();
        for thread in threads {
            if thread.thread().id() != this_thread && thread.join().is_err() {
                tracing::error!("one of the engine's threads had panicked");
            }
        }
        // The save logs a failure, after which the subscribers get some changes again.
        let _ = crate::partition::subscribers::save(self.table(), &*self.store);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("config", &self.config)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}

impl AsRef<Self> for Engine {
    fn as_ref(&self) -> &Self {
        self
    }
}
