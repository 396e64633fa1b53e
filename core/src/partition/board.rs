//! What replication and synchronous writes need to know of a partition.
//!
//! There are two locks here, and no host's transaction and no read of a batch takes either.
//! The *books* order the engine's own writes and its changes to whole partitions, and are held
//! across calls to the store. A *board* is what connections share with those, and is held only
//! for a look. The order is: books, the store's writer, the lease, a board.

use crate::change::Seqno;
use crate::durability::Quorum;
use crate::ledger::Ledger;
use crate::ready::ReadySet;
use crate::sync::Arc;

#[derive(Debug, Default)]
pub(super) struct Book {
    pub(super) ledger: Ledger,
    /// While a replica has part of a snapshot, how far the store has got.
    pub(super) stored_high: Seqno,
    /// Rises whenever what a consumer knows of the partition may have become untrue.
    pub(super) generation: u64,
    /// The partition is being loaded again for its consumer, which therefore stays.
    pub(super) rewinding: bool,
}

#[derive(Debug, Default)]
pub(super) struct Board {
    pub(super) quorum: Quorum,
    /// The consumer that has a stream for this replica.
    pub(super) feeder: Option<Arc<ReadySet>>,
    /// The engine has written since it last synced.
    pub(super) unsynced: bool,
}
