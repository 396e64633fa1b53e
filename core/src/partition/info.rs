//! What a coordinator is told of a partition.

use super::epoch::Visibility;
use super::table::PartitionTable;
use crate::change::{PartitionId, Seqno};
use crate::cluster::Role;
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
    /// The highest term that it has granted or followed. Each promotion and move starts one.
    pub term: u64,
    /// Its branches, newest first.
    pub failover_log: Vec<Branch>,
    /// Its last consistent seqno.
    pub high_seqno: Seqno,
    /// Its durable watermark.
    pub durable_seqno: Seqno,
    /// Tombstones at or below this may have been [purged](crate::Engine::purge).
    pub purge_seqno: Seqno,
    /// It has every prepare of its own history up to here, as their levels ask. To choose a
    /// replica to promote, use [`high_prepared_on`](Self::high_prepared_on).
    pub high_prepared_seqno: Seqno,
    /// Prepares that are neither committed nor aborted.
    pub open_prepares: usize,
    /// False while a replica's store holds part of a snapshot.
    pub consistent: bool,
    /// It lacks changes that it knows of: it is in its first copy, has gone back further than it
    /// had to, or has heard of durable writes that it has yet to get.
    pub behind_itself: bool,
    /// The nodes that count for a synchronous write. A replica has that of its source.
    pub topology: Option<Topology>,
    /// The node whose takeover made it dead.
    pub moving_to: Option<String>,
    /// The id and name of each collection but the default one.
    pub collections: Vec<(u32, String)>,
}

impl PartitionInfo {
    /// Whether it can be promoted with no loss accepted: it is [consistent](Self::consistent), and
    /// not [behind itself](Self::behind_itself).
    pub fn is_whole(&self) -> bool {
        self.consistent && !self.behind_itself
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
        let quorum = &self.replication(partition).quorum;
        PartitionInfo {
            role: epoch.role(),
            unconfirmed: epoch.state.unconfirmed,
            term: epoch.state.term,
            failover_log: epoch.state.failover.branches().to_vec(),
            high_seqno: high,
            durable_seqno: durable.min(high),
            purge_seqno: epoch.purged(),
            high_prepared_seqno: quorum.high_prepared(durable, epoch.role() == Some(Role::Active)),
            open_prepares: quorum.open_prepares(),
            consistent: quorum.progress().partial.is_none(),
            behind_itself: high < epoch.state.whole_at,
            topology: quorum.topology().cloned(),
            moving_to: epoch.state.moving_to.clone(),
            collections,
        }
    }
}
