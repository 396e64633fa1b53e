//! The state that streams share with the rest of their subscription, and of their engine.
//!
//! `Engine::open` builds the [`EngineInternals`], and each `StreamSet` a [`SubscriptionState`].

use super::CatchUp;
use crate::backfill::BackfillPool;
use crate::change::SupersededChanges;
use crate::log::PinAccount;
use crate::partition::{Listener, PartitionTable};
use crate::ready::WakerSlot;
use crate::store_api::KeptHistory;
use crate::sync::{Arc, Counter, OnceLock};

/// The parts of an engine that its subscriptions and DCP producers hold. They can outlive it.
#[derive(Debug)]
pub(crate) struct EngineInternals {
    pub(crate) table: Arc<PartitionTable>,
    pub(crate) backfills: BackfillPool,
    /// Wakes the thread that maintains the store, so that it sees the engine close.
    pub(crate) maintenance: WakerSlot,
    pub(crate) rollbacks: Counter,
    pub(crate) subscriptions: Counter,
    pub(crate) max_subscriptions: usize,
    pub(crate) kept_history: KeptHistory,
    /// A feed sets this if it publishes commits some time after they are made.
    pub(crate) catch_up: OnceLock<Arc<dyn CatchUp>>,
}

/// The state that the streams of one subscription share.
#[derive(Debug)]
pub(crate) struct SubscriptionState {
    pub(crate) internals: Arc<EngineInternals>,
    pub(crate) listener: Arc<Listener>,
    pub(crate) pins: Arc<PinAccount>,
    pub(crate) batch_mode: BatchMode,
    /// Scratch space for [`BatchMode::FilteredLatestOnly`].
    pub(crate) superseded: SupersededChanges,
}

impl SubscriptionState {
    pub(super) fn table(&self) -> &PartitionTable {
        &self.internals.table
    }
}

/// Which entries a stream removes from a batch before it returns the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchMode {
    Filtered,
    FilteredLatestOnly,
    /// The stream removes nothing, because a DCP producer filters as it encodes.
    Raw,
}
