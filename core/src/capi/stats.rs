//! The C form of an engine's [`Stats`](crate::Stats), together with those of its feed's syncs.

use super::args::{SizePrefixed, output_struct, required};
use super::engine::{EngineOwner, seqfeed_engine};
use super::status::{ffi_guard, seqfeed_status, seqfeed_status::*};

/// An engine's statistics. Each is read on its own, so they need not agree to the instant.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_stats {
    pub size: usize,
    /// Memory that the log has allocated. Never above the budget.
    pub log_bytes: u64,
    /// Memory of the log that subscribers' batches hold, counted once for each batch.
    pub pinned_bytes: u64,
    /// Subscriptions that exist now.
    pub subscriptions: u64,
    /// Transactions since open that did not fit in the log, and can be read only from the store.
    pub holes: u64,
    /// Backfills started since open.
    pub backfills: u64,
    /// Rollbacks sent to subscribers since open.
    pub rollbacks: u64,
    /// Syncs that a `seqfeed_feed` has started since it was attached. Zero on a `seqfeed_store`.
    pub syncs: u64,
    /// Threads that hold a `seqfeed_write`, or wait to begin one. Zero on a `seqfeed_store`.
    pub writers_in_line: u64,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_stats {}

/// Fills in `stats`.
///
/// Any thread. On a feed it takes a lock that is only ever held briefly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_engine_stats(
    engine: Option<&seqfeed_engine>,
    stats: *mut seqfeed_stats,
) -> seqfeed_status {
    ffi_guard(|| {
        let engine = required(engine, "engine")?;
        // SAFETY: rule 1.
        let output = unsafe { output_struct(stats, "stats") }?;
        let syncs = match &engine.owner {
            EngineOwner::Feed(feed) => Some(feed.sync_stats()),
            _ => None,
        };
        let stats = engine.engine()?.stats();
        output.write(seqfeed_stats {
            size: size_of::<seqfeed_stats>(),
            log_bytes: stats.log_bytes,
            pinned_bytes: stats.pinned_bytes,
            subscriptions: stats.subscriptions,
            holes: stats.holes,
            backfills: stats.backfills,
            rollbacks: stats.rollbacks,
            syncs: syncs.map_or(0, |syncs| syncs.syncs),
            writers_in_line: syncs.map_or(0, |syncs| syncs.writers_in_line as u64),
        });
        Ok(SEQFEED_OK)
    })
}
