//! What a coordinator is told of a partition.

use super::epoch::Visibility;
use super::standing::Role;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::durability::Topology;
use crate::history::{Branch, FailoverLog};

/// A partition at one moment, as a coordinator needs to see it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// `None` if it is absent, recovering or fenced. Dead while it is [unconfirmed](Self::unconfirmed).
    pub role: Option<Role>,
    /// It was active, with replicas, when it was opened, and waits for the host to set its role.
    pub unconfirmed: bool,
    /// Its branches, newest first.
    pub failover_log: Vec<Branch>,
    /// Its last consistent seqno.
    pub high_seqno: Seqno,
    /// Its durable watermark.
    pub durable_seqno: Seqno,
    /// It has every prepare of its own history up to here, as their levels ask. To choose a
    /// replica to promote, use [`high_prepared_on`](Self::high_prepared_on).
    pub high_prepared_seqno: Seqno,
    /// Prepares that are neither committed nor aborted.
    pub open_prepares: usize,
    /// False while a replica's store holds part of a snapshot.
    pub consistent: bool,
    /// A replica was emptied, or went back further than it had to, and has not yet caught up.
    pub behind_itself: bool,
    /// The nodes that count for a synchronous write.
    pub topology: Option<Topology>,
    /// The node whose takeover made it dead.
    pub moving_to: Option<String>,
    /// The id and name of each collection but the default one.
    pub collections: Vec<(u32, String)>,
}

impl PartitionInfo {
    /// Whether one of the two copies has ever replicated the other, or both a third.
    pub fn is_related_to(&self, other: &Self) -> bool {
        (self.failover_log.iter()).any(|branch| other.failover_log.contains(branch))
    }

    /// How far this copy has the prepares of an active copy whose failover log was `lost`. Promote
    /// the replica with the highest.
    ///
    /// Bare prepared seqnos cannot be compared: a replica that has yet to roll back after an
    /// earlier failover may have a higher one, and lack a write that was confirmed since.
    pub fn high_prepared_on(&self, lost: &[Branch]) -> Seqno {
        // The lost copy may have started a branch, in a recovery, since its log was last read.
        if lost
            .first()
            .is_some_and(|newest| self.failover_log.contains(newest))
        {
            return self.high_prepared_seqno;
        }
        let [lost, own] =
            [lost, &self.failover_log].map(|log| FailoverLog::from_branches(log.iter().copied()));
        let shared = lost.zip(own).map(|(lost, own)| lost.shared_with(&own));
        self.high_prepared_seqno.min(shared.unwrap_or_default())
    }
}

impl PartitionTable {
    pub(crate) fn info(&self, partition: PartitionId) -> PartitionInfo {
        let (epoch, (high, durable)) = self.within_epoch(partition, |epoch, head| {
            (head.high(), epoch.visible(head, Visibility::Durable))
        });
        let manifest = self.manifest(partition);
        let collections = manifest
            .live()
            .map(|(id, name)| (id, name.to_owned()))
            .collect();
        let quorum = &self.board(partition).quorum;
        PartitionInfo {
            role: epoch.role(),
            unconfirmed: epoch.standing.unconfirmed,
            failover_log: epoch.standing.failover.branches().to_vec(),
            high_seqno: high,
            durable_seqno: durable.min(high),
            high_prepared_seqno: quorum.high_prepared(durable, epoch.role() == Some(Role::Active)),
            open_prepares: quorum.open_prepares(),
            consistent: quorum.progress().partial.is_none(),
            behind_itself: high < epoch.standing.lost_through,
            topology: quorum.topology().cloned(),
            moving_to: epoch.standing.moving_to.clone(),
            collections,
        }
    }
}
