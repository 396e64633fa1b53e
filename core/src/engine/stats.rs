//! The engine's statistics, for the host's monitoring and the server's.

use crate::stream::EngineInternals;

/// An engine's statistics. Each is read on its own, so they need not agree to the instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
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
}

impl Stats {
    pub(crate) fn read(internals: &EngineInternals) -> Self {
        let log = &internals.table.log;
        Self {
            log_bytes: log.allocated_bytes(),
            pinned_bytes: log.pinned_bytes(),
            subscriptions: internals.subscriptions.get(),
            holes: log.holes(),
            backfills: internals.backfills.started(),
            rollbacks: internals.rollbacks.get(),
        }
    }
}
