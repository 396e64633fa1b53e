//! The report that a partition gives of itself, on which every change of role is decided.

use super::epoch::{EpochStatus, Visibility};
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::{Origin, Report};

impl PartitionTable {
    /// Which changes go to DCP peers.
    pub(crate) fn replica_visibility(&self) -> Visibility {
        match self.syncs_before_acknowledging {
            true => Visibility::Durable,
            false => Visibility::Published,
        }
    }

    /// It is exact while the caller holds a session. Otherwise the seqnos may be a moment old.
    pub(crate) fn report(&self, partition: PartitionId) -> Report {
        // Locked first, since a change of state installs its epoch and its membership under it.
        let replication = self.replication(partition);
        let (epoch, (high, sendable)) = self.within_epoch(partition, |epoch, head| {
            (head.high(), epoch.visible(head, self.replica_visibility()))
        });
        let (state, progress) = (epoch.state.clone(), replication.quorum.progress());
        let wrote_above = match (state.origin, state.failover.branches().first()) {
            (Origin::Own, Some(newest)) => newest.start,
            _ => Seqno::MAX,
        };
        // Such a host has acknowledged no write whose commit a crash could take.
        let may_have_lost_commits = !self.syncs_before_acknowledging;
        let reopened = replication.quorum.last_open_through(replication.opened_at);
        let is_open = match epoch.status {
            EpochStatus::Open => true,
            // A replica is out of service for a moment while it goes back, and stays what it was.
            EpochStatus::Recovering => state.role.follows(),
            EpochStatus::Fenced(_) | EpochStatus::Absent => false,
        };
        Report {
            instance: self.instance,
            is_open: is_open && !self.is_closed(),
            state,
            membership: replication.membership.clone(),
            high,
            sendable: sendable.min(high),
            is_partial: progress.partial.is_some(),
            committed: progress.high_committed,
            inherited: replication.quorum.last_open_through(wrote_above),
            reopened: Some(reopened)
                .filter(|_| may_have_lost_commits)
                .unwrap_or_default(),
            is_witness: replication.witness_at.is_some_and(|seqno| high >= seqno),
            stream: replication.source,
            replicas: replication.replicas.clone(),
        }
    }
}
