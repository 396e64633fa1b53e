//! Opening and closing an engine, and what it does to whole partitions.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::time::Duration;

use super::args::{Growable, free, handle_slot, into_handle, partition_id, required};
use super::status::{Error, Result, enter, seqfeed_status, seqfeed_status::*};
use super::store::{Callbacks, seqfeed_store};
use crate::sync::Arc;
use crate::{Config, Engine, MAX_PARTITIONS, Partition, Seqno};

/// The engine's settings. Zero takes the default, and the struct may end before
/// `memory_budget_bytes`, `view_timeout_ms` or `add_partitions`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_config {
    pub size: usize,
    /// Up to 1,024, numbered from 0. The default is 1.
    pub partitions: u32,
    /// Up to 256. The default is 2.
    pub backfill_threads: u32,
    /// The most that the log may take: at least 2 KiB a partition. The default is 64 MiB.
    pub memory_budget_bytes: usize,
    /// The default is 4,096.
    pub max_subscriptions: usize,
    /// How long a backfill may hold one view. The default is a minute.
    pub view_timeout_ms: u32,
    /// How long a busy reader spins between looks: up to 1,000. The default is 20.
    pub look_interval_us: u32,
    /// Unless this is 1, a store with data in fewer partitions is refused.
    pub add_partitions: u32,
}

// SAFETY: `size` is first, and every field may be zero.
unsafe impl Growable for seqfeed_config {
    const SHORTER_SIZES: &[usize] = &[
        offset_of!(Self, memory_budget_bytes),
        offset_of!(Self, view_timeout_ms),
        offset_of!(Self, add_partitions),
    ];
}

impl seqfeed_config {
    fn to_config(self) -> Result<Config> {
        let mut config = Config::new().add_partitions(self.add_partitions == 1);
        if let count @ 1.. = self.partitions {
            config = config.partitions(count.try_into().map_err(|_| {
                Error::invalid(format_args!(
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

/// A change feed over one store. Any number of threads may use it at once.
pub struct seqfeed_engine {
    pub(super) engine: Engine,
    /// Each is counted apart, so that writers of different partitions share no counter.
    partitions: Box<[Arc<Partition>]>,
    has_purge: bool,
    has_clear: bool,
}

impl seqfeed_engine {
    pub(super) fn partition(&self, partition: u32) -> Result<&Arc<Partition>> {
        self.partitions.get(partition as usize).ok_or_else(|| {
            let count = self.partitions.len();
            let message = format_args!(
                "there is no partition {partition}: the engine has {count}, numbered from 0"
            );
            Error::new(SEQFEED_ERR_NO_PARTITION, message)
        })
    }
}

/// Opens the feed of `store`, creates the partitions that it has no state for, and starts the
/// engine's threads. It copies both structs.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_engine_open(
    store: *const seqfeed_store,
    config: *const seqfeed_config,
    engine: Option<&mut MaybeUninit<*mut seqfeed_engine>>,
) -> seqfeed_status {
    enter(|| {
        let slot = handle_slot(engine, "engine")?;
        // SAFETY: rule 1.
        let table = unsafe { seqfeed_store::read(store, "store") }?;
        // SAFETY: rule 1.
        let config = unsafe { seqfeed_config::read(config, "config") }?;
        // SAFETY: rule 3. An `Engine` lets go of its store when it is dropped, or fails to open.
        let store = unsafe { Callbacks::new(table) }?;
        let engine = Engine::open(store, config.to_config()?)?;
        let partitions = (0..engine.partition_count())
            .map(|id| Ok(Arc::new(engine.partition(id)?)))
            .collect::<Result<_>>()?;
        *slot = into_handle(seqfeed_engine {
            engine,
            partitions,
            has_purge: table.purge.is_some(),
            has_clear: table.clear.is_some(),
        });
        Ok(SEQFEED_OK)
    })
}

/// Refuses new transactions and subscriptions, and stops the threads. Each stream delivers what it
/// can still see in memory and ends, so this is the way to release a blocked `seqfeed_recv`.
///
/// Any thread, at any time, more than once. The first call blocks for the engine's own threads, and
/// none blocks for a subscriber. A callback may still be running on return: only
/// `seqfeed_engine_free` guarantees that none is.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_engine_close(engine: Option<&seqfeed_engine>) -> seqfeed_status {
    enter(|| {
        required(engine, "engine")?.engine.close();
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

/// Has the store remove tombstones at or below `through`, but none above the durable watermark,
/// and gives the partition's purge seqno. A subscriber that needs one is told to roll back to zero.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_purge(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    through: u64,
    purge_seqno: Option<&mut MaybeUninit<u64>>,
) -> seqfeed_status {
    enter(|| {
        let engine = required(engine, "engine")?;
        let purge_seqno = required(purge_seqno, "purge_seqno")?;
        if !engine.has_purge {
            return Err(Error::null("store.purge"));
        }
        let id = partition_id(partition)?;
        purge_seqno.write(engine.engine.purge(id, Seqno(through))?.0);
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
    enter(|| {
        let engine = required(engine, "engine")?;
        // Once begun, a deletion that cannot be finished would leave the partition fenced for ever.
        if !engine.has_clear {
            return Err(Error::null("store.clear"));
        }
        engine.engine.delete_partition(partition_id(partition)?)?;
        Ok(SEQFEED_OK)
    })
}

/// Creates a deleted partition again, with a history of its own.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_create(
    engine: Option<&seqfeed_engine>,
    partition: u32,
) -> seqfeed_status {
    enter(|| {
        let engine = &required(engine, "engine")?.engine;
        engine.create_partition(partition_id(partition)?)?;
        Ok(SEQFEED_OK)
    })
}

/// Asks the store again about a fenced partition. Does nothing to one that is in service.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_reopen(
    engine: Option<&seqfeed_engine>,
    partition: u32,
) -> seqfeed_status {
    enter(|| {
        let engine = &required(engine, "engine")?.engine;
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
    enter(|| {
        let partition = required(engine, "engine")?.partition(partition)?;
        partition.wait_for_recovery(Duration::from_millis(timeout_ms))?;
        Ok(SEQFEED_OK)
    })
}

/// Calls `work(context)` while the engine has no view open, and calls no other of the store's
/// callbacks but `sync` and `purge`. Backfills go on afterwards. `work` must not call the engine.
///
/// Any thread but the store's callbacks. Blocks until the views are closed.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_without_views(
    engine: Option<&seqfeed_engine>,
    work: Option<extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
) -> seqfeed_status {
    enter(|| {
        let (engine, work) = (required(engine, "engine")?, required(work, "work")?);
        engine.engine.without_views(|| work(context));
        Ok(SEQFEED_OK)
    })
}
