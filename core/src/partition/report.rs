//! Building a partition's [`Report`]: its description of itself, on which `cluster` decides every
//! change of role. The fields are explained where `Report` is defined.

use super::epoch::EpochStatus;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{BranchOrigin, Report};

impl Report {
    /// The report is exact while the caller holds an `EngineWrite`. Otherwise its seqnos may lag.
    pub(crate) fn read(table: &PartitionTable, partition: PartitionId) -> Self {
        // The lock is taken first, since a change of state installs its epoch and membership under
        // it.
        let replication = table.replication(partition).lock();
        let (epoch, (high, sendable)) = table.within_epoch(partition, |epoch, head| {
            (head.high(), epoch.visible(head, table.replica_visibility()))
        });
        let (state, progress) = (epoch.state.clone(), replication.quorum.progress());
        let own_writes_after = match (state.origin, state.failover.branches().first()) {
            (BranchOrigin::Own, Some(newest)) => newest.start,
            _ => Seqno::MAX,
        };
        let reopened = match table.syncs_before_acknowledging {
            // Such a host has acknowledged no write whose commit a crash could have lost.
            true => Seqno::ZERO,
            false => replication.quorum.last_open_through(replication.opened_at),
        };
        let is_open = match epoch.status {
            EpochStatus::Open => true,
            // A replica still counts as open during the moment that it takes to rewind.
            // A coordinator must not replace an active copy that is about to take writes again.
            EpochStatus::Recovering => state.role.follows() || table.is_coordinated(),
            EpochStatus::Fenced(_) | EpochStatus::Absent => false,
        };
        Self {
            instance: table.instance,
            is_open: is_open && !table.is_closed(),
            state,
            membership: replication.membership.clone(),
            high,
            sendable: sendable.min(high),
            is_partial: progress.partial.is_some(),
            committed: progress.high_committed,
            inherited: replication.quorum.last_open_through(own_writes_after),
            reopened,
            is_witness: replication.witness_at.is_some_and(|seqno| high >= seqno),
            stream: replication.source,
            replicas: replication.replicas.clone(),
        }
    }
}
