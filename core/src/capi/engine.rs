//! The engine handle and its settings, and the C functions that open and close it or manage whole
//! partitions. Each function checks its arguments and calls the matching method of [`Engine`].

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use super::args::{
    SizePrefixed, free, handle_slot, into_handle, partition_id, read_struct, required,
};
use super::status::{CallError, Result, ffi_guard, seqfeed_status, seqfeed_status::*};
use super::store::{CallbackStore, seqfeed_store};
use crate::stores::map::Feed;
use crate::sync::Arc;
use crate::{Config, Engine, MAX_PARTITIONS, Partition, Seqno};

/// The engine's settings. A field that is zero takes its default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_config {
    pub size: usize,
    /// How many partitions there are: up to 1,024, numbered from 0. The default is 1.
    pub partitions: u32,
    /// Up to 256. The default is 2.
    pub backfill_threads: u32,
    /// The most memory that the log may use: at least 2 KiB a partition. The default is 64 MiB.
    pub memory_budget_bytes: usize,
    /// The default is 4,096.
    pub max_subscriptions: usize,
    /// How long a backfill may hold one view. The default is a minute.
    pub view_timeout_ms: u32,
    /// How long a busy reader spins between checks for changes: up to 1,000. The default is 20.
    pub look_interval_us: u32,
    /// Unless this is 1, opening fails if the store has data and fewer partitions.
    pub add_partitions: u32,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_config {}

impl seqfeed_config {
    pub(super) fn to_config(self) -> Result<Config> {
        let mut config = Config::new().add_partitions(self.add_partitions == 1);
        if let count @ 1.. = self.partitions {
            config = config.partitions(count.try_into().map_err(|_| {
                CallError::invalid(format_args!(
                    "an engine has 1 to {MAX_PARTITIONS} partitions, not {count}"
                ))
            })?);
        }
        if let threads @ 1.. = self.backfill_threads {
            config = config.backfill_threads(threads as usize);
        }
        if let bytes @ 1.. = self.memory_budget_bytes {
            config = config.memory_budget_bytes(bytes);
        }
        if let count @ 1.. = self.max_subscriptions {
            config = config.max_subscriptions(count);
        }
        if let ms @ 1.. = self.view_timeout_ms {
            config = config.view_timeout(Duration::from_millis(ms.into()));
        }
        if let us @ 1.. = self.look_interval_us {
            config = config.look_interval(Duration::from_micros(us.into()));
        }
        Ok(config)
    }
}

/// Who writes through an engine.
pub(super) enum EngineOwner {
    /// The host does, with transactions of its own on a `seqfeed_store`.
    Host(Engine),
    Feed(Arc<Feed>),
    /// The conformance suite does, and lends the host's commit path this one partition.
    #[cfg(feature = "testing")]
    Suite(Arc<Partition>),
}

impl EngineOwner {
    fn engine(&self) -> Result<&Engine> {
        match self {
            Self::Host(engine) => Ok(engine),
            Self::Feed(feed) => Ok(feed.engine()),
            #[cfg(feature = "testing")]
            Self::Suite(partition) => Err(CallError::invalid(format_args!(
                "the suite's engine is only for transactions and sync points on partition {}",
                partition.id()
            ))),
        }
    }
}

/// A change feed over one store or map. Any number of threads may use it at once.
pub struct seqfeed_engine {
    pub(super) owner: EngineOwner,
    /// Each has its own `Arc`, so that writers of different partitions share no reference count.
    partitions: Box<[Arc<Partition>]>,
    // The store may lack these two callbacks.
    has_purge: bool,
    has_clear: bool,
}

impl seqfeed_engine {
    pub(super) fn new(owner: EngineOwner) -> Result<Self> {
        let engine = owner.engine()?;
        let partitions = (0..engine.partition_count())
            .map(|id| Ok(Arc::new(engine.partition(id)?)))
            .collect::<Result<_>>()?;
        Ok(Self {
            owner,
            partitions,
            has_purge: true,
            has_clear: true,
        })
    }

    #[cfg(feature = "testing")]
    pub(super) fn of_partition(partition: &Partition) -> Self {
        Self {
            owner: EngineOwner::Suite(Arc::new(partition.clone())),
            partitions: Box::default(),
            has_purge: true,
            has_clear: true,
        }
    }

    pub(super) fn engine(&self) -> Result<&Engine> {
        self.owner.engine()
    }

