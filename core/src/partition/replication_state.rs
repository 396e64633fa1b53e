//! What replication and synchronous writes need to know of a partition.
//!
//! There are two locks here, and no host's transaction and no read of a batch takes either.
//! The *books* order the engine's own writes and its changes to whole partitions, and are held
//! across calls to the store. A *board* is what connections share with those, and is held only
//! for a look. The order is: books, the store's writer, the lease, a board.

use crate::change::Seqno;
use crate::cluster::{Membership, ReplicaStream, SourceStream};
use crate::durability::Quorum;
use crate::engine_records::EngineRecords;
use crate::ready::ReadySet;
use crate::store_api::StoreError;
use crate::sync::Arc;

#[derive(Debug, Default)]
pub(super) struct WriteState {
    pub(super) engine_records: EngineRecords,
    /// While a replica has part of a snapshot, how far the store has got.
    pub(super) stored_high: Seqno,
    /// Rises whenever what a consumer knows of the partition may have become untrue.
    pub(super) generation: u64,
    /// The partition is being loaded again for its consumer, which therefore stays.
    pub(super) rewinding: bool,
}

#[derive(Debug, Default)]
pub(super) struct ReplicationState {
    pub(super) quorum: Quorum,
    /// The consumer that has a stream for this replica.
    pub(super) consumer: Option<Arc<ReadySet>>,
    /// The source of that stream, once the replica has taken its history.
    pub(super) source: Option<SourceStream>,
    /// As it was last saved. The quorum has a copy of its topology.
    pub(super) membership: Membership,
    pub(super) replicas: Vec<ReplicaStream>,
    /// The high seqno when the partition was last read from the store.
    pub(super) opened_at: Seqno,
    /// From this seqno on, a replica holds all that it has ever acknowledged.
    pub(super) witness_at: Option<Seqno>,
    /// The engine has written since it last synced.
    pub(super) unsynced: bool,
    /// The host has reported that a sync failed, so the partition must end up fenced.
    pub(super) failed_sync: Option<StoreError>,
}

impl ReplicationState {
    pub(super) fn set_membership(&mut self, membership: Membership) {
        self.quorum.set_topology(membership.topology.clone());
        self.membership = membership;
    }
}
