//! The feed handle, and the C functions that attach and close it or manage its tables. Each checks
//! its arguments and calls the matching method of [`Feed`].

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{handle_slot, into_handle, read_struct, required, seqfeed_bytes, text};
use super::engine::{EngineOwner, seqfeed_config, seqfeed_engine};
use super::map::{CallbackMap, seqfeed_map};
use super::options::seqfeed_options;
use super::status::{CallError, ffi_guard, seqfeed_status, seqfeed_status::*};
use crate::MAX_KEY_BYTES;
use crate::stores::map::Feed;
use crate::sync::Arc;

/// A change feed over some tables of a `seqfeed_map`. Any number of threads may use it at once.
pub struct seqfeed_feed {
    /// Only `engine` and the open `seqfeed_write`, if there is one, share this.
    pub(super) feed: Arc<Feed>,
    engine: seqfeed_engine,
}

/// Opens the feed of `map`, or starts one, and starts the engine's threads. The rows of each table
/// that is new to the feed are adopted as changes. All three structs are copied. The partition
/// count must be the same at every attach, and a map can have one feed at a time.
///
/// Any thread. Blocks on the store. Adopting and verifying read every row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_attach(
    map: *const seqfeed_map,
    config: *const seqfeed_config,
    options: *const seqfeed_options,
    feed: Option<&mut MaybeUninit<*mut seqfeed_feed>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(feed, "feed")?;
        // SAFETY: rules 1 and 3. A `Feed` drops its map when it is dropped, or fails to attach.
        let (map, options) = unsafe {
            let map = CallbackMap::new(read_struct(map, "map")?, None)?;
            let config = read_struct(config, "config")?.to_config()?;
            (map, seqfeed_options::from_c(options, config)?)
        };
        let feed = Arc::new(Feed::attach(map, options)?);
        let engine = seqfeed_engine::new(EngineOwner::Feed(Arc::clone(&feed)))?;
        *slot = into_handle(seqfeed_feed { feed, engine });
        Ok(SEQFEED_OK)
    })
}

/// Syncs, closes the engine, and frees the feed and its engine, even if the sync fails. On return
/// every snapshot has been closed, and no callback is running or will run. Subscriptions and
/// batches stay valid. While a `seqfeed_write` is open, this only fails with `SEQFEED_ERR_BUSY`.
///
/// Any thread, once no other call is using `feed` or its engine. Blocks on the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_close(feed: *mut seqfeed_feed) -> seqfeed_status {
    ffi_guard(|| {
        // Closing would wait for the engine's threads, which may be waiting for the write.
        // SAFETY: rule 1.
        if Arc::strong_count(&required(unsafe { feed.as_ref() }, "feed")?.feed) > 2 {
            let message = "a write is open; commit or abort it, and then close the feed";
            return Err(CallError::new(SEQFEED_ERR_BUSY, message));
        }
        // SAFETY: rule 2, and the handle came from `into_handle`.
        let handle = unsafe { Box::from_raw(feed) };
        handle.feed.sync()?;
        Ok(SEQFEED_OK)
    })
}

/// Sets `engine` to the feed's engine, for subscribing, statistics and managing partitions. It is
/// freed with the feed, and takes no `seqfeed_txn_begin`.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_feed_engine(
    feed: Option<&seqfeed_feed>,
    engine: Option<&mut MaybeUninit<*const seqfeed_engine>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = required(engine, "engine")?.write(std::ptr::null());
        *slot = &required(feed, "feed")?.engine;
        Ok(SEQFEED_OK)
    })
}

/// Feeds `table` from now on, and adopts its rows. Does nothing to a table that is fed already. A
/// name has 1 to 251 bytes of UTF-8, and does not start with "seqfeed.".
///
/// Any thread that has no `seqfeed_write` open. Blocks on the store, and for a write under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_create_table(
    feed: Option<&seqfeed_feed>,
    table: *const c_char,
) -> seqfeed_status {
    ffi_guard(|| {
        let feed = &required(feed, "feed")?.feed;
        // SAFETY: rule 1.
        feed.create_table(unsafe { text(table, "table") }?)?;
        Ok(SEQFEED_OK)
    })
}

/// Drops a fed table, other than the first, and removes its rows. Subscribers get no tombstones:
/// they learn of it from `seqfeed_batch_next_collection`.
///
/// Any thread that has no `seqfeed_write` open. Blocks on the store, and for a write under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_drop_table(
    feed: Option<&seqfeed_feed>,
    table: *const c_char,
) -> seqfeed_status {
    ffi_guard(|| {
        let feed = &required(feed, "feed")?.feed;
        // SAFETY: rule 1.
        feed.drop_table(unsafe { text(table, "table") }?)?;
        Ok(SEQFEED_OK)
    })
}

/// Sets `collection` to the one that the changes of `table` have, or returns `SEQFEED_ABSENT` if
/// the table is not fed.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_collection(
    feed: Option<&seqfeed_feed>,
    table: *const c_char,
    collection: Option<&mut MaybeUninit<u32>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let feed = &required(feed, "feed")?.feed;
        let output = required(collection, "collection")?;
        // SAFETY: rule 1.
        let Some(collection) = feed.collection(unsafe { text(table, "table") }?) else {
            return Ok(SEQFEED_ABSENT);
        };
        output.write(collection);
        Ok(SEQFEED_OK)
    })
}

/// Sets `partition` to the one that has `key`, in any table.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_feed_partition_of(
    feed: Option<&seqfeed_feed>,
    key: seqfeed_bytes,
    partition: Option<&mut MaybeUninit<u32>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(feed, "feed")?.feed.engine();
        // SAFETY: rule 1.
        let id = engine.partition_of(unsafe { key.as_slice("key", MAX_KEY_BYTES) }?);
        required(partition, "partition")?.write(id.into());
        Ok(SEQFEED_OK)
    })
}

/// Makes every buffered commit durable, and releases them to the subscribers. Callers at the same
/// time share a sync. A failure fences the partitions that have buffered commits.
///
/// Any thread. Blocks on the store.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_feed_sync(feed: Option<&seqfeed_feed>) -> seqfeed_status {
    ffi_guard(|| {
        required(feed, "feed")?.feed.sync()?;
        Ok(SEQFEED_OK)
    })
}

/// Does now all the compaction that is outstanding, which otherwise runs in the background.
///
/// Any thread that has no `seqfeed_write` open. Blocks on the store, and writers wait meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_feed_compact(feed: Option<&seqfeed_feed>) -> seqfeed_status {
    ffi_guard(|| {
        required(feed, "feed")?.feed.compact()?;
        Ok(SEQFEED_OK)
    })
}