    pub(super) fn check_not_a_feed(&self, function: &str) -> Result<()> {
        match self.owner {
            EngineOwner::Feed(_) => Err(CallError::invalid(format_args!(
                "`{function}` is for a `seqfeed_store`, and this engine is a feed's"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn partition(&self, partition: u32) -> Result<&Arc<Partition>> {
        #[cfg(feature = "testing")]
        if let EngineOwner::Suite(lent) = &self.owner
            && u32::from(lent.id()) == partition
        {
            return Ok(lent);
        }
        self.partitions.get(partition as usize).ok_or_else(|| {
            let count = match self.engine() {
                Ok(engine) => engine.partition_count(),
                Err(error) => return error,
            };
            let message = format_args!(
                "there is no partition {partition}: the engine has {count}, numbered from 0"
            );
            CallError::new(SEQFEED_ERR_NO_PARTITION, message)
        })
    }
}

/// Opens the feed of `store`, creates the partitions that it has no state for, and starts the
/// engine's threads. Both structs are copied.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_engine_open(
    store: *const seqfeed_store,
    config: *const seqfeed_config,
    engine: Option<&mut MaybeUninit<*mut seqfeed_engine>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(engine, "engine")?;
        // SAFETY: rule 1.
        let table = unsafe { read_struct(store, "store") }?;
        // SAFETY: rule 1.
        let config = unsafe { read_struct(config, "config") }?;
        // SAFETY: rule 3. An `Engine` drops its store when it is dropped, or fails to open.
        let store = unsafe { CallbackStore::new(table, None) }?;
        let engine = EngineOwner::Host(Engine::open(store, config.to_config()?)?);
        *slot = into_handle(seqfeed_engine {
            has_purge: table.purge.is_some(),
            has_clear: table.clear.is_some(),
            ..seqfeed_engine::new(engine)?
        });
        Ok(SEQFEED_OK)
    })
}

/// Refuses new transactions and subscriptions, and stops the threads. Each stream delivers what it
/// can still see in memory and ends, so this is the way to release a blocked `seqfeed_recv`.
///
/// Any thread, at any time, more than once. The first call blocks for the engine's own threads, and
/// none blocks for a subscriber. A callback may still be running on return: only
/// `seqfeed_engine_free` or `seqfeed_feed_close` guarantees that none is.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_engine_close(engine: Option<&seqfeed_engine>) -> seqfeed_status {
    ffi_guard(|| {
        required(engine, "engine")?.engine()?.close();
        Ok(SEQFEED_OK)
    })
}

/// Closes the engine, and frees it. On return every view has been closed, and no callback is
/// running or will run. Other handles stay valid, and must still be freed.
///
/// Any thread, once no other call is using `engine`. Blocks for callbacks under way, and for no
/// subscriber.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_engine_free(engine: Option<Box<seqfeed_engine>>) -> seqfeed_status {
    free(engine, "engine")
}

/// Has the store remove tombstones at or below `through`, but none above the durable watermark, and
/// sets `purge_seqno` to the partition's purge seqno. A subscriber that needs a removed tombstone
/// must roll back to zero.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_purge(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    through: u64,
    purge_seqno: Option<&mut MaybeUninit<u64>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(engine, "engine")?;
        let purge_seqno = required(purge_seqno, "purge_seqno")?;
        if !engine.has_purge {
            return Err(CallError::null("store.purge"));
        }
        let id = partition_id(partition)?;
        purge_seqno.write(engine.engine()?.purge(id, Seqno(through))?.0);
        Ok(SEQFEED_OK)
    })
}

/// Deletes a partition, has the store clear it, and ends its streams.
///
/// Any thread, ordered with the partition's writers. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_delete(
    engine: Option<&seqfeed_engine>,
    partition: u32,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(engine, "engine")?;
        // A deletion that began and could not finish would leave the partition fenced for ever.
        if !engine.has_clear {
            return Err(CallError::null("store.clear"));
        }
        engine
            .engine()?
            .delete_partition(partition_id(partition)?)?;
        Ok(SEQFEED_OK)
    })
}

/// Creates a deleted partition again, with a new history.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_create(
    engine: Option<&seqfeed_engine>,
    partition: u32,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(engine, "engine")?.engine()?;
        engine.create_partition(partition_id(partition)?)?;
        Ok(SEQFEED_OK)
    })
}

/// Retries the recovery of a fenced partition, which is one that a store failure has put out of
/// service. Does nothing to a partition that is in service.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_reopen(
    engine: Option<&seqfeed_engine>,
    partition: u32,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(engine, "engine")?.engine()?;
        engine.reopen_partition(partition_id(partition)?)?;
        Ok(SEQFEED_OK)
    })
}

/// Waits until the partition has recovered from `seqfeed_txn_abandon`. Fails with
/// `SEQFEED_ERR_RECOVERING` if the time passes first, and `SEQFEED_ERR_FENCED` if recovery fails.
///
/// Any thread that holds no lock that a callback needs. Blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_wait_for_recovery(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    timeout_ms: u64,
) -> seqfeed_status {
    ffi_guard(|| {
        let partition = required(engine, "engine")?.partition(partition)?;
        partition.wait_for_recovery(Duration::from_millis(timeout_ms))?;
        Ok(SEQFEED_OK)
    })
}

/// Calls `work(context)` while the engine has no view open. Meanwhile the engine calls none of the
/// store's callbacks but `sync` and `purge`. Backfills continue afterwards. `work` must not call
/// the engine. A feed's engine refuses this, since a feed also reads its map to compact.
///
/// Any thread but the store's callbacks. Blocks until the views are closed.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_without_views(
    engine: Option<&seqfeed_engine>,
    work: Option<extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
) -> seqfeed_status {
    ffi_guard(|| {
        let (engine, work) = (required(engine, "engine")?, required(work, "work")?);
        engine.check_not_a_feed("seqfeed_without_views")?;
        engine.engine()?.without_views(|| work(context));
        Ok(SEQFEED_OK)
    })
}
