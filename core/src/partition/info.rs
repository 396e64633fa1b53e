//! The public description of a partition, for the host and for whatever coordinates its failovers.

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
    /// `None` if the partition is absent, recovering or fenced. Dead while [`Self::unconfirmed`].
    pub role: Option<Role>,
    /// The partition was opened active with replicas, and waits for the host to set its role.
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
    /// This copy has every prepare of its own history up to here, at the level of each. To choose a
    /// replica to promote, use [`high_prepared_on`](Self::high_prepared_on).
    pub high_prepared_seqno: Seqno,
    /// Prepares that are neither committed nor aborted.
    pub open_prepares: usize,
    /// False while a replica's store holds part of a snapshot.
    pub consistent: bool,
    /// This copy lacks changes that it knows of: it is in its first backfill, has rolled back
    /// further than it had to, or has yet to receive durable writes that its source has reported.
    pub behind_itself: bool,
    /// The nodes that count for a synchronous write. A replica has that of its source.
    pub topology: Option<Topology>,
    /// The node whose takeover made this copy dead.
    pub moving_to: Option<String>,
    /// The id and name of each collection but the default one.
    pub collections: Vec<(u32, String)>,
}

impl PartitionInfo {
    /// Whether the copy can be promoted with no loss accepted: it is
    /// [consistent](Self::consistent), and not [behind itself](Self::behind_itself).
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
        let has_branch = |branch| self.failover_log.contains(branch);
        if lost.first().is_some_and(has_branch) {
            return self.high_prepared_seqno;
        }
        let [lost, own] =
            [lost, &self.failover_log].map(|log| FailoverLog::from_branches(log.iter().copied()));
        let shared = lost.zip(own).map(|(lost, own)| lost.shared_with(&own));
        self.high_prepared_seqno.min(shared.unwrap_or_default())
    }

    pub(crate) fn read(table: &PartitionTable, partition: PartitionId) -> Self {
        let (epoch, (high, durable)) = table.within_epoch(partition, |epoch, head| {
            (head.high(), epoch.visible(head, Visibility::Durable))
        });
        let manifest = table.manifest(partition);
        let collections = Vec::from_iter(manifest.live().map(|(id, name)| (id, name.to_owned())));
        let quorum = &table.replication(partition).lock().quorum;
        Self {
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
