//! The durable watermark, for a host that syncs after it publishes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{free, handle_slot, into_handle, required};
use super::engine::seqfeed_engine;
use super::status::{enter, seqfeed_status, seqfeed_status::*, store_error};
use crate::SyncPoint;

/// How far a partition had been published at one moment. Take one, sync the store, and then mark
/// it durable.
pub struct seqfeed_sync_point(SyncPoint);

/// Gives the last seqno published, and the durable watermark, which is the last that will survive
/// a crash. Each is read on its own.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_seqnos(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    high_seqno: Option<&mut MaybeUninit<u64>>,
    durable_seqno: Option<&mut MaybeUninit<u64>>,
) -> seqfeed_status {
    enter(|| {
        let partition = required(engine, "engine")?.partition(partition)?;
        let high_seqno = required(high_seqno, "high_seqno")?;
        required(durable_seqno, "durable_seqno")?.write(partition.durable_seqno().0);
        high_seqno.write(partition.high_seqno().0);
        Ok(SEQFEED_OK)
    })
}

/// Notes how far the partition has been published.
///
/// Any thread, even during a transaction. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_take(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    point: Option<&mut MaybeUninit<*mut seqfeed_sync_point>>,
) -> seqfeed_status {
    enter(|| {
        let slot = handle_slot(point, "point")?;
        let partition = required(engine, "engine")?.partition(partition)?;
        *slot = into_handle(seqfeed_sync_point(partition.sync_point()));
        Ok(SEQFEED_OK)
    })
}

/// The sync has succeeded: raises the watermark to `point`, and frees it. Points may be marked in
/// any order, and one from before a recovery or a deletion does nothing.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_mark_durable(
    point: Option<Box<seqfeed_sync_point>>,
) -> seqfeed_status {
    enter(|| {
        required(point, "point")?.0.mark_durable();
        Ok(SEQFEED_OK)
    })
}

/// The sync has failed, as `message` says: frees `point`. Unless all that it covers is durable
/// already, or a transaction is under way, the partition is soon fenced and its streams end, so
/// that no subscriber waits for ever. Report every failure.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_sync_point_mark_failed(
    point: Option<Box<seqfeed_sync_point>>,
    message: *const c_char,
) -> seqfeed_status {
    enter(|| {
        let point = required(point, "point")?;
        // SAFETY: rule 1.
        point.0.mark_failed(unsafe { store_error(message) }?);
        Ok(SEQFEED_OK)
    })
}

/// There has been no sync: frees `point`, and leaves the watermark where it is.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_free(
    point: Option<Box<seqfeed_sync_point>>,
) -> seqfeed_status {
    free(point, "point")
}
