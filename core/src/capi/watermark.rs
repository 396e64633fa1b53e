//! The C functions for the durable watermark, the highest seqno that will survive a crash. A host
//! that publishes with `SEQFEED_BUFFERED` calls them around each sync of its store, because
//! subscribers by default see nothing above the watermark.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::args::{free, handle_slot, into_handle, required};
use super::engine::seqfeed_engine;
use super::status::{ffi_guard, seqfeed_status, seqfeed_status::*, store_error};
use crate::SyncPoint;

/// How far a partition had been published at one moment. Take one, sync the store, and then mark
/// it durable.
pub struct seqfeed_sync_point(SyncPoint);

/// Reads the last seqno published, and the durable watermark, which is the last seqno that will
/// survive a crash. The two are not read at the same instant.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_partition_seqnos(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    high_seqno: Option<&mut MaybeUninit<u64>>,
    durable_seqno: Option<&mut MaybeUninit<u64>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let partition = required(engine, "engine")?.partition(partition)?;
        let high_seqno = required(high_seqno, "high_seqno")?;
        required(durable_seqno, "durable_seqno")?.write(partition.durable_seqno().0);
        high_seqno.write(partition.high_seqno().0);
        Ok(SEQFEED_OK)
    })
}

/// Records how far the partition has been published.
///
/// Any thread, even during a transaction. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_take(
    engine: Option<&seqfeed_engine>,
    partition: u32,
    point: Option<&mut MaybeUninit<*mut seqfeed_sync_point>>,
) -> seqfeed_status {
    ffi_guard(|| {
        let slot = handle_slot(point, "point")?;
        let partition = required(engine, "engine")?.partition(partition)?;
        *slot = into_handle(seqfeed_sync_point(partition.sync_point()));
        Ok(SEQFEED_OK)
    })
}

/// Reports that the sync succeeded: raises the watermark to `point`, and frees `point`. Points may
/// be marked in any order, and a point from before a recovery or a deletion has no effect.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_mark_durable(
    point: Option<Box<seqfeed_sync_point>>,
) -> seqfeed_status {
    ffi_guard(|| {
        required(point, "point")?.0.mark_durable();
        Ok(SEQFEED_OK)
    })
}

/// Reports that the sync failed, with `message` as the cause, and frees `point`. Unless all that
/// the point covers is durable already, or a transaction is under way, the partition is soon fenced
/// and its streams end, so that no subscriber waits for ever. Report every failure.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_sync_point_mark_failed(
    point: Option<Box<seqfeed_sync_point>>,
    message: *const c_char,
) -> seqfeed_status {
    ffi_guard(|| {
        let point = required(point, "point")?;
        // SAFETY: rule 1.
        point.0.mark_failed(unsafe { store_error(message) }?);
        Ok(SEQFEED_OK)
    })
}

/// Frees `point` when no sync was done. The watermark is unchanged.
///
/// One thread at a time. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_sync_point_free(
    point: Option<Box<seqfeed_sync_point>>,
) -> seqfeed_status {
    free(point, "point")
}
